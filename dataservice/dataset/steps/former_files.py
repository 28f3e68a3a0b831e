"""Shows a source's reader without the files that were added after a state was saved.

A *part* is what a source numbers between its edges, or as its shards: a file, a row group, or a stretch of tokens.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.columns import BulkTable
from dataservice.dataset.steps.files import ShardWindow
from dataservice.dataset.steps.index import IndexStep


class Gaps:
    """Converts between today's numbers of records or parts, and the former numbers, which pass over the added ones.

    Args:
        edges: Where runs of added ones start and stop, in turn, in today's numbers.
    """

    def __init__(self, edges: Sequence[int]) -> None:
        self.edges = list(edges)
        self._starts = np.array(edges[::2], np.int64)
        self._stops = np.array(edges[1::2], np.int64)
        self._added_before = np.concatenate([[0], np.cumsum(self._stops - self._starts)]).astype(np.int64)
        self._former_starts = self._starts - self._added_before[:-1]
        self.total = int(self._added_before[-1])

    def today(self, former: Any) -> Any:
        """For a number, or an array of them."""
        return former + self._added_before[self._former_starts.searchsorted(former, "right")]

    def former_edges(self, edges: Sequence[int]) -> list[int]:
        """For the edges of runs. A run of only added ones becomes empty."""
        today = np.array(edges, np.int64)
        begun = self._starts.searchsorted(today, "right")
        still_ahead = np.maximum(0, np.concatenate([[0], self._stops])[begun] - today)
        return list((today - self._added_before[begun] + still_ahead).tolist())

    def edges_today(self, edges: Sequence[int]) -> list[int]:
        """For the edges of former runs. A run is divided where added ones now lie within it."""
        found = []
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            within = self._former_starts[(start < self._former_starts) & (self._former_starts < stop)]
            for first, end in itertools.pairwise(sorted({start, stop, *within.tolist()})):
                found += [int(self.today(first)), int(self.today(end - 1)) + 1]
        return found


class InOnePart(IndexStep):
    """Takes the place of `InterleaveIndexedFiles` where the source had one part, and so had no such step."""

    @property
    def label(self) -> str:
        return self.input.label


class _FormerTable(BulkTable):
    def __init__(self, table: BulkTable, records: Gaps) -> None:
        self._table = table
        self._records = records
        self.rows = table.rows - records.total

    def read(self, positions: Positions) -> Iterator[Any]:
        return self._table.read(self._records.today(positions))

    def makes_batches_of(self, size: int) -> bool:
        return self._table.makes_batches_of(size)

    def batches(self, rows: Positions, sizes: Sequence[int]) -> Iterator[Any]:
        return self._table.batches(self._records.today(rows), sizes)


class FormerIndexed:
    """An IndexedReader of the former files."""

    def __init__(self, reader: Any, parts: Gaps, records: Gaps) -> None:
        self._reader = reader
        self._parts = parts
        self._records = records
        self.files = reader.files
        self.size = reader.size - records.total
        self.may_fetch_ahead = getattr(reader, "may_fetch_ahead", False)
        table = getattr(reader, "table", None)
        self.table = _FormerTable(table, records) if isinstance(table, BulkTable) else None
        self.edges: Positions | None = None
        if reader.edges is not None:
            kept = parts.today(np.arange(len(reader.edges) - 1 - parts.total))
            self.edges = np.concatenate([[0], np.cumsum(np.diff(reader.edges)[kept])]).astype(np.int64)

    def read(self, positions: Positions) -> Iterator[Any]:
        elements: Iterator[Any] = self._reader.read(self._records.today(positions))
        return elements

    def path_of(self, position: int) -> str:
        return str(self._reader.path_of(int(self._records.today(position))))

    @property
    def fetches_ahead(self) -> bool:
        return bool(getattr(self._reader, "fetches_ahead", False))

    def expect(self, positions: Positions, is_due: bool) -> None:
        self._reader.expect(self._records.today(positions), is_due)

    def expect_shards(self, window: ShardWindow) -> None:
        today = window._replace(
            shards=[int(self._parts.today(shard)) for shard in window.shards],
            following=[int(self._parts.today(shard)) for shard in window.following],
            positions=lambda: self._records.today(window.positions()),
        )
        self._reader.expect_shards(today)


class FormerStream:
    """A StreamReader of the former files."""

    def __init__(self, reader: Any, parts: Gaps) -> None:
        self._reader = reader
        self._parts = parts
        self.files = reader.files
        self.shards = reader.shards - parts.total

    def _today(self, shard: int) -> int:
        return int(self._parts.today(shard))

    def read(self, shard: int) -> Generator[Any, None, None]:
        records: Generator[Any, None, None] = self._reader.read(self._today(shard))
        return records

    def path_of(self, shard: int) -> str:
        return str(self._reader.path_of(self._today(shard)))

    def read_from(self, shard: int, first: int) -> Any:
        return self._reader.read_from(self._today(shard), first) if hasattr(self._reader, "read_from") else None

    def records_before(self, shard: int) -> Any:
        return self._reader.records_before(self._today(shard)) if hasattr(self._reader, "records_before") else None

    def expect_shards(self, shards: list[int], open_shards: int) -> None:
        if hasattr(self._reader, "expect_shards"):
            self._reader.expect_shards(list(map(self._today, shards)), open_shards)
