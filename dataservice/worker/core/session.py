"""One reading of a stream on this worker: which splits to lease, and how many may start.

The *root* is the stream that the reader asked for. A session also computes its share of the earlier streams that the
root is made from, which the dispatcher leases to it unasked.

**Leases.** The session asks for more of the root when its queue runs low. Where the dispatcher plans from counts, one
`GetSplit` call is always waiting there, and a further call carries new counts and replaces it.

**The budget.** A run of the root starts only if the frames that are held and running leave room for it. The exception
is a split that the reader must have before any that this worker has begun. Without that, a full budget would hold up
the reader for ever.

**Early work.** A session is early while its clients are still in the epoch before. It then gets only what that epoch
leaves of the executors and of the budget. Its runs note the files that they read, for a check when the epoch begins.

The subclasses decide how the root's frames reach readers.
"""

from collections.abc import Iterable

from dataservice import linux
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.errors import DataServiceError
from dataservice.wire.messages import address_of
from dataservice.wire.pace import Pace
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.slots import Slot
from dataservice.worker.core.streams import HeldFrame, LeasedStream, Work
from dataservice.worker.core.task import LocalTask

_POLL_SECONDS = 1.0
_COUNT_SECONDS = 0.025
_DRAIN_POLL_SECONDS = 0.1
_MAX_WASTED_EPOCHS = 2 if linux.IS_LINUX else 0  # only Linux can show that early work has read no changed file
_PAUSED_SECONDS = 1.0
_SHORTEST_LEASE_SECONDS = 0.15
_LONGEST_LEASE_SECONDS = 0.5
_MAX_LEASE = 1 << 20
_FEW_EXECUTORS = 2  # their whole window is needed to keep them busy


class LocalSession:
    """`siblings` are all sessions of the task, by number. `start` is given if a client subscribes to the session.

    The number of a pulled epoch is the complement of that epoch here, and 0 on the wire.
    """

    def __init__(
        self,
        task: LocalTask,
        siblings: "dict[int, LocalSession]",
        number: int,
        address: Address,
        first_split: int = 0,
        start: types_pb2.Start | None = None,
    ) -> None:
        self.task = task
        self.siblings = siblings
        self.number = number
        self.wire_number = max(number, 0)
        self.first_split = first_split
        self.start = start
        self.plan = task.plan.variant(start.changes if start else "")
        self.order = list(start.order) if start else []
        if start is not None:
            start.ClearField("order")
        self.streams: dict[Address, LeasedStream] = {}
        self._busy: dict[LeasedStream, None] = {}
        self.root = self._stream(address)
        self._has_earlier_stages = bool(self.plan.stages[address.stage].boundaries)
        self.budget = 0
        """In bytes, for the root. 0: enough to keep the executors busy."""
        self.inputs_budget = 0
        self.transport = "auto"
        self.compression = "auto"
        self.numa_node: int | None = None
        """Of its sole reader."""
        self.split_count: int | None = None
        """Known once every split has been leased."""
        self.closed_at: float | None = None
        self._has_reported_end = False
        self._ran_at = -1.0

        # Early work
        self.is_early = start is not None
        """Whether every client that has subscribed is still in the epoch before."""
        self.was_early = False
        self.is_confirmed = False
        """Whether a client has used a frame. It has then heard from every worker that the early work is valid."""
        self.unchecked_reads = types_pb2.Reads()

        # What the next call tells the dispatcher
        self.awaited: types_pb2.Awaited | None = None
        self.was_overtaken = False
        self.passed = 0
        """A subscriber has taken the splits below this."""
        self.floor = 0
        """Some frames below this split are gone."""
        self.floor_is_news = False
        self._counts: list[types_pb2.Count] = []

        # What earlier calls have told and learnt
        self._calls: list[pb.GetSplitRequest] = []
        """Those without an answer yet."""
        self._called_at = -1.0
        self._told_draining = False
        self._told_gpus = pb.GpuGrants()
        self._dispatcher_knows_draining = False
        self._is_only_worker = False
        self._is_all_counted = False
        self.needs_placements = False
        """Whether a frame waits until the dispatcher has said where it stands in the sequence."""

    @property
    def is_closed(self) -> bool:
        return self.closed_at is not None

    def _stream(self, address: Address) -> LeasedStream:
        if address not in self.streams:
            stage = self.plan.stages[address.stage]
            pace = self.task.paces.setdefault(address.stage, Pace(stage.overlaps))
            self.streams[address] = LeasedStream(address, pace, stage.reads_shards, stage.gpus)
        return self.streams[address]

    def busy_streams(self) -> Iterable[LeasedStream]:
        """The streams with splits queued or running. Hundreds of others may only hold frames."""
        self._busy = {stream: None for stream in self._busy if stream.queue or stream.running}
        return self._busy

    # Leases

    def next_call(self) -> pb.GetSplitRequest | None:
        """The GetSplit call to make now, if any."""
        sends_counts = self._sends_counts
        is_urgent = self._has_urgent_news()
        if len(self._calls) > (1 if sends_counts or is_urgent else 0):
            return None
        is_leasing = not self.task.is_draining and self.split_count is None
        wanted = self._splits_wanted() if is_leasing else 0
        needs_lease = wanted and not self._is_asking_for_splits
        needs_to_report = sends_counts and (not self._calls or self._are_counts_due())
        if not (is_urgent or needs_lease or needs_to_report):
            return None
        if self._is_only_worker and wanted and not self._has_earlier_stages:
            self._adapt_long_lease(wanted)
        return self._begin_call(wanted, may_wait=bool(wanted) or sends_counts)

    @property
    def _sends_counts(self) -> bool:
        """Whether the dispatcher needs counts. One call is then always waiting for what follows from them."""
        has_more_to_count = self.split_count is None or (self.start is not None and not self._is_all_counted)
        return (self._has_earlier_stages or self.needs_placements) and has_more_to_count

    def _has_urgent_news(self) -> bool:
        task_has_changed = self.task.is_draining != self._told_draining or self.task.gpus != self._told_gpus
        return task_has_changed or self.was_overtaken or self.floor_is_news or self.awaited is not None

    def _are_counts_due(self) -> bool:
        if not self._counts:
            return False
        if self.task.clock() - self._called_at > _COUNT_SECONDS:
            return True
        runs_left = sum(len(stream.running) + bool(stream.queue) for stream in self._busy)
        return runs_left <= self.task.executors

    def _splits_wanted(self) -> int:
        queued = self.root.queued_splits
        window = max(1, self.root.pace.window(self.task.executors, self.budget))
        if self._is_only_worker:
            size = window if self._has_earlier_stages else max(window, self.task.long_lease)
            return size if queued <= size // 2 else 0
        # With more than half its window leased, a worker would hold up the ordered reader, and so the others.
        return max(1, window // 2) if queued <= window // 8 else 0

    def _adapt_long_lease(self, wanted: int) -> None:
        last_lease_lasted = self.task.clock() - self._called_at
        if last_lease_lasted < _SHORTEST_LEASE_SECONDS:
            wanted *= 2
        elif last_lease_lasted > _LONGEST_LEASE_SECONDS:
            wanted //= 2
        self.task.long_lease = min(wanted, _MAX_LEASE)

    def _begin_call(self, wanted: int, may_wait: bool) -> pb.GetSplitRequest:
        wait_seconds = _POLL_SECONDS if may_wait else 0
        request = pb.GetSplitRequest(
            job_id=self.task.definition.job_id,
            task_id=self.task.id,
            session=self.wire_number,
            address=self.root.address_message,
            first_split=self.first_split,
            max_splits=wanted,
            budget_bytes=self.inputs_budget,
            counts=self._counts,
            wait_seconds=_DRAIN_POLL_SECONDS if self.task.is_draining else wait_seconds,
            start=self.start,
            awaited=self.awaited,
            split_seconds=self.root.pace.seconds,
            overtaken=self.was_overtaken,
            draining=self.task.is_draining,
            knows_end=self.split_count is not None,
            passed=self.passed,
            floor=self.floor,
            gpus=self.task.gpus,
        )
        self._calls.append(request)
        self._called_at = self.task.clock()
        self._told_gpus = request.gpus
        self._told_draining = request.draining
        self._counts = []
        self.awaited = None
        self.was_overtaken = False
        self.floor_is_news = False
        return request

    @property
    def _is_asking_for_splits(self) -> bool:
        return any(call.max_splits for call in self._calls)

    @property
    def _has_all_leases(self) -> bool:
        """Answers may overtake each other, so the end counts only once none is outstanding."""
        return self.split_count is not None and not self._is_asking_for_splits

    def accept(self, request: pb.GetSplitRequest, response: pb.GetSplitResponse) -> list[LeasedStream]:
        """Takes the dispatcher's answer. Returns the streams that it has closed."""
        self._calls = [call for call in self._calls if call is not request]
        for lease in response.leases:
            stop = lease.first_split + lease.splits
            stream = self._stream(address_of(lease.address))
            stream.enqueue(Work(lease.first_split, stop, lease.end, lease.inputs, lease.records, lease.backup))
            self._busy[stream] = None
        was_replaced_by_later_call = not response.readers
        if not was_replaced_by_later_call:
            self._is_only_worker = response.alone
            self.needs_placements = response.placed
            self._is_all_counted |= response.complete
            self._dispatcher_knows_draining |= request.draining
        closed = self._release(response.releases)
        if response.end_of_splits:
            self.split_count = response.split_count
        self._pass_on(response)
        self._after_change()
        return closed

    def _release(self, releases: Iterable[pb.Release]) -> list[LeasedStream]:
        closed = []
        for release in releases:
            stream = self.streams.get(address_of(release.address))
            if stream is None:
                continue
            stream.drop_below(ENDLESS if release.closed else release.below_split)
            self.was_overtaken |= stream.skip_to(release.counted)
            if release.closed:
                stream.finish()
                closed.append(self.streams.pop(stream.address))
        return closed

    # Runs

    def run_length(self, stream: LeasedStream) -> int:
        """How many of the stream's queued splits may start now."""
        early_room = self._early_room() if self.is_early else None
        if early_room is not None and early_room < 1:
            return 0
        if stream is not self.root:  # the dispatcher bounds these
            if stream.is_shard and stream.running:
                return 0
            return stream.pace.run_length(self.task.executors, self.inputs_budget)
        length = min(self._root_run_length(), len(stream.queue[0]))
        if early_room is not None:
            return length if length <= early_room else 0
        if length <= self._room(stream):
            return length
        return 1 if stream.is_awaited else 0

    def _early_room(self) -> int:
        """What its clients are reading now comes first. A run for each executor bridges the edge between epochs.

        Small splits get more, or the executors would catch up in a burst, and take the loop's core from it.
        """
        if len(self.task.wasted_sessions) >= _MAX_WASTED_EPOCHS:
            return 0
        readers = set(self.readers())
        current = [other for other in self.siblings.values() if not other.is_early and readers & set(other.readers())]
        if any(other.has_splits_to_start for other in current):
            return 0
        executors = self.task.executors
        bridge = max(executors * self._root_run_length(), self.root.pace.cheap_lead(executors))
        begun = self.root.held_splits + self.root.running_splits
        return min(bridge - begun, self._room(self.root, *(other.root for other in current)))

    @property
    def has_splits_to_start(self) -> bool:
        return self.split_count is None or any(stream.queue for stream in self.busy_streams())

    def _room(self, *roots: LeasedStream) -> int:
        """In splits, in the budget that these streams share."""
        pace = self.root.pace
        executors = self.task.executors
        running = held_splits = held_bytes = 0
        for root in roots:
            running += root.running_splits
            held_splits += root.held_splits
            held_bytes += root.held_bytes
        if self.budget and pace.bytes:
            return int((self.budget - held_bytes) / pace.bytes) - running
        room = pace.window(executors, self.budget) - held_splits - running
        if executors <= _FEW_EXECUTORS or not (pace.is_large and self._is_only_worker):
            return room
        # The rest of the window is only for frames that wait behind a late one. A slow loop would just fill it.
        ready = sum(root.ready_splits for root in roots)
        return min(room, executors + self._round_length + 1 - ready - running)

    @property
    def _round_length(self) -> int:
        return 1

    def _root_run_length(self) -> int:
        return self.root.pace.run_length(self.task.executors, self.budget)

    def run_finished(self, stream: LeasedStream, work: Work, slot: Slot, count: types_pb2.Count) -> None:
        """Takes over the run's pin on the slot."""
        del stream.running[work.first]
        self._ran_at = self.task.clock()
        if stream.is_finished:
            slot.unpin()
            return
        has_failed = bool(count.notes.failure)
        if count.shard_ended or (has_failed and stream.is_shard):
            stream.end_at(work.first + count.splits)
        if count.splits < len(work):
            stream.enqueue(work.part(work.first + count.splits, work.stop))
        if self._sends_counts:
            self._counts.append(count)
        has_notes = has_failed or bool(count.notes.skips)
        frame = HeldFrame(slot, count.splits, count.elements, has_failed, has_notes, count.sizes, work.records)
        stream.hold(work.first, frame)
        if stream is self.root:
            self._deliver(work.first)
            self._after_change()
        elif not count.elements:
            stream.drop(work.first)

    def run_lacked_inputs(self, stream: LeasedStream, work: Work, count: types_pb2.Count) -> None:
        """Only the dispatcher knows whether that is a loss, or the splits were no longer needed."""
        del stream.running[work.first]
        self._counts.append(count)

    # Ending

    @property
    def may_leave(self) -> bool:
        """While the worker drains: whether the others can go on without a loss, or there are no others."""
        if self.start is None or (self._is_only_worker and self._dispatcher_knows_draining):
            return not any(stream.running for stream in self.streams.values())
        if not self._has_told_dispatcher_all or not self._has_sent_all:
            return False
        # A reader that takes nothing has paused. It will get what is queued here from another task.
        reader_has_paused = self.task.clock() - self._ran_at >= _PAUSED_SECONDS
        if self.root.running or (self.root.queue and not reader_has_paused):
            return False
        return self._is_all_counted or all(one.is_empty for one in self.streams.values() if one is not self.root)

    @property
    def _has_told_dispatcher_all(self) -> bool:
        if not self._dispatcher_knows_draining or (self._sends_counts and self._counts):
            return False
        return not any(call.max_splits or call.counts or not call.draining for call in self._calls)

    def _after_change(self) -> None:
        if self._has_all_leases and self.root.is_empty and not self._has_reported_end:
            self._has_reported_end = True
            self.task.report_end(self.wire_number, self.root.address_message, closed=False)

    def close(self, error: DataServiceError | None) -> None:
        """Readers are told of the error, if there is one."""
        self.closed_at = self.task.clock()
        for stream in self.streams.values():
            stream.finish()
            stream.drop_below(ENDLESS)
        self.task.closed_sessions.append(self.number)
        self.task.report_end(self.wire_number, self.root.address_message, closed=True)

    # For the subclasses

    def node_of(self, split: int) -> int | None:
        """The NUMA node of the client that will read this split of the root, if that is known."""
        return self.numa_node

    def after_scheduling(self) -> None:
        """All runs that may start have started."""

    def tick(self) -> None:
        pass

    def readers(self) -> list[Reader]:
        """The connections of its subscribers."""
        return []

    def reader_left(self, reader: Reader) -> bool:
        """Returns whether the session has no use any more."""
        raise NotImplementedError

    @property
    def _has_sent_all(self) -> bool:
        return True

    def _deliver(self, first: int) -> None:
        """The root's frame that starts at this split is ready."""

    def _pass_on(self, response: pb.GetSplitResponse) -> None:
        """The dispatcher has answered."""

    def _news(self, number: int, response: pb.GetSplitResponse) -> GetElementResponse:
        """What a subscriber must hear of the dispatcher's answer."""
        return GetElementResponse(
            task_id=self.task.id,
            session=number,
            end_of_sequence=response.end_of_splits,
            split_count=response.split_count,
            skips=response.skips,
            records=response.records,
        )

    def _response(self, request_id: int = 0) -> GetElementResponse:
        return GetElementResponse(task_id=self.task.id, session=self.wire_number, request_id=request_id)
