import json

import pytest

from tests.installing import call
from tests.references import has_word


@pytest.mark.ray
def test_installed_from_a_git_url_the_demo_runs_both_halves_on_a_ray_of_its_own(
    smollm, project, install, tmp_path
):
    codemill = install(f"git+{project.as_uri()}") / "codemill"
    summary = json.loads(call(codemill, "demo", "--megabytes", 0.2, "--json", cwd=tmp_path))
    assert (summary["dataset"]["engine"], summary["dataset"]["rows"] > 100) == ("ray", True)
    free, banned, forced = summary["completions"].values()
    assert has_word(free, "max") and not has_word(banned, "max") and has_word(forced, "sorted")
