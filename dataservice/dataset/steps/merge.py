"""The steps that fill their positions from several lanes: `concatenate`, `repeat`, and the base of `mix`.

Between two moments at which a lane runs out, the same lanes take turns in a fixed pattern. Such a stretch is a
segment. Where the lanes' lengths are known, so are all segments; otherwise they are found as the work goes.
"""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataservice._native import routing
from dataservice._native.keys import derive
from dataservice._native.schedule import Schedule
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Positions, Reach, static_reach
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.index import IndexStep, divide_up
from dataservice.dataset.steps.step import Need, Step, finite

_MAX_LANES_AHEAD = 64
AHEAD = "ahead"


class Segment(NamedTuple):
    start: int
    lanes: list[int]
    """Empty once the step has ended."""
    offsets: list[int]
    """Each lane's position at `start`."""
    opened: int
    """How many lanes have been opened so far."""


class RoundRobin(NamedTuple):
    """A Schedule for equal weights."""

    lanes: int

    def choose(self, positions: Positions) -> tuple[Positions, Positions]:
        ranks, slots = np.divmod(positions, self.lanes)
        return slots, ranks

    def counts(self, position: int) -> list[int]:
        return [divide_up(position - slot, self.lanes) for slot in range(self.lanes)]

    def first_shortage(self, available: list[int]) -> tuple[int, int]:
        slot = available.index(min(available))
        return available[slot] * self.lanes + slot, slot


class Merge(IndexStep):
    def lane(self, lane: int, scope: Scope) -> tuple[Step, Scope]:
        return self.inputs[lane], scope

    def _first(self, address: Address) -> Segment:
        raise NotImplementedError

    def _after(self, ended: Segment, slot: int, address: Address) -> Segment:
        """The next segment, given the state at the position where the lane in `slot` ran out."""
        raise NotImplementedError

    def _pattern(self, start: int, lanes: list[int]) -> RoundRobin | Schedule:
        return RoundRobin(len(lanes))

    def _next_change(self, start: int) -> int:
        """Where a segment ends even if no lane runs out."""
        return ENDLESS

    def _changed(self, ended: Segment) -> Segment:
        raise NotImplementedError

    def offsets_at(self, segment: Segment, position: int) -> list[int]:
        start, lanes, offsets, _ = segment
        counts = self._pattern(start, lanes).counts(position - start) if lanes else []
        return [offset + count for offset, count in zip(offsets, counts, strict=True)]

    def _measure(self) -> int | None:
        lengths = [step.length for step in self.inputs if step.length is not None]
        if len(lengths) < len(self.inputs):
            return None
        return self._length_of(lengths)

    def _length_of(self, lengths: list[int]) -> int:
        """Its length, given those of all its inputs."""
        self._known = [self._first(Address())]
        ready, ended = self._advance(self._known, ENDLESS, Address(), lambda n, upto: static_reach(lengths[n], upto))
        return ready if ended or ENDLESS in lengths else finite(ready)

    def segments(self, scope: Scope) -> list[Segment]:
        if self.indexed:
            return self._known
        segments: list[Segment] | None = scope.inputs.recall(self, scope.address, None)
        if segments is None:
            segments = [self._first(scope.address)]
            scope.inputs.note(self, scope.address, segments)
        return segments

    def segments_around(self, low: int, high: int, scope: Scope) -> list[Segment]:
        """Consecutive segments, at least from the one that holds position `low` to the one that holds `high`."""
        return self.segments(scope)

    def _advance(
        self, segments: list[Segment], upto: int, address: Address, reach: Callable[[int, int], Reach]
    ) -> Reach:
        lengths: dict[int, Reach] = {}  # of the lanes that have ended, which need not be asked again
        while True:
            start, lanes, offsets, opened = segments[-1]
            if not lanes:
                return static_reach(start, upto)
            if upto < start or (upto == start and not any(offsets)):
                return Reach(upto, False)
            pattern = self._pattern(start, lanes)
            goal = min(upto, self._next_change(start))
            wanted = pattern.counts(goal - start)
            available = []
            gaps = []
            for slot, count in enumerate(wanted):
                ready, ended = found = lengths.get(lanes[slot]) or reach(lanes[slot], offsets[slot] + count)
                if ended:
                    lengths[lanes[slot]] = found
                if ready < offsets[slot]:  # after a resume, it has yet to come back to where it was
                    gaps.append((0 if ended else -start, slot, ended))
                    available.append(count)
                else:
                    available.append(min(count, ready - offsets[slot]))
            if available != wanted:
                taken, slot = pattern.first_shortage(available)
                gaps.append((taken, slot, lanes[slot] in lengths))
            if not gaps and goal == upto:
                return Reach(upto, False)
            if not gaps:
                segments.append(self._changed(Segment(goal, lanes, self.offsets_at(segments[-1], goal), opened)))
                continue
            taken, slot, ended = min(gaps)
            if not ended:
                return Reach(start + taken, False)
            moved = self.offsets_at(segments[-1], start + taken)
            segments.append(self._after(Segment(start + taken, lanes, moved, opened), slot, address))

    def _reach(self, upto: int, scope: Scope) -> Reach:
        def reach(lane: int, upto: int) -> Reach:
            step, inner = self.lane(lane, scope)
            return step.reach(upto, inner)

        return self._advance(self.segments(scope), upto, scope.address, reach)

    def _release(self, position: int, scope: Scope) -> None:
        def release(lane: int, position: int) -> None:
            step, inner = self.lane(lane, scope)
            step.release(position, inner)

        segments = self.segments(scope)
        if position == ENDLESS:
            scope.inputs.forget(self, scope.address)
            passed = segments
            kept = []
        else:
            current = bisect.bisect_right(segments, position, key=lambda segment: segment[0]) - 1
            if current < 0:
                return
            passed = segments[:current]
            kept = segments[current][1]
            del segments[:current]
        for lane in {lane for segment in passed for lane in segment[1]}.difference(kept):
            release(lane, ENDLESS)
        if kept:
            start, lanes, offsets, _ = segments[0]
            position = min(position, self._next_change(start))
            # Each lane that runs out before `position` can shift the others' turns by one.
            margin = len(lanes) - 1 if len(segments) == 1 else 0
            for slot, count in enumerate(self._pattern(start, lanes).counts(position - start)):
                release(lanes[slot], offsets[slot] + max(0, count - margin))

    def _route(self, positions: Positions, scope: Scope) -> tuple[Positions, Positions]:
        """Each position's lane, and its position there."""
        chosen = np.empty_like(positions)
        inner = np.empty_like(positions)
        if not len(positions):
            return chosen, inner
        segments = self.segments_around(int(positions.min()), int(positions.max()), scope)
        which, passed, _ = routing.find([segment[0] for segment in segments], positions)
        for number, places in routing.groups(which):
            start, lanes, offsets, _ = segments[number]
            if len(lanes) == 1:
                chosen[places] = lanes[0]
                inner[places] = passed[places] + offsets[0]
            else:
                slots, ranks = self._pattern(start, lanes).choose(passed[places])
                chosen[places] = np.array(lanes)[slots]
                inner[places] = np.array(offsets)[slots] + ranks
        return chosen, inner

    def _by_lane(self, positions: Positions, scope: Scope) -> tuple[Positions, list[tuple[int, Positions, Need]]]:
        """Each position's lane, and for each lane its places among the positions and what is needed of it."""
        # Fetching, finding the origins and reading all ask for the same positions.
        question = scope.address, positions.tobytes()
        known, lanes, parts = scope.inputs.routes.get(self.number, (None, None, None))
        if known != question:
            lanes, inner = self._route(positions, scope)
            parts = [(lane, places, inner[places]) for lane, places in routing.groups(lanes)]
            scope.inputs.routes[self.number] = question, lanes, parts
        needs = []
        for lane, places, inner in parts:
            step, lane_scope = self.lane(lane, scope)
            needs.append((lane, places, Need(step, inner, lane_scope)))
        return lanes, needs

    def needs(self, positions: Positions, scope: Scope) -> list[Need]:
        return [need for _, _, need in self._by_lane(positions, scope)[1]]

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        lanes, needs = self._by_lane(positions, scope)
        readers = {lane: need.step.read(need.positions, need.scope) for lane, _, need in needs}
        if len(readers) == 1:
            return readers.popitem()[1]
        return map(next, map(readers.__getitem__, lanes.tolist()))

    def origins(self, positions: Positions, scope: Scope) -> Positions:
        origins = np.empty_like(positions)
        for _, places, need in self._by_lane(positions, scope)[1]:
            origins[places] = need.step.origins(need.positions, need.scope)
        return origins


class Succession(Merge):
    """Its lanes follow one another. Short ones are opened ahead, or they would keep few executors busy."""

    @property
    def _lanes(self) -> int | None:
        raise NotImplementedError

    def _first(self, address: Address) -> Segment:
        return self._after(Segment(0, [], [], 0), 0, address)

    def _after(self, ended: Segment, slot: int, address: Address) -> Segment:
        endless_and_empty = self._lanes is None and ended.opened and ended.start == 0
        if ended.opened == self._lanes or endless_and_empty:
            return Segment(ended.start, [], [], ended.opened)
        return Segment(ended.start, [ended.opened], [0], ended.opened + 1)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        reach = super()._reach(upto, scope)
        room = scope.inputs.splits_ahead
        _, lanes, _, upcoming = self.segments(scope)[-1]
        while lanes and upcoming != self._lanes and upcoming - lanes[0] < _MAX_LANES_AHEAD:
            room -= self.lane(upcoming - 1, scope)[0].splits_read or scope.inputs.splits_ahead // 2 + 1
            if room <= 0:
                break
            step, inner = self.lane(upcoming, scope)
            step.reach(1, inner)
            upcoming += 1
            scope.inputs.note(
                self, scope.address, max(upcoming, scope.inputs.recall(self, scope.address, 0, AHEAD)), AHEAD
            )
        return reach

    def _release(self, position: int, scope: Scope) -> None:
        if position == ENDLESS:
            for lane in range(self.segments(scope)[-1][3], scope.inputs.recall(self, scope.address, 0, AHEAD)):
                step, inner = self.lane(lane, scope)
                step.release(ENDLESS, inner)
            scope.inputs.forget(self, scope.address, AHEAD)
        super()._release(position, scope)


class Concatenate(Succession):
    @property
    def label(self) -> str:
        return "concatenate"

    def _measure(self) -> int | None:
        return ENDLESS if self.inputs[-1].length == ENDLESS and not self.indexed else super()._measure()

    @property
    def _lanes(self) -> int:
        return len(self.inputs)

    def segments_around(self, low: int, high: int, scope: Scope) -> list[Segment]:
        segments = self.segments(scope)
        first, last = (bisect.bisect_right(segments, at, key=lambda segment: segment[0]) for at in (low, high))
        return segments[max(0, first - 1) : last]


@dataclass(eq=False, kw_only=True, repr=False)
class Repeat(Succession):
    count: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._take_rank("repeat")

    @property
    def label(self) -> str:
        return f"repeat({'' if self.count is None else self.count})"

    def _measure(self) -> int | None:
        length = self.input.length
        if length == 0 or self.count == 0:
            return 0
        if length == ENDLESS or self.count is None:
            return ENDLESS
        return None if length is None else finite(length * self.count)

    def lane(self, lane: int, scope: Scope) -> tuple[Step, Scope]:
        address = scope.address
        if lane:
            address = address._replace(pass_key=derive(seeding.PASS, address.pass_key, self.rank, lane))
        return self.input, Scope(address, scope.inputs, scope.arena, (*scope.passes, self.number, lane))

    @property
    def _lanes(self) -> int | None:
        return self.count

    def _route(self, positions: Positions, scope: Scope) -> tuple[Positions, Positions]:
        if not self.indexed:
            return super()._route(positions, scope)
        lanes, inner = np.divmod(positions, self.input.length or 1)
        return lanes, inner
