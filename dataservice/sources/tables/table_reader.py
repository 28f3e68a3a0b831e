"""Gives rows, and whole batches, from any table that can fetch its rows by index as Arrow arrays."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.columns import BulkTable
from dataservice.dataset.primitives.failure import Failure
from dataservice.errors import DataLoss, DataServiceError, InvalidArgument
from dataservice.sources.positions import elements_per_read
from dataservice.sources.tables import arrow_types, packed_lists, table_batches
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.table_layout import Layout

_GATHERED_BYTES = 16 << 20
_MAX_GATHERED_ROWS = 1 << 16
_MAX_SLICED_ROWS = 3  # up to which a slice for each row costs less than one `take`


class Fetched(NamedTuple):
    batch: Any
    """The rows that could be read, in the order asked for and in memory of their own. None if there are none."""
    damage: dict[int, str]
    """A message for each other row, by its place among those asked for."""


def is_damage(error: Exception) -> bool:
    """pyarrow reports bad bytes as an OSError too, but one without a number."""
    if isinstance(error, (DataServiceError, MemoryError)):
        return isinstance(error, DataLoss)
    return getattr(error, "errno", None) is None


def validate(batch: Any) -> None:
    """Raises for offsets that point astray and for text that is not UTF-8. Any number or date is taken as it is."""
    batch.validate()
    for array in batch.columns:
        if not (pa.types.is_primitive(array.type) or pa.types.is_decimal(array.type)):
            array.validate(full=True)


def joined(batches: list[Any]) -> Any:
    """One record batch. There must be at least one, and all have one schema."""
    if len(batches) == 1:
        return batches[0]
    table = pa.Table.from_batches(batches).combine_chunks()
    return pa.RecordBatch.from_arrays([column.chunk(0) for column in table.columns], schema=table.schema)


class Gatherer:
    """Collects rows from many record batches. `Table.take` would first join all of those.

    Args:
        rows: Each wanted row's number within its shard. They are sorted by shard, and then by this number.
    """

    def __init__(self, rows: Positions) -> None:
        self._rows = rows
        self._parts: list[Any] = []

    def add(self, pieces: list[Any], edges: Positions, start: int, stop: int) -> None:
        """Takes `rows[start:stop]` from a shard, whose pieces begin at `edges`."""
        rows = self._rows[start:stop]
        if start == stop:
            return
        if len(pieces) == 1:
            self._add_from(pieces[0], rows)
            return
        numbers, within, _ = routing.find(edges, rows)
        starts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
        for first, last in itertools.pairwise([*starts, len(rows)]):
            self._add_from(pieces[numbers[first]], within[first:last])

    def _add_from(self, piece: Any, rows: Positions) -> None:
        if len(rows) > _MAX_SLICED_ROWS:
            self._parts.append(piece.take(arrow_types.indices(rows)))
        else:
            self._parts += [piece.slice(row, 1) for row in rows.tolist()]

    def in_order(self, places: Positions, schema: Any) -> Any:
        """One record batch, given the place that each collected row should have. None if there are no rows."""
        if not self._parts:
            return None
        try:
            together = joined(self._parts)
        except pa.ArrowInvalid:  # only some shards have packed their lists
            together = joined([packed_lists.unpack(part, schema) for part in self._parts])
        return together.take(arrow_types.indices(np.argsort(places)))


class TableReader(BulkTable):
    """A subclass overrides `fetch`.

    Args:
        name: The source's method, for messages.
        layout: The columns and their forms.
        rows: The number of rows.
        size_bytes: About how much memory all rows take.
    """

    def __init__(self, name: str, layout: Layout, rows: int, size_bytes: int) -> None:
        self.name = name
        self.layout = layout
        self.rows = rows
        self._rows_per_read = elements_per_read(rows, size_bytes)
        self._rows_per_gather = min(_MAX_GATHERED_ROWS, _GATHERED_BYTES * rows // max(size_bytes, 1))

    def fetch(self, rows: Positions) -> Fetched:
        raise NotImplementedError

    def read(self, positions: Positions) -> Iterator[Any]:
        step = self._rows_per_read
        groups = (positions[start : start + step] for start in range(0, len(positions), step))
        return itertools.chain.from_iterable(map(self._read_group, groups))

    def _read_group(self, rows: Positions) -> list[Any]:
        batch, damage = self.fetch(rows)
        sound = [] if batch is None else self.layout.rows(batch)
        if not damage:
            return sound
        remaining = iter(sound)
        return [Failure(DataLoss(damage[at]), "") if at in damage else next(remaining) for at in range(len(rows))]

    def makes_batches_of(self, size: int) -> bool:
        """Lists of any lengths can be stacked one at a time."""
        return size > 1 or not self.layout.ragged

    def batches(self, rows: Positions, sizes: Sequence[int]) -> Iterator[Any]:
        edges = [0, *itertools.accumulate(sizes)]
        first = 0
        while first < len(sizes):
            start = edges[first]
            stop = start + self.count_due(rows[start : start + self._rows_per_gather])
            last = max(first + 1, bisect.bisect_right(edges, stop) - 1)
            yield from self._batches_between(rows, edges[first : last + 1])
            first = last

    def count_due(self, rows: Positions) -> int:
        """How many of these rows, from the first on, may be fetched now."""
        return len(rows)

    def _batches_between(self, rows: Positions, edges: list[int]) -> Iterator[Any]:
        """A fault costs only the batch that it lies in."""
        first = edges[0]
        try:
            batch, damage = self.fetch(rows[first : edges[-1]])
        except Exception as error:
            yield from itertools.repeat(Failure(error, f"in {self.name}", final=True), len(edges) - 1)
            return
        if damage:
            place = min(damage)
            outcome: Any = Failure(DataLoss(damage[place]), f"in {self.name}, at sample {rows[first + place]}")
        else:
            try:
                outcome = table_batches.cutter(batch, self.layout)
            except InvalidArgument as error:
                outcome = error
        if callable(outcome):
            for start, stop in itertools.pairwise(edges):
                yield outcome(start - first, stop - first)
        elif len(edges) == 2:
            yield outcome
        else:
            for pair in itertools.pairwise(edges):
                yield from self._batches_between(rows, list(pair))
