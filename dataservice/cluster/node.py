"""One cluster for all the ranks of a run on this machine. A node daemon process holds it until the last rank has gone.

Each rank has a connection to the daemon. The daemon first sends a line with the dispatcher's address. A rank sends a
byte to say that its loop has received elements. If a server cannot stay up, the daemon sends the error and ends.

A machine's part of a service that the ranks have formed has a daemon of its own. That one stays after its last rank for
as long as ranks on other machines read from the service, unless a rank has withdrawn the machine.
"""

import contextlib
import errno
import hashlib
import json
import os
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time

from dataservice import executor_count, last_error, linux
from dataservice.cluster import restarts
from dataservice.cluster.local import EmbeddedCluster
from dataservice.cluster.machine_part import MachinePart, Membership
from dataservice.errors import Unavailable
from dataservice.rpc.tokens import Token
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE

_START_SECONDS = 120.0
_TEND_SECONDS = 0.5
_EXIT_SECONDS = 5.0
_MESSAGE_BYTES = 1 << 16
_PROGRESS = b"p"
_WITHDRAW = b"w"
_DAEMON = "the process that keeps the workers of this machine's ranks"


class NodeCluster:
    """A rank's hold on the cluster, which lasts as long as its process. This machine has `ranks`.

    With a `token` and a `membership`, the cluster is this machine's part of a service.
    """

    def __init__(self, run: str, executors: int | None, ranks: int, token: Token | None = None) -> None:
        name = hashlib.sha256(repr((os.getuid(), sys.executable, run, executors)).encode()).hexdigest()[:32]
        self._name = f"dataservice-node-{name}"
        self._executors = executors
        self._ranks = ranks
        self._token = token
        self.membership: Membership | None = None
        self._lock = threading.Lock()
        self._daemon: tuple[subprocess.Popen[bytes], last_error.ErrorFile] | None = None
        """The present daemon, if this rank has started it."""
        self._restarts = restarts.Restarts(time.monotonic)
        self.failure: restarts.ServerFailed | None = None
        """Why the cluster is no longer restarted."""
        self._hold: socket.socket | None = None
        self.address = ""
        os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        if self._hold is not None:
            self._hold.close()
            self._hold = None

    def note_progress(self) -> None:
        """The training loop has received elements since the last call."""
        with self._lock:
            self._restarts.note_progress()
            if self._hold is not None:
                with contextlib.suppress(OSError):
                    self._hold.send(_PROGRESS, linux.NO_SIGPIPE)

    def withdraw(self) -> None:
        """Lets go. The daemon ends with its last rank, whoever else reads from it."""
        with self._lock:
            if self._hold is not None:
                with contextlib.suppress(OSError):
                    self._hold.send(_WITHDRAW, linux.NO_SIGPIPE)
            self._let_go()

    def ensure(self) -> str:
        """Returns the dispatcher's address. That changes only if the node daemon was killed."""
        with self._lock:
            self._check_daemon()
            if self.failure is not None:
                raise restarts.ServerFailed(*self.failure.args)
            deadline = time.monotonic() + _START_SECONDS
            while self._hold is None:
                started = self._start_daemon()
                if self._join():
                    break
                if started:
                    raise Unavailable(f"{_DAEMON} did not start: it {self._daemon_end()[1]}")
                if time.monotonic() > deadline:
                    raise Unavailable(f"{_DAEMON} did not start within {_START_SECONDS:g} s")
            return self.address

    def _check_daemon(self) -> None:
        """Lets go of a node daemon that has ended, and sets `failure` if no other is to be started."""
        if self._hold is None:
            return
        try:
            message = self._hold.recv(_MESSAGE_BYTES)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        self._let_go()
        status, description = self._daemon_end()
        if message:
            self.failure = restarts.ServerFailed(message.decode(errors="replace"))
        elif not self._restarts.note_end(status):
            self.failure = restarts.given_up(_DAEMON, description)

    def _daemon_end(self) -> tuple[int, str]:
        """Returns the node daemon's status, and words that complete a sentence about it."""
        if self._daemon is None:
            return -signal.SIGKILL, "was started by another rank, which knows why it ended"
        process, error_file = self._daemon
        self._daemon = None
        try:
            status = process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            status = process.wait()
        return status, last_error.with_last_error(last_error.describe_status(status), error_file.text())

    def _start_daemon(self) -> bool:
        """The first rank to bind the name does. The others queue on the socket until the node daemon answers."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                linux.listen_privately(listener, self._name, 1024)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                return False
            path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
            settings = json.dumps([listener.fileno(), self._executors, self._ranks, self.membership])
            command = [sys.executable, "-m", __name__, settings]
            variables = {**os.environ, "PYTHONPATH": path}
            if self._token is not None:
                variables[HANDED_TOKEN_VARIABLE] = self._token.reveal()
            error_file = last_error.ErrorFile()
            with linux.unpinned(with_parent=True):
                process = error_file.start(command, [listener.fileno()], variables, cwd="/")
            self._daemon = process, error_file
            return True

    def _join(self) -> bool:
        hold = socket.socket(socket.AF_UNIX)
        hold.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):
            hold.connect(linux.private_socket_address(self._name))
            if linux.is_own_user(hold):
                with hold.makefile() as lines:
                    self.address = lines.readline().strip()
                if self.address:
                    hold.setblocking(False)
                    self._hold = hold
                    return True
        hold.close()
        time.sleep(0.01)  # its owner is just starting, or leaving
        return False


class _NodeDaemon:
    def __init__(self, cluster: EmbeddedCluster, listener: socket.socket, selector: selectors.BaseSelector) -> None:
        self._cluster = cluster
        self._listener = listener
        self._selector = selector
        self._ranks: set[socket.socket] = set()
        self._is_withdrawn = False

    def run(self) -> None:
        """Returns when the last rank has gone, or a server has been given up."""
        self._selector.register(self._listener, selectors.EVENT_READ, self._listener)
        while True:
            for key, _ in self._selector.select(_TEND_SECONDS):
                if key.data is self._listener:
                    self._admit()
                else:
                    self._hear(key.data)
            if not self._ranks and not self._serves_other_machines() and not self._selector.select(0):
                return
            try:
                self._cluster.revive()
            except restarts.ServerFailed as failure:
                for rank in self._ranks:
                    with contextlib.suppress(OSError):
                        rank.sendall(str(failure).encode(errors="backslashreplace"))
                return

    def _serves_other_machines(self) -> bool:
        return isinstance(self._cluster, MachinePart) and not self._is_withdrawn and self._cluster.is_in_use()

    def _admit(self) -> None:
        rank = self._listener.accept()[0]
        if not linux.is_own_user(rank):
            rank.close()
            return
        rank.setblocking(True)
        self._ranks.add(rank)
        self._selector.register(rank, selectors.EVENT_READ, rank)
        with contextlib.suppress(OSError):
            rank.sendall(f"{self._cluster.address}\n".encode())

    def _hear(self, rank: socket.socket) -> None:
        with contextlib.suppress(OSError):
            if message := rank.recv(_MESSAGE_BYTES):
                self._is_withdrawn |= _WITHDRAW in message
                self._cluster.note_progress()
                return
        self._ranks.remove(rank)
        self._selector.unregister(rank)
        rank.close()


def _main() -> None:
    descriptor, executors, ranks, membership = json.loads(sys.argv[1])
    listener = socket.socket(fileno=descriptor)
    listener.setblocking(True)  # the rank may have called socket.setdefaulttimeout()
    executors = executors or executor_count.for_machine(ranks)
    cluster = EmbeddedCluster(executors) if membership is None else MachinePart(executors, Membership(*membership))
    with cluster, listener, selectors.DefaultSelector() as selector:
        _NodeDaemon(cluster, listener, selector).run()


if __name__ == "__main__":
    last_error.run(_main)
