"""Waits for a job's news, reports a long wait, and raises at the timeout."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from dataservice.client.job import Job
from dataservice.errors import DeadlineExceeded
from dataservice.reader.follow import Followers
from dataservice.reader.holding import Holding
from dataservice.reader.links import Bell
from dataservice.wait_reports import REPEAT_SECONDS

logger = logging.getLogger("dataservice")

_RECHECK_SECONDS = 0.05
_STUCK_SECONDS = 10.0
_LISTED_STUCK = 3

Value = TypeVar("Value")


class Waiter:
    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job, self._timeout = job, timeout
        self.bell, self.followers = Bell(), Followers()
        self.stuck_seconds = min(_STUCK_SECONDS, (timeout or _STUCK_SECONDS * 4) / 4)
        self.stuck: dict[str, bool] = {}
        """Filled by the readers: where executors are, and whether that is in setup()."""
        self.holding: Holding | None = None
        """Where the client claims splits."""
        self._latest_stuck: list[str] = []
        self._since: float | None = None
        self._report_at = self._stuck_report_at = 0.0
        job.links.bells.add(self.bell)

    def close(self) -> None:
        self._job.links.bells.discard(self.bell)

    def reset(self) -> None:
        self._since = None

    def wait(self, block: bool = True) -> None:
        failure, now = self._job.links.failure, time.monotonic()
        if failure is not None:
            raise type(failure)(*failure.args)
        if self._since is None:
            self._since, self._report_at, self._stuck_report_at = now, now + REPEAT_SECONDS, now
            self._latest_stuck = []
        if self.stuck:
            self._hear_of_stuck(now)
        left = _RECHECK_SECONDS if self._timeout is None else self._since + self._timeout - now
        if left <= 0:
            raise DeadlineExceeded(f"no element came within the timeout of {self._timeout:g} s: {self._cause()}")
        if now >= self._report_at and self._job.trouble is None:  # the job reports its own
            logger.warning("no element has come for %.0f s: %s", now - self._since, self._cause())
            self._report_at = now + REPEAT_SECONDS
        if block:
            self.followers.flush()
            self.bell.wait(min(left, _RECHECK_SECONDS))

    def _hear_of_stuck(self, now: float) -> None:
        self._latest_stuck = list(self.stuck)[:_LISTED_STUCK]
        if now >= self._stuck_report_at and not all(self.stuck.values()):
            logger.warning("a sample is stuck or slow: %s", "\n".join(self._latest_stuck))
            self._stuck_report_at, self._report_at = now + REPEAT_SECONDS, now + 2 * REPEAT_SECONDS
        self.stuck.clear()

    def _cause(self) -> str:
        if self._latest_stuck:
            return "a step is stuck or slow: " + "\n".join(self._latest_stuck)
        trouble = self._job.trouble
        if trouble is not None:
            return trouble[1]
        on_gpus = self._job.plan is not None and any(stage.gpus for stage in self._job.plan.stages)
        lack = "none has the GPUs that a step needs, or " * on_gpus
        return f"the workers are connected, so {lack}a step is slow, stuck, or drops every element"

    def until(self, known: Callable[[], Value | None]) -> Value:
        while (value := known()) is None:
            self.wait()
        return value
