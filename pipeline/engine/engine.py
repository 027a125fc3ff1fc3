"""The engine: one thread owns the model and the scheduler, and any thread submits requests."""

import asyncio
import ctypes
import logging
import queue
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from types import TracebackType
from typing import NamedTuple, Self

import torch

from pipeline.engine.intake import Intake
from pipeline.engine.kernels.host_memory import HeapTrimmer
from pipeline.engine.request import Request, Result, Submission, Watch
from pipeline.engine.scheduling.inflight import Job, settle
from pipeline.engine.scheduling.scheduler import Scheduler
from pipeline.errors import EngineStoppedError, RequestError

log = logging.getLogger(__name__)

_OMP_PAUSE_SOFT = 1


class _Entry(NamedTuple):
    requests: Sequence[Request]
    watches: Sequence[Watch | None]
    submission: Submission

    def fail(self, error: BaseException) -> None:
        settle(self.submission.accepted, error)
        for future in self.submission.results:
            settle(future, error)


class Engine:
    def __init__(self, intake: Intake, scheduler: Scheduler) -> None:
        self._intake = intake
        self._scheduler = scheduler
        self._inbox: queue.SimpleQueue[_Entry | None] = queue.SimpleQueue()
        self.load = scheduler.load  # As of the last step.
        self._lock = threading.Lock()  # Nothing enters the inbox after `_stopped` is set.
        self._stopped: str | None = None
        self._threads = torch.get_num_threads()
        _dismiss_openmp_threads()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Result]:
        """A request that cannot be met fails with `RequestError`. Cancelling drops its work."""
        return self.submit_all([request], [None]).results[0]

    def submit_all(
        self, requests: Sequence[Request], watches: Sequence[Watch | None]
    ) -> Submission:
        """If one of the requests cannot be met, none runs."""
        submission = Submission(Future(), [Future() for _ in requests])
        with self._lock:
            self.check_health()
            self._inbox.put(_Entry(requests, watches, submission))
        return submission

    async def complete(self, request: Request) -> Result:
        return await asyncio.wrap_future(self.submit(request))

    def check_health(self) -> None:
        if self._stopped:
            raise EngineStoppedError(self._stopped)

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def _run(self) -> None:
        reason = "the engine is closed"
        try:
            torch.set_num_threads(self._threads)  # OpenMP keeps this count per thread.
            heap = HeapTrimmer()
            with torch.inference_mode():
                while self._take_requests():
                    self._scheduler.step()
                    self.load = self._scheduler.load
                    heap.trim_if_due()
        except BaseException as error:
            log.exception("the engine failed")
            reason = f"the engine failed: {error!r}"
        with self._lock:
            self._stopped = reason
        self._scheduler.fail_all(EngineStoppedError(reason))
        while not self._inbox.empty():
            if entry := self._inbox.get():
                entry.fail(EngineStoppedError(reason))

    def _take_requests(self) -> bool:
        """Take what has come, waiting if there is nothing to run. False means close."""
        waiting = self._inbox.qsize()  # No more than these, or a flood would starve the batch.
        while self._scheduler.idle or waiting > 0:
            waiting -= 1
            if (entry := self._inbox.get()) is None:
                return False
            try:
                self._scheduler.add(*self._accept(entry))
                settle(entry.submission.accepted, None)
            except Exception as error:  # Whatever it is, it is this entry's alone.
                entry.fail(error)
        return True

    def _accept(self, entry: _Entry) -> list[Job]:
        jobs = []
        for index, future in enumerate(entry.submission.results):
            try:
                if not future.cancelled():
                    jobs.append(
                        Job(self._intake(entry.requests[index]), future, entry.watches[index])
                    )
            except RequestError as error:
                if len(entry.requests) == 1:
                    raise
                raise RequestError(f"`prompt` at index {index}: {error}") from None
        return jobs


def _dismiss_openmp_threads() -> None:
    """End the idle helpers of the thread that loaded the model. With those and the engine's own,
    GNU OpenMP counts more threads than CPUs, and puts them to sleep after every operation."""
    if pause := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        pause(_OMP_PAUSE_SOFT)
