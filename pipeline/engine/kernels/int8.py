"""A linear layer in 8-bit integers, for a CPU.

Each output's weights have a scale, and so does each token's input. So a token's result does not
depend on the others in its batch, as it would with torch's one scale for the whole input.

A few of a token's inputs are far larger than the rest, and would leave those few steps. So inputs
and weights are first turned by the same small Hadamard matrix, which spreads them out and leaves
the product as it is.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from pipeline.engine.kernels.linear import kernel_works

_SPREAD = 16  # Inputs that are mixed. More gain nothing on SmolLM2.
_TINY = 1e-30


class Int8Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        self._bias = None if bias is None else bias.float()
        self._turn = _hadamard(math.gcd(weight.shape[1], _SPREAD))
        steps, scales = quantize(self._turned(weight.float()))
        self._packed = _pack(steps, scales) if can_pack() else None
        self._plain = None if can_pack() else (steps.T, scales)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._turned(x)
        scales = torch.maximum(x.amax(1, True), x.amin(1, True).neg_()).div_(127).clamp_(min=_TINY)
        if self._plain:
            steps = x.div_(scales).round_().to(torch.int8)
            product = torch._int_mm(steps, self._plain[0]) * self._plain[1]
        else:
            product = _multiply(x.div_(scales), self._packed)
        if self._bias is None:
            return product.mul_(scales)
        return torch.addcmul(self._bias, product, scales, out=product)

    def _turned(self, rows: Tensor) -> Tensor:
        return (rows.reshape(-1, len(self._turn)) @ self._turn).view(rows.shape)


def _hadamard(size: int) -> Tensor:
    """Orthonormal. `size` is a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return matrix / math.sqrt(size)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers, and for each output the scale that gives its weights back.

    Without VNNI, a CPU adds the products of two neighbouring inputs in 16 bits, and saturates.
    An input is at most 255, so no two neighbouring weights may add up to more than 128.
    """
    pairs = weight[:, :-1:2] + weight[:, 1::2]
    scales = torch.maximum(weight.abs().amax(1), pairs.abs().amax(1)).div_(127).clamp_(min=_TINY)
    return (weight / scales[:, None]).round_().to(torch.int8), scales


def can_pack() -> bool:
    return kernel_works("FBGEMM cannot pack int8 weights", _probe)


def _probe() -> bool:
    steps = torch.arange(32 * 32).remainder(5).reshape(32, 32).to(torch.int8)
    return _multiply(torch.eye(32), _pack(steps, torch.ones(32))).equal(steps.T.float())


def _pack(steps: Tensor, scales: Tensor) -> Any:
    zeros = torch.zeros(len(steps), dtype=torch.long)
    with warnings.catch_warnings(action="ignore"):  # Quantized tensors are deprecated.
        weight = torch._make_per_channel_quantized_tensor(steps.contiguous(), scales, zeros, 0)
    return torch.ops.quantized.linear_prepack(weight, None)


def _multiply(x: Tensor, packed: Any) -> Tensor:
    """Rounds `x`, which lies within 127 of zero, to whole numbers."""
    kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
    product: Tensor = kernel(x, 1.0, 128, packed)
    return product
