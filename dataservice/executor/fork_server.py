"""A process with one thread that forks on request, and the requester's handle on each child.

A request is a connection to the server's socket. The requester sends a line of text and some descriptors. The server
answers with the child's process id and, when the child has ended, with its status. If the requester hangs up first, the
server kills the child. Only the server kills and reaps, so a process id is never used after it has been freed.
"""

import array
import contextlib
import os
import secrets
import select
import signal
import socket
import struct
import time
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from dataservice import linux
from dataservice.executor import orphans

_NUMBER = struct.Struct("i")
_MAX_REQUEST_BYTES = 256
_MAX_DESCRIPTORS = 8
_BACKLOG = 4096
_LAST_SECONDS = 0.05  # for the children to end by themselves, once the server's owner has gone


class Request(NamedTuple):
    """What a child is to become, and the descriptors that were sent for it."""

    role: str
    descriptors: list[int]


def listen() -> tuple[str, socket.socket]:
    """A socket for a new server, with its name. Requests wait there until the server runs."""
    name = f"dataservice-fork-server-{secrets.token_hex(16)}"
    listener = _blocking_socket()
    linux.listen_privately(listener, name, _BACKLOG)
    return name, listener


def _blocking_socket() -> socket.socket:
    created = socket.socket(socket.AF_UNIX)
    created.setblocking(True)  # whatever socket.setdefaulttimeout() says
    return created


# In the requester


class Child:
    """Has the server fork. Waits until it has, and raises OSError if the server has gone."""

    def __init__(self, server: str, role: str, descriptors: Sequence[int]) -> None:
        self._connection = _blocking_socket()
        try:
            self._connection.connect(linux.private_socket_address(server))
            if not linux.is_own_user(self._connection):
                raise ConnectionRefusedError("another user has the name of the socket")
            socket.send_fds(self._connection, [role.encode()], descriptors)
            pid = self._receive()
            if pid is None:
                raise ConnectionResetError("the process that was to fork it has ended")
            if pid < 0:
                raise OSError(-pid, os.strerror(-pid))
        except OSError:
            self._connection.close()
            raise
        self.pid = pid

    def _receive(self) -> int | None:
        data = b""
        with contextlib.suppress(ConnectionError):
            data = self._connection.recv(_NUMBER.size, socket.MSG_WAITALL)
        return _NUMBER.unpack(data)[0] if len(data) == _NUMBER.size else None

    def has_ended(self, within_seconds: float = 0.0) -> bool:
        poller = select.poll()
        poller.register(self._connection, select.POLLIN)
        return bool(poller.poll(within_seconds * 1000))

    def kill(self) -> None:
        """Also kills whatever the child has started."""
        with contextlib.suppress(OSError):
            self._connection.shutdown(socket.SHUT_WR)

    def wait(self) -> int:
        """Returns the status as `Popen.returncode` has it. A child is killed when its server dies."""
        with self._connection:
            status = self._receive()
        return -signal.SIGKILL if status is None else status


# In the server


class _Server:
    def __init__(self, listener: socket.socket, lifeline: int) -> None:
        self._listener = listener
        self._lifeline = lifeline
        self._children: dict[int, socket.socket] = {}
        """The requester's connection, by process id."""
        self._signals, self._signal_sink = os.pipe()
        os.set_blocking(self._signal_sink, False)
        self._poller = select.poll()
        for descriptor in (listener.fileno(), lifeline, self._signals):
            self._poller.register(descriptor, select.POLLIN)

    def serve(self) -> Request:
        self._former_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signal_sink, warn_on_full_buffer=False)
        while True:
            ready = self._wait(None)
            if self._lifeline in ready:
                self._end()
            if self._listener.fileno() in ready and (request := self._fork()) is not None:
                return request

    def _wait(self, seconds: float | None) -> set[int]:
        """Sees to the children that have ended or are to be killed. Returns the descriptors that are ready."""
        ready = {descriptor for descriptor, _ in self._poller.poll(None if seconds is None else seconds * 1000)}
        has_signal = self._signals in ready
        if has_signal:
            os.read(self._signals, _BACKLOG)
        for pid, connection in list(self._children.items()):
            if connection.fileno() in ready:
                self._poller.unregister(connection)
                _kill(pid)
            if has_signal:
                self._reap(pid, wait=False)
        return ready

    def _reap(self, pid: int, wait: bool) -> None:
        """Whatever user code has started goes with the child."""
        status = linux.reap_with_group(pid, wait)
        if status is None:
            return
        with self._children.pop(pid) as connection:
            with contextlib.suppress(KeyError):  # the requester has hung up
                self._poller.unregister(connection)
            _answer(connection, status)
        linux.clean_up_after_processes()

    def _fork(self) -> Request | None:
        """Returns the request in the child, and None in the server."""
        connection = self._listener.accept()[0]
        connection.setblocking(True)
        request = _read_request(connection)
        if request is None:
            connection.close()
            return None
        server = os.getpid()
        try:
            pid = os.fork()
        except OSError as error:
            pid = -(error.errno or 1)
        if pid == 0:
            connection.close()
            self._become_child(server)
            return request
        for descriptor in request.descriptors:
            os.close(descriptor)
        _answer(connection, pid)
        if pid < 0:
            connection.close()
        else:
            self._children[pid] = connection
            self._poller.register(connection, select.POLLIN)
        return None

    def _become_child(self, server: int) -> None:
        os.setsid()
        orphans.die_with(server)
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, self._former_handler or signal.SIG_DFL)
        for own_socket in (self._listener, *self._children.values()):
            own_socket.close()
        for descriptor in (self._lifeline, self._signals, self._signal_sink):
            os.close(descriptor)

    def _end(self) -> NoReturn:
        self._poller.unregister(self._lifeline)
        self._poller.unregister(self._listener)
        deadline = time.monotonic() + _LAST_SECONDS
        while self._children and (seconds := deadline - time.monotonic()) > 0:
            self._wait(seconds)
        for pid in list(self._children):
            _kill(pid)
            self._reap(pid, wait=True)
        self._listener.close()
        linux.clean_up_after_processes()
        os._exit(0)


def _read_request(connection: socket.socket) -> Request | None:
    descriptors = array.array("i")
    with contextlib.suppress(OSError):
        if linux.is_own_user(connection):
            room = socket.CMSG_LEN(_MAX_DESCRIPTORS * descriptors.itemsize)
            role, controls, _, _ = connection.recvmsg(_MAX_REQUEST_BYTES, room)
            for _, _, data in controls:
                descriptors.frombytes(data)
            for descriptor in descriptors:
                os.set_inheritable(descriptor, False)
            return Request(role.decode(errors="replace"), list(descriptors)) if role else None
    return None


def _answer(connection: socket.socket, number: int) -> None:
    with contextlib.suppress(OSError):
        connection.send(_NUMBER.pack(number), linux.NO_SIGPIPE)


def _kill(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)  # it may not have its own group yet
    linux.kill_group(pid)


def serve(listener: socket.socket, lifeline: int) -> Request:
    """Returns only in a child. The server exits when the other end of `lifeline` is closed."""
    return _Server(listener, lifeline).serve()
