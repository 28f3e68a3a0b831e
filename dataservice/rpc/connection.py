"""A reader's connection to a worker, over shared memory, raw TCP or gRPC."""

import collections
import contextlib
import functools
import os
import socket
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from google.protobuf.message import DecodeError

from dataservice import linux
from dataservice._native.frame import Frame
from dataservice._native.link import Link
from dataservice._native.memory import Buffer
from dataservice._protos.types_pb2 import Endpoints
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse, GetStatusRequest, WorkerStatus
from dataservice.errors import DataLoss, FailedPrecondition, Internal, Unavailable
from dataservice.rpc.acceptor import send_handshake
from dataservice.rpc.addresses import split_address, uses_tls
from dataservice.wire import children
from dataservice.wire.buffers import BufferPool, SlotMappings, discard
from dataservice.wire.compression import expand_block
from dataservice.wire.messages import PROTOCOL_VERSION, error_of, picked

TRANSPORTS = ("auto", "shm", "tcp", "grpc")
COMPRESSIONS = ("auto", "lz4", None)

_CONNECT_SECONDS = 4.0
_SEND_SECONDS = 30
_RETURN_SECONDS = 0.05  # an ack waits for the slot of the batch before, or the worker would take a fresh one
_KNOWN_RETURNS = 1024
_CHILDREN_SECONDS = 0.5  # between two looks at whether forked children have ended


class _Link(Protocol):
    def send(self, head: bytes, /) -> None: ...
    def post(self, part: bytes, is_action: bool = False, /) -> bool: ...
    def flush(self) -> None: ...
    def receive(self, allocate: Callable[[int], Any], /) -> tuple[bytes, memoryview | None]: ...
    def receive_descriptor(self) -> int: ...
    @property
    def progress(self) -> int: ...
    def close(self) -> None: ...


class Reply(NamedTuple):
    response: GetElementResponse
    frame: Frame | None


class _Inherited(NamedTuple):
    """A slot that this process has let go of, and that the children forked during its loan may still read."""

    after_fork: int
    until_fork: int
    task_id: int
    file: SlotMappings
    message: bytes


class Connection:
    """One thread receives, and calls `finish` at the end. Any thread may send or close, even from a finalizer."""

    def __init__(self, link: _Link, transport: str) -> None:
        self.transport = transport
        self.closed = False
        self.retired = False
        """Whether the worker has left in good order."""
        self._link = link
        self._pool = BufferPool()
        self._process = os.getpid()
        self._files: dict[int, SlotMappings] = {}
        self._inherited: collections.deque[_Inherited] = collections.deque()
        self._look_at_children_at = 0.0
        self._outbox: collections.deque[GetElementRequest] = collections.deque()
        self.flush = link.flush
        self.post = link.post
        """For parts of requests that may wait a moment. Protobuf reads joined parts as one message."""
        self._sending = threading.Lock()
        self._heard: tuple[int, float, int] = (-1, 0.0, 0)
        """The link's progress, since when it has been that, and how often it has been looked at since."""
        self._silent_for = 0.0

    def watch(self, timeout: float) -> None:
        """Closes the connection if the worker has been silent this long. Call it several times within that."""
        progress, since, looks = self._heard
        now = time.monotonic()
        if self._link.progress != progress:
            self._heard = self._link.progress, now, 0
            return
        self._heard = progress, since, looks + 1
        if not looks:
            self.send(GetElementRequest(ping=True))
        elif now - since > timeout and looks > 2:  # after a pause of our own, the answer may be waiting to be read
            self._silent_for = now - since
            self.close()

    def send(self, request: GetElementRequest) -> None:
        """A failure to send closes the connection, which the receiving thread then reports."""
        if os.getpid() != self._process:  # a forked child shares the socket, and must leave it alone
            return
        self._outbox.append(request)
        # Whoever holds the lock sends for all, so nobody waits for it.
        while self._outbox and self._sending.acquire(blocking=False):
            try:
                while self._outbox:
                    self._link.send(self._outbox.popleft().SerializeToString())
            except Unavailable:
                self.close()
            finally:
                self._sending.release()

    def post_at_once(self, part: bytes, is_action: bool) -> None:
        self.post(part, is_action)
        self.flush()

    def _receive_message(self) -> tuple[GetElementResponse, memoryview | None]:
        try:
            head, payload = self._link.receive(self._pool.allocate)
        except Unavailable:
            if self._silent_for:
                raise Unavailable(f"nothing came for {self._silent_for:.0f} s") from None
            raise
        try:
            return GetElementResponse.FromString(head), payload
        except DecodeError:
            raise DataLoss("a worker's message cannot be parsed") from None

    def receive(self) -> Reply:
        if self._inherited:
            self._return_inherited()
        response, payload = self._receive_message()
        while response.file_follows:
            self._files[response.task_id] = SlotMappings(self._link.receive_descriptor())
            response, payload = self._receive_message()
        if response.task_ended and response.task_id in self._files:
            self._files.pop(response.task_id).close()
        if response.slot_bytes and response.read_only and response.HasField("part"):
            return Reply(response, self._copy(self._borrow(response), response.part))
        if response.slot_bytes:
            return Reply(response, self._borrow(response))
        return Reply(response, None if payload is None else Frame(payload).expand(expand_block, self._pool.allocate))

    def _copy(self, lent: Frame, part: GetElementResponse.Part) -> Frame:
        frame = picked(lent, part, self._pool.allocate)
        if frame is not lent:
            return frame
        memory = memoryview(self._pool.allocate(len(lent.data)))
        np.copyto(np.asarray(memory), np.asarray(lent.data))  # without the GIL
        return Frame(memory)

    def _borrow(self, response: GetElementResponse) -> Frame:
        task_id = response.task_id
        slot = response.slot
        owned = not response.read_only
        file = self._files.get(task_id)
        if file is None:
            raise DataLoss("a worker offered a slot before its shared file")
        give_back = functools.partial(self._give_back, task_id, file, _return_of(task_id, slot), owned, children.latest)
        memory = file.borrow(slot, response.slot_bytes, give_back)
        return Frame(memory if owned else memoryview(memory).toreadonly())

    def _give_back(
        self, task_id: int, file: SlotMappings, message: bytes, owned: bool, forks_before: int, buffer: Buffer
    ) -> None:
        """A worker leaves alone the slots that it cannot get back, so the memory of an owned one is ours to free."""
        if children.latest != forks_before and children.any_running(forks_before, children.latest):
            self._inherited.append(_Inherited(forks_before, children.latest, task_id, file, message))
            return
        returned = self._files.get(task_id) is file and self.post(message)
        if not returned and owned and os.getpid() == self._process:  # a forked child's copy is not the last one
            discard(buffer)

    def _return_inherited(self) -> None:
        now = time.monotonic()
        if now < self._look_at_children_at:
            return
        self._look_at_children_at = now + _CHILDREN_SECONDS
        for _ in range(len(self._inherited)):
            slot = self._inherited.popleft()
            if children.any_running(slot.after_fork, slot.until_fork):
                self._inherited.append(slot)
            elif self._files.get(slot.task_id) is slot.file:
                self.post(slot.message)

    def close(self) -> None:
        self.closed = True
        self._link.close()

    def finish(self) -> None:
        self.close()
        self._pool.close()
        while self._files:
            self._files.popitem()[1].close()


@functools.lru_cache(_KNOWN_RETURNS)
def _return_of(task_id: int, slot: int) -> bytes:
    return GetElementRequest(returned=[GetElementRequest.Slot(task_id=task_id, slot=slot)]).SerializeToString()


def connect(endpoints: Endpoints, transport: str, compression: str | None, advertised: str | None = None) -> Connection:
    """With "auto", the first transport that works. One host name does not mean shared memory, so it tries.

    `advertised` is the worker's own address, if `endpoints.grpc` is another way to it.
    """
    advertised = advertised or endpoints.grpc
    if transport == "tcp" and uses_tls(advertised):
        raise FailedPrecondition(
            f'the worker at {endpoints.grpc} uses TLS, and has no raw TCP port. Use transport="auto"'
        )
    if transport == "shm" and not linux.IS_LINUX:
        raise FailedPrecondition('transport="shm" needs Linux. Use transport="auto"')
    faults = []
    late = False
    for name in TRANSPORTS[1:] if transport == "auto" else (transport,):
        try:
            return _greet(Connection(_open(name, endpoints, advertised), name), compression)
        except (OSError, DataLoss, Internal) as error:  # gRPC calls damage to its own framing internal
            faults.append(f"{name}: {error}")
            late = isinstance(error, (TimeoutError, Unavailable)) and bool(linux.local_socket_address(endpoints.shm))
    if transport == "shm" and not late and _answers(endpoints, advertised):
        raise FailedPrecondition(
            f'transport="shm" cannot reach the worker at {endpoints.grpc}, which is on another host or in another '
            'container. Use transport="auto"'
        )
    raise Unavailable(f"cannot reach the worker at {endpoints.grpc} ({'; '.join(faults)})")


def _answers(endpoints: Endpoints, advertised: str) -> bool:
    """Tells a worker that is elsewhere from one that is dead, even if another has taken its ports."""
    from dataservice.rpc.channel import Channel  # executors rarely need gRPC, and it is slow to import

    transport = "tcp" if endpoints.tcp else "grpc"
    try:
        _greet(Connection(_open(transport, endpoints, advertised), transport), None).finish()
        with contextlib.closing(Channel("Worker", endpoints.grpc, advertised=advertised)) as channel:
            status = channel.call("GetStatus", GetStatusRequest(), WorkerStatus, _CONNECT_SECONDS)
    except (OSError, DataLoss, Internal):
        return False
    return status.endpoints.shm == endpoints.shm


def _open(transport: str, endpoints: Endpoints, advertised: str) -> _Link:
    if transport == "grpc":
        from dataservice.rpc.grpc_link import ClientLink  # executors rarely need gRPC, and it is slow to import

        return ClientLink(endpoints.grpc, advertised)
    if transport == "tcp" and endpoints.tcp:
        with socket.create_connection(split_address(endpoints.tcp), _CONNECT_SECONDS) as connection:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            linux.notice_dead_peer(connection)
            send_handshake(connection, endpoints.grpc, advertised)
            return _link(connection)
    address = linux.local_socket_address(endpoints.shm)
    if transport != "shm" or address is None:
        raise Unavailable("not offered")
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_CONNECT_SECONDS)
        connection.connect(address)
        send_handshake(connection, endpoints.grpc, advertised)
        return _link(connection)


def _link(connection: socket.socket) -> Link:
    """A frozen worker's socket fills up, and must not hold the sender for ever."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", _SEND_SECONDS, 0))
    return Link(connection, _RETURN_SECONDS if connection.family == socket.AF_UNIX else 0)


def _greet(connection: Connection, compression: str | None) -> Connection:
    deadline = threading.Timer(_CONNECT_SECONDS, connection.close)
    deadline.daemon = True
    deadline.start()
    try:
        hello = GetElementRequest.Hello(version=PROTOCOL_VERSION, compression=compression or "")
        connection.send(GetElementRequest(hello=hello))
        response = connection.receive().response
        if response.HasField("error"):
            raise error_of(response.error)
    except BaseException:
        connection.finish()
        raise
    finally:
        deadline.cancel()
    return connection
