"""One reading of a stream on this worker: which splits to lease and to start."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple, Protocol

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.errors import DataServiceError
from dataservice.wire.messages import address_of
from dataservice.wire.pace import Pace
from dataservice.worker.slots import Slot
from dataservice.worker.streams import Held, LeasedStream, Work

if TYPE_CHECKING:
    from dataservice.worker.task import Task

_POLL_SECONDS = 1.0
_COUNT_SECONDS = 0.025
_DRAIN_POLL_SECONDS = 0.1
_MAX_WASTED_EPOCHS = 2
_PAUSED_SECONDS = 1.0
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
    def share(self, response: GetElementResponse, slot: Slot, noted: bool) -> None: ...


class Session:
    """`start` is given where a client follows it."""

    def __init__(
        self, task: "Task", number: int, address: Address, first_split: int = 0, start: types_pb2.Start | None = None
    ) -> None:
        self.task, self.number, self.first_split, self.start = task, number, first_split, start
        self.plan = task.plan.variant(start.changes if start else "")
        self.order = list(start.order) if start else []
        if start is not None:
            start.ClearField("order")
        self.streams: dict[Address, LeasedStream] = {}
        self._busy: dict[LeasedStream, None] = {}
        self.root = self._stream(address)
        self.budget = self.inputs_budget = 0
        self.early = start is not None
        """Whether every client that has followed it is still in the epoch before."""
        self.was_early = False
        self.is_confirmed = False
        """Whether a client has used a frame. It has then heard from every worker that the early work is valid."""
        self.early_reads = types_pb2.Reads()
        """What its early runs have read, and nobody has checked yet."""
        self.transport, self.compression = "auto", "auto"
        self.split_count: int | None = None
        """Known once every split has been leased."""
        self.closed_at: float | None = None
        self._staged = bool(self.plan.stages[address.stage].boundaries)
        self.awaited: types_pb2.Awaited | None = None
        self.overtaken = self.placed = self.floor_is_news = False
        self.passed = self.floor = 0
        self._alone = self._drained = self._complete = False
        self._told_draining = self._known_draining = False
        self._told_gpus = pb.GpuGrants()
        self._counts: list[types_pb2.Count] = []
        self._calls: list[pb.GetSplitRequest] = []
        self._called_at = self._ran_at = -1.0

    @property
    def closed(self) -> bool:
        return self.closed_at is not None

    def _stream(self, address: Address) -> LeasedStream:
        if address not in self.streams:
            stage = self.plan.stages[address.stage]
            pace = self.task.paces.setdefault(address.stage, Pace(stage.overlaps))
            self.streams[address] = LeasedStream(address, pace, stage.reads_shards, stage.gpus)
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

    @property
    def _reports(self) -> bool:
        """Whether the dispatcher needs counts. One call is then always waiting for what follows from them."""
        open_ended = self.split_count is None or (self.start is not None and not self._complete)
        return (self._staged or self.placed) and open_ended

    def next_call(self) -> pb.GetSplitRequest | None:
        """The GetSplit call to make now, if any."""
        reports, draining = self._reports, self.task.draining
        news = self.overtaken or self.floor_is_news or draining != self._told_draining
        news |= self.task.gpus != self._told_gpus
        urgent = news or self.awaited is not None
        if len(self._calls) > (1 if reports or urgent else 0):
            return None
        wanted, now = 0 if draining or self.split_count is not None else self._wanted(), self.task.clock()
        due = reports and self._counts and (now - self._called_at > _COUNT_SECONDS or self._running_dry())
        if not (urgent or due or (wanted and not self._asking) or (reports and not self._calls)):
            return None
        if self._alone and wanted and not self._staged:
            low, high = _LONG_LEASE_SECONDS
            elapsed = now - self._called_at
            self.task.long_lease = min(
                2 * wanted if elapsed < low else wanted // 2 if elapsed > high else wanted, 1 << 20
            )
        request = pb.GetSplitRequest(
            job_id=self.task.definition.job_id,
            task_id=self.task.id,
            session=max(self.number, 0),
            address=self.root.address_message,
            first_split=self.first_split,
            max_splits=wanted,
            budget_bytes=self.inputs_budget,
            counts=self._counts,
            wait_seconds=_DRAIN_POLL_SECONDS if draining else _POLL_SECONDS if wanted or reports else 0,
            start=self.start,
            awaited=self.awaited,
            split_seconds=self.root.pace.seconds,
            overtaken=self.overtaken,
            draining=draining,
            knows_end=self.split_count is not None,
            passed=self.passed,
            floor=self.floor,
            gpus=self.task.gpus,
        )
        self._told_gpus = request.gpus
        self._counts, self._called_at, self._told_draining = [], now, draining
        self.awaited, self.overtaken, self.floor_is_news = None, False, False
        self._calls.append(request)
        return request

    @property
    def _asking(self) -> bool:
        return any(call.max_splits for call in self._calls)

    @property
    def _leased_all(self) -> bool:
        """Answers may overtake each other, so the end counts only once none is outstanding."""
        return self.split_count is not None and not self._asking

    def _running_dry(self) -> bool:
        runs = sum(len(stream.running) + bool(stream.queue) for stream in self._busy)
        return runs <= self.task.executors

    def accept(self, request: pb.GetSplitRequest, response: pb.GetSplitResponse) -> list[LeasedStream]:
        """Returns the streams that were dropped."""
        self._calls = [call for call in self._calls if call is not request]
        for lease in response.leases:
            work = Work(
                lease.first_split,
                lease.first_split + lease.splits,
                lease.end,
                lease.inputs,
                lease.records,
                lease.backup,
            )
            leased = self._stream(address_of(lease.address))
            leased.enqueue(work)
            self._busy[leased] = None
        if response.readers:  # else a later call has replaced this one
            self._alone, self.placed = response.alone, response.placed
            self._complete |= response.complete
            self._known_draining |= request.draining
        dropped = []
        for release in response.releases:
            stream = self.streams.get(address_of(release.address))
            if stream is not None:
                stream.drop_below(ENDLESS if release.closed else release.below_split)
                self.overtaken |= stream.skip_to(release.counted)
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
        early_room = self._early_room() if self.early else None
        if early_room is not None and early_room < 1:
            return 0
        if stream is not self.root:  # the dispatcher bounds these
            running = stream.sequential and stream.running
            return 0 if running else stream.pace.run_length(self.task.executors, self.inputs_budget)
        length = min(self._root_run_length(), len(stream.queue[0]))
        if early_room is not None:
            return length if length <= early_room else 0
        return length if length <= self._room([stream]) else 1 if stream.awaited else 0

    def _early_room(self) -> int:
        """What its clients are reading now comes first. A run for each executor bridges the edge.

        Small splits get more, or the executors would catch up in a burst, and take the loop's core from it.
        """
        if len(self.task.wasted_sessions) >= _MAX_WASTED_EPOCHS:
            return 0
        readers, root, executors = set(self.audience()), self.root, self.task.executors
        before = [one for one in self.task.sessions.values() if not one.early and readers.intersection(one.audience())]
        if any(one.split_count is None or any(stream.queue for stream in one.busy_streams()) for one in before):
            return 0
        bridge = max(executors * self._root_run_length(), root.pace.cheap_lead(executors))
        begun = root.held_splits + sum(root.running.values())
        return min(bridge - begun, self._room([root, *(one.root for one in before)]))

    def _room(self, roots: list[LeasedStream]) -> int:
        """In splits, in the budget that these share."""
        pace, running = self.root.pace, sum(sum(root.running.values()) for root in roots)
        if self.budget and pace.bytes:
            return int((self.budget - sum(root.held_bytes for root in roots)) / pace.bytes) - running
        return pace.window(self.task.executors, self.budget) - sum(root.held_splits for root in roots) - running

    def _root_run_length(self) -> int:
        return self.root.pace.run_length(self.task.executors, self.budget)

    def finished(self, stream: LeasedStream, work: Work, slot: Slot, count: types_pb2.Count) -> None:
        """Takes over the run's pin on the slot."""
        del stream.running[work.first]
        failed, self._ran_at = bool(count.notes.failure), self.task.clock()
        if stream.finished:
            slot.unpin()
            return
        if count.shard_ended or (failed and stream.sequential):
            stream.finish()
        stream.enqueue(work.part(work.first + count.splits, work.stop))
        if self._reports:
            self._counts.append(count)
        noted = failed or bool(count.notes.skips)
        stream.hold(work.first, Held(slot, count.splits, count.elements, failed, noted, count.sizes, work.records))
        if stream is self.root:
            self._deliver(work.first)
            self._settle()
        elif not count.elements:
            stream.drop(work.first)

    def unfetched(self, stream: LeasedStream, work: Work, count: types_pb2.Count) -> None:
        """Only the dispatcher knows whether that is a loss, or the splits were no longer needed."""
        del stream.running[work.first]
        self._counts.append(count)

    @property
    def may_leave(self) -> bool:
        """While the worker drains: whether the others can go on without a loss, or there are no others."""
        if self.start is None or (self._alone and self._known_draining):
            return not any(stream.running for stream in self.streams.values())
        if not self._known_draining or (self._reports and self._counts) or self._asking or not self._all_sent:
            return False
        if any(call.counts or not call.draining for call in self._calls):
            return False
        # A reader that takes nothing has paused. It will get what is queued here from another task.
        if self.root.running or (self.root.queue and self.task.clock() - self._ran_at < _PAUSED_SECONDS):
            return False
        earlier = (stream for stream in self.streams.values() if stream is not self.root)
        return self._complete or not any(stream.queue or stream.running or stream.held for stream in earlier)

    # The reader

    @property
    def _all_sent(self) -> bool:
        return True

    def audience(self) -> list[Reader]:
        """Those who follow it."""
        return []

    def news(self, number: int, response: pb.GetSplitResponse) -> GetElementResponse:
        return GetElementResponse(
            task_id=self.task.id,
            session=number,
            end_of_sequence=response.end_of_splits,
            split_count=response.split_count,
            skips=response.skips,
            records=response.records,
        )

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
        self.task.progress.ended.add(session=max(self.number, 0), address=self.root.address_message, closed=closed)
        self.task.unreported = True

    def _response(self, request_id: int = 0) -> GetElementResponse:
        return GetElementResponse(task_id=self.task.id, session=max(self.number, 0), request_id=request_id)

    def reader_left(self, reader: Reader) -> bool:
        """Returns whether the session has no use any more."""
        raise NotImplementedError

    def close(self, error: DataServiceError | None) -> None:
        self.closed_at = self.task.clock()
        for stream in self.streams.values():
            stream.finish()
            stream.drop_below(ENDLESS)
        self._report_end(closed=True)
