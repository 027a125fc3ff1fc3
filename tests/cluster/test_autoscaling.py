"""The wheel, on a head with no CPUs whose autoscaler adds and removes nodes of one CPU."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
import yaml

from tests import installing
from tests.ray_cluster import ROOT, ray_head
from tests.references import stored_bytes, write_jsonl
from tests.waiting import wait_until

pytestmark = pytest.mark.ray

# A transform that notes each node that it runs on, and is slow until there are two.
MEETING = """
import pathlib, time, ray

def meet(record):
    here = pathlib.Path(__file__).parent
    context = ray.is_initialized() and ray.get_runtime_context()
    if context and context.get_actor_id():
        (here / f"{context.get_node_id()}.node").touch()
        time.sleep(0.2 * (len(list(here.glob("*.node"))) < 2))
    return record
"""


@pytest.fixture(scope="module")
def elastic(project, install, tmp_path_factory):
    wheel = installing.build_wheel(project, tmp_path_factory.mktemp("wheel"))
    with ray_head(cpus=0, workers=2, installed=install(wheel)) as cluster:
        yield cluster


def test_the_wheel_has_every_file_of_the_packages(elastic, project):
    code = "import pipeline; print(pipeline.__file__.removesuffix('pipeline/__init__.py'))"
    site = installing.call(elastic.bin / "python", "-c", code, cwd=elastic.cwd).strip()
    assert site.startswith(str(elastic.bin.parent))
    names = installing.call("git", "ls-files", "jobs", "pipeline", cwd=project).split()
    assert [name for name in names if not (ROOT / site / name).exists()] == []


def test_a_submitted_prepare_grows_the_cluster_from_nothing_and_lets_it_shrink(
    elastic, codemill, in_process, sources, tokenizer_dir, tmp_path
):
    (tmp_path / "meeting.py").write_text(MEETING)
    records = [
        {"code": f"# {copy}\n{code[:200]}", "more": code} for copy in range(12) for code in sources
    ]
    job = [write_jsonl(tmp_path / "a.jsonl", records), "--tokenizer", tokenizer_dir]
    assert not elastic.workers()
    variables = json.dumps({"env_vars": {"PYTHONPATH": str(tmp_path)}})
    command = ["codemill", "prepare", *job, "--transform", "meeting:meet", "--json"]
    submit = ["ray", "job", "submit", "--runtime-env-json", variables]
    status, log = elastic.call(*submit, "--", *command, "--output", tmp_path / "many")
    assert status == 0 and "waiting for the cluster to free or add a CPU" in log, log
    assert len(list(tmp_path.glob("*.node"))) == 2
    assert codemill("prepare", *job, "--output", tmp_path / "one")[0] == 0
    assert stored_bytes(tmp_path / "many") == stored_bytes(tmp_path / "one")
    wait_until(lambda: not elastic.workers())


def test_a_gpu_that_no_node_type_has_is_refused(elastic, model_dirs, tmp_path):
    prompts = write_jsonl(tmp_path / "p.jsonl", [{"prompt": "x"}])
    job = [prompts, "--model", model_dirs["gpt2"], "--output", tmp_path / "s.jsonl"]
    messages = elastic.run("generate", *job, "--device", "cuda", status=1)
    assert "there is no GPU here, and none can be added" in messages


def test_a_deployed_config_adds_a_replica_under_load_and_removes_it_with_no_request_lost(
    elastic, model_dirs, port, tmp_path
):
    config = yaml.safe_load((ROOT / "examples" / "serve.yaml").read_text())
    config["http_options"]["port"] = port
    [app] = config["applications"]
    app["args"] |= {"model": str(model_dirs["codegen"]), "replicas": "1:2", "max-batch": 4}
    quick = {"upscale_delay_s": 1, "downscale_delay_s": 2, "look_back_period_s": 3}
    quick |= {"min_replicas": 1, "max_replicas": 2, "target_ongoing_requests": 4}
    app["deployments"] = [
        {"name": "Replica", "autoscaling_config": quick | {"metrics_interval_s": 1}}
    ]
    (tmp_path / "serve.yaml").write_text(yaml.safe_dump(config))
    status, log = elastic.call("serve", "deploy", tmp_path / "serve.yaml")
    assert status == 0, log

    def replicas():
        app = elastic.get("/api/serve/applications/").json()["applications"]["codemill"]
        assert app["status"] != "DEPLOY_FAILED", app["message"]
        if deployment := app["deployments"].get("Replica"):
            assert deployment["deployment_config"]["graceful_shutdown_timeout_s"] >= 600
            return [replica["state"] for replica in deployment["replicas"]]

    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def ask():
        body = {"prompt": "x = 1\n", "seed": 1, "max_tokens": 200, "force_words": ["qzq"]}
        return client.post("/v1/completions", json=body).raise_for_status().json()["choices"]

    wait_until(lambda: replicas() == ["RUNNING"] and client.get("/health").is_success)
    sockets = [each.laddr for each in psutil.net_connections() if each.status == "LISTEN"]
    assert {address.ip for address in sockets if address.port == port} == {"127.0.0.1"}
    expected, clients = ask(), 12

    def keep_asking(number):
        while number < clients:
            assert ask() == expected

    with ThreadPoolExecutor(clients) as pool:
        asking = [pool.submit(keep_asking, number) for number in range(clients)]
        try:
            wait_until(lambda: replicas() == ["RUNNING"] * 2)
            assert len(elastic.workers()) == 2
            clients = 2
            wait_until(lambda: replicas() == ["RUNNING"] and len(elastic.workers()) == 1)
        finally:
            clients = 0
    assert [each.exception() for each in asking] == [None] * 12
    flags = ["--model", model_dirs["codegen"], "--port", port]
    assert "`serve deploy` runs the app" in elastic.run("serve", *flags, status=1)
    assert "status: RUNNING" in elastic.call("serve", "status")[1]
    assert elastic.call("serve", "shutdown", "--yes")[0] == 0
    wait_until(lambda: not elastic.actor_pids("ServeReplica"))
