"""Sampling and greedy decoding under constraints, for all such samples of a batch at once."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.constraints.hypothesis import Hypothesis
from pipeline.engine.constraints.masks import block, gains
from pipeline.engine.decoding.draw import draw
from pipeline.engine.decoding.logprobs import with_logprobs
from pipeline.engine.intake import Accepted

_DRAWS = 16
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

    def bonus(self, favourite: int) -> float:
        """How much to favour the forced words. It is 0 until the model would end, or three
        quarters of the budget are spent: so far it is free to write them by itself."""
        [hypothesis] = self.live
        rules, place = hypothesis.rules, hypothesis.place
        if not rules.is_forcing(place):
            return 0.0
        spare = hypothesis.tokens_left - len(hypothesis.tail)
        self._pressed = self._pressed or 4 * spare <= self.options.max_tokens
        if not (self._pressed or place.healing) and rules.blocked(place)[favourite]:
            stopped = rules.is_stopped(rules.after(place, rules.vocabulary.pieces[favourite]))
            self._pressed = stopped or favourite in rules.vocabulary.end_ids
        return max(0.0, -math.log(_RAREST_PLACE * max(spare, 1))) if self._pressed else 0.0


def advance_samplers(samplers: Sequence[Sampler], logits: Sequence[Tensor]) -> None:
    """Add one token to each. `logits` has a [1, vocabulary] row for each, and stays as it is."""
    hypotheses = [sampler.live[0] for sampler in samplers]
    allowed = torch.cat(list(logits))
    if any(each.rules.is_forcing(each.place) for each in hypotheses):
        _steer(samplers, allowed)
    extended = _extend(samplers, block(allowed, hypotheses))
    noted = with_logprobs(extended, logits, [sampler.options.logprobs for sampler in samplers])
    for sampler, each in zip(samplers, noted, strict=True):
        sampler.live, sampler.finished = ([], [each]) if each.finish_reason else ([each], [])


def _steer(samplers: Sequence[Sampler], logits: Tensor) -> None:
    bonuses = list(map(Sampler.bonus, samplers, logits.argmax(-1).tolist()))
    if rows := [row for row, bonus in enumerate(bonuses) if bonus]:
        towards = gains([samplers[row].live[0] for row in rows], logits.device)
        logits[rows] += towards * logits.new_tensor([bonuses[row] for row in rows])[:, None]


def _extend(samplers: Sequence[Sampler], allowed: Tensor) -> list[Hypothesis]:
    """Those whose token is refused draw again, without it."""
    taken: dict[Sampler, Hypothesis] = {}
    left = samplers
    for _ in range(_DRAWS):
        tokens = draw(allowed, [s.options for s in left], [s.stream for s in left])
        for sampler, token in zip(left, tokens, strict=True):
            if extended := sampler.live[0].extend(token):
                taken[sampler] = extended
        if not (rows := [row for row, sampler in enumerate(left) if sampler not in taken]):
            break
        allowed[rows, [tokens[row] for row in rows]] = -torch.inf
        allowed, left = allowed[rows], [left[row] for row in rows]
    return [taken.get(sampler) or sampler.live[0].fall_back() for sampler in samplers]
