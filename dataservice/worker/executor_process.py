"""Starts one executor, and carries its commands and results."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Protocol

from dataservice import last_error
from dataservice._native.link import Link
from dataservice._protos.executor_pb2 import Command
from dataservice._protos.types_pb2 import Count
from dataservice.dataset.primitives import executor_hook
from dataservice.errors import DataServiceError
from dataservice.rpc.tokens import Token
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE, for_executor
from dataservice.worker.core.crashes import Death
from dataservice.worker.crash_record import STACK_SIGNAL, CrashRecord
from dataservice.worker.outbox import Outbox

# By default glibc returns each large sample's memory to the system, and the next sample faults it in again.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_ONE_HASH_ORDER = {"PYTHONHASHSEED": "0"}  # or the order of a set would depend on which executor made it
_EXIT_SECONDS = 0.25


class File(Protocol):
    @property
    def descriptor(self) -> int: ...


class ExecutorProcess:
    """The executor sees only the GPUs of `devices`. One thread calls `run`. No other method waits."""

    def __init__(self, token: Token, devices: list[str]) -> None:
        self.pid = 0
        self._token = token
        self._devices = devices
        self._error_file = last_error.ErrorFile()
        self._record = CrashRecord()
        self._has_ended = False
        self._ending = threading.Lock()
        """Whoever holds it may use the crash record and the process id, unless the executor has ended."""
        ours, self._theirs = socket.socketpair()
        self._link = Link(ours)
        self._outbox = Outbox("executor-commands")

    def send(self, command: Command, files: Sequence[File] = ()) -> None:
        """The descriptors of the files follow the command."""
        data = command.SerializeToString()
        if not files and self._outbox.is_idle and self._link.send_at_once(data):
            return

        def send() -> None:
            try:
                self._link.send(data)
                for file in files:
                    self._link.send_descriptor(file.descriptor)
            except DataServiceError:
                self.stop()

        self._outbox.put(send)

    def stop(self) -> None:
        self._link.close()

    def current_sample(self) -> int:
        with self._ending:
            return executor_hook.STARTING if self._has_ended else self._record.current_sample

    def request_stack(self) -> None:
        """`stack()` has it a moment later."""
        with self._ending:
            # While it is starting, the signal would kill it.
            if self.pid and not self._has_ended and self._record.current_sample != executor_hook.STARTING:
                self._record.rewind()
                os.kill(self.pid, STACK_SIGNAL)

    def stack(self) -> str:
        with self._ending:
            return "" if self._has_ended else self._record.stack()

    def run(self, on_result: Callable[[Count], None]) -> Death:
        """Starts the process, and returns when it has ended. The executor dies with the thread that started it."""
        try:
            cause = self._start_and_receive(on_result)
        except OSError as error:
            cause = f"could not be started ({error})"
        self._note_end()
        self.stop()
        self._outbox.close()
        with contextlib.closing(self._record):
            return Death(cause, self._record.current_sample, self._record.stack(), self._error_file.text())

    def _note_end(self) -> None:
        with self._ending:
            self._has_ended = True

    def _start_and_receive(self, on_result: Callable[[Count], None]) -> str:
        descriptors = self._record.descriptor, self._theirs.fileno()
        with self._theirs:
            process = self._error_file.start(
                [sys.executable, "-m", "dataservice.worker.executor", *map(str, descriptors)],
                descriptors,
                {
                    **_MALLOC,
                    **_ONE_HASH_ORDER,
                    **for_executor(os.environ, ",".join(self._devices)),
                    HANDED_TOKEN_VARIABLE: self._token.reveal(),
                },
            )
        self.pid = process.pid
        with contextlib.suppress(DataServiceError):
            while True:
                on_result(Count.FromString(self._link.receive()[0]))
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline and not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.005)
        # It is not reaped yet, so the group is still its own: whatever user code started goes with it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._note_end()
        return last_error.describe_status(process.wait())
