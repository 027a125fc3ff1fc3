"""datatrove's Megatron tokenizer and MinHash, the disk, and plain black in a process pool."""

import json
import multiprocessing
import os
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.prepare.corpus import read_shards


def datatrove(shards: Path, output: Path, tokenizer: Path, eod: str, workers: int) -> None:
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.tokens import MegatronDocumentTokenizer

    steps = [
        JsonlReader(str(shards), text_key="code"),
        MegatronDocumentTokenizer(
            str(output), tokenizer_name_or_path=str(tokenizer), eos_token=eod
        ),
    ]
    _execute(steps, workers, workers, output)


def datatrove_minhash(shards: Path, output: Path, workers: int) -> None:
    """Its four stages, with its own defaults. It does not tokenize."""
    from datatrove.pipeline import dedup
    from datatrove.pipeline.readers import JsonlReader
    from datatrove.pipeline.writers import JsonlWriter

    reader = JsonlReader(str(shards), text_key="code")
    signatures, buckets, removed, kept = (str(output / name) for name in "abcd")
    for tasks, *steps in (
        (workers, reader, dedup.MinhashDedupSignature(signatures)),
        (dedup.MinhashConfig().num_buckets, dedup.MinhashDedupBuckets(signatures, buckets)),
        (1, dedup.MinhashDedupCluster(buckets, removed)),
        (workers, reader, dedup.MinhashDedupFilter(removed), JsonlWriter(kept, compression=None)),
    ):
        _execute(steps, tasks, workers, output)


def _execute(steps: list[Any], tasks: int, workers: int, output: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Each of its tasks logs a page.
    LocalPipelineExecutor(steps, tasks, workers, logging_dir=tempfile.mkdtemp(dir=output)).run()


def disk(shards: Path, output: Path, sizes: dict[str, float]) -> None:
    """Only writes and syncs as many MB as the dataset of these shards has."""
    block = os.urandom(1 << 20)
    with (output / "bytes").open("wb") as file:
        for _ in range(round(sizes.get(shards.name, 0) * 1e6 / len(block))):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())


def plain_black(shards: Path, output: Path, workers: int) -> None:
    """It formats and does not tokenize."""
    with (
        multiprocessing.get_context("spawn").Pool(workers) as pool,
        (output / "formatted.jsonl").open("w") as file,
    ):
        for code in pool.imap(_format, read_shards(shards), chunksize=4):
            file.write(json.dumps({"code": code}) + "\n")


def _format(code: str) -> str:
    import black

    try:
        return str(black.format_str(code, mode=black.Mode(line_length=200)))
    except (black.InvalidInput, SyntaxError):
        return code
