"""Builds a `cache()`: marks the latest steps whose elements come again in each epoch. `plan/caching.py` serves them."""

import dataclasses
import itertools
import secrets

from dataservice.dataset.building import dividing
from dataservice.dataset.plan.caching import CacheMark, is_plain_map
from dataservice.dataset.snapshot.staged import StoredBoundary
from dataservice.dataset.steps import cache_keys
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.indexed_sources import FromArrays, Range
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument


def _has_fixed_order(step: Step) -> bool:
    if isinstance(step, StoredBoundary):
        return True
    return not (cache_keys.is_random(step) or cache_keys.reshuffles(step)) and all(map(_has_fixed_order, step.inputs))


def _comes_again(step: Step) -> bool:
    """Whether another epoch has the same elements, in whatever order."""
    if isinstance(step, StoredBoundary):
        return True
    if step.elementwise or cache_keys.only_reorders(step):
        return not cache_keys.is_random(step) and all(map(_comes_again, step.inputs))
    return all(map(_has_fixed_order, step.inputs))


def _rebuilt(step: Step, inputs: tuple[Step, ...], mark: str) -> Step:
    if inputs == step.inputs and mark == step.cache:
        return step
    copy = dataclasses.replace(step, inputs=inputs, cache=mark)
    dividing.note_copy(step, copy)
    return copy


class _Marker:
    def __init__(self, max_bytes: int | None) -> None:
        self._cache = f"{secrets.token_hex(12)} {max_bytes or 0}"
        self._numbers = itertools.count()
        self.keeps_something = False

    def marked(self, step: Step, is_covered: bool = False) -> Step:
        """`is_covered` says that the step does not run for an element which a later mark finds."""
        if isinstance(step, StoredBoundary):  # the steps before a snapshot run only once
            return step
        if isinstance(step, (Range, FromArrays)):
            self.keeps_something = True  # in memory already
            return step
        mark = step.cache
        if not is_covered and self._can_keep(step):
            self.keeps_something = True
            mark = CacheMark(f"{self._cache} {next(self._numbers)}")
            is_covered = True
        if not step.counted:
            is_covered = is_covered and is_plain_map(step.input)
        elif isinstance(step, Boundary):
            is_covered = False
        return _rebuilt(step, tuple(self.marked(source, is_covered) for source in step.inputs), mark)

    @staticmethod
    def _can_keep(step: Step) -> bool:
        is_indexed_source = step.counted and not step.inputs
        if not (isinstance(step, Map) or is_indexed_source) or not _comes_again(step):
            return False
        if step.counted:
            return cache_keys.has_keys(step)
        if not is_plain_map(step):
            raise InvalidArgument(
                f"cache() cannot keep the results of {step.label}, which has threads and follows a step that loses "
                f"the count, such as filter. Write resplit(32) just before that map"
            )
        return True


def cached(step: Step, max_bytes: int | None) -> Step:
    marker = _Marker(max_bytes)
    marked = marker.marked(step)
    if not marker.keeps_something:
        raise InvalidArgument(
            "cache() would keep nothing here. It keeps what an indexed source or a map gives, and a stream is read "
            "again in each epoch. Put cache() after the costly map and before any random step, or store the stream "
            "with snapshot(path)"
        )
    return marked


def without_caches(step: Step) -> Step:
    return _rebuilt(step, tuple(map(without_caches, step.inputs)), "")
