"""A part: one unit's unpadded tokens, with what became of each of its lines.

The file is the tokens, each record's two lengths, the rejects as JSON lines, the summary as JSON,
and last the summary's size. Parts live only until their dataset is published.
"""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

PART_VERSION = 1  # In every part's name. Raise it when the same input would give other bytes.
_LENGTH_DTYPE = np.dtype("<u4")
_FOOTER_BYTES = 8


class Reject(NamedTuple):
    span: int  # In the unit.
    line: int  # In the span, from 1.
    reason: str


class Lengths(NamedTuple):
    """Tokens per record. The code's count includes the EOD."""

    prompt: NDArray[np.int64]
    code: NDArray[np.int64]

    @property
    def total(self) -> NDArray[np.int64]:
        return self.prompt + self.code

    def of(self, records: Any) -> "Lengths":
        return Lengths(self.prompt[records], self.code[records])


class PartSummary(BaseModel):
    """All that a worker tells the driver about a unit."""

    token_dtype: str
    tokens: int = 0
    records: int = 0
    lines_per_span: list[int] = []  # Blank lines too: these give the line numbers in later spans.
    read: int = 0
    rejected: int = 0
    dropped: dict[str, int] = {}
    formatting: dict[str, int] = {}
    text_fields: dict[str, int] = {}
    untagged: int = 0
    cut_short: str | None = None
    fallback: str | None = None  # Why the fast encoder was given up.


def append_index(
    file: BinaryIO, lengths: list[NDArray[np.int64]], rejects: list[Reject], summary: PartSummary
) -> None:
    """Finish a part whose tokens are already in `file`. Each of `lengths` is [records, 2]."""
    for pairs in lengths:
        file.write(pairs.astype(_LENGTH_DTYPE).tobytes())
    file.writelines(json.dumps(reject).encode() + b"\n" for reject in rejects)
    size = file.write(summary.model_dump_json().encode())
    file.write(size.to_bytes(_FOOTER_BYTES, "little"))


class Part:
    def __init__(self, path: Path) -> None:
        self.path = path
        with path.open("rb") as file:
            file.seek(-_FOOTER_BYTES, os.SEEK_END)
            size = int.from_bytes(file.read(), "little")
            file.seek(-_FOOTER_BYTES - size, os.SEEK_END)
            self.summary = PartSummary.model_validate_json(file.read(size))
        self._lengths_at = self.summary.tokens * np.dtype(self.summary.token_dtype).itemsize

    def tokens(self) -> NDArray[Any]:
        return np.asarray(
            np.memmap(self.path, self.summary.token_dtype, "r", 0, self.summary.tokens)
        )

    def lengths(self) -> Lengths:
        count = 2 * self.summary.records
        pairs = np.fromfile(self.path, _LENGTH_DTYPE, count, offset=self._lengths_at)
        return Lengths(*pairs.astype(np.int64).reshape(-1, 2).T)

    def rejects(self) -> Iterator[Reject]:
        with self.path.open("rb") as file:
            file.seek(self._lengths_at + 2 * self.summary.records * _LENGTH_DTYPE.itemsize)
            for _ in range(self.summary.rejected):
                yield Reject(*json.loads(file.readline()))
