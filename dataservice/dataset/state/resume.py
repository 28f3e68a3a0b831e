"""Turns a position into a saved state, and a saved state into a position of the same or a changed pipeline."""

import copy
import json
import logging
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dataservice.dataset.plan import last_round
from dataservice.dataset.plan.plan import NO_CHANGES, SEQUENCE_VERSION, Plan
from dataservice.dataset.plan.signature import Signature, difference, final_batch, signature_of
from dataservice.dataset.state import added_files
from dataservice.dataset.state.cursor import starts_of
from dataservice.dataset.state.migration import is_of_misread_files, is_of_refused_form
from dataservice.dataset.state.remix import Remix
from dataservice.dataset.state.split_log import SplitLog
from dataservice.dataset.steps.batch_edges import BatchEdges
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition, InvalidArgument

logger = logging.getLogger("dataservice")

STATE_VERSION = SEQUENCE_VERSION
"""All versions have the same keys. A state's version is that of the sequence in which its position lies."""
STEERING_VERSION = 1

_FIELDS = {"version": int, "epoch": int, "position": int, "after_end": int, "pipeline": str, "cursor": str, "crc": int}


@dataclass(frozen=True)
class Place:
    """A position in an epoch, with what it takes to go on from there."""

    epoch: int
    position: int = 0
    after_end: bool = False
    """It starts the epoch because the one before was read to its end."""
    cursor: Any = None
    checks: dict[str, int] = field(default_factory=dict)
    changes: str = ""
    """For `Plan.variant`."""
    dormant: dict[str, Any] = field(default_factory=dict)
    """By path, where the members stand that a mix has lost in this epoch."""
    change_from: dict[str, Any] = field(default_factory=dict)
    """What a resume needs only if the pipeline has changed."""
    repeats: int | None = None
    """An earlier epoch, whose order and draws this one has."""
    steering: dict[str, Any] = field(default_factory=dict)
    """The weights and exclusions that also hold for later epochs. `steering.py` describes them."""

    @property
    def drawn_as(self) -> int:
        return self.epoch if self.repeats is None else self.repeats


def place_at(split_log: SplitLog, position: int, origin: Place) -> Place:
    """For a position after `origin`, at which the split log began."""
    plan = split_log.plan
    exact, walk = split_log.at(position, exactly=True)
    cursor = exact if plan.last.tail else split_log.at(position)[0]
    extra: dict[str, Any] = {}
    changes = last_round.changes_at(plan, origin.changes, position, walk.batch_inputs)
    if changes is None:
        return Place(origin.epoch + 1, after_end=True)
    if changes and (batch := final_batch(plan)) is not None and (carried := _carried(changes, plan, batch)):
        extra["members"] = BatchEdges(batch.size, *carried).uncut_start(position)
    if walk.mixes:
        extra |= {"exact": exact, "mixes": walk.mixes, "draws": plan.draws}
    return replace(
        origin,
        position=position,
        after_end=False,
        cursor=cursor,
        checks=walk.checks,
        changes=changes,
        change_from=extra,
    )


def _carried(changes: str, plan: Plan, step: Step) -> Any:
    return json.loads(changes)["carried"].get(plan.paths[step.number])


def verify(split_log: SplitLog, origin: Place) -> None:
    """Once the first splits after a resume are in."""
    if not split_log.at(origin.position, exactly=True)[1].agrees(origin.checks):
        raise split_log.mismatch("than before the state was saved")


def compact(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def _crc(state: Mapping[str, Any]) -> int:
    return zlib.crc32(compact([state[name] for name in _FIELDS if name != "crc"]).encode())


def state_of(plan: Plan, place: Place) -> dict[str, Any]:
    """Its keys are fixed and its values flat, which is what distributed checkpoints need."""
    parts = {
        name: getattr(place, name) for name in ("cursor", "checks", "changes", "dormant", "change_from", "steering")
    }
    parts = {name: part for name, part in parts.items() if part}
    if place.repeats is not None:
        parts["repeats"] = place.repeats
    plan = plan.in_sequence(plan.variant(place.changes).sequence)
    state = {
        "version": plan.sequence,
        "epoch": place.epoch,
        "position": place.position,
        "after_end": int(place.after_end),
        "pipeline": compact(signature_of(plan, short=True)),
        "cursor": compact(parts),
    }
    return state | {"crc": _crc(state)}


def _checked(state: Any) -> dict[str, Any]:
    if not isinstance(state, Mapping):
        raise TypeError(f"a state is the dict that state_dict() returned, not a {type(state).__name__}")
    # Some checkpoint formats hand numbers back as arrays.
    state = {name: value.item() if hasattr(value, "item") else value for name, value in state.items()}
    if type(state.get("version")) is int and state["version"] > STATE_VERSION:
        raise FailedPrecondition(
            f"the state has version {state['version']}, and this release reads up to {STATE_VERSION}. "
            "Upgrade dataservice"
        )
    for name, kind in _FIELDS.items():
        if not isinstance(state.get(name), kind):
            fault = (
                f"its {name!r} is not {'a number' if kind is int else 'text'}"
                if name in state
                else f"it lacks {name!r}"
            )
            raise InvalidArgument(f"this is not what a loader's state_dict() returned: {fault}")
    if state["crc"] != _crc(state):
        raise InvalidArgument("the state was edited or damaged: its checksum is wrong. To pick an epoch, use set_epoch")
    return dict(state)


def place_of(state: Any, plan: Plan, is_among_ranks: bool = False) -> Place:
    state = _checked(state)
    theirs = Signature(*json.loads(state["pipeline"]))
    place = Place(state["epoch"], state["position"], bool(state["after_end"]), **json.loads(state["cursor"]))
    own = plan.in_sequence(state["version"])
    former = own  # with the files that the state's pipeline had
    advice = ""
    added: dict[str, Any] = {}
    for growth in added_files.growths(theirs, own):
        if (entry := added_files.entry_for(growth, theirs, own)) is None:
            advice = added_files.advice(growth)
        elif place.position and own is not plan:
            raise added_files.refusal(growth, "an epoch of an earlier release cannot go on without them")
        else:
            place = _with_growth(place, growth, entry, own)
            added[own.paths[growth.source.number]] = entry
            advice = advice or f"Files were also added to {growth.source.name}(). {added_files.WHAT_TO_DO}"
    if added:
        former = own.variant(compact(json.loads(NO_CHANGES) | {"added": added}))
    if (differs := difference(theirs, former, strict=False)) is not None:
        if state["version"] == 1 and is_of_refused_form(theirs, own):
            return _next_epoch(place, "its shuffle() gave an order that is now refused")
        if state["version"] == 1 and is_of_misread_files(theirs, own):
            return _next_epoch(place, "that release read its files otherwise")
        advice = advice or added_files.advice_for_snapshots(differs) or "To start an epoch afresh, use set_epoch"
        raise FailedPrecondition(
            f"the state was saved by another pipeline: {differs}. Only the size of the final batch, and the weights "
            f"and members of a mix of named datasets, may change. A source may also gain files. {advice}"
        )
    place = _with_valid_steering(place, theirs, own)
    if not place.position:
        return place
    if not {stage.gpus for stage in own.stages} <= {stage.gpus for stage in plan.stages}:
        return _next_epoch(place, "its order needs a step on GPUs, which now runs only to fill its snapshot")
    if is_among_ranks and plan.indexed and not own.indexed:  # their job is arranged for an indexed pipeline
        return _next_epoch(place, "its shuffle() mixed only the shards, and now mixes all records")
    if difference(theirs, former, strict=True) is not None:
        place = changed(place, theirs, own)
    if own is not plan:
        changes = json.loads(place.changes or own.changes) | {"sequence": own.sequence}
        place = replace(place, changes=compact(changes))
    starts_of(plan.variant(place.changes), plan.variant(place.changes).address(place.drawn_as), place.cursor)
    return place


def _with_growth(place: Place, growth: added_files.Growth, entry: dict[str, Any], plan: Plan) -> Place:
    """The exclusions keep their records. An epoch that has begun goes on without the added files."""
    if "excluded" in place.steering:
        excluded = added_files.renumbered(place.steering["excluded"], growth, entry, plan)
        place = replace(place, steering=place.steering | {"excluded": excluded})
    if not place.position:
        return place
    return replace(place, changes=compact(added_files.with_growth(place.changes, growth, entry, plan)))


def _with_valid_steering(place: Place, theirs: Signature, plan: Plan) -> Place:
    """A mix that the program now builds otherwise has the program's weights, and no longer those of `set_weights`."""
    if place.steering.get("version", 0) > STEERING_VERSION:
        raise FailedPrecondition("the state was steered by a later release. Upgrade dataservice")
    if "weights" not in place.steering:
        return place
    ours = signature_of(plan).mixes
    weights = {
        path: shares
        for path, shares in place.steering["weights"].items()
        if path in ours and list(ours[path].items()) == list(theirs.mixes[path].items())
    }
    return replace(place, steering=place.steering | {"weights": weights})


def _next_epoch(place: Place, reason: str) -> Place:
    """For a state whose epoch cannot be finished with the batches that it began with."""
    if not place.position:
        return Place(place.epoch, after_end=place.after_end)
    logger.warning(
        "the state was saved in epoch %d by an earlier release, and %s. The loader goes on with epoch %d",
        place.epoch,
        reason,
        place.epoch + 1,
    )
    return Place(place.epoch + 1, after_end=True)


def changed(place: Place, theirs: Signature, plan: Plan) -> Place:
    """The rest of the epoch is a variant of the plan, which takes over exactly where the former one stopped.

    The place's `changes` are those of the former plan, and its `steering` has the weights for the new one.
    """
    changes = json.loads(place.changes or NO_CHANGES)
    for path, weights in changes.get("weights", {}).items():
        theirs.mixes[path] = {name: weight for name, weight in weights.items() if weight}
    steered = {
        "weights": place.steering.get("weights"),
        "excluded": changes.get("excluded"),
        "added": changes.get("added"),
    }
    steered = {topic: value for topic, value in steered.items() if value}
    with_all_files = signature_of(plan)
    if steered:
        plan = plan.variant(compact(json.loads(NO_CHANGES) | steered))
    carried = changes["carried"]
    extra = copy.deepcopy(place.change_from)
    batch = final_batch(plan)
    if batch is not None and theirs.batch and batch.size != theirs.batch:
        extra["members"] = extra.get("members", place.position * theirs.batch)
        carried[plan.paths[batch.number]] = [place.position, extra["members"]]
    remix = Remix(plan, theirs, carried, extra, place.dormant, place.checks, with_all_files)
    cursor = remix.apply(extra.get("exact", copy.deepcopy(place.cursor)))
    floor = 0 if plan.last.tail else place.position
    if not plan.last.tail:
        cursor = [floor // plan.last.split_length, floor, [], cursor and cursor[3]]
    if "exact" in extra:
        extra["exact"] = cursor
    varied = compact({"floor": floor, "carried": carried, "draws": extra.get("draws", changes["draws"])} | steered)
    return replace(
        place,
        after_end=False,
        cursor=cursor,
        checks=remix.checks,
        changes=varied,
        dormant=remix.dormant,
        change_from=extra,
    )
