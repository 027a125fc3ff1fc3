"""One token from each row of logits: greedy, or by temperature, then top-k, then top-p.

A draw is a race: each token's weight is divided by exponential noise, and the largest wins. A tiny
change in the logits then changes the winner only at a near-tie, where a walk along the cumulative
sum would feel the rounding of every token before it. The race is run first between blocks of
tokens and then within the winning block, which takes hundreds of random numbers, not 50,000.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from pipeline.engine.request import Options

_BLOCK = 256
_COLDEST = 1e-6  # A temperature below this is greedy.
_NEGLIGIBLE = -60.0  # Smaller log-weights become 0, as denormal floats are slow.


def draw(
    logits: Tensor, options: Sequence[Options], streams: Sequence[np.random.Generator]
) -> list[int]:
    """`logits` is [rows, vocabulary] and stays as it is. A row of only -inf gives any token."""
    peaks, best = logits.max(-1, keepdim=True)
    tokens: list[int] = best.squeeze(1).tolist()
    rows = [row for row, each in enumerate(options) if each.temperature >= _COLDEST]
    if not rows:
        return tokens
    if len(rows) < len(options):
        logits, peaks = logits[rows], peaks[rows]
    weights = _weights(logits, peaks, [options[row] for row in rows])

    # Top-p by rejection, with no sort. A token is in the nucleus if the heavier ones hold less
    # than p. If it is not, then neither is any lighter one, and the heavier ones race again.
    top_p = weights.new_tensor([options[row].top_p for row in rows])
    limits = top_p * weights.sum(-1)
    while rows:
        drawn = _race(weights, [streams[row] for row in rows])
        for row, token in zip(rows, drawn.tolist(), strict=True):
            tokens[row] = min(token, logits.shape[1] - 1)
        if all(options[row].top_p == 1 for row in rows):
            break
        weights.mul_(weights > weights.gather(1, drawn[:, None]))
        heavier = weights.sum(-1)
        outside = (heavier >= limits) & (heavier > 0) & (top_p < 1)
        rows = [row for row, again in zip(rows, outside.tolist(), strict=True) if again]
        weights, limits, top_p = weights[outside], limits[outside], top_p[outside]
    return tokens


def _weights(logits: Tensor, peaks: Tensor, options: Sequence[Options]) -> Tensor:
    """Unnormalised probabilities after temperature and top-k, padded to whole blocks."""
    rows, size = logits.shape
    padded = logits.new_empty(rows, -(-size // _BLOCK) * _BLOCK)
    padded[:, size:] = 0
    weights = torch.sub(logits, peaks.nan_to_num(neginf=0.0), out=padded[:, :size])
    weights.div_(logits.new_tensor([each.temperature for each in options])[:, None])
    torch.threshold_(weights, _NEGLIGIBLE, -torch.inf).exp_()
    top_k = [each.top_k if 0 < each.top_k < size else 0 for each in options]
    if any(top_k):
        # Ranked by logit: after a high temperature, unequal logits can have equal weights.
        floors = functional.pad(logits.topk(max(top_k)).values, (1, 0), value=-torch.inf)
        weights.mul_(logits >= floors.gather(1, torch.tensor(top_k, device=logits.device)[:, None]))
    return padded


def _race(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    blocks = weights.unflatten(1, (-1, _BLOCK))
    count = blocks.shape[1]
    draws = np.stack([s.standard_exponential(count + _BLOCK, np.float32) for s in streams])
    noise = torch.from_numpy(draws).to(weights.device).clamp_(min=1e-20)
    block = (blocks.sum(-1) / noise[:, :count]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=weights.device), block]
    return torch.argmax(inside / noise[:, count:], -1).add_(block, alpha=_BLOCK)
