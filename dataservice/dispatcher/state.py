"""The dispatcher's lasting state. It changes only in `apply`, so a replay cannot differ from the live run."""

from dataclasses import dataclass, field

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.journal_pb2 import Update


@dataclass
class Dataset:
    definition: types_pb2.DatasetDef
    transient: bool
    jobs: set[int] = field(default_factory=set)


@dataclass
class Job:
    request: pb.GetOrCreateJobRequest
    clients: set[int] = field(default_factory=set)
    tasks: dict[int, "Task"] = field(default_factory=dict)
    tasks_created: int = 0
    version: int = 1
    """Rises whenever its tasks change."""


@dataclass
class Worker:
    info: pb.WorkerInfo
    tasks: dict[int, "Task"] = field(default_factory=dict)


@dataclass(frozen=True)
class Task:
    job_id: int
    worker_id: int
    copy: int


@dataclass
class State:
    datasets: dict[str, Dataset] = field(default_factory=dict)
    jobs: dict[int, Job] = field(default_factory=dict)
    jobs_by_key: dict[tuple[str, int], int] = field(default_factory=dict)
    clients: dict[int, int] = field(default_factory=dict)
    """The job of each job client."""
    workers: dict[int, Worker] = field(default_factory=dict)
    tasks: dict[int, Task] = field(default_factory=dict)

    def apply(self, update: Update) -> None:
        change = update.WhichOneof("change")
        assert change is not None
        getattr(self, f"_{change}")(getattr(update, change))

    def _add_dataset(self, added: Update.AddDataset) -> None:
        dataset = self.datasets.setdefault(added.dataset_id, Dataset(added.dataset, added.transient))
        dataset.transient &= added.transient

    def _drop_dataset(self, dataset_id: str) -> None:
        del self.datasets[dataset_id]

    def _add_job(self, added: Update.AddJob) -> None:
        self.jobs[added.job_id] = Job(added.request)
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
        self.workers[info.worker_id] = Worker(info)

    def _drop_worker(self, worker_id: int) -> None:
        self._drop_tasks(list(self.workers[worker_id].tasks))
        del self.workers[worker_id]

    def _add_task(self, added: Update.AddTask) -> None:
        job = self.jobs[added.job_id]
        copy = job.tasks_created if job.request.processing_mode == types_pb2.PARALLEL_EPOCHS else 0
        task = Task(added.job_id, added.worker_id, copy)
        self.tasks[added.task_id] = job.tasks[added.task_id] = task
        self.workers[added.worker_id].tasks[added.task_id] = task
        job.tasks_created += 1
        job.version += 1

    def _drop_tasks(self, task_ids: list[int]) -> None:
        for task_id in task_ids:
            task = self.tasks.pop(task_id)
            del self.jobs[task.job_id].tasks[task_id], self.workers[task.worker_id].tasks[task_id]
            self.jobs[task.job_id].version += 1


def key_of(request: pb.GetOrCreateJobRequest) -> tuple[str, int]:
    return request.job_key.name, request.job_key.index
