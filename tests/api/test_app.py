import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn

from pipeline.api.app import MAX_BODY_BYTES, make_app
from pipeline.api.profile import EndpointProfile
from pipeline.engine.engine import Engine
from tests.engine.fakes import EOS, Bench, noise
from tests.references import endpoint_faults
from tests.waiting import wait_until


def slow_and_endless(tokens):
    time.sleep(0.0005)
    logits = noise(tokens)
    logits[EOS] = -100
    return logits


@pytest.fixture
def bench(tokenizer):
    return Bench(tokenizer, slow_and_endless)


@pytest.fixture
def engine(bench):
    with Engine(bench.intake, bench.scheduler) as engine:
        yield engine


@pytest.fixture
def client(engine):
    app = make_app(engine.complete, engine.check_health, "fake", EndpointProfile())
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield client
        server.should_exit = True
        thread.join()


def test_a_completion_has_openais_shape(client, tokenizer):
    fields = {"n": 2, "seed": 0, "max_tokens": 5, "logprobs": 2, "stop": None}
    body = {"prompt": "é = 1", "model": "any", "stream": False, "presence_penalty": 0, **fields}
    reply = client.post("/v1/completions", json=body).json()
    result = Bench(tokenizer, slow_and_endless).run("é = 1", **fields)
    assert [(c["index"], c["text"], c["finish_reason"]) for c in reply["choices"]] == [
        (index, sample.text, "length") for index, sample in enumerate(result.samples)
    ]
    count = len(tokenizer.encode("é = 1"))
    usage = {"prompt_tokens": count, "completion_tokens": 10, "total_tokens": count + 10}
    assert (reply["object"], reply["model"], reply["usage"]) == ("text_completion", "fake", usage)
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [entry.logprob for entry in result.samples[0].logprobs]
    assert (logprobs["text_offset"][0], len(logprobs["top_logprobs"][0])) == (5, 2)


def test_the_root_route_answers_with_a_json_string(client):
    body = {"inputs": "# print it\n", "parameters": {"function": True, "max_tokens": 10}}
    assert endpoint_faults("# print it\n", True, client.post("/", json=body).json()) == []


def test_bad_requests_cost_the_good_ones_nothing(client):
    good = [{"prompt": f"x = {n}", "seed": n, "max_tokens": 20} for n in range(7)]
    bodies = [*good[:3], {"prompt": None}, {"prompt": "a\n" * 600}, *good[3:]]
    with ThreadPoolExecutor(9) as pool:
        replies = list(pool.map(lambda body: client.post("/v1/completions", json=body), bodies))
    assert [reply.status_code for reply in replies] == [200] * 3 + [400] * 2 + [200] * 4
    together = [reply.json()["choices"] for reply in replies if reply.is_success]
    assert together == [
        client.post("/v1/completions", json=body).json()["choices"] for body in good
    ]


@pytest.mark.parametrize(
    ("route", "body", "status", "message"),
    [
        ("/v1/completions", b"{", 400, "not valid JSON"),
        ("/v1/completions", b"\xff\xfe\xfd", 400, "not valid JSON"),
        ("/v1/completions", b"[" * 100_000, 400, "not valid JSON"),
        ("/v1/completions", b'{"prompt": "\\ud800"}', 400, "lone surrogate"),
        ("/v1/completions", b'{"prompt": "", "\\ud800": 1}', 400, ""),
        ("/v1/completions", b'{"prompt": "", "n": 0}', 400, "`n` should be greater"),
        ("/v1/completions", b'{"prompt": "", "best_of": 2}', 400, "`best_of` is not a supported"),
        ("/v1/completions", b'{"prompt": "", "force_words": [[]]}', 400, "`force_words`"),
        ("/", b'{"inputs": "", "parameters": "maybe"}', 400, "true or false"),
        ("/", b" " * (MAX_BODY_BYTES + 1), 413, "larger than 8 MiB"),
        ("/v2", b"{}", 404, "Not Found"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_an_error_has_openais_shape(client, route, body, status, message):
    reply = client.post(route, content=body)
    assert reply.status_code == status
    assert message in reply.json()["error"]["message"]


def test_clients_that_leave_stop_their_sequences(client, bench):
    body = json.dumps({"prompt": "x", "max_tokens": 500}).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n" % len(body)
    leaving = [socket.create_connection(("127.0.0.1", client.base_url.port)) for _ in range(50)]
    for connection in leaving:
        connection.sendall(head + body)
    wait_until(lambda: bench.model.steps and len(bench.model.steps[-1]) == 50)
    for connection in leaving:
        connection.close()
    wait_until(lambda: bench.scheduler.idle)
    assert max(len(chunk.slots) for chunk in bench.model.steps[-1]) < 400


def test_health_follows_the_engine(client, engine):
    assert client.get("/health").json() == {"status": "ok", "model": "fake"}
    assert client.get("/v1/models").json()["data"][0]["id"] == "fake"
    engine.close()
    assert client.get("/health").status_code == 503
    assert client.post("/", json={"inputs": "x"}).status_code == 503
