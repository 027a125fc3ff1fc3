"""What `codemill inspect` shows: a dataset's facts, its integrity, and one row as text."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from pipeline.dataset.indexed import IGNORED_LABEL, fetch_row, open_pairs
from pipeline.dataset.locating import as_prefix
from pipeline.dataset.manifest import Manifest
from pipeline.errors import InputError
from pipeline.storage import any_path


class InspectSettings(BaseModel, frozen=True, extra="forbid"):
    prefix: str = Field(description="the dataset, as given to prepare's --output")
    verify: bool = Field(False, description="read every file, and check checksums and indexes")
    row: int | None = Field(None, ge=0, description="show this row (from 0) with its loss mask")
    split: str | None = Field(None, description="the split that --row is in (default: train)")


def inspect_dataset(settings: InspectSettings) -> dict[str, Any]:
    prefix = as_prefix(settings.prefix)
    manifest = Manifest.read(prefix)
    manifest.check_files(prefix, checksums_up_to=math.inf if settings.verify else 0)
    on_disk = isinstance(prefix.path, Path)
    for split in (manifest.counts.splits or ["train"]) if on_disk else ():
        for reader in open_pairs(*manifest.pairs(prefix, split)).values():
            if settings.verify:
                reader.check_index()
    stems, rows = manifest.pairs(prefix, settings.split)

    facts = manifest.model_dump(exclude={"counts", "inputs"})
    report = {"output": str(prefix), **manifest.counts.model_dump(), **facts}
    report["verified"] = settings.verify
    if settings.row is not None:
        if settings.row >= rows:
            raise InputError(f"{prefix} has rows 0 to {rows - 1}, not {settings.row}")
        tokenizer = Tokenizer.from_buffer((prefix.tokenizer / "tokenizer.json").read_bytes())
        if on_disk:
            columns = {key: pair[settings.row] for key, pair in open_pairs(stems, rows).items()}
        else:
            paths = {key: any_path(stem) for key, stem in stems.items()}
            columns = {key: fetch_row(path, settings.row) for key, path in paths.items()}
        report["row"] = {"index": settings.row, "spans": _spans(columns, tokenizer)}
        if "length" in columns:
            label, names = int(columns["labels"][0]), manifest.settings["labels"]
            report["row"]["label"] = names[label] if names else label
    return report


def _spans(columns: dict[str, NDArray[Any]], tokenizer: Tokenizer) -> list[Any]:
    """The row as runs of one kind: `loss`, `context` (seen but not learned), or `padding`."""
    ids = next(iter(columns.values())).tolist()
    kinds = np.full(len(ids), "context" if "length" in columns else "loss", object)
    if "labels" in columns and "length" not in columns:
        kinds[columns["labels"] == IGNORED_LABEL] = "context"
    if "attention_mask" in columns:
        kinds[columns["attention_mask"] == 0] = "padding"
    if "position_ids" in columns:  # Padding is the positions of 0 that the row ends in.
        kinds[np.flatnonzero(columns["position_ids"]).max(initial=0) + 1 :] = "padding"

    spans, end, shown = [], 0, ""
    for kind, run in groupby(kinds):
        count = len(list(run))
        end += count
        text = ""
        if kind != "padding":
            # Decoding from the row's start keeps a space or a character that straddles two runs.
            so_far = tokenizer.decode(ids[:end], skip_special_tokens=False)
            if end < len(ids) and kinds[end] != "padding":
                so_far = so_far.removesuffix("\ufffd")
            text, shown = so_far[len(shown) :], so_far
        spans.append({"kind": kind, "tokens": count, "text": text})
    return spans
