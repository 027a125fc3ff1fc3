"""black, behind limits that depend on the text alone, so the output never depends on load."""

import gc
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import numpy as np

LINE_LENGTH = 200
MAX_BYTES = 1 << 20
MAX_BRACKET_DEPTH = 200  # Python's own limit.
MAX_OPERATORS_PER_LINE = 2000  # black takes more than linear time to split a line.

# black is compiled, so its recursion uses the C stack, and must not run off the end of it.
_STACK_BYTES = 512 << 20
_STRINGS_AND_COMMENTS = re.compile(
    r"""\#[^\n]*+
    | \"\"\"(?:[^"\\]++|\\.|"(?!""))*+(?:\"\"\")? | '''(?:[^'\\]++|\\.|'(?!''))*+(?:''')?
    | "(?:[^"\\\n]++|\\.)*+"? | '(?:[^'\\\n]++|\\.)*+'?""",
    re.VERBOSE | re.DOTALL,
)


def _weights(*groups: tuple[bytes, int]) -> np.ndarray:
    table = np.zeros(256, np.int8)
    for characters, weight in groups:
        table[list(characters)] = weight
    return table


_DEPTH_CHANGE = _weights((b"([{", 1), (b")]}", -1))
_IS_OPERATOR = _weights((b"([{,:.+-*/%&|^<>=@", 1))


def formatter_version(format: str) -> str | None:
    return None if format == "none" else f"{format} {version(format)}"


class BlackFormatter:
    """Formats on a thread of its own.

    There black always starts at the same stack depth, so whether it reaches the recursion limit
    is the same under Ray and in a plain loop.
    """

    def __init__(self) -> None:
        import black  # Slow to import, and `--format none` has no use for it.

        self._mode = black.Mode(line_length=LINE_LENGTH)
        self._format_str = black.format_str
        self._invalid_input = black.InvalidInput
        self._thread = ThreadPoolExecutor(1, "black")
        usual = threading.stack_size(_STACK_BYTES)
        self._thread.submit(int).result()  # The first call starts the thread.
        threading.stack_size(usual)

    def __call__(self, code: str) -> tuple[str, str]:
        """Return the code to keep, and the name of what happened to it."""
        if limit := _exceeded_limit(code):
            return code, limit
        return self._thread.submit(self._format, code).result()

    def _format(self, code: str) -> tuple[str, str]:
        gc.disable()  # Scanning a growing syntax tree for cycles takes a fifth of black's time.
        try:
            formatted = self._format_str(code, mode=self._mode)
        except RecursionError:
            return code, "too_nested"
        except (self._invalid_input, SyntaxError):
            return code, "unparsable"
        except Exception:  # A bug in black must not cost the record. The summary counts it.
            return code, "black_error"
        finally:
            gc.enable()
            gc.collect(0)
        return formatted, "unchanged" if formatted == code else "changed"


def continues_prompt(prompt: str, code: str) -> bool:
    """Whether the code is a fragment, which black would wrongly dedent or end."""
    first_line = re.match(r"(?:[ \t]*\r?\n)*+[ \t]", code)
    return first_line is not None or (prompt != "" and not prompt.endswith("\n"))


def _exceeded_limit(code: str) -> str | None:
    if len(code.encode()) >= MAX_BYTES:
        return "too_large"
    syntax = np.frombuffer(_STRINGS_AND_COMMENTS.sub("", code).encode() + b"\n", np.uint8)
    if np.cumsum(_DEPTH_CHANGE[syntax]).max() > MAX_BRACKET_DEPTH:
        return "too_nested"
    at_line_ends = np.cumsum(_IS_OPERATOR[syntax])[syntax == ord("\n")]
    if np.diff(at_line_ends, prepend=0).max() > MAX_OPERATORS_PER_LINE:
        return "too_dense"
    return None
