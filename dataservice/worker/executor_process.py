"""Starts one executor, and carries its commands and results."""

import contextlib
import socket
from collections.abc import Callable, Sequence

from dataservice import last_error
from dataservice._native.link import Link
from dataservice._protos.executor_pb2 import Command
from dataservice.errors import DataServiceError
from dataservice.executor.crash_record import CrashRecord
from dataservice.worker.core.crashes import Death
from dataservice.worker.outbox import Outbox
from dataservice.worker.templates import File, StartFailed, Template

_EXIT_SECONDS = 0.25


class ExecutorProcess:
    """One thread calls `run`. No other method waits."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._record = CrashRecord()
        ours, self._theirs = socket.socketpair()
        self._link = Link(ours)
        self._outbox = Outbox("executor-commands")
        self._kill: Callable[[], None] | None = None
        self._cause_of_kill = ""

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

    def kill(self, cause: str) -> None:
        """`cause` completes a sentence about the executor."""
        if self._kill is not None and self.pid:
            self._cause_of_kill = cause
            self._kill()

    @property
    def pid(self) -> int:
        """0 unless it is running."""
        return self._record.pid

    @property
    def record(self) -> CrashRecord:
        """Says where it is. Until it is forked, it waits wherever its template is."""
        return self._record if self.pid else self._template.loading_record() or self._record

    def run(self, receive_result: Callable[[Link], None]) -> Death:
        """Starts the process, and calls the function again and again until the process has ended."""
        try:
            cause, error_text = self._start_and_receive(receive_result)
        except StartFailed as failure:
            cause, error_text = failure.args
        except (OSError, DataServiceError) as error:
            cause = f"could not be started ({error})"
            error_text = ""
        self.stop()
        self._outbox.close()
        return Death(cause, self._record.current_sample, self._record.stack(), error_text)

    def _start_and_receive(self, receive_result: Callable[[Link], None]) -> tuple[str, str]:
        with self._theirs:
            error_file = last_error.ErrorFile()
            child = self._template.fork([self._theirs.fileno(), self._record.descriptor, error_file.descriptor])
        self._kill = child.kill
        self._record.pid = child.pid
        with contextlib.suppress(DataServiceError):
            while True:
                receive_result(self._link)
        self._record.pid = 0
        if not child.has_ended(within_seconds=_EXIT_SECONDS):
            child.kill()
        status = child.wait()
        return self._cause_of_kill or last_error.describe_status(status), error_file.text()
