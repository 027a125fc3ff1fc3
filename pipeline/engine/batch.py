"""What the scheduler hands to a runner, and gets back: flat NumPy arrays, and no tensor.

A *slot* of the KV cache holds one token's keys and values, and slots are handed out in *pages*.
A sequence reads its prompt's pages, which other sequences share, and then pages of its own. The
prompt's last token counts as the first of a sequence's own, so every generated token, the first
one too, comes from the same kind of step.
"""

from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.constraints.tables import TableUpdates

Ints = NDArray[np.int64]

PAGE_BITS = 4
PAGE = 1 << PAGE_BITS


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Queries(NamedTuple):
    """The tokens of one forward pass. Sequences' own tokens come first, then those of prompts.

    Each attends to the positions up to its own. Those may be in this same pass, because a layer
    stores the keys and values of all the tokens before any of them attends.
    """

    tokens: Ints
    positions: Ints
    prompt_lengths: Ints
    prompt_offsets: Ints  # Into `pages`. Neighbours with the same prompt have the same offset.
    own_offsets: Ints  # Into `pages`.
    # The log2 of the size of its own pages. Beams swap histories token by token, so they have 0.
    own_page_bits: Ints
    pages: NDArray[np.int32]
    outputs: Ints  # The tokens that need logits.

    @property
    def own_count(self) -> int:
        """How many of the tokens are not a prompt's."""
        return int(np.count_nonzero(self.positions >= self.prompt_lengths))

    def prompt_chunks(self) -> list[slice]:
        """The runs of tokens that each continue one prompt."""
        first, count = self.own_count, len(self.tokens)
        if first == count:
            return []
        starts = (np.flatnonzero(np.diff(self.prompt_offsets[first:])) + first + 1).tolist()
        return list(map(slice, [first, *starts], [*starts, count]))

    def slots(self, queries: Ints | int, positions: Ints) -> Ints:
        """Where these queries find these positions. The two are broadcast together."""
        own = positions - self.prompt_lengths[queries]
        in_prompt = own < 0
        index = np.where(in_prompt, positions, own)
        offset = np.where(in_prompt, self.prompt_offsets[queries], self.own_offsets[queries])
        bits = np.where(in_prompt, PAGE_BITS, self.own_page_bits[queries])
        page = index >> bits
        return np.asarray(((self.pages[offset + page] - page) << bits) + index)

    def followed_by(self, draft: tuple[int, ...]) -> "Queries":
        """For a single token: it, and these after it in its sequence."""
        count = 1 + len(draft)
        return Queries(
            tokens=np.append(self.tokens, draft),
            positions=self.positions + np.arange(count),
            prompt_lengths=self.prompt_lengths.repeat(count),
            prompt_offsets=self.prompt_offsets.repeat(count),
            own_offsets=self.own_offsets.repeat(count),
            own_page_bits=self.own_page_bits.repeat(count),
            pages=self.pages,
            outputs=np.arange(count),
        )

    def joined(self, other: "Queries") -> "Queries":
        moved = other._replace(
            prompt_offsets=other.prompt_offsets + len(self.pages),
            own_offsets=other.own_offsets + len(self.pages),
            outputs=other.outputs + len(self.tokens),
        )
        pairs: Iterable[Any] = zip(self, moved, strict=True)
        return Queries._make(map(np.concatenate, pairs))


class Sampling(NamedTuple):
    """How each sequence draws its tokens."""

    seeds: Ints
    temperatures: NDArray[np.float64]
    top_k: Ints  # 0 means all, and greedy decoding is 1.
    top_p: NDArray[np.float64]  # Above 0. Infinity means all.


class Decode(NamedTuple):
    """Sequences that each add a token in each of `steps` steps, unless they need the host."""

    queries: Queries
    sampling: Sampling
    states: Ints  # In the constraint tables.
    lengths: Ints  # Tokens generated so far.
    budgets: Ints
    on_host: NDArray[np.bool_]  # These only want their logits.
    is_forcing: bool  # Whether any of them has forced words.
    steps: int
    draft: tuple[int, ...] = ()  # For a lone sequence: a guess at its next tokens.


class Batch(NamedTuple):
    prefill: Queries | None  # Prompts, and the tokens of sequences that were preempted.
    decode: Decode | None
    table_updates: TableUpdates | None


class Status(IntEnum):
    RUNNING = 0
    TO_JUDGE = 1  # Its candidate is an EOS, a stop, its last token, or leads to an unknown state.
    TO_DRAW = 2  # It has no candidate, and the host must draw one.
    NOT_FINITE = 3


class Sampled(NamedTuple):
    """What the steps of a batch did to each of its sequences."""

    statuses: Ints
    states: Ints
    counts: Ints  # Tokens accepted.
    candidates: Ints  # The last token drawn,
    outcomes: Ints  # and its outcome in the constraint tables.
    tokens: Ints  # [steps, sequences]. Only a sequence's first `counts` mean anything.
