"""Reads a loader against the clock, and checks what it delivers.

A timed window opens in mid-epoch and closes a whole number of epochs later. It therefore holds the epoch's edge, and
opens and closes at the same point of a loader's bursts, without costing an epoch to warm up.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from benchmarks.compare.workloads import Workload

Epochs = Callable[[], Iterable[Any]]
"""Each call gives the batches of the next epoch."""

PATIENCE = 3
"""A window closes in mid-epoch if a whole one would take this many times as long as was asked for..."""
ENOUGH_BATCHES = 64
"""...and it holds this many batches."""


class WrongSamples(Exception):
    """A loader lost or repeated something."""


class Meter:
    def __init__(self, workload: Workload, epochs: Epochs, checked: bool = True) -> None:
        self._workload, self._checked = workload, checked
        self._expected = workload.expected()
        self._length = int(self._expected.sum())
        self._seen = np.zeros_like(self._expected)
        self._batches = self._across_epochs(epochs)
        self.whole_epochs = 0

    def _across_epochs(self, epochs: Epochs) -> Iterator[Any]:
        while True:
            yield from epochs()
            self.check(finished=True)
            self._seen[:] = 0
            self.whole_epochs += 1

    def check(self, finished: bool = False) -> None:
        surplus = self._seen - self._expected
        repeated, lost = surplus[surplus > 0].sum(), -surplus[surplus < 0].sum() if finished else 0
        if self._checked and (repeated or lost):
            raise WrongSamples(f"epoch {self.whole_epochs} lost {lost} and repeated {repeated} {self._workload.unit}")

    def _consume(self, batch: Any) -> int:
        ids = self._workload.consume(batch)
        if ids.ndim:
            np.add.at(self._seen, ids, 1)
        else:  # for one id, `add.at` costs as much as a fast loader does
            self._seen[ids.item()] += 1
        return ids.size

    def read(self) -> int:
        """Takes one batch, and returns its size."""
        return self._consume(next(self._batches))

    def warm_up(self, seconds: float, epochs: int = 0) -> None:
        until = time.perf_counter() + seconds
        while time.perf_counter() < until or self.whole_epochs < epochs:
            self.read()

    def rate(self, seconds: float) -> float:
        """Ids a second, for a loop that does nothing else."""
        count, elapsed = self._window(self.read, seconds)
        return count / elapsed

    def idle_share(self, seconds: float, step_seconds: float) -> float:
        """The share of its time that an accelerator has no work, if each batch keeps it busy for a step.

        Timing only `next` would miss a loader that makes the loop wait for page faults, the GIL or a core.
        """
        steps = 0

        def step() -> int:
            nonlocal steps
            batch = next(self._batches)
            steps, ends = steps + 1, time.perf_counter() + step_seconds
            size = self._consume(batch)
            # Sleeping frees the GIL and the core, as waiting for a GPU does.
            time.sleep(max(0, ends - time.perf_counter()))
            return size

        _, elapsed = self._window(step, seconds)
        return 1 - steps * step_seconds / elapsed

    def _window(self, read: Callable[[], int], seconds: float) -> tuple[int, float]:
        count, batches, began = 0, 0, time.perf_counter()
        while True:
            size = read()
            count, batches, elapsed = count + size, batches + 1, time.perf_counter() - began
            if elapsed < seconds:
                continue
            came_round = count % self._length < size and count >= self._length
            too_slow = batches >= ENOUGH_BATCHES and elapsed * self._length / count > PATIENCE * seconds
            if came_round or too_slow:
                return count, elapsed
