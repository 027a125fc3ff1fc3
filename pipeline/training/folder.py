"""A run's output folder: its record, its checkpoint, its metrics, and at last the model."""

import json
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pipeline.errors import InputError, first_line
from pipeline.formats import CLEANING, TRAINING
from pipeline.model_files import CLEANING_FILE
from pipeline.storage import exclusive, publish_json, publishing
from pipeline.training.settings import TrainSettings

log = logging.getLogger(__name__)

_HINT = "pass --overwrite to replace it, or pick another --output"
_MODEL_FILES = (
    *("config.json", "generation_config.json", "model*.safetensors*", "pytorch_model*.bin*"),
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
)

Metrics = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def scratch(self) -> Path:
        return self.path / ".work"

    @property
    def staged(self) -> Path:
        return self.scratch / "model"

    @property
    def _record(self) -> Path:
        return self.path / "training.json"

    @property
    def _checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def _metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @contextmanager
    def hold(self) -> Iterator[None]:
        with exclusive(self.path / ".lock", str(self.path)):
            self._refuse_newer()
            shutil.rmtree(self.scratch, ignore_errors=True)
            for unfinished in self.path.glob(f".{self._checkpoint.name}.*.tmp"):
                unfinished.unlink(missing_ok=True)
            self.staged.mkdir(parents=True)
            try:
                yield
            finally:
                shutil.rmtree(self.scratch, ignore_errors=True)

    def _refuse_newer(self) -> None:
        TRAINING.check_file(self._record)
        CLEANING.check_file(self.path / CLEANING_FILE)
        checkpoint = None
        with suppress(Exception):  # Damage is reported if the checkpoint is needed.
            checkpoint = self._map_checkpoint()
        TRAINING.check(self._checkpoint, checkpoint)

    def begin(self, record: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
        """Take the folder for a run, or return its summary if that run has ended here already."""
        earlier = self._read_record(overwrite)
        then, now = earlier.get("recipe", {}), record["recipe"]
        if earlier:  # A setting that is newer than the record was at its default.
            then = TrainSettings.model_construct(data="", output="").of_result() | then
        changed = [name for name in now | then if then.get(name) != now.get(name)]
        has_model, has_checkpoint = (self.path / "config.json").exists(), self._checkpoint.exists()
        if overwrite and (changed or earlier.get("summary")):
            self._checkpoint.unlink(missing_ok=True)
        elif not changed:
            if earlier.get("summary") and has_model:
                return dict(earlier["summary"])
        elif changed == ["steps"] and has_checkpoint and self._can_end_at(now["steps"], then):
            log.info("going on, with the learning rates of a run of %d steps", now["steps"])
        elif earlier and (has_model or has_checkpoint):
            name = changed[0]
            raise InputError(
                f"{self.path} holds a different run: its --{name.replace('_', '-')} is "
                f"{then.get(name)!s:.80}, not {now.get(name)!s:.80}; {_HINT}"
            )
        elif has_model or has_checkpoint:
            raise InputError(f"{self.path} holds a model already; {_HINT}")
        self._metrics.unlink(missing_ok=True)  # The checkpoint has those that count.
        self.write_record(record)
        return None

    def _can_end_at(self, steps: int, earlier: dict[str, Any]) -> bool:
        checkpoint = self.load_checkpoint() if steps < earlier["steps"] else None
        return checkpoint is None or len(checkpoint["history"]) <= steps

    def write_record(self, record: dict[str, Any]) -> None:
        publish_json(self._record, TRAINING.stamped(record))

    def _read_record(self, overwrite: bool) -> dict[str, Any]:
        try:
            record = dict(json.loads(self._record.read_bytes()))
            if not isinstance(record.get("recipe"), dict):
                raise ValueError("it has no `recipe`")
        except FileNotFoundError:
            return {}
        except (TypeError, ValueError) as error:
            if overwrite:
                return {}
            raise InputError(f"{self._record} cannot be read ({error}); {_HINT}") from None
        return record

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        with publishing(self._checkpoint) as file:
            try:
                torch.save(TRAINING.stamped(state), file)
            except RuntimeError as error:  # How torch reports a full disk.
                raise InputError(
                    f"{self._checkpoint}: cannot write ({first_line(error)})"
                ) from None

    def load_checkpoint(self) -> dict[str, Any] | None:
        if not self._checkpoint.exists():
            return None
        try:
            return self._map_checkpoint()
        except Exception as error:  # A damaged file can raise nearly any kind.
            raise InputError(
                f"{self._checkpoint} is damaged ({first_line(error)}); delete it to start again"
            ) from None

    def _map_checkpoint(self) -> dict[str, Any]:
        return dict(torch.load(self._checkpoint, "cpu", weights_only=True, mmap=True))

    def restart_metrics(self, history: Sequence[Metrics]) -> None:
        with publishing(self._metrics) as file:
            file.writelines(json.dumps(entry).encode() + b"\n" for entry in history)

    def add_metrics(self, entry: Metrics) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps(entry) + "\n")

    def latest_metrics(self) -> Metrics | None:
        """The last whole line, while a worker may be adding the next."""
        try:
            with self._metrics.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - 4096))
                lines = file.read().split(b"\n")
        except FileNotFoundError:
            return None
        return dict(json.loads(lines[-2])) if len(lines) > 1 else None

    def publish_model(self) -> None:
        """Move the staged files in. config.json comes last, so half a model never loads."""
        staged = sorted(self.staged.iterdir(), key=lambda path: path.name == "config.json")
        for path in staged:
            with path.open("rb") as file:
                os.fsync(file.fileno())
        for path in [path for pattern in _MODEL_FILES for path in self.path.glob(pattern)]:
            path.unlink()
        for path in staged:
            path.replace(self.path / path.name)
