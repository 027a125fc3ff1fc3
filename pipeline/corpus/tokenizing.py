"""The tokenize stage: one unit through the whole record path, into one part."""

from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from pipeline.corpus.parts import PartSummary, Reject, append_index
from pipeline.corpus.settings import PrepareSettings
from pipeline.corpus.texts import TextMaker
from pipeline.corpus.units import Unit
from pipeline.corpus.workspace import Workspace
from pipeline.dataset.manifest import TokenizerFacts
from pipeline.records.decoding import CutShortError
from pipeline.records.lines import read_lines
from pipeline.records.parsing import MalformedError, is_blank, parse_record
from pipeline.storage import publishing
from pipeline.tokenizer.encoders import Encoded, FastEncoder, FastEncoderError, ReferenceEncoder

_BATCH_CHARS = 4 << 20


class UnitTokenizer:
    """A worker. Doing a unit twice is harmless: its part has the same name and the same bytes."""

    def __init__(
        self, settings: PrepareSettings, tokenizer: TokenizerFacts, workspace: Workspace
    ) -> None:
        self._tokenizer = tokenizer
        self._workspace = workspace
        self._make_texts = TextMaker(settings)
        definition = Path(workspace.tokenizer, "tokenizer.json").read_text(encoding="utf-8")
        self._reference = ReferenceEncoder(definition)
        self._fast: FastEncoder | None = None
        self._fallback: str | None = None
        try:
            self._fast = FastEncoder(definition, self._reference)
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

    def _write_part(self, unit: Unit, encode: Callable[[list[str]], Encoded]) -> PartSummary:
        dtype = "<u2" if self._tokenizer.vocab_size <= 1 << 16 else "<u4"
        summary = PartSummary(token_dtype=dtype, fallback=self._fallback)
        lengths = []
        rejects: list[Reject] = []
        with publishing(self._workspace.part(unit.name)) as file:
            for texts in _batches(self._read_texts(unit, summary, rejects)):
                encoded = encode(texts)
                ids = encoded.ids.astype(dtype)
                tokens = np.insert(ids, encoded.offsets[2::2], self._tokenizer.eod_id)
                file.write(tokens.data)
                lengths.append(np.diff(encoded.offsets).reshape(-1, 2) + np.array([0, 1]))
                summary.tokens += len(tokens)
                summary.records += len(texts) // 2
            summary.rejected = len(rejects)
            append_index(file, lengths, rejects, summary)
        return summary

    def _read_texts(
        self, unit: Unit, summary: PartSummary, rejects: list[Reject]
    ) -> Iterator[tuple[str, str]]:
        read = 0
        for index, span in enumerate(unit.spans):
            number = 0
            try:
                for number, line in enumerate(read_lines(span.shard.path, span.start, span.end), 1):
                    if is_blank(line):
                        continue
                    read += 1
                    try:
                        if texts := self._make_texts(parse_record(line), summary):
                            yield texts
                    except MalformedError as error:
                        rejects.append(Reject(index, number, str(error)))
            except CutShortError as error:
                read += 1
                summary.cut_short = str(error)
                rejects.append(Reject(index, number + 1, "the archive is cut short here"))
            summary.lines_per_span.append(number)
        summary.read = read


def _batches(pairs: Iterator[tuple[str, str]]) -> Iterator[list[str]]:
    """Lists of prompt, code, prompt, code, ..., which is the order of the tokens in a part."""
    texts: list[str] = []
    size = 0
    for prompt, code in pairs:
        texts += (prompt, code)
        size += len(prompt) + len(code)
        if size >= _BATCH_CHARS:
            yield texts
            texts, size = [], 0
    if texts:
        yield texts
