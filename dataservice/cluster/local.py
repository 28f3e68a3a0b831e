"""A dispatcher and workers on this machine, which end with the program that started them."""

import contextlib
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

from dataservice import arguments, linux
from dataservice.errors import FailedPrecondition, InvalidArgument, Unavailable
from dataservice.rpc import tokens
from dataservice.rpc.addresses import split_address
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE

logger = logging.getLogger("dataservice")

REFUSAL = "refused: "
"""Begins the line that a server sends in place of its address, to say why it cannot start."""

_START_SECONDS = 120.0
_STOP_SECONDS = 0.8
_MOST_EXECUTORS_TOGETHER = 4

_lifelines: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


# A forked child must not keep the servers alive.
os.register_at_fork(after_in_child=_close_lifelines)


class _Server:
    """It sees its lifeline close however this program ends, also by `kill -9`."""

    process: "subprocess.Popen[bytes]"

    def __init__(self, role: str, *flags: str) -> None:
        self.role, self.flags = role, flags
        self.lifeline, self.theirs = socket.socketpair()
        _lifelines.add(self.lifeline)

    def address(self) -> str:
        self.lifeline.settimeout(_START_SECONDS)
        line = ""
        with contextlib.suppress(OSError), self.lifeline.makefile(encoding="utf-8") as lines:
            line = lines.readline().strip()
        if line.startswith(REFUSAL):
            raise FailedPrecondition(line.removeprefix(REFUSAL))
        if not line:
            raise Unavailable(f"the {self.role} did not start. Its own message is on standard error")
        return line


def _launch(servers: list[_Server], token: tokens.Token) -> list[_Server]:
    """In one process."""
    command = [sys.executable, "-m", *["dataservice.together"] * (len(servers) > 1)]
    for server in servers:
        command += [f"dataservice.{server.role}", "--port=0", f"--lifeline={server.theirs.fileno()}", *server.flags]
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    with contextlib.ExitStack() as stack:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            pass_fds=[stack.enter_context(server.theirs).fileno() for server in servers],
            cwd="/",  # -m would let files in the working directory hide modules
            env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", HANDED_TOKEN_VARIABLE: token.reveal()},
            start_new_session=True,  # Ctrl-C is for the program alone
        )
    for server in servers:
        server.process = process
    return servers


def _work_dir_flags(work_dir: str | os.PathLike[str] | None) -> list[str]:
    if work_dir is None:
        return []
    path = os.fspath(work_dir) if isinstance(work_dir, os.PathLike) else work_dir
    if not isinstance(path, str) or not path or "\0" in path:
        raise InvalidArgument(f"work_dir must be the path of a directory, or None, not {work_dir!r}")
    return [f"--work-dir={Path(path).absolute()}", "--forget-workers"]


def _stop(servers: list[_Server], owner: int) -> None:
    if os.getpid() != owner:
        return
    deadline = time.monotonic() + _STOP_SECONDS
    for server in reversed(servers):
        server.lifeline.close()
    for server in servers:
        try:
            server.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            server.process.kill()
            server.process.wait()
    servers.clear()


class LocalCluster:
    """Real server processes on loopback. Pass it, or its `address`, to `distribute`.

    It has a token of its own, which only this user's processes can work out.

    `executors` is for each worker. By default the first workers divide this process's cores among them.
    With `work_dir`, the dispatcher keeps its journal there, and a later cluster finds the registered datasets again.
    """

    def __init__(
        self, workers: int = 1, executors: int | None = None, work_dir: str | os.PathLike[str] | None = None
    ) -> None:
        count = arguments.integer("workers", workers, 0, 4096)
        default = max(1, linux.usable_cores() // max(count, 1))
        self._executors = arguments.optional_integer("executors", executors, 1, 4096) or default
        self._servers: list[_Server] = []
        self._lock, self._token = threading.Lock(), tokens.for_local_cluster()
        self._finalizer = weakref.finalize(self, _stop, self._servers, os.getpid())
        try:
            dispatcher = _Server("dispatcher", *_work_dir_flags(work_dir))
            if self._together:
                self._start([dispatcher, self._worker()])
            else:
                self._start([dispatcher])
                for _ in range(count):
                    self._start([self._worker()])
            self._address = dispatcher.address()
            tokens.remember(self._address, self._token.reveal())
            self._await(self._servers[1:])
        except BaseException:
            self.close()
            raise

    @property
    def address(self) -> str:
        """The dispatcher's "host:port"."""
        return self._address

    def add_worker(self) -> str:
        """Starts one more worker, and returns its address once it has joined."""
        return self._await(self._start([self._worker()]))[0]

    def close(self) -> None:
        with self._lock:
            self._finalizer()

    def __enter__(self) -> "LocalCluster":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _together(self) -> bool:
        """Whether it has one worker, in its dispatcher's process."""
        return False

    def _start(self, servers: list[_Server]) -> list[_Server]:
        with self._lock:
            check_open(self)
            self._servers += _launch(servers, self._token)
            return servers

    def _worker(self) -> _Server:
        return _Server("worker", f"--executors={self._executors}")

    def _await(self, workers: list[_Server]) -> list[str]:
        for worker in workers:
            with contextlib.suppress(OSError):
                worker.lifeline.sendall(f"{self._address}\n".encode())
        return [worker.address() for worker in workers]


class EmbeddedCluster(LocalCluster):
    """With few executors, one process serves as dispatcher and worker. That saves a process's memory.

    With more, the two would compete for one GIL.
    """

    def __init__(self, executors: int | None) -> None:
        super().__init__(1, executors)

    @property
    def _together(self) -> bool:
        return self._executors <= _MOST_EXECUTORS_TOGETHER


def check_open(cluster: LocalCluster) -> None:
    if not cluster._finalizer.alive:
        raise FailedPrecondition("this LocalCluster has been closed")


def check_running(cluster: LocalCluster) -> None:
    check_open(cluster)
    if any(server.process.poll() is not None for server in cluster._servers[:1]):
        raise FailedPrecondition("the dispatcher of this LocalCluster has died")


def revive(cluster: LocalCluster) -> None:
    """Starts each server that has died again, the dispatcher on its old port."""
    with cluster._lock:
        check_open(cluster)
        servers = cluster._servers
        for process in dict.fromkeys(server.process for server in servers if server.process.poll() is not None):
            numbers = [number for number, server in enumerate(servers) if server.process is process]
            roles = " with the ".join(servers[number].role for number in numbers)
            logger.warning("the %s ended with status %d. Starting it again", roles, process.returncode)
            port = f"--port={split_address(cluster.address)[1]}"
            again = [_Server(servers[at].role, *servers[at].flags, *[port] * (at == 0)) for at in numbers]
            for number, server in zip(numbers, _launch(again, cluster._token), strict=True):
                servers[number].lifeline.close()
                servers[number] = server
            for server in again:
                server.address() if server.role == "dispatcher" else cluster._await([server])
