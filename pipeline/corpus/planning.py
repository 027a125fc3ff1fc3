"""The plan stage: from the parts' lengths to the place of every row, one part at a time."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pipeline.corpus.layouts import Layout
from pipeline.corpus.parts import Part

_SLICE_ELEMENTS = 16 << 20


@dataclass(frozen=True)
class Slice:
    """Consecutive records of one part, and where their rows go. One task of the write stage."""

    part: Path
    records: slice
    first_token: int
    first_row: int
    first_element: int


@dataclass
class Plan:
    slices: list[Slice] = field(default_factory=list)
    rows: int = 0
    elements: int = 0
    kept: int = 0
    overlong: int = 0
    tokens: int = 0
    code_tokens: int = 0
    padding: int = 0
    labelled: int = 0


def make_plan(parts: Iterable[Part], layout: Layout) -> Plan:
    plan = Plan()
    for part in parts:
        lengths = part.lengths()
        footprint = layout.footprint(lengths)
        row_at = _starts(footprint.rows)
        element_at = _starts(footprint.elements)
        token_at = _starts(lengths.total)
        # A slice begins with the first record to start in each stretch of the output.
        firsts = np.unique(element_at[:-1] // _SLICE_ELEMENTS, return_index=True)[1].tolist()
        for first, end in zip(firsts, [*firsts[1:], len(lengths.code)], strict=False):
            if row_at[end] > row_at[first]:
                row, element = plan.rows + row_at[first], plan.elements + element_at[first]
                plan.slices.append(
                    Slice(
                        part.path, slice(first, end), int(token_at[first]), int(row), int(element)
                    )
                )

        kept = footprint.rows > 0
        plan.rows += int(row_at[-1])
        plan.elements += int(element_at[-1])
        plan.kept += int(kept.sum())
        plan.overlong += int((~kept).sum())
        plan.tokens += int(lengths.total[kept].sum())
        plan.code_tokens += int(lengths.code[kept].sum())
        plan.padding += int(footprint.padding.sum())
        plan.labelled += int(footprint.labelled.sum())
    return plan


def _starts(sizes: np.ndarray) -> np.ndarray:
    """Where each item starts, and then where the last one ends."""
    return np.concatenate([[0], np.cumsum(sizes)])
