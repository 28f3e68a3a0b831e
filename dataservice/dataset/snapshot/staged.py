"""The steps of a snapshot after the count is lost. The stages before it stay in the plan, so workers share them.

Those stages draw as in epoch 0, yet each epoch and each pass must read streams of its own. So their addresses have
epoch 0 and a *visit*, which tells the readings apart. Between stages the visit is the address's `copy`. Within a
stage it is the address's `stage`, which no draw depends on.
"""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from dataservice._native.keys import derive
from dataservice.dataset.plan.identity import source_files
from dataservice.dataset.plan.stage import BoundaryWithOwnStage, Stage
from dataservice.dataset.primitives.addresses import Address, Positions, Reach
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.snapshot.dependencies import check_unchanged
from dataservice.dataset.snapshot.stored_stage import StoredStage, as_drawn
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import IndexStep
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.step import Need, Step


class AsEpochZero(IndexStep):
    """The head of each stage before a snapshot."""

    @property
    def label(self) -> str:
        return "as epoch 0"

    def inner(self, scope: Scope) -> Scope:
        return scope.at(as_drawn(scope.address))

    def needs(self, positions: Positions, scope: Scope) -> list[Need]:
        return [Need(self.input, positions, self.inner(scope))]

    def _reach(self, upto: int, scope: Scope) -> Reach:
        return self.input.reach(upto, self.inner(scope))

    def _release(self, position: int, scope: Scope) -> None:
        self.input.release(position, self.inner(scope))


@dataclass(eq=False, kw_only=True, repr=False)
class StoredBoundary(BoundaryWithOwnStage):
    """Reads a stage of which a snapshot keeps the counts. `code` is the store."""

    folder: str
    key: str
    ordinal: int
    """The number that the stage has in the pipeline up to the snapshot, and `usual_split` that pipeline's option."""
    usual_split: int | None

    unsigned = ("folder", "key")
    known_by_arguments = True

    def address(self, scope: Scope) -> Address:
        visit, shard, _, seed, _, pass_key = scope.address
        return Address(self.stage, shard, 0, seed, visit, pass_key)

    def own_stage(self, earlier: list[Stage]) -> Stage:
        return StoredStage(earlier, self.input, self.usual_split, self.ordinal, self.code)


@dataclass(eq=False, kw_only=True, repr=False)
class StagedSnapshot(StoredBoundary):
    """Reads the stage whose elements the snapshot keeps."""

    seed: int
    version: str | int | None
    only_fills: bool = False
    """Its elements are all None."""

    elementwise = False
    stops_failures = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._take_rank("snapshot")

    @property
    def label(self) -> str:
        return f"{super().label} -> snapshot({self.folder})"

    def check_fresh(self) -> None:
        check_unchanged(os.path.join(self.folder, self.key), source_files(self))

    def address(self, scope: Scope) -> Address:
        return Address(self.stage, 0, 0, self.seed, derive(*scope.address) | 1, 0)

    def own_stage(self, earlier: list[Stage]) -> Stage:
        arguments = earlier, self.input, self.usual_split, self.ordinal, self.code
        return StoredStage(*arguments, keeps_elements=True, only_fills=self.only_fills)


def _stages_in(step: Step) -> int:
    return isinstance(step, Boundary) + sum(map(_stages_in, step.inputs))


def frozen(last: Step, snapshot: dict[str, Any]) -> tuple[Step, int]:
    """The steps as they stand before a snapshot with these fields, and the ordinal of their last stage."""
    stages = 0

    def stage(step: Step) -> Step:
        if step.counted:
            return AsEpochZero(inputs=(within(step),))
        return dataclasses.replace(step, inputs=tuple(map(stage, step.inputs)))

    def within(step: Step) -> Step:
        nonlocal stages
        if isinstance(step, StagedSnapshot):
            stages += _stages_in(step)
            return step
        if isinstance(step, Boundary):
            earlier = stage(step.input)
            stages += 1
            return StoredBoundary(inputs=(earlier,), split_size=step.split_size, ordinal=stages - 1, **snapshot)
        inputs = tuple(map(within, step.inputs))
        if isinstance(step, Mix):  # or a resume could change its weights
            return dataclasses.replace(step, inputs=inputs, named=False)
        return dataclasses.replace(step, inputs=inputs)

    return stage(last), stages
