"""Remembers enough of the epochs that a loader has run to compute any of their steps again.

A *leg* is a stretch of an epoch under one plan. It begins with the epoch, with a resume, or with steering.
"""

import bisect
import collections
import json
import weakref
from dataclasses import replace
from typing import Any

from dataservice.client.ranks import Share
from dataservice.dataset.plan import last_round
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.run.replay import EpochEnded, Replayed, replay
from dataservice.dataset.state.resume import Place, compact
from dataservice.dataset.state.split_log import SplitLog
from dataservice.dataset.state.steering import changes_from_start
from dataservice.errors import InvalidArgument

_MAX_LEGS = 1024
_MAX_CURSOR_BYTES = 8 << 20
_BYTES_BESIDE_TEXT = 150


class Leg:
    """`changes` are those of the plan as it ran, with any final cut. `log` is used for as long as it lives."""

    def __init__(self, origin: Place, changes: str, share: Share, log: SplitLog | None = None) -> None:
        self.origin = origin
        self.changes = changes
        self.share = share
        self._log = None if log is None else weakref.ref(log)
        self._cursors: list[tuple[int, str]] = []
        self._offered = 0
        self._stride = 1
        self.size = 0
        """About how many bytes its cursors take."""

    @classmethod
    def planned(cls, plan: Plan, origin: Place, share: Share) -> "Leg":
        """One that no loop has run."""
        changes = origin.changes
        if share.remainder == "cut":
            changes = last_round.with_final_cut(plan, changes, share.consumers, origin.position)
        return cls(origin, changes, share)

    @property
    def first_step(self) -> int:
        return self.origin.position // self.share.consumers

    def round_of(self, step: int) -> int:
        """The position at which the step's round starts."""
        return self.origin.position + (step - self.first_step) * self.share.consumers

    def note(self, position: int, cursor: Any) -> None:
        """From the thread that pulls the epoch's chunks."""
        self._offered += 1
        if self._offered % self._stride == 0:
            text = compact(cursor)
            self._cursors.append((position, text))
            self.size += len(text) + _BYTES_BESIDE_TEXT
            if self.size > _MAX_CURSOR_BYTES // 2:
                self.thin()

    def thin(self) -> None:
        """Keeps every other cursor, and from now on half as many."""
        self._cursors = self._cursors[1::2]
        self._stride *= 2
        self.size = sum(len(text) + _BYTES_BESIDE_TEXT for _, text in self._cursors)

    def start_for(self, position: int, reached: int) -> Place:
        """The latest known place at or before the position. The split log has counts up to `reached`."""
        log = None if self._log is None else self._log()
        recent = min(position, reached)
        if log is not None and recent > self.origin.position and (mark := log.mark_at(recent)) is not None:
            return replace(self.origin, position=recent, cursor=mark.cursor, checks=mark.checks)
        cursors = self._cursors
        count = bisect.bisect_right(cursors, position, key=lambda entry: entry[0])
        if not count:
            return self.origin
        earlier, text = cursors[count - 1]
        return replace(self.origin, position=earlier, cursor=json.loads(text), checks={})


class History:
    def __init__(self) -> None:
        self._legs: collections.deque[Leg] = collections.deque(maxlen=_MAX_LEGS)

    def add(self, leg: Leg) -> None:
        """It takes the place of the legs that its epoch had from the same position on."""
        origin = leg.origin
        kept = [old for old in self._legs if old.origin.epoch != origin.epoch or old.origin.position < origin.position]
        while sum(old.size for old in kept) > _MAX_CURSOR_BYTES // 2:
            max(kept, key=lambda old: old.size).thin()
        self._legs = collections.deque([*kept, leg], _MAX_LEGS)

    def forget_unless_leading_to(self, place: Place) -> None:
        """After a state is loaded. If it was steered elsewhere, the steps before it were not those of these legs."""
        if place.changes and all(leg.origin.changes != place.changes for leg in self._legs):
            self._legs.clear()

    def leg_of(self, plan: Plan, epoch: int, step: int, upcoming: Leg) -> Leg:
        """`upcoming` starts where the loop will go on, if that differs from the latest leg."""
        legs = [leg for leg in [*self._legs, upcoming] if leg.origin.epoch == epoch]
        for leg in reversed(legs):
            if leg.first_step <= step:
                return leg
        steering = upcoming.origin.steering
        is_past = epoch < upcoming.origin.epoch or bool(legs)
        if is_past and (steering or any(leg.origin.changes for leg in legs)):
            raise InvalidArgument(
                f"step {step} of epoch {epoch} lies before the steps that this loader knows, and the run has been "
                "steered or changed. Load a state that was saved at or before that step"
            )
        origin = Place(epoch, changes=changes_from_start(steering), steering=steering)
        return Leg.planned(plan, origin, upcoming.share)


def replay_step(plan: Plan, leg: Leg, step: int, reached: int, with_element: bool) -> tuple[Plan, Replayed]:
    """Also returns the plan whose steps the records are numbered by."""
    share = leg.share
    first = leg.round_of(step)
    position = first + share.index
    own = plan.naming_records(leg.changes)
    try:
        if share.remainder == "drop" and share.index < share.consumers - 1:  # the round must be whole
            replay(own, leg.start_for(position, reached), first + share.consumers - 1, with_element=False)
        return own, replay(own, leg.start_for(position, reached), position, with_element)
    except EpochEnded as ended:
        length = ended.length
    if share.remainder != "pad" or length <= first:
        steps = leg.first_step + share.steps(max(0, length - leg.origin.position))
        raise InvalidArgument(
            f"there is no step {step:,} in epoch {leg.origin.epoch}, which has {steps:,} steps, counted from 0"
        )
    start = Place(leg.origin.drawn_as)
    own = plan.in_sequence(own.sequence)
    own = plan.naming_records(own.changes or changes_from_start(leg.origin.steering, leg.origin.changes))
    position -= length
    while True:  # a short epoch is used again and again
        try:
            return own, replay(own, start, position, with_element)
        except EpochEnded as ended:
            position %= ended.length
