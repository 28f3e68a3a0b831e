"""Waits for a job's news, reports a long wait, and raises at the timeout."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from dataservice.client.job import Job
from dataservice.client.read.driver import EpochReaders
from dataservice.errors import DeadlineExceeded
from dataservice.wait_reports import REPEAT_SECONDS, time_stood_still

logger = logging.getLogger("dataservice")

_RECHECK_SECONDS = 0.05
_STUCK_SECONDS = 10.0
_LISTED_STUCK = 3

Value = TypeVar("Value")


class Waiter:
    """For one epoch, whose readers it owns."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job = job
        self._timeout = timeout
        self.readers = EpochReaders(job.links, job.meter, time.monotonic)
        self.stuck_seconds = _STUCK_SECONDS if timeout is None else min(_STUCK_SECONDS, timeout / 4)
        self._latest_stuck: list[str] = []
        self._since: float | None = None
        self._report_at = 0.0
        self._stuck_report_at = 0.0
        job.links.wakeups.add(self.readers.wakeup)

    def close(self) -> None:
        self._job.links.wakeups.discard(self.readers.wakeup)

    def reset(self) -> None:
        """Elements have come."""
        self._since = None

    def wait(self, block: bool = True) -> None:
        """Waits a moment. Without `block`, it only checks the time and the job."""
        failure = self._job.links.failure
        if failure is not None:
            raise type(failure)(*failure.args)
        now = time.monotonic()
        if self._since is None:
            self._since = now
            self._report_at = now + REPEAT_SECONDS
            self._stuck_report_at = now
            self._latest_stuck = []
        if self.readers.stuck:
            self._hear_of_stuck(now)
        left = _RECHECK_SECONDS if self._timeout is None else self._since + self._timeout - now
        if left <= 0:
            raise DeadlineExceeded(f"no element came within the timeout of {self._timeout:g} s: {self._cause()}")
        if now >= self._report_at and self._job.trouble is None:  # the job reports its own
            logger.warning("no element has come for %.0f s: %s", now - self._since, self._cause())
            self._report_at = now + REPEAT_SECONDS
        if block:
            self.readers.flush_acks()
            self.readers.wakeup.wait(min(left, _RECHECK_SECONDS))
            lost = time_stood_still(_RECHECK_SECONDS, time.monotonic() - now)
            if lost and self._since is not None:
                self._since += lost
                self._report_at += lost

    def _hear_of_stuck(self, now: float) -> None:
        stuck = self.readers.stuck
        self._latest_stuck = list(stuck)[:_LISTED_STUCK]
        all_are_in_setup = all(stuck.values())
        if now >= self._stuck_report_at and not all_are_in_setup:
            logger.warning("a sample is stuck or slow: %s", "\n".join(self._latest_stuck))
            self._stuck_report_at = now + REPEAT_SECONDS
            self._report_at = now + 2 * REPEAT_SECONDS
        stuck.clear()

    def _cause(self) -> str:
        if self._latest_stuck:
            return "a step is stuck or slow: " + "\n".join(self._latest_stuck)
        trouble = self._job.trouble
        if trouble is not None:
            return trouble.cause
        on_gpus = self._job.plan is not None and any(stage.gpus for stage in self._job.plan.stages)
        lack = "none has the GPUs that a step needs, or " if on_gpus else ""
        return f"the workers are connected, so {lack}a step is slow, stuck, or drops every element"

    def until(self, known: Callable[[], Value | None]) -> Value:
        while (value := known()) is None:
            self.wait()
        return value
