"""A request in flight: what it has so far, and telling its caller."""

from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from pipeline.engine.constraints.hypothesis import Hypothesis
from pipeline.engine.decoding.logprobs import describe_tokens
from pipeline.engine.intake import Accepted
from pipeline.engine.request import Progress, Result, Sample, TokenLogprob, Watch


@dataclass(eq=False)
class Job:
    """It has one search per sample, or one for all its beams."""

    request: Accepted
    future: Future[Result]
    watch: Watch | None = None
    prefilled: int = 0
    first_logits: Tensor | None = None  # After the prompt: every search starts from these.
    started: int = 0  # Searches.
    samples: dict[int, Sample] = field(default_factory=dict)
    prompt_logprobs: tuple[TokenLogprob, ...] = ()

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

    def note_prefill(self, end: int, logits: Tensor) -> None:
        """The prompt is in the cache up to `end`, and these are the last chunk's logits."""
        request, options = self.request, self.request.options
        start, self.prefilled = self.prefilled, end
        if options.prompt_logprobs:
            vocabulary = request.start.rules.vocabulary
            if not start:
                self.prompt_logprobs = (
                    TokenLogprob(vocabulary.names[request.prompt[0]], None, ()),
                )
            targets = request.prompt[start + 1 : end + 1]
            alternatives = [options.logprobs or 0] * len(targets)
            self.prompt_logprobs += tuple(
                describe_tokens(logits[: len(targets)], targets, alternatives, vocabulary)
            )
        if end == len(request.prompt):
            self.first_logits = logits[-1:].clone()
            for index in () if options.max_tokens else range(options.n):
                self.collect(index, request.start)

    def show(self, index: int, hypothesis: Hypothesis) -> None:
        """Tell the watcher of a sample that goes on, if no stop can take any of its text back."""
        if self.watch and hypothesis.is_settled:
            self.watch(Progress(index, False, self._result([self._sample(hypothesis)])))

    def collect(self, index: int, hypothesis: Hypothesis) -> None:
        self.samples[index] = self._sample(hypothesis)
        if self.watch:
            self.watch(Progress(index, True, self._result([self.samples[index]])))
        if len(self.samples) == self.request.options.n:
            settle(
                self.future, self._result([sample for _, sample in sorted(self.samples.items())])
            )

    def _sample(self, hypothesis: Hypothesis) -> Sample:
        return hypothesis.to_sample(self.request.options.logprobs is not None)

    def _result(self, samples: list[Sample]) -> Result:
        request = self.request
        return Result(
            samples=tuple(samples),
            prompt=request.text,
            prompt_tokens=request.prompt_tokens,
            truncated=request.truncated,
            healed=request.start.place.healing,
            prompt_logprobs=self.prompt_logprobs if request.options.prompt_logprobs else None,
        )


def settle(future: Future[Any], outcome: object) -> None:
    with suppress(InvalidStateError):  # It was cancelled: nobody waits for this.
        if isinstance(outcome, BaseException):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)
