"""Who holds which slots of the KV cache, and which prompts' starts are still in it."""

from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from pipeline.engine.batch import Slots, runs

BLOCK = 16  # Prompts are remembered in blocks of this many tokens.
_IDLE_SHARE = 8  # Blocks that no request uses keep at most one slot in this many.


@dataclass(eq=False)
class _Block:
    key: tuple["_Block | None", tuple[int, ...]]  # The block before it, and its own tokens.
    slots: Slots
    users: int = 1


@dataclass(eq=False)
class Lease:
    """A prompt's slots. The first are those of `blocks`, which other prompts may use too."""

    prompt: Sequence[int]
    slots: Slots
    blocks: list[_Block] = field(default_factory=list)

    @property
    def shared(self) -> int:
        return BLOCK * len(self.blocks)


class SlotPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._free = [(0, count)]  # Ranges, in order, that do not touch.
        self._free_count = count
        self._blocks: dict[object, _Block] = {}
        self._idle: dict[_Block, None] = {}  # The least recently used first, children first.

    @property
    def available(self) -> int:
        return self._free_count + BLOCK * len(self._idle)

    def take(self, count: int) -> Slots:
        """The lowest range that fits, or else the lowest slots. Attention reads a range without
        a copy, and high slots that are never touched never become resident memory."""
        while self._free_count < count:
            self._evict()
        self._free_count -= count
        at = next((i for i, (start, end) in enumerate(self._free) if end - start >= count), 0)
        taken = [np.empty(0, np.int64)]
        while count:
            start, end = self._free[at]
            cut = min(end, start + count)
            self._free[at : at + 1] = [(cut, end)] if cut < end else []
            taken.append(np.arange(start, cut))
            count -= cut - start
        return np.concatenate(taken)

    def release(self, slots: Slots) -> None:
        self._free_count += len(slots)
        for first, last in runs(slots):
            start, end = int(slots[first]), int(slots[last - 1]) + 1
            at = bisect(self._free, (start, end))
            if at < len(self._free) and self._free[at][0] == end:
                end = self._free.pop(at)[1]
            if at and self._free[at - 1][1] == start:
                at -= 1
                start = self._free.pop(at)[0]
            self._free.insert(at, (start, end))

    def lease(self, prompt: Sequence[int], reusable: int, extra: int) -> Lease | None:
        """Slots for `prompt`, if `extra` more fit beside them. Of its first `reusable` tokens,
        as many as are remembered come with their keys and values."""
        blocks: list[_Block] = []
        while BLOCK * (len(blocks) + 1) <= reusable and (
            block := self._blocks.get(_next_key(prompt, blocks))
        ):
            blocks.append(block)
        in_use = sum(block.users > 0 for block in blocks)
        if len(prompt) - BLOCK * in_use + extra > self.available:
            return None
        for block in blocks:
            block.users += 1
            self._idle.pop(block, None)
        own = self.take(len(prompt) - BLOCK * len(blocks))
        return Lease(prompt, np.concatenate([*(block.slots for block in blocks), own]), blocks)

    def remember(self, lease: Lease, computed: int) -> None:
        """Offer the first `computed` tokens of a prompt to those that start the same way."""
        while lease.shared + BLOCK <= computed:
            if (key := _next_key(lease.prompt, lease.blocks)) in self._blocks:
                return
            self._blocks[key] = _Block(key, lease.slots[lease.shared :][:BLOCK].copy())
            lease.blocks.append(self._blocks[key])

    def end(self, lease: Lease) -> None:
        self.release(lease.slots[lease.shared :])
        for block in reversed(lease.blocks):
            block.users -= 1
            if not block.users:
                self._idle[block] = None
        while BLOCK * len(self._idle) > self.count // _IDLE_SHARE:
            self._evict()

    def _evict(self) -> None:
        block = next(iter(self._idle))
        del self._idle[block], self._blocks[block.key]
        self.release(block.slots)


def _next_key(prompt: Sequence[int], blocks: list[_Block]) -> tuple[_Block | None, tuple[int, ...]]:
    start = BLOCK * len(blocks)
    return blocks[-1] if blocks else None, tuple(prompt[start : start + BLOCK])
