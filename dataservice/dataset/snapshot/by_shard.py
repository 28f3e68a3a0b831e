"""Reads the snapshot of a stream shard by shard, so that a window shuffle after it can mix the shards.

The order is the one that the pipeline has without the snapshot. There, the shards take turns by their *records*,
and a record may then give any number of elements. Each stored element names its record, so the same turns can be
taken here: a shard yields one tuple of elements for each record, and a later step takes the tuples apart.

A snapshot is stored in the order of its shards, and nobody knows where a shard starts until all before it are
stored. So the snapshot is filled first. Its *shard index* then says which splits hold each shard.
"""

import collections
import contextlib
import dataclasses
import functools
import itertools
import logging
import operator
import os
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dataservice.dataset.plan.plan import Options, Plan
from dataservice.dataset.primitives.addresses import Address, Positions
from dataservice.dataset.primitives.failure import Failure, record_origin
from dataservice.dataset.primitives.inputs import BEGINNING, Chunk, Inputs
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run import inline
from dataservice.dataset.run.feeder import SkipLog
from dataservice.dataset.snapshot.dependencies import check_unchanged
from dataservice.dataset.snapshot.staged import StagedSnapshot
from dataservice.dataset.snapshot.store import ELEMENTS, Store, read_checked, waits
from dataservice.dataset.snapshot.stored_stage import StoredStage
from dataservice.dataset.state.split_log import NOT_DETERMINISTIC, Recorder
from dataservice.dataset.steps.batching import Batch, Unbatch
from dataservice.dataset.steps.shards import Interleave, ReadShards
from dataservice.errors import DataLoss, FailedPrecondition
from dataservice.wait_reports import WaitReports

logger = logging.getLogger("dataservice")

_INDEX = "shards.json"
_COUNTED_AT_ONCE = 32
_ORIGINS_PER_SHARD = record_origin(0, 0) - record_origin(1, 0)

RunPlan: TypeAlias = Callable[[Plan], Generator[Any, None, None]]
"""Yields epoch 0 of a plan, in this process or from workers."""


class _Shard(NamedTuple):
    records: int
    elements: int
    first_split: int
    stop_split: int


class Unfinished(Exception):
    """Its argument is the path of a file that is missing."""


def filling_plan(snapshot: StagedSnapshot) -> Plan:
    """Each of its elements is a list with one None for every further element that is stored."""
    filler = dataclasses.replace(snapshot, only_fills=True)
    return Plan.of(Batch(inputs=(filler,), size=_COUNTED_AT_ONCE, drop_remainder=False), Options(), sequence=1)


def counted_chunks(stage: StoredStage, address: Address) -> Iterator[Chunk]:
    """One for each split, from what is stored."""
    missing: list[str] = []
    recorder = Recorder(lambda _: None, address, None, (), BEGINNING)
    for chunk in inline.checked(stage.counts(address, missing), recorder, SkipLog(quiet=True)):
        if chunk is None:
            raise Unfinished(missing[-1])
        if chunk.sizes:
            yield chunk


@dataclass(eq=False, kw_only=True, repr=False)
class SnapshotShards(ReadShards):
    """`code` is (outline, the code of its steps, edges). The outline ends in the snapshot.

    If the snapshot's source is indexed files, `edges` has each file's first position and the end of the last.
    """

    folder: str
    key: str
    grouped: bool
    """Whether a record may have any number of elements, and not exactly one."""
    rows: int
    ranks: dict[str, int]

    unsigned = ("folder", "key")
    known_by_arguments = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.rows
        self._ranks = dict(self.ranks)
        self._index: list[_Shard] | None = None

    @property
    def label(self) -> str:
        return f"snapshot({self.folder}, in {self.shards:,} shards)"

    @property
    def has_code(self) -> bool:
        """Shards are never read in the client, and stored elements need no seeds."""
        return False

    def check_fresh(self) -> None:
        if self.code is None:
            check_unchanged(os.path.join(self.folder, self.key), ())
        else:
            self._plan.check_fresh()

    def earlier(self) -> Plan:
        return Plan.from_outline(*self.code[:2])

    @functools.cached_property
    def _plan(self) -> Plan:
        return self.earlier()

    @property
    def _snapshot(self) -> StagedSnapshot:
        snapshot = self._plan.steps[-1]
        assert isinstance(snapshot, StagedSnapshot)
        return snapshot

    @property
    def _store(self) -> Store:
        store: Store = self._snapshot.code
        return store

    @functools.cached_property
    def _elements_stream(self) -> tuple[StoredStage, Address]:
        stage = self._plan.stages[self._snapshot.stage]
        assert isinstance(stage, StoredStage)
        return stage, self._snapshot.address(Scope(self._plan.address(0), Inputs()))

    def _places(self, origins: list[int]) -> tuple[Positions, Positions]:
        """The shard of each source index, and the record within that shard."""
        indices = np.array(origins, np.int64)
        edges: Positions | None = self.code[2]
        if edges is None:
            return np.divmod(~indices, _ORIGINS_PER_SHARD)
        files = edges.searchsorted(indices, "right") - 1
        return files, indices - edges[files]

    # The shard index

    def fill(self, run: RunPlan, check_wanted: Callable[[], None] = lambda: None) -> list[_Shard]:
        """Stores what is missing, and returns the shard index. `check_wanted` may raise to end a wait.

        One process fills, and the others wait for as long as it keeps storing splits.
        """
        reports = WaitReports(began=0.0)
        progress: object = None
        progressed_at = 0.0
        for waited in waits():
            self._index = self._index or self._stored_index()
            if self._index is not None:
                break
            check_wanted()
            if (latest := self._store.progress()) != progress:
                progress = latest
                progressed_at = waited
            with self._store.claim("fill", 0, waited - progressed_at) as mine:
                if mine:
                    self._index = self._stored_index() or self._new_index(run)
                    break
            if reports.is_due(waited):
                logger.warning("waiting for %.0f s while another process fills %s", waited, self._store.folder)
        assert self._index is not None
        return self._index

    def _stored_index(self) -> list[_Shard] | None:
        try:
            return [_Shard(*shard) for shard in read_checked(os.path.join(self._store.folder, _INDEX))["shards"]]
        except (OSError, DataLoss):
            return None

    def _new_index(self, run: RunPlan) -> list[_Shard]:
        try:
            index = self._scan()
        except (Unfinished, DataLoss):
            self._compute_all(run)
            try:
                index = self._scan()
            except Unfinished as missing:
                raise FailedPrecondition(
                    f"the snapshot was filled, but this host does not see {missing}. A snapshot must be on a disk "
                    "that the workers and the training program share"
                ) from None
        self._store.note(_INDEX, {"shards": index})
        return index

    def _compute_all(self, run: RunPlan) -> None:
        began = time.monotonic()
        reports = WaitReports(began=0.0)
        stored = 0
        with contextlib.closing(run(filling_plan(self._snapshot))) as batches:
            for batch in batches:
                stored += len(batch)
                elapsed = time.monotonic() - began
                if reports.is_due(elapsed):
                    logger.warning(
                        "%s is filled before the first batch, so that shuffle() can mix its shards: "
                        "%d elements after %.0f s",
                        self._store.folder,
                        stored,
                        elapsed,
                    )

    def _scan(self) -> list[_Shard]:
        index = [_Shard(records, 0, 0, 0) for records in self._record_counts()]
        for split, chunk in enumerate(counted_chunks(*self._elements_stream)):
            shards, _ = self._places([chunk.content.origin(offset) for offset in range(chunk.count)])
            for shard, count in collections.Counter(shards.tolist()).items():
                records, elements, first_split, _ = index[shard]
                index[shard] = _Shard(records, elements + count, first_split if elements else split, split + 1)
        return index

    def _record_counts(self) -> list[int]:
        if self.code[2] is not None:
            return list(np.diff(self.code[2]).tolist())
        # The first stage reads the shards, under the seed of the first snapshot after it.
        stage = self._plan.stages[0]
        assert isinstance(stage, StoredStage)
        seed = next(step.seed for step in self._plan.steps if isinstance(step, StagedSnapshot))
        addresses = (Address(0, shard, 0, seed) for shard in range(self.shards))
        return [sum(chunk.count for chunk in counted_chunks(stage, address)) for address in addresses]

    # Reading

    def _records(self, number: int) -> Iterator[Any]:
        try:
            shard = self.fill(lambda plan: inline.iterate(plan, 0))[number]
            elements = self._elements(number, shard)
            if self.grouped:
                yield from _groups(elements, shard.records)
            else:
                yield from map(operator.itemgetter(1), elements)
        except Exception as error:
            yield from itertools.repeat(Failure(error, f"in {self.label}", final=True))

    def _elements(self, number: int, shard: _Shard) -> Iterator[tuple[int, Any]]:
        """A shard's elements, each after the number of its record."""
        count = 0
        for split in range(shard.first_split, shard.stop_split):
            elements = self._read_split(number, split)
            count += len(elements)
            yield from elements
        if count != shard.elements:
            raise FailedPrecondition(
                f"shard {number} had {shard.elements} elements when {self._store.folder} was filled, and has {count} "
                f"since a split was computed again. Delete that folder, or give another version=. {NOT_DETERMINISTIC}"
            )

    def _read_split(self, number: int, split: int) -> list[tuple[int, Any]]:
        def own(origins: list[int], elements: Any) -> list[tuple[int, Any]]:
            shards, records = self._places(origins)
            offsets = np.flatnonzero(shards == number)
            return list(zip(records[offsets].tolist(), map(elements.__getitem__, offsets.tolist()), strict=True))

        with contextlib.suppress(DataLoss), self._store.open(ELEMENTS, split) as file:
            if file is not None:
                return own(file.origins(), file)
        stage, address = self._elements_stream
        return own(*stage.repaired(address, split))


def _groups(elements: Iterator[tuple[int, Any]], records: int) -> Iterator[tuple[Any, ...]]:
    done = 0
    for record, group in itertools.groupby(elements, operator.itemgetter(0)):
        yield from itertools.repeat((), record - done)
        yield tuple(element for _, element in group)
        done = record + 1
    yield from itertools.repeat((), records - done)


@dataclass(eq=False, kw_only=True, repr=False)
class InterleaveSnapshot(Interleave):
    """Interleaves `SnapshotShards`. `size` is the snapshot's length, if that is known."""

    size: int | None

    def _measure(self) -> Any:
        return self.size

    @property
    def source(self) -> SnapshotShards:
        assert isinstance(self.input.input, SnapshotShards)
        return self.input.input


@dataclass(eq=False, kw_only=True, repr=False)
class Ungroup(Unbatch):
    """Takes apart the tuples of `SnapshotShards`. `size` is the snapshot's length, if that is known."""

    size: int | None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.weight = self.input.weight

    @property
    def label(self) -> str:
        return "each record's elements"

    def _measure(self) -> int | None:
        return self.size

    def _expand(self, element: Any) -> Any:
        return element
