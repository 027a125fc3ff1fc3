"""What programs may rely on. A line of surface.txt may be added, and never changed or removed."""

import difflib
import inspect
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pipeline
from jobs.cli import COMMANDS
from pipeline.api.access import Access
from pipeline.api.app import make_app
from pipeline.api.profile import EndpointProfile
from pipeline.dataset.reader import RowDataset
from pipeline.engine.request import Options

HERE = Path(__file__).parent


def signature(function):
    bare = inspect.Parameter.empty
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=bare) for each in parameters])


def python_lines():
    for name in pipeline.__all__:
        value = getattr(pipeline, name)
        is_error = isinstance(value, type) and issubclass(value, Exception)
        yield f"python {name}{'' if is_error else signature(value)}"
    handler = pipeline.EndpointHandler
    for method in (handler.__call__, handler.close, RowDataset.set_epoch):
        yield f"python {method.__qualname__}{signature(method)}"


def flag_lines(monkeypatch):
    for command, (name, _) in COMMANDS.items():
        module = import_module(name)
        monkeypatch.setattr(module, "run_command", lambda flags, *rest: flags.parser)
        for action in module.main([])._actions[1:]:  # After --help.
            default = re.search(r"\(default: ([^ ,]+)(, or .*)?\)$", action.help or "")
            for flag in action.option_strings or [action.metavar]:
                yield f"flag {command} {flag}" + (f" = {default[1]}" if default else "")
            for choice in action.choices or ():
                yield f"flag {command} {action.option_strings[0]} {choice}"


def http_lines():
    app = make_app(None, "model", EndpointProfile(), Access(1))
    for path, methods in app.openapi()["paths"].items():
        yield from (f"route {method.upper()} {path}" for method in methods)
    for name, field in Options.model_fields.items():
        yield f"request {name} = {field.default}"


def test_the_names_flags_and_routes_are_those_of_the_release(monkeypatch):
    found = sorted({*python_lines(), *flag_lines(monkeypatch), *http_lines()})
    pinned = (HERE / "surface.txt").read_text().splitlines()
    assert found == pinned, "\n".join(difflib.unified_diff(pinned, found, lineterm="", n=0))


def test_the_manual_lists_the_public_names_and_uses_no_other():
    pages = [HERE.parents[1] / "README.md", *(HERE.parents[1] / "docs").rglob("*.md")]
    listed = re.findall(r"^\| `(\w+)", (HERE.parents[1] / "docs" / "python.md").read_text(), re.M)
    assert sorted(listed) == sorted(pipeline.__all__)
    assert [page.name for page in pages if "from pipeline." in page.read_text()] == []


def test_a_name_loads_only_what_it_needs():
    code = (
        "import sys; from pipeline import generate, prepare, score, InputError;"
        "assert not {'ray', 'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
