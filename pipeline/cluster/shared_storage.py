"""Checking that the nodes see a job's files."""

from collections.abc import Sequence
from pathlib import Path

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from pipeline.errors import InputError


def check_nodes(paths: Sequence[Path]) -> None:
    """Refuse before any work if a node that could take some cannot see the job's files."""
    here = ray.get_runtime_context().get_node_id()
    check = ray.remote(num_cpus=0)(unseen)
    probes = [
        check.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True)
        ).remote(paths)
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != here
    ]
    if error := next(filter(None, ray.get(probes)), None):
        raise error


def unseen(paths: Sequence[Path]) -> InputError | None:
    for path in paths:
        if not path.exists():
            return InputError(
                f"node {ray.util.get_node_ip_address()} cannot see {path}; "
                "the inputs and the output must be on storage that all nodes share"
            )
    return None
