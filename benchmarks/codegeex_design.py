"""The peer of `prepare`: how CodeGeeX's script is built, written afresh.

A process pool holds the tokenizer and takes records in chunks of 20. Rows come back as Python
lists, and one writer turns each into a tensor and appends it. It does not format.
"""

import json
import multiprocessing
import os
import time
from contextlib import ExitStack
from pathlib import Path

from tokenizers import Tokenizer

KEYS = ("input_ids", "attention_mask", "labels")
WIDTH = 2049

_tokenizer: Tokenizer
_eod: int
_stride: int | None


def _start_worker(tokenizer: str, eod: int, stride: int | None) -> None:
    global _tokenizer, _eod, _stride
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _tokenizer, _eod, _stride = Tokenizer.from_file(tokenizer), eod, stride
    _tokenizer.encode_special_tokens = True


def _rows(code: str) -> list[tuple[list[int], ...]]:
    ids = [*_tokenizer.encode(code, add_special_tokens=False).ids, _eod]
    if (gap := WIDTH - len(ids)) >= 0:
        return [(ids + [_eod] * gap, [1] * len(ids) + [0] * gap, ids + [-100] * gap)]
    starts = [*range(0, -gap, _stride), -gap] if _stride else []
    return [(ids[at : at + WIDTH], [1] * WIDTH, ids[at : at + WIDTH]) for at in starts]


def run(
    shard: Path, prefix: Path, tokenizer: Path, eod: int, stride: int | None, workers: int
) -> float:
    """Write the .bin files, and return the seconds taken. No stride means discard."""
    import torch

    started = time.perf_counter()
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pool = stack.enter_context(
            spawn.Pool(workers, _start_worker, (str(tokenizer), eod, stride))
        )
        files = [stack.enter_context(Path(f"{prefix}_{key}.bin").open("wb")) for key in KEYS]
        codes = (json.loads(line)["code"] for line in stack.enter_context(shard.open("rb")))
        for rows in pool.imap_unordered(_rows, codes, chunksize=20):
            for row in rows:
                for file, column in zip(files, row, strict=True):
                    file.write(torch.IntTensor(column).numpy().tobytes())
    return time.perf_counter() - started
