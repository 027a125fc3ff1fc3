"""One decode step, against the limits that memory bandwidth and matrix speed set."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import transformers

from benchmarks.generate.ours import settings_for
from benchmarks.generate.work import Work
from pipeline.engine.batch import Chunk
from pipeline.engine.kernels.host_memory import keep_freed_memory
from pipeline.engine.kernels.linear import Linear
from pipeline.engine.loading import load_model
from pipeline.engine.model.architectures import take_weights
from pipeline.engine.model.transformer import Transformer

_PROMPT, _GENERATED = 145, 45  # The means over HumanEval's steps.
_BATCHES = ((1, 1), (16, 1), (128, 1), (12, 10))  # Prompts, and samples of each.
_ROUNDS = 7


@torch.inference_mode()
def step_table(work: Work) -> str:
    model = load_model(settings_for(work), transformers.AutoModelForCausalLM).to(work.device)
    parameters = model.num_parameters(exclude_embeddings=True)
    weights = take_weights(model, Linear)
    keep_freed_memory()
    transformer = Transformer(weights, 128 * (_PROMPT + _GENERATED))
    for cache in transformer._caches:
        cache.normal_()

    def seconds(call: Callable[[], torch.Tensor]) -> float:
        started = time.perf_counter()
        call().flatten()[0].item()
        return time.perf_counter() - started

    block, rows = (weights.embeddings.new_ones(size) for size in ((1 << 28,), (256, 1024)))
    calls: list[Callable[[], torch.Tensor]] = [block.sum]
    calls += [lambda: [layer.mlp_in(rows) for layer in weights.layers][-1]]
    calls += [partial(transformer.forward, _chunks(*batch)) for batch in _BATCHES]
    turns = [[seconds(call) for call in calls] for _ in range(_ROUNDS)]
    reading, multiplying, *steps = map(statistics.median, zip(*turns, strict=True))
    bandwidth = block.nbytes / reading
    flops = 2 * rows.numel() * 4096 * len(weights.layers) / multiplying

    lines = [
        f"Memory gives {bandwidth / 1e9:.0f} GB/s, and a product {flops / 1e9:.0f} GFLOP/s.\n",
        "| Prompts x samples | Step, ms | Memory limit | Matrix limit | Higher limit / step |",
        "|---|---|---|---|---|",
    ]
    for (prompts, n), step in zip(_BATCHES, steps, strict=True):
        cached = prompts * (_PROMPT + n * _GENERATED) * weights.slot_bytes
        limits = (
            (parameters * block.itemsize + cached) / bandwidth,
            2 * parameters * prompts * n / flops,
        )
        times = " | ".join(f"{1e3 * each:.0f}" for each in (step, *limits))
        lines.append(f"| {prompts} x {n} | {times} | {max(limits) / step:.0%} |")
    return "\n".join(lines)


def _chunks(prompts: int, n: int) -> list[Chunk]:
    slots = np.arange(prompts * (_PROMPT + n * _GENERATED)).reshape(prompts, -1)
    return [
        Chunk([0], np.concatenate([row[:_PROMPT], own]), 1)
        for row in slots
        for own in row[_PROMPT:].reshape(n, -1)
    ]
