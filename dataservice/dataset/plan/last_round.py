"""Decides what `remainder="auto"` does with an epoch's last round, and makes the variant that cuts it anew."""

import json
from typing import Any

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import DeclareLength, Enumerate
from dataservice.dataset.steps.mapping import Map
from dataservice.errors import InvalidArgument


def drops_by_default(plan: Plan) -> bool:
    """Whether each epoch would drop other samples, or the program has asked for incomplete batches to be dropped."""
    step = plan.steps[-1]
    while len(step.inputs) == 1 and not isinstance(step, Batch):
        step = step.input
    return plan.reshuffles or (isinstance(step, Batch) and step.drop_remainder)


def batch_to_cut(plan: Plan) -> Batch | None:
    """The `batch` whose positions are those of the plan's elements."""
    step = plan.steps[-1]
    stage = plan.last
    while isinstance(step, (Map, DeclareLength, Enumerate)) or type(step) is Boundary:
        stage = plan.stages[step.stage] if isinstance(step, Boundary) else stage
        step = step.input
    # A state has checksums of the earlier stages' splits, so none of those may reach from before the cut into it.
    has_whole_splits = stage is plan.last or stage.split_length == 1
    return step if isinstance(step, Batch) and has_whole_splits else None


def cannot_cut(ranks: int, reason: str) -> InvalidArgument:
    return InvalidArgument(
        f"the {ranks} ranks cannot take equal steps and get every sample once, since {reason}. Choose what happens to "
        'the last round: remainder="uneven" gives some ranks one step more, which suits evaluation. remainder="pad" '
        'repeats the first elements. remainder="drop" leaves the last ones out'
    )


def with_final_cut(plan: Plan, changes: str, ranks: int, position: int) -> str:
    """The changes by which the rest of the epoch, from this position on, has only whole rounds.

    Raises:
        InvalidArgument: The last round may be incomplete, and cannot be cut anew.
    """
    varied = plan.variant(changes)
    length = None if varied.has_declared_length else varied.length
    if length == ENDLESS or (length is not None and not max(0, length - position) % ranks):
        return changes
    batch = batch_to_cut(varied)
    if batch is None or batch.size == 1:
        count = "an unknown number of" if length is None else f"{length - position:,}"
        cause = "does not end in a batch() that could be cut anew" if batch is None else "has batches of one sample"
        raise cannot_cut(ranks, f"the pipeline gives {count} elements, has no new shuffle in each epoch, and {cause}")
    edges = batch.edges._replace(ranks=ranks, first_round=position)
    if batch.indexed:
        cut = edges.cut(batch.input.length or 0)
        if cut is None:
            raise cannot_cut(ranks, "the epoch has fewer samples left than there are ranks")
        edges = edges._replace(first_round=cut.position)  # so that ranks that start elsewhere can share a session
    return _with_edges(changes, varied.paths[batch.number], edges[1:])


def changes_at(plan: Plan, changes: str, position: int, batch_inputs: dict[int, int]) -> str | None:
    """For a state. `plan` may have a final cut, and `changes` are those without it.

    A state holds no cut, since the ranks may change. Between the two rounds of one, it holds what the first has done.
    After the last round of a cut, the epoch is over, and the result is None.
    """
    batch = batch_to_cut(plan)
    if batch is None or not batch.edges.ranks:
        return changes
    length = (batch.input.length or 0) if batch.indexed else batch_inputs.get(batch.number, ENDLESS)
    cut = batch.edges.cut(length)
    if cut is None or position <= cut.position:
        return changes
    if position >= batch.edges.count(length):
        return None
    member = batch.edges.start(position, length)
    return _with_edges(changes, plan.paths[batch.number], (position, member, batch.edges.ranks))


def _with_edges(changes: str, path: str, fields: tuple[int, ...]) -> str:
    parts: dict[str, Any] = json.loads(changes) if changes else {"floor": 0, "carried": {}, "draws": {}}
    parts["carried"][path] = fields
    return json.dumps(parts, separators=(",", ":"))
