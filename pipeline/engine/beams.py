"""Beam search. Unconstrained, it is that of transformers' `generate`.

With forced words, the beams are shared out between the levels of progress towards them, so the
search weighs every place where a word could go (Post and Vilar 2018, dynamic beam allocation).
"""

from collections import defaultdict
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.hypothesis import Hypothesis
from pipeline.engine.intake import Accepted
from pipeline.engine.logprobs import with_logprob

_PICKS_PER_BEAM = 2


class _Candidate(NamedTuple):
    hypothesis: Hypothesis
    parent: int
    logprob: float  # Of all its tokens.


class BeamSearch:
    def __init__(self, request: Accepted) -> None:
        self.live = [request.start]
        self.parents = [0]  # For each live hypothesis, its parent's index in the step before.
        self._logprobs = [0.0]
        self._ended: list[_Candidate] = []
        self._options = request.options
        self._rules = request.start.rules

    @property
    def finished(self) -> list[Hypothesis]:
        """The best n. The best is repeated if constraints left fewer than n ways to end."""
        best = [candidate.hypothesis for candidate in self._ended[: self._options.n]]
        return best + best[:1] * (self._options.n - len(best))

    def advance(self, logits: Tensor) -> None:
        """`logits` has a row for each live hypothesis, and stays as it is."""
        width = self._options.num_beams
        levels: dict[int, list[_Candidate]] = defaultdict(list)
        for candidate in self._candidates(logits):
            levels[self._rules.need(candidate.hypothesis.place)].append(candidate)

        def noted(candidate: _Candidate) -> _Candidate:
            row, wanted = logits[candidate.parent], self._options.logprobs
            return candidate._replace(hypothesis=with_logprob(candidate.hypothesis, row, wanted))

        self._ended += [noted(c) for c in levels[0][:width] if c.hypothesis.finish_reason]
        self._ended.sort(
            key=lambda candidate: (candidate.hypothesis.appended, -self._score(candidate))
        )
        del self._ended[width:]

        going = [[c for c in levels[n] if not c.hypothesis.finish_reason] for n in sorted(levels)]
        kept = [noted(c) for c in _share_out([level for level in going if level], width)]
        if len(self._ended) == width and all(
            self._score(c) <= self._score(self._ended[-1]) for c in kept
        ):
            kept = []
        self.live = [candidate.hypothesis for candidate in kept]
        self.parents = [candidate.parent for candidate in kept]
        self._logprobs = [candidate.logprob for candidate in kept]

    def _score(self, candidate: _Candidate) -> float:
        length = max(len(candidate.hypothesis.tokens), 1)
        return float(candidate.logprob / length**self._options.length_penalty)

    def _candidates(self, logits: Tensor) -> list[_Candidate]:
        """The extensions worth a look, likeliest first. There is always one."""
        rules, size = self._rules, logits.shape[1]
        totals = logits.log_softmax(-1) + logits.new_tensor(self._logprobs)[:, None]
        blocked = np.stack([rules.blocked(hypothesis.place) for hypothesis in self.live])
        allowed = totals.masked_fill(torch.from_numpy(blocked).to(logits.device), -torch.inf)

        count = (2 + len(rules.vocabulary.end_ids)) * self._options.num_beams
        picks = allowed.flatten().topk(min(count, allowed.numel())).indices.tolist()
        if any(rules.is_forcing(hypothesis.place) for hypothesis in self.live):
            gains = np.stack([rules.gains(hypothesis.place) for hypothesis in self.live])
            gains_here = torch.from_numpy(gains).to(logits.device)
            for least in (0, 1):  # Each beam's best ways to keep its ground, and to gain some.
                best = allowed.masked_fill(gains_here < least, -torch.inf).topk(_PICKS_PER_BEAM)
                cells = (
                    best.indices + size * torch.arange(len(logits), device=logits.device)[:, None]
                )
                picks += cells[best.values.isfinite()].tolist()
            picks += [beam * size + h.tail[0] for beam, h in enumerate(self.live) if h.tail]

        picks = list(dict.fromkeys(picks))
        candidates = [
            _Candidate(extended, pick // size, logprob)
            for pick, logprob in zip(picks, totals.flatten()[picks].tolist(), strict=True)
            if (extended := self.live[pick // size].extend(pick % size))
        ]
        if not candidates:
            extended = self.live[0].fall_back()
            added = extended.tokens[len(self.live[0].tokens) :]
            logprob = totals[0, added[0]].item() if added else self._logprobs[0]
            candidates = [_Candidate(extended, 0, logprob)]
        return sorted(candidates, key=lambda candidate: -candidate.logprob)


def _share_out(levels: list[list[_Candidate]], width: int) -> list[_Candidate]:
    """Take turns between the levels, which come with the most advanced first."""
    if len(levels) > width:  # Keep the least advanced too: a better place may yet come.
        levels = [*levels[: width - 1], levels[-1]]
    return [candidate for candidate in chain(*zip_longest(*levels)) if candidate][:width]
