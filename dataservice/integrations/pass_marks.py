"""What a pass may change in an iterable dataset, and in the datasets that it wraps: integers, lists and generators."""

import inspect
import json
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from dataservice.dataset.plan.code_walk import CodeWalk, attributes_of
from dataservice.dataset.primitives import generators

_COMPARED_ITEMS = 64


class _Mark(NamedTuple):
    owner: Any
    name: str
    value: int | list[Any] | str
    """A generator's state is text."""

    @property
    def comparable(self) -> tuple[int, str, Any]:
        value = tuple(map(id, self.value[:_COMPARED_ITEMS])) if isinstance(self.value, list) else self.value
        return id(self.owner), self.name, value


class PassMarks:
    """Their values at one moment. Without `whole_lists`, it keeps only the start of each list."""

    def __init__(self, dataset: Any, whole_lists: bool = False) -> None:
        walk = CodeWalk({"": dataset})
        self._assigned = walk.assigned | walk.changed_attributes
        self._marks: list[_Mark] = []
        wrapped = (one for one in walk.objects if issubclass(type(one), IterableDataset) and one is not dataset)
        for owner in (dataset, *wrapped):
            # `self.epoch += 1` may start from an attribute of the class.
            inherited = {name: inspect.getattr_static(owner, name, None) for name in sorted(self._assigned)}
            counters = {name: value for name, value in inherited.items() if type(value) is int}
            for name, value in (counters | attributes_of(owner)).items():
                if generators.is_generator(value):
                    self._marks.append(_Mark(owner, name, generators.as_json(generators.state_of(value))))
                elif type(value) is list:
                    self._marks.append(_Mark(owner, name, value[: None if whole_lists else _COMPARED_ITEMS]))
                elif type(value) is int:
                    self._marks.append(_Mark(owner, name, value))

    def equal(self, other: "PassMarks") -> bool:
        return [mark.comparable for mark in self._marks] == [mark.comparable for mark in other._marks]

    def may_change_after(self, started: "PassMarks") -> bool:
        """`started` is from after a pass's first sample. Whether the rest of that pass may change the dataset."""
        now = {mark.comparable for mark in started._marks}
        is_yet_to_be_assigned = any(mark.name in self._assigned and mark.comparable in now for mark in self._marks)
        return is_yet_to_be_assigned or any(isinstance(mark.value, str) for mark in self._marks)

    def restore(self) -> None:
        """Needs `whole_lists`."""
        for owner, name, value in self._marks:
            if isinstance(value, str):
                generators.set_state(getattr(owner, name), json.loads(value))
            else:
                setattr(owner, name, value)
