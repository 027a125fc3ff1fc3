"""The rows of a prompts file as requests. A bad row is reported, and costs no other."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.api.profile import EndpointProfile, as_fields
from pipeline.batch.settings import GenerateSettings
from pipeline.engine.request import Options, Request
from pipeline.errors import RequestError
from pipeline.model_files import identify_model
from pipeline.records.lines import read_lines
from pipeline.records.parsing import MalformedError, is_blank, parse_record, text_field
from pipeline.records.shards import Shard
from pipeline.storage import fingerprint


@dataclass(frozen=True)
class Prompt:
    line: int
    task_id: str | int
    request: Request
    key: str  # A fingerprint of all that decides its samples. Their rows carry it.


@dataclass(frozen=True)
class Fault:
    line: int
    reason: str


def read_prompts(path: Path, settings: GenerateSettings) -> Iterator[Prompt | Fault]:
    lines_by_task: dict[str | int, int] = {}
    given, model = settings.given_options(), model_key(settings)
    for line, text in enumerate(read_lines(Shard.at(path).path), 1):
        if is_blank(text):
            continue
        try:
            record = parse_record(text)
            request = _request(record, settings, given)
            task_id = _task_id(record, line)
            if (first := lines_by_task.setdefault(task_id, line)) != line:
                raise MalformedError(f"line {first} already has the task id {task_id!r}")
        except (MalformedError, RequestError) as error:
            yield Fault(line, str(error))
            continue
        yield make_prompt(line, task_id, request, model)


def model_key(settings: GenerateSettings) -> list[Any]:
    """A JSON value for all that decides a sample, apart from its request."""
    engine = settings.engine
    if settings.endpoint:
        return [engine.model, settings.endpoint]
    return [identify_model(engine.model), engine.dtype, settings.profile]


def make_prompt(line: int, task_id: str | int, request: Request, model: list[Any]) -> Prompt:
    # Defaults are left out, so that a field added later changes no stored key.
    options = request.options.model_dump(mode="json", exclude_defaults=True)
    key = fingerprint([model, task_id, request.prompt, options, request.context])
    return Prompt(line, task_id, request, key)


def _request(record: dict[str, Any], settings: GenerateSettings, given: dict[str, Any]) -> Request:
    text = text_field(
        record, "inputs" if "inputs" in record and "prompt" not in record else "prompt"
    )
    overrides = {name: record[name] for name in Options.model_fields if name in record}
    if not settings.profile:
        return Request(text, Options.parse(given | _without_nulls(overrides)))
    overrides |= {"function": record.get("function")}
    overrides |= _without_nulls(dict(as_fields(record.get("parameters"))))
    fields = given | {"function": settings.function} | _without_nulls(overrides)
    return EndpointProfile(settings.prefix).request(text, fields)


def _task_id(record: dict[str, Any], line: int) -> str | int:
    task_id = record.get("task_id")
    if task_id is None:
        return line
    if isinstance(task_id, int) and not isinstance(task_id, bool):
        return task_id
    return text_field(record, "task_id")


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
