"""Puts a worker together: the supervisor, its executors, and the three ways to connect to it."""

import secrets
import socket
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from dataservice import last_error, linux
from dataservice._native.link import Link
from dataservice._protos.dispatcher_pb2 import GetSplitRequest, WorkerInfo
from dataservice._protos.types_pb2 import Count, Endpoints
from dataservice._protos.worker_pb2 import GetStatusRequest, WorkerStatus
from dataservice.devices import service as devices
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError, FailedPrecondition, ResourceExhausted, Unauthenticated
from dataservice.rpc import limits
from dataservice.rpc.acceptor import Acceptor
from dataservice.rpc.addresses import join_address
from dataservice.rpc.channel import VERSION_KEY
from dataservice.rpc.grpc_link import ServerLink
from dataservice.rpc.health import Health
from dataservice.rpc.servers import threaded_server
from dataservice.serving import Shell
from dataservice.wire.messages import check_version
from dataservice.worker.control import Control
from dataservice.worker.gpus import Gpus
from dataservice.worker.pool import Executor, Pool
from dataservice.worker.process import ExecutorProcess
from dataservice.worker.readers import ReaderConnection, ServedLink
from dataservice.worker.session import Session
from dataservice.worker.supervisor import Supervisor

_MAX_GRPC_CALLS = limits.MAX_READERS + 1024  # so that a full worker can still say so
_STOP_SECONDS = 0.2
_GOODBYE_SECONDS = 0.5


class WorkerServer:
    def __init__(self, shell: Shell, data_port: int, executors: int, cache_bytes: int, listing: str | None) -> None:
        self._gpus = gpus = Gpus(listing, self._granted)
        if listing is not None:
            gpus.allowed()  # a wrong list is refused before anything starts
        self._lock = threading.Lock()
        self._reader_left = threading.Condition(self._lock)
        self._readers: set[ReaderConnection] = set()
        self._processes: set[ExecutorProcess] = set()
        self._auth, self._leaving = shell.auth, False
        self._grpc = threaded_server(self._auth, Health(["Worker"], lambda: self._leaving), _MAX_GRPC_CALLS)
        self._grpc.add_generic_rpc_handlers([self._handlers(), *devices.handlers(gpus.allowed)])
        self.address = shell.bind(self._grpc)
        listeners, endpoints = [], Endpoints(grpc=self.address)
        if not shell.uses_tls:
            listeners.append(shell.listen(data_port))
            endpoints.tcp = join_address(shell.advertised, listeners[0].getsockname()[1])
        name = f"dataservice-{secrets.token_hex(16)}"
        if (local := linux.local_socket_address(name)) is not None:
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(local)
            listener.listen(1024)
            listeners.append(listener)
            endpoints.shm = name
        self._acceptor = Acceptor(self._auth, listeners, self._admit)
        self._info = WorkerInfo(
            worker_id=secrets.randbits(53) + 1,
            address=self.address,
            endpoints=endpoints,
            executors=executors,
            machine=linux.machine(),
        )
        with self._lock:
            self._supervisor = Supervisor(self._info, time.monotonic, self._spawn, self._get_split, cache_bytes, gpus)

    def look_for_gpus(self) -> None:
        """So that the dispatcher can show them before any job asks for one."""
        self._gpus.look()

    def _get_split(self, session: Session, request: GetSplitRequest) -> None:
        self._control.get_split(session, request)

    def _granted(self, pool: Pool, answer: Assignment | DataServiceError) -> None:
        with self._lock:
            self._supervisor.granted(pool, answer)

    def start(self, dispatcher: str, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called after the first attempt to register, whatever came of it."""
        self._control = Control(dispatcher, self._auth.upstream, self._info, self._lock, self._task_deleted)
        self._control.start(self._supervisor, on_ready)
        self._grpc.start()
        self._acceptor.start()

    @property
    def refusal(self) -> Unauthenticated | None:
        """Why this worker can never work for its dispatcher."""
        return self._control.refusal

    @property
    def told_to_leave(self) -> bool:
        return self._control.told_to_leave

    def drain(self) -> bool:
        """Call it until it returns True, and then `stop`."""
        self._leaving = True
        with self._lock:
            return self._supervisor.drain()

    def stop(self) -> None:
        self._leaving = True
        # First, or the readers' leaving would close their sessions for the other workers too.
        with self._lock:
            self._control.fall_silent()
            leaving = self._supervisor.retire()
            # A socket that is closed with unread requests in it takes its last frames with it.
            self._reader_left.wait_for(lambda: leaving.isdisjoint(self._readers), _GOODBYE_SECONDS)
        self._control.stop()
        self._acceptor.stop()
        with self._lock:
            for reader in self._readers:
                reader.close()
            self._supervisor.stop()
            processes = list(self._processes)
        self._grpc.stop(_STOP_SECONDS).wait()
        for process in processes:
            process.join()
        self._gpus.close()

    def _spawn(self, executor: Executor) -> ExecutorProcess:
        def ran(count: Count) -> None:
            with self._lock:
                self._supervisor.ran(executor, count)
                self._control.stir()

        def ended(cause: str) -> None:
            with self._lock:
                self._processes.discard(process)
                self._supervisor.executor_ended(executor, cause)

        process = ExecutorProcess(ran, ended, self._auth.token, executor.pool.devices)
        self._processes.add(process)
        return process

    def _task_deleted(self, task_id: int) -> None:
        for reader in self._readers:
            reader.task_ended(task_id)

    def _admit(self, connection: socket.socket) -> None:
        same_host = local = connection.family == socket.AF_UNIX
        if not local:
            try:
                same_host = _is_own(connection.getpeername()[0])
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                linux.notice_dead_peer(connection)
            except OSError:  # the peer has left already
                connection.close()
                return
        self._serve(Link(connection), local, same_host)

    def _serve(self, link: ServedLink, shares_memory: bool, same_host: bool) -> None:
        reader = ReaderConnection(link, shares_memory, same_host, self._lock)

        def serve() -> None:
            reader.serve(self._supervisor, self._control.await_task, refusal if full else None)
            with self._lock:
                self._readers.remove(reader)
                self._reader_left.notify_all()

        with self._lock:
            full = len(self._readers) >= limits.MAX_READERS
            refusal = ResourceExhausted(f"the worker at {self.address} has its limit of {limits.MAX_READERS:,} readers")
            self._readers.add(reader)
        threading.Thread(target=serve, name="reader-requests", daemon=True).start()

    def _handlers(self) -> Any:
        def get_element(requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
            link = ServerLink(requests)
            if context.add_callback(link.close):
                host = urllib.parse.unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
                with last_error.failing_on_errors():
                    self._serve(link, False, _is_own(host))
                yield from link.chunks()

        def get_status(request: GetStatusRequest, context: Any) -> WorkerStatus:
            try:
                check_version(dict(context.invocation_metadata()).get(VERSION_KEY))
            except FailedPrecondition as error:
                context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
            with last_error.failing_on_errors(), self._lock:
                return self._supervisor.status()

        methods: dict[str, Any] = {
            "GetElement": grpc.stream_stream_rpc_method_handler(get_element),
            "GetStatus": grpc.unary_unary_rpc_method_handler(
                get_status, GetStatusRequest.FromString, WorkerStatus.SerializeToString
            ),
        }
        return grpc.method_handlers_generic_handler("dataservice.v1.Worker", methods)


def _is_own(host: str) -> bool:
    """Whether an IP address is one of this machine's, which are the ones that can be bound."""
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind((host, 0))
    except OSError:
        return False
    return True
