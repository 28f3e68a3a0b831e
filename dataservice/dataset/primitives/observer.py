"""The one way to watch a step at work: to time it, to compare its output, or to know the current sample."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.scope import Scope

Items: TypeAlias = Iterator[tuple[int, Any]]
"""Elements, each with the position (in the last counted step) that it came from."""

Read: TypeAlias = Callable[[Positions, Scope], Iterator[Any]]
Transform: TypeAlias = Callable[[Items, Scope], Items]
Records: TypeAlias = Callable[[int], Iterator[Any]]


class ObservedStep(Protocol):
    """What an observer may ask of a step."""

    number: int
    observers: tuple["StepObserver", ...]

    def origins(self, positions: Positions, scope: Scope) -> Positions: ...
    def samples(self, positions: Positions, scope: Scope) -> list[int]: ...
    def samples_behind(self, positions: list[int], scope: Scope) -> list[int]: ...


class StepObserver:
    """Stands between a step and its caller. Each method gets the step's own method, and by default only calls it."""

    def read(self, step: ObservedStep, read: Read, positions: Positions, scope: Scope) -> Iterator[Any]:
        return read(positions, scope)

    def transform(self, step: ObservedStep, transform: Transform, items: Items, scope: Scope) -> Items:
        return transform(items, scope)

    def records(self, step: ObservedStep, records: Records, shard: int) -> Iterator[Any]:
        return records(shard)

    def attach(self, step: ObservedStep) -> None:
        """Observes the step from now on. The step must belong to a plan, since datasets share theirs."""
        if self not in step.observers:
            step.observers = (*step.observers, self)

    @contextlib.contextmanager
    def attached(self, steps: Sequence[ObservedStep]) -> Iterator[None]:
        """Observes the steps within the block."""
        for step in steps:
            self.attach(step)
        try:
            yield
        finally:
            for step in steps:
                step.observers = tuple(other for other in step.observers if other is not self)
