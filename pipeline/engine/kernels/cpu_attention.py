"""Attention for sequences that each add one token. Slots that neighbours share are read once.

Both kinds take and return [heads, sequences, head size].
"""

import warnings
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from pipeline.engine.batch import Slots, runs

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)

_GROUP = 16  # The fewest rows that fill a tensor core.
_ALIGNMENT = 16  # Of a mask's rows, which the fused kernels would otherwise copy to get.
_DENSE_FROM = 192  # Sequences times slots. Below it, a matrix product costs more than it saves.


class GroupedDecode:
    """One fused attention call, on any device.

    A group of neighbouring sequences is one item of the batch. Its keys are all the slots that
    they use, and a mask gives each sequence its own.
    """

    def __init__(self, sequences: Sequence[Slots], heads: int, keys: Tensor) -> None:
        self._size = min(_GROUP, len(sequences))
        common = [0, *_common_starts(_padded(sequences)).tolist()]  # With the one before.
        groups = _group(list(map(len, sequences)), common, self._size)
        widest = max(sum(len(sequences[row]) - kept for row, kept in group) for group in groups)
        width = -(-widest // _ALIGNMENT) * _ALIGNMENT

        # Padding points at a written slot, because an unwritten one may hold NaN.
        slots = np.full((len(groups), width), sequences[0][0])
        visible = np.zeros((len(groups), self._size, width), np.bool_)
        rows = np.zeros((len(groups), self._size), np.int64)
        places = []
        for at, group in enumerate(groups):
            visible[at, len(group) :, 0] = True
            columns, used = np.empty(0, np.int64), 0
            for place, (row, kept) in enumerate(group):
                own = np.arange(used, used := used + len(sequences[row]) - kept)
                slots[at, own] = sequences[row][kept:]
                columns = np.concatenate([columns[:kept], own])
                visible[at, place, columns] = True
                rows[at, place] = row
                places.append(at * self._size + place)
        self._slots, self._rows, self._places, hidden = (
            torch.from_numpy(each).to(keys.device)
            for each in (slots, rows, np.array(places), ~visible)
        )
        mask = keys.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
        self._mask = mask[:, None].repeat(1, 1, heads // len(keys), 1)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        groups, size = len(self._slots), query.shape[2]
        # [groups, KV heads, rows, size]: the heads that share a KV head become more rows.
        grouped = query[:, self._rows].transpose(0, 1).reshape(groups, len(keys), -1, size)
        keys, values = (each[:, self._slots].transpose(0, 1) for each in (keys, values))
        output = functional.scaled_dot_product_attention(
            grouped, keys, values, self._mask, scale=scale
        )
        by_head = output.reshape(groups, len(query), self._size, size).transpose(0, 1)
        return by_head.flatten(1, 2)[:, self._places]


def _group(lengths: list[int], common: list[int], size: int) -> list[list[tuple[int, int]]]:
    """Each group's rows, with the slots that each has in common with the one before it.

    Groups are padded to the widest, so one that would be far above the mean is closed early.
    """
    distinct = sum(lengths) - sum(common)
    most = max(lengths) + distinct * size // len(lengths)
    groups: list[list[tuple[int, int]]] = []
    width = 0
    for row, (length, kept) in enumerate(zip(lengths, common, strict=True)):
        if not groups or len(groups[-1]) == size or width + length - kept > most:
            groups.append([])
            width = kept = 0
        groups[-1].append((row, kept))
        width += length - kept
    return groups


class InPlaceDecode:
    """For float32 on a CPU, reading each key and value where it lies.

    A stretch of slots that several sequences share takes two matrix products. For the rest, the
    scores are a sampled matrix product, and the weighted sum is an embedding bag: the two kernels
    of torch that take a list of rows without copying them.
    """

    def __init__(self, sequences: Sequence[Slots], heads: int, keys: Tensor) -> None:
        kv_heads, slot_count, _ = keys.shape
        slots = _padded(sequences)
        self._shared = list(_shared_stretches(slots))
        single = slots >= 0
        for rows, positions, _ in self._shared:
            single[rows, positions] = False

        first_rows = np.arange(heads) // (heads // kv_heads) * slot_count
        self._rows = torch.from_numpy((first_rows[:, None] + slots[single]).ravel())
        lengths = np.tile(single.sum(1), heads)
        self._offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(lengths)]))
        self._pattern = torch.sparse_csr_tensor(
            self._offsets,
            self._rows,
            torch.zeros(len(self._rows)),
            (len(lengths), kv_heads * slot_count),
            check_invariants=False,
        )
        self._cells = torch.from_numpy(np.flatnonzero(single)).expand(heads, -1)
        self._scores = torch.full((heads, *slots.shape), -torch.inf)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        query = (query * scale).contiguous()
        single = torch.sparse.sampled_addmm(
            self._pattern, query.flatten(0, 1), keys.flatten(0, 1).T, beta=0.0
        )
        self._scores.flatten(1).scatter_(1, self._cells, single.values().view(len(query), -1))
        for rows, positions, slots in self._shared:
            self._scores[:, rows, positions] = _by_head(query[:, rows], keys[:, slots].mT)
        weights = self._scores.softmax(-1)
        output = functional.embedding_bag(
            self._rows,
            values.flatten(0, 1),
            self._offsets,
            mode="sum",
            per_sample_weights=weights.flatten(1).gather(1, self._cells).flatten(),
            include_last_offset=True,
        ).view(query.shape)
        for rows, positions, slots in self._shared:
            output[:, rows].add_(_by_head(weights[:, rows, positions], values[:, slots]))
        return output


def _by_head(left: Tensor, right: Tensor) -> Tensor:
    """[heads, rows, inner] times [KV heads, inner, columns]."""
    product = torch.bmm(left.reshape(len(right), -1, left.shape[2]), right)
    return product.view(len(left), -1, right.shape[2])


def _shared_stretches(slots: NDArray[np.int64]) -> Iterator[tuple[slice, slice, slice]]:
    """The rows, positions and slots of each run that is worth reading once for those rows."""
    common = _common_starts(slots)
    pending = [(0, len(slots), 0)]  # Rows that are known to agree up to a position.
    while pending:
        first, end, start = pending.pop()
        if end - first < 2:
            continue
        agreed = int(common[first : end - 1].min())
        if (end - first) * (agreed - start) >= _DENSE_FROM:
            for a, b in runs(shared := slots[first, start:agreed]):
                if (end - first) * (b - a) >= _DENSE_FROM:
                    run = slice(int(shared[a]), int(shared[a]) + b - a)
                    yield slice(first, end), slice(start + a, start + b), run
        parting = (np.flatnonzero(common[first : end - 1] == agreed) + first + 1).tolist()
        pending += [(a, b, agreed) for a, b in pairwise([first, *parting, end])]


def _padded(sequences: Sequence[Slots]) -> NDArray[np.int64]:
    """[sequences, longest length], with -1 past the end of each."""
    lengths = np.array([len(sequence) for sequence in sequences])
    slots = np.full((len(sequences), lengths.max()), -1)
    slots[np.arange(lengths.max()) < lengths[:, None]] = np.concatenate(sequences)
    return slots


def _common_starts(slots: NDArray[np.int64]) -> NDArray[np.intp]:
    """How many slots each row shares with the next. They differ somewhere: in the new token's."""
    return np.asarray((slots[1:] != slots[:-1]).argmax(1))
