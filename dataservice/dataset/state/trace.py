"""What the splits of a stream gave, as numbers: enough to find any position in it again."""

import array
import bisect
import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from dataservice._native.link import crc32c
from dataservice.dataset.primitives.addresses import Address, Passes

ROW = 8
"""The bytes for each split in a table of sizes."""


def size_row(origins: Sequence[int]) -> bytes:
    """What `Frame.sizes` holds for a split with these source indices."""
    return struct.pack("<II", len(origins), crc32c(array.array("q", origins).tobytes()) if origins else 0)


def counts_of(sizes: bytes) -> Sequence[int]:
    return memoryview(sizes).cast("I")[::2]


class Record(NamedTuple):
    """Consecutive splits of a stream."""

    address: Address
    reader: Address | None
    """The stream that reads it."""
    passes: Passes
    first_split: int
    start: int
    sizes: bytes = b""
    skips: Sequence[tuple[int, int]] = ()
    """The split and the step of each."""
    ended: bool = False
    failed: bool = False


class Trace:
    """The splits from `first` on."""

    def __init__(self, record: Record) -> None:
        self.address, self.reader, self.passes = record[:3]
        self.first = record.first_split
        self._edges = array.array("q", [record.start])
        self._sizes = bytearray()
        self.skips: list[tuple[int, int]] = []
        self.ended = self.failed = False

    @property
    def stop(self) -> int:
        return self.first + len(self._edges) - 1

    @property
    def known(self) -> int:
        return self._edges[-1]

    def start_of(self, split: int) -> int:
        return self._edges[split - self.first]

    def edge_from(self, position: int, lowest: int) -> int:
        """The first split, from `lowest` on, that starts at the position or after it."""
        return self.first + bisect.bisect_left(self._edges, position, lowest - self.first)

    def sizes(self, first: int, stop: int) -> bytes:
        return bytes(self._sizes[(first - self.first) * ROW : (stop - self.first) * ROW])

    def add(self, record: Record) -> int | None:
        """Splits that it has are replaced if they differ, with all after them. Returns the first such."""
        first = record.first_split
        start = record.start
        sizes = record.sizes
        differing = None
        stop = first + len(sizes) // ROW
        if stop < self.first:
            return None
        if first < self.first:
            passed = (self.first - first) * ROW
            first = self.first
            start = start + sum(counts_of(sizes[:passed]))
            sizes = sizes[passed:]
        if first > self.stop or start != self.start_of(first):
            differing = first
            self.first, self._edges, self._sizes, self.skips = first, array.array("q", [start]), bytearray(), []
        same = 0
        held = self.sizes(first, stop)
        while same < len(held) and held[same : same + ROW] == sizes[same : same + ROW]:
            same += ROW
        split = first + same // ROW
        if split < stop or ((record.ended or record.failed) and stop < self.stop) or differing is not None:
            differing = split if split < self.stop else differing
            edges = array.array("q", itertools.accumulate(counts_of(sizes[same:]), initial=self.start_of(split)))
            # In one step, since a signal handler may ask for a cursor.
            self._edges[split - self.first :], self._sizes[(split - self.first) * ROW :] = edges, sizes[same:]
            self.skips[bisect.bisect_left(self.skips, (split, 0)) :] = sorted(
                one for one in record.skips if one[0] >= split
            )
            self.ended = self.failed = False
        if stop == self.stop:
            self.ended |= record.ended
            self.failed |= record.failed
        return differing

    def forget_below(self, split: int) -> None:
        count = min(split, self.stop) - self.first
        if count > 0:
            self.first += count
            del self._edges[:count], self._sizes[: count * ROW]
            del self.skips[: bisect.bisect_left(self.skips, (self.first, 0))]

    def record(self) -> Record:
        sizes = bytes(self._sizes)
        skips = list(self.skips)
        return Record(
            self.address, self.reader, self.passes, self.first, self._edges[0], sizes, skips, self.ended, self.failed
        )
