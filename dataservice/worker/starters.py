"""A worker's starters: the new processes that its templates are forked from."""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
from typing import NamedTuple

from dataservice import last_error, linux
from dataservice._native.link import Link
from dataservice._protos.executor_pb2 import Command
from dataservice.errors import DataServiceError
from dataservice.executor import fork_server
from dataservice.rpc.tokens import Token
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE, for_executor

_ONE_HASH_ORDER = {"PYTHONHASHSEED": "0"}  # or the order of a set would depend on which executor made it
_IDLE_SECONDS = 60.0
_MAX_IDLE = 2
_EXIT_SECONDS = 1.0


class Kind(NamedTuple):
    """What the tasks that share a starter have in common."""

    environment: str = ""
    libraries: tuple[str, ...] = ()
    flags: tuple[str, ...] = ()
    gpus: tuple[str, ...] = ()

    @classmethod
    def of(cls, load: Command.Load, gpus: list[str]) -> "Kind":
        """A starter without libraries has taken nothing from a program, so it can serve any."""
        environment = load.dataset.environment
        libraries = tuple(environment.libraries)
        return cls(environment.key if libraries else "", libraries, tuple(environment.flags), tuple(gpus))


class Starter:
    """It ends when its lifeline is closed, and so also with the worker."""

    def __init__(self, kind: Kind, token: Token) -> None:
        self.users = 0
        self.idle_since = 0.0
        self._error_file = last_error.ErrorFile()
        self.name, listener = fork_server.listen()
        ours, theirs = socket.socketpair()
        self._lifeline = Link(ours)
        self._is_told = threading.Lock()
        descriptors = listener.fileno(), theirs.fileno()
        variables = _ONE_HASH_ORDER | for_executor(os.environ, ",".join(kind.gpus))
        with listener, theirs:
            self._process = self._error_file.start(
                [sys.executable, *kind.flags, "-m", "dataservice.executor", *map(str, descriptors)],
                descriptors,
                variables | {HANDED_TOKEN_VARIABLE: token.reveal()},
            )

    def prepare_for(self, load: Command) -> None:
        """The first task says which libraries to import."""
        if self._is_told.acquire(blocking=False):
            with contextlib.suppress(DataServiceError):  # it has died, which the first fork shows
                self._lifeline.send(load.SerializeToString())

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def describe_end(self) -> tuple[str, str] | None:
        """After a fork has failed: how the starter ended, and its last error. None if it is still running."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return last_error.describe_status(self._process.wait(_EXIT_SECONDS)), self._error_file.text()
        return None

    def stop(self) -> None:
        self._lifeline.close()
        if self.users:  # it kills its children's process groups, if it is not busy with an import
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
        self._process.kill()
        self._process.wait()
        linux.clean_up_after_processes()


def start_early(token: Token) -> Starter | None:
    """A starter that is ready before the first task. If it fails, that task tries again, and reports it."""
    with contextlib.suppress(OSError):
        return Starter(Kind(), token)
    return None


class Starters:
    """Any thread may call it."""

    def __init__(self, token: Token, unused: Starter | None) -> None:
        self._token = token
        self._lock = threading.Lock()
        self._by_kind: dict[Kind, Starter] = {}
        self._unused = unused

    def acquire(self, load: Command, gpus: list[str]) -> Starter:
        kind = Kind.of(load.load, gpus)
        with self._lock:
            starter = self._by_kind.get(kind)
            if starter is None or not starter.is_running:
                starter = self._by_kind[kind] = self._take_unused(kind) or Starter(kind, self._token)
            starter.users += 1
        starter.prepare_for(load)
        return starter

    def _take_unused(self, kind: Kind) -> Starter | None:
        if kind.flags or kind.gpus:
            return None
        starter = self._unused
        self._unused = None
        return starter

    def release(self, starter: Starter) -> None:
        with self._lock:
            starter.users -= 1
            starter.idle_since = time.monotonic()

    def stop_idle(self) -> None:
        """The one that was used last stays, for the next loader."""
        with self._lock:
            idle = [(starter.idle_since, kind) for kind, starter in self._by_kind.items() if not starter.users]
            idle.sort(reverse=True)
            oldest_kept = time.monotonic() - _IDLE_SECONDS
            ending = [
                self._by_kind.pop(kind)
                for rank, (since, kind) in enumerate(idle)
                if rank > _MAX_IDLE or (rank > 0 and since < oldest_kept)
            ]
        for starter in ending:
            starter.stop()

    def stop(self) -> None:
        with self._lock:
            ending = [*self._by_kind.values(), *filter(None, [self._unused])]
            self._by_kind.clear()
            self._unused = None
        for starter in ending:
            starter.stop()
