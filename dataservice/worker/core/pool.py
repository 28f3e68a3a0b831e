"""The executors of one environment, and the choice of what each runs next.

An executor has at most two runs: one that it computes, and one queued behind that if the first is short. The task that
has used the least time goes first. While a reader waits, an idle executor runs a *duplicate* of a late run. The first
of the two to finish wins, and the other is *abandoned*.
"""

import collections
import itertools
from collections.abc import Callable, Iterator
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
    has_process: bool = False
    runs: collections.deque[Run] = field(default_factory=collections.deque)
    loaded: set[int] = field(default_factory=set)
    """The tasks whose datasets it has."""
    prepared: set[tuple[int, int]] = field(default_factory=set)
    """The tasks and stages whose `setup` has run."""
    began_at: float = 0.0
    """When it began the first of its runs."""
    sample: int = 0
    """Its current sample at the latest tick."""
    sample_since: float = 0.0


class PoolContext(NamedTuple):
    """What all pools of a worker share."""

    worker_address: str
    clock: Callable[[], float]
    queue: Commands
    numbers: "itertools.count[int]"
    running: dict[ExecutorId, Executor]
    """The executors that have a process, also those of retired pools."""


class Pool:
    """With `gpus`, it runs only the stages that ask for that many, once they are granted. Else it runs the others."""

    def __init__(self, context: PoolContext, gpus: int = 0) -> None:
        self._context = context
        self._clock = context.clock
        self._queue = context.queue
        self.number = next(context.numbers)
        self.gpus = gpus
        self.owner = f"executor pool {self.number}"
        """The name that holds the grant of GPUs. One program's pools share it."""
        self.program = ""
        self.devices: list[str] = []
        self.refusal = ""
        self.environment: str | None = None
        self.tasks: dict[LocalTask, dict[int, LocalSession]] = {}
        """Each with its sessions."""
        self.idle_since = 0.0
        self.executors: list[Executor] = []
        self._virtual_time = 0.0

    def start_executors(self, count: int) -> None:
        self.executors = [Executor(self, next(self._context.numbers)) for _ in range(count)]
        for executor in self.executors:
            self._start_process(executor)

    def _start_process(self, executor: Executor) -> None:
        executor.has_process = True
        self._context.running[executor.number] = executor
        self._queue.append(commands.StartExecutor(executor.number, self.devices))

    def _tell(self, executor: Executor, message: Command) -> None:
        if executor.has_process:
            self._queue.append(commands.TellExecutor(executor.number, message))

    def idle_executors(self) -> list[Executor]:
        return [executor for executor in self.executors if not executor.runs]

    # Starting runs

    def _candidates(self) -> Iterator[_Candidate]:
        for sessions in self.tasks.values():
            for session in sessions.values():
                for stream in session.busy_streams():
                    if stream.queue and stream.gpus == self.gpus:
                        yield session, stream

    def start_runs(self) -> None:
        candidates = list(self._candidates())
        for runs_so_far in 0, 1:
            for executor in self.executors:
                if candidates and len(executor.runs) == runs_so_far:
                    self._start_next(executor, candidates)

    def _ends_soon(self, executor: Executor) -> bool:
        """A second run is queued behind a short one, so that the executor does not wait for the worker.

        Behind a long one, it could sit there while another executor is idle.
        """
        run = executor.runs[0]
        short = 2 * run.stream.pace.run_seconds
        return 0 < run.expected_seconds < short and self._clock() - executor.began_at <= 4 * short

    def _start_next(self, executor: Executor, candidates: list[_Candidate]) -> None:
        """Removes the candidates that run out of splits or room, so that the next executor need not ask them."""
        is_behind_long_run = bool(executor.runs) and not self._ends_soon(executor)
        for candidate in sorted(candidates, key=_urgency) if len(candidates) > 1 else candidates[:]:
            session, stream = candidate
            is_own_shard = stream.executor == executor.number
            if not is_own_shard and (stream.executor is not None or is_behind_long_run):
                continue
            length = session.run_length(stream)
            if not length:
                candidates.remove(candidate)
                continue
            self._start(executor, session, stream, stream.start(length))
            if not stream.queue:
                candidates.remove(candidate)
            return

    def _start(self, executor: Executor, session: LocalSession, stream: LeasedStream, work: Work) -> Run:
        task = session.task
        slot = task.slots.take(stream.address.stage, executor.number)
        run = Run(session, stream, work, slot, expected_seconds=len(work) * stream.pace.seconds)
        # Time that a task did not ask for is not saved up.
        self._virtual_time = max(self._virtual_time, task.seconds_used)
        task.seconds_used = self._virtual_time + max(run.expected_seconds, 1e-4)
        if stream.is_shard:
            stream.executor = executor.number
        if not executor.has_process:
            self._start_process(executor)
        if task.id not in executor.loaded:
            self._load(executor, task)
        if not executor.runs:
            executor.began_at = self._clock()
        executor.runs.append(run)
        self._queue.append(commands.StartRun(executor.number, _message_of(run), slot.address))
        return run

    def _load(self, executor: Executor, task: LocalTask) -> None:
        executor.loaded.add(task.id)
        load = Command.Load(
            dataset=task.description.dataset,
            secrets=task.description.secrets,
            worker_address=self._context.worker_address,
            executor=self.executors.index(executor),
            executors=len(self.executors),
        )
        self._queue.append(commands.LoadTask(executor.number, Command(task_id=task.id, load=load), task.slots.file))

    # Late and needless runs

    def duplicate_late_runs(self, session: LocalSession) -> None:
        """For a reader that waits: runs again, on idle executors, what is in or behind a late run."""
        idle = self.idle_executors()
        for executor in [executor for executor in self.executors if self._is_late(executor)]:
            for run in executor.runs:
                if idle and run.session is session and _may_duplicate(run):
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
        task = run.session.task
        if task.has_ended:
            return now - closed_at > _CLOSED_SECONDS
        # The next epoch would have to run `setup` again, so only if work is waiting, and not in mid-setup.
        stage = run.stream.address.stage
        is_in_setup = run.session.plan.stages[stage].has_setup and (task.id, stage) not in executor.prepared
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
                if executor.number == stream.executor:
                    self._tell(executor, Command(task_id=session.task.id, close_shard=shard))

    def remove(self, task: LocalTask) -> None:
        del self.tasks[task]
        self.idle_since = self._clock()
        self.unload(task)

    def unload(self, task: LocalTask) -> None:
        """After the runs that they have, the executors forget the task's dataset. A later run loads it again."""
        for executor in self.executors:
            if task.id in executor.loaded:
                executor.loaded.remove(task.id)
                executor.prepared = {(task_id, stage) for task_id, stage in executor.prepared if task_id != task.id}
                self._tell(executor, Command(task_id=task.id, unload=True))

    def stop(self) -> None:
        for executor in self.executors:
            if executor.has_process:
                self._queue.append(commands.StopExecutor(executor.number))


def _may_duplicate(run: Run) -> bool:
    if run.duplicate is not None or run.abandoned_at is not None or run.stream.is_shard or run.stream.is_finished:
        return False
    return not run.work.crashes  # duplicates of work that kills its executors would replace each other without end


def _urgency(candidate: _Candidate) -> tuple[float, bool, bool, bool, int]:
    """The task that has had the least time. In it, first what a reader waits for, then the earlier stages."""
    session, stream = candidate
    is_root = stream is session.root
    is_awaited = is_root and stream.is_awaited
    rank = stream.held_splits if is_root else stream.address.stage
    return session.task.seconds_used, session.is_early, not is_awaited, is_root, rank


def _message_of(run: Run) -> Command:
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
    )
    return Command(task_id=session.task.id, run=message)
