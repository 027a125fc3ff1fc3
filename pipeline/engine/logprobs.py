"""The model's own log-probabilities, for the tokens that were chosen and their rivals."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.engine.hypothesis import Hypothesis
from pipeline.engine.request import TokenLogprob
from pipeline.tokenizer.vocabulary import Vocabulary


def describe_tokens(
    logits: Tensor, tokens: Sequence[int], alternatives: int, vocabulary: Vocabulary
) -> list[TokenLogprob]:
    """Row i of `logits` is what the model gave for `tokens[i]`."""
    logprobs = logits.log_softmax(-1)
    ids = torch.tensor(tokens, dtype=torch.long, device=logits.device)
    chosen = logprobs.gather(1, ids[:, None]).squeeze(1).tolist()
    top = logprobs.topk(min(alternatives, vocabulary.size))
    names = vocabulary.names
    return [
        TokenLogprob(
            names[token], logprob, tuple(zip(map(names.__getitem__, rivals), values, strict=True))
        )
        for token, logprob, rivals, values in zip(
            tokens, chosen, top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]


def with_logprob(hypothesis: Hypothesis, logits: Tensor, alternatives: int | None) -> Hypothesis:
    """Note the log-probability of the token that was just added, if the request asks for it."""
    if alternatives is None or len(hypothesis.logprobs) == len(hypothesis.tokens):
        return hypothesis
    vocabulary = hypothesis.rules.vocabulary
    entry = describe_tokens(logits[None], hypothesis.tokens[-1:], alternatives, vocabulary)
    return replace(hypothesis, logprobs=(*hypothesis.logprobs, *entry))
