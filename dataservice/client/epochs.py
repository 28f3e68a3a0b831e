"""Turns a job's streams into the elements of one epoch."""

import contextlib
import logging
import time
from collections.abc import Generator
from dataclasses import dataclass

from dataservice.client.job import REPORT_SECONDS, Job
from dataservice.dataset.drive import Pieces, SkipLog
from dataservice.dataset.inline import checked, stage_pieces
from dataservice.dataset.inputs import Piece
from dataservice.dataset.plan import Plan
from dataservice.errors import DeadlineExceeded
from dataservice.reader.follow import Reading, follow
from dataservice.reader.links import Bell

logger = logging.getLogger("dataservice")

_RECHECK_SECONDS = 0.1


@dataclass(frozen=True)
class ReadOptions:
    parallel: bool
    ordered: bool
    prefetch_bytes: int | None
    timeout: float | None


class Waiter:
    """Waits for a job's news, reports a long wait, and raises at the timeout."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job, self._timeout = job, timeout
        self.bell = Bell()
        self._since: float | None = None
        self._report_at = 0.0

    def __enter__(self) -> "Waiter":
        self._job.links.bells.add(self.bell)
        return self

    def __exit__(self, *_: object) -> None:
        self._job.links.bells.discard(self.bell)

    def reset(self) -> None:
        self._since = None

    def wait(self, block: bool = True) -> None:
        failure, now = self._job.links.failure, time.monotonic()
        if failure is not None:
            raise type(failure)(*failure.args)
        if self._since is None:
            self._since, self._report_at = now, now + REPORT_SECONDS[1]
        left = _RECHECK_SECONDS if self._timeout is None else self._since + self._timeout - now
        if left <= 0:
            raise DeadlineExceeded(f"no element came within the timeout of {self._timeout:g} s: {self._cause()}")
        if now >= self._report_at and self._job.trouble is None:  # the job reports its own
            logger.warning("no element has come for %.0f s: %s", now - self._since, self._cause())
            self._report_at = now + REPORT_SECONDS[1]
        if block:
            self.bell.wait(min(left, _RECHECK_SECONDS))

    def _cause(self) -> str:
        trouble = self._job.trouble
        return trouble[1] if trouble else "the workers are connected, so a step is slow, stuck, or drops every element"

    def plan(self) -> Plan:
        while self._job.plan is None:
            self.wait()
        return self._job.plan


def _copy(plan: Plan, reading: Reading, epoch: int, copy: int, ordered: bool) -> Pieces:
    address = plan.address(epoch, copy)
    if plan.ends_in_client:  # its steps give other elements if theirs come in another order
        pieces = stage_pieces(
            plan.last, address, lambda source: follow(reading, source), reading.skips, reading.splits_ahead
        )
    else:
        pieces = follow(reading, address, ordered)
    return checked(pieces, address, reading.skips)


def _copies(plan: Plan, reading: Reading, epoch: int, ordered: bool) -> Pieces:
    """One copy of the epoch for each worker that the job has while it lasts, taken from in turn."""
    begun: set[int] = set()
    running: list[Pieces] = []
    try:
        while True:
            for copy in sorted({link.task.copy for link in reading.links.by_task.values()} - begun):
                begun.add(copy)
                running.append(_copy(plan, reading, epoch, copy, ordered))
            if begun and not running:
                return
            stalled = True
            for pieces in list(running):
                try:
                    piece = next(pieces)
                except StopIteration:
                    running.remove(pieces)
                    stalled = False
                    continue
                if piece is not None:
                    stalled = False
                    yield piece
            if stalled:
                yield None
    finally:
        for pieces in running:
            pieces.close()


def remote_pieces(job: Job, options: ReadOptions, epoch: int, skips: SkipLog) -> Generator[Piece, None, None]:
    with Waiter(job, options.timeout) as waiter:
        plan = waiter.plan()
        stages = len(plan.stages) - plan.ends_in_client
        share = stages * (max(1, len(job.links.by_task)) if options.parallel else 1)
        budget = 0 if options.prefetch_bytes is None else max(1, options.prefetch_bytes // share)
        reading = Reading(job.links, waiter.bell, skips, budget, options.parallel)
        if options.parallel:
            pieces = _copies(plan, reading, epoch, options.ordered)
        else:
            pieces = _copy(plan, reading, epoch, 0, options.ordered)
        with contextlib.closing(pieces):
            for piece in pieces:
                if piece is not None and piece.count:
                    yield piece
                    del piece
                    waiter.reset()
                else:
                    waiter.wait(block=piece is None)
