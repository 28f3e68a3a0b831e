"""Mixes indexed files before a window shuffle, in the order that a stream of the same files has.

A stream keeps several files open, one in each *lane*. It takes one record from each lane in turn, and a lane whose
file ends goes on with the next file. The lengths of indexed files are known, so that order is arithmetic here.
Every position can be read by itself, which keeps `len()`, `dataset[i]` and a resume without replay.
"""

import functools
import heapq
from dataclasses import dataclass

import numpy as np

from dataservice._native.keys import permute
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.index import IndexStep, order_key
from dataservice.dataset.steps.shards import SHUFFLED_LANES

_KEPT_ORDERS = 4  # an epoch, the next one, and the passes of a `repeat` around them


class FileOrder:
    """One order of the files. `edges` has each file's first position, and the end of the last."""

    def __init__(self, edges: Positions, key: int) -> None:
        count = len(edges) - 1
        files = permute(np.arange(count, dtype=np.int64), count, count, key)
        lengths = np.diff(edges)[files]
        lane_of_file, lane_lengths = _deal(lengths.tolist())

        # The lanes are laid end to end, so that one search finds the file of any record.
        by_lane = np.argsort(lane_of_file, kind="stable")
        self._file_starts = np.cumsum(lengths[by_lane]) - lengths[by_lane]
        self._source_starts = edges[files[by_lane]]
        lane_starts = np.cumsum(lane_lengths) - lane_lengths

        # Within a phase, the same lanes take turns. A phase ends when one of them has no file left.
        first_rounds = np.unique([0, *lane_lengths])[:-1]
        self._phase_starts = np.minimum.outer(first_rounds, lane_lengths).sum(axis=1)
        self._widths = np.zeros(len(first_rounds), np.int64)
        self._first_records = np.zeros((len(first_rounds), len(lane_lengths)), np.int64)
        for phase, first_round in enumerate(first_rounds):
            running = lane_starts[lane_lengths > first_round]
            self._widths[phase] = len(running)
            self._first_records[phase, : len(running)] = running + first_round

    def locate(self, positions: Positions) -> Positions:
        phases = self._phase_starts.searchsorted(positions, "right") - 1
        rounds, turns = np.divmod(positions - self._phase_starts[phases], self._widths[phases])
        records = self._first_records[phases, turns] + rounds
        files = self._file_starts.searchsorted(records, "right") - 1
        located: Positions = self._source_starts[files] + records - self._file_starts[files]
        return located


def _deal(lengths: list[int]) -> tuple[list[int], Positions]:
    """Gives each file to the lane that runs out first. Returns each file's lane, and each lane's length."""
    ends = [(length, lane) for lane, length in enumerate(lengths[:SHUFFLED_LANES])]
    lane_of_file = list(range(len(ends)))
    heapq.heapify(ends)
    for length in lengths[SHUFFLED_LANES:]:
        end, lane = ends[0]
        lane_of_file.append(lane)
        heapq.heapreplace(ends, (end + length, lane))
    ends.sort(key=lambda entry: entry[1])
    return lane_of_file, np.array([end for end, _ in ends], np.int64)


@dataclass(eq=False, kw_only=True, repr=False)
class InterleaveIndexedFiles(IndexStep):
    """`code` is the edges of the files, as positions of its input."""

    files: int
    seed: int | None
    reshuffle: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._order = functools.lru_cache(_KEPT_ORDERS)(functools.partial(FileOrder, self.code))

    @property
    def label(self) -> str:
        return f"interleave({min(self.files, SHUFFLED_LANES)} at a time, shuffled)"

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        key = order_key(seeding.SHARD_ORDER, 0, self.seed, self.reshuffle, scope.address)
        return self._order(key).locate(positions)
