"""A part: one unit's unpadded tokens, with what became of each of its lines.

The file has a section for each split: its tokens, then each record's two lengths and its label.
The rejects follow as JSON lines, then the summary as JSON, and last the summary's size. Parts live
only until their dataset is published.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

PART_VERSION = 2  # In every part's name. Raise it when the same input would give other bytes.
_RECORD_DTYPE = np.dtype(("<u4", 3))
_FOOTER_BYTES = 8


class Reject(NamedTuple):
    span: int  # In the unit.
    line: int  # As `RecordReader` numbers it.
    reason: str


class Records(NamedTuple):
    """Tokens per record, and its class. The code's count includes the EOD."""

    prompt: NDArray[np.int64]
    code: NDArray[np.int64]
    label: NDArray[np.int64]

    @classmethod
    def of_lengths(cls, code: NDArray[np.int64]) -> "Records":
        return cls(np.zeros_like(code), code, np.zeros_like(code))

    @classmethod
    def join(cls, runs: Sequence["Records"]) -> "Records":
        return cls(*(np.concatenate(column) for column in zip(*runs, strict=True)))

    @property
    def total(self) -> NDArray[np.int64]:
        return self.prompt + self.code

    def of(self, which: Any) -> "Records":
        return Records(*(column[which] for column in self))


class PartSummary(BaseModel):
    """All that a worker tells the driver about a unit."""

    token_dtype: str
    sections: list[tuple[int, int]] = []  # Tokens and records, by split.
    lines_per_span: list[int] = []  # Blank lines too: these give the line numbers in later spans.
    read: int = 0
    rejected: int = 0
    dropped: dict[str, int] = {}
    formatting: dict[str, int] = {}
    text_fields: dict[str, int] = {}
    untagged: int = 0
    classes: int = 0  # One more than the largest label.
    cut_short: str | None = None
    fallback: str | None = None  # Why the fast encoder was given up.


class PartWriter:
    """Tokens go to disk as they come. Those of the later splits wait in nameless files."""

    def __init__(self, file: BinaryIO, splits: int, folder: Path) -> None:
        self._file = file
        spools = [tempfile.TemporaryFile(dir=folder) for _ in range(splits - 1)]  # noqa: SIM115
        self._token_files: list[Any] = [file, *spools]
        self._records: list[list[Records]] = [[] for _ in range(splits)]

    def add(self, tokens: NDArray[Any], records: Records, splits: NDArray[np.int64]) -> None:
        for split, file in enumerate(self._token_files):
            mine = splits == split
            file.write((tokens if mine.all() else tokens[np.repeat(mine, records.total)]).data)
            self._records[split].append(records.of(mine))

    def finish(self, rejects: list[Reject], summary: PartSummary) -> None:
        for tokens, runs in zip(self._token_files, self._records, strict=True):
            if tokens is not self._file:
                with tokens:
                    tokens.seek(0)
                    shutil.copyfileobj(tokens, self._file)
            for run in runs:
                self._file.write(np.stack(run, axis=1).astype(_RECORD_DTYPE.base).tobytes())
            counts = sum(int(run.total.sum()) for run in runs), sum(len(run.code) for run in runs)
            summary.sections.append(counts)
        summary.rejected = len(rejects)
        self._file.writelines(json.dumps(reject).encode() + b"\n" for reject in sorted(rejects))
        size = self._file.write(json.dumps(summary.model_dump()).encode())
        self._file.write(size.to_bytes(_FOOTER_BYTES, "little"))


@dataclass(frozen=True)
class Section:
    """The records of one part that belong to one split."""

    path: Path
    offset: int
    token_dtype: str
    token_count: int
    record_count: int

    @property
    def end(self) -> int:
        return self._records_at + self.record_count * _RECORD_DTYPE.itemsize

    @property
    def _records_at(self) -> int:
        return self.offset + self.token_count * np.dtype(self.token_dtype).itemsize

    def tokens(self) -> NDArray[Any]:
        return np.asarray(
            np.memmap(self.path, self.token_dtype, "r", self.offset, self.token_count)
        )

    def records(self) -> Records:
        rows = np.fromfile(self.path, _RECORD_DTYPE, self.record_count, offset=self._records_at)
        return Records(*rows.astype(np.int64).reshape(-1, 3).T)


class Part:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            file.seek(-_FOOTER_BYTES, os.SEEK_END)
            size = int.from_bytes(file.read(), "little")
            file.seek(-_FOOTER_BYTES - size, os.SEEK_END)
            self.summary = PartSummary.model_validate(json.loads(file.read(size)))
        self.sections: list[Section] = []
        for counts in self.summary.sections:
            offset = self.sections[-1].end if self.sections else 0
            self.sections.append(Section(path, offset, self.summary.token_dtype, *counts))

    def rejects(self) -> Iterator[Reject]:
        with self.path.open("rb") as file:
            file.seek(self.sections[-1].end)
            for _ in range(self.summary.rejected):
                yield Reject(*json.loads(file.readline()))
