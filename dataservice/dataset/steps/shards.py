"""The streamed source: one stage reads each shard in blocks, and the next interleaves them."""

import functools
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np

from dataservice._native import loops
from dataservice._native.keys import permute
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Reach
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure, name_samples, record_origin
from dataservice.dataset.primitives.observer import Records
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.index import order_key
from dataservice.dataset.steps.merge import AHEAD, Merge, Segment
from dataservice.dataset.steps.step import Step
from dataservice.redaction import redact

SHUFFLED_LANES = 16

_LISTED_DEPTH = 4


def listing_of(shards: list[Any]) -> str:
    """Of a shard that is not a path, a number or a nest of them, only the type counts."""

    def plain(value: Any, depth: int) -> Any:
        value = value.item() if isinstance(value, np.generic) else value
        if value is None or isinstance(value, (str, bytes, int, float, range)):
            return value
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, (list, tuple, dict)) and depth:
            return [plain(part, depth - 1) for part in (value.items() if isinstance(value, dict) else value)]
        return type(value).__name__

    digest = hashlib.sha256()
    for shard in shards:
        digest.update(ascii([plain(shard, _LISTED_DEPTH)]).encode())
    return digest.hexdigest()[:10]


@dataclass(eq=False, kw_only=True, repr=False)
class ReadShards(Step):
    """`code` is (shards, read). Each shard is a stream of its own."""

    name: str
    shards: int
    listing: str = ""
    """A digest of the shards, by which a saved state knows them."""

    keeps_count = False

    @property
    def label(self) -> str:
        return f"from_shards({self.shards} shards, {self.name})"

    @property
    def has_code(self) -> bool:
        return True

    def _measure(self) -> None:
        return None

    @final
    def records(self, number: int) -> Iterator[Any]:
        """The shard's records. If reading raises, a Failure is the last one. A subclass overrides `_records`."""
        return self._observed(self._records, number)

    def records_from(self, number: int, first: int) -> Iterator[Any] | None:
        """`records` without the first ones. None if those must be read to find the rest."""
        return None

    def note_opening(self, address: Address) -> None:
        """Before a shard's stream is computed."""

    def _observed(self, records: Records, number: int) -> Iterator[Any]:
        for observer in self.observers:
            records = functools.partial(observer.records, self, records)
        return records(number)

    def _records(self, number: int) -> Iterator[Any]:
        shards, read = self.code
        count = 0
        try:
            for record in loops.Guarded(loops.call(read, shards[number])):
                yield record
                count += 1
        except USER_ERRORS as error:
            samples = name_samples([record_origin(number, count)])
            yield Failure(error, f"in {self.name}({redact(repr(shards[number])):.200}), at {samples}")


@dataclass(eq=False, kw_only=True, repr=False)
class Interleave(Merge):
    """Takes one record from each open shard in turn. A shard that ends gives its turn to the next."""

    shards: int
    lanes: int | None
    shuffled: bool = False
    seed: int | None = None
    reshuffle: bool = True

    @property
    def width(self) -> int:
        return min(self.shards, self.lanes or (SHUFFLED_LANES if self.shuffled else 1))

    @property
    def label(self) -> str:
        return f"interleave({self.width} at a time, {'shuffled' if self.shuffled else 'in order'})"

    def _measure(self) -> None:
        return None

    @property
    def _shards_boundary(self) -> Boundary:
        assert isinstance(self.input, Boundary)
        return self.input

    def _shards(self, start: int, count: int, address: Address) -> list[int]:
        """The shards that are opened as numbers `start` and following."""
        order = np.arange(start, min(start + count, self.shards), dtype=np.int64)
        if self.shuffled and len(order):
            key = order_key(seeding.SHARD_ORDER, 0, self.seed, self.reshuffle, address)
            order = permute(order, self.shards, self.shards, key)
        return list(order.tolist())

    def lane(self, lane: int, scope: Scope) -> tuple[Step, Scope]:
        stage, _, *rest = scope.address
        return self.input, scope.at(Address(stage, lane, *rest))

    def _first(self, address: Address) -> Segment:
        return Segment(0, self._shards(0, self.width, address), [0] * self.width, self.width)

    def _after(self, ended: Segment, slot: int, address: Address) -> Segment:
        start, lanes, offsets, opened = ended
        new = self._shards(opened, 1, address)
        lanes = new + lanes[slot + 1 :] + lanes[:slot]
        return Segment(start, lanes, [0] * len(new) + offsets[slot + 1 :] + offsets[:slot], opened + len(new))

    def _reach(self, upto: int, scope: Scope) -> Reach:
        reach = super()._reach(upto, scope)
        if count := scope.inputs.shards_ahead(self._shards_boundary.stage):
            opened = self.segments(scope)[-1][3]
            start = max(opened, scope.inputs.recall(self, scope.address, 0, AHEAD))
            for shard in self._shards(start, opened + count - start, scope.address):
                self.input.reach(0, self.lane(shard, scope)[1])
            scope.inputs.note(self, scope.address, max(start, opened + count), AHEAD)
        return reach

    def _release(self, position: int, scope: Scope) -> None:
        super()._release(position, scope)
        if position == ENDLESS:
            scope.inputs.forget(self, scope.address, AHEAD)
            scope.inputs.close_shards(self._shards_boundary.address(scope))
