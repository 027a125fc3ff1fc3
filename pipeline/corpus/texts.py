"""One record to the two texts that are tokenized: pick the fields, format, tag."""

import hashlib
import re
from bisect import bisect_right
from itertools import accumulate
from typing import Any, NamedTuple

from pipeline.corpus import chess
from pipeline.corpus.formatting.choice import make_formatter
from pipeline.corpus.formatting.limits import continues_prompt
from pipeline.corpus.languages import PYTHON, TAGS, language_of
from pipeline.corpus.parts import PartSummary
from pipeline.corpus.settings import PrepareSettings
from pipeline.records.parsing import MalformedError, text_field
from pipeline.tokenizer import codexglue

TEXT_FIELDS = ("code", "content", "text")
_REPOSITORY_FIELDS = (
    "repo",
    "repo_name",
    "repository",
    "repository_name",
    "max_stars_repo_name",
    "nwo",
)
_LANGUAGE_FIELDS = ("language", "lang", "path")
_MOST_CLASSES = 1 << 20


class Texts(NamedTuple):
    prompt: str
    code: str
    label: int = 0
    split: int = 0


class TextMaker:
    def __init__(self, settings: PrepareSettings) -> None:
        self._settings = settings
        self._format = make_formatter(settings.format, settings.cache, not settings.dry_run)
        self._labels = {name: index for index, name in enumerate(settings.labels)}
        self._numbered = any(map(str.isdecimal, self._labels))  # Then a number is never an index.
        self._split_ends = [end / sum(settings.split) for end in accumulate(settings.split)][:-1]
        self.field, self.fields = settings.main_field, used_fields(settings)

    def __call__(self, record: dict[str, Any], summary: PartSummary) -> Texts | None:
        """Return the texts, or None for a drop, and count what happened in `summary`."""
        settings = self._settings
        if settings.rook_task:
            position, rest, label = chess.read_example(record, self.field, settings.rook_task)
            pair = (position, rest) if settings.mode == "prompt" else ("", position + rest)
            return Texts(*pair, label, self._split({}, position))

        field = settings.text_field or find_field(record, self.field)
        code = text_field(record, field)
        prompt = text_field(record, "prompt") if settings.mode == "prompt" else ""
        label = self._label(record) if settings.layout == "labelled" else 0
        split = self._split(record, prompt + code) if self._split_ends else 0
        _count(summary.text_fields, field)

        language = settings.language
        if language is None and (self._format or settings.tag_language):
            language = language_of(record)
        if self._format and code:
            if language not in (None, PYTHON):
                outcome = "other_language"
            elif settings.mode == "prompt" and continues_prompt(prompt, code):
                outcome = "fragment"
            else:
                code, outcome = self._format(code)
            _count(summary.formatting, outcome)
        if not code or (settings.is_codexglue and code.isspace()):
            _count(summary.dropped, "empty")
            return None

        if settings.is_codexglue:
            code = codexglue.wrap(code)
        elif settings.layout != "labelled" and (settings.language or settings.tag_language):
            if tag := TAGS.get(language or ""):
                code = f"{tag}\n{code}"
            else:
                summary.untagged += 1
        return Texts(prompt, code, label, split)

    def _label(self, record: dict[str, Any]) -> int:
        value = record.get("label")
        if isinstance(value, str | int) and (name := str(value).strip()) in self._labels:
            return self._labels[name]
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,9}(\.0*)?\s*", value):
            value = float(value)
        limit = len(self._labels) or _MOST_CLASSES
        if isinstance(value, int | float) and value % 1 == 0:
            if str(int(value)) in self._labels:
                return self._labels[str(int(value))]
            if self._numbered:
                raise MalformedError(f"`label` is {value!a:.60}, which is not in --labels")
            if 0 <= value < limit:
                return int(value)
        if value is None:
            raise MalformedError("no `label` field, or it is null")
        raise MalformedError(
            f"`label` is {value!a:.60}, which is neither an integer from 0 to {limit - 1} "
            "nor a name in --labels"
        )

    def _split(self, record: dict[str, Any], text: str) -> int:
        """By the repository, or else the text as it was read, so that copies stay together."""
        names = (record.get(field) for field in _REPOSITORY_FIELDS)
        key = next((str(n) for n in names if isinstance(n, str | int) and n != ""), text)
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
        return bisect_right(self._split_ends, int.from_bytes(digest[:6]) / (1 << 48))


def used_fields(settings: PrepareSettings) -> set[str]:
    fields = {settings.main_field, "prompt", "label", *TEXT_FIELDS, *chess.FIELDS}
    return fields.union(_LANGUAGE_FIELDS, _REPOSITORY_FIELDS)


def find_field(record: dict[str, Any], usual: str) -> str:
    """The usual field, or without it the only one of the other common names that is there."""
    if usual in record:
        return usual
    present = [field for field in TEXT_FIELDS if field in record]
    return present[0] if len(present) == 1 else usual


def _count(counts: dict[str, int], name: str) -> None:
    counts[name] = counts.get(name, 0) + 1
