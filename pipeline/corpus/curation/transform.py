"""`--transform module:function`: a user's own function from a record to a record, or to None."""

import hashlib
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError, first_line
from pipeline.records.parsing import MalformedError

Record = dict[str, Any]


class Transform(NamedTuple):
    name: str
    folder: str  # The driver's working folder, where workers look too.
    source: str  # A checksum of the module's file, so that an edit is noticed.

    @classmethod
    def find(cls, name: str) -> "Transform":
        cls(name, folder := str(Path.cwd()), "").load()
        file = getattr(sys.modules[name.partition(":")[0]], "__file__", None)
        return cls(
            name, folder, hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else ""
        )

    def load(self) -> Callable[[Record], Record | None]:
        module, _, attribute = self.name.partition(":")
        if self.folder not in sys.path:
            sys.path.append(self.folder)
        try:
            function = getattr(import_module(module), attribute)
        except Exception as error:  # Importing runs the user's code.
            raise InputError(f"--transform {self.name}: {_describe(error)}") from None
        if not callable(function):
            raise InputError(f"--transform {self.name}: it is not a function")

        def checked(record: Record) -> Record | None:
            try:
                result = function(record)
            except MemoryError:
                raise
            except (Exception, SystemExit) as error:
                raise MalformedError(f"{self.name} raised {_describe(error)}") from None
            if not isinstance(result, dict | None):
                kind = type(result).__name__
                raise MalformedError(f"{self.name} returned a {kind}, not a dict or None")
            return result

        return checked


def _describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {first_line(error)}"
