"""A shortcut for tokenizers like CodeGen's, whose added tokens are runs of spaces or tabs.

fastokens starts afresh after each added token, which is on nearly every line of code, and is four
times faster with none. So each such token's text becomes one marker, and its id is put in later.

The marker is white space that no merge takes. GPT-2's pattern gives it to the white space around
it, and BPE then treats the two sides apart, which is just what they get as separate texts.
"""

import json
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_MARKER, _MARKER_ENTRY = "\v", "\u010b"  # The second is the first in a byte-level vocabulary.
_BETWEEN_TEXTS = b"\xff"  # No UTF-8 holds it.


class Marked(NamedTuple):
    texts: list[str]
    ids: NDArray[np.uint32]  # For each marker, in order.


class SpaceRuns:
    def __init__(self, definition: dict[str, Any], ids: dict[int, list[int]]) -> None:
        self.plain_definition = json.dumps(definition | {"added_tokens": []})
        self.marker_id: int = definition["model"]["vocab"][_MARKER_ENTRY]
        # By byte, then by length.
        self._ids = {byte: np.array([0, 0, *each], np.uint32) for byte, each in ids.items()}

    @classmethod
    def of(cls, text: str) -> "SpaceRuns | None":
        """None unless the shortcut is exact for this tokenizer, with special tokens as text."""
        definition = json.loads(text)
        runs: dict[int, dict[int, int]] = defaultdict(dict)
        added = [token for token in definition["added_tokens"] if not token["special"]]
        for token in added:
            content = token["content"]
            if set(content) not in ({" "}, {"\t"}) or token["normalized"] != added[0]["normalized"]:
                return None
            runs[ord(content[0])][len(content)] = token["id"]
        fits = (
            runs
            and all(sorted(each) == list(range(2, len(each) + 2)) for each in runs.values())
            and all(map(_is_plain, definition["added_tokens"]))
            and _is_like_gpt2(definition)
        )
        ids = {byte: [each[length] for length in sorted(each)] for byte, each in runs.items()}
        return cls(definition, ids) if fits else None

    def mark(self, texts: list[str]) -> Marked:
        joined = bytearray(_BETWEEN_TEXTS).join([b"", *(text.encode() for text in texts), b""])
        data = np.frombuffer(joined, np.uint8)
        keep = np.ones(len(data), np.bool_)
        places = [np.flatnonzero(data == ord(_MARKER))]  # The texts' own stand for themselves.
        ids = [np.full(len(places[0]), self.marker_id, np.uint32)]
        for byte, by_length in self._ids.items():
            if byte not in joined:
                continue
            is_byte = data == byte
            repeats = is_byte[1:] & is_byte[:-1]
            edges = np.flatnonzero(repeats[1:] != repeats[:-1]) + 1
            keep[1:] &= ~repeats
            # A run is cut into the longest tokens from its left. One byte may be left over.
            starts, ends, longest = edges[::2], edges[1::2] + 1, len(by_length) - 1
            counts = (ends - starts + longest - 1) // longest
            nth = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
            starts = np.repeat(starts, counts) + nth * longest
            lengths = np.minimum(np.repeat(ends, counts) - starts, longest)
            keep[starts] = True
            places.append(starts[lengths > 1])
            ids.append(by_length[lengths[lengths > 1]])
        data[everywhere := np.concatenate(places)] = ord(_MARKER)
        pieces = data[keep].tobytes().split(_BETWEEN_TEXTS)[1:-1]
        order = np.argsort(everywhere, kind="stable")
        return Marked([piece.decode() for piece in pieces], np.concatenate(ids)[order])


def _is_plain(token: dict[str, Any]) -> bool:
    hides_spaces = token["special"] and any(map(str.isspace, token["content"]))
    return not (hides_spaces or token["lstrip"] or token["rstrip"] or token["single_word"])


def _is_like_gpt2(definition: dict[str, Any]) -> bool:
    model, cutting = definition["model"], definition["pre_tokenizer"] or {}
    wanted = {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}
    options = ("ignore_merges", "continuing_subword_prefix", "end_of_word_suffix")
    return (
        not definition["normalizer"]
        and wanted.items() <= cutting.items()
        and model["type"] == "BPE"
        and not any(map(model.get, options))
        and [entry for entry in model["vocab"] if _MARKER_ENTRY in entry] == [_MARKER_ENTRY]
    )
