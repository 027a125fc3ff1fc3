"""Sampling and greedy decoding under constraints, for all such samples of a batch at once."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.drawing import draw
from pipeline.engine.hypothesis import Hypothesis
from pipeline.engine.intake import Accepted
from pipeline.engine.logprobs import with_logprob

_REDRAWS = 16
# With s tokens to spare, a forced word is made 1 / (s * this) times likelier. So it takes the first
# place where it is plausible, and the bar falls as the budget runs out.
_RAREST_PLACE = 1e-4


class Sampler:
    """The search for one sample."""

    def __init__(self, request: Accepted, index: int) -> None:
        self.live = [request.start]
        self.parents = [0]
        self.finished: list[Hypothesis] = []
        self.options = request.options
        self.stream = np.random.default_rng([request.entropy, index])
        self._pressed = False

    def steer(self, logits: Tensor, favourite: int) -> None:
        """Favour the forced words, once the model would end or three quarters of the budget are
        spent. Until then it is free to write them by itself."""
        [hypothesis] = self.live
        rules, place = hypothesis.rules, hypothesis.place
        if not rules.is_forcing(place):
            return
        spare = hypothesis.tokens_left - len(hypothesis.tail)
        self._pressed = self._pressed or 4 * spare <= self.options.max_tokens
        if not (self._pressed or place.healing) and rules.blocked(place)[favourite]:
            stopped = rules.is_stopped(rules.after(place, rules.vocabulary.pieces[favourite]))
            self._pressed = stopped or favourite in rules.vocabulary.end_ids
        if self._pressed:
            bonus = max(0.0, -math.log(_RAREST_PLACE * max(spare, 1)))
            logits.add_(torch.from_numpy(rules.gains(place)).to(logits.device), alpha=bonus)

    def take(self, token: int, allowed: Tensor, raw: Tensor) -> None:
        """Add `token`, or if it is refused, draw others from `allowed`."""
        [hypothesis] = self.live
        for _ in range(_REDRAWS):
            if extended := hypothesis.extend(token):
                break
            allowed[token] = -torch.inf
            [token] = draw(allowed[None], [self.options], [self.stream])
        else:
            extended = hypothesis.fall_back()
        extended = with_logprob(extended, raw, self.options.logprobs)
        self.live, self.finished = ([], [extended]) if extended.finish_reason else ([extended], [])


def advance_samplers(samplers: Sequence[Sampler], logits: Sequence[Tensor]) -> None:
    """Add one token to each. `logits` has a row for each, and stays as it is."""
    allowed = torch.stack(list(logits))
    hypotheses = [sampler.live[0] for sampler in samplers]
    if any(each.rules.is_forcing(each.place) for each in hypotheses):
        favourites = allowed.argmax(-1).tolist()
        for sampler, row, favourite in zip(samplers, allowed, favourites, strict=True):
            sampler.steer(row, favourite)
    blocked = np.stack([each.rules.blocked(each.place) for each in hypotheses])
    allowed.masked_fill_(torch.from_numpy(blocked).to(allowed.device), -torch.inf)
    tokens = draw(allowed, [s.options for s in samplers], [s.stream for s in samplers])
    for sampler, token, row, raw in zip(samplers, tokens, allowed, logits, strict=True):
        sampler.take(token, row, raw)
