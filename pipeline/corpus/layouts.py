"""Layouts: how records become rows. Counting needs lengths alone; only rendering reads tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.corpus.parts import Lengths
from pipeline.corpus.settings import PrepareSettings
from pipeline.dataset.indexed import IGNORED_LABEL
from pipeline.dataset.manifest import TokenizerFacts

Ints = NDArray[np.int64]

_MEGATRON_UINT16_LIMIT = 65_500
_RENDERED_ELEMENTS = 1 << 17  # Rows are built a few at a time, in buffers that stay in cache.


class Footprint(NamedTuple):
    """What each record adds to a dataset. A record with no rows is dropped as overlong."""

    rows: Ints
    elements: Ints
    padding: Ints
    labelled: Ints


class Rows(NamedTuple):
    lengths: Ints
    columns: tuple[NDArray[Any], ...]  # One per key. Valid until the next rows are rendered.


class Layout(Protocol):
    @property
    def keys(self) -> tuple[str, ...]: ...

    @property
    def dtype(self) -> str: ...

    def footprint(self, lengths: Lengths) -> Footprint: ...

    def render(self, tokens: NDArray[Any], lengths: Lengths) -> Iterator[Rows]:
        """The rows of records whose tokens lie back to back from the start of `tokens`."""


def make_layout(settings: PrepareSettings, tokenizer: TokenizerFacts, text_field: str) -> Layout:
    width = settings.seq_len + 1
    if settings.layout == "documents":
        dtype = "uint16" if tokenizer.vocab_size < _MEGATRON_UINT16_LIMIT else "int32"
        longest = width if settings.discard_overlong else np.iinfo(np.int32).max
        return Documents((f"{text_field}_document",), dtype, longest)
    stride = None if settings.discard_overlong else settings.sliding_stride
    return Padded(width, stride, settings.mask_overlap, tokenizer.eod_id)


@dataclass(frozen=True)
class Documents:
    """One unpadded row per record."""

    keys: tuple[str, ...]
    dtype: str
    longest: int

    def footprint(self, lengths: Lengths) -> Footprint:
        rows = (lengths.total <= self.longest).astype(np.int64)
        return Footprint(rows, rows * lengths.total, np.zeros_like(rows), rows * lengths.code)

    def render(self, tokens: NDArray[Any], lengths: Lengths) -> Iterator[Rows]:
        total = lengths.total
        kept = total <= self.longest
        column = tokens[: total.sum()]
        if not kept.all():
            column = column[np.repeat(kept, total)]
        yield Rows(total[kept], (column.astype(self.dtype, copy=False),))


@dataclass(frozen=True)
class Padded:
    """Rows of one width. A longer record becomes sliding windows, or with no stride is dropped."""

    width: int
    stride: int | None
    mask_overlap: bool
    pad_id: int

    keys = ("input_ids", "attention_mask", "labels")
    dtype = "int32"

    def footprint(self, lengths: Lengths) -> Footprint:
        rows, record, _, filled, context = self._windows(lengths)
        padding = np.maximum(self.width - lengths.total, 0)
        labelled = np.bincount(record, filled - context, len(rows)).astype(np.int64)
        return Footprint(rows, rows * self.width, padding, labelled)

    def render(self, tokens: NDArray[Any], lengths: Lengths) -> Iterator[Rows]:
        _, record, start, filled, context = self._windows(lengths)
        source = (np.cumsum(lengths.total) - lengths.total)[record] + start
        windows = np.stack([source, filled, context], axis=1)
        step = max(1, _RENDERED_ELEMENTS // self.width)
        buffers = np.empty((len(self.keys), step, self.width), self.dtype)
        for first in range(0, len(windows), step):
            batch = windows[first : first + step].tolist()
            ids, mask, labels = buffers[:, : len(batch)]
            mask[:] = 1
            for row, (at, size, unlabelled) in enumerate(batch):
                ids[row, :size] = tokens[at : at + size]
                labels[row, unlabelled:size] = ids[row, unlabelled:size]
                if unlabelled:
                    labels[row, :unlabelled] = IGNORED_LABEL
                if size < self.width:
                    ids[row, size:] = self.pad_id
                    mask[row, size:] = 0
                    labels[row, size:] = IGNORED_LABEL
            yield Rows(np.full(len(batch), self.width), (ids, mask, labels))

    def _windows(self, lengths: Lengths) -> tuple[Ints, Ints, Ints, Ints, Ints]:
        """Rows per record; then for each row its record, its start in that record, its number of
        tokens, and how many of those come before the first label."""
        stride = self.stride or 1
        last = np.maximum(lengths.total - self.width, 0)
        first = np.clip(lengths.prompt - self.width + stride, 0, last)
        rows = 1 - (first - last) // stride
        if self.stride is None:
            rows[last > 0] = 0

        record = np.repeat(np.arange(len(rows)), rows)
        nth = np.arange(len(record)) - (np.cumsum(rows) - rows)[record]
        regular = first[record] + nth * stride
        start = np.minimum(regular, last[record])
        first_label = lengths.prompt[record]
        if self.mask_overlap:
            first_label = np.where(nth > 0, regular - stride + self.width, first_label)
        filled = np.minimum(lengths.total, self.width)[record]
        return rows, record, start, filled, np.maximum(first_label - start, 0)
