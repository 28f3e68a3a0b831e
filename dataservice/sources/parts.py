"""The base of indexed readers whose shards are smaller than their files."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import MAX_SHARDS
from dataservice.sources.files import Files
from dataservice.sources.positions import CountedFiles


class ShardedParts(CountedFiles):
    """A part is what a format numbers its rows in, such as one HDF5 file or one Zarr group.

    Each part is cut into shards of `shard_rows` rows, which are what `shuffle(shards=n)` permutes.
    """

    def __init__(self, files: Files, counts: Sequence[int], shard_rows: Sequence[int]) -> None:
        lengths = np.array(counts, np.int64)
        steps = np.array(shard_rows, np.int64)
        while (shards := np.maximum(1, -(-lengths // steps))).sum() > max(MAX_SHARDS, len(lengths)):
            steps *= 2
        self._parts = np.repeat(np.arange(len(lengths)), shards)
        first_shards = np.cumsum(shards) - shards
        self._first_rows = (np.arange(len(self._parts)) - first_shards[self._parts]) * steps[self._parts]
        shard_counts = np.minimum(steps[self._parts], lengths[self._parts] - self._first_rows)
        super().__init__(files, shard_counts.tolist())

    @property
    def file_of_parts(self) -> Positions:
        """For each shard, the number of its part."""
        return self._parts

    def read_rows(self, part: int, rows: Positions) -> Iterator[Any]:
        raise NotImplementedError

    def name_of(self, part: int) -> str:
        raise NotImplementedError

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        """`number` is that of a shard."""
        return self.read_rows(int(self._parts[number]), rows + self._first_rows[number])

    def rows_of_shard(self, shard: int) -> tuple[int, range]:
        """The shard's part, and its rows there."""
        first = int(self._first_rows[shard])
        return int(self._parts[shard]), range(first, first + int(self.edges[shard + 1] - self.edges[shard]))

    def locate(self, positions: Positions) -> tuple[Positions, Positions]:
        """Each position's part, and its row there."""
        shards = self.edges.searchsorted(positions, "right") - 1
        return self._parts[shards], positions - self.edges[shards] + self._first_rows[shards]

    def path_of(self, position: int) -> str:
        parts, _ = self.locate(np.array([position]))
        return self.name_of(int(parts[0]))
