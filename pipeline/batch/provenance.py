"""`SAMPLES.settings.json`: how the samples beside it were made. Resuming never depends on it."""

import json
import logging
from pathlib import Path
from typing import Any

from pipeline.batch.settings import GenerateSettings
from pipeline.engine.settings import EngineSettings
from pipeline.storage import local_path, publish_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def record_settings(
    output: Path, settings: GenerateSettings, engine: EngineSettings, resuming: bool
) -> None:
    earlier = _stored(output, "engine").get("dtype", engine.dtype)
    if resuming and earlier != engine.dtype:
        log.warning(
            "the earlier samples were made in %s, and the rest are %s", earlier, engine.dtype
        )
    record = {
        "format_version": FORMAT_VERSION,
        "prompts": str(local_path(settings.prompts)),
        "settings": _deciding(settings),
        "engine": engine.model_dump(),
    }
    publish_json(_path(output), record)


def changed_setting(output: Path, settings: GenerateSettings) -> str | None:
    """One way in which the run that wrote `output` differs from this one."""
    then, now = _stored(output, "settings"), _deciding(settings)
    for name in [*now, *then] if then else ():
        if then.get(name) != now.get(name):
            return f"it was made with {name} {then.get(name)!r}, not {now.get(name)!r}"
    return None


def _deciding(settings: GenerateSettings) -> dict[str, Any]:
    """The settings that samples depend on. Under the profile, the defaults vary by row."""
    defaults = {} if settings.profile else settings.options.model_dump(mode="json")
    profile = {"profile", "function", "prefix"} if settings.profile else {"profile"}
    return (
        settings.engine.model_dump(include={"model", "dtype"})
        | settings.model_dump(include={"endpoint", *profile})
        | defaults
        | settings.given_options()
    )


def _stored(output: Path, section: str) -> dict[str, Any]:
    try:
        return dict(json.loads(_path(output).read_bytes())[section])
    except (FileNotFoundError, KeyError, TypeError, ValueError):
        return {}


def _path(output: Path) -> Path:
    return output.with_name(f"{output.name}.settings.json")
