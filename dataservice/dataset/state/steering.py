"""Turns `exclude` and `set_weights` into the place from which an epoch goes on.

Steering is a resume in place: the rest of the epoch runs a variant of the plan. What lasts beyond the epoch is a
place's `steering`, which saved states hold:

    version    1
    weights    {the path of a mix: {name: weight}}
    excluded   {the key of a source: edges}. Edges are where runs of excluded records start and stop, in turn.

The variant's changes have the same "weights". Their "excluded" has these keys:

    floor      The first position of the stage that drops the records.
    calls      For each call in this epoch: "records" as above, and "touched" and "since" as in `Exclusion`.
"""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from dataservice.dataset.plan.former_sources import added_records
from dataservice.dataset.plan.plan import NO_CHANGES, Plan
from dataservice.dataset.plan.signature import final_batch, signature_of
from dataservice.dataset.plan.tagged_stage import stream_key
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.state.added_files import joined_edges, runs_of
from dataservice.dataset.state.resume import STEERING_VERSION, Place, changed, compact
from dataservice.dataset.state.samples import RECORDS_PER_SHARD
from dataservice.dataset.state.split_log import SplitLog
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.exclusion import step_before_drop
from dataservice.dataset.steps.mix import Mix
from dataservice.dataset.steps.shards import ReadShards
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition, InvalidArgument, ResourceExhausted

MAX_EXCLUDED_RUNS = 10_000
"""They are part of every state, and travel with each run of splits."""

Edges = dict[str, list[int]]


def changes_from_start(steering: Mapping[str, Any], files_as_in: str = "") -> str:
    """For an epoch that is steered so from its first position on. It has the files of the changes `files_as_in`."""
    added = json.loads(files_as_in or NO_CHANGES).get("added")
    if not steering and not added:
        return ""
    changes = json.loads(NO_CHANGES) | {"weights": steering.get("weights", {})}
    if added:
        changes["added"] = added
    if records := steering.get("excluded"):
        changes["excluded"] = {"floor": 0, "calls": [{"records": records, "touched": {}, "since": [0, 0]}]}
    return compact(changes)


def _with(place: Place, topic: str, value: Any) -> Place:
    return replace(place, steering={"version": STEERING_VERSION} | place.steering | {topic: value})


def _check_sequence(plan: Plan, place: Place) -> None:
    if plan.variant(place.changes).sequence != plan.sequence:
        raise FailedPrecondition(
            "this epoch goes on from a state of an earlier release, so it can only skip. Steer it from the next epoch"
        )


# Weights


def mix_to_steer(plan: Plan, names: Iterable[Any] | None) -> Mix:
    """The mix that has these members. None stands for weights in a list, which need the pipeline to have one mix."""
    mixes = [step for step in plan.steps if isinstance(step, Mix)]
    if not mixes:
        raise FailedPrecondition("set_weights changes the weights of Dataset.mix, and this pipeline has no mix")
    wanted = None if names is None else sorted(map(str, names))
    matching = [mix for mix in mixes if wanted in (None, sorted(mix.names))]
    if len(matching) != 1:
        members = " and ".join(repr(mix.names) for mix in mixes)
        raise InvalidArgument(f"the weights must name all members of exactly one mix. The members are {members:.500}")
    (mix,) = matching
    if mix.schedule:
        raise FailedPrecondition("this mix follows a schedule. Leave the schedule out to set its weights as it runs")
    if not mix.named:
        raise FailedPrecondition('set_weights needs a mix of a dict, as in Dataset.mix({"web": web, "code": code})')
    return mix


def with_weights(plan: Plan, place: Place, mix: Mix, weights: list[int]) -> Place:
    shares = {plan.paths[mix.number]: dict(zip(mix.names, weights, strict=True))}
    steered = _with(place, "weights", place.steering.get("weights", {}) | shares)
    if not place.position:
        return steered
    _check_sequence(plan, place)
    return changed(steered, signature_of(plan), plan)


# Exclusions


def _check_droppable(plan: Plan, source: Step, edges: list[int]) -> None:
    last = step_before_drop(plan.steps[-1])
    later = plan.steps_after(source)
    for step in later:
        if isinstance(step, Batch) and step.number <= last.number:
            raise FailedPrecondition(
                f"a record cannot be excluded from {step.label}, since steps other than maps follow it. Make that "
                "the last step: put repeat, take, mix and filter before it, and use map_split to work on many at once"
            )
    size = source.shards * RECORDS_PER_SHARD if isinstance(source, ReadShards) else source.length
    if edges == [0, size] and any(step.length == ENDLESS for step in later):
        raise InvalidArgument(f"that excludes all of {source.label}, which is repeated without end. Use set_weights")


def _check_not_paused(plan: Plan, place: Place, source: Step) -> None:
    """Which splits a paused member has used in part is not known."""
    staged = [plan.paths[step.number] for step in plan.steps_after(source) if not step.indexed]
    for branch, kept in place.dormant.items():
        has_begun = kept["member"] is not None and kept["member"][0] > 0
        if has_begun and any(path.startswith(branch) for path in staged):
            raise FailedPrecondition(
                "that record belongs to a member of a mix that is paused in mid-epoch. Give the member a weight first"
            )


def with_lasting_exclusion(plan: Plan, place: Place, records: Mapping[Step, list[range]]) -> tuple[Place, Edges]:
    """Adds the records to the place's `steering`. Also returns them, for the sources where any is new."""
    excluded: Edges = dict(place.steering.get("excluded", {}))
    added = {}
    for source, runs in records.items():
        key = plan.source_key(source)
        edges = joined_edges(itertools.chain(runs, runs_of(excluded.get(key, []))))
        left_out = added_records(plan.variant(place.changes).steps[source.number]).edges
        _check_droppable(plan, source, joined_edges(runs_of(edges + left_out)))
        _check_not_paused(plan, place, source)
        if edges != excluded.get(key):
            excluded[key] = edges
            added[key] = joined_edges(runs)
    if sum(map(len, excluded.values())) > 2 * MAX_EXCLUDED_RUNS:
        raise ResourceExhausted(
            f"at most {MAX_EXCLUDED_RUNS:,} separate records or files can be excluded. Use filter() for more"
        )
    if place.position:
        _check_sequence(plan, place)
    return (_with(place, "excluded", excluded) if added else place), added


def with_exclusion(plan: Plan, place: Place, records: Edges, log: SplitLog) -> Place:
    """The rest of the epoch without these records. `log` is of a reading that has come as far as the place."""
    varied = plan.variant(place.changes)
    changes = json.loads(place.changes or NO_CHANGES)
    cursor, walk = log.at(place.position, exactly=True)
    touched = {
        stream_key(varied.paths[varied.stages[address.stage].head.number], address): split
        for address, split in walk.touched.items()
        if varied.stages[address.stage].tail and not varied.stages[address.stage].reads_shards
    }
    batch = final_batch(varied)
    is_batched = batch is not None and batch.counted
    member = batch.edges.uncut_start(place.position) if batch is not None and is_batched else place.position
    extra = dict(place.change_from)
    if not changes.get("excluded"):
        changes = _with_dropping_stage(plan, varied, changes, place.position, member)
        divided = plan.variant(compact(changes))
        if not varied.last.tail:
            cursor = [member // divided.stages[-2].split_length, member, [], cursor and cursor[3]]
        cursor = [place.position // divided.last.split_length, place.position, [], cursor]
        if "exact" in extra:
            extra |= {"exact": cursor, "draws": divided.draws}
        place = replace(place, cursor=cursor)
    split, start = cursor[3][:2] if cursor and cursor[3] else (0, 0)
    changes["excluded"]["calls"].append({"records": records, "touched": touched, "since": [split, member - start]})
    # The digests of touched splits include their origins, which now carry marks.
    return replace(place, checks={}, changes=compact(changes), change_from=extra)


def _with_dropping_stage(plan: Plan, varied: Plan, changes: dict[str, Any], position: int, member: int) -> Any:
    """The new stage takes over the seeds of the last, since it has the touched splits of that."""
    floor = 0 if varied.last.tail else member
    changes = changes | {"floor": position, "excluded": {"floor": floor, "calls": []}}
    divided = plan.variant(compact(changes))
    boundary = divided.paths[divided.last.boundaries[0].number]
    seed_number = varied.last.seed_number
    return changes | {"draws": changes["draws"] | {boundary: seed_number, "": seed_number + 1}}
