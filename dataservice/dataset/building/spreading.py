"""Starts a new stage before a `map` that follows `map_split` or buckets, so that all executors can share that map.

Those two steps take a whole split on one executor. A map in their stage would run on that executor too.
"""

import dataclasses

from dataservice.dataset.snapshot.staged import StoredBoundary
from dataservice.dataset.steps.boundary import Spread
from dataservice.dataset.steps.grouping import BatchBySize, GroupBy
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.regroup import BucketByLength, MapSplit, Regroup
from dataservice.dataset.steps.step import Step

# Part of the sequence: the length of the new stage's splits. Buckets give batches, and `map_split` mostly samples.
_SPLIT_SIZES: dict[type[Step], int] = {BatchBySize: 1, BucketByLength: 1, GroupBy: 1, MapSplit: 4}


def with_spread_maps(step: Step, is_regrouped_later: bool = False) -> Step:
    """The same elements in the same order. The steps before a snapshot stay as they are.

    `is_regrouped_later` says that a later step of the stage takes whole splits. A new stage would change its groups.
    """
    if isinstance(step, StoredBoundary):
        return step
    is_regrouped = not step.counted and (is_regrouped_later or isinstance(step, Regroup))
    inputs = tuple(with_spread_maps(source, is_regrouped) for source in step.inputs)
    if type(step) is Map and not step.is_threaded and not is_regrouped and (size := _split_size_after(inputs[0])):
        inputs = (Spread(inputs=inputs, split_size=size),)
    return step if inputs == step.inputs else dataclasses.replace(step, inputs=inputs)


def _split_size_after(step: Step) -> int | None:
    """None unless the latest step of this stage that takes whole splits is `map_split` or buckets."""
    while not step.counted and step.inputs and not isinstance(step, Regroup):
        step = step.input
    return _SPLIT_SIZES.get(type(step))
