"""`prepare` on the Ray at hand, on one of its own, or in this process if that ends sooner."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipeline.cluster.connection import choose_cluster, connected, refuse_job_local_output
from pipeline.corpus.job import run_job
from pipeline.corpus.settings import PrepareSettings
from pipeline.corpus.workers import InProcess, Workers
from pipeline.storage import local_path


def prepare(settings: PrepareSettings, address: str | None = None) -> dict[str, Any]:
    """Make the dataset that `settings` describe, and return the run's summary."""
    refuse_job_local_output(local_path(settings.output))

    @contextmanager
    def hire(work_seconds: float, shared: Sequence[Path]) -> Iterator[Workers]:
        cluster = choose_cluster(address, work_seconds)
        if cluster is None:
            yield InProcess()
            return
        with connected(cluster, for_data=True):
            from pipeline.cluster.data_workers import DataWorkers

            yield DataWorkers(settings.num_workers or None, shared)

    return run_job(settings, hire)
