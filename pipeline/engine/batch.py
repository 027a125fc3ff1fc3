"""What the scheduler needs of a model."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Slots = NDArray[np.int64]


class Chunk(NamedTuple):
    """The last tokens of a sequence. The earlier ones are already in the KV cache.

    A slot holds the keys and values of one token. Sequences with a common start list the same
    slots for it, so neither a new sample nor a reordered beam copies anything.
    """

    tokens: Sequence[int]
    slots: Slots  # One for each position of the sequence, these tokens' included.
    outputs: int  # How many of the last tokens need logits.


class Model(Protocol):
    @property
    def slot_count(self) -> int: ...

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Cache the chunks' tokens, and return float32 logits: [outputs in order, vocabulary]."""


def runs(slots: Slots) -> Iterator[tuple[int, int]]:
    """The start and end, as indices of `slots`, of each stretch of consecutive slots."""
    breaks = (np.flatnonzero(np.diff(slots) != 1) + 1).tolist()
    return pairwise([0, *breaks, len(slots)] if len(slots) else [])
