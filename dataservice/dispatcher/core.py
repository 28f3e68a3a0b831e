"""The dispatcher's decisions: one method for each call, with a clock and no I/O."""

import collections
import hashlib
import secrets
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TypeVar

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.journal_pb2 import Update
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import Address
from dataservice.dispatcher.opening import Opening, Workforce
from dataservice.dispatcher.state import Job, State, key_of
from dataservice.errors import InvalidArgument, NotFound, Unavailable
from dataservice.rpc.modes import ProcessingMode
from dataservice.wire.messages import address_message, address_of

WORKER_TIMEOUT = 10.0
CLIENT_TIMEOUT = 60.0

_HUNG_UP_GRACE = 2.0
_UNUSED_DATASET_SECONDS = 60.0
_REMEMBERED = 1024
_MAX_LEASE = 1 << 20

Key = TypeVar("Key")
Value = TypeVar("Value")
OpeningKey = tuple[int, Address]


@dataclass
class _Running:
    """A job's soft state, which its readers and workers can rebuild."""

    force: Workforce
    openings: dict[OpeningKey, Opening] = field(default_factory=dict)
    closed: dict[OpeningKey, None] = field(default_factory=dict)
    finished: dict[tuple[int, int], None] = field(default_factory=dict)
    """(epoch, copy)"""
    progress: dict[int, pb.TaskProgress] = field(default_factory=dict)


def _new_id() -> int:
    """Random, so that an id that a restart has lost never names something else."""
    return secrets.randbits(53) + 1


def _find(table: dict[Key, Value], key: Key, kind: str) -> Value:
    if key not in table:
        raise NotFound(f"the dispatcher has no {kind} {key!r}")
    return table[key]


def _remember(recent: dict[Key, None], key: Key) -> None:
    recent[key] = None
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


class Dispatcher:
    """`state` is what an earlier process left."""

    def __init__(
        self,
        clock: Callable[[], float],
        worker_timeout: float = WORKER_TIMEOUT,
        client_timeout: float = CLIENT_TIMEOUT,
        state: State | None = None,
    ) -> None:
        self._clock, self._worker_timeout, self._client_timeout = clock, worker_timeout, client_timeout
        self.state = state or State()
        self.changed: set[Hashable] = set()
        """The job ids, worker ids and openings whose waiting calls may now have an answer."""
        self._running: dict[int, _Running] = {}
        self._deadlines: dict[str, dict[Hashable, float]] = collections.defaultdict(dict)
        self._worker_at: dict[str, int] = {}
        self._rebuild_soft_state()

    def _rebuild_soft_state(self) -> None:
        """Everyone gets a whole timeout in which to come back."""
        state, now = self.state, self._clock()
        for job_id, job in state.jobs.items():
            plan = Plan.from_outline(self.get_dataset_def(job.request.dataset_id).outline)
            workers = {task_id: state.workers[task.worker_id].info for task_id, task in job.tasks.items()}
            closed = dict.fromkeys((job_id, address) for address in job.begun)
            self._running[job_id] = _Running(Workforce(plan, workers), closed=closed)
        self._worker_at.update({worker.info.address: worker_id for worker_id, worker in state.workers.items()})
        self._deadlines["worker"] = dict.fromkeys(state.workers, now + self._worker_timeout)
        self._deadlines["client"] = dict.fromkeys(state.clients, now + self._client_timeout)
        self._deadlines["dataset"] = dict.fromkeys(state.datasets, now + _UNUSED_DATASET_SECONDS)

    # Datasets

    def register_dataset(self, request: pb.RegisterDatasetRequest) -> str:
        Plan.from_outline(request.dataset.outline)
        dataset_id = hashlib.sha256(request.dataset.SerializeToString(deterministic=True)).hexdigest()[:20]
        known = self.state.datasets.get(dataset_id)
        if known is None or (known.transient and not request.transient):
            added = Update.AddDataset(dataset_id=dataset_id, dataset=request.dataset, transient=request.transient)
            self.state.apply(Update(add_dataset=added))
        self._deadlines["dataset"][dataset_id] = self._clock() + _UNUSED_DATASET_SECONDS
        return dataset_id

    def get_dataset_def(self, dataset_id: str) -> types_pb2.DatasetDef:
        return _find(self.state.datasets, dataset_id, "dataset").definition

    def _drop_dataset_if_unused(self, dataset_id: str) -> None:
        dataset = self.state.datasets.get(dataset_id)
        if dataset is not None and dataset.transient and not dataset.jobs:
            self.state.apply(Update(drop_dataset=dataset_id))

    # Jobs

    def get_or_create_job(self, request: pb.GetOrCreateJobRequest) -> int:
        ProcessingMode.parse(request.processing_mode)
        outline = self.get_dataset_def(request.dataset_id).outline
        job_id = self.state.jobs_by_key.get(key_of(request)) if request.HasField("job_key") else None
        if job_id is None:
            job_id = _new_id()
            self._running[job_id] = _Running(Workforce(Plan.from_outline(outline)))
            self.state.apply(Update(add_job=Update.AddJob(job_id=job_id, request=request)))
            for worker_id in self.state.workers:
                self._add_task(job_id, worker_id)
        else:
            _check_same(self.state.jobs[job_id].request, request)
        client_id = _new_id()
        self.state.apply(Update(add_client=Update.AddClient(job_client_id=client_id, job_id=job_id)))
        self._deadlines["client"][client_id] = self._clock() + self._client_timeout
        return client_id

    def _add_task(self, job_id: int, worker_id: int) -> None:
        task_id, job = _new_id(), self.state.jobs[job_id]
        copy = job.tasks_created if job.request.processing_mode == types_pb2.PARALLEL_EPOCHS else 0
        added = Update.AddTask(task_id=task_id, job_id=job_id, worker_id=worker_id, copy=copy)
        self.state.apply(Update(add_task=added))
        self._running[job_id].force.workers[task_id] = self.state.workers[worker_id].info
        self.changed.update((job_id, worker_id))

    def release_job_client(self, client_id: int) -> None:
        job_id = self.job_of(client_id)
        job = self.state.jobs[job_id]
        self.state.apply(Update(drop_client=client_id))
        self._deadlines["client"].pop(client_id, None)
        if not job.clients:
            self.changed.update(task.worker_id for task in job.tasks.values())
            self.changed.update([job_id, *self._running.pop(job_id).openings])
            self.state.apply(Update(drop_job=job_id))
            self._drop_dataset_if_unused(job.request.dataset_id)

    def job_of(self, client_id: int) -> int:
        return _find(self.state.clients, client_id, "job client")

    def get_tasks(self, request: pb.GetTasksRequest) -> pb.GetTasksResponse:
        job_id = self.job_of(request.job_client_id)
        job, running = self.state.jobs[job_id], self._running[job_id]
        self._deadlines["client"][request.job_client_id] = self._clock() + self._client_timeout
        copies = {task.copy for task in job.tasks.values()} or {0}
        finished = all((request.epoch, copy) in running.finished for copy in copies)
        response = pb.GetTasksResponse(job_id=job_id, version=job.version, job_finished=finished)
        for task_id, task in job.tasks.items() if job.version != request.known_version else ():
            worker, progress = (
                self.state.workers[task.worker_id].info,
                running.progress.get(task_id, pb.TaskProgress()),
            )
            response.tasks.add(
                task_id=task_id,
                job_id=job_id,
                worker_address=worker.address,
                endpoints=worker.endpoints,
                copy=task.copy,
                executors=worker.executors,
                splits_computed=progress.splits_computed,
                elements_computed=progress.elements_computed,
            )
        return response

    def client_hung_up(self, client_id: int) -> None:
        if client_id in self.state.clients:
            self._deadlines["client"][client_id] = self._clock() + min(_HUNG_UP_GRACE, self._client_timeout)

    # Leases

    def open(self, request: pb.GetSplitRequest) -> OpeningKey:
        """Finds or starts the request's opening, and takes its counts."""
        job, running = self._job(request)
        plan = running.force.plan
        address = address_of(request.address) if request.HasField("address") else plan.address(request.epoch)
        key = request.opening or request.job_id, address
        if address.stage >= len(plan.stages) or plan.stages[address.stage].reads_shards:
            raise InvalidArgument(f"stage {address.stage} of this dataset cannot be read")
        if key not in running.openings and key not in running.closed:
            shared = job.request.processing_mode == types_pb2.DISTRIBUTED_EPOCH
            running.openings[key] = Opening(running.force, address, request.first_split, request.budget_bytes, shared)
            if not request.opening:
                begun = Update.BeginStream(job_id=request.job_id, address=address_message(address))
                self.state.apply(Update(begin_stream=begun))
        opening = self._opening(running, key)
        for count in request.counts:
            opening.count(request.task_id, count)
        self.changed.add(key)
        return key

    def get_split(self, request: pb.GetSplitRequest, key: OpeningKey, last_try: bool) -> pb.GetSplitResponse | None:
        """None while there is nothing new to tell."""
        opening = self._opening(self._job(request)[1], key)
        response = opening.offer(request.task_id, min(request.max_splits, _MAX_LEASE))
        if not (response.leases or response.end_of_splits or last_try):
            return None
        opening.add_releases(request.task_id, response)
        return response

    def _job(self, request: pb.GetSplitRequest) -> tuple[Job, _Running]:
        job = _find(self.state.jobs, request.job_id, "job")
        if request.task_id:
            _find(job.tasks, request.task_id, "task")
        return job, self._running[request.job_id]

    @staticmethod
    def _opening(running: _Running, key: OpeningKey) -> Opening:
        if key not in running.openings:
            raise Unavailable(
                "the stream was closed, since its reader left, one of its workers was lost, or the dispatcher restarted"
            )
        return running.openings[key]

    def _close_opening(self, running: _Running, key: OpeningKey) -> None:
        running.openings.pop(key, None)
        _remember(running.closed, key)
        self.changed.add(key)

    # Workers

    def register_worker(self, info: pb.WorkerInfo) -> int:
        """Takes a sign of life. A worker that gives no id is known by its address."""
        if not info.address or not info.executors:
            raise InvalidArgument("a worker needs an address and at least one executor")
        known = self._worker_at.get(info.address)
        info.worker_id = info.worker_id or known or _new_id()
        if info.worker_id not in self.state.workers:
            if known is not None:
                self.drop_worker(known)
            self.state.apply(Update(add_worker=info))
            self._worker_at[info.address] = info.worker_id
            for job_id in self.state.jobs:
                self._add_task(job_id, info.worker_id)
        self._deadlines["worker"][info.worker_id] = self._clock() + self._worker_timeout
        return info.worker_id

    def worker_news(self, worker_id: int, current_tasks: set[int]) -> pb.WorkerHeartbeatResponse:
        tasks = _find(self.state.workers, worker_id, "worker").tasks
        response = pb.WorkerHeartbeatResponse(tasks_to_delete=current_tasks - tasks.keys())
        for task_id in tasks.keys() - current_tasks:
            task = tasks[task_id]
            job = self.state.jobs[task.job_id].request
            response.new_tasks.add(
                task_id=task_id,
                job_id=task.job_id,
                dataset_id=job.dataset_id,
                copy=task.copy,
                num_consumers=job.num_consumers,
            )
        return response

    def worker_update(self, request: pb.WorkerUpdateRequest) -> None:
        """Takes the progress of the tasks that it knows, before it reports one that it does not."""
        for progress in request.tasks:
            if progress.task_id in self.state.tasks:
                running = self._running[self.state.tasks[progress.task_id].job_id]
                running.progress[progress.task_id] = progress
                for ended in progress.ended:
                    self._end(running, progress.task_id, ended)
        for progress in request.tasks:
            _find(self.state.tasks, progress.task_id, "task")

    def _end(self, running: _Running, task_id: int, ended: pb.TaskProgress.Ended) -> None:
        address = address_of(ended.address)
        key = ended.opening or self.state.tasks[task_id].job_id, address
        opening = running.openings.get(key)
        if ended.closed:
            self._close_opening(running, key)
        elif opening is not None:
            opening.drained.add(task_id)
            if opening.drained.issuperset(opening.root.outstanding):
                _remember(running.finished, (address.epoch, address.copy))

    def get_workers(self) -> list[pb.WorkerInfo]:
        return [worker.info for worker in self.state.workers.values()]

    def drop_worker(self, worker_id: int) -> None:
        worker = self.state.workers.get(worker_id)
        if worker is None:
            return
        for task_id, task in worker.tasks.items():
            running = self._running[task.job_id]
            del running.force.workers[task_id]
            running.progress.pop(task_id, None)
            for key, opening in list(running.openings.items()):
                if task_id not in opening.drained and any(task_id in s.outstanding for s in opening.streams.values()):
                    self._close_opening(running, key)
            self.changed.add(task.job_id)
        del self._worker_at[worker.info.address]
        self._deadlines["worker"].pop(worker_id, None)
        self.state.apply(Update(drop_worker=worker_id))

    def collect(self) -> None:
        """Drops the workers, job clients and unused datasets whose time is up."""
        now = self._clock()
        drops: dict[str, Callable[..., None]] = {
            "worker": self.drop_worker,
            "client": self.release_job_client,
            "dataset": self._drop_dataset_if_unused,
        }
        for kind, deadlines in self._deadlines.items():
            for name in [name for name, deadline in deadlines.items() if deadline <= now]:
                del deadlines[name]
                drops[kind](name)


def _check_same(live: pb.GetOrCreateJobRequest, asked: pb.GetOrCreateJobRequest) -> None:
    for what, theirs, ours in (
        ("dataset", live.dataset_id, asked.dataset_id),
        ("processing mode", ProcessingMode.parse(live.processing_mode), ProcessingMode.parse(asked.processing_mode)),
        ("number of consumers", live.num_consumers or "unset", asked.num_consumers or "unset"),
    ):
        if theirs != ours:
            raise InvalidArgument(f"the job {live.job_key.name!r} is running with {what} {theirs}, not {ours}")
