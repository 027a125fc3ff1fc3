"""`--transform module:function`: a user's own function from a record to a record, or to None."""

import hashlib
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from traceback import walk_tb
from typing import Any, NamedTuple

from pipeline.errors import InputError, first_line
from pipeline.records.parsing import MalformedError

Record = dict[str, Any]


class Transform(NamedTuple):
    name: str
    folder: str  # The driver's working folder, where workers look too.
    source: str  # A checksum of its files, so that an edit is noticed.

    @classmethod
    def find(cls, name: str) -> "Transform":
        function = cls(name, folder := str(Path.cwd()), "")._function()
        digest = hashlib.sha256()
        for module in (name.partition(":")[0], getattr(function, "__module__", "")):
            if file := getattr(sys.modules.get(module), "__file__", None):
                digest.update(Path(file).read_bytes())
        return cls(name, folder, digest.hexdigest())

    def _function(self) -> Any:
        module, _, attribute = self.name.partition(":")
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        try:
            function = getattr(import_module(module), attribute)
        except Exception as error:  # Importing runs the user's code.
            raise InputError(f"--transform {self.name}: {_describe(error)}") from None
        if not callable(function):
            raise InputError(f"--transform {self.name}: it is not a function")
        return function

    def load(self) -> Callable[[Record], Record | None]:
        function = self._function()

        def checked(record: Record) -> Record | None:
            try:
                result = function(record)
            except (Exception, SystemExit) as error:
                # Ray turns a SIGTERM into an exit, and that is no fault of the record's.
                frames = {frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__)}
                if isinstance(error, MemoryError) or "sigterm_handler" in frames:
                    raise
                raise MalformedError(f"{self.name} raised {_describe(error)}") from None
            if not isinstance(result, dict | None):
                kind = type(result).__name__
                raise MalformedError(f"{self.name} returned a {kind}, not a dict or None")
            return result

        return checked


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
