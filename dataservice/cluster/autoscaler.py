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
    jobs: Mapping[int, tuple[float, float, float]]
    """The seconds that each job's clients have waited and run, and that executors have worked for it."""
    workers: Mapping[int, int]
    """The executors of each worker that is not draining."""
    foreign: int = 0
    """How many of those workers were started by somebody else."""


class Autoscaler:
    """It judges whole windows in which no worker came or went, so each change shows before the next is made."""

    def __init__(self, fewest: int, most: int, window: float, clock: Callable[[], float]) -> None:
        self._fewest = fewest
        self._most = most
        self._window = window
        self._clock = clock
        self._first = Reading({}, {})
        self._began = clock()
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
        self._first = reading
        self._began = now

    def _judge(self, last: Reading, seconds: float) -> None:
        present = len(last.workers) - last.foreign
        waiting = 0.0
        busy = 0.0
        for job, totals in last.jobs.items():
            before = self._first.jobs.get(job, (0.0, 0.0, 0.0))
            waited, ran, worked = (max(0.0, now - then) for now, then in zip(totals, before, strict=True))
            waiting = max(waiting, waited / max(ran, seconds))  # a job that ran for a moment counts only for that
            busy += worked / (seconds * max(1, sum(last.workers.values())))
        if waiting >= SHRINK_BELOW:
            self._calm_needs.clear()
        else:
            self._calm_needs = [*self._calm_needs, math.ceil(present * busy / AIMED_BUSY)][-CALM_WINDOWS:]
        if waiting > GROW_ABOVE and busy >= MIN_BUSY:
            # From those present, so that requests do not pile up while the scheduler has no room.
            enough = math.ceil(present / (1 - min(waiting, 0.5)))
            self.wanted = max(self.wanted, min(enough, self._most))
        elif len(self._calm_needs) == CALM_WINDOWS:
            self.wanted = min(self.wanted, max(*self._calm_needs, math.ceil(present / 2), self._fewest))
