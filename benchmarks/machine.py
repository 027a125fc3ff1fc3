"""The machine that a figure is measured on."""

import os
import platform
import re
import socket
from importlib.metadata import version
from pathlib import Path


def describe_machine(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in packages)
    cpu = match[1] if match else platform.machine()
    return f"{os.cpu_count()} x {cpu}; Python {platform.python_version()}, {versions}"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])
