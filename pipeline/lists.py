"""Settings that are lists, however they were written."""

from typing import Any


def by_commas(value: Any) -> Any:
    """`a,b` means what a repeated flag, or a list in a config file, does."""
    if not isinstance(value, str | list | tuple):
        return value
    items = [value] if isinstance(value, str) else value
    pieces = (item.split(",") if isinstance(item, str) else [item] for item in items)
    return [item.strip() if isinstance(item, str) else item for piece in pieces for item in piece]
