"""The steps that batch a split's elements by what a function says of each: `batch_by_size` and `group_by`."""

import itertools
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from dataservice import nest
from dataservice._native import loops
from dataservice._native.collate import Collator
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.padding import pad
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.primitives.tags import Tag, join_tags
from dataservice.dataset.steps.regroup import Regroup
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument


class _Member(NamedTuple):
    arrival: int
    position: int
    measure: Any
    """Its size or its key."""
    element: Any


def _members_of(items: Items) -> list[_Member]:
    return [_Member(arrival, position, *examined) for arrival, (position, examined) in enumerate(items)]


@dataclass(eq=False, kw_only=True, repr=False)
class Grouping(Regroup):
    """`code` is (the function that measures an element, collate or None)."""

    name: str

    wants_long_splits = True
    joins_tags = True

    @property
    def has_code(self) -> bool:
        return True

    def _batches(self, members: list[_Member]) -> list[list[_Member]]:
        raise NotImplementedError

    def _default_collate(self, rows: list[Any]) -> Any:
        raise NotImplementedError

    def _regroup(self, items: Items, scope: Scope) -> Items:
        batches = self._batches(_members_of(items))
        batches.reverse()
        while batches:  # popping frees each batch's members as soon as they are collated
            batch = batches.pop()
            position = batch[0].position
            if type(position) is Tag:
                position, stays = join_tags([member.position for member in batch])
                batch = list(itertools.compress(batch, stays))
            yield position, self._collate(batch, scope)

    def _collate(self, batch: list[_Member], scope: Scope) -> Any:
        rows = [member.element for member in batch]
        collate = self.code[1]
        try:
            return self._default_collate(rows) if collate is None else loops.call(collate, rows)
        except USER_ERRORS as error:
            return self.fail(error, [member.position for member in batch], scope)


@dataclass(eq=False, kw_only=True, repr=False)
class BatchBySize(Grouping):
    """A *group* is one batch for each rank. Its members are neighbours in size, dealt to its batches in turn."""

    budget: float
    sorted_together: int
    """The argument `window`, which is the length of the stage's splits."""
    group: int

    @property
    def label(self) -> str:
        group = f", group={self.group}" if self.group > 1 else ""
        return f"batch_by_size({self.name}, {self.budget:.10g}, window={self.sorted_together}{group})"

    def _examine(self, element: Any) -> Any:
        size = float(loops.call(self.code[0], element))
        if not size >= 0:
            raise InvalidArgument(f"a size must be a number from 0 up, and {self.name} gave {size}")
        if size > self.budget:
            raise InvalidArgument(
                f"an element of size {size:.10g} does not fit the budget of {self.budget:.10g}. "
                "Raise the budget, or filter out or cut such elements first"
            )
        return size, element

    def _default_collate(self, rows: list[Any]) -> Any:
        return pad(rows, 0, 1)

    def _batches(self, members: list[_Member]) -> list[list[_Member]]:
        groups = self._groups(sorted(members, key=operator.attrgetter("measure"), reverse=True))
        self._complete_last(groups)
        # Groups leave in the order in which their largest members came, so a shuffled input gives shuffled sizes.
        groups.sort(key=lambda group: (len(group) < self.group, group[0].arrival))
        return [
            sorted(group[turn :: self.group], key=operator.attrgetter("arrival"))
            for group in groups
            for turn in range(min(self.group, len(group)))
        ]

    def _groups(self, largest_first: list[_Member]) -> list[list[_Member]]:
        groups = []
        start = 0
        while start < len(largest_first):
            largest = largest_first[start].measure
            all_fit = largest * len(largest_first) <= self.budget
            batch_size = len(largest_first) if all_fit else int(self.budget // largest)
            groups.append(largest_first[start : start + batch_size * self.group])
            start += batch_size * self.group
        return groups

    def _complete_last(self, groups: list[list[_Member]]) -> None:
        """If the last group lacks a member for some batch, it takes the smallest that other groups can spare."""
        for earlier in reversed(groups[:-1]):
            while len(groups[-1]) < self.group < len(earlier):
                groups[-1].insert(0, earlier.pop())


def sorted_together(steps: list[Step]) -> int | None:
    """The length of a stage's splits, if one of these steps of the stage decides it."""
    return max((step.sorted_together for step in steps if isinstance(step, BatchBySize)), default=None)


def _plain_key(key: Any) -> Any:
    """Tensors are hashed by identity, and arrays and lists not at all. So their values stand for them."""
    key = key.tolist() if hasattr(key, "tolist") else key
    parts = nest.children(key) if isinstance(key, (list, tuple)) else None
    if parts is not None:
        return tuple(map(_plain_key, parts.values()))
    if isinstance(key, float) and key != key:
        raise InvalidArgument("a key must not be NaN, which equals no other key")
    return key


@dataclass(eq=False, kw_only=True, repr=False)
class GroupBy(Grouping):
    size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.size

    @property
    def label(self) -> str:
        return f"group_by({self.name}, {self.size})"

    def _examine(self, element: Any) -> Any:
        key = _plain_key(loops.call(self.code[0], element))
        try:
            hash(key)
        except TypeError:
            raise TypeError(f"a key must be a number, a string or a tuple, not a {type(key).__name__}") from None
        return key, element

    def _default_collate(self, rows: list[Any]) -> Any:
        return Collator(len(rows), None).fill(iter(rows), Failure)

    def _batches(self, members: list[_Member]) -> list[list[_Member]]:
        """A batch leaves when its last member arrives."""
        by_key: dict[Any, list[_Member]] = {}
        for member in members:
            by_key.setdefault(member.measure, []).append(member)
        batches = [
            alike[start : start + self.size] for alike in by_key.values() for start in range(0, len(alike), self.size)
        ]
        return sorted(batches, key=lambda batch: batch[-1].arrival)
