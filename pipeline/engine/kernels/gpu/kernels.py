"""The Triton kernels, as a model takes them."""

import torch
from torch import Tensor

from pipeline.engine.batch import Queries
from pipeline.engine.kernels.gpu import layers
from pipeline.engine.kernels.gpu.attention import TritonAttention
from pipeline.engine.kernels.interface import Attention, Function, Heads, Norm, Upload
from pipeline.engine.kernels.linear import DenseLinear


class TritonKernels:
    def __init__(self, dtype: torch.dtype, is_batch_invariant: bool) -> None:
        self._dtype = dtype
        self._is_batch_invariant = is_batch_invariant

    def prepare(
        self, queries: Queries, positions: Tensor, heads: Heads, upload: Upload, steps: int
    ) -> Attention:
        return TritonAttention(queries, positions, heads, self._dtype, upload, steps)

    def add_and_norm(self, x: Tensor, additions: list[Tensor], norm: Norm) -> Tensor:
        return layers.add_and_norm(x, additions, norm)

    def multiply(self, x: Tensor, linear: Function) -> Tensor:
        if not self._is_batch_invariant:
            return linear(x)
        assert isinstance(linear, DenseLinear)
        return layers.invariant_product(x, linear.weight, linear.bias)
