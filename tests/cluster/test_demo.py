import json
import subprocess
import sys

import pytest

from tests.references import has_word


@pytest.mark.ray
def test_the_demo_runs_both_halves_on_a_ray_of_its_own(smollm):
    argv = [sys.executable, "-m", "jobs.demo", "--megabytes", "0.2", "--json"]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    summary = json.loads(done.stdout)
    assert (summary["dataset"]["engine"], summary["dataset"]["rows"] > 100) == ("ray", True)
    free, banned, forced = summary["completions"].values()
    assert has_word(free, "max") and not has_word(banned, "max") and has_word(forced, "sorted")
