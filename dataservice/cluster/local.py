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

from dataservice import arguments, executor_count, last_error
from dataservice.cluster import restarts
from dataservice.errors import FailedPrecondition, InvalidArgument, Unavailable
from dataservice.rpc import tokens
from dataservice.rpc.addresses import split_address
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE

logger = logging.getLogger("dataservice")

REFUSAL = "refused: "
"""Begins the line that a server sends in place of its address, to say why it cannot start."""

_START_SECONDS = 120.0
_STOP_SECONDS = 0.8
_EXIT_SECONDS = 5.0
_MOST_EXECUTORS_TOGETHER = 4

_parent_pipes: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_parent_pipes() -> None:
    for parent_pipe in list(_parent_pipes):
        parent_pipe.close()


# A forked child must not keep the servers alive.
os.register_at_fork(after_in_child=_close_parent_pipes)


class _Server:
    """It sees its parent pipe close however this program ends, also by `kill -9`."""

    process: "subprocess.Popen[bytes]"
    error_file: last_error.ErrorFile

    def __init__(self, role: str, *flags: str) -> None:
        self.role = role
        self.flags = flags
        self.parent_pipe, self.theirs = socket.socketpair()
        self.parent_pipe.setblocking(True)  # whatever socket.setdefaulttimeout() says
        self.restarts = restarts.Restarts(time.monotonic)
        _parent_pipes.add(self.parent_pipe)

    def describe_end(self) -> str:
        """Completes a sentence about the server, once its process has ended."""
        return last_error.with_last_error(last_error.describe_status(self.process.wait()), self.error_file.text())

    def address(self) -> str:
        self.parent_pipe.settimeout(_START_SECONDS)
        line = ""
        with contextlib.suppress(OSError), self.parent_pipe.makefile(encoding="utf-8") as lines:
            line = lines.readline().strip()
        if line.startswith(REFUSAL):
            raise FailedPrecondition(line.removeprefix(REFUSAL))
        if line:
            return line
        try:
            self.process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            raise Unavailable(f"the {self.role} did not start within {_START_SECONDS:g} s") from None
        raise Unavailable(f"the {self.role} did not start: it {self.describe_end()}")


def _launch(servers: list[_Server], token: tokens.Token) -> list[_Server]:
    """In one process."""
    command = [sys.executable, "-m"]
    if len(servers) > 1:
        command.append("dataservice.embedded_main")
    for server in servers:
        command += [f"dataservice.{server.role}", "--port=0", f"--parent-pipe={server.theirs.fileno()}", *server.flags]
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
    with contextlib.ExitStack() as stack:
        descriptors = [stack.enter_context(server.theirs).fileno() for server in servers]
        error_file = last_error.ErrorFile()
        process = error_file.start(
            command,
            descriptors,
            {**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1", HANDED_TOKEN_VARIABLE: token.reveal()},
            cwd="/",  # -m would let files in the working directory hide modules
        )
    for server in servers:
        server.process = process
        server.error_file = error_file
    return servers


def _successor(server: _Server, dispatcher_address: str) -> _Server:
    """The next life of a server, not yet launched. A dispatcher keeps its port."""
    flags = [flag for flag in server.flags if not flag.startswith("--port=")]
    if server.role == "dispatcher":
        flags.append(f"--port={split_address(dispatcher_address)[1]}")
    successor = _Server(server.role, *flags)
    successor.restarts = server.restarts
    return successor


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
        server.parent_pipe.close()
    for server in servers:
        try:
            server.process.wait(max(0.0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            server.process.kill()
            server.process.wait()
    servers.clear()


class LocalCluster:
    """Starts a dispatcher and workers on this machine, as real server processes that listen on loopback.

    Pass the cluster, or its `address`, as the `service` of a loader. The servers end at `close()`, at the end of a
    `with` block, or with the program. The cluster has a token of its own, which only this user's processes can work
    out. A program that only trains needs no `LocalCluster`, since `distribute()` starts workers by itself.

    Examples:
        >>> with ds.LocalCluster(workers=1, executors=2) as cluster:
        ...     list(Dataset.range(5).map(str).distribute(cluster))
        ['0', '1', '2', '3', '4']

    Args:
        workers: The number of workers to start, from 0 to 4,096.
        executors: The number of processes that run user code in each worker. By default, the first workers divide
            the executors that `distribute()` would start among them.
        work_dir: A folder for the dispatcher's journal. A later cluster with the same folder finds the registered
            datasets again.

    Raises:
        FailedPrecondition: A server refused to start. The message gives its reason.
        Unavailable: A server ended while it was starting, or did not start within 120 seconds.
    """

    def __init__(
        self, workers: int = 1, executors: int | None = None, work_dir: str | os.PathLike[str] | None = None
    ) -> None:
        count = arguments.integer("workers", workers, 0, 4096)
        default = max(1, executor_count.for_machine(ranks=1) // max(count, 1))
        self._executors = arguments.optional_integer("executors", executors, 1, 4096) or default
        self._servers: list[_Server] = []
        self._lock = threading.Lock()
        self._token = self._new_token()
        self._finalizer = weakref.finalize(self, _stop, self._servers, os.getpid())
        try:
            self._begin(count, _work_dir_flags(work_dir))
            restarts.owners[self._address] = self
        except BaseException:
            self.close()
            raise

    def _new_token(self) -> tokens.Token:
        return tokens.for_local_cluster()

    def _begin(self, workers: int, dispatcher_flags: list[str]) -> None:
        dispatcher = _Server("dispatcher", *dispatcher_flags)
        if self._together:
            self._start([dispatcher, self._worker()])
        else:
            self._start([dispatcher])
            for _ in range(workers):
                self._start([self._worker()])
        self._address = dispatcher.address()
        tokens.remember(self._address, self._token.reveal())
        self._await(self._servers[1:])

    @property
    def address(self) -> str:
        """The dispatcher's "host:port"."""
        return self._address

    def add_worker(self) -> str:
        """Starts one more worker, and waits until it has joined. It takes its share of the jobs that are running.

        Examples:
            >>> with ds.LocalCluster(workers=0) as cluster:
            ...     cluster.add_worker()
            '127.0.0.1:...'

        Returns:
            The worker's "host:port".

        Raises:
            FailedPrecondition: The cluster has been closed.
            Unavailable: The worker did not start.
        """
        return self._await(self._start([self._worker()]))[0]

    def close(self) -> None:
        """Ends the dispatcher and all workers. A second call does nothing.

        Examples:
            >>> cluster = ds.LocalCluster(workers=0)
            >>> cluster.close()
            >>> cluster.add_worker()
            Traceback (most recent call last):
            dataservice.errors.FailedPrecondition: this LocalCluster has been closed
        """
        with self._lock:
            for address in [address for address, owner in restarts.owners.items() if owner is self]:
                del restarts.owners[address]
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
                worker.parent_pipe.sendall(f"{self._address}\n".encode())
        return [worker.address() for worker in workers]


class EmbeddedCluster(LocalCluster):
    """With few executors, one process serves as dispatcher and worker. That saves a process's memory.

    With more, the two would compete for one GIL. Unlike those of other LocalClusters, its servers are restarted.
    """

    def __init__(self, executors: int | None, is_for_forks: bool = False) -> None:
        self.is_for_forks = is_for_forks
        """Whether its loaders bring forks of their program. It then serves one rank, so one process is enough."""
        self.failure: restarts.ServerFailed | None = None
        """Why a server is no longer restarted."""
        super().__init__(1, executors)

    def note_progress(self) -> None:
        """A training loop has received elements since the last call."""
        with self._lock:
            for server in self._servers:
                server.restarts.note_progress()

    def revive(self) -> None:
        """Starts each server that has ended again, the dispatcher on its old port. Raises if one cannot stay up."""
        with self._lock:
            check_open(self)
            for process in dict.fromkeys(server.process for server in self._servers):
                if self.failure is None and process.poll() is not None:
                    self._restart([server for server in self._servers if server.process is process])
            if self.failure is not None:
                raise restarts.ServerFailed(*self.failure.args)

    def _restart(self, ended: list[_Server]) -> None:
        """The servers are those of one process."""
        name = "the " + " with the ".join(server.role for server in ended)
        status = ended[0].process.returncode
        if not ended[0].restarts.note_end(status):
            self.failure = restarts.given_up(name, ended[0].describe_end())
            return
        news = f"{name} ended with status {status}. Starting it again"
        logger.warning("%s", last_error.with_last_error(news, ended[0].error_file.text()))
        started = _launch([_successor(server, self._address) for server in ended], self._token)
        for old, new in zip(ended, started, strict=True):
            old.parent_pipe.close()
            self._servers[self._servers.index(old)] = new
        with contextlib.suppress(Unavailable):  # it has ended again, which the next call counts
            for server in started:
                if server.role == "dispatcher":
                    server.address()
                else:
                    self._await([server])

    @property
    def _together(self) -> bool:
        return self._executors <= _MOST_EXECUTORS_TOGETHER or self.is_for_forks

    def _worker(self) -> _Server:
        return _Server("worker", f"--executors={self._executors}", *["--forked-programs"] * self.is_for_forks)


def check_open(cluster: LocalCluster) -> None:
    if not cluster._finalizer.alive:
        raise FailedPrecondition("this LocalCluster has been closed")


def check_running(cluster: LocalCluster) -> None:
    """Raises if the dispatcher has ended, or if a worker has failed and no other is left."""
    with cluster._lock:
        check_open(cluster)
        dispatcher, *workers = cluster._servers
    if dispatcher.process.poll() is not None:
        raise restarts.ServerFailed(f"the dispatcher of this LocalCluster has died: it {dispatcher.describe_end()}")
    if any(worker.process.poll() is None for worker in workers):
        return
    for worker in reversed(workers):
        if restarts.is_own_failure(worker.process.returncode):
            raise restarts.ServerFailed(f"this LocalCluster has no worker left. A worker {worker.describe_end()}")
