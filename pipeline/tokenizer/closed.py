"""Closed vocabularies: a fixed list of characters and symbols, and nothing else."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from pipeline.errors import InputError

ROLES = {"sep_token": "[SEP]", "pad_token": "[PAD]", "cls_token": "[CLS]", "mask_token": "[MASK]"}
_ABSENT = "\0no unknown token"  # tokenizers fails on an unknown character if this is not an entry.


def build_closed(characters: str, symbols: Sequence[str]) -> Tokenizer:
    """Ids go to the characters, the symbols and the four `ROLES`, in that order."""
    entries = [*characters, *symbols, *ROLES.values()]
    vocab = {entry: token for token, entry in enumerate(entries)}
    for token, entry in enumerate(entries):
        if not entry or vocab[entry] != token:
            raise InputError(f"the vocabulary's entry {entry!r} is empty, or is there twice")
    tokenizer = Tokenizer(models.WordLevel(vocab, _ABSENT))
    steps = [pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")]
    if skipped := "".join(space for space in " \t\r\n" if space not in characters):
        steps.insert(0, pre_tokenizers.Split(Regex(f"[{skipped}]+"), "removed"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_tokens([AddedToken(symbol, normalized=False) for symbol in symbols])
    tokenizer.add_special_tokens(list(ROLES.values()))
    return tokenizer


def is_closed(tokenizer: Tokenizer) -> bool:
    return isinstance(tokenizer.model, models.WordLevel) and tokenizer.model.unk_token == _ABSENT


def unknown_character(tokenizer: Tokenizer, text: str) -> str | None:
    """A message about the first character that a closed vocabulary lacks. tokenizers gives none."""
    known = _known_text(tuple(sorted(tokenizer.get_vocab()))).match(text)
    if not known or (at := known.end()) == len(text):
        return None
    return f"the character {text[at]!r} at position {at + 1} is not in the vocabulary"


def explain_failure(tokenizer: Tokenizer, text: str, error: Exception) -> str:
    unknown = unknown_character(tokenizer, text) if is_closed(tokenizer) else None
    return unknown or f"the tokenizer fails on this text ({error})"


@lru_cache(maxsize=4)
def _known_text(entries: tuple[str, ...]) -> re.Pattern[str]:
    longest_first = sorted(entries, key=len, reverse=True)
    return re.compile(f"(?:{'|'.join(map(re.escape, longest_first))}|[ \t\r\n])*+")
