"""A stage that follows single records through its steps, to name them or to leave them out.

**Naming.** With `names_records`, the stage notes the source records behind each element of its latest split.

**Excluding.** An exclusion must not move any element that the loop has already received, or a resume would lose or
repeat samples. A split of which the loop had used a part at that time is *touched*, and must keep its count:

    In an untouched split   An excluded element is dropped before the stage's filters, packing and buckets see it.
    In a touched split      It is processed as before, and only marked. Its origin carries the mark to later stages.
                            `pack` and buckets take it out of its row or batch, and keep their count.
    In the stage that ends in `DropExcluded`
                            Marked elements are dropped, from the first one that the loop had not received.

A stage whose positions a later `take`, `skip`, `shard` or `zip` relies on only ever marks.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, cast

import numpy as np

from dataservice.dataset.plan.lineage import Reading, readings
from dataservice.dataset.plan.stage import Stage
from dataservice.dataset.primitives.addresses import Address, Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.primitives.tags import Tag
from dataservice.dataset.steps.exclusion import DropExcluded
from dataservice.dataset.steps.index import Stride, Take, Zip
from dataservice.dataset.steps.regroup import Regroup
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition

_MARK = 1 << 62
"""A marked element's origin is this plus the number of its exclusion. No source is that long."""
_NONE = np.iinfo(np.int64).max

SourceRecord: TypeAlias = tuple[int, int]
"""The number of a source's step, and of a record in it."""
FAILED: SourceRecord = (-1, 0)
"""Stands for the records at and after a failure in an earlier stage."""


class CannotExclude(FailedPrecondition):
    """An excluded record has reached a step that cannot give it up any more."""


class Exclusion(NamedTuple):
    """One `exclude` call."""

    edges: Mapping[int, Positions]
    """By the number of a source's step: where runs of excluded records start and stop, in turn."""
    touched: Mapping[str, int]
    """By `stream_key`: the first split that the loop had used nothing of."""
    since: Sequence[int]
    """The split of the dropping stage in which it starts, and how many of that split's elements had been received."""


def stream_key(head_path: str, address: Address) -> str:
    """Names a stream within an epoch. The name stays when a mix gains or loses members."""
    return f"{head_path} {address.pass_key}"


def records_behind(step: Step, positions: Positions, scope: Scope) -> list[list[SourceRecord]]:
    """For each position of a counted step. The chunks of earlier stages must have `content.records`."""
    found: list[list[SourceRecord]] = [[] for _ in range(len(positions))]
    parts: list[tuple[int, int, list[SourceRecord]]] = []
    for reading in readings(step, positions, scope):
        parts += zip(reading.ranks.tolist(), reading.owners.tolist(), _records_of(reading), strict=True)
    for _, owner, records in sorted(parts, key=operator.itemgetter(0)):
        found[owner] += records
    return found


def _records_of(reading: Reading) -> list[list[SourceRecord]]:
    if (source := reading.source) is not None:
        return [[(source.number, record)] for record in reading.records.tolist()]
    stream = reading.scope.inputs.streams[cast(Any, reading.step).address(reading.scope)]
    numbers, indices = stream._find(reading.positions)
    chunks = stream.chunks
    places = zip(numbers.tolist(), indices.tolist(), strict=True)
    return [chunks[number].content.records[index] if number < len(chunks) else [FAILED] for number, index in places]


def _mixes_elements(step: Step) -> bool:
    """Whether an output may hold several inputs, without the step saying which."""
    return not step.elementwise and not (isinstance(step, Regroup) and step.joins_tags)


class TaggedStage(Stage):
    """The plan calls `follow` once it has all its stages."""

    def follow(self, head_path: str, later: Sequence[Step], exclusions: Sequence[Exclusion], names: bool) -> None:
        """`later` are the steps from the one after this stage to the pipeline's end."""
        self._head_path = head_path
        self._exclusions = exclusions
        self.names_records = names
        self.records: list[list[SourceRecord]] = []
        """With `names_records`: for each element of the latest split."""
        groups = [step for step in self.tail if not step.elementwise]
        self._only_marks = not groups and any(isinstance(step, (Stride, Take, Zip)) for step in later)
        self._drops_marked = isinstance(self.last, DropExcluded)
        self.obstacle = self._find_obstacle(groups, later)
        """The step that a marked element cannot pass."""

    def _find_obstacle(self, groups: list[Step], later: Sequence[Step]) -> Step | None:
        for step in groups:
            following = [*self.tail[self.tail.index(step) + 1 :], *later]
            # A row that has lost a member might pass a later filter that it failed before, and move all after it.
            may_recount = any(not one.keeps_count and not isinstance(one, DropExcluded) for one in following)
            if _mixes_elements(step) or may_recount:
                return step
        return None

    def _items(self, splits: range, end: int, scope: Scope) -> Iterator[Items]:
        positions = self.positions(splits, end)
        marks = self._marks(positions, scope)
        if not self.names_records and not marks.any():
            yield from super()._items(splits, end, scope)
            return
        first = self.start_of(splits.start)
        for split in splits:
            own = slice(self.start_of(split) - first, (split + 1) * self.split_length - first)
            yield self._split_items(split, positions[own], marks[own], scope)

    def _marks(self, positions: Positions, scope: Scope) -> Positions:
        """For each position of the head, the number of the first exclusion that removes it, or 0."""
        marks = np.full(len(positions), _NONE)
        for reading in readings(self.head, positions, scope) if self._exclusions else ():
            if (source := reading.source) is None:
                origins = reading.step.origins(reading.positions, reading.scope)
                is_marked = origins > _MARK
                np.minimum.at(marks, reading.owners[is_marked], origins[is_marked] - _MARK)
                continue
            records = reading.records
            for number, exclusion in enumerate(self._exclusions, 1):
                if source.number in exclusion.edges:
                    is_hit = exclusion.edges[source.number].searchsorted(records, "right") % 2 == 1
                    np.minimum.at(marks, reading.owners[is_hit], number)
        return np.where(marks == _NONE, 0, marks)

    def _split_items(self, split: int, positions: Positions, marks: Positions, scope: Scope) -> Items:
        self.records = []
        if not len(positions):
            return
        first = int(positions[0])
        if self.tail and not self._only_marks:
            key = stream_key(self._head_path, scope.address)
            is_kept = np.array([True, *(split < exclusion.touched.get(key, 0) for exclusion in self._exclusions)])
            places = np.flatnonzero(is_kept[marks])
            positions = positions[places]
            marks = marks[places]
        if not len(positions):
            return
        if self.obstacle is not None and marks.any():
            yield first, self._refusal(self.obstacle)
            return
        listed = positions.tolist()
        origins = dict(zip(listed, self.head.origins(positions, scope).tolist(), strict=True))
        behind = (
            dict(zip(listed, records_behind(self.head, positions, scope), strict=True)) if self.names_records else {}
        )
        tags = [Tag(position, (position,), mark) for position, mark in zip(listed, marks.tolist(), strict=True)]
        items: Items = zip(tags, self.head.read(positions, scope), strict=False)
        for step in self.tail:
            items = self._through(step, items, scope)
        given = 0
        for position, element in items:
            tag = cast(Tag, position)
            if self._drops_marked and tag.exclusion and (split, given) >= tuple(self._since(tag)):
                continue
            if type(element) is not Failure or element.skipped_by is None:
                given += 1
                if self.names_records:
                    self.records.append([record for member in tag.members for record in behind[member]])
            yield _origin_of(tag, origins), element

    def _since(self, tag: Tag) -> Sequence[int]:
        return self._exclusions[tag.exclusion - 1].since

    def _through(self, step: Step, items: Items, scope: Scope) -> Items:
        """Runs a step of the tail. An excluded record's error goes with the record."""
        if not step.tolerant and not step.catches_failures:
            items = itertools.filterfalse(_is_excluded_failure, items)
        items = _tagged_with_all_taken(step, items, scope) if _mixes_elements(step) else step.transform(items, scope)
        return items if step.tolerant else itertools.filterfalse(_is_excluded_failure, items)

    @staticmethod
    def _refusal(step: Step) -> Failure:
        error = CannotExclude(
            f"an excluded record is among the elements that {step.label} is working on, and the loop has received "
            "some of the results. Exclude it at an earlier state, at a later step, or between epochs"
        )
        return Failure(error, "in exclude()", final=True)


def _origin_of(tag: Tag, origins: Mapping[int, int]) -> int:
    if tag.exclusion:
        return _MARK + tag.exclusion
    has_lost_first_member = origins[tag] > _MARK
    return origins[tag.members[0] if has_lost_first_member else tag]


def _is_excluded_failure(item: tuple[int, Any]) -> bool:
    position, element = item
    return type(element) is Failure and bool(cast(Tag, position).exclusion) and element.skipped_by is None


def _tagged_with_all_taken(step: Step, items: Items, scope: Scope) -> Items:
    """Any element that the step has taken may be part of its next result."""
    taken: list[int] = []

    def noted() -> Items:
        for position, element in items:
            taken.extend(cast(Tag, position).members)
            yield position, element

    members: tuple[int, ...] = ()
    for position, element in step.transform(noted(), scope):
        members = members if len(members) == len(taken) else tuple(taken)
        yield Tag(position, members), element
