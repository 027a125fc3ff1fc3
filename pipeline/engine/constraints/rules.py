"""A request's banned words, forced words and stops, compiled against a vocabulary.

Requests with the same lists share one `Rules`, and so its automata and its masks.
"""

import weakref
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.engine.constraints.matcher import Matcher
from pipeline.engine.constraints.patterns import Pattern
from pipeline.tokenizer.vocabulary import Vocabulary

_CACHED_MASKS = 128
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
        self._bans = Matcher([_words(lists.banned)] if lists.banned else [])
        self._forces = Matcher([_words(alternatives) for alternatives in lists.forced])
        self._stops = Matcher([[stop] for stop in lists.stops])
        weak = weakref.proxy(self)  # With a cycle, the masks would wait for a full collection.
        self._needs = lru_cache(_CACHED_TAILS)(partial(Rules._need_by_group, weak))
        self._blocked = lru_cache(_CACHED_MASKS)(partial(Rules._find_blocked, weak))
        self._gains = lru_cache(_CACHED_MASKS)(partial(Rules._find_gains, weak))
        self._spell = lru_cache(_CACHED_TAILS)(vocabulary.fewest_tokens)
        self.tail = lru_cache(_CACHED_TAILS)(partial(Rules._find_tail, weak))

    @property
    def states(self) -> int:
        return sum(len(matcher.states) for matcher in (self._bans, self._forces, self._stops))

    def after(self, place: Place, text: bytes) -> Place:
        """The place after `text`, which must agree with what is being healed."""
        new = text[len(place.healing) :]
        return Place(
            place.healing[len(text) :],
            self._bans.feed(place.ban, new),
            self._forces.feed(place.force, new),
            self._stops.feed(place.stop, new),
        )

    def is_banned(self, place: Place) -> bool:
        return bool(self._bans.met[place.ban])

    def is_stopped(self, place: Place) -> bool:
        return bool(self._stops.met[place.stop])

    def is_in_stop(self, place: Place) -> bool:
        return bool(self._stops.states[place.stop].partials)

    def is_forcing(self, place: Place) -> bool:
        """Whether a forced word is missing, or could still be spoiled by what follows it."""
        return bool(self._forces.met[place.force] != self._forces.all_groups)

    def may_end(self, place: Place) -> bool:
        forced = self._forces.met_at_end[place.force] == self._forces.all_groups
        return bool(forced and not self._bans.met_at_end[place.ban])

    def need(self, place: Place) -> int:
        """About how many more tokens the forced words take. 0 if all of them are there."""
        return sum(self._needs(place.force).values())

    def blocked(self, place: Place) -> NDArray[np.bool_]:
        """The tokens that must not come next."""
        if self.is_forcing(place):
            return self._blocked(place)
        return self._blocked(Place(place.healing, place.ban), forcing=False)

    def gains(self, place: Place) -> NDArray[np.int8]:
        """For each token: 1 if it brings the forced words nearer, -1 if it loses ground, else 0."""
        return self._gains(place.force, len(place.healing))

    def _find_blocked(self, place: Place, forcing: bool = True) -> NDArray[np.bool_]:
        vocabulary, skip = self.vocabulary, len(place.healing)

        def met_after_each(matcher: Matcher, state: int) -> NDArray[np.int64]:
            states = matcher.after_each(state, vocabulary, skip)  # This may regrow `met`.
            return matcher.met[states]

        blocked = vocabulary.missing | (met_after_each(self._bans, place.ban) != 0)
        if forcing and self.lists.stops:
            forces = self._forces
            met = forces.met[place.force] | met_after_each(forces, forces.forgetting(place.force))
            too_soon = met != forces.all_groups
            blocked |= too_soon & (met_after_each(self._stops, place.stop) != 0)
        may_end = self.may_end(place) if forcing else not self._bans.met_at_end[place.ban]
        blocked[list(vocabulary.end_ids)] = not may_end
        if place.healing:
            blocked |= ~vocabulary.continuing(place.healing)
        return np.asarray(blocked)

    def _find_gains(self, force: int, skip: int) -> NDArray[np.int8]:
        # From a state with no matches, or each subset of the words would need states of its own.
        forces, met = self._forces, int(self._forces.met[force])
        after = forces.after_each(forces.forgetting(force), self.vocabulary, skip)
        signs = np.zeros(after.max() + 1, np.int8)
        now = sum(self._needs(force).values())
        for state in np.flatnonzero(np.bincount(after)).tolist():
            then = sum(need for group, need in self._needs(state).items() if not met >> group & 1)
            signs[state] = (now > then) - (now < then)
        return signs[after]

    def _need_by_group(self, force: int) -> dict[int, int]:
        needs: dict[int, int] = {}
        for group, ending in self._endings(force, (b"", b" ")):
            if (tokens := self._spell(ending)) is not None:
                needs[group] = min(len(tokens), needs.get(group, len(tokens)))
        return needs

    def _endings(self, force: int, separators: tuple[bytes, ...]) -> list[tuple[int, bytes]]:
        """Texts that may meet each missing group: the rest of a word, or all of one."""
        forces = self._forces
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
            met = int(self._forces.met_at_end[here.force])
            endings = self._endings(here.force, _SEPARATORS)
            # The longest group first: it may hold a shorter one.
            needs = self._needs(here.force)
            group = max(needs, key=needs.__getitem__, default=None)
            choices = [ending for g, ending in endings if g == group] if endings else _SPOILERS
            wanted = met if group is None else met | 1 << group

            best: tuple[int, bytes, Place] | None = None
            for choice in choices:
                added = here.healing + choice
                there, tokens = self.after(here, added), self._spell(added)
                sound = tokens is not None and not (self.is_banned(there) or self.is_stopped(there))
                done = self._forces.met_at_end[there.force] & wanted == wanted
                if tokens and sound and done and (endings or self.may_end(there)):
                    cost = len(tokens) + bool(self._bans.met_at_end[there.ban])
                    if best is None or cost < best[0]:
                        best = cost, added, there
            if best is None:
                return None
            text, here = text + best[1], best[2]
        return self._spell(text)


def _words(words: tuple[str, ...]) -> list[Pattern]:
    return [Pattern(word, whole_word=True) for word in words]
