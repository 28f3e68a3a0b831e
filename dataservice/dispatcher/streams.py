"""The dispatcher's view of a stream: which splits are leased and counted, and where their frames are."""

import bisect
import collections
import json
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import Address, Passes
from dataservice.dataset.primitives.inputs import BEGINNING, Chunk, Inputs, SkipNote, Start, Stream
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.state.split_log import Recorder
from dataservice.dataset.state.trace import ROW, Record
from dataservice.dataset.steps.index import divide_up
from dataservice.wire.messages import Part, address_message, chunk_of

_REMEMBERED_LEASES = 4096  # of a stream whose counts nobody needs


class Location(NamedTuple):
    task_id: int
    first_split: int
    stop_split: int
    offset: int


@dataclass
class Leased:
    task_id: int
    first: int
    stop: int
    at: float
    records: bytes
    uncounted: int
    """By this task."""


class StreamOwner(Protocol):
    """What a stream needs of the session that it belongs to."""

    plan: Plan
    clock: Callable[[], float]
    streams: dict[Address, "PlannedStream"]
    releases: dict[int, dict[Address, tuple[int, int] | None]]
    placed: bool
    placements: dict[int, list[pb.Placement]]

    @property
    def starts(self) -> Mapping[Address, Start]: ...
    def record(self, record: Record) -> None: ...
    def shards_ahead(self, stage: int) -> int: ...


class PlannedInputs(Inputs):
    def __init__(self, session: StreamOwner, address: Address, start: Start) -> None:
        super().__init__(start)
        self._session = session
        self._address = address

    def open(self, address: Address, passes: Passes) -> Stream:
        return PlannedStream(
            self._session, address, self._session.starts.get(address, BEGINNING), self._address, passes
        )

    def shards_ahead(self, stage: int) -> int:
        return self._session.shards_ahead(stage)

    def describe(self) -> types_pb2.LeaseInputs:
        """All but the holders' endpoints."""
        message = types_pb2.LeaseInputs(notes=json.dumps(self.notes))
        for stream in self.streams.values():
            if stream.looked:
                count = bisect.bisect_left(stream.chunks, stream.looked, key=lambda chunk: chunk.start)
                chunks = stream.chunks[:count]
                message.streams.add(
                    address=address_message(stream.address),
                    known=stream.chunks[count].start if count < len(stream.chunks) else stream.known,
                    failure=stream.failure or b"",
                    starts=[chunk.start for chunk in chunks],
                    first_splits=[chunk.content.first_split for chunk in chunks],
                    task_ids=[chunk.content.task_id for chunk in chunks],
                    offsets=[chunk.content.offset for chunk in chunks],
                )
        return message


class PlannedStream(Stream):
    """`reader` is the stream that reads it. The session's own has none, and its frames are not kept."""

    def __init__(
        self, session: StreamOwner, address: Address, start: Start, reader: Address | None = None, passes: Passes = ()
    ) -> None:
        super().__init__(address, start)
        self._session = session
        self.reader = reader
        self.passes = passes
        self.stage = session.plan.stages[address.stage]
        self.inputs = PlannedInputs(session, address, start)
        self.scope = Scope(address, self.inputs)
        self.next_split = self.counted = self._dropped_below = start.split
        """The lowest split that is not leased, and the lowest that is not counted."""
        self.split_count: int | None = None
        self.outstanding: collections.Counter[int] = collections.Counter()
        """For each task that ever held a lease, the splits that it has not counted yet."""
        self.leases: collections.deque[Leased] = collections.deque()
        self.owner: int | None = None
        """The task that has the shard open."""
        self.backed_up_to = 0
        self.leased_at = session.clock()
        self.advanced_at = self.delay = 0.0
        """When `counted` last rose, and for how long the shard has kept its reader waiting."""
        self._early: dict[tuple[int, int], types_pb2.Count] = {}
        self._recorder = Recorder(session.record, address, reader, passes, start)
        session.streams[address] = self

    def lease(self, task_id: int, splits: int, records: bytes) -> None:
        stop = self.next_split + splits
        self.leased_at = self._session.clock()
        self.leases.append(Leased(task_id, self.next_split, stop, self.leased_at, records, splits))
        self.next_split = stop
        self.owner = task_id
        self.outstanding[task_id] += splits
        is_counted = self.reader is not None or self.stage.boundaries or self._session.placed
        if len(self.leases) > _REMEMBERED_LEASES and not is_counted:
            self.leases.popleft()

    def lease_of(self, split: int) -> Leased | None:
        return next((lease for lease in reversed(self.leases) if lease.first <= split < lease.stop), None)

    def count(self, task_id: int, count: types_pb2.Count) -> list[SkipNote]:
        """Where two tasks have computed a split, the first count wins."""
        lease = self.lease_of(count.first_split)
        if lease is not None and lease.task_id == task_id:
            self._discharge(lease, count.splits)
        self._early[count.first_split, task_id] = count
        notes: list[SkipNote] = []
        while self._early and (key := min(self._early))[0] <= self.counted:
            notes += self._accept(key[1], self._early.pop(key))
        while self.leases and (self.leases[0].stop <= self.counted or self.complete):
            self._discharge(self.leases[0], self.leases.popleft().uncounted)
        return notes

    def _discharge(self, lease: Leased, splits: int) -> None:
        splits = min(splits, lease.uncounted)
        lease.uncounted -= splits
        self.outstanding[lease.task_id] -= splits

    def _accept(self, task_id: int, count: types_pb2.Count) -> list[SkipNote]:
        stop = count.first_split + count.splits
        placement = pb.Placement(first_split=count.first_split)
        if self.reader is None and self._session.placed:
            self._session.placements[task_id].append(placement)
        if stop <= self.counted or self.complete:
            placement.lost = True
            self._release(task_id)
            return []
        sizes = count.sizes or struct.pack("<II", count.elements, 0).ljust(count.splits * ROW, b"\0")
        part = Part(count.first_split, sizes).within(self.counted, stop)
        placement.from_split = self.counted
        placement.start = self._recorder.position
        chunk = chunk_of(part, Location(task_id, count.first_split, stop, part.first_element), count.notes, bytes)
        contested = self.counted < self.backed_up_to
        self.counted = stop
        self.advanced_at = self._session.clock()
        self._recorder.chunk(chunk)
        notes = [] if self.reader is None else self.add(chunk)
        if self.skips.cut_in is not None:
            self._recorder.cut_in(self.skips.cut_in)
        if count.shard_ended:
            self.split_count = stop
        self._note_end()
        if contested:
            for other in self.outstanding:
                self._release(other)
        return notes

    def _note_end(self) -> None:
        if self.split_count is not None and self.counted >= self.split_count and not self.complete:
            self.ended = True
            self._recorder.end()

    def _release(self, task_id: int) -> None:
        self._session.releases[task_id][self.address] = self._dropped_below, self.counted

    def holders(self) -> Iterator[int]:
        """The tasks whose frames or leases the next stage still needs."""
        yield from (chunk.content.task_id for chunk in self.chunks)
        yield from (lease.task_id for lease in self.leases if lease.stop > self.backed_up_to)
        yield from (task_id for _, task_id in self._early)
        if self.counted < self.backed_up_to and not self.complete:
            yield from self.outstanding

    def demand(self, horizon: int) -> None:
        """Asks the inputs for what the splits below `horizon` need, and frees what no open split does."""
        self.inputs.demanding = True
        self._reach(horizon)
        self.stage.head.release(self.stage.start_of(self.counted), self.scope)

    def ready(self, stop: int) -> tuple[int, int]:
        """How far below `stop` the splits have their inputs, and the position at which they end."""
        if self.stage.reads_shards:
            return stop, 0
        self.inputs.demanding = False
        return self._reach(stop)

    def _reach(self, stop: int) -> tuple[int, int]:
        length = self.stage.split_length
        end, ended = self.stage.head.reach(stop * length, self.scope)
        if not ended:
            return end // length, end // length * length
        self.split_count = divide_up(end, length)
        self._note_end()
        return self.split_count, end

    @property
    def inputs_under_way(self) -> bool:
        sources = self.inputs.streams.values()
        return any(isinstance(one, PlannedStream) and one.looked > one.known and one.under_way for one in sources)

    @property
    def under_way(self) -> bool:
        """Whether more counts will come without another lease."""
        return not self.complete and self.counted < self.next_split

    def limit(self, window: int) -> int:
        """The split below which it may be leased: a window past what its reader has asked for."""
        if self.starved:
            return self.counted + max(window, 1)
        needed = bisect.bisect_left(self.chunks, self.wanted, key=lambda chunk: chunk.start)
        return window + int(self.chunks[needed - 1].content.stop_split if needed else self._dropped_below)

    def drop(self, chunks: list[Chunk]) -> None:
        self._dropped_below = chunks[-1].content.stop_split
        for task_id in self.outstanding if self.backed_up_to else {chunk.content.task_id for chunk in chunks}:
            self._release(task_id)

    def close(self) -> None:
        self.inputs.close()
        del self._session.streams[self.address]
        for task_id in self.outstanding:
            self._session.releases[task_id][self.address] = None
