"""A linear layer whose weights are packed for oneDNN once, and not on every call."""

import logging
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.errors import first_line

log = logging.getLogger(__name__)

_USUAL_ROWS = 32  # A hint for the layout. Any number of rows works.


class Linear:
    """It multiplies in the type of its weights, and gives the result in that of its input."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        self._bias = bias
        self._packed = weight.device.type == "cpu" and can_pack(weight.dtype)
        self._weight = _pack(weight.contiguous()) if self._packed else weight.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        if not len(x):
            return x.new_empty(0, self._weight.shape[0])
        multiply = _multiply if self._packed else functional.linear
        return multiply(x.to(self._weight.dtype), self._weight, self._bias).to(x.dtype)


@cache
def kernel_works(complaint: str, probe: Callable[..., bool], *arguments: object) -> bool:
    """The packed kernels are private to torch, and not every CPU has them for every type."""
    try:
        cause = "" if probe(*arguments) else "wrong results"
    except (AttributeError, RuntimeError) as error:
        cause = first_line(error)
    if cause:
        log.warning("%s, so generation is slower: %s", complaint, cause)
    return not cause


def can_pack(dtype: torch.dtype) -> bool:
    return kernel_works(f"oneDNN cannot pack {dtype} weights", _probe, dtype)


def _probe(dtype: torch.dtype) -> bool:
    weight = torch.arange(32 * 32).remainder(5).reshape(32, 32).to(dtype)
    return _multiply(torch.eye(32, dtype=dtype), _pack(weight), None).equal(weight.T)


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return packed


def _multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return product
