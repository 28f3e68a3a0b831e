"""A worker's handle on the template of one pool, from which it gets that pool's executors."""

import contextlib
import socket
import threading
from collections.abc import Sequence
from typing import Protocol

from dataservice import linux
from dataservice._native.link import Link
from dataservice._protos.executor_pb2 import Command
from dataservice.errors import DataServiceError
from dataservice.executor import fork_server
from dataservice.executor.crash_record import CrashRecord
from dataservice.executor.pickled_template import TEMPLATE
from dataservice.executor.serve import EXECUTOR
from dataservice.worker.starters import Starter, Starters


class File(Protocol):
    @property
    def descriptor(self) -> int: ...


class StartFailed(Exception):
    """Its arguments complete a sentence about the executor, and give the last error of the process that failed."""


class Template(Protocol):
    def fork(self, descriptors: Sequence[int]) -> fork_server.Child:
        """Waits for the new executor. Several threads may call it at once."""

    def loading_record(self) -> CrashRecord | None:
        """That of the template, while it is loading the dataset."""

    def close(self) -> None:
        """Does not wait."""


class ForkedProgram:
    """The training program has made this template, and ends it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def fork(self, descriptors: Sequence[int]) -> fork_server.Child:
        try:
            return fork_server.Child(self._name, EXECUTOR, descriptors)
        except ConnectionError:
            raise StartFailed("could not be started, because the loader's fork of the program was killed", "") from None

    def loading_record(self) -> None:
        return None

    def close(self) -> None:
        pass


class _TemplateProcess:
    def __init__(self, starter: Starter, load: Command, files: Sequence[File]) -> None:
        self.record = CrashRecord()
        self.has_forked = False
        self.name, listener = fork_server.listen()
        ours, theirs = socket.socketpair()
        self._lifeline = Link(ours)
        with listener, theirs:
            descriptors = [theirs.fileno(), self.record.descriptor, listener.fileno()]
            self._child = fork_server.Child(starter.name, TEMPLATE, descriptors)
        self.record.pid = self._child.pid
        with contextlib.suppress(DataServiceError):  # it has died, which the first fork shows
            self._lifeline.send(load.SerializeToString())
            for file in files:
                self._lifeline.send_descriptor(file.descriptor)

    def close(self) -> None:
        """A template that has forked ends with its executors. One that is still loading is killed."""
        self.record.pid = 0
        self._lifeline.close()
        if not self.has_forked:
            self._child.kill()
        threading.Thread(target=self._child.wait, name="template-end", daemon=True).start()


class PickledDataset:
    """Makes a template when the first executor is wanted, and another if that one is killed."""

    def __init__(self, starters: Starters, load: Command, files: Sequence[File], gpus: list[str]) -> None:
        self._starters = starters
        self._load = load
        self._files = files
        self._gpus = gpus
        self._uses_template = linux.IS_LINUX and not gpus
        """Otherwise the starter forks the executors, and each loads the dataset."""
        self._starter: Starter | None = None
        self._process: _TemplateProcess | None = None
        self._is_closed = False
        self._starting = threading.Lock()
        """Held while a process is started, which may take long."""
        self._lock = threading.Lock()

    def fork(self, descriptors: Sequence[int]) -> fork_server.Child:
        while True:
            starter, process = self._servers()
            try:
                child = fork_server.Child((process or starter).name, EXECUTOR, descriptors)
            except ConnectionError as error:
                if process is None:
                    raise _failure_of(starter, error) from None
                self._note_end(process)
            else:
                if process is not None:
                    process.has_forked = True
                return child

    def _servers(self) -> tuple[Starter, _TemplateProcess | None]:
        with self._starting:
            if self._is_closed:
                raise StartFailed("was not started, because its task has ended", "")
            starter = self._starter
            process = self._process
            if starter is not None and not starter.is_running:
                self._let_go()
                starter = process = None
            try:
                if starter is None:
                    starter = self._starter = self._starters.acquire(self._load, self._gpus)
                if process is None and self._uses_template:
                    process = self._process = _TemplateProcess(starter, self._load, self._files)
            except ConnectionError as error:
                raise _failure_of(starter, error) from None
            finally:
                if self._is_closed:
                    self._let_go()
            return starter, process

    def _note_end(self, process: _TemplateProcess) -> None:
        with self._lock:
            if self._process is process:
                self._process = None
                self._uses_template = process.has_forked
                process.close()

    def loading_record(self) -> CrashRecord | None:
        process = self._process
        return None if process is None or process.has_forked else process.record

    def _let_go(self) -> None:
        with self._lock:
            if self._process is not None:
                self._process.close()
                self._process = None
            if self._starter is not None:
                self._starters.release(self._starter)
                self._starter = None

    def close(self) -> None:
        self._is_closed = True
        self._let_go()


def _failure_of(starter: Starter | None, error: OSError) -> StartFailed:
    end = None if starter is None else starter.describe_end()
    return StartFailed(*(end or (f"could not be started ({error})", "")))
