"""The write stage: each slice's rows go straight to their place in the final files."""

import shutil
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from pipeline.corpus.layouts.plan import Layout, Plans, Slice
from pipeline.dataset.indexed import IndexLayout
from pipeline.dataset.manifest import StoredFile, pair_name
from pipeline.dataset.ranges import RangeWriter, Written, combine
from pipeline.errors import InputError
from pipeline.progress import progress
from pipeline.workers import InProcess, Workers

_LEAST_SHARED_BYTES = 256 << 20  # Less is written here sooner than a worker could start.


@dataclass(frozen=True)
class SliceWriter:
    """A worker. Doing a slice twice is harmless: the same bytes go to the same place."""

    folder: Path
    layout: Layout
    rows: dict[str | None, int]  # By split.

    def __call__(self, task: tuple[str | None, Slice]) -> tuple[int, dict[str, list[Written]]]:
        """Return the number of rows written, and the receipts by file name."""
        split, piece = task
        layout, index = self.layout, IndexLayout(self.rows[split], self.layout.dtype)
        stems = {key: pair_name(split, key) for key in layout.keys}
        first = {
            key: piece.first_row if key in layout.scalar_keys else piece.first_element
            for key in layout.keys
        }
        offsets = {key: at * np.dtype(layout.dtype).itemsize for key, at in first.items()}
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(RangeWriter(self.folder / name))
                for stem in stems.values()
                for name in (f"{stem}.bin", f"{stem}.idx")
            }
            row_lengths = []
            for rows in layout.render(*piece.load()):
                for key, column in zip(layout.keys, rows.columns, strict=True):
                    files[f"{stems[key]}.bin"].write(offsets[key], column.data)
                    offsets[key] += column.nbytes
                row_lengths.append(rows.lengths)
            written = np.concatenate(row_lengths)
            for key, stem in stems.items():
                lengths = np.ones_like(written) if key in layout.scalar_keys else written
                for entry in index.entries(piece.first_row, first[key], lengths):
                    files[f"{stem}.idx"].write(*entry)
        return len(written), {name: file.receipts for name, file in files.items()}


def write_rows(
    plans: Plans, layout: Layout, folder: Path, workers: Workers
) -> dict[str, StoredFile]:
    """Fill `folder` with the .bin and .idx of each split and key."""
    sizes, indexes = {}, {}
    for (split, plan), key in product(plans.items(), layout.keys):
        stem, index = pair_name(split, key), IndexLayout(plan.rows, layout.dtype)
        elements = plan.rows if key in layout.scalar_keys else plan.elements
        sizes[f"{stem}.bin"] = elements * np.dtype(layout.dtype).itemsize
        sizes[f"{stem}.idx"], indexes[f"{stem}.idx"] = index.size, index
    needed, free = sum(sizes.values()), shutil.disk_usage(folder).free
    if needed > free:
        raise InputError(
            f"{folder.parent.parent}: the disk has {free / 1e9:.1f} GB free, and the dataset needs "
            f"{needed / 1e9:.1f} GB; a larger --sliding-stride or --layout documents needs less"
        )

    receipts: dict[str, list[Written]] = defaultdict(list)
    for name, size in sizes.items():
        with (folder / name).open("xb") as file:
            file.truncate(size)
        if name in indexes:
            with RangeWriter(folder / name) as writer:
                for entry in indexes[name].frame():
                    writer.write(*entry)
            receipts[name] += writer.receipts

    if needed < _LEAST_SHARED_BYTES:
        workers = InProcess()
    counts = {split: plan.rows for split, plan in plans.items()}
    tasks = [(split, piece) for split, plan in plans.items() for piece in plan.slices]
    with progress("write", sum(counts.values()), "rows") as advance:
        for rows, by_name in workers.map(SliceWriter(folder, layout, counts), tasks):
            advance(rows)
            for name, written in by_name.items():
                receipts[name] += written
    return {name: combine(folder / name, size, receipts[name]) for name, size in sizes.items()}
