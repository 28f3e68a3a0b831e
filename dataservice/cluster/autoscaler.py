"""Decides how many workers a cluster should have, by how long its trainers wait."""

import dataclasses
import math
from collections.abc import Callable, Mapping

GROW_ABOVE = 0.05
"""The share of its time that a job's trainers wait."""
SHRINK_BELOW = 0.01
CALM_WINDOWS = 6
MIN_BUSY = 0.5
"""Executors that work less than this are not what the trainers wait for, and more would not help."""
AIMED_BUSY = 0.7


@dataclasses.dataclass(frozen=True)
class Reading:
    """Seconds, each counted from when its job or worker began."""

    jobs: Mapping[int, tuple[float, float]]
    """How long each job's clients have waited, and how long they have run."""
    workers: Mapping[int, float]
    """How long the average executor of each worker has been busy. Draining workers are left out."""


class Autoscaler:
    """It judges whole windows in which no worker came or went, so each change shows before the next is made."""

    def __init__(self, fewest: int, most: int, window: float, clock: Callable[[], float]) -> None:
        self._fewest, self._most, self._window, self._clock = fewest, most, window, clock
        self._first, self._began = Reading({}, {}), clock()
        self._calm_needs: list[int] = []
        """The workers that would have sufficed, in each of the latest windows without waiting."""
        self.wanted = fewest

    def observe(self, reading: Reading) -> None:
        now = self._clock()
        if reading.workers.keys() != self._first.workers.keys() or not reading.workers:
            self._calm_needs.clear()
        elif now - self._began >= self._window:
            self._judge(reading, now - self._began)
        else:
            return
        self._first, self._began = reading, now

    def _judge(self, last: Reading, seconds: float) -> None:
        present = len(last.workers)
        busy = sum(max(0.0, total - self._first.workers[worker]) for worker, total in last.workers.items()) / seconds
        waiting = 0.0
        for job, (waited, ran) in last.jobs.items():
            waited_before, ran_before = self._first.jobs.get(job, (0.0, 0.0))
            # A job that ran for a moment, as validation does, counts only for that moment.
            waiting = max(waiting, (waited - waited_before) / max(ran - ran_before, seconds))
        if waiting >= SHRINK_BELOW:
            self._calm_needs.clear()
        else:
            self._calm_needs = [*self._calm_needs, math.ceil(busy / AIMED_BUSY)][-CALM_WINDOWS:]
        if waiting > GROW_ABOVE and busy >= MIN_BUSY * present:
            # From those present, so that requests do not pile up while the scheduler has no room.
            enough = math.ceil(present / (1 - min(waiting, 0.5)))
            self.wanted = max(self.wanted, min(enough, self._most))
        elif len(self._calm_needs) == CALM_WINDOWS:
            self.wanted = min(self.wanted, max(*self._calm_needs, math.ceil(present / 2), self._fewest))
