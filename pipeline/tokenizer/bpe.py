"""Training a byte-level BPE for code."""

import re
from collections.abc import Iterable

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from pipeline.tokenizer.presets import WHITESPACE_RUNS

EOD = "<|endoftext|>"
SPECIAL_TOKENS = (EOD, "<fim_prefix>", "<fim_middle>", "<fim_suffix>", "<fim_pad>")
SMALLEST_SIZE = len(SPECIAL_TOKENS) + 256 + len(WHITESPACE_RUNS)
_RUN = re.compile("|".join(sorted(WHITESPACE_RUNS, key=len, reverse=True)))


def train_bpe(texts: Iterable[str], size: int) -> Tokenizer:
    """At most `size` ids: the special tokens, the bytes, the merges, then the whitespace runs."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(WHITESPACE_RUNS),
        min_frequency=2,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Encoding takes the runs out first, so a merge that was learned across one would never apply.
    tokenizer.train_from_iterator((_RUN.split(text) for text in texts), trainer)
    tokenizer.add_tokens([AddedToken(run) for run in WHITESPACE_RUNS])
    return tokenizer
