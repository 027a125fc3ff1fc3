"""Attention for one ragged batch, over a KV cache of [KV heads, slots, head size] per layer."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engine.model import Chunk, Slots

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", module=__name__)


class BatchAttention:
    """Built once for a step, and called by every layer."""

    def __init__(self, chunks: Sequence[Chunk], heads: int, keys: Tensor) -> None:
        """`keys` is any layer's cache, and gives the shape, the type and the device."""
        device = keys.device
        singles = next((i for i, c in enumerate(chunks) if len(c.tokens) > 1), len(chunks))
        self._new_slots = _tensor([c.slots[-len(c.tokens) :] for c in chunks], device)
        self._decode: GatheredDecode | InPlaceDecode | None = None
        if singles:
            in_place = device.type == "cpu" and keys.dtype == torch.float32
            kind = InPlaceDecode if in_place else GatheredDecode
            self._decode = kind([chunk.slots for chunk in chunks[:singles]], heads, keys)
        self._singles = singles
        self._prefills = [(len(c.tokens), _tensor([c.slots], device)) for c in chunks[singles:]]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, scale: float
    ) -> Tensor:
        """From [tokens, heads, head size] to [tokens, width]. `cache` is keys and values."""
        query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        keys, values = cache
        keys.index_copy_(1, self._new_slots, key)
        values.index_copy_(1, self._new_slots, value)
        start = self._singles
        outputs = [self._decode(query[:, :start], keys, values, scale)] if self._decode else []
        for count, slots in self._prefills:
            rows = slice(start, start + count)
            start += count
            if count == len(slots):
                seen, mask = (key[:, rows], value[:, rows]), None
            else:
                seen = (keys.index_select(1, slots), values.index_select(1, slots))
                mask = torch.ones(count, len(slots), dtype=torch.bool, device=slots.device)
                mask = mask.tril_(len(slots) - count)
            output = functional.scaled_dot_product_attention(
                query[None, :, rows],
                seen[0][None],
                seen[1][None],
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=len(query) != len(key),
            )
            outputs.append(output[0])
        return torch.cat([output.transpose(0, 1) for output in outputs]).flatten(1)


class GatheredDecode:
    """One query per sequence, on any device: copy the sequences into a padded batch."""

    def __init__(self, sequences: Sequence[Slots], heads: int, keys: Tensor) -> None:
        filled = _filled(sequences)
        # Padding points at a written slot, because an unwritten one may hold NaN.
        slots = np.repeat([[sequence[0]] for sequence in sequences], filled.shape[1], axis=1)
        slots[filled] = np.concatenate(sequences)
        self._slots = torch.from_numpy(slots).to(keys.device)
        self._mask = torch.from_numpy(filled).to(keys.device)[:, None, None]

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """`query` and the result are [heads, sequences, head size]."""
        # The heads that share a KV head become the rows of one query.
        grouped = query.transpose(0, 1).unflatten(1, (len(keys), -1))
        keys, values = (each[:, self._slots].transpose(0, 1) for each in (keys, values))
        output = functional.scaled_dot_product_attention(
            grouped, keys, values, self._mask, scale=scale
        )
        return output.flatten(1, 2).transpose(0, 1)


class InPlaceDecode:
    """The same for float32 on a CPU, reading each key and value where it lies.

    The scores are a sampled matrix product, and the weighted sum is an embedding bag: the two
    kernels of torch that take a list of rows without copying them.
    """

    def __init__(self, sequences: Sequence[Slots], heads: int, keys: Tensor) -> None:
        kv_heads, slot_count, _ = keys.shape
        first_rows = np.arange(heads) // (heads // kv_heads) * slot_count
        self._rows = torch.from_numpy((first_rows[:, None] + np.concatenate(sequences)).ravel())
        lengths = np.tile([len(sequence) for sequence in sequences], heads)
        self._offsets = torch.from_numpy(np.concatenate([[0], np.cumsum(lengths)]))
        self._pattern = torch.sparse_csr_tensor(
            self._offsets,
            self._rows,
            torch.zeros(len(self._rows)),
            (len(lengths), kv_heads * slot_count),
            check_invariants=False,
        )
        filled = _filled(sequences)
        self._cells = torch.from_numpy(np.flatnonzero(filled)).expand(heads, -1)
        self._padded = torch.full((heads, *filled.shape), -torch.inf)

    def __call__(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        scores = torch.sparse.sampled_addmm(
            self._pattern, query.flatten(0, 1), keys.flatten(0, 1).T, beta=0.0, alpha=scale
        )
        self._padded.flatten(1).scatter_(1, self._cells, scores.values().view(len(query), -1))
        weights = self._padded.softmax(-1).flatten(1).gather(1, self._cells)
        output = functional.embedding_bag(
            self._rows,
            values.flatten(0, 1),
            self._offsets,
            mode="sum",
            per_sample_weights=weights.flatten(),
            include_last_offset=True,
        )
        return output.view(query.shape)


def _filled(sequences: Sequence[Slots]) -> np.ndarray:
    """[sequences, longest length]: which positions each one has."""
    lengths = np.array([len(sequence) for sequence in sequences])
    return np.asarray(np.arange(lengths.max()) < lengths[:, None])


def _tensor(pieces: Sequence[Slots], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(pieces)).to(device)
