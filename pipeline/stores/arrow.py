"""Any store that `pyarrow.fs` opens by URI, such as gs://, abfs:// and hdfs://."""

import errno
import secrets
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from posixpath import dirname, join
from typing import Any, BinaryIO

import pyarrow
from pyarrow.fs import FileSelector, FileSystem, FileType

from pipeline.errors import InputError, first_line
from pipeline.stores.store import Entry, T, patiently

_LASTING = FileNotFoundError, PermissionError, NotADirectoryError, IsADirectoryError


class ArrowStore:
    def __init__(self, root: str, options: str) -> None:
        self._root = root
        try:
            self._files, self._base = FileSystem.from_uri(f"{root}/?{options}".removesuffix("?"))
        except (pyarrow.ArrowException, ImportError, OSError, ValueError) as error:
            raise InputError(f"{root}: pyarrow cannot open it ({first_line(error)})") from None

    def stat(self, key: str) -> Entry | None:
        info = self._info(key)
        return Entry(key, info.size, info.mtime_ns or 0) if info.is_file else None

    def is_folder(self, key: str) -> bool:
        return bool(self._info(key).type == FileType.Directory)

    def walk(self, folder: str) -> Iterator[Entry]:
        everything = FileSelector(self._path(folder), allow_not_found=True, recursive=True)
        for info in self._try(folder, partial(self._files.get_file_info, everything)):
            if info.is_file:
                key = info.path.lstrip("/").removeprefix(self._base.strip("/")).lstrip("/")
                yield Entry(key, info.size, info.mtime_ns or 0)

    def read(self, key: str, offset: int, size: int) -> bytes:
        def fetch() -> bytes:
            with self._files.open_input_file(self._path(key)) as file:
                return bytes(file.read_at(size, offset))

        return self._try(key, fetch)

    def put(self, key: str, file: BinaryIO) -> None:
        # Closing a stream publishes whatever it has been given, so it is not given the real name.
        temporary = join(dirname(key), f".{secrets.token_hex(6)}.tmp")

        def send() -> None:
            self._make_parent(key)
            file.seek(0)
            with self._files.open_output_stream(self._path(temporary), None) as stream:
                shutil.copyfileobj(file, stream, 8 << 20)

        try:
            self._try(key, send)
            self.move(temporary, key)
        except BaseException:
            with suppress(OSError):  # The first error is the one to report.
                self._files.delete_file(self._path(temporary))
            raise

    def move(self, key: str, to: str) -> None:
        def rename() -> None:
            self._make_parent(to)
            self._files.move(self._path(key), self._path(to))

        self._try(key, rename)

    def delete(self, key: str) -> None:
        if self.stat(key):
            self._try(key, partial(self._files.delete_file, self._path(key)))

    def delete_folder(self, folder: str) -> None:
        if self.is_folder(folder):
            self._try(folder, partial(self._files.delete_dir, self._path(folder)))

    def _make_parent(self, key: str) -> None:
        if dirname(key):
            self._files.create_dir(self._path(dirname(key)))

    def _info(self, key: str) -> Any:
        return self._try(key, partial(self._files.get_file_info, self._path(key)))

    def _path(self, key: str) -> str:
        return join(self._base, key).removesuffix("/")

    def _try(self, key: str, call: Callable[[], T]) -> T:
        try:
            return patiently(call, _is_passing)
        except (pyarrow.ArrowException, OSError) as error:
            code = getattr(error, "errno", None) or errno.EIO
            raise OSError(code, first_line(error), f"{self._root}/{key}") from None


def _is_passing(error: BaseException) -> bool:
    """pyarrow has one class for all that a network can do."""
    return isinstance(error, OSError) and not isinstance(error, _LASTING)
