"""Task files in the shapes of HumanEval, HumanEval-X, MBPP and CodeXGLUE's line completion."""

import ast
import hashlib
import warnings
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import InputError, first_line
from pipeline.records.parsing import MalformedError, text_field
from pipeline.records.reading import RecordReader
from pipeline.records.shards import Search, Shard
from pipeline.storage import fingerprint, local_path

TaskId = str | int

HUB_FILES = {
    "humaneval": ("openai/openai_humaneval", "openai_humaneval/test-00000-of-00001.parquet"),
    "mbpp": ("google-research-datasets/mbpp", "full/test-00000-of-00001.parquet"),
}
HUMANEVAL_STOPS = ("\nclass", "\ndef", "\n#", "\nif", "\nprint")
_MBPP_STOPS = ("\nassert", '\n"""', "\nprint", "\nif", "\n```")
_MBPP_SIZES, _MBPP_TEST_IDS = (427, 974), range(11, 511)
_COMMON_IMPORTS = (
    "import collections, copy, datetime, functools, hashlib, heapq, itertools, math, numpy, re, "
    "statistics, string, sys, numpy as np\nfrom typing import *\nfrom collections import *\n"
)
_OTHER_LANGUAGES = ("cpp/", "go/", "java/", "javascript/", "rust/")
_FIELDS = (
    *("task_id", "prompt", "test", "entry_point", "canonical_solution", "id", "input", "gt"),
    *("text", "code", "test_list", "test_setup_code", "test_imports"),
)


@dataclass(frozen=True)
class Task:
    id: TaskId
    line: int
    prompt: str  # What a model is given.
    reference: str | None  # The task's own completion.
    stops: tuple[str, ...] = ()
    head: str = ""  # What a program has before the completion.
    tests: str | None = None  # None for line completion, which runs nothing.

    def program(self, completion: str) -> tuple[str, str]:
        """The code, and its tests."""
        return self.head + completion, self.tests or ""

    @property
    def fingerprint(self) -> str:
        judge = self.reference if self.tests is None else [self.head, self.tests]
        return fingerprint([self.prompt, judge])

    @property
    def short_fingerprint(self) -> str:
        """How a dataset and its models list the tasks that they were cleaned of."""
        return self.fingerprint[:12]


@dataclass(frozen=True)
class TaskSet:
    name: str  # A hub name, or else the path.
    path: str
    tasks: Sequence[Task]
    usual: Sequence[Task]  # Those that a published score covers: of MBPP, the test split.

    @property
    def runs_code(self) -> bool:
        return self.tasks[0].tests is not None

    @property
    def imports(self) -> list[str]:
        """What the sandbox should load once for all samples."""
        common = any(task.head.startswith(_COMMON_IMPORTS) for task in self.tasks)
        return ["datetime", "numpy.random", "statistics"] * common

    def describe(self, scored: Sequence[Task]) -> dict[str, Any]:
        ids, usual = {task.id for task in scored}, {task.id for task in self.usual}
        test_split = ids == usual and len(self.usual) < len(self.tasks)
        prints = "".join(task.fingerprint for task in self.tasks)
        return {
            "tasks": len(scored),
            "tasks_in_file": len(self.tasks),
            "subset": len(scored) < len(self.tasks),
            "split": "test" if test_split or (self.name == "mbpp" and ids == usual) else None,
            "tasks_name": self.name,
            "tasks_sha256": hashlib.sha256(prints.encode()).hexdigest(),
        }


def task_key(task_id: TaskId) -> str:
    """11, "11" and EvalPlus's "Mbpp/11" are one task."""
    return str(task_id).removeprefix("Mbpp/")


def read_task_id(record: dict[str, Any], field: str = "task_id") -> TaskId:
    return value if type(value := record.get(field)) is int else text_field(record, field)


def load_tasks(name: str) -> TaskSet:
    from_hub = name.lower() in HUB_FILES and not local_path(name).is_file()
    path = _download(name.lower()) if from_hub else local_path(name)
    tasks: dict[str, Task] = {}
    shape: Callable[[dict[str, Any], int], Task] | None = None
    for line, record in read_records(path, _FIELDS):
        shape = shape or _shape(record)
        try:
            task = shape(record, line)
            if (first := tasks.setdefault(task_key(task.id), task)) is not task:
                raise MalformedError(f"line {first.line} already has the task id {task.id!r}")
        except MalformedError as error:
            raise InputError(f"{path}:{line}: {error}") from None
    usual = listed = list(tasks.values())
    if not listed:
        raise InputError(f"{path}: no tasks here")
    if shape is _mbpp and len(listed) in _MBPP_SIZES:
        usual = [task for task in listed if task.id in _MBPP_TEST_IDS] or listed
    return TaskSet(name.lower() if from_hub else str(path), str(path), listed, usual)


def read_records(path: Path, fields: Sequence[str]) -> Generator[tuple[int, dict[str, Any]]]:
    """A score must not depend on lines that were passed over, so a malformed one is an error."""
    kind = Search().kind_of(path)
    shard = Shard.at(path, kind if kind in ("csv", "parquet") else "jsonl")
    for line, record in RecordReader(shard, 0, None, "", fields):
        if isinstance(record, MalformedError):
            raise InputError(f"{path}:{line}: {record}")
        yield line, record


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import.

    repository, file = HUB_FILES[name]
    try:
        return Path(hf_hub_download(repository, file, repo_type="dataset"))
    except (OSError, ValueError) as error:
        raise InputError(
            f"tasks {name}: cannot download {repository}; give the path of a copy of the tasks "
            f"in its place. The Hugging Face hub's client says: {first_line(error)}"
        ) from None


def _shape(record: dict[str, Any]) -> Callable[[dict[str, Any], int], Task]:
    return _mbpp if "test_list" in record else _line if "gt" in record else _humaneval


def _humaneval(record: dict[str, Any], line: int) -> Task:
    task_id = read_task_id(record)
    if str(task_id).lower().startswith(_OTHER_LANGUAGES):
        raise MalformedError(f"{task_id} is not a Python task, and only Python is run")
    head = prompt = text_field(record, "prompt")
    tests = text_field(record, "test")
    if entry_point := _optional(record, "entry_point"):
        tests += f"\ncheck({entry_point})"
    else:
        head = _COMMON_IMPORTS + prompt
    reference = _optional(record, "canonical_solution")
    return Task(task_id, line, prompt, reference, HUMANEVAL_STOPS, head, _checked(tests))


def _mbpp(record: dict[str, Any], line: int) -> Task:
    asserts, imports = (_strings(record, field) for field in ("test_list", "test_imports"))
    tests = _checked("\n".join([_optional(record, "test_setup_code") or "", *asserts]))
    # The first test is the only place that gives the function's name.
    text = text_field(record, "text" if "text" in record else "prompt")
    prompt = "\n".join(['"""', text, *asserts[:1], '"""\n'])
    head = "".join(f"{statement}\n" for statement in imports)
    reference = _optional(record, "code")
    return Task(read_task_id(record), line, prompt, reference, _MBPP_STOPS, head, tests)


def _line(record: dict[str, Any], line: int) -> Task:
    named = [field for field in ("task_id", "id") if record.get(field) is not None]
    task_id = read_task_id(record, named[0]) if named else line
    if not (answer := text_field(record, "gt")).strip():
        raise MalformedError("`gt` is empty, as in a test file whose answers are withheld")
    return Task(task_id, line, text_field(record, "input"), answer)


def _checked(tests: str) -> str:
    """Tests that cannot run would fail every sample, and tests that run nothing would pass all."""
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(tests).body
    except (MemoryError, RecursionError, SyntaxError, ValueError) as error:
        raise MalformedError(f"the tests are not valid Python: {error}") from None
    run = [each for each in statements if not isinstance(each, ast.FunctionDef | ast.ClassDef)]
    if not any(isinstance(node, ast.Call | ast.Assert) for each in run for node in ast.walk(each)):
        raise MalformedError("the tests call and assert nothing; is `entry_point` missing?")
    names = {node.id for each in statements for node in ast.walk(each) if type(node) is ast.Name}
    if "check" not in names and any(getattr(each, "name", "") == "check" for each in statements):
        raise MalformedError("the tests never call `check`; is `entry_point` missing?")
    return tests


def _optional(record: dict[str, Any], field: str) -> str | None:
    return None if record.get(field) is None else text_field(record, field)


def _strings(record: dict[str, Any], field: str) -> list[str]:
    values = record.get(field) or []
    if not isinstance(values, list) or not all(isinstance(value, str) for value in values):
        raise MalformedError(f"`{field}` is not a list of strings")
    return values
