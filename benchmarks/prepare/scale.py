"""The same job on ten times the input, on one giant shard, and on a great many small ones."""

import json
import shutil
from itertools import islice
from pathlib import Path

from benchmarks.prepare.corpus import read_shards, write_shards
from benchmarks.prepare.timing import Contender, measure

_SMALL_SHARDS = 100_000


def scale_table(corpus: Path, contender: Contender, is_brief: bool) -> str:
    lines = [
        "| Input | MB | Seconds | Driver, MB | Largest worker, MB | Any other process, MB |",
        "|---|---|---|---|---|---|",
    ]
    source, output = corpus.with_name("scaled"), corpus.with_name("out")
    records = sum(1 for _ in read_shards(corpus))
    inputs = {"One shard": 1, "Ten times that": 10, "25 times that": 25, "100,000 shards": 0}
    for title, copies in islice(inputs.items(), 2 if is_brief else None):
        if copies:
            _repeat(corpus, source, copies)
        else:
            pieces = (
                t[at : at + 1500] for t in read_shards(corpus) for at in range(0, len(t), 1500)
            )
            write_shards(source, islice(pieces, _SMALL_SHARDS), count=_SMALL_SHARDS)
        megabytes, seconds, _, peaks = measure(contender, source, output)
        read = json.loads((output / "set_manifest.json").read_bytes())["counts"]["read"]
        if read != (copies * records or _SMALL_SHARDS):
            raise SystemExit(f"{title}: {read:,} lines were read")
        shutil.rmtree(source)
        sizes = peaks.pop("driver"), peaks.pop("workers"), max(peaks.values())
        memory = " | ".join(f"{size / 1e6:.0f}" for size in sizes)
        lines.append(f"| {title} | {megabytes:,.0f} | {seconds:.1f} | {memory} |")
    return "\n".join(lines)


def _repeat(corpus: Path, folder: Path, copies: int) -> None:
    folder.mkdir()
    with (folder / "all.jsonl").open("wb") as file:
        for shard in sorted(corpus.iterdir()) * copies:
            file.write(shard.read_bytes())
