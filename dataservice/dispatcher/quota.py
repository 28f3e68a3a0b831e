"""How much a dispatcher keeps. Only what is new is refused, so running jobs and a restart are never harmed."""

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dispatcher.state import State, key_of
from dataservice.errors import ResourceExhausted

MAX_DATASETS = 16_384
MAX_DEFINITION_BYTES = 8 << 30
MAX_JOBS = 4096
MAX_JOB_CLIENTS = 262_144
MAX_WORKERS = 16_384
MAX_DESCRIPTION_BYTES = 64 << 10


def _check(amount: int, limit: int, what: str, advice: str) -> None:
    if amount > limit:
        raise ResourceExhausted(f"the dispatcher keeps at most {limit:,} {what}. {advice}")


class Quota:
    def __init__(self, state: State) -> None:
        self._state = state
        self._sizes: dict[str, int] = {}
        """Of each dataset's definition, since measuring one takes as long as copying it."""

    def check_dataset(self, definition: types_pb2.DatasetDef) -> None:
        datasets = self._state.datasets
        advice = "Close loaders, or start a dispatcher with a new work directory"
        self._sizes = {name: self._sizes.get(name) or kept.definition.ByteSize() for name, kept in datasets.items()}
        size = definition.ByteSize()
        if not any(known == size and datasets[name].definition == definition for name, known in self._sizes.items()):
            _check(len(datasets) + 1, MAX_DATASETS, "datasets", advice)
            _check(sum(self._sizes.values()) + size, MAX_DEFINITION_BYTES, "bytes of datasets' code", advice)

    def check_job(self, request: pb.GetOrCreateJobRequest) -> None:
        advice = "Close the loaders that are no longer read"
        _check(request.ByteSize(), MAX_DESCRIPTION_BYTES, "bytes about a job", "Give it a shorter name")
        _check(len(self._state.clients) + 1, MAX_JOB_CLIENTS, "job clients", advice)
        if not (request.HasField("job_key") and key_of(request) in self._state.jobs_by_key):
            _check(len(self._state.jobs) + 1, MAX_JOBS, "jobs", advice)

    def check_worker(self, info: pb.WorkerInfo) -> None:
        """For one whose id is new. It adds nothing if it takes another's address."""
        workers = self._state.workers
        _check(info.ByteSize(), MAX_DESCRIPTION_BYTES, "bytes about a worker", "Give it a shorter address")
        if len(workers) >= MAX_WORKERS and all(worker.info.address != info.address for worker in workers.values()):
            _check(len(workers) + 1, MAX_WORKERS, "workers", "Run fewer, with more executors each")
