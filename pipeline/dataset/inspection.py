"""What `codemill inspect` shows: a dataset's facts, its integrity, and one row as text."""

from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
from tokenizers import Tokenizer

from pipeline.dataset.indexed import IGNORED_LABEL, IndexedReader
from pipeline.dataset.manifest import Manifest, Prefix
from pipeline.errors import InputError
from pipeline.storage import local_path


class InspectSettings(BaseModel, frozen=True, extra="forbid"):
    prefix: str = Field(description="the dataset, as given to prepare's --output")
    verify: bool = Field(False, description="read every file, and check checksums and indexes")
    row: int | None = Field(None, ge=0, description="show this row (from 0) with its loss mask")


def inspect_dataset(settings: InspectSettings) -> dict[str, Any]:
    prefix = Prefix(Path(str(local_path(settings.prefix)).removesuffix("_manifest.json")))
    manifest = Manifest.read(prefix)
    manifest.check_files(prefix, checksums=settings.verify)
    readers = {key: IndexedReader(str(prefix.file(key))) for key in manifest.keys}
    for key, reader in readers.items():
        if len(reader) != manifest.counts.rows:
            raise InputError(
                f"{prefix.file(key)}.idx has {len(reader):,} rows, "
                f"and the manifest says {manifest.counts.rows:,}"
            )
        if settings.verify:
            reader.check_index()

    facts = manifest.model_dump(exclude={"counts", "inputs"})
    report = {"output": str(prefix), **manifest.counts.model_dump(), **facts}
    report["verified"] = settings.verify
    if settings.row is not None:
        if settings.row >= manifest.counts.rows:
            raise InputError(
                f"{prefix} has rows 0 to {manifest.counts.rows - 1}, not {settings.row}"
            )
        tokenizer = Tokenizer.from_file(str(prefix.tokenizer / "tokenizer.json"))
        report["row"] = {"index": settings.row, "spans": _spans(readers, settings.row, tokenizer)}
    return report


def _spans(readers: dict[str, IndexedReader], row: int, tokenizer: Tokenizer) -> list[Any]:
    """The row as runs of one kind: `loss`, `context` (seen but not learned), or `padding`."""
    ids = next(iter(readers.values()))[row].tolist()
    kinds = np.full(len(ids), "loss", object)
    if "labels" in readers:
        kinds[readers["labels"][row] == IGNORED_LABEL] = "context"
    if "attention_mask" in readers:
        kinds[readers["attention_mask"][row] == 0] = "padding"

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
