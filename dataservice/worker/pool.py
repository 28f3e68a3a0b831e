"""The executors of one environment, and the choice of what each runs next."""

import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from dataservice._protos.executor_pb2 import Command
from dataservice.dataset.primitives import executor_hook
from dataservice.wire.pace import RUN_BYTES
from dataservice.worker.session import Session
from dataservice.worker.slots import Slot
from dataservice.worker.streams import LeasedStream, Work
from dataservice.worker.task import Task

_LATE_SECONDS = 0.5
_LATE_WITHOUT_PACE_SECONDS = 5.0
_LATE_FACTOR = 4

_OVERTAKEN_SECONDS = 5.0
_ABANDONED_SECONDS = 1.0
_ABANDONED_SETUP_SECONDS = 30.0

_numbers = itertools.count()


class File(Protocol):
    @property
    def descriptor(self) -> int: ...


class Process(Protocol):
    """An executor's process. Its methods do not wait."""

    pid: int

    def send(self, command: Command, files: Sequence[File] = ()) -> None:
        """The descriptors of the files follow the command."""

    def stop(self) -> None: ...

    @property
    def breadcrumb(self) -> int: ...
    def request_stack(self) -> None: ...
    def stack(self) -> str: ...

    def error_text(self) -> str:
        """The error that ended it, if that was not in user code."""


@dataclass(eq=False)
class Run:
    session: Session
    stream: LeasedStream
    work: Work
    slot: Slot
    expected_seconds: float
    twin: "Run | None" = None
    """The same work on another executor."""
    void_at: float | None = None
    """Since when its result is of no use, because another came first."""


@dataclass(eq=False)
class Executor:
    pool: "Pool"
    number: int = field(default_factory=lambda: next(_numbers))
    process: Process | None = None
    runs: collections.deque[Run] = field(default_factory=collections.deque)
    loaded: set[int] = field(default_factory=set)
    prepared: set[tuple[int, int]] = field(default_factory=set)
    """The tasks and stages whose `setup` has run."""
    began_at: float = 0.0
    """Its first run."""
    crumb: tuple[int, float] = (0, 0.0)
    """Its breadcrumb when it was last looked at, and since when it has been that."""

    def send(self, command: Command, files: Sequence[File] = ()) -> None:
        if self.process is not None:
            self.process.send(command, files)


class Pool:
    """With `gpus`, it runs only the stages that ask for that many, once they are granted. Else it runs the others."""

    def __init__(
        self, address: str, spawn: Callable[[Executor], Process], clock: Callable[[], float], gpus: int = 0
    ) -> None:
        self._address, self._spawn, self._clock = address, spawn, clock
        self.name, self.gpus = f"executor pool {next(_numbers)}", gpus
        """The name owns the grant, and one program's pools share it."""
        self.program = ""
        self.devices: list[str] = []
        self.refusal = ""
        self.environment: str | None = None
        self.tasks: list[Task] = []
        self.idle_since = 0.0
        self.executors: list[Executor] = []
        self._virtual_time = 0.0

    def staff(self, size: int) -> None:
        self.executors = [Executor(self) for _ in range(size)]
        for executor in self.executors:
            executor.process = self._spawn(executor)

    def _queued(self, task: Task) -> Iterator[tuple[Session, LeasedStream]]:
        for session in task.sessions.values():
            yield from ((session, one) for one in session.busy_streams() if one.queue and one.gpus == self.gpus)

    def dispatch(self) -> None:
        ready = [one for task in self.tasks for one in self._queued(task)]
        for depth in 0, 1:
            for executor in self.executors:
                if ready and len(executor.runs) == depth:
                    self._start_next(executor, ready)

    def _any_queued(self) -> bool:
        return any(True for task in self.tasks for _ in self._queued(task))

    def _ends_soon(self, executor: Executor) -> bool:
        """A second run is queued behind a short one, so that the executor does not wait for us.

        Behind a long one, it could sit there while another executor is idle.
        """
        run = executor.runs[0]
        short = 2 * run.stream.pace.run_seconds
        return 0 < run.expected_seconds < short and self._clock() - executor.began_at <= 4 * short

    def _start_next(self, executor: Executor, ready: list[tuple[Session, LeasedStream]]) -> None:
        """Streams leave `ready` as they run out of splits or room, so a pass need not ask again for every executor."""
        behind_long = bool(executor.runs) and not self._ends_soon(executor)
        for session, stream in sorted(ready, key=_urgency) if len(ready) > 1 else ready[:]:
            if stream.executor == executor.number or (stream.executor is None and not behind_long):
                if length := session.run_length(stream):
                    self._start(executor, session, stream, stream.start(length))
                    if not stream.queue:
                        ready.remove((session, stream))
                    return
                ready.remove((session, stream))

    def _start(self, executor: Executor, session: Session, stream: LeasedStream, work: Work) -> Run:
        task = session.task
        run = Run(
            session,
            stream,
            work,
            task.slots.take(stream.address.stage, executor.number),
            len(work) * stream.pace.seconds,
        )
        # Time that a task did not ask for is not saved up.
        self._virtual_time = max(self._virtual_time, task.seconds_used)
        task.seconds_used = self._virtual_time + max(run.expected_seconds, 1e-4)
        if stream.sequential:
            stream.executor = executor.number
        if executor.process is None:
            executor.process = self._spawn(executor)
        if task.id not in executor.loaded:
            executor.loaded.add(task.id)
            load = Command.Load(dataset=task.dataset, secrets=task.secrets, worker_address=self._address)
            load.executor, load.executors = self.executors.index(executor), len(self.executors)
            executor.send(Command(task_id=task.id, load=load), [task.slots, *task.blobs])
        executor.began_at = executor.began_at if executor.runs else self._clock()
        executor.runs.append(run)
        budget = session.budget if stream is session.root else session.inputs_budget
        own_file = task.slots.own_files.get(run.slot.number)
        command = Command.Run(
            session=max(session.number, 0),
            address=stream.address_message,
            first_split=work.first,
            splits=len(work),
            end=work.end,
            inputs=work.inputs,
            early=session.early,
            slot=run.slot.number,
            slot_has_own_file=own_file is not None,
            enough_bytes=min(2 * RUN_BYTES, budget or 2 * RUN_BYTES),
            transport=session.transport,
            compression=session.compression,
            changes=session.start.changes if session.start else "",
            one_by_one=bool(work.crashes),
            timeout_seconds=task.timeout_seconds,
            order=session.order[work.first : work.stop],
        )
        executor.send(Command(task_id=task.id, run=command), () if own_file is None else [own_file])
        return run

    def idle_executors(self) -> list[Executor]:
        return [executor for executor in self.executors if not executor.runs]

    def back_up(self, session: Session) -> None:
        """For a reader that waits: runs again, on idle executors, what is in or behind a late run."""
        idle, now = self.idle_executors(), self._clock()
        for executor in [executor for executor in self.executors if executor.runs]:
            first = executor.runs[0]
            limit = max(_LATE_SECONDS, _LATE_FACTOR * first.expected_seconds)
            limit = limit if first.expected_seconds else _LATE_WITHOUT_PACE_SECONDS
            starting = executor.crumb[0] in (executor_hook.STARTING, executor_hook.IN_SETUP)
            if now - executor.began_at < (max(limit, _LATE_WITHOUT_PACE_SECONDS) if starting else limit):
                continue
            for run in executor.runs:
                alone = run.twin is None and run.void_at is None and not run.stream.sequential
                # Twins of work that kills its executors would replace each other without end.
                if idle and alone and run.session is session and not (run.stream.finished or run.work.crashes):
                    run.twin = self._start(idle.pop(), session, run.stream, run.work)
                    run.twin.twin = run

    def void_overtaken(self, session: Session) -> None:
        """Gives up the runs all of whose splits have come from another task."""
        for run in (run for executor in self.executors for run in executor.runs):
            if run.session is session and run.void_at is None and run.work.stop <= run.stream.needed_from:
                run.void_at, session.overtaken = self._clock(), session.overtaken or not run.work.backup
                run.stream.running.pop(run.work.first, None)
                if run.stream.sequential:
                    self.close_shards(session, [run.stream])
                    run.stream.executor = None

    def is_wasted(self, executor: Executor, now: float) -> bool:
        """Whether to replace it, since it goes on with splits that nobody will read."""
        if not executor.runs:
            return False
        first = executor.runs[0]
        if (closed_at := first.session.closed_at) is None:  # if it is merely as slow as the winner, it ends by itself
            patience = _OVERTAKEN_SECONDS + 2 * ((first.void_at or now) - executor.began_at)
            return first.void_at is not None and now - first.void_at > patience
        task, stage = executor.runs[0].session.task, executor.runs[0].stream.address.stage
        if task.ended:
            return now - closed_at > _ABANDONED_SECONDS
        # The next epoch would have to run `setup` again, so only if work is waiting, and not in mid-setup.
        patience = (
            _ABANDONED_SECONDS
            if not first.session.plan.stages[stage].has_setup or (task.id, stage) in executor.prepared
            else _ABANDONED_SETUP_SECONDS
        )
        waiting = self._any_queued() or any(not run.session.closed for run in executor.runs)
        return waiting and now - closed_at > patience

    def close_shards(self, session: Session, streams: list[LeasedStream]) -> None:
        for stream in streams:
            for executor in self.executors if stream.executor is not None else ():
                if executor.number == stream.executor:
                    shard = Command.CloseShard(session=max(session.number, 0), address=stream.address_message)
                    executor.send(Command(task_id=session.task.id, close_shard=shard))

    def remove(self, task: Task) -> None:
        self.tasks.remove(task)
        self.idle_since = task.clock()
        self.unload(task)

    def unload(self, task: Task) -> None:
        """After the runs that they have, the executors forget the task's dataset. A later run loads it again."""
        for executor in self.executors:
            if task.id in executor.loaded:
                executor.loaded.remove(task.id)
                executor.prepared = {done for done in executor.prepared if done[0] != task.id}
                executor.send(Command(task_id=task.id, unload=True))

    def stop(self) -> None:
        for executor in self.executors:
            if executor.process is not None:
                executor.process.stop()


def _urgency(candidate: tuple[Session, LeasedStream]) -> tuple[float, bool, bool, bool, int]:
    """The task that has had the least time. In it, first what a reader waits for, then the earlier stages."""
    session, stream = candidate
    is_root = stream is session.root
    rank = stream.held_splits if is_root else stream.address.stage
    return session.task.seconds_used, session.early, not (is_root and stream.awaited), is_root, rank
