import gzip
import random
from itertools import pairwise

import pytest

from pipeline.records.lines import read_lines


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("seed", range(25))
def test_ranges_that_tile_a_shard_give_each_line_once(tmp_path, seed, compress):
    rng = random.Random(seed)
    data = b"1" + bytes(rng.choices(b"12\n", k=60))
    (tmp_path / "a").write_bytes(compress(data))
    cuts = [0, *sorted(rng.sample(range(1, 80), 12)), None]
    lines = [line for cut in pairwise(cuts) for line in read_lines(str(tmp_path / "a"), *cut)]
    assert lines == data.splitlines(keepends=True)
