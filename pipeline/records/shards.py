"""From the inputs that a user names to the ordered list of shards."""

import glob
import logging
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pipeline.errors import InputError
from pipeline.storage import local_path

log = logging.getLogger(__name__)

JSON_SUFFIXES = frozenset({".jsonl", ".ndjson", ".jsonlines", ".json"})
COMPRESSED_SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".zstd"})
# A bare `x.gz` is a shard, so compressed files are told apart by what they are not.
_OTHER_SUFFIXES = frozenset(
    {".csv", ".html", ".log", ".md", ".parquet", ".pkl", ".py", ".tar", ".tsv", ".txt", ".xml"}
)


@dataclass(frozen=True)
class Shard:
    path: str
    size: int
    mtime_ns: int

    @classmethod
    def at(cls, path: Path) -> "Shard":
        try:
            status = path.stat()
        except FileNotFoundError:
            raise InputError(f"{path}: no such file or folder") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: not a regular file")
        return cls(str(path), status.st_size, status.st_mtime_ns)


def find_shards(
    inputs: Sequence[str], is_output: Callable[[Path], bool]
) -> tuple[list[Shard], int]:
    """Return the shards, by argument and then by path, and the count of other files passed over.

    A file that is named, or matched by a glob, is a shard whatever its suffix. A search never
    picks up what `is_output` claims, so a dataset may lie in the folder of its inputs.
    """
    shards: dict[Path, Shard] = {}
    other_files = 0
    for name in inputs:
        paths, others = _expand(local_path(name), is_output)
        if not paths:
            raise InputError(
                f"{name}: no JSONL shard here ({others} files of other kinds); "
                "shards end in .jsonl, .ndjson, .json, .gz or .zst"
            )
        other_files += others
        for path in sorted(paths, key=str):
            target = path.resolve()
            if target in shards:
                log.warning("%s is among the inputs twice; it is read once", path)
            else:
                shards[target] = Shard.at(path)
    return list(shards.values()), other_files


def _expand(location: Path, is_output: Callable[[Path], bool]) -> tuple[set[Path], int]:
    matches = [location]
    if not location.exists() and glob.has_magic(str(location)):
        found = map(Path, glob.glob(str(location), recursive=True))  # noqa: PTH207
        matches = [path for path in found if not is_output(path)]
        if not matches:
            raise InputError(f"{location}: no file matches this pattern")
    paths: set[Path] = set()
    others: set[Path] = set()
    for match in matches:
        if not match.is_dir():
            paths.add(match)
            continue
        for path in _walk(match, is_output, frozenset()):
            hidden = any(part.startswith(".") for part in path.relative_to(match).parts)
            (paths if _has_shard_suffix(path) and not hidden else others).add(path)
    return paths, len(others - paths)


def _walk(
    folder: Path, is_output: Callable[[Path], bool], ancestors: frozenset[Path]
) -> Iterator[Path]:
    target = folder.resolve()
    if target in ancestors:  # A link back up the tree.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            path = folder / entry.name
            if is_output(path):
                continue
            if entry.is_dir():
                yield from _walk(path, is_output, ancestors | {target})
            else:
                yield path


def _has_shard_suffix(path: Path) -> bool:
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        return Path(path.stem).suffix.lower() not in _OTHER_SUFFIXES
    return path.suffix.lower() in JSON_SUFFIXES
