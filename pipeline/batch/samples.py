"""The samples file, which is also the record of what is done.

A prompt's rows are appended together, and each carries the prompt's key. So a rerun needs nothing
else to find the finished prompts, or to see that the file belongs to another run. Each also
carries the format's version, as the file is often copied alone.
"""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pipeline.api.completions import logprobs_object
from pipeline.batch.prompts import Prompt
from pipeline.engine.request import Result
from pipeline.formats import SAMPLES
from pipeline.records.parsing import MalformedError, is_blank, parse_record
from pipeline.storage import publishing

_ROW_START = b'{"task_id": '


class ForeignRowError(Exception):
    """The file holds a line that this run would not write."""


class SamplesFile:
    def __init__(self, path: Path, prompts: Sequence[Prompt], keep: bool) -> None:
        """Find the prompts that are done, unless not to `keep` them. Nothing is written yet."""
        self._path = path
        self._prompts = prompts
        self._spans: dict[str, tuple[int, int]] = {}  # By key, in the file's order.
        self._end = 0
        if keep and path.exists():
            self._scan()
        elif path.is_file():
            with path.open("rb") as file:
                SAMPLES.check(f"{path}:1", _parsed(file.readline()))

    def __contains__(self, prompt: Prompt) -> bool:
        return prompt.key in self._spans

    def append(self, prompt: Prompt, result: Result) -> None:
        rows = "".join(json.dumps(row) + "\n" for row in _rows(prompt, result)).encode()
        try:
            with self._path.open("ab") as file:
                file.truncate(self._end)  # Drops the rows that a killed run left half written.
                file.write(rows)
        except OSError as error:
            error.filename = str(self._path)
            raise
        self._spans[prompt.key] = (self._end, self._end + len(rows))
        self._end += len(rows)

    def finish(self) -> None:
        """Put the file on disk, in the prompts' order, which filling a gap will have broken."""
        keys = [prompt.key for prompt in self._prompts if prompt in self]
        if not keys:
            return
        with self._path.open("r+b") as file:
            if keys == list(self._spans):
                file.truncate(self._end)
                os.fsync(file.fileno())
                return
            with publishing(self._path) as ordered:
                for start, end in map(self._spans.__getitem__, keys):
                    file.seek(start)
                    ordered.write(file.read(end - start))

    def _scan(self) -> None:
        counts = {prompt.key: prompt.request.options.n for prompt in self._prompts}
        position, key, index = 0, "", 0
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                position += len(line)
                if is_blank(line):
                    continue
                row, cut_off = _parsed(line), not line.endswith(b"\n")
                SAMPLES.check(f"{self._path}:{number}", row)
                if cut_off and not row and _ROW_START.startswith(line[: len(_ROW_START)]):
                    return
                key = key if index else str(row.get("request"))
                in_place = row.get("request") == key and row.get("sample") == index
                if not in_place or key not in counts or key in self._spans:
                    raise ForeignRowError(f"line {number} is not a sample of this run")
                index = (index + 1) % counts[key]
                if not index and not cut_off:
                    self._spans[key], self._end = (self._end, position), position


def _parsed(line: bytes) -> dict[str, Any]:
    try:
        return parse_record(line)
    except MalformedError:
        return {}


def _rows(prompt: Prompt, result: Result) -> Iterator[dict[str, Any]]:
    for index, sample in enumerate(result.samples):
        logprobs = {
            "logprobs": logprobs_object(sample.logprobs, 0),
            "prompt_logprobs": logprobs_object(result.prompt_logprobs, 0),
        }
        yield {
            "task_id": prompt.task_id,
            "sample": index,
            "completion": sample.text,
            "finish_reason": sample.finish_reason,
            "stop": sample.stop,
            "appended": sample.appended,
            "healed": bool(result.healed),
            "truncated": result.truncated,
            **{name: value for name, value in logprobs.items() if value is not None},
            "request": prompt.key,
            "format_version": SAMPLES.version,
        }
