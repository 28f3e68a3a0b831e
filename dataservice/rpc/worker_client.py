"""The public client of a worker, with one method for each call."""

import itertools
import queue
import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from dataservice import arguments
from dataservice._protos.worker_pb2 import GetElementRequest, GetStatusRequest, WorkerStatus
from dataservice.errors import Cancelled, DataServiceError, DeadlineExceeded, InvalidArgument, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.connection import COMPRESSIONS, TRANSPORTS, Connection, Reply, connect
from dataservice.rpc.dispatcher_client import checked_id
from dataservice.wire.messages import error_of, frame_chunk

_STATUS_SECONDS = 10.0


@dataclass(frozen=True)
class GetElementResult:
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
            self._cancelled, connection = True, self._connection
            self._fail_all(self._cancellation())
        self._channel.close()
        if connection is not None:
            connection.close()


class WorkerClient:
    """Thread-safe. It connects once, on first use or at `initialize()`, and again only if that connection breaks."""

    def __init__(
        self, address: str, protocol: str = "grpc", *, transport: str = "auto", compression: str | None = "auto"
    ) -> None:
        arguments.one_of("transport", transport, TRANSPORTS)
        arguments.one_of("compression", compression, COMPRESSIONS)
        self._channel = Channel("Worker", address, protocol)
        self._calls = _Calls(self._channel, transport, compression)
        weakref.finalize(self, self._calls.cancel).atexit = False

    def initialize(self) -> None:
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
        """The elements of the task's next split, which no other call will get.

        With `split`, those from `start` to `stop` of that split. With `consumer_index` and `round_index`, the
        one element that the consumer has in that round. These two kinds of read can be repeated.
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
        """The worker's executors and tasks, as in protos/worker.proto."""
        return self._channel.call("GetStatus", GetStatusRequest(), WorkerStatus, _STATUS_SECONDS)

    def try_cancel(self) -> None:
        """Ends every outstanding call with Cancelled at once, and fails all later ones."""
        self._calls.cancel()

    def close(self) -> None:
        self.try_cancel()

    def __enter__(self) -> "WorkerClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
