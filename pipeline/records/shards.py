"""From the inputs that a user names to the ordered list of shards."""

import glob
import logging
import os
import stat
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pipeline.errors import InputError, UsageError
from pipeline.storage import local_path

log = logging.getLogger(__name__)

Kind = Literal["jsonl", "parquet", "csv", "text", "pickle", "source"]

_USUAL_COMPRESSION = 4
_COMPRESSED_SUFFIXES = frozenset({".gz", ".gzip", ".zst", ".zstd"})
_KINDS: dict[str, Kind] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".pkl", ".pickle"), "pickle"),
    ".txt": "text",
}
# A bare `x.gz` is JSONL, so compressed files are told apart by what they are not.
_NOT_BARE = frozenset({".html", ".log", ".md", ".py", ".tar", ".xml"})
_SUBSETS = {"train": "train", "dev": "dev", "valid": "dev", "validation": "dev", "test": "test"}


@dataclass(frozen=True)
class Shard:
    path: str
    size: int
    mtime_ns: int
    kind: Kind = "jsonl"

    @classmethod
    def at(cls, path: Path, kind: Kind = "jsonl") -> "Shard":
        try:
            status = path.stat()
        except FileNotFoundError:
            raise InputError(f"{path}: no such file or folder") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: not a regular file")
        return cls(str(path), status.st_size, status.st_mtime_ns, kind)

    @property
    def decoded_size(self) -> int:
        """An estimate, which is what a shard's ranges divide."""
        packed = self.kind == "parquet" or Path(self.path).suffix.lower() in _COMPRESSED_SUFFIXES
        return self.size * (_USUAL_COMPRESSION if packed else 1)


@dataclass(frozen=True)
class Search:
    """What to take from a folder."""

    source_suffixes: Collection[str] = ()
    kind: Kind | None = None  # None: a file's own, and in a folder the one with the most bytes.
    subset: str | None = None  # Only the files named `train`, `dev` or `test`.
    one_subset: bool = False  # Refuse a folder that holds several, unless `subset` picks one.
    folders: Sequence[str] = ()  # Only the files below folders with these names.
    # A search never picks up what this claims, so a dataset may lie in the folder of its inputs.
    is_output: Callable[[Path], bool] = lambda path: False

    def kind_of(self, path: Path) -> Kind | None:
        suffix = path.suffix.lower()
        if suffix in _COMPRESSED_SUFFIXES:
            inner = Path(path.stem).suffix.lower()
            return _KINDS.get(inner, None if inner in _NOT_BARE else "jsonl")
        return _KINDS.get(suffix, "source" if suffix in self.source_suffixes else None)


def find_shards(inputs: Sequence[str], search: Search) -> tuple[list[Shard], int]:
    """Return the shards, by argument and then by path, and the count of other files passed over.

    A file that is named, or matched by a glob, is a shard whatever its suffix.
    """
    shards: dict[Path, Shard] = {}
    other_files = 0
    for name in inputs:
        found: set[Shard] = set()
        for match in _matches(local_path(name), search):
            if match.is_dir():
                inside, others = _search_folder(match, search)
                found.update(inside)
                other_files += others
            elif search.folders:
                raise UsageError(f"--languages picks among folders, and {match} is not one")
            else:
                shard = Shard.at(match, search.kind or search.kind_of(match) or "jsonl")
                if search.subset in (None, _subset_of(shard)):
                    found.add(shard)
                else:
                    other_files += 1
        if not found and search.subset and local_path(name).is_dir():
            raise InputError(f"{name}: no file is named {search.subset}, as --subset asks")
        if not (found or search.subset):
            raise InputError(
                f"{name}: no {search.kind or 'shard or source'} file here; shards end in "
                f"{', '.join(_KINDS)}, .gz or .zst"
            )
        for shard in sorted(found, key=lambda shard: shard.path):
            if shards.setdefault(Path(shard.path).resolve(), shard) is not shard:
                log.warning("%s is among the inputs twice; it is read once", shard.path)
    if not shards:
        raise InputError(f"no input is named {search.subset}, as --subset asks")
    return list(shards.values()), other_files


def _matches(location: Path, search: Search) -> list[Path]:
    if location.exists() or not glob.has_magic(str(location)):
        return [location]
    found = map(Path, glob.glob(str(location), recursive=True))  # noqa: PTH207
    if matches := [path for path in found if not search.is_output(path)]:
        return matches
    raise InputError(f"{location}: no file matches this pattern")


def _search_folder(folder: Path, search: Search) -> tuple[list[Shard], int]:
    paths = list(_walk(folder, search.is_output, frozenset()))
    shards = [
        Shard.at(path, kind)
        for path in paths
        if (kind := search.kind_of(path))
        and search.kind in (None, kind)
        and (kind != "source" or path.is_file())  # Repositories hold links to nowhere.
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
    ]
    shards = _below(shards, folder, search.folders)
    if search.subset:
        shards = [shard for shard in shards if _subset_of(shard) == search.subset]
    sizes: Counter[Kind] = Counter()
    for shard in shards:
        sizes[shard.kind] += shard.size
    if len(sizes) > 1:
        main = max(sorted(sizes), key=sizes.__getitem__)
        rest = ", ".join(sorted(set(sizes) - {main}))
        log.info("%s: reading its %s files, not its %s; see --input-format", folder, main, rest)
        shards = [shard for shard in shards if shard.kind == main]
    if len(present := sorted(set(filter(None, map(_subset_of, shards))))) > 1:
        mixed = f"{folder} holds {', '.join(present)}"
        if search.one_subset:
            raise InputError(f"{mixed}; pick one with --subset")
        log.warning("%s, and all are read; --subset picks one", mixed)
    return shards, len(paths) - len(shards)


def _below(shards: list[Shard], folder: Path, names: Sequence[str]) -> list[Shard]:
    if not names:
        return shards
    above = [
        {p.lower() for p in Path(s.path).relative_to(folder.parent).parts[:-1]} for s in shards
    ]
    wanted = {name.lower() for name in names}
    if missing := sorted(wanted.difference(*above)):
        raise InputError(f"{folder}: --languages names {missing[0]}, and no such folder has shards")
    return [shard for shard, parts in zip(shards, above, strict=True) if parts & wanted]


def _subset_of(shard: Shard) -> str | None:
    if shard.kind == "source":  # A `test.py` is no subset.
        return None
    return _SUBSETS.get(Path(shard.path).name.partition(".")[0].lower())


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
