"""The write stage: each slice's rows go straight to their place in the final files."""

import shutil
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from pipeline.corpus.layouts import Layout
from pipeline.corpus.parts import Part
from pipeline.corpus.planning import Plan, Slice
from pipeline.corpus.workers import InProcess, Workers
from pipeline.dataset.indexed import IndexLayout
from pipeline.dataset.manifest import StoredFile
from pipeline.dataset.ranges import RangeWriter, Written, combine
from pipeline.errors import InputError
from pipeline.progress import progress

_LEAST_SHARED_BYTES = 256 << 20  # Less is written here sooner than a worker could start.


@dataclass(frozen=True)
class SliceWriter:
    """A worker. Doing a slice twice is harmless: the same bytes go to the same place."""

    folder: Path
    layout: Layout
    index: IndexLayout

    def __call__(self, task: Slice) -> tuple[int, dict[str, list[Written]]]:
        """Return the number of rows written, and the receipts by file name."""
        part = Part(task.part)
        tokens, lengths = part.tokens()[task.first_token :], part.lengths().of(task.records)
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(RangeWriter(self.folder / name))
                for key in self.layout.keys
                for name in (f"{key}.bin", f"{key}.idx")
            }
            offset = task.first_element * np.dtype(self.layout.dtype).itemsize
            row_lengths = []
            for rows in self.layout.render(tokens, lengths):
                for key, column in zip(self.layout.keys, rows.columns, strict=True):
                    files[f"{key}.bin"].write(offset, column.data)
                offset += rows.columns[0].nbytes
                row_lengths.append(rows.lengths)
            written = np.concatenate(row_lengths)
            for entry in self.index.entries(task.first_row, task.first_element, written):
                for key in self.layout.keys:
                    files[f"{key}.idx"].write(*entry)
        return len(written), {name: file.receipts for name, file in files.items()}


def write_rows(plan: Plan, layout: Layout, folder: Path, workers: Workers) -> dict[str, StoredFile]:
    """Fill `folder` with each key's .bin and .idx."""
    index = IndexLayout(plan.rows, layout.dtype)
    sizes = {}
    for key in layout.keys:
        sizes[f"{key}.bin"] = plan.elements * np.dtype(layout.dtype).itemsize
        sizes[f"{key}.idx"] = index.size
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
        if name.endswith(".idx"):
            with RangeWriter(folder / name) as writer:
                for entry in index.frame():
                    writer.write(*entry)
            receipts[name] += writer.receipts

    if needed < _LEAST_SHARED_BYTES:
        workers = InProcess()
    with progress("write", plan.rows, "rows") as advance:
        for rows, by_name in workers.map(SliceWriter(folder, layout, index), plan.slices):
            advance(rows)
            for name, written in by_name.items():
                receipts[name] += written
    return {name: combine(folder / name, size, receipts[name]) for name, size in sizes.items()}
