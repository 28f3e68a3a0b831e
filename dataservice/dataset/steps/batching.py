"""The steps that group consecutive elements into batches, and take batches apart."""

import collections
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dataservice._native import loops, routing
from dataservice._native.collate import Collator
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.addresses import ENDLESS, Positions, Reach
from dataservice.dataset.primitives.columns import Table
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.padding import pad
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.mapping import FlatMap
from dataservice.dataset.steps.step import Step


@dataclass(eq=False, kw_only=True, repr=False)
class Batch(Step):
    """`code` is the user's `collate`, if `name` is not empty.

    `carried` is the first batch of this size, and the position of its first member.
    """

    size: int
    drop_remainder: bool
    name: str = ""

    def __post_init__(self) -> None:
        self._lead: int = self.carried[1] - self.carried[0] * self.size if self.carried else 0
        super().__post_init__()
        self.weight *= self.size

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
        return self._whole(length) if self.drop_remainder else max(0, divide_up(length - self._lead, self.size))

    def _whole(self, length: int) -> int:
        return max(0, (length - self._lead) // self.size)

    def _input_length(self, scope: Scope) -> int:
        length = self.input.length if self.indexed else scope.inputs.recall(self, scope.address, ENDLESS)
        assert length is not None
        return length

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return routing.members(positions, self.size, self._lead, self.size, self._input_length(scope))

    def origins(self, positions: Positions, scope: Scope) -> Positions:
        return self.input.origins(routing.members(positions, self.size, self._lead, 1, ENDLESS), scope)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        ready, ended = self.input.reach(self._lowest_needed(upto), scope)
        if ended:
            scope.inputs.note(self, scope.address, ready)
        return Reach(self._length_from(ready) if ended else min(self._whole(ready), upto), ended)

    def _release(self, position: int, scope: Scope) -> None:
        super()._release(position, scope)
        if position == ENDLESS:
            scope.inputs.forget(self, scope.address)

    def _lowest_needed(self, position: int) -> int:
        return max(0, position * self.size + self._lead)

    def span(self, low: int, high: int) -> tuple[int, int]:
        return self._lowest_needed(low), self._lowest_needed(high)

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        length = self._input_length(scope)
        collate = self._collate()
        table = self.input.table if collate is None else None
        if table is not None and table.gathers:
            yield from self._gather(table, positions, scope)
            return
        elements = self.input.read(self.locate(positions, scope), scope)
        for position in positions.tolist():
            first = position * self.size + self._lead
            members = range(first, min(first + self.size, length))
            if collate is None:
                yield self._stack(elements, members, scope)
            else:
                yield self._call(collate, list(itertools.islice(elements, len(members))), members, scope)

    def _gather(self, table: Table, positions: Positions, scope: Scope) -> Iterator[Any]:
        length = self._input_length(scope)
        arena = scope.arena if self.writes_output else None
        rows = self.input.origins(self.locate(positions, scope), scope)
        start = 0
        for position in positions.tolist():
            first = position * self.size + self._lead
            stop = start + min(self.size, length - first)
            executor_hook.installed().note_sample(rows[start])
            try:
                batch = table.batch(rows[start:stop], arena)
            except Exception as error:
                batch = self.fail(error, [first], scope)
            yield batch
            start = stop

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
