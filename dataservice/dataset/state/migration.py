"""Recognises a state of sequence version 1 whose pipeline is refused today, or whose files were misread."""

import dataclasses
import itertools
from collections.abc import Iterator

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.signature import Signature, difference
from dataservice.dataset.steps.boundary import Boundary, positional
from dataservice.dataset.steps.index import Shuffle
from dataservice.dataset.steps.shards import Interleave
from dataservice.dataset.steps.step import Step

_MAX_TRIES = 64


def is_of_refused_form(theirs: Signature, plan: Plan) -> bool:
    """Whether undoing some of those edits makes `plan`, which is of sequence version 1, the state's pipeline."""
    for edits in itertools.islice(_combinations(_possible_edits(plan)), _MAX_TRIES):
        former = Plan.of(_undone(plan.steps[-1], edits), plan.options)
        if difference(theirs, former, strict=False) is None:
            return True
    return False


def is_of_misread_files(theirs: Signature, plan: Plan) -> bool:
    """Whether the state's pipeline read the files of one of these sources, and got other records from them."""
    former = {getattr(step.code, "misread_listing", None) for step in plan.steps if step.known_by_arguments}
    words = {word for entry in theirs.steps.values() for word in entry.split()}
    return any(f"listing={listing}" in words for listing in former if listing)


def _possible_edits(plan: Plan) -> list[tuple[int, str]]:
    """Each is the number of a shuffle, and an argument that the user may have had to add."""
    edits = []
    for step in plan.steps:
        if isinstance(step, Shuffle) and not step.reshuffle:
            edits.append((step.number, "reshuffle"))
        if isinstance(step, Shuffle) and isinstance(_source(step.input), Interleave):
            edits.append((step.number, "buffer_size"))
    return edits


def _combinations(edits: list[tuple[int, str]]) -> Iterator[set[tuple[int, str]]]:
    if edits:
        yield set(edits)
    for count in range(1, len(edits)):
        yield from map(set, itertools.combinations(edits, count))


def _source(step: Step) -> Step:
    while step.elementwise:
        step = step.input
    return step


def _undone(step: Step, edits: set[tuple[int, str]], reshuffled: bool = False) -> Step:
    """With `reshuffled`, the shuffle after this step had a new order in each epoch, and so had the shards."""
    if isinstance(step, Shuffle):
        reshuffled = (step.number, "reshuffle") in edits
    elif not (step.elementwise or isinstance(step, Interleave)):
        reshuffled = False
    inputs = tuple(_undone(source, edits, reshuffled) for source in step.inputs)
    if (step.number, "buffer_size") in edits:
        (source,) = inputs
        was_added = type(source) is Boundary and source.split_size is None and not source.input.counted
        return source.input if was_added else source
    if step.counted and not isinstance(step, Boundary) and not step.elementwise:
        inputs = tuple(map(positional, inputs))
    if reshuffled and isinstance(step, (Shuffle, Interleave)):
        return dataclasses.replace(step, inputs=inputs, reshuffle=True)
    return dataclasses.replace(step, inputs=inputs)
