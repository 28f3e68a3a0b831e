"""Follows positions back through counted steps, to the sources and the earlier stages that they are read from."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dataservice.dataset.plan.stage import BoundaryWithOwnStage
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import IndexStep
from dataservice.dataset.steps.merge import Merge
from dataservice.dataset.steps.shards import ReadShards
from dataservice.dataset.steps.step import Step


class Reading(NamedTuple):
    """Positions of a source or a boundary."""

    step: Step
    positions: Positions
    owners: Positions
    """For each position, which of the elements that were asked about needs it."""
    ranks: Positions
    """For each position, its place among the members of that element."""
    scope: Scope

    @property
    def source(self) -> Step | None:
        """None if the elements come from an earlier stage that has read the source."""
        if is_source(self.step):
            return self.step
        return self.step.input if is_source(self.step.input) and isinstance(self.step.input, ReadShards) else None

    @property
    def records(self) -> Positions:
        """With a `source`: the records' numbers in it. Those of a stream hold the shard in their high bits."""
        return self.positions if is_source(self.step) else ~self.step.origins(self.positions, self.scope)


def is_source(step: Step) -> bool:
    """A snapshot counts as one, since it is read without the steps before it."""
    return not step.inputs or isinstance(step, BoundaryWithOwnStage)


def sources_of(step: Step) -> Iterator[Step]:
    if is_source(step):
        yield step
    else:
        for earlier in step.inputs:
            yield from sources_of(earlier)


def readings(step: Step, positions: Positions, scope: Scope) -> Iterator[Reading]:
    """All that the elements at these positions of a counted step are made from, within its stage."""
    owners = np.arange(len(positions), dtype=np.int64)
    return _readings(Reading(step, positions, owners, np.zeros_like(owners), scope))


def _readings(reading: Reading) -> Iterator[Reading]:
    step, positions, owners, ranks, scope = reading
    if not len(positions):
        return
    if isinstance(step, Boundary) or not step.inputs:
        yield reading
    elif isinstance(step, Merge):
        for _, places, need in step._by_lane(positions, scope)[1]:
            yield from _readings(Reading(need.step, need.positions, owners[places], ranks[places], need.scope))
    elif step.elementwise or isinstance(step, IndexStep):
        for need in step.needs(positions, scope):
            yield from _readings(Reading(need.step, need.positions, owners, ranks, need.scope))
    else:  # each element may hold several of the input's, and only asking for it alone shows which
        for place in range(len(positions)):
            for need in step.needs(positions[place : place + 1], scope):
                count = len(need.positions)
                own_ranks = ranks[place] * count + np.arange(count)
                own_owners = np.full(count, owners[place])
                yield from _readings(Reading(need.step, need.positions, own_owners, own_ranks, need.scope))
