"""Cutting shards into units: the pieces of work, retry and resume.

Units follow from the inputs and the settings, never from the number of workers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from pathlib import PurePath
from typing import Any

from pipeline.records.decoding import open_decoded
from pipeline.records.shards import COMPRESSED_SUFFIXES, Shard
from pipeline.storage import fingerprint

_USUAL_COMPRESSION = 4
_OPEN_COST_BYTES = 16 << 10  # What a shard counts for at least, however small it is.


@dataclass(frozen=True)
class Pace:
    """How to size units for one speed of work."""

    bytes_per_second: int  # Of one worker, roughly.
    units: int  # The number to aim for, within the sizes below.
    smallest: int
    largest: int
    # To reach its range of a compressed shard, a worker decodes all that comes before it.
    # That is cheap next to black, and dear next to tokenizing alone.
    most_ranges_per_archive: int

    def unit_bytes(self, total: int) -> int:
        # A power of two, so that editing one input seldom moves the cuts in the others.
        wanted = 1 << max(total // self.units, 1).bit_length() - 1
        return min(max(wanted, self.smallest), self.largest)


PACES = {
    "black": Pace(200_000, 256, 256 << 10, 8 << 20, most_ranges_per_archive=128),
    "none": Pace(10_000_000, 16, 4 << 20, 32 << 20, most_ranges_per_archive=4),
}


@dataclass(frozen=True)
class Span:
    """The lines that start in [start, end) of a decoded shard. No end means the shard's end."""

    shard: Shard
    start: int
    end: int | None
    weight: int  # Decoded bytes, by estimate.


@dataclass(frozen=True)
class Unit:
    name: str  # A fingerprint of the spans and the recipe, which also names the unit's part.
    spans: tuple[Span, ...]

    @property
    def weight(self) -> int:
        return sum(span.weight for span in self.spans)


def make_units(shards: Sequence[Shard], pace: Pace, recipe: Any) -> list[Unit]:
    """Split large shards and group small ones. `recipe` is all else that shapes a part."""
    unit_bytes = pace.unit_bytes(sum(map(_decoded_size, shards)))
    groups: list[list[Span]] = []
    room = 0
    for shard in shards:
        for span in _split(shard, unit_bytes, pace):
            cost = max(span.weight, _OPEN_COST_BYTES)
            if cost > room:
                groups.append([])
                room = unit_bytes
            groups[-1].append(span)
            room -= cost
    return [Unit(fingerprint([recipe, *map(astuple, spans)]), tuple(spans)) for spans in groups]


def _decoded_size(shard: Shard) -> int:
    compressed = PurePath(shard.path).suffix.lower() in COMPRESSED_SUFFIXES
    return shard.size * (_USUAL_COMPRESSION if compressed else 1)


def _split(shard: Shard, unit_bytes: int, pace: Pace) -> Iterator[Span]:
    size = _decoded_size(shard)
    count = max(1, math.ceil(size / unit_bytes))
    if count > pace.most_ranges_per_archive:
        with open_decoded(shard.path) as stream:
            count = count if stream.seekable() else pace.most_ranges_per_archive
    for index in range(count):
        start, end = size * index // count, size * (index + 1) // count
        yield Span(shard, start, end if index < count - 1 else None, end - start)
