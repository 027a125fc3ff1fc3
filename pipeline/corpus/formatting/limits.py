"""Code that is not given to a formatter."""

import re

import numpy as np

MAX_BYTES = 1 << 20
MAX_BRACKET_DEPTH = 200  # Python's own limit.
MAX_OPERATORS_PER_LINE = 2000  # black takes more than linear time to split a line.

STRINGS_AND_COMMENTS = re.compile(
    r"""\#[^\n]*+
    | \"\"\"(?:[^"\\]++|\\.|"(?!""))*+(?:\"\"\")? | '''(?:[^'\\]++|\\.|'(?!''))*+(?:''')?
    | "(?:[^"\\\n]++|\\.)*+"? | '(?:[^'\\\n]++|\\.)*+'?""",
    re.VERBOSE | re.DOTALL,
)
_SYNTAX = b"([{,:.+-*/%&|^<>=@\n)]}"
_ALL_ELSE = bytes(set(range(256)).difference(_SYNTAX))
_DEPTH_CHANGE = bytes((byte in b"([{") + 255 * (byte in b")]}") for byte in range(256))  # int8


def continues_prompt(prompt: str, code: str) -> bool:
    """Whether the code is a fragment, which black would wrongly dedent or end."""
    first_line = re.match(r"(?:[ \t]*\r?\n)*+[ \t]", code)
    return first_line is not None or (prompt != "" and not prompt.endswith("\n"))


def exceeded_limit(code: str) -> str | None:
    data = code.encode()
    if len(data) >= MAX_BYTES:
        return "too_large"
    # Finding the strings is slow next to ruff, and most code is within the limits even with them.
    return _shape_limit(data) and _shape_limit(STRINGS_AND_COMMENTS.sub("", code).encode())


def _shape_limit(data: bytes) -> str | None:
    syntax = data.translate(None, _ALL_ELSE)
    if len(syntax) <= MAX_BRACKET_DEPTH:
        return None
    if np.frombuffer(syntax.translate(_DEPTH_CHANGE), np.int8).cumsum().max() > MAX_BRACKET_DEPTH:
        return "too_nested"
    if max(map(len, syntax.translate(None, b")]}").split(b"\n"))) > MAX_OPERATORS_PER_LINE:
        return "too_dense"
    return None
