"""The tasks of one job: how fast each is, and which are to get no leases for now."""

import collections
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.stage import Stage
from dataservice.dispatcher.locality import Preference
from dataservice.wire.pace import Pace

_REST_SECONDS = (1.0, 30.0)
_FORGIVEN_SECONDS = 30.0
_GPU_RETURN_SECONDS = 120.0  # for a worker with GPUs to be replaced


@dataclass
class TaskStatistics:
    """What the sessions of one job share."""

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
    grants: dict[int, pb.GpuGrants] = field(default_factory=dict)
    preference: Preference = field(default_factory=Preference)
    far: set[int] = field(default_factory=set)
    """The tasks on other machines than any client's."""
    _gpus_lost_at: float = -math.inf
    _rests: dict[int, tuple[float, float]] = field(default_factory=dict)
    """By task: until when, and for how long."""

    def observe(self, stage: int, task_id: int, seconds: float) -> None:
        own = self.split_seconds[stage]
        own[task_id] = (own.get(task_id, seconds) + seconds) / 2

    def best_seconds(self, stage: int) -> float | None:
        return min(self.split_seconds[stage].values(), default=None)

    def rest(self, task_id: int) -> None:
        """For a task that was overtaken. Each further time doubles its rest."""
        now = self.clock()
        (until, length) = self._rests.get(task_id, (0.0, 0.0))
        if now >= until:
            length = min(2 * length if now < until + _FORGIVEN_SECONDS else 0, _REST_SECONDS[1]) or _REST_SECONDS[0]
            self._rests[task_id] = now + length, length

    def recall(self, task_id: int) -> None:
        if task_id in self.far:
            self.preference.give_up()
        if self.rests(task_id):
            self._rests[task_id] = self.clock(), self._rests[task_id][1]

    def rests(self, task_id: int) -> bool:
        if self.preference.near_only and task_id in self.far:
            return True
        return task_id in self._rests and self.clock() < self._rests[task_id][0]

    def available(self, task_id: int) -> bool:
        return task_id in self.workers and task_id not in self.draining and not self.rests(task_id)

    def can_run(self, task_id: int, stage: Stage) -> bool:
        gpus = stage.gpus
        return not gpus or (task_id in self.grants and gpus in self.grants[task_id].granted)

    def lack_of_gpus(self, among: Collection[int]) -> str | None:
        """Why some stage can run on none of these tasks, once each has said so."""
        if not among or self.clock() < self._gpus_lost_at + _GPU_RETURN_SECONDS:
            return None
        some = self.grants.get(next(iter(among)))
        if some:
            for gpus, reason in some.refused.items():
                if all(task_id in self.grants and gpus in self.grants[task_id].refused for task_id in among):
                    label = next((step.label for step in self.plan.steps if getattr(step, "gpus", 0) == gpus), "a step")
                    others = f" The other {len(among) - 1} have too few as well." if len(among) > 1 else ""
                    return f"no worker can run {label}. For {reason}.{others}"
        return None

    def remove(self, task_id: int) -> None:
        if self.grants.pop(task_id, pb.GpuGrants()).granted:
            self._gpus_lost_at = self.clock()
        del self.workers[task_id]
        self.draining.discard(task_id)
        self._rests.pop(task_id, None)
        for table in self.split_seconds.values():
            table.pop(task_id, None)
