"""What every command does around its work: streams, messages and exit status."""

import json
import logging
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from typing import Any

from jobs.flags import Flags
from pipeline.errors import InputError, UsageError

Summary = dict[str, Any]

_CONTROL_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def run_command(
    flags: Flags,
    argv: Sequence[str],
    work: Callable[[dict[str, Any]], Summary],
    describe: Callable[[Summary], str],
    afterwards: Callable[[], None] = lambda: None,
) -> int:
    """Standard output gets the summary and nothing else. A summary with `failed` exits with 1."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Messages())
    log = logging.getLogger("pipeline")
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    log.propagate = False  # Some libraries give the root logger a handler.
    try:
        values = flags.parse(argv)
        with redirect_stdout(sys.stderr):
            summary = work(values)
        text = json.dumps(summary) if values.get("json") else printable(describe(summary))
        print(text, flush=True)
        with redirect_stdout(sys.stderr):
            afterwards()
        return 1 if summary.get("failed") else 0
    except InputError as error:
        log.error("%s", error)
        return 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error)
        return 1
    except KeyboardInterrupt:
        log.error("interrupted; the same command picks up the finished work")
        return 1
    finally:
        log.removeHandler(handler)
        log.propagate = True


def printable(text: str) -> str:
    """Keep users' text from acting on a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def table(rows: dict[str, Any]) -> str:
    """Two columns, leaving out the rows that are empty."""
    shown = {name: value for name, value in rows.items() if value not in ("", None)}
    width = max(map(len, shown))
    return "\n".join(f"{name:<{width}}  {value}" for name, value in shown.items())


def listing(counts: dict[str, Any], unit: str = "") -> str:
    return ", ".join(f"{name.replace('_', ' ')} {count:,}{unit}" for name, count in counts.items())


class _Messages(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"codemill: {level}{printable(super().format(record))}"
