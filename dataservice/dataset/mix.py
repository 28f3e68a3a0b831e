"""The step that takes from several datasets in proportion to their weights."""

import functools
from dataclasses import dataclass

from dataservice._native.schedule import Schedule
from dataservice.dataset.merge import Merge, Segment
from dataservice.dataset.scope import ENDLESS, Address


@dataclass(eq=False, kw_only=True, repr=False)
class Mix(Merge):
    """`carried` has "first", a position with each member's offset there, and "phases", as in `phases`."""

    names: list[str]
    weights: list[int]
    until_last: bool
    named: bool = False

    def __post_init__(self) -> None:
        self._schedule = functools.lru_cache(maxsize=8)(Schedule)
        self.shares = dict(zip(self.names, self.weights, strict=True))
        self.phases: list[tuple[int, dict[str, int]]] = self.carried["phases"] if self.carried else [(0, self.shares)]
        """From which position on which weights hold."""
        super().__post_init__()

    @property
    def label(self) -> str:
        total = sum(self.weights)
        return f"mix({', '.join(f'{name}: {weight / total:.3g}' for name, weight in self.shares.items())})"

    def _weights_at(self, position: int) -> dict[str, int]:
        return next(weights for start, weights in reversed(self.phases) if start <= position)

    def _pattern(self, start: int, lanes: list[int]) -> Schedule:
        if not self.carried:
            return self._schedule(tuple(self.weights[lane] for lane in lanes))
        weights = self._weights_at(start)
        return self._schedule(tuple(weights[self.names[lane]] for lane in lanes))

    def _next_change(self, start: int) -> int:
        return next((begins for begins, _ in self.phases if begins > start), ENDLESS)

    def _changed(self, ended: Segment) -> Segment:
        start, lanes, offsets, _ = ended
        before, reached = self._weights_at(start - 1), {self.names[n]: at for n, at in zip(lanes, offsets, strict=True)}
        going_on = (name for name in self._weights_at(start) if name in reached or name not in before)
        return self.segment(start, {name: reached.get(name, 0) for name in going_on})

    def segment(self, start: int, offsets: dict[str, int]) -> Segment:
        return Segment(start, list(map(self.names.index, offsets)), list(offsets.values()), len(self.inputs))

    def _measure(self) -> int | None:
        if self.until_last and not self.indexed and any(step.length == ENDLESS for step in self.inputs):
            return ENDLESS
        return super()._measure()

    def _first(self, address: Address) -> Segment:
        count = len(self.inputs)
        return (
            self.segment(*self.carried["first"]) if self.carried else Segment(0, list(range(count)), [0] * count, count)
        )

    def _after(self, ended: Segment, slot: int, address: Address) -> Segment:
        start, lanes, offsets, opened = ended
        if not self.until_last:
            return Segment(start, [], [], opened)
        return Segment(start, lanes[:slot] + lanes[slot + 1 :], offsets[:slot] + offsets[slot + 1 :], opened)
