"""The public client of a dispatcher, with one method for each call."""

from collections.abc import Iterable
from typing import Any, TypeVar

from dataservice import arguments
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.errors import DeadlineExceeded, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.modes import ProcessingMode
from dataservice.rpc.registration import register
from dataservice.wire.definition import pack

MAX_ID = 2**64 - 1

Response = TypeVar("Response")


class DispatcherClient:
    """Thread-safe. It connects once, on first use or at `initialize()`.

    A call raises Unavailable at once if the dispatcher refuses the connection, and DeadlineExceeded after
    `timeout` seconds of silence. The messages that it takes and returns are those of protos/dispatcher.proto.
    """

    def __init__(self, address: str, protocol: str = "grpc", *, timeout: float | None = 10.0) -> None:
        self._channel = Channel("Dispatcher", address, protocol)
        self._timeout = arguments.seconds("timeout", timeout)

    def initialize(self) -> None:
        """Connects, and waits up to `timeout` for a dispatcher that is not up yet."""
        try:
            self._channel.call("GetWorkers", pb.Empty(), pb.GetWorkersResponse, self._timeout, wait=True)
        except DeadlineExceeded:
            raise Unavailable(f"cannot reach the dispatcher at {self._channel.address} in {self._timeout} s") from None

    def register_dataset(self, dataset: Dataset) -> str:
        """Stores the dataset for as long as the dispatcher or its work directory lasts, and returns its id."""
        return register(self._channel, pack(plan_of(dataset)), False, self._timeout)

    def get_dataset_def(self, dataset_id: str) -> types_pb2.DatasetDef:
        return self._call(
            "GetDatasetDef",
            pb.GetDatasetDefRequest(dataset_id=arguments.text("dataset_id", dataset_id)),
            types_pb2.DatasetDef,
        )

    def get_or_create_job(
        self,
        dataset_id: str,
        processing_mode: ProcessingMode | str | None,
        job_key: str | tuple[str, int] | None = None,
        num_consumers: int | None = None,
    ) -> int:
        """Returns a job client id. Clients that give one key, a name or (name, index), share one job."""
        request = pb.GetOrCreateJobRequest(
            dataset_id=arguments.text("dataset_id", dataset_id),
            processing_mode=types_pb2.ProcessingMode.ValueType(ProcessingMode.parse(processing_mode).value),
            num_consumers=arguments.optional_integer("num_consumers", num_consumers, 1, 2**31) or 0,
        )
        if job_key is not None:
            name, index = (job_key, 0) if isinstance(job_key, str) else job_key
            request.job_key.CopyFrom(pb.JobKey(name=name, index=arguments.integer("a job key's index", index)))
        return self._call("GetOrCreateJob", request, pb.GetOrCreateJobResponse).job_client_id

    def release_job_client(self, job_client_id: int) -> None:
        """The job is collected with its last client."""
        request = pb.ReleaseJobClientRequest(job_client_id=checked_id("job_client_id", job_client_id))
        self._call("ReleaseJobClient", request, pb.Empty)

    def get_tasks(self, job_client_id: int, epoch: int = 0) -> pb.GetTasksResponse:
        """The job's `tasks`, and `job_finished` for an epoch. It also keeps the job client alive."""
        request = pb.GetTasksRequest(
            job_client_id=checked_id("job_client_id", job_client_id), epoch=arguments.integer("epoch", epoch)
        )
        return self._call("GetTasks", request, pb.GetTasksResponse)

    def get_split(self, job_id: int, epoch: int = 0, max_splits: int = 1) -> pb.GetSplitResponse:
        """Takes the epoch's lowest free splits as `leases`, or reports `end_of_splits`."""
        request = pb.GetSplitRequest(
            job_id=checked_id("job_id", job_id),
            epoch=arguments.integer("epoch", epoch),
            max_splits=arguments.integer("max_splits", max_splits, 1),
        )
        return self._call("GetSplit", request, pb.GetSplitResponse)

    def worker_heartbeat(
        self, worker_address: str, current_tasks: Iterable[int] = (), *, executors: int = 1
    ) -> pb.WorkerHeartbeatResponse:
        """Registers the worker if it is new. Returns its `new_tasks` and `tasks_to_delete`."""
        endpoints = types_pb2.Endpoints(grpc=worker_address)
        worker = pb.WorkerInfo(address=worker_address, endpoints=endpoints, executors=executors)
        request = pb.WorkerHeartbeatRequest(worker=worker, current_tasks=current_tasks)
        return self._call("WorkerHeartbeat", request, pb.WorkerHeartbeatResponse)

    def worker_update(self, task_id: int, *, splits_computed: int, elements_computed: int) -> None:
        """Reports a task's progress, which `get_tasks` then shows."""
        progress = pb.TaskProgress(
            task_id=checked_id("task_id", task_id), splits_computed=splits_computed, elements_computed=elements_computed
        )
        self._call("WorkerUpdate", pb.WorkerUpdateRequest(tasks=[progress]), pb.Empty)

    def get_workers(self) -> list[pb.WorkerInfo]:
        return list(self._call("GetWorkers", pb.Empty(), pb.GetWorkersResponse).workers)

    def close(self) -> None:
        """Ends every outstanding call with Cancelled, and fails all later ones."""
        self._channel.close()

    def __enter__(self) -> "DispatcherClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, name: str, request: Any, response: type[Response]) -> Response:
        return self._channel.call(name, request, response, self._timeout)


def checked_id(name: str, value: int) -> int:
    return arguments.integer(name, value, 0, MAX_ID)
