"""The executors of one task, and the choice of what each runs next.

An executor has at most two runs: one that it computes, and one queued behind that if the first is short. Its process is
forked when it gets its first run. While a reader waits, an idle executor runs a *duplicate* of a late run. The first
of the two to finish wins, and the other is *abandoned*.

An executor is *renewed* when it holds state that the next run must not see: its process is stopped, and the next run
forks another.

No event looks at every executor. The pool keeps the idle ones in order, and beside them those that may take a second
run. An executor that computes a split for a client on a known NUMA node keeps to that node from then on, and is
preferred for that node's clients. A node gets no more such executors than it has cores.
"""

import bisect
import collections
import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from dataservice._protos.executor_pb2 import Command
from dataservice.dataset.primitives import executor_hook
from dataservice.wire.pace import RUN_BYTES
from dataservice.worker.core import commands
from dataservice.worker.core.commands import Commands, ExecutorId
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.slots import Slot
from dataservice.worker.core.streams import LeasedStream, Work
from dataservice.worker.core.task import LocalTask

_LATE_SECONDS = 0.5
_LATE_WITHOUT_PACE_SECONDS = 5.0
_LATE_FACTOR = 4

_OVERTAKEN_SECONDS = 5.0
_CLOSED_SECONDS = 1.0
_CLOSED_IN_SETUP_SECONDS = 30.0

_Candidate: TypeAlias = tuple[LocalSession, LeasedStream]


@dataclass(eq=False)
class Run:
    session: LocalSession
    stream: LeasedStream
    work: Work
    slot: Slot
    expected_seconds: float
    duplicate: "Run | None" = None
    """The same work on another executor."""
    abandoned_at: float | None = None
    """Since when its result is of no use, because another came first."""


@dataclass(eq=False)
class Executor:
    pool: "Pool"
    number: ExecutorId
    position: int
    """In its pool."""
    has_process: bool = False
    is_stopping: bool = False
    is_stale: bool = False
    """Whether its user code may have cached a file that has changed since."""
    epoch: int | None = None
    """That of its process's latest run."""
    shard_epoch: int | None = None
    """That of its process's latest run of a shard."""
    runs: collections.deque[Run] = field(default_factory=collections.deque)
    prepared: set[int] = field(default_factory=set)
    """The stages whose `setup` has run."""
    began_at: float = 0.0
    """When it began the first of its runs."""
    counted_seconds: float = 0.0
    """How much of that run's time the worker has reported already."""
    sample: int = 0
    """Its current sample at the latest tick."""
    sample_since: float = 0.0
    node: int | None = None
    """The NUMA node that its process keeps to."""
    listed_in: list[int] | None = None
    """The list of idle executors that has its position."""


class PoolContext(NamedTuple):
    """What all pools of a worker share."""

    worker_address: str
    clock: Callable[[], float]
    queue: Commands
    numbers: "itertools.count[int]"
    running: dict[ExecutorId, Executor]
    """The executors that have a process, also those of retired pools."""
    node_cores: Mapping[int, int]


class Pool:
    """With `gpus`, it runs only the stages that ask for that many, once they are granted. Else it runs the others."""

    def __init__(self, context: PoolContext, task: LocalTask, sessions: dict[int, LocalSession], gpus: int) -> None:
        self._context = context
        self._clock = context.clock
        self._queue = context.queue
        self._dataset = task.description.dataset
        self.number = next(context.numbers)
        self.task = task
        self.sessions = sessions
        self.gpus = gpus
        self.owner = f"executor pool {self.number}"
        """The name that holds the grant of GPUs. One program's pools share it."""
        self.devices: list[str] = []
        self.refusal = ""
        self.executors: list[Executor] = []
        self._busy: set[Executor] = set()
        self._idle: dict[int | None, list[int]] = collections.defaultdict(list)
        """By node, the ascending positions of the executors that can start a run now."""
        self._with_short_run: dict[Executor, None] = {}
        """The executors with one run, which was expected to end soon."""
        self._kept_to: collections.Counter[int | None] = collections.Counter()

    def add_executors(self, count: int) -> None:
        """The first starts at once, so that the dataset is loaded before a reader asks."""
        self.executors = [Executor(self, next(self._context.numbers), position) for position in range(count)]
        for executor in self.executors:
            self.note_change(executor)
        self._start_process(self.executors[0])

    def note_change(self, executor: Executor) -> None:
        """After each change of its runs, its process or its node."""
        if executor.listed_in is not None:
            del executor.listed_in[bisect.bisect_left(executor.listed_in, executor.position)]
            executor.listed_in = None
        self._with_short_run.pop(executor, None)
        if executor.runs:
            self._busy.add(executor)
            if len(executor.runs) == 1 and self._ends_soon(executor):
                self._with_short_run[executor] = None
            return
        self._busy.discard(executor)
        if not executor.is_stopping:
            executor.listed_in = self._idle[executor.node]
            bisect.insort(executor.listed_in, executor.position)

    def forget_process(self, executor: Executor) -> None:
        executor.has_process = executor.is_stopping = executor.is_stale = False
        executor.epoch = executor.shard_epoch = None
        executor.prepared.clear()
        self._kept_to[executor.node] -= 1
        executor.node = None
        self.note_change(executor)

    def _start_process(self, executor: Executor) -> None:
        executor.has_process = True
        self._context.running[executor.number] = executor
        load = Command.Load(
            dataset=self._dataset,
            secrets=self.task.description.secrets,
            worker_address=self._context.worker_address,
            executor=executor.position,
            executors=len(self.executors),
        )
        message = Command(load=load)
        self._queue.append(
            commands.StartExecutor(executor.number, self.number, self.devices, message, self.task.slots.file)
        )

    def stop_process(self, executor: Executor) -> None:
        if executor.has_process and not executor.is_stopping:
            executor.is_stopping = True
            self.note_change(executor)
            self._queue.append(commands.StopExecutor(executor.number))

    @property
    def busy_count(self) -> int:
        return len(self._busy)

    # Starting runs

    def _candidates(self) -> Iterator[_Candidate]:
        for session in self.sessions.values():
            for stream in session.busy_streams():
                if stream.queue and stream.gpus == self.gpus:
                    yield session, stream

    def start_runs(self, most_busy: int) -> None:
        candidates = list(self._candidates())
        if not candidates:
            return
        if self._dataset.fixed_executors:
            self._start_in_turn(candidates)
            return
        waiting = self._start_each(candidates, most_busy, may_queue=False)
        if waiting and self.busy_count <= most_busy:
            self._start_each(waiting, most_busy, may_queue=True)

    def _start_each(self, candidates: list[_Candidate], most_busy: int, may_queue: bool) -> list[_Candidate]:
        """Starts runs, the most urgent first. Returns the candidates that have found no executor."""
        urgency = _urgency if len(candidates) > 1 else _same_urgency
        heap = [(urgency(candidate), number, candidate) for number, candidate in enumerate(candidates)]
        heapq.heapify(heap)
        waiting = []
        while heap:
            _, number, candidate = heapq.heappop(heap)
            session, stream = candidate
            executor = self._busy_executor_for(stream) if may_queue else self._idle_executor_for(candidate, most_busy)
            if executor is None:
                waiting.append(candidate)
                continue
            length = session.run_length(stream)
            if not length:
                continue
            if self._make_ready(executor, stream):
                self._start(executor, session, stream, stream.start(length))
            elif stream.executor is not None:
                continue
            else:
                self._with_short_run.pop(executor, None)
            if stream.queue:
                heapq.heappush(heap, (urgency(candidate), number, candidate))
        return waiting

    def _idle_executor_for(self, candidate: _Candidate, most_busy: int) -> Executor | None:
        session, stream = candidate
        if self.busy_count >= most_busy:
            return None
        if stream.executor is not None:
            return self._owner_of(stream, runs=0)
        node = session.node_of(stream.queue[0].first) if stream is session.root else None
        preferred = () if node is None else self._idle[node] or self._idle[None]
        firsts = preferred[:1] or [positions[0] for positions in self._idle.values() if positions]
        return self.executors[min(firsts)] if firsts else None

    def _busy_executor_for(self, stream: LeasedStream) -> Executor | None:
        if stream.executor is not None:
            return self._owner_of(stream, runs=1)
        while self._with_short_run:
            executor = next(iter(self._with_short_run))
            if self._ends_soon(executor):
                return executor
            del self._with_short_run[executor]
        return None

    def _owner_of(self, stream: LeasedStream, runs: int) -> Executor | None:
        """The executor that has the shard open, if it has so many runs. A pool's executors have consecutive numbers."""
        assert stream.executor is not None
        owner = self.executors[stream.executor - self.executors[0].number]
        return owner if len(owner.runs) == runs else None

    def _ends_soon(self, executor: Executor) -> bool:
        """A second run is queued behind a short one, so that the executor does not wait for the worker.

        Behind a long one, it could sit there while another executor is idle.
        """
        run = executor.runs[0]
        short = 2 * run.stream.pace.run_seconds
        return 0 < run.expected_seconds < short and self._clock() - executor.began_at <= 4 * short

    def _start_in_turn(self, candidates: list[_Candidate]) -> None:
        """Shard n and split n go to executor n, counted round. A stage without user code goes to any."""
        for session, stream in sorted(candidates, key=_urgency):
            stage = session.plan.stages[stream.address.stage]
            while stream.queue and (length := session.run_length(stream)):
                if stream.is_shard:
                    executor = self.executors[stream.address.shard % len(self.executors)]
                elif stage.has_code:
                    executor = self.executors[(stage.splits_before + stream.queue[0].first) % len(self.executors)]
                    length = 1
                else:
                    executor = min(self.executors, key=lambda executor: (len(executor.runs), not executor.has_process))
                if len(executor.runs) > 1 or not self._make_ready(executor, stream):
                    break
                self._start(executor, session, stream, stream.start(length))

    def _make_ready(self, executor: Executor, stream: LeasedStream) -> bool:
        """Returns whether the executor may run the stream now. If it must be renewed first, that is begun."""
        epoch = stream.address.epoch
        is_of_other_epoch = self._dataset.reloads and executor.epoch not in (None, epoch)
        # With fixed executors, reading a shard may have changed the executor's only copy of the dataset.
        opens_shard = self._dataset.fixed_executors and stream.is_shard and stream.executor is None
        repeats_shard = opens_shard and executor.shard_epoch is not None and executor.shard_epoch >= epoch
        if executor.is_stale or is_of_other_epoch or repeats_shard:
            if not executor.runs:
                self.stop_process(executor)
            return False
        return not executor.is_stopping

    def _start(self, executor: Executor, session: LocalSession, stream: LeasedStream, work: Work) -> Run:
        node = self._new_node(executor, session.node_of(work.first) if stream is session.root else None)
        slot = self.task.slots.take(stream.address.stage, executor.number, executor.node)
        run = Run(session, stream, work, slot, expected_seconds=len(work) * stream.pace.seconds)
        if not executor.has_process:
            self._start_process(executor)
        executor.epoch = stream.address.epoch
        if stream.is_shard:
            stream.executor = executor.number
            executor.shard_epoch = stream.address.epoch
        if not executor.runs:
            executor.began_at = self._clock()
        executor.runs.append(run)
        self.note_change(executor)
        self._queue.append(commands.StartRun(executor.number, _message_of(run, node), slot.address))
        return run

    def _new_node(self, executor: Executor, node: int | None) -> int | None:
        """Returns the node if the executor is to keep to it from now on."""
        if node is None or executor.node is not None or self._kept_to[node] >= self._context.node_cores.get(node, 0):
            return None
        self._kept_to[node] += 1
        executor.node = node
        return node

    # Late and needless runs

    def duplicate_late_runs(self, session: LocalSession) -> None:
        """For a reader that waits: runs again, on idle executors, what is in or behind a late run."""
        if self._dataset.fixed_executors or self._dataset.template:  # PyTorch never fetches a sample twice
            return
        idle = [executor for executor in self.executors if not executor.runs]
        for executor in [executor for executor in self.executors if self._is_late(executor)]:
            for run in executor.runs:
                if idle and run.session is session and _may_duplicate(run) and self._make_ready(idle[-1], run.stream):
                    run.duplicate = self._start(idle.pop(), session, run.stream, run.work)
                    run.duplicate.duplicate = run

    def _is_late(self, executor: Executor) -> bool:
        if not executor.runs:
            return False
        expected = executor.runs[0].expected_seconds
        limit = max(_LATE_SECONDS, _LATE_FACTOR * expected)
        if not expected or executor.sample in (executor_hook.STARTING, executor_hook.IN_SETUP):
            limit = max(limit, _LATE_WITHOUT_PACE_SECONDS)
        return self._clock() - executor.began_at >= limit

    def abandon_overtaken_runs(self, session: LocalSession) -> None:
        """Gives up the runs all of whose splits have come from another task."""
        for executor in self.executors:
            for run in executor.runs:
                if run.session is session and run.abandoned_at is None and run.work.stop <= run.stream.needed_from:
                    self._abandon(run)

    def _abandon(self, run: Run) -> None:
        run.abandoned_at = self._clock()
        run.session.was_overtaken |= not run.work.is_backup
        run.stream.running.pop(run.work.first, None)
        if run.stream.is_shard:
            self.close_shards(run.session, [run.stream])
            run.stream.executor = None

    def is_wasted(self, executor: Executor, now: float) -> bool:
        """Whether to replace a busy executor, since it goes on with splits that nobody will read."""
        run = executor.runs[0]
        closed_at = run.session.closed_at
        if closed_at is None:
            if run.abandoned_at is None:
                return False
            # If it is merely as slow as the winner, it ends by itself.
            return now - run.abandoned_at > _OVERTAKEN_SECONDS + 2 * (run.abandoned_at - executor.began_at)
        # The next epoch would have to run `setup` again, so only if work is waiting, and not in mid-setup.
        stage = run.stream.address.stage
        is_in_setup = run.session.plan.stages[stage].has_setup and stage not in executor.prepared
        if now - closed_at <= (_CLOSED_IN_SETUP_SECONDS if is_in_setup else _CLOSED_SECONDS):
            return False
        return any(self._candidates()) or any(not run.session.is_closed for run in executor.runs)

    # Ending

    def close_shards(self, session: LocalSession, streams: list[LeasedStream]) -> None:
        for stream in streams:
            if stream.executor is None:
                continue
            shard = Command.CloseShard(session=session.wire_number, address=stream.address_message)
            for executor in self.executors:
                if executor.number == stream.executor and executor.has_process:
                    self._queue.append(commands.TellExecutor(executor.number, Command(close_shard=shard)))

    def renew(self) -> None:
        """After the runs that they have, the executors start again from the template."""
        for executor in self.executors:
            executor.is_stale = executor.has_process

    def stop(self) -> None:
        for executor in self.executors:
            self.stop_process(executor)
        self._queue.append(commands.StopTemplate(self.number))


def _may_duplicate(run: Run) -> bool:
    if run.duplicate is not None or run.abandoned_at is not None or run.stream.is_shard or run.stream.is_finished:
        return False
    return not run.work.crashes  # duplicates of work that kills its executors would replace each other without end


def _urgency(candidate: _Candidate) -> tuple[bool, bool, bool, int]:
    """First what a reader waits for, then the earlier stages."""
    session, stream = candidate
    is_root = stream is session.root
    is_awaited = is_root and stream.is_awaited
    rank = stream.held_splits if is_root else stream.address.stage
    return session.is_early, not is_awaited, is_root, rank


def _same_urgency(_: _Candidate) -> tuple[bool, bool, bool, int]:
    return False, False, False, 0


def _message_of(run: Run, node: int | None) -> Command:
    session = run.session
    work = run.work
    budget = session.budget if run.stream is session.root else session.inputs_budget
    message = Command.Run(
        session=session.wire_number,
        address=run.stream.address_message,
        first_split=work.first,
        splits=len(work),
        end=work.end,
        inputs=work.inputs,
        early=session.is_early,
        slot=run.slot.address.number,
        slot_has_own_file=run.slot.has_own_file,
        enough_bytes=min(2 * RUN_BYTES, budget or 2 * RUN_BYTES),
        transport=session.transport,
        compression=session.compression,
        changes=session.start.changes if session.start else "",
        one_by_one=bool(work.crashes),
        timeout_seconds=session.task.description.timeout_seconds,
        order=session.order[work.first : work.stop],
        numa_node=node,
    )
    return Command(run=message)
