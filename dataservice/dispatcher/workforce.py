"""The tasks of one job: how fast each is, and which are to get no leases for now."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.plan import Plan
from dataservice.wire.pace import Pace

_REST_SECONDS = (1.0, 30.0)
_FORGIVEN_SECONDS = 30.0


@dataclass
class Workforce:
    """What the openings of one job share."""

    plan: Plan
    clock: Callable[[], float]
    workers: dict[int, pb.WorkerInfo] = field(default_factory=dict)
    """By task id."""
    paces: dict[int, Pace] = field(default_factory=lambda: collections.defaultdict(Pace))
    shard_splits: dict[int, float] = field(default_factory=dict)
    """By stage, about how many splits a shard has."""
    split_seconds: dict[int, dict[int, float]] = field(default_factory=lambda: collections.defaultdict(dict))
    """By stage and task."""
    draining: set[int] = field(default_factory=set)
    _rests: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By task: until when, and for how long."""

    def observe(self, stage: int, task_id: int, seconds: float) -> None:
        own = self.split_seconds[stage]
        own[task_id] = (own.get(task_id, seconds) + seconds) / 2

    def best_seconds(self, stage: int) -> float | None:
        return min(self.split_seconds[stage].values(), default=None)

    def rest(self, task_id: int) -> None:
        """For a task that was overtaken. Each further time doubles its rest."""
        now, (until, length) = self.clock(), self._rests.get(task_id, (0.0, 0.0))
        if now >= until:
            length = min(2 * length if now < until + _FORGIVEN_SECONDS else 0, _REST_SECONDS[1]) or _REST_SECONDS[0]
            self._rests[task_id] = now + length, length

    def recall(self, task_id: int) -> None:
        if self.rests(task_id):
            self._rests[task_id] = self.clock(), self._rests[task_id][1]

    def rests(self, task_id: int) -> bool:
        return task_id in self._rests and self.clock() < self._rests[task_id][0]

    def available(self, task_id: int) -> bool:
        return task_id in self.workers and task_id not in self.draining and not self.rests(task_id)

    def remove(self, task_id: int) -> None:
        del self.workers[task_id]
        self.draining.discard(task_id)
        self._rests.pop(task_id, None)
        for table in self.split_seconds.values():
            table.pop(task_id, None)
