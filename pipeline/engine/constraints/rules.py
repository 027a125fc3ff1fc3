"""A request's banned words, forced words and stops, and what they say of a text.

Requests with the same lists share one `Rules`, and so its automata.
"""

import weakref
from functools import lru_cache, partial
from typing import NamedTuple

from pipeline.engine.constraints.matcher import Matcher
from pipeline.engine.constraints.patterns import Pattern
from pipeline.tokenizer.vocabulary import Vocabulary

_CACHED_TAILS = 4096
# Tried before a forced word. The last two first spoil a banned word that the text ends in.
_SEPARATORS = (b"", b" ", b"\n", b"\t", b"(", b",", b".", b";", b"_ ", b"0\n")
# These make a banned word part of a longer one. The last ones finish a letter that has begun.
_SPOILERS = (b"_", b"s", b"0", *(byte * n for byte in (b"\x90", b"\xb0") for n in (1, 2, 3)))


class WordLists(NamedTuple):
    banned: tuple[str, ...]
    forced: tuple[tuple[str, ...], ...]
    stops: tuple[Pattern, ...]


class Place(NamedTuple):
    """All about a text that decides what may follow it."""

    healing: bytes = b""  # The bytes of the prompt that are still to be written again.
    ban: int = 0
    force: int = 0
    stop: int = 0


class Rules:
    def __init__(self, lists: WordLists, vocabulary: Vocabulary) -> None:
        self.lists = lists
        self.vocabulary = vocabulary
        self.bans = Matcher([_words(lists.banned)] if lists.banned else [])
        self.forces = Matcher([_words(alternatives) for alternatives in lists.forced])
        self.stops = Matcher([[stop] for stop in lists.stops])
        self._banned_bytes = tuple(self.bans.encoded)
        weak = weakref.proxy(self)  # With a cycle, the automata would wait for a full collection.
        self.needs = lru_cache(_CACHED_TAILS)(partial(Rules._need_by_group, weak))
        self._spell = lru_cache(_CACHED_TAILS)(vocabulary.fewest_tokens)
        self.tail = lru_cache(_CACHED_TAILS)(partial(Rules._find_tail, weak))

    @property
    def states(self) -> int:
        return sum(len(matcher.states) for matcher in (self.bans, self.forces, self.stops))

    def after(self, place: Place, text: bytes) -> Place:
        """The place after `text`, which must agree with what is being healed."""
        new = text[len(place.healing) :]
        return Place(
            place.healing[len(text) :],
            self.bans.feed(place.ban, new),
            self.forces.feed(place.force, new),
            self.stops.feed(place.stop, new),
        )

    def is_banned(self, place: Place) -> bool:
        return bool(self.bans.met[place.ban])

    def is_stopped(self, place: Place) -> bool:
        return bool(self.stops.met[place.stop])

    def is_in_stop(self, place: Place) -> bool:
        return bool(self.stops.states[place.stop].partials)

    def is_forcing(self, place: Place) -> bool:
        """Whether a forced word is missing, or could still be spoiled by what follows it."""
        return bool(self.forces.met[place.force] != self.forces.all_groups)

    def may_end(self, place: Place) -> bool:
        forced = self.forces.met_at_end[place.force] == self.forces.all_groups
        return bool(forced and not self.bans.met_at_end[place.ban])

    def need(self, place: Place) -> int:
        """About how many more tokens the forced words take. 0 if all of them are there."""
        return sum(self.needs(place.force).values())

    def may_end_after_cut(self, text: bytes) -> bool:
        """Whether `text` meets the constraints. It is the start of a text with no banned word."""
        if not self.lists.forced and not text.endswith(self._banned_bytes):
            return True
        return self.may_end(self.after(Place(), text))

    def _need_by_group(self, force: int) -> dict[int, int]:
        needs: dict[int, int] = {}
        for group, ending in self._endings(force, (b"", b" ")):
            if (tokens := self._spell(ending)) is not None:
                needs[group] = min(len(tokens), needs.get(group, len(tokens)))
        return needs

    def _endings(self, force: int, separators: tuple[bytes, ...]) -> list[tuple[int, bytes]]:
        """Texts that may meet each missing group: the rest of a word, or all of one."""
        forces = self.forces
        rests = [(i, forces.encoded[i][done:]) for i, done in sorted(forces.states[force].partials)]
        wholes = [(i, gap + word) for gap in separators for i, word in enumerate(forces.encoded)]
        met = int(forces.met_at_end[force])
        endings = [(forces.group_of[index], text) for index, text in rests + wholes]
        return [(group, text) for group, text in endings if not met >> group & 1]

    def _find_tail(self, place: Place) -> tuple[int, ...] | None:
        """A few tokens after which the text may end, with no ban or stop met on the way."""
        text = b""
        here = place
        while not self.may_end(here):
            met = int(self.forces.met_at_end[here.force])
            endings = self._endings(here.force, _SEPARATORS)
            # The longest group first: it may hold a shorter one.
            needs = self.needs(here.force)
            group = max(needs, key=needs.__getitem__, default=None)
            choices = [ending for g, ending in endings if g == group] if endings else _SPOILERS
            wanted = met if group is None else met | 1 << group

            best: tuple[int, bytes, Place] | None = None
            for choice in choices:
                added = here.healing + choice
                there, tokens = self.after(here, added), self._spell(added)
                sound = tokens is not None and not (self.is_banned(there) or self.is_stopped(there))
                done = self.forces.met_at_end[there.force] & wanted == wanted
                if tokens and sound and done and (endings or self.may_end(there)):
                    cost = len(tokens) + bool(self.bans.met_at_end[there.ban])
                    if best is None or cost < best[0]:
                        best = cost, added, there
            if best is None:
                return None
            text, here = text + best[1], best[2]
        return self._spell(text)


def _words(words: tuple[str, ...]) -> list[Pattern]:
    return [Pattern(word, whole_word=True) for word in words]
