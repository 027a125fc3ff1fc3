"""The process of one sample, from the fork to its exit."""

import json
import math
import os
import random
import resource
import signal
import sys
import tempfile
from types import ModuleType
from typing import Any, NoReturn

from pipeline.scoring.sandbox.confinement import Confinement

READY = b"ready\n"  # Without it, the fault is the sandbox's and not the sample's.
RECORD_FD = 3
_FILE_BYTES = 16 << 20
_OPEN_FILES = 64
_ERROR_CHARS = 1000
_PARTS = {"solution": "sample", "tests": "__main__"}  # With the `__name__` that each one sees.


def run_child(
    job: dict[str, Any], scratch: str, record: int, token: str, confinement: Confinement | None
) -> NoReturn:
    # Taken now, as the sample may replace them.
    write, leave, encode = os.write, os._exit, json.JSONEncoder().encode
    try:
        try:
            os.dup2(record, RECORD_FD)
            _isolate(job, scratch)
            if confinement:
                confinement.apply(scratch)
        except Exception as error:
            write(RECORD_FD, repr(error).encode())
        else:
            write(RECORD_FD, READY)
            write(RECORD_FD, f"\n{token}{encode(_execute(job))}\n".encode())
    finally:
        leave(0)


def _isolate(job: dict[str, Any], scratch: str) -> None:
    os.setsid()
    nowhere = os.open(os.devnull, os.O_RDWR)
    for stream in range(3):
        os.dup2(nowhere, stream)
    os.closerange(RECORD_FD + 1, _OPEN_FILES)
    os.chdir(scratch)
    tempfile.tempdir = scratch
    random.seed(0)  # Some tests draw their cases.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)

    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    limits = {
        # A backstop. It counts scheduler ticks, which overstate the time on a loaded machine.
        resource.RLIMIT_CPU: 3 * math.ceil(job["cpu_seconds"]),
        resource.RLIMIT_FSIZE: _FILE_BYTES,
        resource.RLIMIT_NOFILE: _OPEN_FILES,
        resource.RLIMIT_CORE: 0,
    }
    if not job["confined"]:
        limits[resource.RLIMIT_NPROC] = 0
    if sys.platform == "linux":
        limits[resource.RLIMIT_AS] = job["memory_bytes"] + job["loaded_bytes"]
    for name, limit in limits.items():
        resource.setrlimit(name, (limit, limit))


def _execute(job: dict[str, Any]) -> tuple[str, str]:
    """The verdict and the error. The parts compile apart, so a solution cannot hide its tests."""
    codes = {}
    for part in _PARTS:
        try:
            codes[part] = compile(job[part], part, "exec", dont_inherit=True)
        except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
            return "syntax_error", _describe(error, job)

    module = sys.modules["sample"] = sys.modules["__main__"] = ModuleType("sample")
    try:
        for part, name in _PARTS.items():
            module.__name__ = name
            exec(codes[part], vars(module))
    except MemoryError:
        pass  # Leaving the handler frees the frames, and with them room to report.
    except BaseException as error:
        return "failed", _describe(error, job)
    else:
        return "passed", ""
    vars(module).clear()
    return "memory", "MemoryError"


def _describe(error: BaseException, job: dict[str, Any]) -> str:
    """The error, and the last line that it passed through in each part."""
    places, trace = {}, error.__traceback__
    while trace:
        places[trace.tb_frame.f_code.co_filename] = trace.tb_lineno
        trace = trace.tb_next
    try:
        message = str(error)[:_ERROR_CHARS]
    except BaseException:  # The sample's own code may run here.
        message = ""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        places[error.filename], message = error.lineno, str(error.msg)[:_ERROR_CHARS]
    lines = [f"{type(error).__name__}: {message}".removesuffix(": ")]
    for part, number in places.items():
        if part in _PARTS and number:
            text = "".join(job[part].split("\n")[number - 1 : number]).strip()
            lines.append(f"{part}, line {number}: {text[:200]}")
    return "\n".join(lines)[: 2 * _ERROR_CHARS]
