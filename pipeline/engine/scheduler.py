"""Continuous batching. A step is: admit, one ragged forward pass, choose, retire.

Requests start in the order they came. A search takes all the slots that it could need when it
starts, so one that runs can always finish.
"""

from collections import deque
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.beams import BeamSearch
from pipeline.engine.intake import Accepted
from pipeline.engine.logprobs import describe_tokens
from pipeline.engine.model import Chunk, Model, Slots
from pipeline.engine.request import Result, Sample, TokenLogprob
from pipeline.engine.sampling import Sampler, advance_samplers
from pipeline.errors import InputError, RequestError


@dataclass(eq=False)
class _Job:
    """A request in flight. It has one search per sample, or one for all its beams."""

    request: Accepted
    future: Future[Result]
    prompt_slots: Slots = field(default_factory=lambda: np.empty(0, np.int64))
    prefilled: int = 0
    first_logits: Tensor | None = None  # After the prompt: every search starts from these.
    started: int = 0
    samples: dict[int, Sample] = field(default_factory=dict)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)

    @property
    def width(self) -> int:
        return self.request.options.num_beams

    @property
    def searches(self) -> int:
        return self.request.options.n if self.width == 1 else 1

    @property
    def slots_per_search(self) -> int:
        # The last token is never fed back to the model.
        return self.width * max(self.request.options.max_tokens - 1, 0)


@dataclass(eq=False)
class _Running:
    job: _Job
    index: int
    search: Sampler | BeamSearch
    slots: Slots  # [step, beam]
    sequences: list[Slots] = field(default_factory=list)  # Per live hypothesis, after one token.


class Scheduler:
    def __init__(self, model: Model, max_batch: int, prefill_tokens: int) -> None:
        self._model = model
        self._max_batch = max_batch
        self._prefill_tokens = prefill_tokens
        # A stack: slots are reused at once, so untouched ones never become resident memory.
        self._free = np.arange(model.slot_count)[::-1].copy()
        self.free_slots = model.slot_count
        self._waiting: deque[_Job] = deque()  # With searches yet to start.
        self._admitted: list[_Job] = []
        self._running: list[_Running] = []

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._admitted)

    def add(self, request: Accepted, future: Future[Result]) -> None:
        """Queue a request. Cancelling `future` drops it at the next step."""
        job = _Job(request, future)
        needed = len(request.prompt) + job.slots_per_search
        if needed > self._model.slot_count:
            raise RequestError(
                f"the request needs {needed} tokens of KV cache, which holds "
                f"{self._model.slot_count}; lower `max_tokens` or `num_beams`"
            )
        self._waiting.append(job)

    def fail_all(self, error: BaseException) -> None:
        for job in [*self._admitted, *self._waiting]:
            settle(job.future, error)

    def step(self) -> None:
        self._retire()
        self._admit()
        ready = self._forward()
        samplers, rows = [], []
        for running, logits in ready:
            if isinstance(running.search, BeamSearch):
                running.search.advance(logits)
            else:
                samplers.append(running.search)
                rows.append(logits[0])
        if samplers:
            advance_samplers(samplers, rows)
        for running, _ in ready:
            self._follow(running)
        self._retire()

    def _admit(self) -> None:
        rows = sum(running.job.width for running in self._running)
        while self._waiting:
            job = self._waiting[0]
            prompt = 0 if job.started else len(job.request.prompt)
            if rows and rows + job.width > self._max_batch:
                return
            if prompt + job.slots_per_search > self.free_slots:
                return
            if not job.started:
                job.prompt_slots = self._take(prompt)
                self._admitted.append(job)
            search = BeamSearch(job.request) if job.width > 1 else Sampler(job.request, job.started)
            slots = self._take(job.slots_per_search).reshape(-1, job.width)
            self._running.append(_Running(job, job.started, search, slots))
            rows += job.width
            job.started += 1
            if job.started == job.searches:
                self._waiting.popleft()

    def _forward(self) -> list[tuple[_Running, Tensor]]:
        """Run the model, and return each search that can now choose, with its logits."""
        decoding = [running for running in self._running if running.sequences]
        chunks = [
            Chunk(hypothesis.tokens[-1:], slots, 1)
            for running in decoding
            for hypothesis, slots in zip(running.search.live, running.sequences, strict=True)
        ]
        prefills = self._prefills()
        ready: list[tuple[_Running, Tensor]] = []
        if chunks or prefills:
            logits = self._model.forward(chunks + [chunk for _, chunk in prefills])
            owners = [running.job for running in decoding] + [job for job, _ in prefills]
            sizes = [len(running.sequences) for running in decoding]
            sizes += [chunk.outputs for _, chunk in prefills]
            _fail_unsound(owners, sizes, logits)
            shares = logits.split(sizes)
            ready += zip(decoding, shares, strict=False)
            for (job, chunk), share in zip(prefills, shares[len(decoding) :], strict=True):
                _note_prefill(job, chunk, share)
        for running in self._running:
            if not running.sequences and running.job.first_logits is not None:
                ready.append((running, running.job.first_logits))
        return [(running, logits) for running, logits in ready if not running.job.future.done()]

    def _prefills(self) -> list[tuple[_Job, Chunk]]:
        """The next chunk of each unfinished prompt, so that a long one never stalls the batch.

        A prompt is cut at the same places whatever runs beside it, so it rounds the same way.
        """
        prefills: list[tuple[_Job, Chunk]] = []
        budget = self._prefill_tokens
        for job in self._admitted:
            prompt = job.request.prompt
            if budget > 0 and job.prefilled < len(prompt):
                end = min(job.prefilled + self._prefill_tokens, len(prompt))
                tokens = prompt[job.prefilled : end]
                every = job.request.options.prompt_logprobs
                outputs = len(tokens) if every else int(end == len(prompt))
                prefills.append((job, Chunk(tokens, job.prompt_slots[:end], outputs)))
                budget -= len(tokens)
        return prefills

    def _follow(self, running: _Running) -> None:
        """Give each new hypothesis its parent's slots and one more, or collect the samples."""
        job, search = running.job, running.search
        if search.live:
            before = running.sequences or [job.prompt_slots]
            fresh = running.slots[len(search.live[0].tokens) - 1]
            running.sequences = [
                np.append(before[parent], slot)
                for parent, slot in zip(search.parents, fresh, strict=False)
            ]
            return
        with_logprobs = job.request.options.logprobs is not None
        for index, hypothesis in enumerate(search.finished, running.index):
            job.samples[index] = hypothesis.to_sample(with_logprobs)
        if len(job.samples) == job.request.options.n:
            _finish(job)

    def _retire(self) -> None:
        # Another thread can cancel at any time, so each future is looked at once.
        over = {job for job in [*self._admitted, *self._waiting] if job.future.done()}
        going = []
        for running in self._running:
            if running.search.live and running.job not in over:
                going.append(running)
            else:
                self._release(running.slots.ravel())
        self._running = going
        for job in over:
            self._release(job.prompt_slots)
        self._admitted = [job for job in self._admitted if job not in over]
        self._waiting = deque(job for job in self._waiting if job not in over)

    def _take(self, count: int) -> Slots:
        self.free_slots -= count
        return np.sort(self._free[self.free_slots : self.free_slots + count])

    def _release(self, slots: Slots) -> None:
        self._free[self.free_slots : self.free_slots + len(slots)] = slots[::-1]
        self.free_slots += len(slots)


def settle(future: Future[Result], outcome: Result | BaseException) -> None:
    with suppress(InvalidStateError):  # It was cancelled: nobody waits for this.
        if isinstance(outcome, Result):
            future.set_result(outcome)
        else:
            future.set_exception(outcome)


def _fail_unsound(owners: list[_Job], sizes: list[int], logits: Tensor) -> None:
    sound = torch.isfinite(logits.amax(-1)).tolist()
    for owner, row_is_sound in zip(np.repeat(np.arange(len(owners)), sizes), sound, strict=True):
        if not row_is_sound:
            error = InputError("the model gave logits that are not finite; try --dtype float32")
            settle(owners[owner].future, error)


def _note_prefill(job: _Job, chunk: Chunk, logits: Tensor) -> None:
    request = job.request
    start, job.prefilled = job.prefilled, job.prefilled + len(chunk.tokens)
    if request.options.prompt_logprobs:
        vocabulary = request.start.rules.vocabulary
        if not start:
            job.prompt_logprobs.append(TokenLogprob(vocabulary.names[request.prompt[0]], None, ()))
        targets = request.prompt[start + 1 : job.prefilled + 1]
        alternatives = request.options.logprobs or 0
        rows = logits[: len(targets)]
        job.prompt_logprobs += describe_tokens(rows, targets, alternatives, vocabulary)
    if job.prefilled == len(request.prompt):
        job.first_logits = logits[-1:].clone()
        if not request.options.max_tokens:
            empty = request.start.to_sample(request.options.logprobs is not None)
            job.samples = dict.fromkeys(range(request.options.n), empty)
            _finish(job)


def _finish(job: _Job) -> None:
    request = job.request
    result = Result(
        samples=tuple(job.samples[index] for index in range(request.options.n)),
        prompt_tokens=request.prompt_tokens,
        truncated=request.truncated,
        healed=request.start.place.healing,
        prompt_logprobs=tuple(job.prompt_logprobs) if request.options.prompt_logprobs else None,
    )
    settle(job.future, result)
