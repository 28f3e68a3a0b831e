"""One reading of a stream on this worker: which splits to lease and to start."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.dataset.scope import ENDLESS, Address
from dataservice.errors import DataServiceError
from dataservice.wire.messages import address_message, address_of
from dataservice.worker.slots import Slot
from dataservice.worker.streams import Held, LeasedStream, Work

if TYPE_CHECKING:
    from dataservice.worker.task import Task

_POLL_SECONDS = 1.0
_COUNT_SECONDS = 0.025
_LONG_LEASE_SECONDS = (0.15, 0.5)


class Selection(NamedTuple):
    split: int
    elements: list[int]
    with_notes: bool


class Reader(Protocol):
    """A connection. Its methods only queue messages."""

    compression: str

    def tell(self, response: GetElementResponse) -> None: ...
    def hand_over(self, response: GetElementResponse, slot: Slot) -> None: ...
    def show(self, response: GetElementResponse, slot: Slot, selection: Selection, whole: bool) -> None: ...


class Opening:
    def __init__(self, task: "Task", number: int, address: Address, first_split: int = 0) -> None:
        self.task, self.number, self.first_split = task, number, first_split
        self.streams: dict[Address, LeasedStream] = {}
        self._busy: dict[LeasedStream, None] = {}
        self.root = self._stream(address)
        self.budget = self.inputs_budget = 0
        self.transport, self.compression = "auto", "auto"
        self.split_count: int | None = None
        """Known once every split has been leased."""
        self.closed_at: float | None = None
        self._staged = bool(task.plan.stages[address.stage].boundaries)
        self._alone = self._drained = False
        self._counts: list[types_pb2.Count] = []
        self._calls: list[int] = []
        """How many splits each outstanding call asks for."""
        self._called_at = -1.0

    @property
    def closed(self) -> bool:
        return self.closed_at is not None

    def _stream(self, address: Address) -> LeasedStream:
        if address not in self.streams:
            sequential = self.task.plan.stages[address.stage].reads_shards
            self.streams[address] = LeasedStream(address, self.task.paces[address.stage], sequential)
        return self.streams[address]

    def busy_streams(self) -> Iterable[LeasedStream]:
        """Those with splits queued or running. Hundreds of others may only hold frames."""
        self._busy = {stream: None for stream in self._busy if stream.queue or stream.running}
        return self._busy

    # Leases

    def _wanted(self) -> int:
        root = self.root
        window = max(1, root.pace.window(self.task.executors, self.budget))
        if self._alone:
            size = window if self._staged else max(window, self.task.long_lease)
            return size if root.queued <= size // 2 else 0
        # With more than half its window leased, a worker would hold up the ordered reader, and so the others.
        return max(1, window // 2) if root.queued <= window // 8 else 0

    def next_call(self) -> pb.GetSplitRequest | None:
        """The GetSplit call to make now, if any. With earlier stages, one is always waiting for their leases."""
        if self.split_count is not None or len(self._calls) > (1 if self._staged else 0):
            return None
        wanted, now = self._wanted(), self.task.clock()
        due = self._counts and (now - self._called_at > _COUNT_SECONDS or self._running_dry())
        if not (due or (wanted and not any(self._calls)) or (self._staged and not self._calls)):
            return None
        if self._alone and not self._staged:
            low, high = _LONG_LEASE_SECONDS
            elapsed = now - self._called_at
            self.task.long_lease = min(
                2 * wanted if elapsed < low else wanted // 2 if elapsed > high else wanted, 1 << 20
            )
        counts, self._counts, self._called_at = self._counts, [], now
        self._calls.append(wanted)
        return pb.GetSplitRequest(
            job_id=self.task.definition.job_id,
            task_id=self.task.id,
            opening=max(self.number, 0),
            address=address_message(self.root.address),
            first_split=self.first_split,
            max_splits=wanted,
            budget_bytes=self.inputs_budget,
            counts=counts,
            wait_seconds=_POLL_SECONDS,
        )

    @property
    def _leased_all(self) -> bool:
        """Answers may overtake each other, so the end counts only once none is outstanding."""
        return self.split_count is not None and not self._calls

    def _running_dry(self) -> bool:
        runs = sum(len(stream.running) + bool(stream.queue) for stream in self._busy)
        return runs <= self.task.executors

    def accept(self, request: pb.GetSplitRequest, response: pb.GetSplitResponse) -> list[LeasedStream]:
        """Returns the streams that were dropped."""
        self._calls.remove(request.max_splits)
        for lease in response.leases:
            work = Work(lease.first_split, lease.first_split + lease.splits, lease.end, lease.inputs)
            leased = self._stream(address_of(lease.address))
            leased.enqueue(work)
            self._busy[leased] = None
        self._alone = response.alone if response.leases else self._alone
        dropped = []
        for release in response.releases:
            stream = self.streams.get(address_of(release.address))
            if stream is not None:
                stream.drop_below(ENDLESS if release.closed else release.below_split)
                if release.closed:
                    stream.finish()
                    dropped.append(self.streams.pop(stream.address))
        if response.end_of_splits:
            self.split_count = response.split_count
        self._pass_on(response)
        self._settle()
        return dropped

    # Runs

    def run_length(self, stream: LeasedStream) -> int:
        """How many of the stream's queued splits may start now."""
        executors, pace = self.task.executors, stream.pace
        if stream is not self.root:  # the dispatcher bounds these
            return 0 if stream.sequential and stream.running else pace.run_length(executors, self.inputs_budget)
        length, running = min(self._root_run_length(), len(stream.queue[0])), sum(stream.running.values())
        if self.budget and pace.bytes:
            room = int((self.budget - stream.held_bytes) / pace.bytes) - running
        else:
            room = pace.window(executors, self.budget) - stream.held_splits - running
        return length if length <= room else 1 if stream.awaited else 0

    def _root_run_length(self) -> int:
        return self.root.pace.run_length(self.task.executors, self.budget)

    def finished(self, stream: LeasedStream, work: Work, slot: Slot, count: types_pb2.Count) -> None:
        """Takes over the run's pin on the slot."""
        del stream.running[work.first]
        failed = bool(count.notes.failure)
        if stream.finished:
            slot.unpin()
            return
        if count.shard_ended or (failed and stream.sequential):
            stream.finish()
        stream.enqueue(work.part(work.first + count.splits, work.stop))
        if self._staged:
            self._counts.append(count)
        stream.hold(work.first, Held(slot, count.splits, count.elements, failed))
        if stream is self.root:
            self._deliver(work.first)
            self._settle()
        elif not count.elements:
            stream.drop(work.first)

    def unfetched(self, stream: LeasedStream, work: Work, count: types_pb2.Count) -> None:
        """Only the dispatcher knows whether that is a loss, or the stream was closed and its inputs with it."""
        del stream.running[work.first]
        self._counts.append(count)

    # The reader

    def _deliver(self, first: int) -> None:
        """A frame of the reader's stream is ready."""

    def _pass_on(self, response: pb.GetSplitResponse) -> None:
        """The dispatcher has answered."""

    def _settle(self) -> None:
        if not self._leased_all or self._drained or self.root.queue or self.root.running or self.root.held:
            return
        self._drained = True
        self._report_end(closed=False)

    def _report_end(self, closed: bool) -> None:
        address = address_message(self.root.address)
        self.task.progress.ended.add(opening=max(self.number, 0), address=address, closed=closed)
        self.task.unreported = True

    def _response(self, request_id: int = 0) -> GetElementResponse:
        return GetElementResponse(task_id=self.task.id, opening=max(self.number, 0), request_id=request_id)

    def reader_left(self, reader: Reader) -> bool:
        """Returns whether the opening has no use any more."""
        raise NotImplementedError

    def close(self, error: DataServiceError | None) -> None:
        self.closed_at = self.task.clock()
        for stream in self.streams.values():
            stream.finish()
            stream.drop_below(ENDLESS)
        self._report_end(closed=True)
