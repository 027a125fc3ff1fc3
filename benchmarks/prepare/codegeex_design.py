"""The peer of `prepare`: how CodeGeeX's script is built, written afresh.

A process pool holds the tokenizer and takes records in chunks of 20. Rows come back as Python
lists, and one writer turns each into a tensor and appends it. It does not format.
"""

import multiprocessing
import os
from contextlib import ExitStack
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.prepare.corpus import read_shards

KEYS = ("input_ids", "attention_mask", "labels")
WIDTH, STRIDE = 2049, 200

_tokenizer: Tokenizer
_eod: int


def _start_worker(tokenizer: str, eod: str) -> None:
    global _tokenizer, _eod
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    _tokenizer = Tokenizer.from_file(tokenizer)
    _eod = _tokenizer.get_vocab()[eod]
    _tokenizer.encode_special_tokens = True


def _rows(code: str) -> list[tuple[list[int], ...]]:
    ids = [*_tokenizer.encode(code, add_special_tokens=False).ids, _eod]
    if (gap := WIDTH - len(ids)) >= 0:
        return [(ids + [_eod] * gap, [1] * len(ids) + [0] * gap, ids + [-100] * gap)]
    starts = [*range(0, -gap, STRIDE), -gap]
    return [(ids[at : at + WIDTH], [1] * WIDTH, ids[at : at + WIDTH]) for at in starts]


def run(shards: Path, output: Path, tokenizer: Path, eod: str, workers: int) -> None:
    """Write the .bin files."""
    import torch

    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pool = stack.enter_context(spawn.Pool(workers, _start_worker, (str(tokenizer), eod)))
        files = [stack.enter_context((output / f"set_{key}.bin").open("wb")) for key in KEYS]
        for rows in pool.imap_unordered(_rows, read_shards(shards), chunksize=20):
            for row in rows:
                for file, column in zip(files, row, strict=True):
                    file.write(torch.IntTensor(column).numpy().tobytes())
