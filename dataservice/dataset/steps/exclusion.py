"""The two steps that a variant of a plan gains once records are excluded. `plan/tagged_stage.py` has the theory."""

from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import DeclareLength
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.step import Step


class DropExcluded(Step):
    """Ends the stage that leaves out the excluded elements. The stage does the work, since it knows the split."""

    keeps_count = False
    elementwise = True

    @property
    def label(self) -> str:
        return "exclude()"

    def _transform(self, items: Items, scope: Scope) -> Items:
        return items


class AfterExclusion(Boundary):
    """Numbers the remaining elements without gaps, so that the final batches are full."""


def step_before_drop(last: Step) -> Step:
    """The step that the two follow. That is before the final batch, and before the maps around it."""

    def below_maps(step: Step) -> Step:
        while step.counted and isinstance(step, (Map, DeclareLength)):
            step = step.input
        return step

    step = below_maps(last)
    return below_maps(step.input) if isinstance(step, Batch) else step
