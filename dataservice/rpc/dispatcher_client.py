"""The public client of a dispatcher, with one method for each call."""

from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from dataservice import arguments
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.dataset import Dataset, plan_of
from dataservice.errors import DeadlineExceeded, Unavailable
from dataservice.loader_options import ModeName
from dataservice.rpc.channel import Channel
from dataservice.rpc.modes import ProcessingMode
from dataservice.rpc.registration import register
from dataservice.wire.definition import pack

MAX_ID = 2**64 - 1

Response = TypeVar("Response")


class DispatcherClient:
    """A low-level client that makes a dispatcher's calls one by one. A training program needs only a `Loader`.

    The client is thread-safe. It connects once, on first use or at `initialize()`. The messages that it returns are
    those of `protos/dispatcher.proto`.

    Any call raises `Unavailable` at once if the dispatcher refuses the connection, `DeadlineExceeded` after `timeout`,
    `Unauthenticated` if the token is refused, and `Cancelled` after `close()`.

    Examples:
        >>> with ds.LocalCluster() as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
        ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
        ...     client_id = dispatcher.get_or_create_job(dataset_id, "distributed_epoch")
        ...     len(dispatcher.get_tasks(client_id).tasks)  # one for each worker
        1

    Args:
        address: The dispatcher's "host:port".
        protocol: "grpc", or "grpc+tls" for TLS.
        timeout: The most seconds that a call waits for its answer, or None for no limit.

    Raises:
        InvalidArgument: The address or the protocol is not valid.
    """

    def __init__(
        self, address: str, protocol: Literal["grpc", "grpc+tls"] = "grpc", *, timeout: float | None = 10.0
    ) -> None:
        self._channel = Channel("Dispatcher", address, protocol)
        self._timeout = arguments.seconds("timeout", timeout)

    def initialize(self) -> None:
        """Connects, and waits up to the client's `timeout` for a dispatcher that is not up yet.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dispatcher.initialize()

        Raises:
            Unavailable: The dispatcher did not answer in time.
        """
        try:
            self._channel.call("GetWorkers", pb.Empty(), pb.GetWorkersResponse, self._timeout, wait=True)
        except DeadlineExceeded:
            raise Unavailable(f"cannot reach the dispatcher at {self._channel.address} in {self._timeout} s") from None

    def register_dataset(self, dataset: Dataset[Any]) -> str:
        """Stores a dataset for as long as the dispatcher runs, or its work directory lasts.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     dataset_id == dispatcher.register_dataset(Dataset.range(40))
            True

        Args:
            dataset: The dataset. Its code and its arrays are sent to the dispatcher.

        Returns:
            The dataset's id, which `get_or_create_job` and `ds.from_dataset_id` take.

        Raises:
            ResourceExhausted: The dispatcher has no room for the dataset's arrays.
        """
        return register(self._channel, pack(plan_of(dataset)), False, self._timeout)

    def get_dataset_def(self, dataset_id: str) -> types_pb2.DatasetDef:
        """Fetches the definition of a registered dataset, without its code.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40).batch(8))
            ...     "batch" in dispatcher.get_dataset_def(dataset_id).outline.lower()
            True

        Args:
            dataset_id: What `register_dataset` has returned.

        Returns:
            A message with the `outline` of the steps as JSON, the names of the `blobs` that hold the code and the
            arrays, and the `environment` that a worker needs.

        Raises:
            NotFound: The dispatcher has no such dataset.
        """
        return self._call(
            "GetDatasetDef",
            pb.GetDatasetDefRequest(dataset_id=arguments.text("dataset_id", dataset_id)),
            types_pb2.DatasetDef,
        )

    def get_or_create_job(
        self,
        dataset_id: str,
        processing_mode: ProcessingMode | ModeName | None,
        job_key: str | tuple[str, int] | None = None,
        num_consumers: int | None = None,
    ) -> int:
        """Starts a job that reads a dataset, or joins the job that has the same key.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     first = dispatcher.get_or_create_job(dataset_id, "distributed_epoch", job_key="run-7")
            ...     second = dispatcher.get_or_create_job(dataset_id, "distributed_epoch", job_key="run-7")
            ...     dispatcher.get_tasks(first).job_id == dispatcher.get_tasks(second).job_id
            True

        Args:
            dataset_id: What `register_dataset` has returned.
            processing_mode: A `ProcessingMode`, "distributed_epoch" or "parallel_epochs".
            job_key: A name, or (name, index). Clients that give the same key share one job.
            num_consumers: The number of consumers that read the job in round robin.

        Returns:
            A job client id, which stands for this client's use of the job.

        Raises:
            NotFound: The dispatcher has no such dataset.
            InvalidArgument: The mode is None or unknown, or the key's job runs with another dataset, mode or number
                of consumers.
        """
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
        """Ends a client's use of a job. The job ends with its last client.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     client_id = dispatcher.get_or_create_job(dataset_id, "distributed_epoch")
            ...     dispatcher.release_job_client(client_id)

        Args:
            job_client_id: What `get_or_create_job` has returned.
        """
        request = pb.ReleaseJobClientRequest(job_client_id=checked_id("job_client_id", job_client_id))
        self._call("ReleaseJobClient", request, pb.Empty)

    def get_tasks(self, job_client_id: int, epoch: int = 0) -> pb.GetTasksResponse:
        """Lists the tasks of a job. A task is one worker's part in the job.

        The call also keeps the job alive. Repeat it within the dispatcher's `--client-timeout`.

        Examples:
            >>> with ds.LocalCluster() as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     answer = dispatcher.get_tasks(dispatcher.get_or_create_job(dataset_id, "distributed_epoch"))
            >>> answer.tasks[0].worker_address, answer.job_finished
            ('127.0.0.1:...', False)

        Args:
            job_client_id: What `get_or_create_job` has returned.
            epoch: The epoch that `job_finished` is about.

        Returns:
            A message with the `job_id`, and the `tasks`, each with its `task_id` and `worker_address`. Its
            `job_finished` is true once the epoch has been read to its end.

        Raises:
            NotFound: The job client was released, or has timed out.
        """
        request = pb.GetTasksRequest(
            job_client_id=checked_id("job_client_id", job_client_id), epoch=arguments.integer("epoch", epoch)
        )
        return self._call("GetTasks", request, pb.GetTasksResponse)

    def get_split(self, job_id: int, epoch: int = 0, max_splits: int = 1) -> pb.GetSplitResponse:
        """Takes the lowest splits of an epoch that nobody has taken yet, as a worker does.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(100))
            ...     job_id = dispatcher.get_tasks(dispatcher.get_or_create_job(dataset_id, "distributed_epoch")).job_id
            ...     [dispatcher.get_split(job_id).leases[0].first_split for _ in range(2)]
            [0, 1]

        Args:
            job_id: The `job_id` that `get_tasks` has returned.
            epoch: The epoch, from 0.
            max_splits: The most splits to take.

        Returns:
            A message with `leases`, each of which has a `first_split` and a number of `splits`. Its `end_of_splits`
            is true once all splits have been taken.

        Raises:
            NotFound: The dispatcher has no such job.
        """
        request = pb.GetSplitRequest(
            job_id=checked_id("job_id", job_id),
            epoch=arguments.integer("epoch", epoch),
            max_splits=arguments.integer("max_splits", max_splits, 1),
        )
        return self._call("GetSplit", request, pb.GetSplitResponse)

    def worker_heartbeat(
        self, worker_address: str, current_tasks: Iterable[int] = (), *, executors: int = 1
    ) -> pb.WorkerHeartbeatResponse:
        """Reports that a worker is alive, as a worker does. The first heartbeat registers the worker.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     client_id = dispatcher.get_or_create_job(dataset_id, "distributed_epoch")
            ...     len(dispatcher.worker_heartbeat("127.0.0.1:5051").new_tasks)
            1

        Args:
            worker_address: The worker's "host:port".
            current_tasks: The ids of the tasks that the worker already has.
            executors: The number of the worker's executors.

        Returns:
            A message with the worker's `new_tasks`, and the ids of its `tasks_to_delete`.

        Raises:
            InvalidArgument: The address is empty, or `executors` is 0.
        """
        endpoints = types_pb2.Endpoints(grpc=worker_address)
        worker = pb.WorkerInfo(address=worker_address, endpoints=endpoints, executors=executors)
        request = pb.WorkerHeartbeatRequest(worker=worker, current_tasks=current_tasks)
        return self._call("WorkerHeartbeat", request, pb.WorkerHeartbeatResponse)

    def worker_update(self, task_id: int, *, splits_computed: int, elements_computed: int) -> None:
        """Reports a task's progress, as a worker does. `get_tasks` then shows that progress.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     client_id = dispatcher.get_or_create_job(dataset_id, "distributed_epoch")
            ...     (task,) = dispatcher.worker_heartbeat("127.0.0.1:5051").new_tasks
            ...     dispatcher.worker_update(task.task_id, splits_computed=1, elements_computed=32)
            ...     dispatcher.get_tasks(client_id).tasks[0].elements_computed
            32

        Args:
            task_id: The id of a task that `worker_heartbeat` has returned.
            splits_computed: The number of splits that the task has computed so far.
            elements_computed: The number of elements that the task has computed so far.
        """
        progress = pb.TaskProgress(
            task_id=checked_id("task_id", task_id), splits_computed=splits_computed, elements_computed=elements_computed
        )
        self._call("WorkerUpdate", pb.WorkerUpdateRequest(tasks=[progress]), pb.Empty)

    def get_workers(self) -> list[pb.WorkerInfo]:
        """Lists the workers that are registered.

        Examples:
            >>> with ds.LocalCluster(executors=2) as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     [(worker.address, worker.executors) for worker in dispatcher.get_workers()]
            [('127.0.0.1:...', 2)]

        Returns:
            A message for each worker, with its `address` and its number of `executors`.
        """
        return list(self._call("GetWorkers", pb.Empty(), pb.GetWorkersResponse).workers)

    def close(self) -> None:
        """Ends every outstanding call with `Cancelled`, and fails all later calls. A `with` block ends in this.

        Examples:
            >>> dispatcher = ds.DispatcherClient("127.0.0.1:5050")
            >>> dispatcher.close()
            >>> dispatcher.get_workers()
            Traceback (most recent call last):
            dataservice.errors.Cancelled: ...
        """
        self._channel.close()

    def __enter__(self) -> "DispatcherClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, name: str, request: Any, response: type[Response]) -> Response:
        return self._channel.call(name, request, response, self._timeout)


def checked_id(name: str, value: int) -> int:
    return arguments.integer(name, value, 0, MAX_ID)
