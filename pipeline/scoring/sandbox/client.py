"""Our side of the sandbox: programs go in, verdicts come out."""

import json
import os
import re
import site
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from pipeline.errors import InputError

VERDICTS = ("passed", "failed", "syntax_error", "timeout", "memory", "crashed")

# Importing one of these takes up to half of the default time limit. A program that does is forked
# from a helper that has it loaded. The slowest come first, each with the module to load.
_SLOW_LIBRARIES = {
    "torch": "torch",
    "matplotlib": "matplotlib.pyplot",
    "pandas": "pandas",
    "numpy": "numpy",
}
_IMPORT = re.compile(r"(?m)^[ \t]*(?:from|import) +(\w+)")

# The project's own folder leaves the path before any sample runs, and so stays unreadable.
_START = """
import sys
sys.path.append({project!r})
from pipeline.scoring.sandbox.helper import main
sys.path[-1:] = {packages!r}
main()
"""


class SandboxSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    sandbox: Literal["confined", "limits"] = Field(
        "confined", description="`limits` runs samples with resource limits only, which is unsafe"
    )
    cpu_seconds: float = Field(3, ge=0.05, le=86_400, description="a sample's time limit")
    wall_seconds: float | None = Field(
        None, ge=0.05, description="its limit on time asleep (default: 10 times that)"
    )
    memory_mb: int = Field(1024, ge=256, le=1 << 24, description="a sample's address space")

    def limits(self) -> dict[str, Any]:
        return {
            "cpu_seconds": self.cpu_seconds,
            "wall_seconds": self.wall_seconds or 10 * self.cpu_seconds,
            "memory_bytes": self.memory_mb << 20,
        }


class Program(NamedTuple):
    solution: str
    tests: str


class Outcome(NamedTuple):
    verdict: str
    error: str


class Sandbox:
    """Runs one program at a time. A fault of its own raises, and is never a verdict."""

    def __init__(self, settings: SandboxSettings, imports: Sequence[str] = ()) -> None:
        self._start = lambda *more: _Helper(settings, [*imports, *more])
        self._helpers = {"": self._start()}  # By the library that each has loaded.
        self._libraries = [name for name in _SLOW_LIBRARIES if find_spec(name)]

    def run(self, program: Program) -> Outcome:
        imported = {name for part in program for name in _IMPORT.findall(part)}
        library = next((name for name in self._libraries if name in imported), "")
        if library not in self._helpers:
            self._helpers[library] = self._start(_SLOW_LIBRARIES[library], "numpy.random")
        return self._helpers[library].run(program)

    def __call__(self, programs: dict[str, Program]) -> dict[str, Outcome]:
        return {key: self.run(program) for key, program in programs.items()}

    def close(self) -> None:
        for helper in self._helpers.values():
            helper.close()


class _Helper:
    def __init__(self, settings: SandboxSettings, imports: Sequence[str]) -> None:
        self._limits = settings.limits()
        packages = site.getsitepackages()
        packages += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        start = _START.format(project=str(Path(__file__).parents[3]), packages=packages)
        environment = {"PYTHONHASHSEED": "0", "TMPDIR": tempfile.gettempdir()}
        environment |= {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        environment |= {k: v for k, v in os.environ.items() if k == "LD_LIBRARY_PATH"}
        self.process = subprocess.Popen(
            [sys.executable, "-BPS", "-X", "utf8", "-c", start, settings.sandbox, *imports],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd="/",
            env=environment,
            start_new_session=True,  # Ctrl-C is for us; the helper has a folder to remove.
        )
        self.close = weakref.finalize(self, _end, self.process)
        self._receive()
        if (trial := self.run(Program("x = 1", "assert x"))).verdict != "passed":
            raise InputError(f"the sandbox fails a correct program: {trial.error}")

    def run(self, program: Program) -> Outcome:
        assert self.process.stdin
        with suppress(BrokenPipeError):  # The helper has ended, which `_receive` reports.
            self.process.stdin.write(json.dumps(program._asdict() | self._limits).encode() + b"\n")
            self.process.stdin.flush()
        return self._receive()

    def _receive(self) -> Outcome:
        assert self.process.stdout and self.process.stderr
        if line := self.process.stdout.readline():
            outcome = Outcome(*json.loads(line))
        else:
            last = self.process.stderr.read().decode(errors="replace").strip().rpartition("\n")[2]
            outcome = Outcome("fault", last or "its helper process was ended")
        if outcome.verdict == "unavailable":
            raise InputError(
                f"samples cannot be confined here ({outcome.error}); that needs Linux 5.13 with "
                "Landlock, and libseccomp. In a machine or container that you can throw away, "
                "pass --sandbox limits"
            )
        if outcome.verdict == "fault":
            raise InputError(f"the sandbox failed, so there is no score: {outcome.error}")
        return outcome


def _end(helper: "subprocess.Popen[bytes]") -> None:
    helper.terminate()
    helper.communicate()
