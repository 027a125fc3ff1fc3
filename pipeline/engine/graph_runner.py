"""The runner for a GPU. A decode step, with its sampling and constraints, is one CUDA graph, and a
batch replays it several times with no word from the host."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.batch import PAGE_BITS, Batch, Decode, Queries, Sampling
from pipeline.engine.decoding.draw import DrawPlan
from pipeline.engine.decoding.sampler import DeviceTables, SamplerState, sample
from pipeline.engine.kernels.graphs import FixedBuffers, Graphs
from pipeline.engine.kernels.interface import Inputs, Model, uploader
from pipeline.engine.request import MAX_BEAMS
from pipeline.engine.runner import HostLogits, Output
from pipeline.engine.scheduling.scheduler import Limits

_TOP_P_ROUNDS = 3  # A row that needs more goes to the host, and gets the same token there.
_BUCKET_STEP = 128


class _Step(NamedTuple):
    """All that shapes a graph."""

    rows: int
    plan: DrawPlan | None  # None if every row is on the host.
    is_forcing: bool
    keeps_logits: bool


class GraphRunner:
    def __init__(self, model: Model, limits: Limits, graphs: Graphs) -> None:
        """The model's cache needs a page beyond `limits.pages`, for padding rows to write to."""
        self._model = model
        self._limits = limits
        self._graphs = graphs
        max_rows = _bucket(max(limits.max_batch, MAX_BEAMS))
        self._tables = DeviceTables(limits.states, model.vocabulary_size, model.device)
        self._buffers = FixedBuffers(model.device)
        self._logits = torch.empty(
            max_rows, model.vocabulary_size, dtype=model.dtype, device=model.device
        )

    def warm_up(self) -> None:
        """Capture the largest graph first. The others then fit in the memory that it took."""
        rows = _bucket(self._limits.max_batch)
        inputs, state = self._upload(_padding(rows, self._limits.pages))
        self._graphs.clear()
        self._buffers.have_moved = False
        self._run(_Step(rows, DrawPlan(1, True, 0, True), True, True), inputs, state, 1)

    def launch(self, batch: Batch) -> None:
        prefill, self._decode, table_updates = batch
        self._tables.update(table_updates)
        self._prompt_logits: Tensor | None = None
        self._state: SamplerState | None = None
        if prefill is not None:
            inputs = self._model.prepare(prefill, uploader(self._model.device), 1)
            logits = self._model.forward(inputs)
            self._prompt_logits = logits if len(logits) else None
        if self._decode is not None:
            self._launch_decode(self._decode)

    def _launch_decode(self, decode: Decode) -> None:
        count, on_host = len(decode.states), decode.on_host
        rows = _bucket(count)
        padded = _joined(decode, _padding(rows - count, self._limits.pages))
        inputs, state = self._upload(padded)
        if self._buffers.have_moved:  # The graphs still point at where they were.
            self.warm_up()
            inputs, state = self._upload(padded)
        plan = None if on_host.all() else DrawPlan.of(decode.sampling, ~on_host)
        step = _Step(rows, plan, decode.is_forcing, bool(on_host.any()))
        self._run(step, inputs, state, decode.steps)
        self._state = state if plan else None

    def collect(self) -> Output:
        if self._decode is None:
            return Output(None, None, self._prompt_logits)
        sampled = self._state.download(len(self._decode.states)) if self._state else None
        host = HostLogits.of(self._decode, self._logits, self._tables)
        return Output(sampled, host, self._prompt_logits)

    def _upload(self, decode: Decode) -> tuple[Inputs, SamplerState]:
        inputs = self._model.prepare(decode.queries, self._buffers.upload, decode.steps)
        return inputs, SamplerState.upload(decode, self._limits.max_steps, self._buffers.upload)

    def _run(self, step: _Step, inputs: Inputs, state: SamplerState, times: int) -> None:
        self._graphs.run(step, partial(self._step, step, inputs, state), times)

    def _step(self, step: _Step, inputs: Inputs, state: SamplerState) -> None:
        """It reads and writes fixed buffers alone, and never waits for the device. An idle row
        runs its last token again, which writes the same keys and values to the same slot."""
        logits: Tensor = self._model.forward(inputs)
        if step.keeps_logits:
            self._logits[: step.rows].copy_(logits)
        if step.plan:
            moved = sample(logits, state, self._tables, step.plan, step.is_forcing, _TOP_P_ROUNDS)
            torch.where(moved, state.candidates, inputs.tokens, out=inputs.tokens)
            inputs.positions.add_(moved)


def _bucket(rows: int) -> int:
    """The number of rows in the graph that serves this many."""
    if rows <= _BUCKET_STEP:
        return 1 << (rows - 1).bit_length()
    return -(-rows // _BUCKET_STEP) * _BUCKET_STEP


def _padding(count: int, spare_page: int) -> Decode:
    """Rows that are idle, have no prompt, and write to a page that nobody reads."""
    zeros, ones = np.zeros(count, np.int64), np.ones(count, np.int64)
    pages = np.array([spare_page], np.int32)
    return Decode(
        queries=Queries(
            zeros, zeros, zeros, zeros, zeros, PAGE_BITS * ones, pages, np.arange(count)
        ),
        sampling=Sampling(zeros, np.ones(count), ones, np.ones(count)),
        states=zeros,
        lengths=zeros,
        budgets=ones,
        on_host=np.ones(count, np.bool_),
        is_forcing=False,
        steps=1,
    )


def _joined(decode: Decode, padding: Decode) -> Decode:
    if not len(padding.states):
        return decode
    sampling = zip(decode.sampling, padding.sampling, strict=True)
    return decode._replace(
        queries=decode.queries.joined(padding.queries),
        sampling=Sampling._make(map(np.concatenate, sampling)),
        states=np.concatenate([decode.states, padding.states]),
        lengths=np.concatenate([decode.lengths, padding.lengths]),
        budgets=np.concatenate([decode.budgets, padding.budgets]),
        on_host=np.concatenate([decode.on_host, padding.on_host]),
    )
