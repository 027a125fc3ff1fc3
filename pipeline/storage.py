"""Paths, fingerprints, locks, and files that appear whole or not at all."""

import fcntl
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from pipeline.errors import InputError


def local_path(location: str) -> Path:
    """The absolute path for a path or a file:// URI. Symbolic links stay as written."""
    if "://" in location:
        uri = urlsplit(location)
        if uri.scheme != "file":
            raise InputError(
                f"{location}: only local paths are supported; mount the store on every node"
            )
        location = unquote(uri.path)
    return Path(os.path.normpath(Path(location).expanduser().absolute()))


def fingerprint(value: Any) -> str:
    """A short name for a JSON value, the same in every process."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]


@contextmanager
def publishing(path: Path) -> Iterator[BinaryIO]:
    """Write under a temporary name, and rename to `path` once the bytes are on disk."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)  # A failed write names no file.
        raise
    finally:
        temporary.unlink(missing_ok=True)


def publish_json(path: Path, value: Any) -> None:
    with publishing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


@contextmanager
def exclusive(lock: Path, what: str) -> Iterator[None]:
    """Keep other runs off `what`. The kernel frees the lock if this process is killed."""
    lock.parent.mkdir(parents=True, exist_ok=True)
    with lock.open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have unlinked the file between our open and our flock.
            ours = os.path.samestat(os.fstat(file.fileno()), lock.stat())
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise InputError(f"another run is writing {what}; wait for it or pick another output")
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path}: not a JSON object ({error})") from None
