"""Reads positions that run through several files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.sources.cache.planner import Planned
from dataservice.sources.files import Files

_GROUP_BYTES = 4 << 20
_MAX_GROUP = 1024


class CountedFiles(Planned):
    """An IndexedReader that opens each file once for a group of positions, and holds none open between groups."""

    def __init__(self, files: Files, counts: Sequence[int]) -> None:
        self.files = files
        self.edges = np.cumsum([0, *counts], dtype=np.int64)
        self.size = int(self.edges[-1])
        self._group = elements_per_read(self.size, int(files.sizes.sum()))

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        raise NotImplementedError

    def read(self, positions: Positions) -> Iterator[Any]:
        groups = (positions[start : start + self._group] for start in range(0, len(positions), self._group))
        return itertools.chain.from_iterable(map(self._read_group, groups))

    def _read_group(self, group: Positions) -> Iterator[Any]:
        numbers, rows, _ = routing.find(self.edges, group)
        readers = {number: self.read_file(number, rows[places]) for number, places in routing.groups(numbers)}
        return readers.popitem()[1] if len(readers) == 1 else map(next, map(readers.__getitem__, numbers.tolist()))

    def path_of(self, position: int) -> str:
        return self.files[int(self.edges.searchsorted(position, "right")) - 1].name


def elements_per_read(elements: int, size: int) -> int:
    """For that many elements in `size` bytes."""
    return max(1, min(_MAX_GROUP, _GROUP_BYTES * elements // max(size, 1)))


def are_consecutive(rows: Positions) -> bool:
    return int(rows[-1] - rows[0]) == len(rows) - 1 and (len(rows) < 3 or bool((rows[1:] - rows[:-1] == 1).all()))
