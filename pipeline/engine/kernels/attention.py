"""Attention for one ragged batch, over a KV cache of [KV heads, slots, head size] per layer."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engine.batch import Chunk
from pipeline.engine.kernels.cpu_attention import GroupedDecode, InPlaceDecode


class BatchAttention:
    """Built once for a step, and called by every layer."""

    def __init__(self, chunks: Sequence[Chunk], heads: int, keys: Tensor) -> None:
        """`keys` is any layer's cache, and gives the shape, the type and the device."""
        singles = next((i for i, c in enumerate(chunks) if len(c.tokens) > 1), len(chunks))
        self._singles = singles
        self._grouped = not reads_in_place(keys)
        kind = GroupedDecode if self._grouped else InPlaceDecode
        self._decode = kind([c.slots for c in chunks[:singles]], heads, keys) if singles else None

        new = np.concatenate([chunk.slots[-len(chunk.tokens) :] for chunk in chunks])
        lists = [new, *(chunk.slots for chunk in chunks[singles:])]
        together = torch.from_numpy(np.concatenate(lists)).to(keys.device)
        self._new_slots, *slots = together.split([len(each) for each in lists])
        self._prefills = [
            (len(chunk.tokens), own, _mask(len(chunk.tokens), len(own), keys))
            for chunk, own in zip(chunks[singles:], slots, strict=True)
        ]

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: Tensor, scale: float
    ) -> Tensor:
        """From [tokens, heads, head size] to [tokens, width]. `cache` is keys and values."""
        query, key, value = (each.transpose(0, 1) for each in (query, key, value))
        keys, values = cache
        for stored, new in ((keys, key), (values, value)):
            # A mask does not hide NaN, so one sequence's overflow would fail its whole group.
            stored.index_copy_(1, self._new_slots, new.nan_to_num() if self._grouped else new)
        start = self._singles
        outputs = [self._decode(query[:, :start], keys, values, scale)] if self._decode else []
        for count, slots, mask in self._prefills:
            rows = slice(start, start + count)
            start += count
            if mask is None:
                seen: tuple[Tensor, ...] = key[:, rows], value[:, rows]
            else:
                seen = keys.index_select(1, slots), values.index_select(1, slots)
                if len(query) != len(key):  # No fused CUDA kernel takes a mask and shared heads.
                    seen = tuple(each.repeat_interleave(len(query) // len(key), 0) for each in seen)
            output = functional.scaled_dot_product_attention(
                query[None, :, rows],
                seen[0][None],
                seen[1][None],
                attn_mask=mask,
                is_causal=mask is None,
                scale=scale,
                enable_gqa=len(query) != len(seen[0]),
            )
            outputs.append(output[0])
        return torch.cat([output.transpose(0, 1) for output in outputs]).flatten(1)


def reads_in_place(keys: Tensor) -> bool:
    return keys.device.type == "cpu" and keys.dtype == torch.float32


def _mask(new: int, total: int, keys: Tensor) -> Tensor | None:
    """For a chunk that has cached tokens before it."""
    if new == total:
        return None
    return keys.new_full((new, total), -torch.inf).triu_(total - new + 1)
