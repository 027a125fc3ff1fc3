"""The tokenize stage: one unit through the whole record path, into one part."""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.corpus.parts import PartSummary, PartWriter, Records, Reject
from pipeline.corpus.settings import PrepareSettings
from pipeline.corpus.texts import TextMaker, Texts
from pipeline.corpus.units import Unit
from pipeline.corpus.workspace import Workspace
from pipeline.dataset.manifest import TokenizerFacts
from pipeline.records.parsing import MalformedError
from pipeline.records.reading import RecordReader
from pipeline.storage import publishing
from pipeline.tokenizer.encoders import (
    Encoded,
    FastEncoder,
    FastEncoderError,
    ReferenceEncoder,
    UnencodableError,
)
from pipeline.tokenizer.loading import CorpusTokenizer

_BATCH_CHARS = 4 << 20
_ENTRY_CHARS = 200  # What a record costs in memory, however short it is.

Encode = Callable[[list[str]], Encoded]
Admit = Callable[[int, int], None]  # Of a span and a line, as `RecordReader` has it.


class _Item(NamedTuple):
    span: int
    line: int
    texts: Texts


class UnitTokenizer:
    """Doing a unit twice is harmless: its part has the same name and the same bytes."""

    def __init__(
        self, settings: PrepareSettings, tokenizer: TokenizerFacts, workspace: Workspace
    ) -> None:
        self._workspace = workspace
        self._splits = len(settings.split) or 1
        self._dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
        self._eod_id = tokenizer.eod_id if settings.appends_eod else None
        self._make_texts = TextMaker(settings)
        definition = (workspace.tokenizer / "tokenizer.json").read_bytes().decode()
        self._reference = ReferenceEncoder(definition, match_special=settings.is_codexglue)
        self._fast: FastEncoder | None = None
        self._fallback: str | None = None
        try:
            self._fast = (
                None if self._reference.closed else FastEncoder(definition, self._reference)
            )
        except FastEncoderError as error:
            self._fallback = f"it does not support this tokenizer ({error})"

    def __call__(self, unit: Unit, admit: Admit | None = None, singly: bool = False) -> PartSummary:
        """Write the unit's part. `singly` finishes each record before it reads the next."""
        write = partial(self._write_part, unit, admit, 0 if singly else _BATCH_CHARS)
        if self._fast:
            try:
                return write(self._fast)
            except FastEncoderError as error:
                # A sample only finds some faults, so an encoder caught once is not used again.
                self._fast = None
                self._fallback = f"{error} in {unit.spans[0].shard.path}; that unit was redone"
        return write(self._reference)

    def _write_part(
        self, unit: Unit, admit: Admit | None, batch_chars: int, encode: Encode
    ) -> PartSummary:
        summary = PartSummary(token_dtype=self._dtype, fallback=self._fallback)
        path = self._workspace.part(unit.name)
        folder = path.parent if isinstance(path, Path) else None
        with publishing(path) as file, closing(PartWriter(file, self._splits, folder)) as part:
            for batch, rejects in _batches(self._read(unit, admit, summary), batch_chars):
                items, encoded = _encode(batch, encode, rejects)
                tokens = encoded.ids.astype(self._dtype)
                prompt, code = np.diff(encoded.offsets).reshape(-1, 2).T
                if self._eod_id is not None:
                    tokens, code = np.insert(tokens, encoded.offsets[2::2], self._eod_id), code + 1
                label, split = np.array([item.texts[2:] for item in items], int).reshape(-1, 2).T
                filled = prompt + code > 0  # A closed vocabulary has no tokens for spaces.
                if empty := int((~filled).sum()):
                    summary.dropped["empty"] = summary.dropped.get("empty", 0) + empty
                summary.classes = max(summary.classes, int(label.max(initial=-1)) + 1)
                part.add(tokens, Records(prompt, code, label).of(filled), split[filled])
                part.reject(rejects)
            part.finish(summary)
        return summary

    def _read(
        self, unit: Unit, admit: Admit | None, summary: PartSummary
    ) -> Iterator[_Item | Reject]:
        make_texts, read = self._make_texts, 0
        for index, (shard, start, end, _) in enumerate(unit.spans):
            in_span = partial(admit, index) if admit else None
            reader = RecordReader(shard, start, end, make_texts.field, make_texts.fields, in_span)
            for line, record in reader:
                read += 1
                try:
                    if isinstance(record, MalformedError):
                        raise record
                    if texts := make_texts(record, summary):
                        yield _Item(index, line, texts)
                except MalformedError as error:
                    yield Reject(index, line, str(error))
            if shard.is_remote:  # An ETag can come back, and a part of other bytes must not wait.
                shard.check_unchanged()
            summary.cut_short = summary.cut_short or reader.cut_short
            summary.lines_per_span.append(reader.lines)
        summary.read = read


def facts_of(tokenizer: CorpusTokenizer) -> TokenizerFacts:
    return TokenizerFacts.model_validate(tokenizer, from_attributes=True)


def _batches(
    entries: Iterator[_Item | Reject], most_chars: int
) -> Iterator[tuple[list[_Item], list[Reject]]]:
    batch: list[_Item] = []
    rejects: list[Reject] = []
    size = 0
    for entry in entries:
        size += _ENTRY_CHARS
        if isinstance(entry, Reject):
            rejects.append(entry)
        else:
            batch.append(entry)
            size += len(entry.texts.prompt) + len(entry.texts.code)
        if size >= most_chars:
            yield batch, rejects
            batch, rejects, size = [], [], 0
    if size:
        yield batch, rejects


def _encode(
    items: list[_Item], encode: Encode, rejects: list[Reject]
) -> tuple[list[_Item], Encoded]:
    """Encode prompt, code, prompt, code, ..., without the records that the tokenizer fails on."""
    try:
        return items, encode([text for item in items for text in item.texts[:2]])
    except UnencodableError as error:
        faults = {index // 2: reason for index, reason in error.reasons.items()}
    rejects += [Reject(items[at].span, items[at].line, reason) for at, reason in faults.items()]
    return _encode([item for at, item in enumerate(items) if at not in faults], encode, rejects)
