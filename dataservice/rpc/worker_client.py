"""The public client of a worker, with one method for each call."""

import itertools
import queue
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

from dataservice import arguments
from dataservice._protos.worker_pb2 import GetElementRequest, GetStatusRequest, WorkerStatus
from dataservice.errors import Cancelled, DataServiceError, DeadlineExceeded, InvalidArgument, Unavailable
from dataservice.loader_options import Compression, Transport
from dataservice.rpc.channel import Channel
from dataservice.rpc.connection import COMPRESSIONS, TRANSPORTS, Connection, Reply, connect
from dataservice.rpc.dispatcher_client import checked_id
from dataservice.wire.messages import error_of, frame_chunk

_STATUS_SECONDS = 10.0


@dataclass(frozen=True)
class GetElementResult:
    """What `WorkerClient.get_element` returns.

    Attributes:
        elements: The elements that were read.
        end_of_sequence: Whether nothing was left to read. `elements` is then empty.
        split: The number of the split that the elements come from, or None at the end.
        source_indices: For each element, the index in the source from which it was made.
    """

    elements: list[Any]
    end_of_sequence: bool
    split: int | None = None
    source_indices: tuple[int, ...] = ()


class _Calls:
    """The connection, its thread and the calls that wait on it. It does not keep the client alive."""

    def __init__(self, channel: Channel, transport: str, compression: str | None) -> None:
        self._channel = channel
        self._transport = transport
        self._compression = compression
        self._lock = threading.RLock()
        self._numbers = itertools.count(1)
        self._waiting: dict[int, queue.SimpleQueue[Reply | DataServiceError | None]] = {}
        self._given_up: dict[Hashable, list[int]] = {}
        self._unsent: list[GetElementRequest] = []
        self._thread: threading.Thread | None = None
        self._connection: Connection | None = None
        self._cancelled = False

    def call(self, request: GetElementRequest | None, timeout: float | None, consumes: Hashable = None) -> Reply | None:
        """Without a request, it only waits for the connection.

        If a call that `consumes` something gives up, the next such call takes over its answer, which is not lost.
        """
        with self._lock:
            if self._cancelled:
                raise self._cancellation()
            if request is None and self._connection is not None:
                return None
            given_up = self._given_up.get(consumes)
            number = given_up.pop() if given_up else self._begin(request)
            answers = self._waiting[number]
        try:
            self._flush()
            answer = answers.get(timeout=timeout)
        except BaseException as error:
            with self._lock:
                if consumes is None:
                    del self._waiting[number]
                else:
                    self._given_up.setdefault(consumes, []).append(number)
            if isinstance(error, queue.Empty):
                raise DeadlineExceeded(f"the worker at {self._channel.address} gave nothing in {timeout} s") from None
            raise
        del self._waiting[number]
        if isinstance(answer, DataServiceError):
            raise type(answer)(*answer.args)  # several threads may have been given it
        return answer

    def _begin(self, request: GetElementRequest | None) -> int:
        """Calls that only wait for the connection have negative numbers."""
        number = next(self._numbers) * (-1 if request is None else 1)
        self._waiting[number] = queue.SimpleQueue()
        if request is not None:
            request.request_id = number
            self._unsent.append(request)
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="dataservice-worker-client", daemon=True)
            self._thread.start()
        return number

    def _flush(self) -> None:
        with self._lock:
            connection = self._connection
            if connection is None:
                return
            unsent = self._unsent
            self._unsent = []
        for request in unsent:
            connection.send(request)

    def _serve(self) -> None:
        connection = None
        failure: DataServiceError = Unavailable(f"the connection to the worker at {self._channel.address} broke")
        try:
            status = self._channel.call("GetStatus", GetStatusRequest(), WorkerStatus, _STATUS_SECONDS)
            status.endpoints.grpc = self._channel.address
            connection = connect(status.endpoints, self._transport, self._compression, status.address)
            with self._lock:
                self._connection = connection
                for number, answers in list(self._waiting.items()):
                    if number < 0:
                        answers.put(None)
            self._flush()
            while not self._cancelled:
                self._deliver(connection.receive())
        except DataServiceError as error:
            failure = error if connection is None else type(error)(f"{failure}: {error}")
        finally:
            with self._lock:
                self._thread = None
                self._connection = None
                self._unsent = []
                self._fail_all(self._cancellation() if self._cancelled else failure)
            if connection is not None:
                connection.finish()

    def _deliver(self, reply: Reply) -> None:
        answers = self._waiting.get(reply.response.request_id)
        if answers is not None:
            answers.put(reply)

    def _fail_all(self, error: DataServiceError) -> None:
        for answers in list(self._waiting.values()):
            answers.put(error)

    def _cancellation(self) -> Cancelled:
        return Cancelled(f"the client of the worker at {self._channel.address} was cancelled")

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            connection = self._connection
            self._fail_all(self._cancellation())
        self._channel.close()
        if connection is not None:
            connection.close()


class WorkerClient:
    """A low-level client that makes a worker's calls one by one. A training program needs only a `Loader`.

    The client is thread-safe. It connects on first use or at `initialize()`, and again only if that connection breaks.
    Any call raises `Unavailable` if the worker cannot be reached, `Unauthenticated` if the token is refused, and
    `Cancelled` after `close()`.

    Examples:
        >>> with ds.LocalCluster() as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
        ...     dataset_id = dispatcher.register_dataset(Dataset.range(5))
        ...     (task,) = dispatcher.get_tasks(dispatcher.get_or_create_job(dataset_id, "distributed_epoch")).tasks
        ...     with ds.WorkerClient(task.worker_address) as worker:
        ...         while not (result := worker.get_element(task.task_id)).end_of_sequence:
        ...             print(result.elements)
        [0, 1, 2, 3, 4]

    Args:
        address: The worker's "host:port".
        protocol: "grpc", or "grpc+tls" for TLS.
        transport: How elements reach this process: "shm" (shared memory), "tcp" or "grpc". "auto" takes the first of
            these that works.
        compression: "lz4" compresses each tensor that shrinks, and None compresses nothing. "auto" compresses between
            machines where that saves time.

    Raises:
        InvalidArgument: The address is not valid, or an option is unknown.
    """

    def __init__(
        self,
        address: str,
        protocol: Literal["grpc", "grpc+tls"] = "grpc",
        *,
        transport: Transport = "auto",
        compression: Compression | None = "auto",
    ) -> None:
        arguments.one_of("transport", transport, TRANSPORTS)
        arguments.one_of("compression", compression, COMPRESSIONS)
        self._channel = Channel("Worker", address, protocol)
        self._calls = _Calls(self._channel, transport, compression)
        weakref.finalize(self, self._calls.cancel).atexit = False

    def initialize(self) -> None:
        """Connects to the worker, unless the client is connected already.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster, ds.WorkerClient(cluster.add_worker()) as worker:
            ...     worker.initialize()

        Raises:
            Unavailable: The worker cannot be reached.
        """
        self._calls.call(None, None)

    def get_element(
        self,
        task_id: int,
        *,
        epoch: int = 0,
        split: int | None = None,
        start: int = 0,
        stop: int | None = None,
        consumer_index: int | None = None,
        round_index: int | None = None,
        timeout: float | None = None,
    ) -> GetElementResult:
        """Reads the elements of a task's next split, of a chosen split, or of one consumer's round.

        Without `split` and `round_index`, each split goes to one call only. A read with either of them can be
        repeated, on any worker of the job.

        Examples:
            >>> with ds.LocalCluster() as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
            ...     dataset_id = dispatcher.register_dataset(Dataset.range(40))
            ...     (task,) = dispatcher.get_tasks(dispatcher.get_or_create_job(dataset_id, "distributed_epoch")).tasks
            ...     with ds.WorkerClient(task.worker_address) as worker:
            ...         worker.get_element(task.task_id, split=1, stop=2)
            GetElementResult(elements=[32, 33], end_of_sequence=False, split=1, source_indices=(32, 33))

        Args:
            task_id: The id of a task that `DispatcherClient.get_tasks` has listed for this worker.
            epoch: The epoch, from 0.
            split: The number of the split to read. By default it is the task's next split.
            start: With `split`, the first element to read within that split.
            stop: With `split`, the element before which to stop. By default it is the split's end.
            consumer_index: With `round_index`, the consumer whose element to read.
            round_index: Reads the one element `round_index * num_consumers + consumer_index`. The pipeline's last
                stage must keep its count of elements, which `filter` does not.
            timeout: The most seconds to wait, or None for no limit. The next call gets a split that came too late.

        Returns:
            An object with the `elements`, their `split` and their `source_indices`. Its `end_of_sequence` is true if
            nothing was left to read.

        Raises:
            InvalidArgument: The arguments mix two kinds of read.
            NotFound: The worker has no such task.
            DeadlineExceeded: Nothing came within `timeout`. An exception from user code keeps its own type.
        """
        if (consumer_index is None) != (round_index is None) or (split is not None and round_index is not None):
            raise InvalidArgument("give a split, or both consumer_index and round_index, or none of them")
        if split is None and (start or stop is not None):
            raise InvalidArgument("start and stop need a split")
        read = GetElementRequest.Read(
            epoch=arguments.integer("epoch", epoch),
            split=arguments.optional_integer("split", split, 0, 1 << 36),
            start=arguments.integer("start", start),
            stop=arguments.optional_integer("stop", stop),
            round_index=arguments.optional_integer("round_index", round_index, 0, 1 << 36),
            consumer_index=arguments.optional_integer("consumer_index", consumer_index, 0, 2**31) or 0,
        )
        request = GetElementRequest(task_id=checked_id("task_id", task_id), read=read)
        consumes = (task_id, epoch) if split is None and round_index is None else None
        reply = self._calls.call(request, arguments.seconds("timeout", timeout), consumes)
        assert reply is not None
        if reply.response.HasField("error"):
            raise error_of(reply.response.error)
        if reply.frame is None:
            return GetElementResult([], True)
        chunk = frame_chunk(reply.frame)
        indices = range(len(reply.frame))
        if chunk.failure is not None:
            raise chunk.failure.exception()
        elements = [chunk.content[index] for index in indices]
        return GetElementResult(elements, False, reply.frame.first_split, tuple(map(reply.frame.origin, indices)))

    def get_status(self) -> WorkerStatus:
        """Asks the worker what it is doing.

        Examples:
            >>> with ds.LocalCluster(0, executors=2) as cluster, ds.WorkerClient(cluster.add_worker()) as worker:
            ...     status = worker.get_status()
            >>> status.executors, len(status.tasks)
            (2, 0)

        Returns:
            The message `WorkerStatus` of `protos/worker.proto`. It has the number of `executors`, the `cached_bytes`,
            and the `tasks`, each with its progress and its buffered bytes.

        Raises:
            DeadlineExceeded: The worker did not answer within 10 seconds.
        """
        return self._channel.call("GetStatus", GetStatusRequest(), WorkerStatus, _STATUS_SECONDS)

    def try_cancel(self) -> None:
        """Ends every outstanding call with `Cancelled` at once, and fails all later calls. Any thread may call it.

        Examples:
            >>> worker = ds.WorkerClient("127.0.0.1:5051")
            >>> worker.try_cancel()
            >>> worker.get_element(1)
            Traceback (most recent call last):
            dataservice.errors.Cancelled: the client of the worker at 127.0.0.1:5051 was cancelled
        """
        self._calls.cancel()

    def close(self) -> None:
        """Closes the connection, with the same effect as `try_cancel`. A `with` block ends in this.

        Examples:
            >>> worker = ds.WorkerClient("127.0.0.1:5051")
            >>> worker.close()
        """
        self.try_cancel()

    def __enter__(self) -> "WorkerClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
