"""`--redact`. A secret becomes a word or an address, so the code around it still parses."""

import re
from collections.abc import Iterator
from functools import cache

from pipeline.corpus.formatting.limits import STRINGS_AND_COMMENTS

REDACTED, EMAIL = "REDACTED", "user@example.com"

# A prefix, which a search finds quickly, and the rest.
_TOKENS = [
    re.compile(rf"{start}(?:(?<![A-Za-z0-9]{start})|(?<=\\[nrt]{start})){rest}(?![A-Za-z0-9])")
    for start, rest in (
        ("AKIA", "[A-Z0-9]{16}"),  # AWS
        ("ASIA", "[A-Z0-9]{16}"),
        ("AIza", r"[\w-]{35}"),  # Google
        ("gh[pousr]_", "[A-Za-z0-9]{36,255}"),  # GitHub
        ("github_pat_", r"\w{60,255}"),
        ("glpat-", r"[\w-]{20,255}"),  # GitLab
        ("hf_", "(?=[a-z]*[A-Z])[A-Za-z]{34}"),  # Hugging Face
        ("npm_", "[A-Za-z0-9]{36}"),
        ("pypi-AgE", r"[\w-]{50,999}"),
        ("sk-", r"(?=[a-z0-9_-]{0,40}[A-Z])[\w-]{32,255}"),  # OpenAI and Anthropic
        ("sk_(?:live|test)_", "[A-Za-z0-9]{24,255}"),  # Stripe
        ("xox[abeprs]-", "[0-9][A-Za-z0-9-]{15,255}"),  # Slack
        ("eyJ", r"[\w-]{8,2000}+\.eyJ[\w-]{8,9000}+\.[\w-]{16,2000}"),  # A JSON Web Token
    )
]
_KEY_MARKER = re.compile(r"-----(BEGIN|END) [A-Z0-9 ]{0,30}PRIVATE KEY(?: BLOCK)?-----")
_KEY_CHARS, _EXCERPT_CHARS = 16_384, 600
_KEY_RUN = re.compile(r"\\.|([A-Za-z0-9][A-Za-z0-9+/]*+=*|[+/][A-Za-z0-9+/]{8,}+=*)")
_FULL_LINE = 40  # Of a key, at least.
_DOMAIN = re.compile(
    r"@((?:[A-Za-z0-9-]{1,63}\.){1,6}(?:com|org|net|edu|gov|mil|info|biz|dev|app|xyz|name|[a-z]{2}))"
    r"(?![\w(\[-]|\.\w)",
    re.IGNORECASE,
)
_MAILBOX = re.compile(r"(?:\\(?:x..|u....|U.{8}|\d{1,3}|.)|%[a-z])|([\w.+-])")
_NO_PERSON = re.compile(r"git@.*|.*[@.]example\.(com|org|net)", re.IGNORECASE)

Secret = tuple[int, int, str]  # Where it starts and ends, and its kind.


def redact(text: str, is_python: bool, counts: dict[str, int]) -> str:
    found = sorted([*_keys(text), *_tokens(text), *_emails(text, is_python)])
    pieces, done = [], 0
    for start, end, kind in found:
        if start >= done:
            pieces += [text[done:start], EMAIL if kind == "email" else REDACTED]
            if kind:
                counts[kind] = counts.get(kind, 0) + 1
        done = max(done, end)
    return "".join([*pieces, text[done:]])


def excerpt(text: str) -> str:
    """The start of a text, for a report. It never has a secret that `redact` knows."""
    shown = redact(text[: _EXCERPT_CHARS + _KEY_CHARS], False, {})
    return shown[:_EXCERPT_CHARS] + "\n..." * (len(shown) > _EXCERPT_CHARS)


def _tokens(text: str) -> Iterator[Secret]:
    return ((*match.span(), "token") for pattern in _TOKENS for match in pattern.finditer(text))


def _keys(text: str) -> Iterator[Secret]:
    """Each line of a key by itself, so that quotes and operators between them stay."""
    markers = list(_KEY_MARKER.finditer(text)) if "PRIVATE KEY" in text else []
    for marker, following in zip(markers, [*markers[1:], None], strict=False):
        if marker[1] == "END":
            continue
        end = min(following.start() if following else len(text), marker.end() + _KEY_CHARS)
        runs = [run.span() for run in _KEY_RUN.finditer(text, marker.end(), end) if run[1]]
        full = [index for index, (a, b) in enumerate(runs) if b - a >= _FULL_LINE]
        if not full:
            continue  # Code that only names the marker.
        is_closed = following and following[1] == "END" and following.start() == end
        # Short runs are the last line, or what joins the lines, such as a string's prefix.
        long = [(a, b) for a, b in runs[full[0] : None if is_closed else full[-1] + 1] if b - a > 3]
        lines = [(a, b) for a, b in long[:-1] if b - a >= 16] + long[-1:]
        yield from ((a, b, "" if n else "private_key") for n, (a, b) in enumerate(lines))


def _emails(text: str, is_python: bool) -> Iterator[Secret]:
    @cache
    def prose() -> bytearray:
        """In Python, `a@b.io` outside strings and comments is a matrix product."""
        inside = bytearray(len(text))
        for match in STRINGS_AND_COMMENTS.finditer(text):
            inside[match.start() : match.end()] = b"\1" * len(match[0])
        return inside

    for domain in _DOMAIN.finditer(text):
        at = start = domain.start()
        steps = {m.start() for m in _MAILBOX.finditer(text, max(at - 80, 0), at) if m[1]}
        while start - 1 in steps:  # It stops short of an escape, as in "\nme@host.org".
            start -= 1
        while start < at and not text[start].isalnum():
            start += 1
        is_address = start < at and not _NO_PERSON.fullmatch(text, start, domain.end())
        if is_address and (not is_python or prose()[at]):
            yield start, domain.end(), "email"
