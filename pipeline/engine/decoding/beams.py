"""Beam search. Unconstrained, it is that of transformers' `generate`.

With forced words, the beams are shared out between the levels of progress towards them, so the
search weighs every place where a word could go (Post and Vilar 2018, dynamic beam allocation).
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.engine.constraints.hypothesis import Hypothesis
from pipeline.engine.constraints.masks import block, gains
from pipeline.engine.decoding.logprobs import with_logprobs
from pipeline.engine.intake import Accepted

_PICKS_PER_BEAM = 2

_Picks = list[tuple[int, float]]  # Tokens, each with the log-probability of the text it ends.


class _Candidate(NamedTuple):
    hypothesis: Hypothesis
    parent: int
    logprob: float  # Of all its tokens.


class BeamSearch:
    def __init__(self, request: Accepted) -> None:
        self.options = request.options
        self.going = [_Candidate(request.start, 0, 0.0)]
        self.ended: list[_Candidate] = []
        self._rules = request.start.rules
        # Enough that the beams are filled even if each of them ends in every way.
        self.picks = (2 + len(self._rules.vocabulary.end_ids)) * self.options.num_beams

    @property
    def live(self) -> list[Hypothesis]:
        return [candidate.hypothesis for candidate in self.going]

    @property
    def parents(self) -> list[int]:
        """For each live hypothesis, its parent's index in the step before."""
        return [candidate.parent for candidate in self.going]

    @property
    def finished(self) -> list[Hypothesis]:
        """The best n. The best is repeated if constraints left fewer than n ways to end."""
        best = [candidate.hypothesis for candidate in self.ended[: self.options.n]]
        return best + best[:1] * (self.options.n - len(best))

    @property
    def is_forcing(self) -> bool:
        return any(self._rules.is_forcing(hypothesis.place) for hypothesis in self.live)

    def advance(self, likeliest: list[_Picks], guided: list[_Picks]) -> None:
        """For each live hypothesis: its likeliest tokens, and those that the constraints want."""
        width = self.options.num_beams
        levels: dict[int, list[_Candidate]] = defaultdict(list)
        for candidate in self._candidates(likeliest, guided):
            levels[self._rules.need(candidate.hypothesis.place)].append(candidate)

        self.ended += [c for c in levels[0][:width] if c.hypothesis.finish_reason]
        self.ended.sort(key=lambda c: (c.hypothesis.appended, -self._score(c)))
        del self.ended[width:]

        going = [[c for c in levels[n] if not c.hypothesis.finish_reason] for n in sorted(levels)]
        self.going = _share_out([level for level in going if level], width)
        if len(self.ended) == width and all(
            self._score(c) <= self._score(self.ended[-1]) for c in self.going
        ):
            self.going = []

    def _score(self, candidate: _Candidate) -> float:
        length = max(len(candidate.hypothesis.tokens), 1)
        return float(candidate.logprob / length**self.options.length_penalty)

    def _candidates(self, likeliest: list[_Picks], guided: list[_Picks]) -> list[_Candidate]:
        """The extensions worth a look, likeliest first. There is always one."""
        ranked = sorted(_by_beam(likeliest), key=lambda pick: -pick[2])[: self.picks]
        picks = {pick[:2]: pick[2] for pick in ranked + _by_beam(guided) * self.is_forcing}
        live = self.live
        candidates = [
            _Candidate(extended, beam, logprob)
            for (beam, token), logprob in picks.items()
            if (extended := live[beam].extend(token))
        ]
        if not candidates:
            logprob = guided[0][-1][1] if live[0].tail else self.going[0].logprob
            candidates = [_Candidate(live[0].fall_back(), 0, logprob)]
        return sorted(candidates, key=lambda candidate: -candidate.logprob)


def advance_beams(searches: Sequence[BeamSearch], logits: Sequence[Tensor]) -> None:
    """Add a token to each. A search's logits have a row per live hypothesis, and do not change."""
    going = [candidate for search in searches for candidate in search.going]
    hypotheses = [candidate.hypothesis for candidate in going]
    totals = torch.cat(list(logits)).log_softmax(-1)
    totals += totals.new_tensor([candidate.logprob for candidate in going])[:, None]
    tails = torch.tensor([[(*each.tail, 0)[0]] for each in hypotheses], device=totals.device)
    guided = _picks(totals.gather(1, tails), tails)
    guided = [picks * bool(each.tail) for picks, each in zip(guided, hypotheses, strict=True)]

    block(totals, hypotheses)
    likeliest = _picks(*totals.topk(min(max(s.picks for s in searches), totals.shape[1])))
    if any(search.is_forcing for search in searches):
        towards = gains(hypotheses, totals.device)
        for least in (0, 1):  # Each beam's best ways to keep its ground, and to gain some.
            best = _picks(*totals.masked_fill_(towards < least, -torch.inf).topk(_PICKS_PER_BEAM))
            guided = [more + picks for more, picks in zip(best, guided, strict=True)]

    rows = zip(likeliest, guided, strict=True)
    for search in searches:
        search.advance(*map(list, zip(*islice(rows, len(search.going)), strict=True)))
    _note_logprobs(searches, logits)


def _note_logprobs(searches: Sequence[BeamSearch], logits: Sequence[Tensor]) -> None:
    places = [
        (kept, index, rows[candidate.parent : candidate.parent + 1], search.options.logprobs)
        for search, rows in zip(searches, logits, strict=True)
        if search.options.logprobs is not None
        for kept in (search.going, search.ended)
        for index, candidate in enumerate(kept)
    ]
    hypotheses = [kept[index].hypothesis for kept, index, _, _ in places]
    noted = with_logprobs(hypotheses, [each[2] for each in places], [each[3] for each in places])
    for (kept, index, _, _), hypothesis in zip(places, noted, strict=True):
        kept[index] = kept[index]._replace(hypothesis=hypothesis)


def _picks(logprobs: Tensor, tokens: Tensor) -> list[_Picks]:
    rows = zip(tokens.tolist(), logprobs.tolist(), strict=True)
    return [list(zip(*row, strict=True)) for row in rows]


def _by_beam(rows: list[_Picks]) -> list[tuple[int, int, float]]:
    """Without the blocked tokens, which a top-k holds when few are allowed."""
    return [(beam, *pick) for beam, row in enumerate(rows) for pick in row if pick[1] > -math.inf]


def _share_out(levels: list[list[_Candidate]], width: int) -> list[_Candidate]:
    """Take turns between the levels, which come with the most advanced first."""
    if len(levels) > width:  # Keep the least advanced too: a better place may yet come.
        levels = [*levels[: width - 1], levels[-1]]
    return [candidate for candidate in chain(*zip_longest(*levels)) if candidate][:width]
