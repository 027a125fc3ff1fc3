"""The model's own log-probabilities, for the tokens that were chosen and their rivals."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.engine.constraints.hypothesis import Hypothesis
from pipeline.engine.request import TokenLogprob
from pipeline.tokenizer.vocabulary import Vocabulary

NOT_FINITE = "the model gave logits that are not finite; try --dtype float32"
_IMPOSSIBLE = -9999.0  # In place of -inf, which JSON cannot hold. OpenAI writes the same.


def describe_tokens(
    logits: Tensor, tokens: Sequence[int], alternatives: Sequence[int], vocabulary: Vocabulary
) -> list[TokenLogprob]:
    """Row i of `logits` is what the model gave for `tokens[i]`."""
    logprobs = logits.log_softmax(-1)
    ids = torch.tensor(tokens, dtype=torch.long, device=logits.device)
    chosen = logprobs.gather(1, ids[:, None]).squeeze(1).nan_to_num_(neginf=_IMPOSSIBLE).tolist()
    top = logprobs.topk(min(max(alternatives, default=0), vocabulary.size))
    top.values.nan_to_num_(neginf=_IMPOSSIBLE)
    names = vocabulary.names
    return [
        TokenLogprob(
            names[token],
            logprob,
            tuple(zip([names[r] for r in rivals[:count]], values, strict=False)),
        )
        for token, logprob, count, rivals, values in zip(
            tokens, chosen, alternatives, top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]


def with_logprobs(
    hypotheses: Sequence[Hypothesis], logits: Sequence[Tensor], alternatives: Sequence[int | None]
) -> list[Hypothesis]:
    """Note the log-probability of the token that each just took, where its request asks for it.

    `logits` has a [1, vocabulary] row for each.
    """
    noted = list(hypotheses)
    wanted = {
        row: count
        for row, count in enumerate(alternatives)
        if count is not None and len(noted[row].logprobs) < len(noted[row].tokens)
    }
    if wanted:
        entries = describe_tokens(
            torch.cat([logits[row] for row in wanted]),
            [noted[row].tokens[-1] for row in wanted],
            list(wanted.values()),
            noted[0].rules.vocabulary,
        )
        for row, entry in zip(wanted, entries, strict=True):
            noted[row] = replace(noted[row], logprobs=(*noted[row].logprobs, entry))
    return noted
