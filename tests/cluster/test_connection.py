import subprocess
import sys

import pytest

LATE_CALL = """
import ray
from pipeline.cluster.connection import connected, find_cluster

with connected(find_cluster(None)):
    print(len(ray.nodes()))
try:
    ray.nodes()
except ray.exceptions.RaySystemError:
    print("refused")
"""


@pytest.mark.ray
def test_a_call_after_the_block_does_not_start_or_join_a_ray(cluster):
    with cluster.child(sys.executable, "-c", LATE_CALL, stdout=subprocess.PIPE) as process:
        assert process.communicate(timeout=120)[0].split() == ["1", "refused"]
