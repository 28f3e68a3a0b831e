"""Counts how long a training loop runs and waits, and what it receives."""

import contextlib
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol, TypeVar

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.errors import Cancelled

_MAX_ERROR_TEXT = 50_000

Value = TypeVar("Value")


class _Timer:
    """Runs while anything has started it and not stopped it."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._state = 0, 0.0, 0.0
        """Its users, the seconds before they came, and when that was. One value, for the threads that read it."""

    def change(self, users: int) -> None:
        self._state = max(0, self._state[0] + users), self.seconds, self._clock()

    @property
    def stopped_for(self) -> float | None:
        users, _, since = self._state
        return None if users else self._clock() - since

    @property
    def seconds(self) -> float:
        users, before, since = self._state
        return before + (self._clock() - since if users else 0)


class Progress(Protocol):
    """One run through an epoch."""

    position: int
    finished: bool

    @property
    def number(self) -> int: ...
    @property
    def rounds(self) -> int: ...
    @property
    def is_over(self) -> bool: ...


def _place_of(run: Progress) -> tuple[int, int, bool]:
    return run.number, run.position, run.finished or run.is_over


class Interruption(NamedTuple):
    """A time in which the loop or the workers stood still, for a reason that has nothing to do with the pipeline."""

    name: str
    """Such as "the dispatcher's outage"."""
    usage: pb.Usage
    """The loop's, when it ended."""


class Meter:
    """The loop writes, and any thread may read."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._running = _Timer(clock)
        self._waiting = _Timer(clock)
        self.bytes = self._network_bytes = 0
        self._runs: tuple[int, tuple[Progress, ...]] = 0, ()
        """The elements of the runs that have ended, and the others."""
        self._place = 0, 0, False
        self.startup_seconds: float | None = None
        """The wait for the very first element."""
        self.is_budgeted = False
        self.error = ""
        """What ended the latest run, if that was an error. It may hold secrets."""
        self.interruption: Interruption | None = None
        """The latest one that has ended."""
        self.outage = ""
        """Why the dispatcher is out of reach, while it is."""
        self.earlier_work = pb.JobOverview()
        """What the workers did for the loop's jobs that have ended, since the latest interruption."""

    def note_interruption(self, name: str) -> None:
        """Call it when the interruption has ended."""
        self.earlier_work = pb.JobOverview()
        self.interruption = Interruption(name, self.usage())

    @contextlib.contextmanager
    def following(self, run: Progress) -> Iterator[None]:
        self._runs = self._runs[0], (*self._runs[1], run)
        self._running.change(1)
        self.error = ""
        try:
            yield
        except Exception as error:
            if not isinstance(error, Cancelled):
                self.error = describe_error(error)
            raise
        finally:
            self._running.change(-1)
            self._place = _place_of(run)
            self._runs = self._runs[0] + run.rounds, tuple(one for one in self._runs[1] if one is not run)

    def waiting_for(self, take: Callable[[], Value]) -> Value:
        self._waiting.change(1)
        try:
            return take()
        finally:
            self._waiting.change(-1)
            if self.startup_seconds is None:
                self.startup_seconds = self._waiting.seconds

    @property
    def between_epochs_for(self) -> float | None:
        return self._running.stopped_for

    def received(self, size: int, transport: str) -> None:
        self.bytes += size
        if transport != "shm":
            self._network_bytes += size

    def usage(self) -> pb.Usage:
        elements, runs = self._runs
        epoch, position, is_finished = _place_of(runs[-1]) if runs else self._place
        return pb.Usage(
            waited_seconds=self._waiting.seconds,
            running_seconds=self._running.seconds,
            elements=elements + sum(run.rounds for run in runs),
            bytes=self.bytes,
            network_bytes=self._network_bytes,
            epoch=epoch,
            position=position,
            epoch_finished=is_finished,
            budgeted=self.is_budgeted,
        )


def describe_error(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error)).strip()[:_MAX_ERROR_TEXT]
