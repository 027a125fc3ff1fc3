"""The one forward pass that serves every architecture, over tokens with no padding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.batch import Chunk
from pipeline.engine.kernels.attention import BatchAttention
from pipeline.engine.kernels.host_memory import reserve

Function = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Layer:
    attention_norm: Function
    qkv: Function  # All query heads, then all key heads, then all value heads.
    scale: float
    attention_out: Function
    mlp_norm: Function | None  # None: the MLP runs beside attention, on the same input.
    mlp_in: Function
    activation: Function
    mlp_out: Function


@dataclass(frozen=True)
class Weights:
    embeddings: Tensor
    layers: list[Layer]
    final_norm: Function
    head: Function
    heads: int
    kv_heads: int
    head_size: int
    positions: Tensor | None = None  # Learned: [context, width].
    # Cosines and sines, [2, context, pairs]. Pair i is elements i and i + pairs of a head.
    rotary: Tensor | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of the activations and the cache. A CPU has fast attention in float32 alone."""
        return torch.float32 if self.embeddings.device.type == "cpu" else self.embeddings.dtype

    @property
    def slot_bytes(self) -> int:
        return 2 * len(self.layers) * self.kv_heads * self.head_size * self.dtype.itemsize


class Transformer:
    def __init__(self, weights: Weights, slot_count: int) -> None:
        self.slot_count = slot_count
        self._weights = weights
        shape = (2, weights.kv_heads, slot_count, weights.head_size)
        device = weights.embeddings.device
        self._caches = [reserve(shape, weights.dtype, device) for _ in weights.layers]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        weights = self._weights
        tokens, positions, wanted = _flatten(chunks, weights.embeddings.device)
        attend = BatchAttention(chunks, weights.heads, self._caches[0][0])
        x = weights.embeddings[tokens].to(weights.dtype)  # [tokens, width]
        if weights.positions is not None:
            x += weights.positions[positions]
        angles = None if weights.rotary is None else weights.rotary[:, positions, None]

        split = [weights.heads, weights.kv_heads, weights.kv_heads]
        for layer, cache in zip(weights.layers, self._caches, strict=True):
            normed = layer.attention_norm(x)
            qkv = layer.qkv(normed).unflatten(1, (-1, weights.head_size))
            if angles is not None:
                _rotate(qkv[:, : -weights.kv_heads], angles)
            query, key, value = qkv.split(split, 1)
            attended = attend(query, key, value, cache, layer.scale)
            if layer is weights.layers[-1]:  # The other tokens were only needed for the cache.
                x, normed, attended = x[wanted], normed[wanted], attended[wanted]
            x += layer.attention_out(attended)
            normed = layer.mlp_norm(x) if layer.mlp_norm else normed
            x += layer.mlp_out(layer.activation(layer.mlp_in(normed)))
        return weights.head(weights.final_norm(x)).float()


def _flatten(chunks: Sequence[Chunk], device: torch.device) -> list[Tensor]:
    """All the tokens, their positions, and the indices of those that need logits."""
    ends = np.cumsum([len(chunk.tokens) for chunk in chunks]).tolist()
    columns = (
        [chunk.tokens for chunk in chunks],
        [range(len(chunk.slots) - len(chunk.tokens), len(chunk.slots)) for chunk in chunks],
        [range(end - chunk.outputs, end) for chunk, end in zip(chunks, ends, strict=True)],
    )
    return [torch.tensor(list(chain(*c)), dtype=torch.long, device=device) for c in columns]


def _rotate(heads: Tensor, angles: Tensor) -> None:
    """In place, and in float32 whatever the type of `heads`."""
    cos, sin = angles
    pairs = cos.shape[-1]
    first, second = heads[..., :pairs], heads[..., pairs : 2 * pairs]
    turned = (first * cos).addcmul_(second, sin, value=-1)
    second.copy_((second * cos).addcmul_(first, sin))
    first.copy_(turned)
