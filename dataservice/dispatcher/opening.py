"""Decides the leases for one reading of a stream, and of every stream that it is made from.

The reader's own stream is leased as workers ask, since they hold it within its budget. An earlier stream runs
a window ahead of what the next stage needs now. A split is leased only when its inputs are counted, so no
executor ever waits for another.
"""

import collections
import math
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.drive import LOGGED_SKIPS
from dataservice.dataset.index import divide_up
from dataservice.dataset.inputs import SkipNote
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import Address
from dataservice.dispatcher.streams import PlannedStream
from dataservice.wire.messages import address_message, address_of, error_of, skip_messages
from dataservice.wire.pace import RUNS_PER_EXECUTOR, Pace

_QUEUED_SECONDS = 0.06  # of earlier stages' work, for each executor of a task
_MAX_SHARDS_AHEAD = 256
_MIN_SHARD_WINDOW = 4
_MAX_ROUNDS = 100


@dataclass
class Workforce:
    """What the openings of one job share."""

    plan: Plan
    workers: dict[int, pb.WorkerInfo] = field(default_factory=dict)
    """By task id."""
    paces: dict[int, Pace] = field(default_factory=lambda: collections.defaultdict(Pace))
    shard_splits: dict[int, float] = field(default_factory=dict)
    """By stage, about how many splits a shard has."""


@dataclass
class _Load:
    """What a task has leased of earlier stages and not yet counted."""

    parallel: int = 0
    seconds: float = 0.0
    shards: int = 0


class Opening:
    def __init__(self, force: Workforce, address: Address, first_split: int, budget: int, shared: bool) -> None:
        self._force, self.plan, self._budget, self._shared = force, force.plan, budget, shared
        self.streams: dict[Address, PlannedStream] = {}
        self.releases: dict[int, dict[Address, int | None]] = collections.defaultdict(dict)
        """For each task, the split below which it may drop a stream's frames. None: drop the stream."""
        self.root = PlannedStream(self, address, first_split)
        self.drained: set[int] = set()
        self._limits: dict[Address, int] = {}
        self._windows: dict[int, int] = {}
        self._skips: list[SkipNote] = []
        self._skips_sent = 0
        self._executors = 1
        self._surveyed = False

    def count(self, task_id: int, count: types_pb2.Count) -> None:
        stream = self.streams.get(address_of(count.address))
        if stream is not None and not stream.complete and count.HasField("unfetched"):
            raise error_of(count.unfetched)
        if stream is None or not count.splits:
            return
        self._surveyed, stage = False, stream.address.stage
        self._force.paces[stage].observe(count.splits, count.seconds, count.bytes)
        if count.shard_ended:
            splits = count.first_split + count.splits
            self._force.shard_splits[stage] = (self._force.shard_splits.get(stage, splits) + splits) / 2
        for note in stream.count(task_id, count, keep=stream is not self.root):
            self._note_skip(note)

    def _note_skip(self, note: SkipNote) -> None:
        """Past the ones that are logged, only each step's latest is kept, for the total."""
        for at in range(LOGGED_SKIPS, len(self._skips)):
            if self._skips[at][:2] == note[:2] or at == 2 * LOGGED_SKIPS:
                del self._skips[at]
                self._skips_sent -= self._skips_sent > at
                break
        self._skips.append(note)

    def offer(self, task_id: int, max_splits: int) -> pb.GetSplitResponse:
        self._survey()
        response = pb.GetSplitResponse(alone=not self._shared or len(self._force.workers) <= 1)
        self._lease_root(max_splits, task_id, response)
        if task_id in self._force.workers and len(self.streams) > 1:
            self._lease_earlier(task_id, response)
        count = self.root.split_count
        if count is not None and self.root.next_split >= count:
            response.end_of_splits, response.split_count = True, count
        if response.end_of_splits or response.leases:
            # Every task passes on the end, and the client may stop at the first, so that has them all.
            response.skips.extend(skip_messages(self._skips[0 if response.end_of_splits else self._skips_sent :]))
            self._skips_sent = len(self._skips)
        return response

    def add_releases(self, task_id: int, response: pb.GetSplitResponse) -> None:
        for address, below in self.releases.pop(task_id, {}).items():
            response.releases.add(address=address_message(address), below_split=below or 0, closed=below is None)

    def _survey(self) -> None:
        """Passes demand from each stream to those before it, until no further stream is found to have ended."""
        executors = sum(worker.executors for worker in self._force.workers.values()) or 1
        self._executors = executors if self._shared else divide_up(executors, len(self._force.workers) or 1)
        for _ in range(_MAX_ROUNDS):
            if self._surveyed:
                return
            self._surveyed, self._limits = True, {}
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
        self._surveyed &= not stream.complete
        sources = [source for source in stream.inputs.streams.values() if isinstance(source, PlannedStream)]
        siblings = collections.Counter(source.address.stage for source in sources if not source.complete)
        self._windows.update({stage: self._window(stage, count) for stage, count in siblings.items()})
        for source in sources:
            if not source.complete:
                self._visit(source, source.limit(self._windows[source.address.stage]))
            elif source.inputs.streams:
                source.inputs.close()

    def _run_length(self, stream: PlannedStream) -> int:
        return self._force.paces[stream.address.stage].run_length(self._executors, self._budget)

    def _window(self, stage: int, streams: int) -> int:
        window = self._force.paces[stage].window(self._executors, self._budget) // streams
        if self._budget:
            return window
        return max(window, _MIN_SHARD_WINDOW if self.plan.stages[stage].reads_shards else 1)

    def shards_ahead(self, stage: int) -> int:
        """Many if shards are short, since each one's turn comes soon."""
        window = self._force.paces[stage].window(self._executors, self._budget)
        count = int(window / self._force.shard_splits.get(stage, math.inf))
        return min(count if self._budget else max(count, self._executors), _MAX_SHARDS_AHEAD)

    def _lease_root(self, max_splits: int, task_id: int, response: pb.GetSplitResponse) -> None:
        root, count = self.root, self.root.stage.split_count
        if count is not None and not response.alone:
            # Leases shrink towards the end, so that all workers finish together.
            max_splits = min(max_splits, max(1, divide_up(count - root.next_split, len(self._force.workers))))
        self._lease(root, root.next_split + max_splits, task_id, response)
        if root.split_count is None:
            root.ready(root.next_split + 1)

    def _lease_earlier(self, task_id: int, response: pb.GetSplitResponse) -> None:
        executors = self._force.workers[task_id].executors
        streams = [self.streams[address] for address in self._limits if address in self.streams]
        load = _Load()
        for stream in streams:
            self._charge(load, stream, stream.outstanding.get(task_id, 0))
            load.shards += stream.stage.reads_shards and task_id in stream.outstanding
        fair_shards = sum(stream.stage.reads_shards for stream in streams) * executors / self._executors
        for stream in sorted(streams, key=lambda stream: not stream.starved):
            splits = self._limits[stream.address] - stream.next_split
            if splits <= 0 or stream.complete:
                continue
            if not stream.starved and splits < min(self._run_length(stream), self._windows[stream.address.stage] // 2):
                continue  # it can wait until a whole run is due
            pace = self._force.paces[stream.address.stage]
            in_time = (_QUEUED_SECONDS * executors - load.seconds) / pace.seconds if pace.bytes else 0
            room = max(2 * executors - load.parallel, int(in_time))
            if not stream.stage.reads_shards:
                splits = min(splits, room)
            elif stream.outstanding:  # it stays with the task that has it open
                splits *= task_id in stream.outstanding
            elif (room > 0 and load.shards < fair_shards) or (stream.starved and not load.parallel):
                load.shards += 1
            else:
                continue
            self._charge(load, stream, self._lease(stream, stream.next_split + splits, task_id, response))

    def _charge(self, load: _Load, stream: PlannedStream, splits: int) -> None:
        if splits > 0:
            stage = stream.address.stage
            load.parallel += 1 if stream.stage.reads_shards else splits
            load.seconds += min(splits, self._force.shard_splits.get(stage, splits)) * self._force.paces[stage].seconds

    def _worth_waiting(self, stream: PlannedStream, splits: int, stop: int, task_id: int) -> bool:
        """Each run pays for fetching its inputs. So a busy task is not given a short one while more are coming."""
        if splits >= min(stop - stream.next_split, self._run_length(stream)) or task_id not in self._force.workers:
            return False
        leased = sum(other.outstanding.get(task_id, 0) for other in self.streams.values() if not other.complete)
        return leased >= self._force.workers[task_id].executors and stream.inputs_under_way

    def _lease(self, stream: PlannedStream, stop: int, task_id: int, response: pb.GetSplitResponse) -> int:
        if stop <= stream.next_split or stream.complete:
            return 0
        ready, end = stream.ready(stop)
        # Looking that far may have opened or ended a stream.
        self._surveyed &= not stream.stage.boundaries and not stream.complete
        splits = min(ready, stop) - stream.next_split
        if splits <= 0 or self._worth_waiting(stream, splits, stop, task_id):
            return 0
        lease = response.leases.add(first_split=stream.next_split, splits=splits, end=end)
        lease.address.CopyFrom(address_message(stream.address))
        if stream.stage.boundaries:
            inputs = stream.inputs.describe()
            for holder in {task for source in inputs.streams for task in source.task_ids} & self._force.workers.keys():
                inputs.holders.add(task_id=holder, endpoints=self._force.workers[holder].endpoints)
            lease.inputs = inputs.SerializeToString()
        stream.next_split += splits
        stream.outstanding[task_id] += splits
        return splits
