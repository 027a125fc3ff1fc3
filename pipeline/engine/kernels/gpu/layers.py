"""The kernels outside attention: a residual sum with its norm, and a batch-invariant product."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.engine.kernels.interface import Norm


def add_and_norm(x: Tensor, additions: list[Tensor], norm: Norm) -> Tensor:
    """At most two additions."""
    first, second = [*additions, None, None][:2]
    normed, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    options = {"num_warps": 4 if block <= 2048 else 8, "enable_fp_fusion": True}
    _add_and_norm[len(x),](x, first, second, *norm, normed, x.shape[1], block, **options)
    return normed


@triton.jit
def _add_and_norm(
    x: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    normed: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    column = tl.arange(0, BLOCK)
    at, is_real = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = tl.load(x + at, is_real, 0.0).to(tl.float32)
    if first is not None:
        row += tl.load(first + at, is_real, 0.0).to(tl.float32)
    if second is not None:
        row += tl.load(second + at, is_real, 0.0).to(tl.float32)
    centred = row
    if bias is not None:
        centred = tl.where(is_real, row - tl.sum(row) / WIDTH, 0.0)
    result = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + epsilon)
    result *= tl.load(weight + column, is_real, 0.0).to(tl.float32)
    if bias is not None:
        result += tl.load(bias + column, is_real, 0.0).to(tl.float32)
    tl.store(normed + at, result, is_real)
    if first is not None:
        tl.store(x + at, row, is_real)


def invariant_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """cuBLAS picks its order of summing by the number of rows. Here the tiles never change, and one
    program sums all of a result's terms, so a row's result does not depend on the other rows."""
    outputs, inputs = weight.shape
    rows, columns, terms = (64, 128, 64) if x.element_size() == 2 else (32, 64, 32)
    product = x.new_empty(len(x), outputs)
    options = {"num_stages": 4, "enable_fp_fusion": True}
    _product[triton.cdiv(len(x), rows), triton.cdiv(outputs, columns)](
        x, weight, bias, product, len(x), outputs, inputs, rows, columns, terms, **options
    )
    return product


@triton.jit(do_not_specialize=["row_count"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    product: tl.tensor,
    row_count: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, INPUTS, BLOCK_K):
        term = start + tl.arange(0, BLOCK_K)
        across, down = term[None, :], term[:, None]
        left = tl.load(x + row * INPUTS + across, (row < row_count) & (across < INPUTS), 0.0)
        right = tl.load(weight + column * INPUTS + down, (column < OUTPUTS) & (down < INPUTS), 0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS, 0.0).to(tl.float32)
    tl.store(product + row * OUTPUTS + column, total, (row < row_count) & (column < OUTPUTS))
