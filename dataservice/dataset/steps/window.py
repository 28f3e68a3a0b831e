"""The step that stacks windows of consecutive elements, which may overlap."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataservice import nest, tensors
from dataservice._native.collate import Collator
from dataservice.dataset.primitives.addresses import ENDLESS, Positions, Reach
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import own_steps
from dataservice.dataset.steps.step import Step


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.clone() if tensors.is_tensor(leaf) else leaf


def _repeated(members: list[int], elements: Iterator[Any]) -> Iterator[Any]:
    """The element of each member. `elements` gives each only once, in the order of their first use."""
    uses_left = collections.Counter(members)
    kept: dict[int, Any] = {}
    for member in members:
        uses_left[member] -= 1
        if member in kept:
            yield kept[member] if uses_left[member] else kept.pop(member)
            continue
        element = next(elements)
        if uses_left[member]:  # a copy, since user code may fill the same buffer for the next element
            kept[member] = element if type(element) is Failure else nest.map_leaves(_copy_leaf, element)
        yield element


@dataclass(eq=False, kw_only=True, repr=False)
class Window(Step):
    """Window `n` holds the `size` elements from `n * shift` on. Only whole windows count."""

    size: int
    shift: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight *= self.shift

    @property
    def label(self) -> str:
        return f"window({self.size}, shift={self.shift})"

    @property
    def reads_ahead(self) -> bool:
        """The windows of one read share their elements. Those that are drawn must not be shared between splits."""
        return self.shift < self.size and any(step.may_draw for step in own_steps(self.input))

    def _length_from(self, length: int) -> int:
        return max(0, (length - self.size) // self.shift + 1)

    def _end_of(self, windows: int) -> int:
        """How many elements it takes to fill that many windows."""
        return min((windows - 1) * self.shift + self.size, ENDLESS) if windows else 0

    def _members(self, positions: Positions) -> Positions:
        return (positions[:, None] * self.shift + np.arange(self.size)).ravel()

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        """Each member once, in the order of their first use."""
        members = self._members(positions)
        first_uses = np.unique(members, return_index=True)[1]
        return members[np.sort(first_uses)]

    def origins(self, positions: Positions, scope: Scope) -> Positions:
        return self.input.origins(positions * self.shift, scope)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        ready, ended = self.input.reach(self._end_of(upto), scope)
        return Reach(self._length_from(ready), ended)

    def _lowest_needed(self, position: int) -> int:
        return position * self.shift

    def span(self, low: int, high: int) -> tuple[int, int]:
        return min(low * self.shift, self._end_of(low)), self._end_of(high)

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        elements = _repeated(self._members(positions).tolist(), self.input.read(self.locate(positions, scope), scope))
        for position in positions.tolist():
            collator = Collator(self.size, scope.arena if self.writes_output else None)
            try:
                window = collator.fill(elements, Failure)
            except Exception as error:
                window = self.fail(error, [position], scope)
            for _ in range(self.size - collator.taken):  # the next window's members follow this one's
                next(elements)
            yield window
