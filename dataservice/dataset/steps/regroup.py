"""The steps that take a whole split and give it back in other groups: `map_split` and buckets."""

import bisect
import itertools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from dataservice._native import loops
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.padding import pad
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.primitives.tags import Tag, join_tags
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.step import Step


class Regroup(Step):
    keeps_count = False
    joins_tags: ClassVar[bool] = False
    """Whether it calls `join_tags` for each group if its positions are tags, and leaves out the members as told."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = 1

    def _examine(self, element: Any) -> Any:
        """What `_regroup` gets for an element. What it raises is that element's failure."""
        return element

    def _regroup(self, items: Items, scope: Scope) -> Items:
        raise NotImplementedError

    def _ends_split(self, failure: Failure) -> bool:
        return failure.final or (failure.skipped_by is None and not self.tolerant)

    def _transform(self, items: Items, scope: Scope) -> Items:
        """Failures are set aside, and follow the groups. One that nothing can catch ends the split."""
        failures: list[tuple[int, Failure]] = []

        def sound() -> Items:
            for position, element in items:
                try:
                    element = element if type(element) is Failure else self._examine(element)
                except USER_ERRORS as error:
                    element = self.fail(error, [position], scope)
                if type(element) is not Failure:
                    yield position, element
                    continue
                failures.append((position, element))
                if self._ends_split(element):
                    return

        yield from self._regroup(sound(), scope)
        yield from failures


@dataclass(eq=False, kw_only=True, repr=False)
class MapSplit(Regroup):
    name: str

    @property
    def label(self) -> str:
        return f"map_split({self.name})"

    @property
    def has_code(self) -> bool:
        return True

    def _regroup(self, items: Items, scope: Scope) -> Items:
        first = next(items, None)
        if first is None:
            return
        position = first[0]

        def elements() -> Iterator[Any]:
            nonlocal position
            for position, element in itertools.chain([first], items):  # noqa: B007
                yield element

        try:
            for result in loops.Guarded(loops.call(self.code, elements())):
                yield position, result
        except USER_ERRORS as error:
            yield position, self.fail(error, [position], scope)


class _Member(NamedTuple):
    arrival: int
    position: int
    element: Any


@dataclass(eq=False, kw_only=True, repr=False)
class BucketByLength(Regroup):
    """`code` is (length function, collate or None)."""

    name: str
    boundaries: list[float]
    batch_sizes: list[int]
    group: int

    wants_long_splits = True
    joins_tags = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = min(self.batch_sizes)

    @property
    def label(self) -> str:
        return f"bucket_by_length({self.name}, {len(self.batch_sizes)} buckets)"

    @property
    def has_code(self) -> bool:
        return True

    def _examine(self, element: Any) -> Any:
        return float(loops.call(self.code[0], element)), element

    def _regroup(self, items: Items, scope: Scope) -> Items:
        buckets: list[list[_Member]] = [[] for _ in self.batch_sizes]
        for arrival, (position, (length, element)) in enumerate(items):
            buckets[bisect.bisect_right(self.boundaries, length)].append(_Member(arrival, position, element))
        self._complete_groups(buckets)
        groups = [
            group for bucket, size in zip(buckets, self.batch_sizes, strict=True) for group in self._cut(bucket, size)
        ]
        del buckets
        # A group leaves when its last member arrives. Popping frees each as soon as it is collated.
        groups.sort(key=lambda group: group[-1][-1].arrival, reverse=True)
        while groups:
            for batch in groups.pop():
                position = batch[0].position
                if type(position) is Tag:
                    position, stays = join_tags([member.position for member in batch])
                    batch[:] = itertools.compress(batch, stays)
                yield position, self._collate(batch, scope)

    def _lacking(self, count: int, size: int) -> int:
        """How many more elements it takes to leave no batch of whole groups empty."""
        return max(0, divide_up(count, self.group * size) * self.group - count)

    def _complete_groups(self, buckets: list[list[_Member]]) -> None:
        """Moves a few elements to longer buckets, where they cost only padding, so that groups are whole."""
        for number in reversed(range(len(buckets))):
            bucket = buckets[number]
            size = self.batch_sizes[number]
            if self._lacking(len(bucket), size) <= sum(map(len, buckets[:number])):
                for shorter in reversed(buckets[:number]):
                    while shorter and self._lacking(len(bucket), size):
                        bucket.append(shorter.pop())
                continue
            # Too few are left for a group. They join the nearest bucket that has room for them.
            left = [member for rest in buckets[: number + 1] for member in rest]
            spare = len(left) % self.group if size == 1 else len(left)
            for rest in buckets[: number + 1]:
                rest.clear()
            for longer, longer_size in zip(buckets[number + 1 :], self.batch_sizes[number + 1 :], strict=True):
                if longer and longer_size > 1:
                    longer += left[len(left) - spare :]
                    del left[len(left) - spare :]
                    break
            bucket += left
            break
        for bucket in buckets:
            bucket.sort(key=operator.attrgetter("arrival"))

    def _cut(self, bucket: list[_Member], size: int) -> Iterator[list[list[_Member]]]:
        """Groups of full batches, and then of the rest, spread evenly."""
        whole, rest = divmod(len(bucket), self.group * size)
        if whole and 0 < rest < self.group and size > 1:
            whole = whole - 1
            rest = rest + self.group * size
        count = min(rest, divide_up(rest, self.group * size) * self.group)
        sizes = [size] * (whole * self.group) + [divide_up(rest - number, count) for number in range(count)]
        members = iter(bucket)
        batches = [list(itertools.islice(members, length)) for length in sizes]
        for start in range(0, len(batches), self.group):
            yield batches[start : start + self.group]

    def _collate(self, batch: list[_Member], scope: Scope) -> Any:
        rows = [member.element for member in batch]
        collate = self.code[1]
        try:
            return pad(rows, 0, 1) if collate is None else loops.call(collate, rows)
        except USER_ERRORS as error:
            return self.fail(error, [member.position for member in batch], scope)
