"""The dispatcher's lasting state. It changes only in `apply`, so a replay cannot differ from the live run."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.journal_pb2 import Update
from dataservice.dataset.primitives.addresses import Address
from dataservice.wire.messages import address_message, address_of

_BEGUN_STREAMS = 1024
_CANCELLED_CLIENTS = 1 << 17


@dataclass
class DatasetRecord:
    definition: types_pb2.DatasetDef
    transient: bool
    jobs: set[int] = field(default_factory=set)


@dataclass
class JobRecord:
    request: pb.GetOrCreateJobRequest
    clients: set[int] = field(default_factory=set)
    tasks: dict[int, "TaskRecord"] = field(default_factory=dict)
    version: int = 1
    """Rises whenever its tasks change."""
    begun: list[Address] = field(default_factory=list)
    """The latest streams whose splits it hands out once each. After a restart, nobody knows which are left."""
    claim_table: pb.ClaimTable = field(default_factory=pb.ClaimTable)


@dataclass
class WorkerRecord:
    info: pb.WorkerInfo
    tasks: dict[int, "TaskRecord"] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskRecord:
    job_id: int
    worker_id: int
    copy: int


@dataclass
class State:
    datasets: dict[str, DatasetRecord] = field(default_factory=dict)
    jobs: dict[int, JobRecord] = field(default_factory=dict)
    jobs_by_key: dict[tuple[str, int, bool], int] = field(default_factory=dict)
    clients: dict[int, int] = field(default_factory=dict)
    """The job of each job client."""
    workers: dict[int, WorkerRecord] = field(default_factory=dict)
    tasks: dict[int, TaskRecord] = field(default_factory=dict)
    cancelled: OrderedDict[int, None] = field(default_factory=OrderedDict)
    """The latest job clients whose job was cancelled."""
    on_update: Callable[[Update], None] | None = field(default=None, compare=False, repr=False)
    """Is told of each update once it has been applied."""

    def apply(self, update: Update) -> None:
        change = update.WhichOneof("change")
        assert change is not None
        getattr(self, f"_{change}")(getattr(update, change))
        if self.on_update is not None:
            self.on_update(update)

    def snapshot(self) -> Iterator[Update]:
        """The updates that turn an empty state into this one. Whatever they leave out is lost at a compaction."""
        for dataset_id, dataset in self.datasets.items():
            added = Update.AddDataset(dataset_id=dataset_id, dataset=dataset.definition, transient=dataset.transient)
            yield Update(add_dataset=added)
        for worker in self.workers.values():
            yield Update(add_worker=worker.info)
        for job_id, job in self.jobs.items():
            yield Update(add_job=Update.AddJob(job_id=job_id, request=job.request))
            yield from _job_snapshot(job_id, job)
        if self.cancelled:
            yield Update(note_cancelled=Update.NoteCancelled(job_client_ids=self.cancelled))

    def _add_dataset(self, added: Update.AddDataset) -> None:
        dataset = self.datasets.setdefault(added.dataset_id, DatasetRecord(added.dataset, added.transient))
        dataset.transient &= added.transient

    def _drop_dataset(self, dataset_id: str) -> None:
        del self.datasets[dataset_id]

    def _add_job(self, added: Update.AddJob) -> None:
        self.jobs[added.job_id] = JobRecord(added.request)
        self.datasets[added.request.dataset_id].jobs.add(added.job_id)
        if added.request.HasField("job_key"):
            self.jobs_by_key[key_of(added.request)] = added.job_id

    def _drop_job(self, job_id: int) -> None:
        job = self.jobs[job_id]
        self._drop_tasks(list(job.tasks))
        for client in job.clients:
            del self.clients[client]
        self.datasets[job.request.dataset_id].jobs.remove(job_id)
        if job.request.HasField("job_key"):
            del self.jobs_by_key[key_of(job.request)]
        del self.jobs[job_id]

    def _add_client(self, added: Update.AddClient) -> None:
        self.clients[added.job_client_id] = added.job_id
        self.jobs[added.job_id].clients.add(added.job_client_id)

    def _drop_client(self, job_client_id: int) -> None:
        self.jobs[self.clients.pop(job_client_id)].clients.remove(job_client_id)

    def _add_worker(self, info: pb.WorkerInfo) -> None:
        self.workers[info.worker_id] = WorkerRecord(info)

    def _drop_worker(self, worker_id: int) -> None:
        self._drop_tasks(list(self.workers[worker_id].tasks))
        del self.workers[worker_id]

    def _add_task(self, added: Update.AddTask) -> None:
        job = self.jobs[added.job_id]
        task = TaskRecord(added.job_id, added.worker_id, added.copy)
        self.tasks[added.task_id] = job.tasks[added.task_id] = task
        self.workers[added.worker_id].tasks[added.task_id] = task
        job.version += 1

    def _set_job_counters(self, counters: Update.SetJobCounters) -> None:
        self.jobs[counters.job_id].version = counters.version

    def _begin_stream(self, stream: Update.BeginStream) -> None:
        begun = self.jobs[stream.job_id].begun
        begun.append(address_of(stream.address))
        del begun[:-_BEGUN_STREAMS]

    def _set_claim_table(self, update: Update.SetClaimTable) -> None:
        self.jobs[update.job_id].claim_table = update.claim_table

    def _note_cancelled(self, noted: Update.NoteCancelled) -> None:
        self.cancelled.update(dict.fromkeys(noted.job_client_ids))
        while len(self.cancelled) > _CANCELLED_CLIENTS:
            self.cancelled.popitem(last=False)

    def _drop_tasks(self, task_ids: list[int]) -> None:
        for task_id in task_ids:
            task = self.tasks.pop(task_id)
            del self.jobs[task.job_id].tasks[task_id], self.workers[task.worker_id].tasks[task_id]
            self.jobs[task.job_id].version += 1


def _job_snapshot(job_id: int, job: JobRecord) -> Iterator[Update]:
    for client_id in job.clients:
        yield Update(add_client=Update.AddClient(job_client_id=client_id, job_id=job_id))
    for task_id, task in job.tasks.items():
        yield Update(add_task=Update.AddTask(task_id=task_id, job_id=job_id, worker_id=task.worker_id, copy=task.copy))
    for address in job.begun:
        yield Update(begin_stream=Update.BeginStream(job_id=job_id, address=address_message(address)))
    if job.claim_table.version:
        yield Update(set_claim_table=Update.SetClaimTable(job_id=job_id, claim_table=job.claim_table))
    counters = Update.SetJobCounters(job_id=job_id, version=job.version)
    yield Update(set_job_counters=counters)


def key_of(request: pb.GetOrCreateJobRequest) -> tuple[str, int, bool]:
    return request.job_key.name, request.job_key.index, request.job_key.of_dataset
