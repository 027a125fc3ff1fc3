"""A samples file, joined to its tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import InputError
from pipeline.formats import SAMPLES, settings_beside
from pipeline.records.lines import read_lines
from pipeline.records.parsing import MalformedError, text_field
from pipeline.records.shards import Search, Shard
from pipeline.records.tasks import Task, TaskSet, read_records, read_task_id, task_key


class Sample(NamedTuple):
    task: Task
    row: dict[str, Any]  # As it was read. It has `task_id` and `completion`.


def read_samples(path: Path, tasks: TaskSet) -> list[Sample]:
    SAMPLES.check_file(settings_beside(path))
    if not tasks.runs_code and Search().kind_of(path) == "text":
        return _read_predictions(path, tasks)
    by_key = {task_key(task.id): task for task in tasks.tasks}
    samples = []
    for line, row in read_records(path, ("task_id", "completion")):
        SAMPLES.check(f"{path}:{line}", row)
        try:
            text_field(row, "completion")
            if (task := by_key.get(task_key(task_id := read_task_id(row)))) is None:
                raise MalformedError(f"{tasks.name} has no task {task_id!r}")
        except MalformedError as error:
            raise InputError(f"{path}:{line}: {error}") from None
        samples.append(Sample(task, row))
    if not samples:
        raise InputError(f"{path}: no samples here")
    return samples


def reference_samples(tasks: Sequence[Task], path: str) -> list[Sample]:
    for task in tasks:
        if task.reference is None:
            raise InputError(f"{path}:{task.line}: the task has no solution of its own")
    return [Sample(task, {"task_id": task.id, "completion": task.reference}) for task in tasks]


def _read_predictions(path: Path, tasks: TaskSet) -> list[Sample]:
    """CodeXGLUE's form: a line for each task, in order. A blank line is an empty prediction."""
    lines = list(read_lines(Shard.at(path).path, is_json=False))
    while len(lines) > len(tasks.tasks) and not lines[-1].strip():
        lines.pop()
    if len(lines) != len(tasks.tasks):
        raise InputError(f"{path}: {len(lines)} lines, for {len(tasks.tasks)} tasks")
    samples = []
    for number, (line, task) in enumerate(zip(lines, tasks.tasks, strict=True), 1):
        try:
            text = line.decode("utf-8-sig").rstrip("\r\n")
        except UnicodeDecodeError:
            raise InputError(f"{path}:{number}: not valid UTF-8") from None
        samples.append(Sample(task, {"task_id": task.id, "completion": text}))
    return samples
