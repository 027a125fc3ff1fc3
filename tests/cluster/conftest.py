import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.machine import free_port
from pipeline.cluster.connection import quiet_environment
from tests.waiting import wait_until

ROOT = Path(__file__).parents[2]
RAY = Path(sys.executable).with_name("ray")
TIMEOUT_S = 300


class Cluster:
    """A `ray start` of our own. Commands find it as they would on a laptop, with no address."""

    def __init__(self, folder):
        self.dashboard = f"http://127.0.0.1:{free_port()}"
        self.metrics_port = free_port()
        path = f"{RAY.parent}{os.pathsep}{os.environ['PATH']}"
        self.env = (
            os.environ | quiet_environment(folder) | {"RAY_TMPDIR": str(folder), "PATH": path}
        )

        self.env["RAY_metrics_report_interval_ms"] = "2000"
        self.env["RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"] = "0"

    @contextmanager
    def child(self, *argv, **streams):
        """A process that is ended, by its id, when the block ends."""
        process = subprocess.Popen(
            list(map(str, argv)), env=self.env, cwd=ROOT, text=True, **streams
        )
        try:
            yield process
        finally:
            process.send_signal(signal.SIGTERM)
            try:
                process.communicate(timeout=60)
            finally:
                process.kill()

    def start(self, command, *flags):
        argv = [sys.executable, "-m", f"jobs.{command}", *flags, "--json"]
        return self.child(*argv, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

    def run(self, command, *flags, status=0):
        """The summary, or for a failure the messages."""
        with self.start(command, *flags) as process:
            out, messages = process.communicate(timeout=TIMEOUT_S)
        assert process.returncode == status and "Traceback" not in messages, messages
        return messages if status else json.loads(out)

    def submit(self, command, *flags):
        job = ["python", "-m", f"jobs.{command}", *flags, "--json"]
        argv = [RAY, "job", "submit", "--address", self.dashboard, "--working-dir", ".", "--", *job]
        with self.child(*argv, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            log, _ = process.communicate(timeout=TIMEOUT_S)
        return process.returncode, log

    def get(self, route, base=None):
        headers = {"Authorization": f"Bearer {self.env['RAY_AUTH_TOKEN']}"}
        return httpx.get(
            (base or self.dashboard) + route, headers=headers, trust_env=False, timeout=60
        )

    def metrics(self):
        """What Prometheus would read: each metric's largest value."""
        page = self.get("/metrics", f"http://127.0.0.1:{self.metrics_port}").text
        samples = [
            sample for each in text_string_to_metric_families(page) for sample in each.samples
        ]
        return {s.name: s.value for s in sorted(samples, key=lambda sample: sample.value)}

    def actor_pids(self, name):
        actors = self.get("/api/v0/actors?limit=1000").json()["data"]["result"]["result"]
        return [a["pid"] for a in actors if a["state"] == "ALIVE" and name in a["class_name"]]

    def is_up(self):
        try:
            return self.get("/api/v0/nodes").json()["data"]["result"]["total"] == 1
        except (httpx.TransportError, KeyError, ValueError):
            return False


@contextmanager
def ray_head(cpus):
    # Not under pytest's folder: the path of a Unix socket must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        cluster = Cluster(Path(folder))
        flags = {
            "num-cpus": cpus,
            "num-gpus": 0,
            "object-store-memory": 200_000_000,
            "port": free_port(),
            "dashboard-port": cluster.dashboard.rpartition(":")[2],
            "dashboard-agent-listen-port": free_port(),
            "ray-client-server-port": free_port(),
            "metrics-export-port": cluster.metrics_port,
            "min-worker-port": 0,
            "max-worker-port": 0,
        }
        argv = [RAY, "start", "--head", "--block", *(f"--{k}={v}" for k, v in flags.items())]
        with cluster.child(*argv, stdout=subprocess.DEVNULL) as head:
            marker = Path(folder, "ray", "ray_current_cluster")
            wait_until(lambda: head.poll() is not None or (marker.exists() and cluster.is_up()))
            assert head.poll() is None, "ray start failed"
            yield cluster


@pytest.fixture(scope="session")
def cluster():
    with ray_head(cpus=2) as cluster:
        yield cluster


@pytest.fixture
def one_cpu_cluster():
    with ray_head(cpus=1) as cluster:
        yield cluster


@pytest.fixture
def port():
    return free_port()
