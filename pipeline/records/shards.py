"""From the inputs that a user names to the ordered list of shards."""

import glob
import logging
import stat
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal, NamedTuple

from pipeline.errors import InputError, UsageError
from pipeline.records.listing import Skip, matches, names_below, walk
from pipeline.storage import AnyPath, any_path
from pipeline.stores.paths import RemotePath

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


class Shard(NamedTuple):
    path: str
    size: int
    mtime_ns: int
    kind: Kind = "jsonl"
    tag: str = ""  # S3 gives this in place of the time.

    @classmethod
    def at(cls, path: AnyPath, kind: Kind = "jsonl") -> "Shard":
        try:
            if isinstance(path, RemotePath):
                entry = path.entry()
                return cls(str(path), entry.size, entry.mtime_ns, kind, entry.tag)
            status = path.stat()
        except FileNotFoundError:
            raise InputError(f"{path}: no such file or folder") from None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: not a regular file")
        return cls(str(path), status.st_size, status.st_mtime_ns, kind)

    def check_unchanged(self) -> None:
        if Shard.at(self.location, self.kind) != self:
            raise InputError(f"{self.path} changed while it was being read; run the job again")

    @property
    def is_remote(self) -> bool:
        return "://" in self.path

    @property
    def location(self) -> AnyPath:
        return any_path(self.path) if self.is_remote else Path(self.path)

    @property
    def decoded_size(self) -> int:
        """An estimate, which is what a shard's ranges divide."""
        name = self.location.name if self.is_remote else self.path
        suffix = name[name.rfind(".") :].lower()
        packed = self.kind == "parquet" or suffix in _COMPRESSED_SUFFIXES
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
    is_output: Skip = lambda path: False

    def kind_of(self, path: AnyPath) -> Kind | None:
        name = PurePath(path.name.lower())
        suffix = name.suffix
        if suffix in _COMPRESSED_SUFFIXES:
            inner = PurePath(name.stem).suffix
            return _KINDS.get(inner, None if inner in _NOT_BARE else "jsonl")
        return _KINDS.get(suffix, "source" if suffix in self.source_suffixes else None)


def find_shards(inputs: Sequence[str], search: Search) -> tuple[list[Shard], int]:
    """Return the shards, by argument and then by path, and the count of other files passed over.

    A file that is named, or matched by a glob, is a shard whatever its suffix.
    """
    shards: dict[AnyPath, Shard] = {}
    other_files = 0
    for name in inputs:
        found: set[Shard] = set()
        for match in _matches(any_path(name), search):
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
        if not found and search.subset and any_path(name).is_dir():
            raise InputError(f"{name}: no file is named {search.subset}, as --subset asks")
        if not (found or search.subset):
            raise InputError(
                f"{name}: no {search.kind or 'shard or source'} file here; shards end in "
                f"{', '.join(_KINDS)}, .gz or .zst"
            )
        for shard in sorted(found, key=lambda shard: shard.path):
            if shards.setdefault(shard.location.resolve(), shard) is not shard:
                log.warning("%s is among the inputs twice; it is read once", shard.path)
    if not shards:
        raise InputError(f"no input is named {search.subset}, as --subset asks")
    return list(shards.values()), other_files


def _matches(location: AnyPath, search: Search) -> list[AnyPath]:
    if not glob.has_magic(location.as_posix()) or location.exists():
        return [location]
    if found := matches(location, search.is_output):
        return found
    raise InputError(f"{location}: no file matches this pattern")


def _search_folder(folder: AnyPath, search: Search) -> tuple[list[Shard], int]:
    paths = list(walk(folder, search.is_output))
    shards = [
        Shard.at(path, kind)
        for path in paths
        if (kind := search.kind_of(path))
        and search.kind in (None, kind)
        and (kind != "source" or path.is_file())  # Repositories hold links to nowhere.
        and not any(name.startswith(".") for name in names_below(folder, path))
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


def _below(shards: list[Shard], folder: AnyPath, names: Sequence[str]) -> list[Shard]:
    if not names:
        return shards
    above = [set(map(str.lower, names_below(folder.parent, s.location)[:-1])) for s in shards]
    wanted = {name.lower() for name in names}
    if missing := sorted(wanted.difference(*above)):
        raise InputError(f"{folder}: --languages names {missing[0]}, and no such folder has shards")
    return [shard for shard, parts in zip(shards, above, strict=True) if parts & wanted]


def _subset_of(shard: Shard) -> str | None:
    if shard.kind == "source":  # A `test.py` is no subset.
        return None
    return _SUBSETS.get(shard.location.name.partition(".")[0].lower())
