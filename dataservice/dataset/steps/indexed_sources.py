"""The sources that can give any element by its index."""

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataservice._native import loops
from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.step import Step, finite


@dataclass(eq=False, kw_only=True, repr=False)
class Source(Step):
    size: int

    def _measure(self) -> int:
        return finite(self.size)


@dataclass(eq=False, kw_only=True, repr=False)
class Range(Source):
    start: int = 0
    stride: int = 1

    @property
    def label(self) -> str:
        if (self.start, self.stride) == (0, 1):
            return f"range({self.size})"
        return f"range({self.start}, {self.start + self.size * self.stride}, {self.stride})"

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        if (self.start, self.stride) == (0, 1):
            numbers: list[int] = positions.tolist()
            return iter(numbers)
        return (self.start + self.stride * position for position in positions.tolist())


@dataclass(eq=False, kw_only=True, repr=False)
class FromSequence(Source):
    name: str
    in_bulk: bool

    @property
    def label(self) -> str:
        return f"from_sequence({self.name} of {self.size})"

    @property
    def has_code(self) -> bool:
        return True

    @property
    def reads_ahead(self) -> bool:
        return self.in_bulk

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        if not self.in_bulk:
            return self._read_each(positions, scope)
        groups = [positions.tolist()]
        if executor_hook.installed().one_by_one:
            groups = [[index] for index in positions.tolist()]
        return itertools.chain.from_iterable(self._read_in_bulk(indices, scope) for indices in groups)

    def _read_each(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        def fail(error: BaseException, index: int) -> Failure:
            return self.fail(error, [index], scope)

        get_item = functools.partial(operator.getitem, self.code)
        return loops.Mapped(get_item, (), positions, iter(positions.tolist()), Failure, USER_ERRORS, fail)

    def _read_in_bulk(self, indices: list[int], scope: Scope) -> Iterator[Any]:
        try:
            elements = self._get_items(indices)
        except USER_ERRORS as error:
            if len(indices) == 1:
                elements = [self.fail(error, indices, scope)]
            else:
                elements = self._read_singly(error, indices, scope)
        yield from elements

    def _read_singly(self, error: BaseException, indices: list[int], scope: Scope) -> list[Any]:
        """Finds the culprit. If there is none, the error still must not vanish."""
        elements = []
        found = False
        for index in indices:
            try:
                elements += self._get_items([index])
            except USER_ERRORS as own_error:
                elements.append(self.fail(own_error, [index], scope))
                found = True
        return elements if found else [self.fail(error, indices, scope), *elements[1:]]

    def _get_items(self, indices: list[int]) -> list[Any]:
        returned = loops.call(self.code.__getitems__, list(indices))
        elements = list(returned)
        if isinstance(returned, dict) or len(elements) != len(indices):
            raise TypeError(f"{self.name}.__getitems__ must return a list with one element for each index")
        return elements


class FromArrays(Source):
    @property
    def label(self) -> str:
        return f"from_arrays({self.size} rows)"

    @property
    def has_code(self) -> bool:
        return True

    @property
    def may_draw(self) -> bool:
        return False

    @property
    def table(self) -> Table | BulkTable:
        table: Table | BulkTable = self.code
        return table

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        return self.table.read(positions)
