"""The host's time for each token, with a runner that stands in for a GPU and is not counted."""

import statistics
import time

import numpy as np
import torch
import transformers

from benchmarks.generate.work import BANNED, EOS, MOST_TOKENS, SAMPLING, SHAPE, STOPS, Work
from pipeline.engine.batch import Batch, Ints, pages_for
from pipeline.engine.decoding.sampler import DeviceTables, SamplerState, follow
from pipeline.engine.engine import Engine
from pipeline.engine.intake import Intake
from pipeline.engine.kernels.interface import uploader
from pipeline.engine.request import Options, Request
from pipeline.engine.runner import HostLogits, Output
from pipeline.engine.runner_choice import GRAPH_STEPS, PREFILL_TOKENS
from pipeline.engine.scheduling.scheduler import Limits
from pipeline.tokenizer.vocabulary import Vocabulary

_BATCH, _SEQUENCES = 1024, 4096
_CONTEXTS = (200, 2000)
_SAMPLES = (20, 1)
_RUNS = 3


class _NullRunner:
    """It writes random tokens of real code, and follows the constraint tables as a GPU does."""

    def __init__(self, limits: Limits, code: Ints) -> None:
        self.seconds = 0.0
        self._code = torch.from_numpy(code)
        self._tables = DeviceTables(limits.states, SHAPE["vocab_size"], torch.device("cpu"))

    def launch(self, batch: Batch) -> None:
        self._batch = batch

    def collect(self) -> Output:
        started = time.thread_time()
        _, decode, table_updates = self._batch
        self._tables.update(table_updates)
        sampled = host = None
        if decode:
            state = SamplerState.upload(decode, decode.steps, uploader(torch.device("cpu")))
            for _ in range(decode.steps):
                tokens = self._code[torch.randint(len(self._code), state.states.shape)]
                is_blocked = self._tables.entries[state.states, tokens] < 0
                follow(tokens.masked_fill(is_blocked, 64), state, self._tables)  # An "a".
            sampled = state.download(len(decode.states))
            flat = torch.zeros(1, 1).expand(len(decode.states), SHAPE["vocab_size"])
            host = HostLogits.of(decode, flat, self._tables)  # For rows whose token was refused.
        self.seconds += time.thread_time() - started
        return Output(sampled, host, None)


def host_table(work: Work) -> str:
    torch.set_num_threads(1)  # So that all of the runner's time is in its own thread.
    tokenizer = transformers.AutoTokenizer.from_pretrained(work.model).backend_tokenizer
    vocabulary = Vocabulary(tokenizer, SHAPE["vocab_size"], [EOS])
    code = np.array(tokenizer.encode("".join(task.prompt for task in work.tasks)).ids)
    lines = ["| Context | Samples a request | Host, microseconds a token |", "|---|---|---|"]
    for context in _CONTEXTS:
        for n in _SAMPLES:
            intake = Intake(tokenizer, vocabulary, 2 * context, EOS)
            costs = [_cost(intake, code, context, n) for _ in range(_RUNS)]
            lines.append(f"| {context} | {n} | {1e6 * statistics.median(costs):.2f} |")
    return "\n".join(lines)


def _cost(intake: Intake, code: Ints, context: int, n: int) -> float:
    """The CPU time of all threads, from submitting the requests to holding their results."""
    options = Options.parse(
        SAMPLING | {"n": n, "max_tokens": MOST_TOKENS, "ban_words": BANNED, "stop": STOPS}
    )
    shape = (_SEQUENCES // n, context - MOST_TOKENS // 2)
    prompts = np.random.default_rng(0).choice(code, shape).tolist()
    requests = [Request(tuple(prompt), options) for prompt in prompts]
    pages = 2 * _BATCH * pages_for(context + MOST_TOKENS)
    limits = Limits(_BATCH, PREFILL_TOKENS["cuda"], pages, GRAPH_STEPS)
    runner = _NullRunner(limits, code)
    with Engine(intake, runner, limits) as engine:
        started = time.process_time()
        results = [future.result() for future in list(map(engine.submit, requests))]
        seconds = time.process_time() - started - runner.seconds
    return seconds / sum(len(sample.tokens) for result in results for sample in result.samples)
