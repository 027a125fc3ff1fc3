import numpy as np
import pytest
import torch
import transformers

from pipeline.engine.decoding.draw import draw
from pipeline.engine.request import Options

DRAWS = 6000


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1, 0, 1), (0.5, 0, 0.9), (2, 7, 1), (1.5, 12, 0.6), (1, 0, 0.01), (1, 5, 0), (0.05, 0, 1)],
)
def test_draws_follow_the_distribution_of_transformers(temperature, top_k, top_p):
    generator = torch.Generator().manual_seed(0)
    logits = torch.full((1, 700), -torch.inf)
    logits[0, torch.randperm(700, generator=generator)[:24]] = torch.randn(24, generator=generator)
    warped = logits / temperature
    if top_k:
        warped = transformers.TopKLogitsWarper(top_k)(None, warped)
    expected = transformers.TopPLogitsWarper(top_p)(None, warped).softmax(-1)[0].numpy()

    options = Options(temperature=temperature, top_k=top_k, top_p=top_p)
    streams = [np.random.default_rng(seed) for seed in range(DRAWS)]
    tokens = draw(logits.expand(DRAWS, -1), [options] * DRAWS, streams)
    shares = np.bincount(tokens, minlength=700) / DRAWS
    assert not shares[expected == 0].any()
    assert (abs(shares - expected) <= 4 * np.sqrt(expected / DRAWS) + 1e-9).all()


def test_a_row_draws_the_same_alone_as_among_rows_of_other_settings():
    logits = torch.randn(40, 1000, generator=torch.Generator().manual_seed(0))
    kinds = [{}, {"temperature": 0}, {"top_p": 0.3}, {"top_k": 5, "top_p": 0.8}, {"top_k": 50}]
    options = [Options(**kind) for kind in kinds] * 8
    together = draw(logits, options, [np.random.default_rng(row) for row in range(40)])
    for row, token in enumerate(together):
        assert draw(logits[row, None], [options[row]], [np.random.default_rng(row)]) == [token]


def test_dropping_the_tokens_outside_top_k_changes_no_draw(monkeypatch):
    logits = torch.randn(100, 3000, generator=torch.Generator().manual_seed(0))
    options = [Options(top_k=1 + row, top_p=0.7 if row % 2 else 1) for row in range(100)]
    few = draw(logits, options, [np.random.default_rng(row) for row in range(100)])
    monkeypatch.setattr("pipeline.engine.decoding.draw._FEW", 0)
    assert few == draw(logits, options, [np.random.default_rng(row) for row in range(100)])


def test_rounding_noise_in_a_flat_distribution_changes_no_draw():
    logits = torch.randn(200, 50_000, generator=torch.Generator().manual_seed(0))
    drawn = [
        draw(each, [Options()] * 200, [np.random.default_rng(row) for row in range(200)])
        for each in (logits, logits + 1e-5 * logits.roll(1, 1))
    ]
    assert drawn[0] == drawn[1]
