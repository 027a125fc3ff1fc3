"""`prepare --format none` on Ray against the CodeGeeX design, on the same real code."""

import argparse
import json
import os
import shutil
import statistics
import sysconfig
import tempfile
import time
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import codegeex_design
from benchmarks.machine import describe_machine
from pipeline.cluster.connection import LOCAL, connected
from pipeline.cluster.prepare import prepare
from pipeline.corpus.settings import PrepareSettings
from pipeline.tokenizer.loading import load_tokenizer

Contender = Callable[[Path, Path], float]  # From a shard to a prefix, in this many seconds.


def write_corpus(shard: Path, megabytes: float) -> float:
    """The standard library and the installed packages, with no file twice. Returns its MB."""
    roots = {sysconfig.get_path(name) for name in ("stdlib", "purelib")}
    paths = {path for root in roots for path in Path(root).rglob("*.py") if path.is_file()}
    seen = set()
    with shard.open("w") as file:
        for path in sorted(paths, key=lambda path: (zlib.crc32(path.name.encode()), path)):
            code = path.read_text(encoding="utf-8", errors="replace")
            if code and hash(code) not in seen and file.tell() < megabytes * 1e6:
                seen.add(hash(code))
                file.write(json.dumps({"code": code}) + "\n")
    return shard.stat().st_size / 1e6


def ours(shard: Path, prefix: Path, tokenizer: Path, stride: int | None, workers: int) -> float:
    settings = PrepareSettings(
        inputs=(str(shard),),
        output=str(prefix),
        tokenizer=str(tokenizer),
        format="none",
        discard_overlong=stride is None,
        num_workers=workers,
    )
    started = time.perf_counter()
    summary = prepare(settings)
    print(f"  codemill on {shard.name} ({summary['engine']}): {summary['seconds']}", flush=True)
    return time.perf_counter() - started


def digest(prefix: Path) -> list[int]:
    """A checksum of each file's rows that ignores their order, which the peer does not keep."""
    files = [np.memmap(f"{prefix}_{key}.bin", np.int32, "r") for key in codegeex_design.KEYS]
    return [
        sum(zlib.crc32(row.data) for row in file.reshape(-1, codegeex_design.WIDTH))
        for file in files
    ]


def measure(contender: Contender, shard: Path) -> tuple[float, list[int]]:
    output = shard.parent / "output"
    output.mkdir()
    os.sync()  # So that no run pays for the writes of the one before it.
    seconds = contender(shard, output / "set")
    rows = digest(output / "set")
    shutil.rmtree(output)
    return seconds, rows


def compare(contenders: dict[str, Contender], shard: Path, tiny: Path, rounds: int) -> list[float]:
    """For each contender: its seconds on the shard, and on one line, which is its start-up."""
    times: dict[tuple[str, Path], list[float]] = {}
    for _ in range(rounds):
        for source in (tiny, shard):
            digests = []
            for name, contender in contenders.items():
                seconds, rows = measure(contender, source)
                times.setdefault((name, source), []).append(seconds)
                digests.append(rows)
            if digests[0] != digests[1]:
                raise SystemExit("the two datasets have different rows")
    return [statistics.median(times[name, s]) for name in contenders for s in (shard, tiny)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=100)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    parser.add_argument("--tokenizer", default="codegen")
    flags = parser.parse_args()

    lines = []
    with tempfile.TemporaryDirectory() as scratch, connected(LOCAL, for_data=True):
        shard, tiny, saved = (Path(scratch, name) for name in ("corpus.jsonl", "line.jsonl", "t"))
        megabytes = write_corpus(shard, flags.megabytes)
        tiny.write_text('{"code": "x = 1"}\n')
        tokenizer = load_tokenizer(flags.tokenizer)
        tokenizer.save(saved)
        same: dict[str, Any] = {"tokenizer": saved / "tokenizer.json", "workers": flags.workers}
        measure(partial(ours, stride=None, **same), tiny)  # The first job also imports Ray Data.
        for work, stride in {"discard overlong": None, "sliding windows": 200}.items():
            contenders: dict[str, Contender] = {
                "codemill": partial(ours, stride=stride, **same),
                "peer": partial(codegeex_design.run, eod=tokenizer.pad_id, stride=stride, **same),
            }
            us, our_start, them, their_start = compare(contenders, shard, tiny, flags.rounds)
            speeds = megabytes / (us - our_start), megabytes / (them - their_start)
            lines.append(
                f"| {work} | {speeds[0]:.1f} | {speeds[1]:.2f} | {speeds[0] / speeds[1]:.1f}x "
                f"| {us:.1f} ({our_start:.1f}) | {them:.1f} ({their_start:.1f}) |"
            )
    print(describe_machine("ray", "fastokens", "tokenizers"))
    print(f"{megabytes:.0f} MB, {flags.workers} workers, the median of {flags.rounds} rounds\n")
    print("| Work | codemill, MB/s | Peer, MB/s | Ratio | codemill, s (start-up) | Peer, s |")
    print("|---|---|---|---|---|---|", *lines, sep="\n")


if __name__ == "__main__":
    main()
