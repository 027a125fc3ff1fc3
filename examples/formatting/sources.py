"""Copy source files that every installation has: to train on, and to judge the models on."""

import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path

LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "encodings", "pydoc_data"}
HELD_OUT = ("fastapi", "httpx", "starlette")  # Their authors format them in black's style.


def copy(root: Path, target: Path) -> None:
    for path in root.rglob("*.py"):
        name = path.relative_to(root)
        if LEFT_OUT.isdisjoint(name.parts):
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, target / name)


if __name__ == "__main__":
    copy(Path(sysconfig.get_path("stdlib")), Path("sources/train"))
    for package in HELD_OUT:
        copy(Path(find_spec(package).origin).parent, Path("sources/held-out", package))
