"""The kernels that need nothing but torch. They serve a CPU, and are the reference for a GPU's."""

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engine.batch import Queries
from pipeline.engine.kernels.attention import PlainAttention
from pipeline.engine.kernels.interface import Attention, Function, Heads, Norm, Upload


class PlainKernels:
    def prepare(
        self, queries: Queries, positions: Tensor, heads: Heads, upload: Upload, steps: int
    ) -> Attention:
        assert steps == 1, "it finds the slots on the host"
        return PlainAttention(queries, positions, heads)

    def add_and_norm(self, x: Tensor, additions: list[Tensor], norm: Norm) -> Tensor:
        for addition in additions:
            x += addition
        weight, bias, epsilon = norm
        if bias is None:
            return functional.rms_norm(x, weight.shape, weight, epsilon)
        return torch.layer_norm(x, weight.shape, weight, bias, epsilon)

    def multiply(self, x: Tensor, linear: Function) -> Tensor:
        return linear(x)
