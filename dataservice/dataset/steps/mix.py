"""The step that takes from several datasets in proportion to their weights."""

import bisect
import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataservice._native.schedule import Schedule
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Positions
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.merge import Merge, Segment
from dataservice.dataset.steps.step import finite


class _PackedSegment(NamedTuple):
    """A Segment in arrays. A mix has as many segments as members, and each lists the members that are left."""

    start: int
    lanes: Positions
    offsets: Positions


class _KnownSegments:
    """The segments of a mix whose members' lengths are known. Each is worked out when it is first needed."""

    def __init__(self, weights: list[int], lengths: list[int], until_last: bool) -> None:
        self._weights = np.array(weights, np.int64)
        self._lengths = np.array(lengths, np.int64)
        self._until_last = until_last
        lanes = np.arange(len(weights), dtype=np.int64)
        self._segments = [_PackedSegment(0, lanes, np.zeros_like(lanes))]

    def length(self) -> int:
        lengths = self._lengths.tolist()
        length = sum(lengths) if self._until_last else self._after(self._segments[0]).start
        return min(length, ENDLESS) if ENDLESS in lengths else finite(length)

    def around(self, low: int, high: int) -> list[Segment]:
        while True:
            count = len(self._segments)
            last = self._segments[count - 1]
            if last.start > high or not len(last.lanes):
                break
            # Another thread may be saving a state, and add the same segment meanwhile.
            self._segments[count : count + 1] = [self._after(last)]
        first, stop = (bisect.bisect_right(self._segments, at, key=lambda one: one.start) for at in (low, high))
        return [
            Segment(start, lanes.tolist(), offsets.tolist(), len(self._weights))
            for start, lanes, offsets in self._segments[max(0, first - 1) : stop]
        ]

    def _after(self, segment: _PackedSegment) -> _PackedSegment:
        start, lanes, offsets = segment
        schedule = Schedule(self._weights[lanes])
        taken, slot = schedule.first_shortage(self._lengths[lanes] - offsets)
        if not self._until_last or start + taken >= ENDLESS:
            return _PackedSegment(min(start + taken, ENDLESS), lanes[:0], offsets[:0])
        moved = offsets + schedule.counts(taken)
        return _PackedSegment(start + taken, np.delete(lanes, slot), np.delete(moved, slot))


@dataclass(eq=False, kw_only=True, repr=False)
class Mix(Merge):
    """`carried` has "first", a position with each member's offset there, and "phases", as in `phases`."""

    names: list[str]
    weights: list[int]
    until_last: bool
    named: bool = False
    schedule: list[Any] | None = None
    """Later positions in ascending order, each with the weights from there on. Any weight may be 0."""

    added_later = ("schedule",)

    def __post_init__(self) -> None:
        self._schedule = functools.lru_cache(maxsize=8)(Schedule)
        self.shares = self._shares_of(self.weights)
        planned = [(start, self._shares_of(weights)) for start, weights in [(0, self.weights), *(self.schedule or ())]]
        self.phases: list[tuple[int, dict[str, int]]] = self.carried["phases"] if self.carried else planned
        """From which position on which weights hold."""
        self._is_plain = not (self.carried or self.schedule) and all(self.weights)
        self._lane_of = {name: lane for lane, name in enumerate(self.names)}
        self._known_segments: _KnownSegments | None = None
        super().__post_init__()

    def _shares_of(self, weights: list[int]) -> dict[str, int]:
        return {name: weight for name, weight in zip(self.names, weights, strict=True) if weight}

    @property
    def may_change(self) -> bool:
        """Whether a resume or `set_weights` may give it other weights."""
        return self.named and not self.schedule

    @property
    def label(self) -> str:
        total = sum(self.weights)
        shares = ", ".join(f"{name}: {weight / total:.3g}" for name, weight in self.shares.items())
        return f"mix({shares}, on a schedule)" if self.schedule else f"mix({shares})"

    def _weights_at(self, position: int) -> dict[str, int]:
        return next(weights for start, weights in reversed(self.phases) if start <= position)

    def _pattern(self, start: int, lanes: list[int]) -> Schedule:
        if self._is_plain:
            return self._schedule(tuple(self.weights[lane] for lane in lanes))
        weights = self._weights_at(start)
        return self._schedule(tuple(weights[self.names[lane]] for lane in lanes))

    def _next_change(self, start: int) -> int:
        return next((begins for begins, _ in self.phases if begins > start), ENDLESS)

    def _changed(self, ended: Segment) -> Segment:
        start, lanes, offsets, _ = ended
        before = self._weights_at(start - 1)
        reached = {self.names[n]: at for n, at in zip(lanes, offsets, strict=True)}
        going_on = (name for name in self._weights_at(start) if name in reached or name not in before)
        return self.segment(start, {name: reached.get(name, 0) for name in going_on})

    def segment(self, start: int, offsets: dict[str, int]) -> Segment:
        return Segment(start, [self._lane_of[name] for name in offsets], list(offsets.values()), len(self.inputs))

    def _measure(self) -> int | None:
        lasting = (self.inputs[self._lane_of[name]] for name in self.phases[-1][1])
        if self.until_last and not self.indexed and any(step.length == ENDLESS for step in lasting):
            return ENDLESS
        return super()._measure()

    def _length_of(self, lengths: list[int]) -> int:
        if not self._is_plain:  # the weights change on the way
            return super()._length_of(lengths)
        self._known_segments = _KnownSegments(self.weights, lengths, self.until_last)
        return self._known_segments.length()

    def segments_around(self, low: int, high: int, scope: Scope) -> list[Segment]:
        if self.indexed and self._known_segments is not None:
            return self._known_segments.around(low, high)
        return super().segments_around(low, high, scope)

    def _first(self, address: Address) -> Segment:
        if self.carried:
            return self.segment(*self.carried["first"])
        lanes = [lane for lane, weight in enumerate(self.weights) if weight]
        return Segment(0, lanes, [0] * len(lanes), len(self.inputs))

    def _after(self, ended: Segment, slot: int, address: Address) -> Segment:
        start, lanes, offsets, opened = ended
        if not self.until_last:
            return Segment(start, [], [], opened)
        return Segment(start, lanes[:slot] + lanes[slot + 1 :], offsets[:slot] + offsets[slot + 1 :], opened)
