import random

import numpy as np
import pytest

from pipeline.corpus.layouts import Padded
from pipeline.corpus.parts import Lengths
from tests.references import padded_rows

PAD = 7


def render(layout, records):
    lengths = Lengths(*np.array([[len(prompt), len(code)] for prompt, code in records]).T)
    tokens = np.array([token for prompt, code in records for token in prompt + code])
    rows = []
    for batch in layout.render(tokens, lengths):
        rows += zip(*(column.tolist() for column in batch.columns), strict=True)
    return rows, layout.footprint(lengths)


@pytest.mark.parametrize(
    ("prompt", "code", "stride", "starts"),
    [(0, 10, 3, [0, 3, 4]), (3, 8, 2, [0, 2, 4, 5]), (9, 4, 2, [5, 7]), (9, 1, 2, [4])],
)
def test_the_windows_of_codegeex(prompt, code, stride, starts):
    tokens = list(range(prompt + code))
    rows, _ = render(Padded(6, stride, False, PAD), [(tokens[:prompt], tokens[prompt:])])
    assert [ids for ids, _, _ in rows] == [tokens[start : start + 6] for start in starts]


@pytest.mark.parametrize("seed", range(100))
def test_padded_rows_and_their_counts_equal_the_reference(seed):
    rng = random.Random(seed)
    width, mask_overlap = rng.randint(2, 12), rng.random() < 0.5
    stride = rng.choice([None, *range(1, width)])
    records = [
        (
            rng.choices(range(9), k=rng.choice([0, 1, 5, 20])),
            rng.choices(range(9), k=rng.randint(1, 30)),
        )
        for _ in range(20)
    ]
    rows, footprint = render(Padded(width, stride, mask_overlap, PAD), records)
    expected = [padded_rows(*record, width, stride, PAD, mask_overlap) for record in records]
    assert rows == [row for record in expected for row in record]
    assert footprint.rows.tolist() == list(map(len, expected))
    assert footprint.padding.sum() == sum(mask.count(0) for _, mask, _ in rows)
    assert footprint.labelled.sum() == sum(width - labels.count(-100) for _, _, labels in rows)
    if mask_overlap and stride:
        learned = [label for _, _, labels in rows for label in labels if label != -100]
        assert learned == [token for _, code in records for token in code]
