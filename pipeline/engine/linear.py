"""A linear layer whose weights are packed for oneDNN once, and not on every call."""

import logging
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from pipeline.errors import first_line

log = logging.getLogger(__name__)

_USUAL_ROWS = 32  # A hint for the layout. Any number of rows works.


class Linear:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]."""
        self._bias = bias
        self._packed = weight.device.type == "cpu" and can_pack(weight.dtype)
        self._weight = _pack(weight.contiguous()) if self._packed else weight.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        if self._packed and len(x):
            return _multiply(x, self._weight, self._bias)
        if self._packed:
            return x.new_empty(0, self._weight.shape[0])
        return functional.linear(x, self._weight, self._bias)


@cache
def can_pack(dtype: torch.dtype) -> bool:
    """The two calls are private to torch, and not every CPU has them for every type."""
    weight = torch.arange(32 * 32).remainder(5).reshape(32, 32).to(dtype)
    try:
        x = torch.eye(32, dtype=dtype)
        cause = "" if _multiply(x, _pack(weight), None).equal(weight.T) else "wrong results"
    except (AttributeError, RuntimeError) as error:
        cause = first_line(error)
    if cause:
        log.warning("oneDNN cannot pack %s weights, so generation is slower: %s", dtype, cause)
    return not cause


def _pack(weight: Tensor) -> Tensor:
    packed: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight, _USUAL_ROWS)
    return packed


def _multiply(x: Tensor, packed: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
    return product
