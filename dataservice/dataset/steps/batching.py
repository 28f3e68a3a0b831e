"""The steps that group consecutive elements into batches, and take batches apart."""

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataservice._native import loops, routing
from dataservice._native.collate import Collator
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Positions, Reach, static_reach
from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.padding import pad
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.batch_edges import BatchEdges
from dataservice.dataset.steps.mapping import FlatMap
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument

_MAX_ROWS_AHEAD = 1 << 16


class _Begun(NamedTuple):
    """Batches that a BulkTable has been asked for, and that have not all been taken."""

    address: Address
    positions: range
    """Those that are left."""
    batches: Iterator[Any]
    streak: int
    """How many batches before these were read in order."""


class _BegunSlot(list[_Begun]):
    """Holds at most one, which a reader removes while it uses it. It travels empty."""

    def __reduce__(self) -> Any:
        return _BegunSlot, ()


@dataclass(eq=False, kw_only=True, repr=False)
class Batch(Step):
    """`code` is the user's `collate`, if `name` is not empty.

    `carried` holds fields of its `BatchEdges`.
    """

    size: int
    drop_remainder: bool
    name: str = ""

    def __post_init__(self) -> None:
        self.edges = BatchEdges(self.size, *(self.carried or ()))
        super().__post_init__()
        self.weight *= self.size
        self._begun = _BegunSlot()

    @property
    def label(self) -> str:
        options = ", drop_remainder=True" if self.drop_remainder else ""
        if self.name:
            options += f", collate={self.name}"
        return f"batch({self.size}{options})"

    @property
    def has_code(self) -> bool:
        return bool(self.name)

    def _length_from(self, length: int) -> int:
        return self.edges.certain_count(length) if self.drop_remainder else self.edges.count(length)

    def input_length(self, scope: Scope) -> int:
        """ENDLESS until `reach` has come to the end."""
        length = self.input.length if self.indexed else scope.inputs.recall(self, scope.address, ENDLESS)
        assert length is not None
        return length

    def _members(self, positions: Positions, length: int, most: int) -> Positions:
        """The first `most` members of each of these batches."""
        edges = self.edges
        if edges.is_regular(length):
            return routing.members(positions, self.size, edges.lead, most, length)
        ranges = (edges.members(position, length)[:most] for position in positions.tolist())
        return np.fromiter(itertools.chain.from_iterable(ranges), np.int64)

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return self._members(positions, self.input_length(scope), self.size)

    def origins(self, positions: Positions, scope: Scope) -> Positions:
        length = self.input_length(scope) if self.edges.ranks else ENDLESS
        return self.input.origins(self._members(positions, length, 1), scope)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        ready, ended = self.input.reach(self.edges.needed_for(upto), scope)
        if ended:
            scope.inputs.note(self, scope.address, ready)
            return static_reach(self._length_from(ready), upto)
        return Reach(min(self.edges.certain_count(ready), upto), False)

    def _release(self, position: int, scope: Scope) -> None:
        super()._release(position, scope)
        if position == ENDLESS:
            scope.inputs.forget(self, scope.address)

    def _lowest_needed(self, position: int) -> int:
        return self.edges.earliest_start(position)

    def span(self, low: int, high: int) -> tuple[int, int]:
        return self.edges.uncut_start(low), self.edges.uncut_start(high)

    def span_within(self, low: int, high: int, scope: Scope) -> tuple[int, int]:
        length = self.input_length(scope)
        return self.edges.start(low, length), self.edges.start(high, length)

    def _each_members(self, positions: Positions, length: int) -> list[range]:
        edges = self.edges
        if not edges.is_regular(length):
            return [edges.members(position, length) for position in positions.tolist()]
        starts = (positions * self.size + edges.lead).tolist()
        return [range(start, min(start + self.size, length)) for start in starts]

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        collate = self._collate()
        table = self.input.table if collate is None else None
        if isinstance(table, Table) and table.gathers:
            yield from self._gather(table, positions, scope)
            return
        if isinstance(table, BulkTable) and table.makes_batches_of(self.size):
            yield from self._gather_in_bulk(table, positions, scope)
            return
        elements = self.input.read(self.locate(positions, scope), scope)
        for members in self._each_members(positions, self.input_length(scope)):
            if collate is None:
                yield self._stack(elements, members, scope)
            else:
                yield self._call(collate, list(itertools.islice(elements, len(members))), members, scope)

    def _gather(self, table: Table, positions: Positions, scope: Scope) -> Iterator[Any]:
        arena = scope.arena if self.writes_output else None
        rows = self.input.origins(self.locate(positions, scope), scope)
        start = 0
        for members in self._each_members(positions, self.input_length(scope)):
            stop = start + len(members)
            executor_hook.installed().note_sample(rows[start])
            try:
                batch = table.batch(rows[start:stop], arena)
            except Exception as error:
                batch = self.fail(error, [members.start], scope)
            yield batch
            start = stop

    def _gather_in_bulk(self, table: BulkTable, positions: Positions, scope: Scope) -> Iterator[Any]:
        is_in_order = len(positions) == 1 or (len(positions) > 1 and bool((np.diff(positions) == 1).all()))
        if is_in_order and self.indexed:
            batches = self._read_with_later_ones(table, range(positions[0], positions[-1] + 1), scope)
        else:
            batches = self._batches_of(table, positions, scope)
        for position, batch in zip(positions.tolist(), batches, strict=True):
            if isinstance(batch, InvalidArgument):
                yield self.fail(batch, list(self.edges.members(position, self.input_length(scope))), scope)
            else:
                yield batch

    def _batches_of(self, table: BulkTable, positions: Positions, scope: Scope) -> Iterator[Any]:
        rows = self.input.origins(self.locate(positions, scope), scope)
        return table.batches(rows, list(map(len, self._each_members(positions, self.input_length(scope)))))

    def _read_with_later_ones(self, table: BulkTable, wanted: range, scope: Scope) -> Iterator[Any]:
        """A caller that reads batch after batch has later ones gathered along, as many as it has read in order so far.

        A table pays for each shard that a gather touches, and one shuffled batch may touch as many as it has rows.
        """
        assert self.length is not None
        try:
            address, left, batches, streak = self._begun.pop()
        except IndexError:
            address = None
        if address is None or address != scope.address or left.start != wanted.start:
            left = range(wanted.start, wanted.start)
            streak = 0
        for position in wanted:
            if not left:
                ahead = min(streak, _MAX_ROWS_AHEAD // self.size)
                left = range(position, min(wanted.stop + ahead, self.length))
                batches = self._batches_of(table, np.arange(left.start, left.stop), scope)
            batch = next(batches)
            left = range(position + 1, left.stop)
            streak += 1
            has_ended = position + 1 == self.length or (type(batch) is Failure and batch.final)
            if position + 1 == wanted.stop and not has_ended:
                self._begun[:] = [_Begun(scope.address, left, batches, streak)]
            yield batch

    def _collate(self) -> Callable[[list[Any]], Any] | None:
        return self.code if self.name else None

    def _stack(self, elements: Iterator[Any], members: range, scope: Scope) -> Any:
        collator = Collator(len(members), scope.arena if self.writes_output else None)
        try:
            batch = collator.fill(elements, Failure)
        except Exception as error:
            batch = self.fail(error, [members[collator.taken - 1]], scope)
        # The next batch starts after this one's members, whatever became of it.
        if collator.taken < len(members):
            collections.deque(itertools.islice(elements, len(members) - collator.taken), maxlen=0)
        return batch

    def _call(self, collate: Callable[[list[Any]], Any], rows: list[Any], members: range, scope: Scope) -> Any:
        for row in rows:
            if type(row) is Failure:
                return row
        try:
            return loops.call(collate, rows)
        except USER_ERRORS as error:
            return self.fail(error, list(members), scope)


@dataclass(eq=False, kw_only=True, repr=False)
class PaddedBatch(Batch):
    pad_value: Any
    multiple: int

    @property
    def label(self) -> str:
        return f"padded_batch({self.size})"

    def _collate(self) -> Callable[[list[Any]], Any]:
        return lambda rows: pad(rows, self.pad_value, self.multiple)


class Unbatch(FlatMap):
    @property
    def label(self) -> str:
        return "unbatch()"

    @property
    def has_code(self) -> bool:
        return False

    def _expand(self, element: Any) -> Any:
        table = Table(element)
        return map(table.row, range(table.rows))
