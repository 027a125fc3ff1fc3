"""The constraints of a whole batch, brought to its logits in one transfer to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.constraints.hypothesis import Hypothesis


def block(logits: Tensor, hypotheses: Sequence[Hypothesis]) -> Tensor:
    """In place, give -inf to the tokens that must not follow each row's hypothesis."""
    masks = [each.rules.blocked(each.place) for each in hypotheses]
    # Most rows have the same mask, and it blocks few tokens.
    ids = {key: np.flatnonzero(mask) for key, mask in {id(m): m for m in masks}.items()}
    cells = np.concatenate([ids[id(mask)] + row * len(mask) for row, mask in enumerate(masks)])
    logits.view(-1).index_fill_(0, torch.from_numpy(cells).to(logits.device), -torch.inf)
    return logits


def gains(hypotheses: Sequence[Hypothesis], device: torch.device) -> Tensor:
    """[rows, vocabulary]: 1 for a token that brings the forced words nearer, -1 if further."""
    return torch.from_numpy(np.stack([h.rules.gains(h.place) for h in hypotheses])).to(device)
