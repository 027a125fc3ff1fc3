"""Continuous batching. A step is: admit, one ragged forward pass, choose, retire.

Requests start in the order they came. A search takes all the slots that it could need when it
starts, so one that runs can always finish.
"""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.batch import Chunk, Model, Slots
from pipeline.engine.decoding.beams import BeamSearch, advance_beams
from pipeline.engine.decoding.logprobs import NOT_FINITE
from pipeline.engine.decoding.sampler import Sampler, advance_samplers
from pipeline.engine.request import Load
from pipeline.engine.scheduling.inflight import Job, settle
from pipeline.engine.scheduling.slots import Lease, SlotPool
from pipeline.errors import InputError, RequestError

_PROMPT_LOGITS = 512  # Rows in a step. Each is as long as the vocabulary.


@dataclass(eq=False)
class _Running:
    job: Job
    index: int
    search: Sampler | BeamSearch
    slots: Slots  # [step, beam]
    sequences: list[Slots] = field(default_factory=list)  # Per live hypothesis, after one token.


class Scheduler:
    def __init__(self, model: Model, max_batch: int, prefill_tokens: int) -> None:
        self._model = model
        self._max_batch = max_batch
        self._prefill_tokens = prefill_tokens
        self._pool = SlotPool(model.slot_count)
        self._waiting: list[Job] = []  # With searches yet to start.
        self._admitted: dict[Job, Lease] = {}
        self._running: list[_Running] = []
        self._prefills: dict[Job, Chunk] = {}  # Those of this step.
        self._tokens: Counter[str] = Counter()

    @property
    def idle(self) -> bool:
        return not (self._waiting or self._admitted)

    @property
    def load(self) -> Load:
        return Load(
            batch=sum(running.job.width for running in self._running),
            queue=sum((job.searches - job.started) * job.width for job in self._waiting),
            cache_used=self._pool.count - self._pool.available,
            cache_size=self._pool.count,
            **self._tokens,
        )

    def add(self, *jobs: Job) -> None:
        """Queue all of these, or none. Cancelling a job's future drops it at the next step."""
        for job in jobs:
            if (needed := len(job.request.prompt) + job.slots_per_search) > self._pool.count:
                raise RequestError(
                    f"the request needs {needed} tokens of KV cache, which holds "
                    f"{self._pool.count}; lower `max_tokens` or `num_beams`"
                )
        self._waiting += jobs

    def fail_all(self, error: BaseException) -> None:
        for job in [*self._admitted, *self._waiting]:
            settle(job.future, error)

    def step(self) -> None:
        self._retire()
        self._prefills = {}
        for job in self._admitted:
            if job.prefilled < len(job.request.prompt) and self._may_prefill():
                self._plan_prefill(job)
        # A request gets more than half of the batch only when no other waits for a place.
        if self._admit(share=max(self._max_batch // 2, 1)):
            self._admit(share=self._max_batch)
        ready = self._forward()
        samplers = {r.search: logits for r, logits in ready if isinstance(r.search, Sampler)}
        beams = {r.search: logits for r, logits in ready if isinstance(r.search, BeamSearch)}
        if samplers:
            advance_samplers(list(samplers), list(samplers.values()))
        if beams:
            advance_beams(list(beams), list(beams.values()))
        self._tokens["generated_tokens"] += len(ready)
        for running, _ in ready:
            self._follow(running)
        self._retire()

    def _admit(self, share: int) -> bool:
        """Start searches, up to `share` at a time for a job. False if one has to wait."""
        searches = Counter(running.job for running in self._running)
        rows = sum(running.job.width for running in self._running)
        for job in self._waiting:
            while job.started < job.searches and searches[job] < share:
                if rows and rows + job.width > self._max_batch:
                    return False
                if not (job in self._admitted or self._open(job)):
                    return False
                if job.slots_per_search > self._pool.available:
                    return False
                request, index = job.request, job.started
                search = BeamSearch(request) if job.width > 1 else Sampler(request, index)
                slots = self._pool.take(job.slots_per_search).reshape(-1, job.width)
                self._running.append(_Running(job, index, search, slots))
                rows += job.width
                searches[job] += 1
                job.started += 1
        return True

    def _open(self, job: Job) -> bool:
        """Start on a prompt, if this step has time for it, and the cache has room."""
        prompt = job.request.prompt
        # The tokens whose logits are wanted have to be run.
        reusable = 0 if job.request.options.prompt_logprobs else len(prompt) - 1
        lease = self._may_prefill() and self._pool.lease(prompt, reusable, job.slots_per_search)
        if not lease:
            return False
        self._admitted[job] = lease
        job.prefilled = lease.shared
        self._tokens.update(prompt_tokens=len(prompt), reused_tokens=lease.shared)
        self._plan_prefill(job)
        return True

    def _may_prefill(self) -> bool:
        chunks = self._prefills.values()
        tokens, outputs = sum(len(c.tokens) for c in chunks), sum(c.outputs for c in chunks)
        return tokens < self._prefill_tokens and outputs < _PROMPT_LOGITS

    def _plan_prefill(self, job: Job) -> None:
        """Run the next chunk of a prompt in this step, so a long one never stalls the batch."""
        prompt, lease = job.request.prompt, self._admitted[job]
        every = job.request.options.prompt_logprobs
        most = min(self._prefill_tokens, _PROMPT_LOGITS) if every else self._prefill_tokens
        end = min(job.prefilled + most, len(prompt))
        tokens = prompt[job.prefilled : end]
        outputs = len(tokens) if every else int(end == len(prompt))
        self._prefills[job] = Chunk(tokens, lease.slots[:end], outputs)
        # Even a prompt of this same step can use them: a layer writes all before it reads any.
        self._pool.remember(lease, end)

    def _forward(self) -> list[tuple[_Running, Tensor]]:
        """Run the model, and return each search that can now choose, with its logits."""
        # Attention finds the slots that sequences share by comparing neighbours.
        order = {job: place for place, job in enumerate(self._admitted)}
        self._running.sort(key=lambda running: order[running.job])
        decoding = [running for running in self._running if running.sequences]
        chunks = [
            Chunk(hypothesis.tokens[-1:], slots, 1)
            for running in decoding
            for hypothesis, slots in zip(running.search.live, running.sequences, strict=True)
        ]
        prefills = self._prefills
        ready: list[tuple[_Running, Tensor]] = []
        if chunks or prefills:
            logits = self._model.forward([*chunks, *prefills.values()])
            sizes = [len(running.sequences) for running in decoding]
            sizes += [chunk.outputs for chunk in prefills.values()]
            _fail_unsound([*(running.job for running in decoding), *prefills], sizes, logits)
            shares = logits.split(sizes)
            ready += zip(decoding, shares, strict=False)
            for (job, chunk), share in zip(prefills.items(), shares[len(decoding) :], strict=True):
                if not job.future.done():
                    job.note_prefill(len(chunk.slots), share)
        for running in self._running:
            if not running.sequences and running.job.first_logits is not None:
                ready.append((running, running.job.first_logits))
        return [(running, logits) for running, logits in ready if not running.job.future.done()]

    def _follow(self, running: _Running) -> None:
        """Give each new hypothesis its parent's slots and one more, or collect the samples."""
        job, search = running.job, running.search
        if not search.live:
            for index, hypothesis in enumerate(search.finished, running.index):
                job.collect(index, hypothesis)
            return
        before = running.sequences or [self._admitted[job].slots]
        fresh = running.slots[len(search.live[0].tokens) - 1]
        running.sequences = [
            np.concatenate([before[parent], fresh[beam : beam + 1]])
            for beam, parent in enumerate(search.parents)
        ]
        if job.width == 1:  # A beam may yet lose its place.
            job.show(running.index, search.live[0])

    def _retire(self) -> None:
        # Another thread can cancel at any time, so each future is looked at once.
        over = {job for job in [*self._admitted, *self._waiting] if job.future.done()}
        going = []
        for running in self._running:
            if running.search.live and running.job not in over:
                going.append(running)
            else:
                self._pool.release(running.slots.ravel())
        self._running = going
        for job in [job for job in self._admitted if job in over]:
            self._pool.end(self._admitted.pop(job))
        self._waiting = [j for j in self._waiting if j not in over and j.started < j.searches]


def _fail_unsound(owners: list[Job], sizes: list[int], logits: Tensor) -> None:
    sound = torch.isfinite(logits.amax(-1)).tolist()
    for owner, row_is_sound in zip(np.repeat(np.arange(len(owners)), sizes), sound, strict=True):
        if not row_is_sound:
            settle(owners[owner].future, InputError(NOT_FINITE))
