"""The engine: one thread owns the model and the scheduler, and any thread submits requests."""

import asyncio
import logging
import queue
import threading
from concurrent.futures import Future
from types import TracebackType
from typing import Self

import torch

from pipeline.engine.intake import Intake
from pipeline.engine.request import Request, Result
from pipeline.engine.scheduler import Scheduler, settle
from pipeline.errors import EngineStoppedError

log = logging.getLogger(__name__)


class Engine:
    def __init__(self, intake: Intake, scheduler: Scheduler) -> None:
        self._intake = intake
        self._scheduler = scheduler
        self._inbox: queue.SimpleQueue[tuple[Request, Future[Result]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()  # Nothing enters the inbox after `_stopped` is set.
        self._stopped: str | None = None
        self._threads = torch.get_num_threads()
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self._thread.start()

    def submit(self, request: Request) -> Future[Result]:
        """A request that cannot be met fails with `RequestError`. Cancelling drops its work."""
        future: Future[Result] = Future()
        with self._lock:
            self.check_health()
            self._inbox.put((request, future))
        return future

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
            with torch.inference_mode():
                while self._take_requests():
                    self._scheduler.step()
        except BaseException as error:
            log.exception("the engine failed")
            reason = f"the engine failed: {error!r}"
        with self._lock:
            self._stopped = reason
        self._scheduler.fail_all(EngineStoppedError(reason))
        while not self._inbox.empty():
            if entry := self._inbox.get():
                settle(entry[1], EngineStoppedError(reason))

    def _take_requests(self) -> bool:
        """Empty the inbox, waiting if there is nothing to run. False means close."""
        while self._scheduler.idle or not self._inbox.empty():
            if (entry := self._inbox.get()) is None:
                return False
            request, future = entry
            try:
                if not future.cancelled():
                    self._scheduler.add(self._intake(request), future)
            except Exception as error:  # Whatever it is, it is this request's alone.
                settle(future, error)
        return True
