"""All that passes between an executor and the steps that it runs.

Steps leave the index of the current sample where the executor's worker can read it, after a crash or in a hang. They
also learn whether they run in an executor at all. An executor installs its hook once, when it starts. Every other
process has a hook that nobody reads.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dataservice._native.loops import Along
from dataservice.dataset.primitives.addresses import ENDLESS, Positions
from dataservice.dataset.primitives.observer import ObservedStep, Read, StepObserver
from dataservice.dataset.primitives.scope import Scope

# These stand in for the current sample while there is none. No source index is as large.
STARTING, IN_SETUP, FETCHING = range(ENDLESS, ENDLESS + 3)


class PoolPosition(NamedTuple):
    executor: int
    executors: int


def _private_cell() -> memoryview:
    return memoryview(bytearray(8)).cast("q")


@dataclass(eq=False)
class ExecutorHook(StepObserver):
    """Attach it to a stage's sources. Reading is lazy, so the sample that a source gave last is the current one."""

    current_sample: memoryview = field(default_factory=_private_cell)
    """One 64-bit integer. In an executor it is shared memory."""
    position: PoolPosition | None = None
    """None outside an executor."""
    epoch: int = 0
    """The epoch of the executor's current run."""
    one_by_one: bool = False
    """Set after a crash. No two samples are then worked on at once, so that the next crash names its sample."""

    @property
    def is_executor(self) -> bool:
        return self.position is not None

    def note_sample(self, origin: int) -> None:
        self.current_sample[0] = origin

    def stop_sharing(self) -> None:
        """For a forked child, which may run a pipeline of its own."""
        self.current_sample = _private_cell()

    def read(self, step: ObservedStep, read: Read, positions: Positions, scope: Scope) -> Iterator[Any]:
        return Along(self.current_sample, step.origins(positions, scope).tolist(), read(positions, scope))


_installed = ExecutorHook()


def install(hook: ExecutorHook) -> None:
    global _installed
    _installed = hook


def installed() -> ExecutorHook:
    return _installed
