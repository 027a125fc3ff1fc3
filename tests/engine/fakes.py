"""A model whose logits are a function of the tokens so far, and a scheduler stepped by hand."""

import time
import zlib
from concurrent.futures import Future

import numpy as np
import torch

from pipeline.engine.intake import Intake
from pipeline.engine.request import Options, Request
from pipeline.engine.scheduling.inflight import Job
from pipeline.engine.scheduling.scheduler import Scheduler
from pipeline.tokenizer.vocabulary import Vocabulary

ROWS = 1024  # More than the tokenizer has tokens.
EOS = 0


class FakeModel:
    """Its cache holds token ids, so a slot that is lost or shared by mistake changes its logits."""

    def __init__(self, logits_after, slot_count=100_000):
        self.logits_after = logits_after
        self.slot_count = slot_count
        self.cache = np.full(slot_count, -1)
        self.steps = []

    def forward(self, chunks):
        self.steps.append(chunks)
        for chunk in chunks:
            self.cache[chunk.slots[-len(chunk.tokens) :]] = chunk.tokens
        rows = [
            self.logits_after(self.cache[chunk.slots[:end]].tolist())
            for chunk in chunks
            for end in range(len(chunk.slots) - chunk.outputs + 1, len(chunk.slots) + 1)
        ]
        return torch.tensor(np.array(rows), dtype=torch.float32).reshape(-1, ROWS)


def noise(tokens):
    return np.random.default_rng(zlib.crc32(np.array(tokens).tobytes())).normal(0, 2, ROWS)


def endless(tokens):
    return noise(tokens) - 100 * (np.arange(ROWS) == EOS)


def slow_and_endless(tokens):
    time.sleep(0.0005)
    return endless(tokens)


class Bench:
    def __init__(self, tokenizer, logits_after=noise, max_batch=64, slots=100_000, context=600):
        self.vocabulary = Vocabulary(tokenizer, ROWS, [EOS])
        self.model = FakeModel(logits_after, slots)
        self.intake = Intake(tokenizer, self.vocabulary, context, EOS)
        self.scheduler = Scheduler(self.model, max_batch, prefill_tokens=64)

    def add(self, prompt, watch=None, **fields):
        request = prompt if isinstance(prompt, Request) else Request(prompt, Options.parse(fields))
        future = Future()
        self.scheduler.add(Job(self.intake(request), future, watch))
        return future

    def drain(self):
        while not self.scheduler.idle:
            self.scheduler.step()
        assert self.scheduler.load.cache_used == 0

    def run(self, prompt, **fields):
        future = self.add(prompt, **fields)
        self.drain()
        return future.result()

    def text(self, prompt, **fields):
        return self.run(prompt, **{"temperature": 0, **fields}).samples[0].text


def wanting(tokenizer, *texts):
    """A model that wants to write the first of these texts that it still can, by any tokens,
    and then to end. Each text starts with the prompt."""
    pieces = Vocabulary(tokenizer, ROWS, [EOS]).pieces

    def logits_after(tokens):
        so_far = b"".join(pieces[token] for token in tokens)
        logits = noise(tokens) / 10
        for rank, text in reversed(list(enumerate(texts))):
            if text.encode().startswith(so_far):
                rest = text.encode()[len(so_far) :]
                for token, piece in enumerate(pieces):
                    if (piece and rest.startswith(piece)) or (token == EOS and not rest):
                        logits[token] = 30 - 5 * rank + len(piece) / 10
        return logits

    return logits_after
