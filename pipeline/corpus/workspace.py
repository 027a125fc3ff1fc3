"""`PREFIX_work`: where a run keeps its parts and builds its files, until it publishes them."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pipeline.dataset.manifest import Manifest, Prefix
from pipeline.records.shards import Shard
from pipeline.storage import exclusive, publish_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Workspace:
    prefix: Prefix

    @property
    def root(self) -> Path:
        return self.prefix.file("work")

    @property
    def staged(self) -> Path:
        """Holds the dataset's files, each named by what follows `PREFIX_`."""
        return self.root / "staged"

    @property
    def tokenizer(self) -> Path:
        return self.staged / "tokenizer"

    @property
    def rejects(self) -> Path:
        return self.root / "rejects.jsonl"

    @property
    def _parts(self) -> Path:
        return self.root / "parts"

    @property
    def _claimed(self) -> Path:
        return self.root / "claimed.json"

    def part(self, unit_name: str) -> Path:
        return self._parts / unit_name

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Own the prefix. After a failure the finished parts stay, for the rerun."""
        with exclusive(self.root / "lock", str(self.prefix)):
            _remove(self.staged)
            self.staged.mkdir()
            self._parts.mkdir(exist_ok=True)
            try:
                yield
            finally:
                resumable = any(self._parts.iterdir()) or self._claimed.exists()
                _remove(self.staged if resumable else self.root)

    def resume(self, shards: Sequence[Shard], unit_names: set[str]) -> set[str]:
        """Return the units that an earlier run finished, and delete its other parts."""
        listing = self.root / "inputs.json"
        now = {shard.path: [shard.size, shard.mtime_ns] for shard in shards}
        for path, then in (json.loads(listing.read_bytes()) if listing.exists() else {}).items():
            if now.get(path, then) != then:
                log.warning("%s changed since the unfinished run, and is read again", path)
        publish_json(listing, now)
        found = {path.name for path in self._parts.iterdir()}
        for name in found - unit_names:
            self.part(name).unlink(missing_ok=True)
        return found & unit_names

    def claimed(self) -> list[str]:
        """Files at the prefix that belong to a run which was killed while publishing."""
        return list(json.loads(self._claimed.read_bytes())) if self._claimed.exists() else []

    def publish(self, manifest: Manifest, replaced: Sequence[str]) -> None:
        """Move the staged files to the prefix, in place of the files named in `replaced`."""
        for name in manifest.files:
            with (self.staged / name).open("rb") as file:
                os.fsync(file.fileno())
        names = sorted({*manifest.files, *replaced, *self.claimed()})
        publish_json(self._claimed, names)
        self.prefix.manifest.unlink(missing_ok=True)
        for name in names:
            self.prefix.file(name).unlink(missing_ok=True)
        self.prefix.tokenizer.mkdir(exist_ok=True)
        for name in manifest.files:
            (self.staged / name).replace(self.prefix.file(name))
        self.rejects.replace(self.prefix.rejects)
        manifest.write(self.prefix)
        self._claimed.unlink()
        for part in self._parts.iterdir():
            part.unlink()

    def owns(self, path: Path) -> bool:
        """Whether a path is one that `prepare` writes: for this prefix, or beside a manifest."""
        for name in ("manifest.json", "rejects.jsonl", "tokenizer", "work"):
            if path.name.endswith(f"_{name}"):
                other = Workspace(Prefix(Path(str(path).removesuffix(f"_{name}"))))
                published = other.prefix.manifest.exists() and other.prefix.tokenizer.exists()
                return other == self or published or other._parts.exists()
        return False


def _remove(folder: Path) -> None:
    # Workers of a failed or killed run may still be adding files. The next run clears those.
    shutil.rmtree(folder, ignore_errors=True)
