"""The steps that pick, reorder or pair elements by arithmetic on their positions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from dataservice._native.keys import derive, permute
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Positions, Reach
from dataservice.dataset.primitives.columns import BulkTable, Table
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.step import Need, Step


def divide_up(count: int, size: int) -> int:
    return -(-count // size)


def order_key(family: int, rank: int, seed: int | None, reshuffle: bool, address: Address) -> int:
    draw = (address.epoch, address.copy, address.pass_key) if reshuffle else (0, 0, 0)
    return derive(family, rank, address.seed if seed is None else seed, *draw)


class IndexStep(Step):
    passes_elements = True
    wraps_elements: ClassVar[bool] = False

    @property
    def table(self) -> Table | BulkTable | None:
        first, *others = (step.table for step in self.inputs)
        return None if self.wraps_elements or any(other is not first for other in others) else first


@dataclass(eq=False, kw_only=True, repr=False)
class Take(IndexStep):
    count: int

    @property
    def label(self) -> str:
        return f"take({self.count})"

    def _measure(self) -> int | None:
        length = self.input.length if self.count else 0
        return None if length is None else min(length, self.count)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        ready, ended = self.input.reach(min(upto, self.count), scope)
        return Reach(ready, ended or ready == self.count)


@dataclass(eq=False, kw_only=True, repr=False)
class Stride(IndexStep):
    """`skip` and `shard`: every `stride`-th position from `start` on."""

    start: int
    stride: int = 1

    @property
    def label(self) -> str:
        return f"skip({self.start})" if self.stride == 1 else f"shard({self.stride}, {self.start})"

    def _length_from(self, length: int) -> int:
        return max(0, divide_up(length - self.start, self.stride))

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return positions * self.stride + self.start

    def _reach(self, upto: int, scope: Scope) -> Reach:
        ready, ended = self.input.reach(self._lowest_needed(upto - 1) + 1 if upto else 0, scope)
        return Reach(self._length_from(ready), ended)

    def _lowest_needed(self, position: int) -> int:
        return position * self.stride + self.start

    def span(self, low: int, high: int) -> tuple[int, int]:
        return low and self._lowest_needed(low - 1) + 1, high and self._lowest_needed(high - 1) + 1


@dataclass(eq=False, kw_only=True, repr=False)
class Shuffle(IndexStep):
    window: int | None
    seed: int | None
    reshuffle: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        self._take_rank("shuffle")

    @property
    def label(self) -> str:
        return f"shuffle({self.window or ''})"

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        length = self.length if self.indexed else scope.inputs.recall(self, scope.address, ENDLESS)
        assert length is not None
        key = order_key(seeding.SHUFFLE, self.rank, self.seed, self.reshuffle, scope.address)
        return permute(positions, length, self.window or max(length, 1), key)

    def _reach(self, upto: int, scope: Scope) -> Reach:
        assert self.window is not None
        ready, ended = self.input.reach(divide_up(upto, self.window) * self.window, scope)
        if ended:
            scope.inputs.note(self, scope.address, ready)
            return Reach(min(ready, upto), ready <= upto)
        return Reach(min(ready - ready % self.window, upto), False)

    def _release(self, position: int, scope: Scope) -> None:
        super()._release(position, scope)
        if position == ENDLESS:
            scope.inputs.forget(self, scope.address)

    def _lowest_needed(self, position: int) -> int:
        assert self.window is not None
        return position - position % self.window

    def span(self, low: int, high: int) -> tuple[int, int]:
        window = self.window or self.length or 1
        return low - low % window, divide_up(high, window) * window


class Enumerate(IndexStep):
    wraps_elements = True

    @property
    def label(self) -> str:
        return "enumerate()"

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        for pair in zip(positions.tolist(), self.input.read(positions, scope), strict=True):
            yield pair[1] if type(pair[1]) is Failure else pair


class Zip(IndexStep):
    wraps_elements = True

    @property
    def label(self) -> str:
        return "zip"

    def _measure(self) -> int | None:
        lengths = [step.length for step in self.inputs if step.length is not None]
        return min(lengths) if len(lengths) == len(self.inputs) or 0 in lengths else None

    def _read(self, positions: Positions, scope: Scope) -> Iterator[Any]:
        for row in zip(*[step.read(positions, scope) for step in self.inputs], strict=True):
            for element in row:
                if type(element) is Failure:
                    yield element
                    break
            else:
                yield row

    def _reach(self, upto: int, scope: Scope) -> Reach:
        reaches = [step.reach(upto, scope) for step in self.inputs]
        ready = min(reach.ready for reach in reaches)
        return Reach(ready, Reach(ready, True) in reaches)


@dataclass(eq=False, kw_only=True, repr=False)
class Reseed(IndexStep):
    """Keeps a branch's own seed when it is joined to others. A later change of seed still reaches it."""

    difference: int

    @property
    def label(self) -> str:
        return "with_options(seed=...)"

    def inner(self, scope: Scope) -> Scope:
        return scope.at(scope.address._replace(seed=scope.address.seed ^ self.difference))

    def needs(self, positions: Positions, scope: Scope) -> list[Need]:
        return [Need(self.input, positions, self.inner(scope))]

    def _reach(self, upto: int, scope: Scope) -> Reach:
        return self.input.reach(upto, self.inner(scope))

    def _release(self, position: int, scope: Scope) -> None:
        self.input.release(position, self.inner(scope))


@dataclass(eq=False, kw_only=True, repr=False)
class DeclareLength(IndexStep):
    """Gives `len()` an answer where the count is lost. It changes no element."""

    declared: int

    elementwise = True

    @property
    def label(self) -> str:
        return f"with_options(length={self.declared})"

    def _measure(self) -> int:
        return self.declared

    def _transform(self, items: Iterator[Any], scope: Scope) -> Iterator[Any]:
        return items
