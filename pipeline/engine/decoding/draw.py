"""One token from each row of logits: greedy, or by temperature, then top-k, then top-p.

A draw is a race: each token's weight is divided by exponential noise, and the largest wins. A tiny
change in the logits then changes the winner only at a near-tie, where a walk along the cumulative
sum would feel the rounding of every token before it. The race is run first between blocks of
tokens and then within the winning block, which takes hundreds of random numbers, not 50,000.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.request import Options

_BLOCK = 256
_FEW = 1024  # Up to this top-k, the other tokens are dropped and not just given no weight.
_COLDEST = 1e-6  # A temperature below this is greedy.
_NEGLIGIBLE = -60.0  # Smaller log-weights become 0, as denormal floats are slow.

Streams = Sequence[np.random.Generator]


def draw(logits: Tensor, options: Sequence[Options], streams: Streams) -> list[int]:
    """`logits` is [rows, vocabulary] and stays as it is. A row of only -inf gives any token."""
    size = logits.shape[1]
    kinds = defaultdict(list)
    for row, each in enumerate(options):
        few = 0 < each.top_k <= min(_FEW, size)
        kinds[_greedy if each.temperature < _COLDEST else _of_few if few else _of_all].append(row)
    tokens = [0] * len(options)
    for kind, rows in kinds.items():
        some = logits if len(rows) == len(options) else logits[rows]
        drawn = kind(some, [options[row] for row in rows], [streams[row] for row in rows])
        for row, token in zip(rows, drawn, strict=True):
            tokens[row] = min(token, size - 1)
    return tokens


def _greedy(logits: Tensor, options: Sequence[Options], streams: Streams) -> list[int]:
    return logits.max(-1).indices.tolist()


def _of_few(logits: Tensor, options: Sequence[Options], streams: Streams) -> list[int]:
    top_k = torch.tensor([each.top_k for each in options], device=logits.device)
    values, tokens = logits.topk(max(each.top_k for each in options))
    weights = _weigh(values, options, torch.empty_like(values))
    weights *= torch.arange(values.shape[1], device=logits.device) < top_k[:, None]
    return _nucleus(weights, tokens, -(-logits.shape[1] // _BLOCK), options, streams)


def _of_all(logits: Tensor, options: Sequence[Options], streams: Streams) -> list[int]:
    rows, size = logits.shape
    blocks = -(-size // _BLOCK)
    padded = logits.new_empty(rows, blocks * _BLOCK)
    padded[:, size:] = 0
    weights = _weigh(logits, options, padded[:, :size])
    if limited := [row for row, each in enumerate(options) if 0 < each.top_k < size]:
        # Ranked by logit: after a high temperature, unequal logits can have equal weights.
        some, last = logits[limited], [options[row].top_k - 1 for row in limited]
        floors = some.topk(max(last) + 1).values[range(len(last)), last]
        weights[limited] *= some >= floors[:, None]
    return _nucleus(padded, None, blocks, options, streams)


def _weigh(logits: Tensor, options: Sequence[Options], out: Tensor) -> Tensor:
    """Unnormalised probabilities, after temperature."""
    torch.sub(logits, logits.amax(-1, keepdim=True).nan_to_num_(neginf=0.0), out=out)
    out.div_(logits.new_tensor([each.temperature for each in options])[:, None])
    return torch.threshold_(out, _NEGLIGIBLE, -torch.inf).exp_()


def _nucleus(
    weights: Tensor,
    tokens: Tensor | None,
    blocks: int,
    options: Sequence[Options],
    streams: Streams,
) -> list[int]:
    """Top-p by rejection, with no sort. `tokens` are the columns' ids, unless all are there.

    A token is in the nucleus if the heavier ones hold less than p. If it is not, then neither is
    any lighter one, and the heavier ones race again.
    """
    drawn: dict[int, int] = {}
    rows = list(range(len(weights)))
    top_p = weights.new_tensor([each.top_p for each in options])
    limits = top_p * weights.sum(-1)
    while True:
        columns = _race(weights, tokens, blocks, [streams[row] for row in rows])
        winners = columns if tokens is None else tokens.gather(1, columns)
        drawn.update(zip(rows, winners.squeeze(1).tolist(), strict=True))
        if all(options[row].top_p == 1 for row in rows):
            break
        weights *= torch.gt(weights, weights.gather(1, columns), out=torch.empty_like(weights))
        heavier = weights.sum(-1)
        again = ((heavier >= limits) & (heavier > 0) & (top_p < 1)).nonzero().squeeze(1)
        if not (rows := [rows[place] for place in again.tolist()]):
            break
        weights, limits, top_p = weights[again], limits[again], top_p[again]
        tokens = None if tokens is None else tokens[again]
    return list(drawn.values())


def _race(weights: Tensor, tokens: Tensor | None, blocks: int, streams: Streams) -> Tensor:
    """[rows, 1]: the winning columns. A token has the same noise in whichever column it is."""
    draws = np.stack([s.standard_exponential(blocks + _BLOCK, np.float32) for s in streams])
    noise = torch.from_numpy(draws).to(weights.device).clamp_(min=1e-20)
    between, within = noise.split([blocks, _BLOCK], 1)
    if tokens is None:
        by_block = weights.unflatten(1, (blocks, _BLOCK))
        block = (by_block.sum(-1) / between).argmax(-1)
        inside = by_block[torch.arange(len(weights), device=weights.device), block]
        return torch.argmax(inside / within, -1).add_(block, alpha=_BLOCK)[:, None]
    homes = tokens // _BLOCK
    totals = weights.new_zeros(between.shape).scatter_add_(1, homes, weights)
    inside = weights * (homes == (totals / between).argmax(-1, keepdim=True))
    return torch.argmax(inside / within.gather(1, tokens % _BLOCK), -1, keepdim=True)
