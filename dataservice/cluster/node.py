"""One cluster for all the ranks of a run on this machine. A keeper process holds it until the last rank has gone."""

import contextlib
import errno
import hashlib
import os
import selectors
import socket
import subprocess
import sys
import threading
import time

from dataservice import linux
from dataservice.cluster.local import EmbeddedCluster, revive
from dataservice.errors import Unavailable

_START_SECONDS = 120.0
_TEND_SECONDS = 0.5


class NodeCluster:
    """A rank's hold on the cluster, which lasts as long as its process."""

    def __init__(self, run: str, executors: int | None) -> None:
        name = hashlib.sha256(repr((os.getuid(), sys.executable, run, executors)).encode()).hexdigest()[:32]
        self._name, self._executors = linux.local_socket_address(f"dataservice-node-{name}") or "", executors
        self._lock = threading.Lock()
        self._keeper: subprocess.Popen[bytes] | None = None
        self._hold: socket.socket | None = None
        self.address = ""
        os.register_at_fork(after_in_child=self._let_go)

    def _let_go(self) -> None:
        if self._hold is not None:
            self._hold.close()
            self._hold = None

    def _is_held(self) -> bool:
        try:
            return self._hold is not None and self._hold.recv(1, socket.MSG_DONTWAIT) != b""
        except OSError as error:
            return isinstance(error, BlockingIOError)

    def ensure(self) -> str:
        """Returns the dispatcher's address. That changes only if the keeper was killed."""
        with self._lock:
            deadline = time.monotonic() + _START_SECONDS
            while not self._is_held():
                self._let_go()
                started = self._start_keeper()
                if not self._join() and (started or time.monotonic() > deadline):
                    raise Unavailable("the workers for this machine's ranks did not start. See standard error")
            return self.address

    def _start_keeper(self) -> bool:
        """The first rank to bind the name does. The others queue on the socket until the keeper answers."""
        with socket.socket(socket.AF_UNIX) as listener:
            try:
                listener.bind(self._name)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
                return False
            listener.listen(1024)
            if self._keeper is not None:
                self._keeper.poll()
            path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if isinstance(entry, str))
            with linux.unpinned(with_parent=True):
                self._keeper = subprocess.Popen(
                    [sys.executable, "-m", __name__, str(listener.fileno()), str(self._executors or 0)],
                    stdin=subprocess.DEVNULL,
                    pass_fds=[listener.fileno()],
                    cwd="/",
                    env={**os.environ, "PYTHONPATH": path},
                    start_new_session=True,
                )
            return True

    def _join(self) -> bool:
        hold = socket.socket(socket.AF_UNIX)
        hold.settimeout(_START_SECONDS)
        with contextlib.suppress(OSError):
            hold.connect(self._name)
            if linux.is_own_user(hold):
                with hold.makefile() as lines:
                    self.address = lines.readline().strip()
                if self.address:
                    hold.settimeout(None)
                    self._hold = hold
                    return True
        hold.close()
        time.sleep(0.01)  # its owner is just starting, or leaving
        return False


def _keep(listener: socket.socket, executors: int | None) -> None:
    with EmbeddedCluster(executors) as cluster, listener, selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while True:
            for key, _ in selector.select(_TEND_SECONDS):
                if key.fileobj is not listener:
                    selector.unregister(key.fileobj)
                    key.data.close()
                    continue
                rank = listener.accept()[0]
                selector.register(rank, selectors.EVENT_READ, rank)
                with contextlib.suppress(OSError):
                    rank.sendall(f"{cluster.address * linux.is_own_user(rank)}\n".encode())
            if len(selector.get_map()) == 1 and not selector.select(0):
                return
            revive(cluster)


if __name__ == "__main__":
    _keep(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]) or None)
