"""Megatron's mmap format: elements back to back in `.bin`, and where they lie in `.idx`.

The index is a 34-byte header and three arrays: an i32 length and an i64 byte offset for each
sequence, then the i64 document index. Here every sequence is one document.
"""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.errors import InputError

IGNORED_LABEL = -100

_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_CODES = {name: code for code, name in _DTYPES.items()}
_CHECKED_ROWS = 1 << 20

# Bytes, and the offset in a file where they belong.
Placed = tuple[int, bytes]


@dataclass(frozen=True)
class IndexLayout:
    """Where each entry of an index goes, so that many writers can fill one file."""

    rows: int
    dtype: str

    @property
    def offsets_at(self) -> int:
        return _HEADER.size + 4 * self.rows

    @property
    def documents_at(self) -> int:
        return _HEADER.size + 12 * self.rows

    @property
    def size(self) -> int:
        return self.documents_at + 8 * (self.rows + 1)

    def frame(self) -> list[Placed]:
        """The bytes that belong to no row: the header and the document index's leading zero."""
        header = _HEADER.pack(_MAGIC, _VERSION, _CODES[self.dtype], self.rows, self.rows + 1)
        return [(0, header), (self.documents_at, bytes(8))]

    def entries(self, row: int, element: int, lengths: NDArray[np.int64]) -> list[Placed]:
        """The entries of consecutive rows, the first of which is `row` and starts at `element`."""
        offsets = (element + np.cumsum(lengths) - lengths) * np.dtype(self.dtype).itemsize
        documents = np.arange(row + 1, row + len(lengths) + 1)
        return [
            (_HEADER.size + 4 * row, lengths.astype("<i4").tobytes()),
            (self.offsets_at + 8 * row, offsets.astype("<i8").tobytes()),
            (self.documents_at + 8 * (row + 1), documents.astype("<i8").tobytes()),
        ]


class IndexedReader:
    """The rows of `STEM.bin` and `STEM.idx`. Opening checks their sizes and reads no row."""

    def __init__(self, stem: str) -> None:
        self._index, self._data = Path(f"{stem}.idx"), Path(f"{stem}.bin")
        with self._index.open("rb") as file:
            header = file.read(_HEADER.size)
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            raise InputError(f"{self._index}: not a Megatron index")
        _, version, code, rows, documents = _HEADER.unpack(header)
        if version != _VERSION or code not in _DTYPES:
            raise InputError(f"{self._index}: unknown version {version} or element type {code}")
        self.dtype = np.dtype(_DTYPES[code])
        layout = IndexLayout(rows, self.dtype.name)
        _check_size(self._index, layout.documents_at + 8 * documents)

        index = np.memmap(self._index, np.uint8, "r")
        self._lengths = np.frombuffer(index, "<i4", rows, _HEADER.size)
        self._offsets = np.frombuffer(index, "<i8", rows, layout.offsets_at)
        size = self._span(rows - 1)[1] if rows else 0
        _check_size(self._data, size)
        self._bytes = np.memmap(self._data, np.uint8, "r") if size else np.empty(0, np.uint8)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, row: int) -> NDArray[Any]:
        start, end = self._span(row)
        if not 0 <= start <= end <= len(self._bytes):
            raise InputError(f"{self._index}: row {row} lies outside {self._data.name}")
        return np.asarray(self._bytes[start:end]).view(self.dtype)

    def check_index(self) -> None:
        """Raise unless each row starts where the one before it ends."""
        end = 0
        for row in range(0, len(self), _CHECKED_ROWS):
            rows = slice(row, row + _CHECKED_ROWS)
            sizes = self._lengths[rows].astype(np.int64) * self.dtype.itemsize
            ends = end + np.cumsum(sizes)
            if len(wrong := np.flatnonzero((self._offsets[rows] != ends - sizes) | (sizes < 0))):
                raise InputError(f"{self._index}: the entry of row {row + wrong[0]} is damaged")
            end = int(ends[-1])

    def _span(self, row: int) -> tuple[int, int]:
        start = int(self._offsets[row])
        return start, start + int(self._lengths[row]) * self.dtype.itemsize


def _check_size(path: Path, expected: int) -> None:
    if (size := path.stat().st_size) != expected:
        raise InputError(f"{path}: {size:,} bytes where the index calls for {expected:,}")
