"""Tells a reader that has waited for long at which samples the executors are, with their stacks."""

from dataclasses import dataclass

from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives import executor_hook
from dataservice.wire.text import valid_text
from dataservice.worker.core import commands, crashes
from dataservice.worker.core.commands import Commands, ExecutorId
from dataservice.worker.core.pool import Pool
from dataservice.worker.core.readers import Reader

_STACK_SECONDS = 0.05  # for an executor to write its stack
_MAX_REPORT = 8000


@dataclass(eq=False)
class _Report:
    """It waits for its executor's stack."""

    reader: Reader
    response: GetElementResponse
    executor: ExecutorId
    requested_at: float
    is_being_read: bool = False


class StuckReports:
    def __init__(self, worker_address: str, queue: Commands) -> None:
        self._worker_address = worker_address
        self._queue = queue
        self._pending: list[_Report] = []

    def request(self, reader: Reader, request: GetElementRequest, pool: Pool, now: float) -> None:
        """Reports each executor that has been at one sample for half of the reader's wait."""
        for executor in pool.executors:
            seconds = now - executor.sample_since
            if not executor.runs or not crashes.is_in_user_code(executor.sample):
                continue
            run = executor.runs[0]
            if seconds < request.awaited.seconds / 2 or run.abandoned_at is not None or run.session.is_closed:
                continue
            whose = "" if run.session.task.id == request.task_id else ", for another job"
            response = GetElementResponse(
                task_id=request.task_id,
                session=request.session,
                stuck=f"an executor of the worker at {self._worker_address} has spent {seconds:.1f} s "
                f"{crashes.place(run, executor.sample)}{whose}",
                in_setup=executor.sample == executor_hook.IN_SETUP,
            )
            self._queue.append(commands.RequestStack(executor.number))
            self._pending.append(_Report(reader, response, executor.number, now))

    def tick(self, now: float) -> None:
        for report in self._pending:
            if not report.is_being_read and now - report.requested_at > _STACK_SECONDS:
                report.is_being_read = True
                self._queue.append(commands.ReadStack(report.executor))

    def stack_read(self, executor: ExecutorId, stack: str) -> None:
        for report in [one for one in self._pending if one.executor == executor and (stack or one.is_being_read)]:
            self._pending.remove(report)
            report.response.stuck = valid_text(crashes.with_stack(report.response.stuck, stack), _MAX_REPORT)
            report.reader.tell(report.response)

    def executor_ended(self, executor: ExecutorId) -> None:
        self._pending = [report for report in self._pending if report.executor != executor]
