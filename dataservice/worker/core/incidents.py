"""Keeps what the dispatcher is to hear about executors that are stuck or have crashed."""

import collections
import math
from collections.abc import Iterable
from dataclasses import dataclass

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.primitives import executor_hook
from dataservice.wire.secret_parts import without_secrets
from dataservice.wire.text import shortened
from dataservice.worker.core import commands, crashes
from dataservice.worker.core.commands import Commands, ExecutorId
from dataservice.worker.core.pool import Executor

STUCK_SECONDS = 5.0
"""At one sample."""

_STUCK_IN_SETUP_SECONDS = 30.0
_STACK_AGAIN_SECONDS = 60.0
_LISTED_STUCK = 8
_KEPT_CRASHES = 16
_MAX_TEXT = 2000


@dataclass(eq=False)
class _Stall:
    """One executor's stay at one sample."""

    since: float
    requested_at: float = -math.inf
    """When its stack was last asked for. The next tick has it read."""
    is_being_read: bool = False
    stack: str | None = None


class Incidents:
    def __init__(self, queue: Commands) -> None:
        self._queue = queue
        self._stalls: dict[ExecutorId, tuple[Executor, _Stall]] = {}
        self._crashes: collections.deque[tuple[float, pb.Crash]] = collections.deque(maxlen=_KEPT_CRASHES)
        """Those that no dispatcher has confirmed, each with its time."""
        self._crash_count = 0

    # Stuck executors

    def tick(self, executors: Iterable[Executor], now: float) -> None:
        former = self._stalls
        self._stalls = {}
        for executor in executors:
            if not _is_stuck(executor, now):
                continue
            _, stall = former.get(executor.number, (None, None))
            if stall is None or stall.since != executor.sample_since:
                stall = _Stall(
                    executor.sample_since,
                )
            self._stalls[executor.number] = executor, stall
            if now >= stall.requested_at + _STACK_AGAIN_SECONDS:
                stall.requested_at = now
                stall.is_being_read = False
                self._queue.append(commands.RequestStack(executor.number))
            elif not stall.is_being_read:
                stall.is_being_read = True
                self._queue.append(commands.ReadStack(executor.number))

    def stack_read(self, number: ExecutorId, stack: str) -> None:
        if number in self._stalls:
            executor, stall = self._stalls[number]
            stall.stack = _safe(stack, executor) or stall.stack or ""

    def add_stuck(self, load: pb.WorkerLoad, now: float) -> None:
        stuck = [pair for pair in self._stalls.values() if pair[1].stack is not None and _is_stuck(pair[0], now)]
        load.stuck_count = len(stuck)
        for executor, stall in sorted(stuck, key=lambda pair: pair[1].since)[:_LISTED_STUCK]:
            load.stuck.add(
                job_id=executor.pool.task.definition.job_id,
                place=crashes.place(executor.runs[0], executor.sample),
                seconds=now - stall.since,
                stack=stall.stack,
            )

    # Crashes

    def executor_ended(self, executor: Executor, death: crashes.Death, now: float) -> None:
        """Call it while the executor still has its runs."""
        self._stalls.pop(executor.number, None)
        task = executor.pool.task
        # A program ends the executors that it has forked when it no longer needs them.
        may_be_released = bool(task.description.dataset.template) and not executor.runs
        if executor.is_stopping or may_be_released:
            return
        place = crashes.place(executor.runs[0], death.sample) if executor.runs else "while it was idle"
        self._crash_count += 1
        crash = pb.Crash(
            number=self._crash_count,
            job_id=task.definition.job_id,
            cause=_safe(f"{death.cause} {place}", executor),
            detail=_safe("\n".join(filter(None, (death.stack, death.error_text))), executor),
        )
        self._crashes.append((now, crash))

    def unconfirmed_crashes(self, now: float) -> list[pb.Crash]:
        for time, crash in self._crashes:
            crash.age_seconds = now - time
        return [crash for _, crash in self._crashes]

    def confirm_crashes(self, last_number: int) -> None:
        while self._crashes and self._crashes[0][1].number <= last_number:
            self._crashes.popleft()


def _is_stuck(executor: Executor, now: float) -> bool:
    if not executor.runs or not crashes.is_in_user_code(executor.sample):
        return False
    limit = _STUCK_IN_SETUP_SECONDS if executor.sample == executor_hook.IN_SETUP else STUCK_SECONDS
    return now - max(executor.sample_since, executor.began_at) >= limit


def _safe(text: str, executor: Executor) -> str:
    return shortened(without_secrets(text, executor.pool.task.description.secrets), _MAX_TEXT) if text else ""
