"""A completion as server-sent events, which add up to the reply that is not streamed."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pipeline.api import completions, failures
from pipeline.api.completions import Completion
from pipeline.engine.request import Progress, Result, Watch
from pipeline.errors import InputError


@dataclass
class _Sent:
    characters: int = 0
    tokens: int = 0


class Stream:
    """It holds each choice's latest progress alone, so a slow reader costs no memory."""

    def __init__(self, completion: Completion, model: str) -> None:
        self._completion = completion
        self._envelope = completions.envelope(model)
        self._loop = asyncio.get_running_loop()
        self._changed = asyncio.Event()
        self._latest: dict[int, Progress] = {}
        self._sent: dict[int, _Sent] = {}

    @property
    def watches(self) -> list[Watch]:
        requests = self._completion.requests
        return [partial(self._watch, at * each.options.n) for at, each in enumerate(requests)]

    async def events(self, outcome: Awaitable[Sequence[Result]]) -> AsyncIterator[str]:
        results = asyncio.ensure_future(outcome)
        results.add_done_callback(lambda _: self._changed.set())
        while self._latest or not results.done():
            await self._changed.wait()
            self._changed.clear()
            latest, self._latest = self._latest, {}
            deltas = [self._delta(index, progress) for index, progress in latest.items()]
            if text := "".join(self._event([delta]) for delta in deltas if delta):
                yield text
        try:
            usage = completions.usage(results.result())
        except InputError as error:  # The status has gone out, so this is where OpenAI puts it.
            yield _event(failures.describe(error)[1])
            return
        yield self._event([], usage) * self._completion.stream_usage + "data: [DONE]\n\n"

    def _watch(self, first: int, progress: Progress) -> None:
        with suppress(RuntimeError):  # The loop has closed, and the request with it.
            self._loop.call_soon_threadsafe(self._note, first + progress.sample_index, progress)

    def _note(self, index: int, progress: Progress) -> None:
        self._latest[index] = progress
        self._changed.set()

    def _delta(self, index: int, progress: Progress) -> dict[str, Any] | None:
        [sample], completion = progress.result.samples, self._completion
        if index in self._sent:  # What concerns the prompt went with the first event.
            completion = replace(completion, echo=False, prompt_logprobs=False)
        sent = self._sent.get(index, _Sent())
        if not (progress.final or len(sample.text) > sent.characters):
            return None
        self._sent[index] = _Sent(len(sample.text), len(sample.logprobs or ()))
        delta = completions.choice(completion, progress.result, 0, sent.characters, sent.tokens)
        return {"index": index, **delta} | ({} if progress.final else {"finish_reason": None})

    def _event(self, choices: list[dict[str, Any]], usage: dict[str, int] | None = None) -> str:
        return _event(self._envelope | {"choices": choices, "usage": usage})


def _event(data: dict[str, Any]) -> str:
    # ASCII: some clients also split lines at U+2028 and U+0085.
    return f"data: {json.dumps(data, separators=(',', ':'))}\n\n"
