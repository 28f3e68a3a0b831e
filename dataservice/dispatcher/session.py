"""Decides the leases for one reading of a stream, and of every stream that it is made from.

Theory of operation
-------------------

The *root* is the stream that the reader asked for. It is leased lowest split first, as workers ask, since they hold
its frames within their budgets.

An earlier stream's length is known only from the *counts* that workers send. After each count, a *survey* goes from the
root to the sources, and asks each stage what it needs next of its inputs. That gives each earlier stream a *limit*,
which is a window ahead of that need. A worker that asks for leases also gets splits below those limits.

A split is leased only when its inputs are counted, so no executor ever waits for another. The lease says which tasks
hold those inputs. When a stage has passed a frame, the task that holds the frame is sent a *release*.

Nothing here is journaled. If a task is lost with something that is still needed, the session closes, and its reader
begins a new one.
"""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.inputs import SkipNote, Start
from dataservice.dataset.run.feeder import LOGGED_SKIPS
from dataservice.dataset.state.cursor import starts_of
from dataservice.dataset.state.trace import Record
from dataservice.dataset.steps.index import divide_up
from dataservice.dispatcher import stragglers
from dataservice.dispatcher.streams import PlannedStream
from dataservice.dispatcher.task_statistics import TaskStatistics
from dataservice.errors import DataServiceError, ResourceExhausted, Unavailable
from dataservice.wire.messages import (
    address_message,
    address_of,
    cursor_of,
    error_message,
    error_of,
    records_message,
    skip_messages,
)
from dataservice.wire.pace import RUNS_PER_EXECUTOR

_QUEUED_SECONDS = 0.06  # of earlier stages' work, for each executor of a task
_MAX_SHARDS_AHEAD = 256
_MIN_SHARD_WINDOW = 4
_MAX_ROUNDS = 100
_MAX_LEASE = 1 << 20
_GIVE_UP_SECONDS = 1.0
_GATHER_SECONDS = 0.06


@dataclass
class _Load:
    """What a task has leased of earlier stages and not yet counted."""

    parallel: int = 0
    seconds: float = 0.0
    shards: int = 0


class Session:
    """`together` is False where each worker reads a copy of its own. Without `start`, no client keeps a split log."""

    def __init__(
        self,
        statistics: TaskStatistics,
        address: Address,
        first_split: int,
        budget: int,
        together: bool,
        start: types_pb2.Start | None = None,
    ) -> None:
        self._statistics = statistics
        self._budget = budget
        self._together = together
        self.clock = statistics.clock
        self.plan = statistics.plan.variant(start.changes if start else "")
        self.starts = starts_of(self.plan, address, cursor_of(start.cursor if start else ""))
        self.has_subscriber = start is not None
        self.streams: dict[Address, PlannedStream] = {}
        self.releases: dict[int, dict[Address, tuple[int, int] | None]] = collections.defaultdict(dict)
        """For each task, the splits below which it may drop a stream's frames and its work. None: drop the stream."""
        self.placed = False
        self.placements: dict[int, list[pb.Placement]] = collections.defaultdict(list)
        self.root = PlannedStream(self, address, self.starts.get(address, Start(first_split)))
        self.drained: set[int] = set()
        self.error: DataServiceError | None = None
        self.lost_below = 0
        """Frames of the stream below this split may have left with their worker."""
        self._leased_to: dict[int, int] = {}
        """For each task that has asked, the end of its latest lease of the stream."""
        self._records: list[Record] = []
        self._limits: dict[Address, int] = {}
        self._windows: dict[int, int] = {}
        self._skips: list[SkipNote] = []
        self._skips_sent = 0
        self._executors = 1
        self._surveyed = False

    def record(self, record: Record) -> None:
        if self.has_subscriber and record.reader is not None:
            self._records.append(record)

    def hear(self, request: pb.GetSplitRequest) -> None:
        task_id = request.task_id
        statistics = self._statistics
        self._leased_to.setdefault(task_id, 0)
        if request.split_seconds:
            statistics.split_seconds[self.root.address.stage][task_id] = request.split_seconds
        if request.gpus.granted or request.gpus.refused:
            statistics.grants[task_id] = request.gpus
        if request.overtaken:
            statistics.rest(task_id)
        if request.draining:
            statistics.draining.add(task_id)
        for count in request.counts:
            self._count(task_id, count)
        # The tasks that were to do its share may be frozen.
        if request.awaited.seconds > _GIVE_UP_SECONDS + stragglers.patience(statistics, self.root.address.stage):
            statistics.recall(task_id)

    def _count(self, task_id: int, count: types_pb2.Count) -> None:
        stream = self.streams.get(address_of(count.address))
        if stream is None:
            return
        if count.HasField("unfetched"):
            # The inputs of a split are released once another task has computed it. That is no loss.
            has_come_from_backup = count.first_split < min(stream.counted, stream.backed_up_to)
            if not stream.complete and not has_come_from_backup:
                raise error_of(count.unfetched)
        if not count.splits:
            return
        self._surveyed = False
        stage = stream.address.stage
        self._statistics.paces[stage].observe(count.splits, count.seconds, count.bytes)
        self._statistics.observe(stage, task_id, count.seconds / count.splits)
        if count.shard_ended:
            splits = count.first_split + count.splits
            self._statistics.shard_splits[stage] = (self._statistics.shard_splits.get(stage, splits) + splits) / 2
        for note in stream.count(task_id, count):
            self._note_skip(note)

    def lose(self, task_id: int) -> bool:
        """A task has gone. Returns whether the session cannot go on without it."""
        self.lost_below = max(self.lost_below, self._leased_to.pop(task_id, 0))
        self.releases.pop(task_id, None)
        if not self.has_subscriber:
            return task_id not in self.drained and any(task_id in one.outstanding for one in self.streams.values())
        has_left_in_order = task_id in self._statistics.draining or task_id in self.drained
        if task_id in self.root.outstanding and not has_left_in_order:
            return True
        return any(task_id in stream.holders() for stream in self.streams.values() if stream is not self.root)

    def _note_skip(self, note: SkipNote) -> None:
        """Past the ones that are logged, only each step's latest is kept, for the total."""
        for at in range(LOGGED_SKIPS, len(self._skips)):
            if self._skips[at][:2] == note[:2] or at == 2 * LOGGED_SKIPS:
                del self._skips[at]
                if self._skips_sent > at:
                    self._skips_sent -= 1
                break
        self._skips.append(note)

    def offer(self, request: pb.GetSplitRequest) -> pb.GetSplitResponse:
        task_id = request.task_id
        root = self.root
        if self.error is not None:
            return pb.GetSplitResponse(error=error_message(self.error))
        among = self._statistics.workers if self._together else [task_id]
        if request.gpus.refused and (lack := self._statistics.lack_of_gpus(among)):
            return pb.GetSplitResponse(error=error_message(ResourceExhausted(lack)))
        self._survey()
        staying = len(self._statistics.workers) - len(self._statistics.draining - {task_id})
        response = pb.GetSplitResponse(alone=not self._together or staying <= 1, placed=self.placed)
        if request.draining:
            self._move_unopened_shards(task_id)
        elif not self._statistics.rests(task_id) or request.gpus.granted or not self._has_available_task():
            if request.HasField("awaited"):
                self._back_up(request.awaited, task_id, response)
            self._lease_root(min(request.max_splits, _MAX_LEASE), task_id, response)
            if task_id in self._statistics.workers and len(self.streams) > 1:
                self._lease_earlier(task_id, response, self._limits)
        elif task_id in self._statistics.workers:  # it keeps its shards, which are costly to move
            own = [address for address, stream in self.streams.items() if stream.owner == task_id]
            self._lease_earlier(task_id, response, [one for one in own if self.plan.stages[one.stage].reads_shards])
        if root.split_count is not None and root.next_split >= root.split_count and not request.knows_end:
            response.end_of_splits = True
            response.split_count = root.split_count
            response.records = records_message(self._records).SerializeToString()
        if response.end_of_splits or response.leases:
            # Every task passes on the end, and the client may stop at the first, so that has them all.
            response.skips.extend(skip_messages(self._skips[0 if response.end_of_splits else self._skips_sent :]))
            self._skips_sent = len(self._skips)
        response.placements.extend(self.placements.pop(task_id, ()))
        response.complete = root.complete
        return response

    def _has_available_task(self) -> bool:
        return any(map(self._statistics.available, self._leased_to))

    def add_releases(self, task_id: int, response: pb.GetSplitResponse) -> None:
        for address, splits in self.releases.pop(task_id, {}).items():
            below, counted = splits or (0, 0)
            response.releases.add(
                address=address_message(address), below_split=below, counted=counted, closed=not splits
            )

    def _back_up(self, awaited: types_pb2.Awaited, task_id: int, response: pb.GetSplitResponse) -> None:
        root = self.root
        split = awaited.split
        gone = split < root.counted or split < root.backed_up_to or root.lease_of(split) is None
        if gone and split < self.lost_below and awaited.seconds > _GIVE_UP_SECONDS:
            raise Unavailable(f"split {split} has left with its worker")
        earlier = [self.streams[address] for address in self._limits if address in self.streams]
        for stream, lease, first in stragglers.late_leases(self._statistics, root, earlier, awaited, task_id):
            if not self._statistics.can_run(task_id, stream.stage):
                continue
            stop = stream.next_split if stream.stage.reads_shards else lease.stop
            ready, end = stream.ready(stop)
            if ready >= stop:
                message = self._add_lease(stream, first, stop - first, end, response)
                message.backup = True
                message.records = lease.records
                stream.backed_up_to = stop
                stream.owner = task_id
                stream.outstanding.setdefault(task_id, 0)
                if stream is root:
                    self._leased_to[task_id] = max(self._leased_to[task_id], stop)

    def _move_unopened_shards(self, task_id: int) -> None:
        """Their turn may be far off, and another task can read their first records again."""
        for stream in list(self.streams.values()):
            unopened = stream.stage.reads_shards and not stream.looked and not stream.under_way
            if unopened and stream.reader is not None and task_id in stream.outstanding:
                inputs = self.streams[stream.reader].inputs
                stream.close()
                inputs.streams[stream.address] = inputs.open(stream.address, stream.passes)
                self._surveyed = False

    def _survey(self) -> None:
        """Passes demand from each stream to those before it, until no further stream is found to have ended."""
        executors = sum(worker.executors for worker in self._statistics.workers.values()) or 1
        self._executors = executors if self._together else divide_up(executors, len(self._statistics.workers) or 1)
        for _ in range(_MAX_ROUNDS):
            if self._surveyed:
                return
            self._surveyed = True
            self._limits = {}
            self._visit(self.root, None)

    def _visit(self, stream: PlannedStream, limit: int | None) -> None:
        if stream.complete:
            stream.inputs.close()
            return
        if limit is not None:
            self._limits[stream.address] = limit
        if stream.stage.reads_shards:
            return
        stream.inputs.splits_ahead = 0 if self._budget else RUNS_PER_EXECUTOR * self._executors
        horizon = stream.counted + (1 if self._budget else 2 * self._executors * self._run_length(stream))
        stream.demand(horizon if limit is None else max(stream.counted, min(horizon, limit)))
        if stream.complete:
            self._surveyed = False
        sources = [source for source in stream.inputs.streams.values() if isinstance(source, PlannedStream)]
        siblings = collections.Counter(source.address.stage for source in sources if not source.complete)
        self._windows.update({stage: self._window(stage, count) for stage, count in siblings.items()})
        for source in sources:
            if not source.complete:
                self._visit(source, source.limit(self._windows[source.address.stage]))
            elif source.inputs.streams:
                source.inputs.close()

    def _run_length(self, stream: PlannedStream) -> int:
        return self._statistics.paces[stream.address.stage].run_length(self._executors, self._budget)

    def _window(self, stage: int, streams: int) -> int:
        window = self._statistics.paces[stage].window(self._executors, self._budget) // streams
        if self._budget:
            return window
        return max(window, _MIN_SHARD_WINDOW if self.plan.stages[stage].reads_shards else 1)

    def shards_ahead(self, stage: int) -> int:
        """Many if shards are short, since each one's turn comes soon."""
        window = self._statistics.paces[stage].window(self._executors, self._budget)
        count = int(window / self._statistics.shard_splits.get(stage, math.inf))
        return min(count if self._budget else max(count, self._executors), _MAX_SHARDS_AHEAD)

    def _lease_root(self, max_splits: int, task_id: int, response: pb.GetSplitResponse) -> None:
        root = self.root
        count = self.root.stage.split_count
        if count is not None and not response.alone:
            # Leases shrink towards the end, so that all workers finish together.
            max_splits = min(max_splits, max(1, divide_up(count - root.next_split, len(self._statistics.workers))))
        self._lease(root, root.next_split + max_splits, task_id, response)
        if root.split_count is None:
            root.ready(root.next_split + 1)

    def _lease_earlier(self, task_id: int, response: pb.GetSplitResponse, among: Iterable[Address]) -> None:
        executors = self._statistics.workers[task_id].executors
        streams = [self.streams[address] for address in among if address in self.streams and address in self._limits]
        load = _Load()
        gpu_load = _Load()
        for stream in streams:
            if stream.stage.gpus:
                self._charge(gpu_load, stream, stream.outstanding.get(task_id, 0))
                continue
            self._charge(load, stream, stream.outstanding.get(task_id, 0))
            if stream.stage.reads_shards and task_id == stream.owner:
                load.shards += 1
        fair_shards = sum(stream.stage.reads_shards for stream in streams) * executors / self._executors
        for stream in sorted(streams, key=lambda stream: not stream.starved):
            splits = self._limits[stream.address] - stream.next_split
            if splits <= 0 or stream.complete:
                continue
            if not stream.starved and splits < min(self._run_length(stream), self._windows[stream.address.stage] // 2):
                continue  # it can wait until a whole run is due
            own, stage_executors = (gpu_load, 1) if stream.stage.gpus else (load, executors)
            pace = self._statistics.paces[stream.address.stage]
            in_time = (_QUEUED_SECONDS * stage_executors - own.seconds) / pace.seconds if pace.bytes else 0
            room = max(2 * stage_executors - own.parallel, int(in_time))
            if not stream.stage.reads_shards:
                splits = min(splits, room)
            elif self._stays_with_owner(stream):
                if task_id != stream.owner:
                    continue
            elif (room > 0 and load.shards < fair_shards) or (stream.starved and not load.parallel):
                load.shards += 1
            else:
                continue
            self._charge(own, stream, self._lease(stream, stream.next_split + splits, task_id, response))

    def _stays_with_owner(self, shard: PlannedStream) -> bool:
        """Another task would have to read the shard again from its start."""
        if shard.owner not in self._statistics.workers:
            return False
        return shard.owner not in self._statistics.draining or shard.under_way

    def _charge(self, load: _Load, stream: PlannedStream, splits: int) -> None:
        if splits > 0:
            stage = stream.address.stage
            load.parallel += 1 if stream.stage.reads_shards else splits
            expected_splits = min(splits, self._statistics.shard_splits.get(stage, splits))
            load.seconds += expected_splits * self._statistics.paces[stage].seconds

    def _worth_waiting(self, stream: PlannedStream, splits: int, stop: int, task_id: int) -> bool:
        """Each run pays for fetching its inputs. So a busy task is not given a short one while more are coming."""
        if splits >= min(stop - stream.next_split, self._run_length(stream)) or task_id not in self._statistics.workers:
            return False
        if self.clock() - stream.leased_at > _GATHER_SECONDS:  # its inputs may take far longer than it does
            return False
        leased = sum(other.outstanding.get(task_id, 0) for other in self.streams.values() if not other.complete)
        return leased >= self._statistics.workers[task_id].executors and stream.inputs_under_way

    def _lease(self, stream: PlannedStream, stop: int, task_id: int, response: pb.GetSplitResponse) -> int:
        if stop <= stream.next_split or stream.complete or not self._statistics.can_run(task_id, stream.stage):
            return 0
        ready, end = stream.ready(stop)
        if stream.stage.boundaries or stream.complete:  # looking that far may have opened or ended a stream
            self._surveyed = False
        splits = min(ready, stop) - stream.next_split
        if splits <= 0 or self._worth_waiting(stream, splits, stop, task_id):
            return 0
        lease = self._add_lease(stream, stream.next_split, splits, end, response)
        if stream is self.root:
            lease.records = records_message(self._records).SerializeToString()
            self._records = []
            self._leased_to[task_id] = stream.next_split + splits
        stream.lease(task_id, splits, lease.records)
        return splits

    def _add_lease(
        self, stream: PlannedStream, first: int, splits: int, end: int, response: pb.GetSplitResponse
    ) -> pb.Lease:
        lease = response.leases.add(address=address_message(stream.address), first_split=first, splits=splits, end=end)
        if stream.stage.boundaries:
            inputs = stream.inputs.describe()
            holders = {task for source in inputs.streams for task in source.task_ids}
            for holder in holders & self._statistics.workers.keys():
                inputs.holders.add(task_id=holder, endpoints=self._statistics.workers[holder].endpoints)
            lease.inputs = inputs.SerializeToString()
        return lease
