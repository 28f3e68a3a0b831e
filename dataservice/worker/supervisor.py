"""The worker's decisions. Its threads call these methods under one lock, and none of them waits."""

import dataclasses
import logging
import secrets
from collections.abc import Callable

from dataservice import pickling
from dataservice._native.encode import FrameWriter
from dataservice._protos import dispatcher_pb2, types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse, WorkerStatus
from dataservice.dataset.failure import Failure, name_samples
from dataservice.dataset.inputs import Inputs
from dataservice.dataset.scope import ENDLESS, Scope
from dataservice.errors import (
    DataServiceError,
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    Unavailable,
    UserCodeError,
)
from dataservice.wire.messages import address_message, address_of, error_of
from dataservice.worker.delivery import Addressed, Followed, Pull, Pulled
from dataservice.worker.opening import Opening, Reader, Selection
from dataservice.worker.pool import Executor, Pool, Process, Run
from dataservice.worker.task import Task

logger = logging.getLogger("dataservice.worker")

MAX_CRASHES = 3

_IDLE_POOL_SECONDS = 60.0
_KEPT_SPLITS = 4


class Supervisor:
    def __init__(
        self,
        info: dispatcher_pb2.WorkerInfo,
        clock: Callable[[], float],
        spawn: Callable[[Executor], Process],
        get_split: Callable[[Opening, dispatcher_pb2.GetSplitRequest], None],
    ) -> None:
        self._info, self._clock, self._spawn, self._get_split = info, clock, spawn, get_split
        self.tasks: dict[int, Task] = {}
        self._pools = [Pool(info.executors, info.address, spawn)]
        self._pool_of: dict[int, Pool] = {}

    # Tasks

    def add_task(self, task: Task) -> None:
        key = task.dataset.environment.key
        pool = next((pool for pool in self._pools if pool.environment in (key, None)), None)
        if pool is None:
            self._retire([pool for pool in self._pools if not pool.tasks])
            pool = Pool(self._info.executors, self._info.address, self._spawn)
            self._pools.append(pool)
        pool.environment = key
        pool.tasks.append(task)
        self.tasks[task.id], self._pool_of[task.id] = task, pool

    def delete_task(self, task_id: int) -> None:
        task = self.tasks.get(task_id)
        if task is not None:
            for opening in list(task.openings.values()):
                self._close(opening, NotFound(f"task {task_id} has ended"))
            self._pool_of.pop(task_id).remove(self.tasks.pop(task_id))
            task.close()

    def _retire(self, pools: list[Pool]) -> None:
        for pool in pools:
            self._pools.remove(pool)
            pool.stop()

    def _close(self, opening: Opening, error: DataServiceError | None = None) -> None:
        if not opening.closed:
            opening.close(error)
            del opening.task.openings[opening.number]
            self._pool_of[opening.task.id].close_shards(opening, list(opening.streams.values()))

    def _advance(self, pool: Pool) -> None:
        pool.dispatch()
        for task in pool.tasks:
            for opening in task.openings.values():
                if (request := opening.next_call()) is not None:
                    self._get_split(opening, request)

    # Readers

    def handle(self, reader: Reader, request: GetElementRequest) -> None:
        task, action = self.tasks.get(request.task_id), request.WhichOneof("action")
        if task is None:
            if action in ("taken_split", "close"):
                return
            raise NotFound(f"the worker at {self._info.address} has no task {request.task_id}")
        opening = task.openings.get(request.opening)
        if action == "fetch":
            self._fetch(reader, request, task)
            return
        if action == "follow":
            self._follow(reader, request, task)
        elif action == "read":
            self._read(task, request.read, Pull(reader, request.request_id))
        elif isinstance(opening, Followed) and action == "taken_split":
            opening.taken(request.taken_split)
        elif isinstance(opening, Followed) and action == "close":
            self._close(opening)
        self._advance(self._pool_of[task.id])

    def _follow(self, reader: Reader, request: GetElementRequest, task: Task) -> None:
        follow, address = request.follow, address_of(request.follow.address)
        if not request.opening or address.stage >= len(task.plan.stages):
            raise InvalidArgument("a stream is followed under an opening above 0, and must be a stage of the dataset")
        if request.opening not in task.openings:
            task.openings[request.opening] = Followed(task, request.opening, address, follow.first_split, reader)
        opening = task.openings[request.opening]
        opening.budget, opening.inputs_budget = follow.budget_bytes, follow.inputs_budget_bytes
        opening.transport = follow.transport or "auto"

    def _fetch(self, reader: Reader, request: GetElementRequest, task: Task) -> None:
        for part in request.fetch.parts:
            address = address_of(part.address)
            opening = task.openings.get(request.opening or ~address.epoch)
            stream = None if opening is None else opening.streams.get(address)
            held = None if stream is None else stream.held.get(part.first_split)
            if held is None or max(part.elements, default=0) >= held.elements:
                raise Unavailable(f"the worker at {self._info.address} no longer holds split {part.first_split}")
            response = GetElementResponse(task_id=task.id, request_id=request.request_id)
            reader.show(response, held.slot, Selection(part.first_split, list(part.elements), False), whole=True)

    def _read(self, task: Task, read: GetElementRequest.Read, pull: Pull) -> None:
        address = task.plan.address(read.epoch, task.definition.copy)
        if read.HasField("round_index"):
            split, pull.start = _place_in_round(task, read)
            pull.stop, pull.single = pull.start + 1, True
        elif read.HasField("split"):
            split, pull.start, pull.stop = (read.split, read.start, read.stop if read.HasField("stop") else ENDLESS)
        else:
            opening = task.openings.setdefault(~read.epoch, Pulled(task, ~read.epoch, address))
            assert isinstance(opening, Pulled)
            opening.pull(pull)
            return
        kept = [opening for opening in task.openings.values() if isinstance(opening, Addressed)]
        found = next((one for one in kept if (one.root.address, one.first_split) == (address, split)), None)
        if found is None:
            for old in [one for one in kept if one.idle][: -_KEPT_SPLITS + 1]:
                self._close(old)
            found = Addressed(task, secrets.randbits(62) + 1, address, split)
            task.openings[found.number] = found
        found.pull(pull)

    def reader_left(self, reader: Reader) -> None:
        for task in self.tasks.values():
            for opening in [opening for opening in task.openings.values() if opening.reader_left(reader)]:
                self._close(opening)

    # The dispatcher

    def leased(
        self,
        opening: Opening,
        request: dispatcher_pb2.GetSplitRequest,
        answer: dispatcher_pb2.GetSplitResponse | DataServiceError,
    ) -> None:
        if opening.closed:
            return
        if isinstance(answer, DataServiceError):
            # A lease may have been lost with the answer, so the reader must open the stream again.
            self._close(opening, answer if isinstance(answer, InvalidArgument) else Unavailable(str(answer)))
            return
        pool = self._pool_of[opening.task.id]
        pool.close_shards(opening, opening.accept(request, answer))
        self._advance(pool)

    def take_progress(self) -> dispatcher_pb2.WorkerUpdateRequest:
        tasks = [task for task in self.tasks.values() if task.unreported]
        request = dispatcher_pb2.WorkerUpdateRequest(tasks=[task.progress for task in tasks])
        for task in tasks:
            task.unreported = False
            del task.progress.ended[:]
        return request

    # Executors

    def ran(self, executor: Executor, count: types_pb2.Count) -> None:
        run = executor.runs.popleft()
        executor.prepared.add((run.opening.task.id, run.stream.address.stage))
        if count.HasField("unfetched"):
            run.slot.unpin()
            if run.stream is run.opening.root:
                self._close(run.opening, error_of(count.unfetched))
            else:
                run.opening.unfetched(run.stream, run.work, count)
        else:
            run.opening.task.seconds_used += count.seconds - run.expected_seconds
            self._finish(run, count)
        self._advance(executor.pool)

    def _finish(self, run: Run, count: types_pb2.Count) -> None:
        task = run.opening.task
        task.slots.filled(run.slot, count.bytes)
        run.stream.pace.observe(count.splits, count.seconds, count.bytes)
        task.progress.splits_computed += count.splits
        task.progress.elements_computed += count.elements
        task.unreported = True
        if count.shard_ended:
            run.stream.executor = None  # it has closed the shard itself
        run.opening.finished(run.stream, run.work, run.slot, count)

    def executor_ended(self, executor: Executor, cause: str) -> None:
        """Its runs start again elsewhere. A split that keeps killing executors becomes an error."""
        runs = list(executor.runs)
        executor.runs.clear()
        executor.loaded.clear()
        executor.prepared.clear()
        executor.process = None
        for run in runs:
            if run is runs[0] and not run.stream.finished:
                logger.warning("an executor %s %s", cause, _place(run))
                run.work = dataclasses.replace(run.work, crashes=run.work.crashes + 1)
            if run.work.crashes >= MAX_CRASHES and not run.stream.finished:
                self._finish(run, self._write_crash(run, cause))
            else:
                del run.stream.running[run.work.first]
                run.stream.enqueue(run.work)
                run.slot.unpin()
        self._advance(executor.pool)

    def _write_crash(self, run: Run, cause: str) -> types_pb2.Count:
        error = UserCodeError(f"an executor of the worker at {self._info.address} {cause}, {MAX_CRASHES} times")
        notes = types_pb2.Notes(failure=pickling.dumps(Failure(error, _place(run))))
        writer = FrameWriter(run.slot.file.arena(run.slot), run.stream.address, run.work.first, pickling.dumps)
        writer.end_split()
        size, address = writer.finish(notes.SerializeToString()), address_message(run.stream.address)
        return types_pb2.Count(address=address, first_split=run.work.first, splits=1, bytes=size, notes=notes)

    # Time

    def tick(self) -> None:
        now = self._clock()
        for task in self.tasks.values():
            task.slots.trim()
        idle = [pool for pool in self._pools if not pool.tasks and now - pool.idle_since > _IDLE_POOL_SECONDS]
        self._retire(idle[: len(self._pools) - 1])
        for pool in self._pools:
            for executor in pool.executors:
                if executor.process is not None and pool.is_wasted(executor, now):
                    executor.process.stop()
            self._advance(pool)

    def status(self) -> WorkerStatus:
        status = WorkerStatus(
            address=self._info.address, endpoints=self._info.endpoints, executors=self._info.executors
        )
        processes = (executor.process for pool in self._pools for executor in pool.executors)
        status.executor_pids.extend(process.pid for process in processes if process is not None and process.pid)
        for task in self.tasks.values():
            streams = (stream for opening in task.openings.values() for stream in opening.streams.values())
            status.tasks.add(
                task_id=task.id,
                job_id=task.definition.job_id,
                splits_computed=task.progress.splits_computed,
                elements_computed=task.progress.elements_computed,
                buffered_bytes=sum(stream.held_bytes for stream in streams),
            )
        return status

    def stop(self) -> None:
        for task_id in list(self.tasks):
            self.delete_task(task_id)
        self._retire(list(self._pools))


def _place_in_round(task: Task, read: GetElementRequest.Read) -> tuple[int, int]:
    consumers, stage = task.definition.num_consumers, task.plan.last
    if read.consumer_index >= consumers:
        raise InvalidArgument(
            f"consumer_index is {read.consumer_index}, but the job has num_consumers={consumers or None}"
        )
    if stage.tail:
        raise FailedPrecondition(
            f"a round has no fixed place after {stage.tail[0].label}. Read by split, or add a batch"
        )
    return divmod(read.round_index * consumers + read.consumer_index, stage.split_length)


def _place(run: Run) -> str:
    address, work = run.stream.address, run.work
    stage = run.opening.task.plan.stages[address.stage]
    place = f"in split {work.first} of stage {address.stage}"
    if stage.reads_shards:
        return f"{place}, in shard {address.shard}"
    if not stage.head.indexed:
        return place
    positions = stage.positions(range(work.first, work.first + 1), work.end)
    return f"{place}, at one of {name_samples(stage.head.samples(positions, Scope(address, Inputs())))}"
