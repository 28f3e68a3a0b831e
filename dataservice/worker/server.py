"""Puts a worker together: the core, its shell, and the three ways to connect to it."""

import secrets
import socket
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from dataservice import last_error, linux, random_ids
from dataservice._native.link import Link
from dataservice._protos.dispatcher_pb2 import WorkerInfo
from dataservice._protos.types_pb2 import Endpoints
from dataservice._protos.worker_pb2 import GetStatusRequest, WorkerStatus
from dataservice.devices import service as devices
from dataservice.errors import FailedPrecondition, ResourceExhausted, Unauthenticated
from dataservice.rpc import limits
from dataservice.rpc.acceptor import Acceptor
from dataservice.rpc.addresses import join_address
from dataservice.rpc.channel import VERSION_KEY, Channel
from dataservice.rpc.grpc_link import ServerLink
from dataservice.rpc.health import Health
from dataservice.rpc.servers import threaded_server
from dataservice.serving import Shell
from dataservice.wire.messages import check_version
from dataservice.worker.core.commands import CallGetSplit, ReaderId
from dataservice.worker.dispatcher_link import DispatcherLink
from dataservice.worker.frame_sender import ServedLink
from dataservice.worker.gpus import Gpus
from dataservice.worker.reader_connection import ReaderConnection
from dataservice.worker.shell import CoreShell
from dataservice.worker.starters import Starter, Starters
from dataservice.worker.thread_group import ThreadGroup

_MAX_GRPC_CALLS = limits.MAX_READERS + 1024  # so that a full worker can still say so
_STOP_SECONDS = 0.2
_GOODBYE_SECONDS = 0.5


class WorkerServer:
    """`starter` is for its first task."""

    def __init__(
        self,
        shell: Shell,
        data_port: int,
        executors: int,
        cache_bytes: int,
        listing: str | None,
        starter: Starter | None,
    ) -> None:
        self._gpus = gpus = Gpus(listing)
        if listing is not None:
            gpus.allowed()  # a wrong list is refused before anything starts
        self._readers: dict[ReaderId, ReaderConnection] = {}
        self._readers_changed = threading.Condition()
        self._reader_threads = ThreadGroup()
        self._auth = shell.auth
        self._leaving = False
        self._grpc = threaded_server(self._auth, Health(["Worker"], lambda: self._leaving), _MAX_GRPC_CALLS)
        self._grpc.add_generic_rpc_handlers([self._handlers(), *devices.handlers(gpus.allowed)])
        self.address = shell.bind(self._grpc)
        listeners = []
        endpoints = Endpoints(grpc=self.address)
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
            worker_id=random_ids.new_id(),
            address=self.address,
            endpoints=endpoints,
            executors=executors,
            machine=linux.machine(),
        )
        starters = Starters(self._auth.token, starter)
        self._shell = CoreShell(self._info, cache_bytes, starters, gpus, self._get_split, self._note_work)

    def look_for_gpus(self) -> None:
        """So that the dispatcher can show them before any job asks for one."""
        self._gpus.look()

    def _get_split(self, command: CallGetSplit) -> None:
        self._dispatcher.get_split(command)

    def _note_work(self) -> None:
        self._dispatcher.note_work()

    def start(self, dispatcher: str, on_ready: Callable[[], None]) -> None:
        """`on_ready` is called after the first attempt to register, whatever came of it."""
        channel = Channel("Dispatcher", dispatcher, renews=True, client_auth=self._auth.upstream)
        self._dispatcher = DispatcherLink(channel, self._info, self._shell, self._gpus)
        self._dispatcher.start(on_ready)
        self._grpc.start()
        self._acceptor.start()

    @property
    def refusal(self) -> Unauthenticated | None:
        """Why this worker can never work for its dispatcher."""
        return self._dispatcher.refusal

    @property
    def told_to_leave(self) -> bool:
        return self._dispatcher.told_to_leave

    def drain(self) -> bool:
        """Call it until it returns True, and then `stop`."""
        self._leaving = True
        with self._shell.core as supervisor:
            return supervisor.drain()

    def stop(self) -> None:
        has_drained = self._leaving
        self._leaving = True
        # First, or the readers' leaving would close their sessions for the other workers too.
        with self._shell.core as supervisor:
            self._dispatcher.fall_silent()
            told = supervisor.say_goodbye()
        with self._readers_changed:
            # A socket that is closed with unread requests in it takes its last frames with it.
            self._readers_changed.wait_for(lambda: self._readers.keys().isdisjoint(told), _GOODBYE_SECONDS)
        if has_drained:
            self._dispatcher.report_drained()
        self._dispatcher.stop()
        self._acceptor.stop()
        for reader in self._readers.copy().values():
            reader.close()
        with self._shell.core as supervisor:
            supervisor.stop()
        self._grpc.stop(_STOP_SECONDS).wait()
        self._reader_threads.join()
        self._shell.join_executors()
        self._gpus.close()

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
        reader = ReaderConnection(link, shares_memory, same_host, self._shell, self._dispatcher.await_task)
        refusal = None
        with self._readers_changed:
            if len(self._readers) >= limits.MAX_READERS:
                limit = f"its limit of {limits.MAX_READERS:,} readers"
                refusal = ResourceExhausted(f"the worker at {self.address} has {limit}")
            self._readers[reader.number] = reader

        def serve() -> None:
            reader.serve(refusal)
            with self._readers_changed:
                del self._readers[reader.number]
                self._readers_changed.notify_all()

        self._reader_threads.start("reader-requests", serve)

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
            with last_error.failing_on_errors():
                return self._shell.status()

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
