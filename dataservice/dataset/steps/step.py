"""The base of every step.

A *counted* step maps each of its positions to positions of its inputs, so any element can be read by itself.
Any other step transforms a split's elements in order, and how many come out is known only afterwards.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple, final

import numpy as np

from dataservice.dataset.primitives.addresses import ENDLESS, Positions, Reach, static_reach
from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.primitives.failure import Failure, name_samples
from dataservice.dataset.primitives.observer import Items, Read, StepObserver, Transform
from dataservice.dataset.primitives.scope import Scope
from dataservice.errors import InvalidArgument
from dataservice.moved_modules import first_place

MAX_DEPTH = 200
MAX_STEPS = 100_000

KINDS: dict[str, type["Step"]] = {}


class Need(NamedTuple):
    step: "Step"
    positions: Positions
    scope: Scope


@dataclass(eq=False, kw_only=True, repr=False)
class Step:
    """Fields are plain JSON values, except `inputs` and `code`. The dispatcher plans with `code` left out.

    Saved states hold the names of the class and of its fields. A field that is added later needs a default.
    """

    inputs: tuple["Step", ...] = ()
    code: Any = None
    """The user's functions or data."""
    carried: Any = None
    """What the step takes over from its former self, for the rest of an epoch that was resumed with a change."""
    cache: str = ""
    """Names the `cache()` that keeps its elements, if one does. It has no bearing on the sequence."""

    keeps_count: ClassVar[bool] = True
    passes_elements: ClassVar[bool] = False
    """Whether it hands on its inputs' elements without looking at them or keeping them."""
    elementwise: ClassVar[bool] = False
    """Whether the order of its input has no bearing on which elements come out."""
    wants_long_splits: ClassVar[bool] = False
    catches_failures: ClassVar[bool] = False
    stops_failures: ClassVar[bool] = False
    """Whether no later step may catch a failure from before it."""
    known_by_arguments: ClassVar[bool] = False
    """Whether its `listing` or `key` says what it reads. Its code then holds what differs from host to host."""
    unsigned: ClassVar[tuple[str, ...]] = ()
    """The fields that may differ when a saved state is loaded."""
    added_later: ClassVar[tuple[str, ...]] = ()
    """The fields that outlines leave out at their defaults. A snapshot's key may include an outline."""

    def __init_subclass__(cls) -> None:
        KINDS[cls.__name__] = cls

    def __post_init__(self) -> None:
        self.depth: int = 1 + max((step.depth for step in self.inputs), default=0)
        self.step_count: int = 1 + sum(step.step_count for step in self.inputs)
        """Of the pipeline that ends here. A step that is used in two places counts twice."""
        check_size(self.depth, self.step_count)
        self.counted: bool = self.keeps_count and all(step.counted for step in self.inputs)
        self.indexed: bool = self.counted and all(step.indexed for step in self.inputs)
        """Whether every position can be read at once, with no earlier stage to wait for."""
        self.weight: int = max((step.weight for step in self.inputs), default=1)
        """How many samples one element holds."""
        self.maps: int = max((step.maps for step in self.inputs), default=0)
        """How many maps lie on the longest path up to here. It tells their draws under `threads` apart."""
        self._ranks: dict[str, int] = {}
        for step in self.inputs:
            for family, rank in step._ranks.items():
                self._ranks[family] = max(rank, self._ranks.get(family, 0))
        self.rank = 0
        self.length: int | None = self._measure()
        """Exact if `indexed`. Otherwise only what `len()` reports."""
        # The plan sets these on its own copy of the step.
        self.number = 0
        self.observers: tuple[StepObserver, ...] = ()
        self.splits_read = 0
        """About how many splits of earlier stages one pass over it reads. 0 if that is unknown."""
        self.tolerant = False
        """Whether a later step may catch a failure, so that work goes on after one."""
        self.writes_output = False
        """Whether its elements leave the stage untouched."""

    def _take_rank(self, family: str) -> None:
        """Tells this step's keys from those of earlier steps of its family. Later steps never change it."""
        self.rank = self._ranks[family] = self._ranks.get(family, 0) + 1

    @property
    def ranks_so_far(self) -> dict[str, int]:
        return dict(self._ranks)

    def seed_number(self, stage: int) -> int:
        """For a stage that ends in it. The stages after a snapshot must not have the seeds of those before."""
        return stage + (self._ranks.get("snapshot", 0) << 32)

    @property
    def arguments(self) -> dict[str, Any]:
        names = (field.name for field in fields(self) if field.name not in ("inputs", "code", "carried"))
        arguments = {name: getattr(self, name) for name in names}
        for name in ("cache", *self.added_later):
            if arguments[name] == getattr(type(self), name):
                del arguments[name]
        return arguments

    @property
    def input(self) -> "Step":
        return self.inputs[0]

    @property
    def label(self) -> str:
        raise NotImplementedError

    @property
    def explanation(self) -> str:
        """The label, with any steps that it holds within itself."""
        return self.label

    @property
    def has_code(self) -> bool:
        """Whether it needs `code` to run. Must not look at `code`."""
        return False

    @property
    def may_draw(self) -> bool:
        """Whether it runs code that may use the global generators."""
        return self.has_code

    @property
    def reads_ahead(self) -> bool:
        """Whether `read` may run such code for a position before the ones before it are taken."""
        return False

    @property
    def works_by_split(self) -> bool:
        """Whether it works on many samples of a split at once, and so would suffer from a split of one small batch."""
        return False

    @property
    def splits_before(self) -> int:
        """In a variant that numbers the rest of an epoch from 0: how many splits this rank has had before."""
        return 0

    def check_fresh(self) -> None:
        """Runs in the training program before each epoch, and raises if the step would give stale data."""

    def prepare(self) -> None:
        """Runs before each split, unseeded."""

    def _measure(self) -> int | None:
        length = self.input.length
        if length == ENDLESS or length == 0:
            return length
        return self._length_from(length) if length is not None and self.keeps_count else None

    def _length_from(self, length: int) -> int:
        """Its length, given a finite one of its input."""
        return length

    # Counted steps. By default a step has one input, and keeps its positions.

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return positions

    def needs(self, positions: Positions, scope: Scope) -> list[Need]:
        """All that `read` will read."""
        return [Need(step, self.locate(positions, scope), scope) for step in self.inputs]

    def expect(self, positions: Positions, scope: Scope, is_due: bool) -> None:
        """Announces positions to the sources that fetch ahead. Due ones are read next, and the others soon."""
        for need in self.needs(positions, scope) if self.inputs else ():
            need.step.expect(need.positions, need.scope, is_due)

    @final
    def read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        """Yields, lazily, one element or Failure for each position. A subclass overrides `_read`."""
        read: Read = self._read
        for observer in self.observers:
            read = functools.partial(observer.read, self, read)
        return read(positions, scope)

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        step, positions, scope = self.needs(positions, scope)[0]
        return step.read(positions, scope)

    @property
    def table(self) -> Table | BulkTable | None:
        """If every element is an unchanged row of one table: that. The `origins` are then the rows."""
        return None

    def origins(self, positions: Positions, scope: Scope) -> Positions:
        """For each position, the source index of its first sample."""
        if not self.inputs:
            return positions
        step, positions, scope = self.needs(positions, scope)[0]
        return step.origins(positions, scope)

    def samples(self, positions: Positions, scope: Scope) -> list[int]:
        """The source indices of all samples at these positions."""
        needs = self.needs(positions, scope)
        if not needs:
            return list(self.origins(positions, scope).tolist())
        return [sample for need in needs for sample in need.step.samples(need.positions, need.scope)]

    def reach(self, upto: int, scope: Scope) -> Reach:
        """How far the first `upto` positions can be read. Tells the earlier stages what is wanted."""
        if not self.indexed:
            return self._reach(upto, scope)
        assert self.length is not None
        return static_reach(self.length, upto)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        return self.input.reach(upto, scope)

    def release(self, position: int, scope: Scope) -> None:
        """Promises that no lower position will be read again. After ENDLESS, it is not even asked for."""
        if not self.indexed:
            self._release(position, scope)

    def _release(self, position: int, scope: Scope) -> None:
        for step in self.inputs:
            step.release(position if position == ENDLESS else self._lowest_needed(position), scope)

    def _lowest_needed(self, position: int) -> int:
        return position

    def span(self, low: int, high: int) -> tuple[int, int]:
        """In its inputs: where reading starts again at `low`, and how far the positions below `high` reach."""
        return low, high

    def span_within(self, low: int, high: int, scope: Scope) -> tuple[int, int]:
        """`span`, once `reach` has been asked for `high`. For a step whose positions depend on its input's end."""
        return self.span(low, high)

    def inner(self, scope: Scope) -> Scope:
        """The scope of its inputs."""
        return scope

    # Steps after the count is lost.

    @final
    def transform(self, items: Items, scope: Scope) -> Items:
        """Transforms a split's elements in order. A subclass overrides `_transform`."""
        transform: Transform = self._transform
        for observer in self.observers:
            transform = functools.partial(observer.transform, self, transform)
        return transform(items, scope)

    def _transform(self, items: Items, scope: Scope) -> Items:
        raise NotImplementedError

    def samples_behind(self, positions: list[int], scope: Scope) -> list[int]:
        """The source indices behind these positions of the last counted step before this one."""
        anchor = self.input if self.inputs else self
        while not anchor.counted:
            anchor = anchor.input
        return anchor.samples(np.array(positions, np.int64), scope)

    def fail(self, error: BaseException, positions: list[int], scope: Scope) -> Failure:
        samples = self.samples_behind(positions, scope)
        return Failure(error, f"in {self.label}, at {name_samples(samples)}" if samples else f"in {self.label}")


def check_size(depth: int, step_count: int) -> None:
    if depth > MAX_DEPTH:
        raise InvalidArgument(f"a pipeline may be at most {MAX_DEPTH} steps deep")
    if step_count > MAX_STEPS:
        raise InvalidArgument(
            f"a pipeline may have at most {MAX_STEPS:,} steps. Give many files to one source, or many parts to "
            "Dataset.from_shards, rather than build a dataset for each"
        )


def finite(length: int) -> int:
    if length >= ENDLESS:
        raise InvalidArgument("a dataset may hold fewer than 2**62 elements, or be endless")
    return length


def name_of(function: Any) -> str:
    """A short name for a callable, for plans and errors."""
    function = getattr(function, "func", function)  # functools.partial
    place = first_place(function)
    name = place[1] if place else getattr(function, "__qualname__", None)
    return name.rpartition("<locals>.")[2] if isinstance(name, str) else type(function).__name__


def known_length(length: int | None) -> int:
    if length is None:
        raise TypeError("this dataset's length is known only once it has run. Declare it: with_options(length=n)")
    if length == ENDLESS:
        raise TypeError("an endless dataset has no length")
    return length
