"""The step at which a stage reads the one before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataservice.dataset.primitives.addresses import Address, Positions, Reach
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.step import Need, Step


@dataclass(eq=False, kw_only=True, repr=False)
class Boundary(Step):
    """Its input is the last step of another stage, whose counted output it turns into positions again."""

    split_size: int | None = None
    """Set by `resplit`, for the stage that follows."""

    elementwise = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.counted = True
        self.indexed = False
        if self.split_size is not None:
            self.weight = 1
        self.stage = 0  # the plan sets it

    @property
    def label(self) -> str:
        resplit = "" if self.split_size is None else f" -> resplit({self.split_size})"
        return f"stage {self.stage}{resplit}"

    def address(self, scope: Scope) -> Address:
        return Address(self.stage, *scope.address[1:])

    def needs(self, positions: Positions, scope: Scope) -> list[Need]:
        return []

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        return scope.inputs.streams[self.address(scope)].read(positions)

    def origins(self, positions: Positions, scope: Scope) -> Positions:
        return scope.inputs.streams[self.address(scope)].origins(positions)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        return scope.inputs.reach(self.address(scope), upto, scope.passes)

    def _release(self, position: int, scope: Scope) -> None:
        scope.inputs.release(self.address(scope), position)


class Spread(Boundary):
    """The boundary that a plan puts before a `map` which follows `map_split` or buckets."""

    @property
    def label(self) -> str:
        return f"stage {self.stage}"


def positional(step: Step) -> Step:
    """The step itself, or a new stage after it if its count is lost."""
    return step if step.counted else Boundary(inputs=(step,))


def own_steps(step: Step) -> Iterator[Step]:
    """The steps of a stage, inputs first."""
    if not isinstance(step, Boundary):
        for source in step.inputs:
            yield from own_steps(source)
    yield step
