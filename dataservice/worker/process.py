"""Starts one executor, and carries its commands and results."""

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence

from dataservice import last_error
from dataservice._native.link import Link
from dataservice._protos.executor_pb2 import Command
from dataservice._protos.types_pb2 import Count
from dataservice.dataset.primitives import executor_hook
from dataservice.errors import DataServiceError
from dataservice.rpc.tokens import Token
from dataservice.wire.environment import HANDED_TOKEN_VARIABLE, for_executor
from dataservice.worker.crash_record import STACK_SIGNAL, CrashRecord
from dataservice.worker.outbox import Outbox
from dataservice.worker.pool import File

# By default glibc returns each large sample's memory to the system, and the next sample faults it in again.
_MALLOC = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_ONE_HASH_ORDER = {"PYTHONHASHSEED": "0"}  # or the order of a set would depend on which executor made it
_EXIT_SECONDS = 0.25


class ExecutorProcess:
    """It sees only the GPUs of `devices`."""

    def __init__(
        self, ran: Callable[[Count], None], ended: Callable[[str], None], token: Token, devices: list[str]
    ) -> None:
        self._ran, self._ended, self._token, self._devices = ran, ended, token, devices
        self._error_file = last_error.ErrorFile()
        self.pid, self._record = 0, CrashRecord()
        self._alive, self._reaping = False, threading.Lock()
        ours, self._theirs = socket.socketpair()
        self._link, self._outbox = Link(ours), Outbox("executor-commands")
        # The executor dies with the thread that started it, so this thread does that too.
        self._thread = threading.Thread(target=self._supervise, name="executor-results", daemon=True)
        self._thread.start()

    def send(self, command: Command, files: Sequence[File] = ()) -> None:
        data = command.SerializeToString()
        if not files and self._outbox.idle and self._link.send_at_once(data):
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

    @property
    def breadcrumb(self) -> int:
        return self._record.breadcrumb

    def request_stack(self) -> None:
        """`stack()` has it a moment later."""
        with self._reaping:
            if self._alive and self.breadcrumb != executor_hook.STARTING:  # until then, the signal would kill it
                self._record.rewind()
                os.kill(self.pid, STACK_SIGNAL)

    def stack(self) -> str:
        return self._record.stack()

    def error_text(self) -> str:
        return self._error_file.text()

    def join(self) -> None:
        self._thread.join()

    def _supervise(self) -> None:
        try:
            cause = self._run()
        except OSError as error:
            cause = f"could not be started ({error})"
        self.stop()
        self._outbox.close()
        self._ended(cause)
        self._record.close()

    def _run(self) -> str:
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
        self.pid, self._alive = process.pid, True
        with contextlib.suppress(DataServiceError):
            while True:
                self._ran(Count.FromString(self._link.receive()[0]))
        deadline = time.monotonic() + _EXIT_SECONDS
        while time.monotonic() < deadline and not os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            time.sleep(0.005)
        # It is not reaped yet, so the group is still its own: whatever user code started goes with it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        with self._reaping:
            self._alive = False
        return last_error.describe_status(process.wait())
