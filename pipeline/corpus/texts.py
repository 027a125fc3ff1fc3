"""One record to the two texts that are tokenized: pick the fields, format, tag."""

from typing import Any

from pipeline.corpus.formatting import BlackFormatter, continues_prompt
from pipeline.corpus.languages import PYTHON, TAGS, language_of
from pipeline.corpus.parts import PartSummary
from pipeline.corpus.settings import PrepareSettings
from pipeline.records.parsing import text_field

DEFAULT_FIELD = "code"
_FALLBACK_FIELDS = ("content", "text")


class TextMaker:
    def __init__(self, settings: PrepareSettings) -> None:
        self._settings = settings
        self._black = BlackFormatter() if settings.format == "black" else None

    def __call__(self, record: dict[str, Any], summary: PartSummary) -> tuple[str, str] | None:
        """Return (prompt, code), or None for a drop, and count what happened in `summary`."""
        settings = self._settings
        field = settings.text_field or _find_field(record)
        code = text_field(record, field)
        prompt = text_field(record, "prompt") if settings.mode == "prompt" else ""
        _count(summary.text_fields, field)

        language = settings.language
        if language is None and (self._black or settings.tag_language):
            language = language_of(record)
        if self._black and code:
            if language not in (None, PYTHON):
                outcome = "other_language"
            elif settings.mode == "prompt" and continues_prompt(prompt, code):
                outcome = "fragment"
            else:
                code, outcome = self._black(code)
            _count(summary.formatting, outcome)
        if not code:
            _count(summary.dropped, "empty")
            return None

        if settings.language or settings.tag_language:
            if tag := TAGS.get(language or ""):
                code = f"{tag}\n{code}"
            else:
                summary.untagged += 1
        return prompt, code


def _find_field(record: dict[str, Any]) -> str:
    if DEFAULT_FIELD in record:
        return DEFAULT_FIELD
    present = [field for field in _FALLBACK_FIELDS if field in record]
    return present[0] if len(present) == 1 else DEFAULT_FIELD


def _count(counts: dict[str, int], name: str) -> None:
    counts[name] = counts.get(name, 0) + 1
