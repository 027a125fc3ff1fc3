"""codemill in a new environment, outside the checkout."""

import shutil
import subprocess
import sys
import tomllib
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]


def call(*argv, cwd=None):
    done = subprocess.run(
        list(map(str, argv)), cwd=cwd, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def copy_project(folder):
    """A git repository of the files as they are now, committed or not."""
    for name in ("jobs", "pipeline"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in (".gitignore", "LICENSE", "README.md", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false"]
    for argv in (["init"], ["add", "."], ["commit", "--no-verify", "--message", "Copy"]):
        call(*git, *argv, cwd=folder)
    return folder


def build_wheel(project, folder):
    call(*PIP, "wheel", "--no-deps", "--wheel-dir", folder, project)
    [wheel] = folder.glob("codemill-*.whl")
    return wheel


def install(what, folder, download):
    venv.create(folder, symlinks=True)
    if not download:
        _link_dependencies(folder)
    pins = ROOT / "constraints.txt"
    call(*PIP, "--python", folder / "bin" / "python", "install", "--constraint", pins, what)
    return folder / "bin"


def _link_dependencies(folder):
    """Only those that pyproject.toml calls for, so that an undeclared one is missed."""
    [site] = folder.glob("lib/*/site-packages")
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted, seen = [Requirement(line) for line in declared], set()
    for requirement in wanted:
        package = distribution(requirement.name)
        extras = {extra for extra in ("", *requirement.extras) if (package.name, extra) not in seen}
        seen |= {(package.name, extra) for extra in extras}
        for each in map(Requirement, package.requires or ()):
            if any(not each.marker or each.marker.evaluate({"extra": x}) for x in extras):
                wanted.append(each)
        if "" in extras:
            for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
                if not (site / name).is_symlink():
                    (site / name).symlink_to(package.locate_file(name))
    for script in distribution("ray").entry_points.select(group="console_scripts"):
        code = f"import sys, {script.module} as module; sys.exit(module.{script.attr}())"
        (folder / "bin" / script.name).write_text(f"#!{folder}/bin/python\n{code}\n")
        (folder / "bin" / script.name).chmod(0o755)
