"""The dispatcher's view of a stream: which splits are leased and counted, and where their frames are."""

import bisect
import collections
import json
from typing import TYPE_CHECKING, NamedTuple

from dataservice._protos import types_pb2
from dataservice.dataset.boundary import Boundary
from dataservice.dataset.index import divide_up
from dataservice.dataset.inputs import Inputs, Piece, SkipNote, Stream
from dataservice.dataset.scope import Address, Scope
from dataservice.dataset.step import Step
from dataservice.wire.messages import address_message, piece_of

if TYPE_CHECKING:
    from dataservice.dispatcher.opening import Opening


class Location(NamedTuple):
    task_id: int
    first_split: int
    stop_split: int


class PlannedInputs(Inputs):
    def __init__(self, opening: "Opening") -> None:
        super().__init__()
        self._opening = opening

    def open(self, address: Address) -> Stream:
        return PlannedStream(self._opening, address)

    def shards_ahead(self, boundary: Step) -> int:
        assert isinstance(boundary, Boundary)
        return self._opening.shards_ahead(boundary.stage)

    def describe(self) -> types_pb2.LeaseInputs:
        """All but the holders' endpoints."""
        message = types_pb2.LeaseInputs(notes=json.dumps(self.notes))
        for stream in self.streams.values():
            if stream.looked:
                count = bisect.bisect_left(stream.pieces, stream.looked, key=lambda piece: piece.start)
                pieces = stream.pieces[:count]
                message.streams.add(
                    address=address_message(stream.address),
                    known=stream.pieces[count].start if count < len(stream.pieces) else stream.known,
                    failure=stream.failure or b"",
                    starts=[piece.start for piece in pieces],
                    first_splits=[piece.content.first_split for piece in pieces],
                    task_ids=[piece.content.task_id for piece in pieces],
                )
        return message


class PlannedStream(Stream):
    def __init__(self, opening: "Opening", address: Address, first_split: int = 0) -> None:
        super().__init__(address)
        self._opening = opening
        self.stage = opening.plan.stages[address.stage]
        self.inputs = PlannedInputs(opening)
        self.scope = Scope(address, self.inputs)
        self.next_split = self.counted = first_split
        """The lowest split that is not leased, and the lowest that is not counted."""
        self.split_count: int | None = None
        self.outstanding: collections.Counter[int] = collections.Counter()
        """For each task that ever held a lease, the splits that it has not counted yet."""
        self._early: dict[int, tuple[int, types_pb2.Count]] = {}
        self._dropped_below = 0
        opening.streams[address] = self

    def count(self, task_id: int, count: types_pb2.Count, keep: bool) -> list[SkipNote]:
        """With `keep`, the frame becomes positions that a later stage can read."""
        if count.first_split < self.counted or count.first_split in self._early or self.complete:
            return []
        self.outstanding[task_id] = 0 if count.shard_ended else self.outstanding[task_id] - count.splits
        self._early[count.first_split] = task_id, count
        notes: list[SkipNote] = []
        while self.counted in self._early and not self.complete:
            task_id, count = self._early.pop(self.counted)
            self.counted += count.splits
            if keep:
                location = Location(task_id, count.first_split, self.counted)
                notes += self.add(piece_of(count.elements, location, count.notes, bytes))
            if count.shard_ended:
                self.split_count = self.counted
            self.ended = self.counted == self.split_count
        return notes

    def demand(self, horizon: int) -> None:
        """Asks the inputs for what the splits below `horizon` need, and frees what no open split does."""
        self.inputs.demanding = True
        self._reach(horizon)
        self.stage.head.release(self.counted * self.stage.split_length, self.scope)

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
        self.ended = self.counted >= self.split_count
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
        needed = bisect.bisect_left(self.pieces, self.wanted, key=lambda piece: piece.start)
        return window + int(self.pieces[needed - 1].content.stop_split if needed else self._dropped_below)

    def drop(self, pieces: list[Piece]) -> None:
        self._dropped_below = pieces[-1].content.stop_split
        for task_id in {piece.content.task_id for piece in pieces}:
            self._opening.releases[task_id][self.address] = self._dropped_below

    def close(self) -> None:
        self.inputs.close()
        del self._opening.streams[self.address]
        for task_id in self.outstanding:
            self._opening.releases[task_id][self.address] = None
