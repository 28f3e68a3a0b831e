"""Serves a step's elements from the memory of a `cache()`, and stores those that are missing.

`cache()` adds no step. It marks steps (`building/caching.py`), and a stage attaches an observer to each marked one. So
the splits, the seeds and the saved states are those of the pipeline without it.

An element is stored only if making it used no random generator and no `ds.context()`. Leaving out its making then
changes neither the element nor the draws that follow.
"""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataservice import pickling
from dataservice.dataset.plan.code_walk import CodeWalk
from dataservice.dataset.primitives import generators, seeding, variation
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.cache_memory import Entry, memory_named
from dataservice.dataset.primitives.observer import Items, ObservedStep, Read, StepObserver, Transform
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps import cache_keys
from dataservice.dataset.steps.boundary import own_steps
from dataservice.dataset.steps.mapping import Map
from dataservice.dataset.steps.step import Step

logger = logging.getLogger("dataservice")

_UNREADABLE = object()


class CacheMark(str):
    """The value of `Step.cache`: the cache's name, its budget or 0, and the number of this mark among the cache's.

    It keeps the cache's memory for as long as a dataset has the step.
    """

    def __init__(self, _: str) -> None:
        name, max_bytes, self.number = self.split()
        self.memory = memory_named(name, int(max_bytes) or None)

    def __reduce__(self) -> Any:
        return CacheMark, (str(self),)


def is_plain_map(step: Step) -> bool:
    """Whether it can be called for one element at a time, after the count is lost."""
    return type(step) is Map and not (step.counted or step.random or step.is_threaded)


class _Cache(StepObserver):
    """For the marked step. `steps` are those that do not run for an element which is found."""

    def __init__(self, marked: Step, steps: list[Step]) -> None:
        self._mark = CacheMark(marked.cache)
        self._memory = self._mark.memory
        self._marked = marked
        self._steps = steps
        self._generators: list[Any] | None = None
        """Those that the steps' code holds. None until the first element has been made, which may create them."""
        self._varied = 0

    def _find(self, key: bytes | None) -> Entry | None:
        return None if key is None else self._memory.find(key)

    def _load(self, entry: Entry) -> Any:
        try:
            return pickling.loads(self._memory.load(entry))
        except Exception:  # such as an object that can be pickled, but not unpickled
            return _UNREADABLE

    def _states(self) -> list[Any]:
        held = [generators.as_json(generators.state_of(one)) for one in self._generators or ()]
        return [seeding.generator_states(), held]

    def _make(self, elements: Iterator[Any], key: bytes | None, watch: variation.Watch) -> Any:
        """Takes the next element. Once `watch` has seen a draw, later ones may have been made ahead with that."""
        if self._generators is not None and (watch.has_varied or self._memory.is_full):
            return next(elements)
        before = self._states()
        with watch:
            element = next(elements)
        watch.has_varied |= self._states() != before
        if watch.has_varied:
            self._note_variation()
        if self._generators is None:
            self._generators = self._find_generators()
            watch.has_varied |= bool(self._generators)
        if key is not None and not watch.has_varied and (value := cache_keys.pickled(element)) is not None:
            self._memory.add(key, value)
        return element

    def _find_generators(self) -> list[Any]:
        code = {
            f"step {step.number}": (step.code, step.made_by_setup if isinstance(step, Map) else ())
            for step in self._steps
            if step.code is not None and not step.known_by_arguments
        }
        return list(CodeWalk(code).generators.values())

    def _note_variation(self) -> None:
        self._varied += 1
        if self._varied == 2:  # the first time may only have been an import of torch
            logger.warning(
                "cache() does not keep the elements for which %s, or a step before it, draws random numbers or calls "
                "ds.context(). Move that work to a step after cache()",
                self._marked.label,
            )


class _CacheOfPositions(_Cache):
    """For a counted step. It reads only the positions that are missing."""

    def read(self, step: ObservedStep, read: Read, positions: Positions, scope: Scope) -> Iterator[Any]:
        keys = cache_keys.keys_of(self._marked, positions, scope, self._mark.number)
        entries = list(map(self._find, keys))
        if entries and self._generators is None:  # the stage looks for new generators after the first element
            entries[0] = None
        if None in entries and any(one.reads_ahead for one in self._steps):
            entries = [None] * len(entries)  # with fewer positions, such a step would make its draws at other moments
        missing = positions[np.array([entry is None for entry in entries], bool)]
        watch = variation.Watch()
        with watch:
            made = read(missing, scope) if len(missing) else iter(())
        for place, (key, entry) in enumerate(zip(keys, entries, strict=True)):
            if entry is None:
                yield self._make(made, key, watch)
            elif (element := self._load(entry)) is not _UNREADABLE:
                yield element
            else:
                yield next(read(positions[place : place + 1], scope))


class _CacheOfCalls(_Cache):
    """For consecutive maps after the count is lost. The last one looks its input up, and calls them all if it must."""

    def transform(self, step: ObservedStep, transform: Transform, items: Items, scope: Scope) -> Items:
        return self._through_cache(items, scope) if step is self._marked else items

    def _through_cache(self, items: Items, scope: Scope) -> Items:
        for position, given in items:
            key = cache_keys.key_of_content(given, self._mark.number)
            entry = None if self._generators is None else self._find(key)
            element = _UNREADABLE if entry is None else self._load(entry)
            if element is _UNREADABLE:
                element = self._make(self._called(position, given, scope), key, variation.Watch())
            yield position, element

    def _called(self, position: int, given: Any, scope: Scope) -> Iterator[Any]:
        items: Items = iter([(position, given)])
        for step in self._steps:
            items = step._transform(items, scope)
        return (element for _, element in items)


def attach_caches(steps: list[Step]) -> None:
    """For the steps of one stage."""
    for step in steps:
        if not step.cache or any(isinstance(observer, _Cache) for observer in step.observers):
            continue
        if step.counted and cache_keys.has_keys(step):
            _CacheOfPositions(step, list(own_steps(step))).attach(step)
        elif is_plain_map(step):
            maps = [step]
            while is_plain_map(maps[0].input) and not maps[0].input.cache:
                maps.insert(0, maps[0].input)
            cache = _CacheOfCalls(step, maps)
            for one in maps:
                cache.attach(one)
