"""The entry to the worker's core. Each public method is an event or a question, and none of them waits."""

import collections
import itertools
from collections.abc import Callable, Mapping

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse, WorkerStatus
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError, InvalidArgument, NotFound, Unavailable
from dataservice.executor.verdict import ReadsVerdict
from dataservice.wire.messages import error_message, error_of
from dataservice.wire.pace import LINGER_SECONDS
from dataservice.worker.core import commands
from dataservice.worker.core.commands import Commands, ExecutorId, FileId, ReaderId, SlotAddress
from dataservice.worker.core.crashes import Death
from dataservice.worker.core.frame_groups import FrameCache
from dataservice.worker.core.incidents import Incidents
from dataservice.worker.core.pool import Executor, PoolContext
from dataservice.worker.core.pools import Pools
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.requests import Requests
from dataservice.worker.core.run_results import RunResults
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.shared_session import SharedSession
from dataservice.worker.core.slots import FileState, SlotTable
from dataservice.worker.core.stuck_reports import StuckReports
from dataservice.worker.core.task import LocalTask, TaskDescription
from dataservice.worker.core.tasks import Tasks

_IDLE_SESSIONS = 4


class Supervisor:
    """`file_size_limit` is the largest file that it may make. `node_cores` counts its cores on each NUMA node."""

    def __init__(
        self,
        info: pb.WorkerInfo,
        clock: Callable[[], float],
        cache_bytes: int,
        file_size_limit: float,
        node_cores: Mapping[int, int] = {},
    ) -> None:
        self.commands: Commands = collections.deque()
        self._info = info
        self._clock = clock
        self._file_size_limit = file_size_limit
        self._executors: dict[ExecutorId, Executor] = {}
        self._readers: dict[ReaderId, Reader] = {}
        self._slot_tables: dict[FileId, SlotTable] = {}
        """A file may outlast its task."""
        self._is_draining = False
        context = PoolContext(info.address, clock, self.commands, itertools.count(), self._executors, node_cores)
        self._pools = Pools(context, info.executors)
        self.tasks = Tasks(self._pools, self.commands)
        self._cache = FrameCache(cache_bytes)
        self._stuck = StuckReports(info.address, self.commands)
        self._incidents = Incidents(self.commands)
        self._requests = Requests(info.address, self.tasks, self._cache, self._stuck, clock)
        self._results = RunResults(info.address, self.tasks, clock, self.commands)

    # The dispatcher

    def add_task(self, description: TaskDescription, file: FileId) -> None:
        slots = self._slot_tables[file] = SlotTable(file, self._file_size_limit, self._clock, self.commands)
        task = LocalTask(description, slots, self._info.executors, self._clock)
        task.is_draining = self._is_draining
        task.worker_seconds_before = self._busy_seconds()
        self.tasks.add(task)

    def delete_task(self, task_id: int) -> None:
        task = self.tasks.by_id.get(task_id)
        if task is not None:
            self.tasks.remove(task, NotFound(f"task {task_id} has ended"))
            for reader in self._readers.values():
                reader.task_ended(task_id)

    def leased(self, call: int, answer: pb.GetSplitResponse | DataServiceError) -> None:
        session, request = self.tasks.calls.pop(call)
        if session.is_closed:
            return
        if isinstance(answer, DataServiceError):
            # A lease may have been lost with the answer, so the reader must open the stream again.
            error = answer if isinstance(answer, InvalidArgument) else Unavailable(str(answer))
            self.tasks.close_session(session, error)
            return
        if answer.HasField("error"):
            self.tasks.close_session(session, error_of(answer.error))
            return
        pools = self._pools.of(session.task)
        pools[0].close_shards(session, session.accept(request, answer))
        if answer.releases:
            self.tasks.abandon_overtaken_runs(session)
        self.tasks.advance(*pools)

    @property
    def has_ended_sessions_to_report(self) -> bool:
        return any(task.progress.ended for task in self.tasks.by_id.values())

    def take_progress(self) -> pb.WorkerUpdateRequest:
        request = pb.WorkerUpdateRequest()
        tasks = [task for task in self.tasks.by_id.values() if task.has_unreported_progress]
        busy_seconds = self._busy_seconds() if tasks else 0.0
        for task in tasks:
            task.has_unreported_progress = False
            # Time that none of its own steps accounts for would pass for that of other jobs.
            task.progress.worker_seconds = busy_seconds - task.worker_seconds_before - task.unfinished_seconds
            request.tasks.append(task.progress)
            del task.progress.ended[:]
        return request

    def _busy_seconds(self) -> float:
        return self._results.occupied_seconds(self._executors.values())

    def load(self) -> pb.WorkerLoad:
        load = pb.WorkerLoad(busy_seconds=self._busy_seconds(), draining=self._is_draining)
        self._incidents.add_stuck(load, self._clock())
        return load

    def unconfirmed_crashes(self) -> list[pb.Crash]:
        return self._incidents.unconfirmed_crashes(self._clock())

    def confirm_crashes(self, last_number: int) -> None:
        """The dispatcher has heard of the crashes up to this one."""
        self._incidents.confirm_crashes(last_number)

    # Readers

    def reader_joined(self, number: ReaderId, shares_memory: bool, compression: str) -> None:
        self._readers[number] = Reader(number, shares_memory, compression, self.commands)

    def offer_file(self, number: ReaderId, task_id: int) -> None:
        """Before a request that asks for frames. Those are lent once `file_shared` has come, and copied until then."""
        task = self.tasks.by_id.get(task_id)
        if task is not None:
            self._readers[number].offer_file(task.id, task.slots)

    def reads_to_check(self, request: GetElementRequest) -> tuple[LocalSession, types_pb2.Reads] | None:
        """Call it before `handle`, with no event in between. If it returns reads, check those first and ask again.

        A request may say that a loop has begun the epoch of an early session. Early work ends here, and what it has
        read must be checked before the request is answered. The verdict goes to `early_work_checked`.
        """
        session = self._requests.end_early_work(request)
        if session is None or not session.unchecked_reads.ByteSize():
            return None
        reads = types_pb2.Reads()
        reads.CopyFrom(session.unchecked_reads)
        return session, reads

    def early_work_checked(self, session: LocalSession, verdict: ReadsVerdict) -> None:
        self._requests.early_work_checked(session, verdict)

    def handle(self, number: ReaderId, request: GetElementRequest) -> None:
        reader = self._readers[number]
        for returned in request.returned:
            reader.take_back(returned.task_id, returned.slot)
        action = request.WhichOneof("action")
        try:
            if action == "hello":
                raise InvalidArgument("a connection has only one hello")
            if action == "ping":
                self.show_life(number)
            elif action is not None:
                self._requests.handle(reader, request, action)
        except DataServiceError as error:
            self.refuse(number, request, error)

    def show_life(self, number: ReaderId) -> None:
        self._readers[number].tell(GetElementResponse())

    def refuse(self, number: ReaderId, request: GetElementRequest, error: DataServiceError) -> None:
        response = GetElementResponse(
            task_id=request.task_id, session=request.session, request_id=request.request_id, error=error_message(error)
        )
        self._readers[number].tell(response)

    def reader_left(self, number: ReaderId) -> None:
        reader = self._readers.pop(number)
        for session in self.tasks.all_sessions():
            if session.reader_left(reader):
                self.tasks.close_session(session)
        reader.leave()

    # Memory files

    def file_shared(self, command: commands.ShareFile, succeeded: bool) -> None:
        if command.reader in self._readers:
            self._readers[command.reader].file_shared(command, succeeded)

    def frame_sent(self, slot: SlotAddress) -> None:
        """Also after a failure to send."""
        self._slot_tables[slot.file].slots[slot.number].unpin_for_reader()

    def borrowers_checked(self, file: FileId, gone: list[int]) -> None:
        self._slot_tables[file].borrowers_checked(gone)

    # Executors

    def must_check_reads(self, number: ExecutorId, count: types_pb2.Count) -> bool:
        """Call it before `run_ended`. True if the run started early, and its epoch has begun while it ran."""
        return count.HasField("reads") and not self._executors[number].runs[0].session.is_early

    def run_ended(
        self, number: ExecutorId, count: types_pb2.Count, verdict: ReadsVerdict = ReadsVerdict.UNCHANGED
    ) -> None:
        executor = self._executors[number]
        self._results.run_ended(executor, count, verdict)
        self.tasks.advance(executor.pool)

    def executor_ended(self, number: ExecutorId, death: Death) -> None:
        executor = self._executors.pop(number)
        self._incidents.executor_ended(executor, death, self._clock())
        executor.pool.forget_process(executor)
        self._stuck.executor_ended(number)
        self._pools.release_if_ended(executor.pool)
        self._results.executor_ended(executor, death)
        self.tasks.advance(executor.pool)

    def stack_read(self, number: ExecutorId, stack: str) -> None:
        self._stuck.stack_read(number, stack)
        self._incidents.stack_read(number, stack)

    def gpus_assigned(self, pool_number: int, answer: Assignment | DataServiceError) -> None:
        pool = self._pools.gpus_assigned(pool_number, answer)
        if pool is not None:
            self.tasks.advance(pool)

    def granted_gpus(self) -> set[str]:
        return {uuid for pool in self._pools for uuid in pool.devices}

    def current_executors(self) -> list[ExecutorId]:
        """Those that have a process, without those of retired pools."""
        return [executor.number for pool in self._pools for executor in pool.executors if executor.has_process]

    # Time

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing is running or waiting to be reported, so that a tick may come late."""
        is_running = any(pool.busy_count for pool in self._pools)
        has_news = any(task.has_unreported_progress for task in self.tasks.by_id.values())
        return not (is_running or has_news or self._is_draining)

    @property
    def busy_executors(self) -> int:
        return sum([pool.busy_count for pool in self._pools])

    def tick(self, samples: Mapping[ExecutorId, int]) -> None:
        """`samples` has the current sample of each executor."""
        now = self._clock()
        for file in [file for file, table in self._slot_tables.items() if table.state is FileState.CLOSED]:
            del self._slot_tables[file]
        for task in self.tasks.by_id.values():
            task.slots.trim()
            self._close_idle_sessions(task, now)
            for session in self.tasks.sessions[task.id].values():
                session.tick()
        self._stuck.tick(now)
        self._pools.tick()
        for pool in self._pools:
            for executor in pool.executors:
                if executor.runs:
                    self._watch(executor, samples.get(executor.number, executor.sample), now)
            self.tasks.advance(pool)
        self._incidents.tick(self._executors.values(), now)

    def _close_idle_sessions(self, task: LocalTask, now: float) -> None:
        """A shared session outlasts its last subscriber for a while, for clients that are late."""
        sessions = self.tasks.sessions[task.id].values()
        idle = [session for session in sessions if isinstance(session, SharedSession) and not session.subscribers]
        idle.sort(key=lambda session: -session.idle_since)
        for rank, session in enumerate(idle):
            if rank >= _IDLE_SESSIONS or now - session.idle_since > LINGER_SECONDS:
                self.tasks.close_session(session)

    def _watch(self, executor: Executor, sample: int, now: float) -> None:
        if sample != executor.sample or executor.sample_since < executor.began_at:
            executor.sample = sample
            executor.sample_since = now
        if executor.pool.is_wasted(executor, now):
            executor.pool.stop_process(executor)

    def status(self) -> WorkerStatus:
        """All but the executors' process ids."""
        status = WorkerStatus(
            address=self._info.address,
            endpoints=self._info.endpoints,
            executors=self._info.executors,
            cached_bytes=self._cache.bytes,
        )
        for task in self.tasks.by_id.values():
            sessions = self.tasks.sessions[task.id].values()
            status.tasks.add(
                task_id=task.id,
                job_id=task.definition.job_id,
                splits_computed=task.progress.splits_computed,
                elements_computed=task.progress.elements_computed,
                buffered_bytes=sum(stream.held_bytes for session in sessions for stream in session.streams.values()),
            )
        return status

    # Leaving

    def drain(self) -> bool:
        """Takes no more leases. Returns whether the others can go on without this worker."""
        self._is_draining = True
        for task in self.tasks.by_id.values():
            task.is_draining = True
        for pool in self._pools:
            self.tasks.advance(pool)
        return all(session.is_early or session.may_leave for session in self.tasks.all_sessions())

    def say_goodbye(self) -> list[ReaderId]:
        """Returns the readers that must yet hang up."""
        readers: dict[ReaderId, Reader] = {}
        for session in self.tasks.all_sessions():
            readers.update((reader.number, reader) for reader in session.readers())
            if session.is_early or not session.may_leave:
                self.tasks.close_session(session, Unavailable(f"the worker at {self._info.address} is leaving"))
        for reader in readers.values():
            reader.tell(GetElementResponse(goodbye=True))
        return list(readers)

    def stop(self) -> None:
        for task_id in list(self.tasks.by_id):
            self.delete_task(task_id)
