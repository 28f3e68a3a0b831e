"""Tells a reader that has waited for long at which samples the executors are, with their stacks."""

from typing import NamedTuple

from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives import executor_hook
from dataservice.wire.messages import valid_text
from dataservice.worker import blame
from dataservice.worker.pool import Executor, Pool, Process
from dataservice.worker.session import Reader

_STACK_SECONDS = 0.05  # for an executor to write its stack
_MAX_REPORT = 8000


class _Inquiry(NamedTuple):
    reader: Reader
    response: GetElementResponse
    executor: Executor
    process: Process
    at: float


class Inquiries:
    def __init__(self, address: str) -> None:
        self._address = address
        self._open: list[_Inquiry] = []

    def ask(self, reader: Reader, request: GetElementRequest, pool: Pool, now: float) -> None:
        """Of each executor that has been at one sample for half of the reader's wait."""
        for executor in pool.executors:
            (crumb, since), process = executor.crumb, executor.process
            if process is None or not executor.runs or crumb in (executor_hook.STARTING, executor_hook.FETCHING):
                continue
            run = executor.runs[0]
            if now - since < request.awaited.seconds / 2 or run.void_at is not None or run.session.closed:
                continue
            whose = "" if run.session.task.id == request.task_id else ", for another job"
            response = GetElementResponse(
                task_id=request.task_id,
                session=request.session,
                stuck=f"an executor of the worker at {self._address} has spent {now - since:.1f} s "
                f"{blame.place(run, crumb)}{whose}",
                in_setup=crumb == executor_hook.IN_SETUP,
            )
            process.request_stack()
            self._open.append(_Inquiry(reader, response, executor, process, now))

    def answer(self, now: float) -> None:
        while self._open and now - self._open[0].at > _STACK_SECONDS:
            reader, response, executor, process, _ = self._open.pop(0)
            if executor.process is process:
                response.stuck = valid_text(blame.with_stack(response.stuck, process.stack()), _MAX_REPORT)
                reader.tell(response)
