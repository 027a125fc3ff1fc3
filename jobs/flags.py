"""Flags derived from settings models, and the same flags from a TOML or YAML file."""

import argparse
import difflib
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from pipeline.errors import UsageError, explain

Settings = TypeVar("Settings", bound=BaseModel)


class _TextLoader(yaml.SafeLoader):
    """Leaves values as text, as flags are. YAML would read `1:4` as 64, and `no` as false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }


class Flags:
    """A command's parser. The values stay text until a settings model validates them."""

    def __init__(self, command: str, description: str | None) -> None:
        self.parser = argparse.ArgumentParser(
            prog=f"codemill {command}",
            description=description,
            argument_default=argparse.SUPPRESS,
            allow_abbrev=False,
        )
        self._actions: dict[str, argparse.Action] = {}  # By config key.
        self._spellings: dict[str, str] = {}  # By field, for messages.
        self.parser.add_argument("--config", metavar="FILE", help="read flags from TOML or YAML")
        self.add("--json", action="store_true", help="print the summary as one JSON object")

    def add(self, *names: str, group: Any = None, **options: Any) -> None:
        action = (group or self.parser).add_argument(*names, **options)
        for name in names:
            self._actions.setdefault(_key(name), action)
        self._actions.setdefault(action.dest, action)
        self._spellings.setdefault(
            action.dest, names[0] if action.option_strings else names[0].upper()
        )

    def add_address(self) -> None:
        self.add("--address", help="the Ray to join, as HOST:PORT; `local` starts a private one")

    def add_fields(
        self,
        model: type[BaseModel],
        positional: str | None = None,
        names: Mapping[str, str | None] | None = None,
    ) -> None:
        """One flag per field. `names` gives a field another flag, or with None leaves it out."""
        for name, field in model.model_fields.items():
            flag = (names or {}).get(name, "--" + name.replace("_", "-"))
            repeated = get_origin(field.annotation) is tuple
            options: dict[str, Any] = {"help": _help(field)}
            if name == positional:
                self.add(name, nargs="*" if repeated else "?", metavar=name.upper(), **options)
            elif flag:
                if field.annotation is bool:
                    options["action"] = (
                        argparse.BooleanOptionalAction if field.default else "store_true"
                    )
                elif choices := _choices(field.annotation):
                    options["choices"] = choices
                elif repeated:
                    options.update(action="append", metavar="TEXT")
                self.add(flag, dest=name, **options)

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values that were given, with the command line over the config file."""
        given = vars(self.parser.parse_intermixed_args(argv))
        config = self._read_config(Path(given.pop("config"))) if "config" in given else {}
        values = config | given
        return values | {"json": str(values.get("json")).lower() in ("true", "yes", "on")}

    def build(self, model: type[Settings], values: Mapping[str, Any], **extra: Any) -> Settings:
        fields = {name: values[name] for name in model.model_fields if name in values}
        try:
            return model.model_validate(fields | extra)
        except ValidationError as error:
            raise UsageError(explain(error, lambda name: self._spellings.get(name, name))) from None

    def _read_config(self, path: Path) -> dict[str, Any]:
        try:
            raw = path.read_bytes()
            text = re.sub("\r\n?", "\n", raw.decode(json.detect_encoding(raw)))
            entries = (
                tomllib.loads(text)
                if path.suffix.lower() == ".toml"
                else yaml.load(text, _TextLoader)
            )
        except OSError as error:
            raise UsageError(f"{path}: {error.strerror}") from None
        except (ValueError, yaml.YAMLError) as error:
            raise UsageError(f"{path}: {' '.join(str(error).split())}") from None
        if not isinstance(entries, dict | None):
            raise UsageError(f"{path}: expected flag names with their values")

        values = {}
        for name, value in (entries or {}).items():
            if (action := self._actions.get(_key(str(name)))) is None:
                close = difflib.get_close_matches(_key(str(name)), self._actions, 1)
                hint = f"; did you mean `{close[0]}`?" if close else ""
                raise UsageError(f"{path}: `{name}` is not a flag of {self.parser.prog}{hint}")
            repeated = action.nargs in ("*", "+") or isinstance(action, argparse._AppendAction)
            if value is not None:
                values[action.dest] = [value] if repeated and not isinstance(value, list) else value
        return values


def _key(flag: str) -> str:
    return flag.lstrip("-").lower().replace("-", "_")


def _choices(annotation: Any) -> tuple[str, ...]:
    kinds = (annotation, *get_args(annotation))  # It may be optional.
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def _help(field: FieldInfo) -> str:
    shown = not field.is_required() and not isinstance(field.default, bool | tuple | None)
    default = f" (default: {field.default!r})".replace("'", "") if shown else ""
    return f"{field.description}{' (required)' if field.is_required() else default}".replace(
        "%", "%%"
    )
