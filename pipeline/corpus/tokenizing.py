"""The tokenize stage: one unit through the whole record path, into one part."""

from collections.abc import Callable, Iterator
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

_BATCH_CHARS = 4 << 20

Encode = Callable[[list[str]], Encoded]


class _Item(NamedTuple):
    span: int
    line: int
    texts: Texts


class UnitTokenizer:
    """A worker. Doing a unit twice is harmless: its part has the same name and the same bytes."""

    def __init__(
        self, settings: PrepareSettings, tokenizer: TokenizerFacts, workspace: Workspace
    ) -> None:
        self._workspace = workspace
        self._splits = len(settings.split) or 1
        self._dtype = "<u2" if tokenizer.vocab_size <= 1 << 16 else "<u4"
        self._eod_id = tokenizer.eod_id if settings.appends_eod else None
        self._make_texts = TextMaker(settings)
        definition = Path(workspace.tokenizer, "tokenizer.json").read_text(encoding="utf-8")
        self._reference = ReferenceEncoder(definition, match_special=settings.is_codexglue)
        self._fast: FastEncoder | None = None
        self._fallback: str | None = None
        try:
            self._fast = (
                None if self._reference.closed else FastEncoder(definition, self._reference)
            )
        except FastEncoderError as error:
            self._fallback = f"it does not support this tokenizer ({error})"

    def __call__(self, unit: Unit) -> tuple[int, PartSummary]:
        """Write the unit's part. Return the unit's weight, for progress, and the summary."""
        if self._fast:
            try:
                return unit.weight, self._write_part(unit, self._fast)
            except FastEncoderError as error:
                # A sample only finds some faults, so an encoder caught once is not used again.
                self._fast = None
                self._fallback = f"{error} in {unit.spans[0].shard.path}; that unit was redone"
        return unit.weight, self._write_part(unit, self._reference)

    def _write_part(self, unit: Unit, encode: Encode) -> PartSummary:
        summary = PartSummary(token_dtype=self._dtype, fallback=self._fallback)
        rejects: list[Reject] = []
        path = self._workspace.part(unit.name)
        with publishing(path) as file:
            part = PartWriter(file, self._splits, path.parent)
            for batch in _batches(self._read(unit, summary, rejects)):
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
            part.finish(rejects, summary)
        return summary

    def _read(self, unit: Unit, summary: PartSummary, rejects: list[Reject]) -> Iterator[_Item]:
        make_texts, read = self._make_texts, 0
        for index, span in enumerate(unit.spans):
            reader = RecordReader(
                span.shard, span.start, span.end, make_texts.field, make_texts.fields
            )
            for line, record in reader:
                read += 1
                try:
                    if isinstance(record, MalformedError):
                        raise record
                    if texts := make_texts(record, summary):
                        yield _Item(index, line, texts)
                except MalformedError as error:
                    rejects.append(Reject(index, line, str(error)))
            summary.cut_short = summary.cut_short or reader.cut_short
            summary.lines_per_span.append(reader.lines)
        summary.read = read


def _batches(items: Iterator[_Item]) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item.texts.prompt) + len(item.texts.code)
        if size >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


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
