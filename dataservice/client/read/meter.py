"""Counts how long a training loop runs and waits, and what it receives."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from dataservice._protos import dispatcher_pb2 as pb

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

    @property
    def number(self) -> int: ...
    @property
    def rounds(self) -> int: ...


class Meter:
    """The loop writes, and any thread may read."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._running = _Timer(clock)
        self._waiting = _Timer(clock)
        self.bytes = self._network_bytes = 0
        self._runs: tuple[int, tuple[Progress, ...]] = 0, ()
        """The elements of the runs that have ended, and the others."""
        self._place = 0, 0
        self.startup_seconds: float | None = None
        """The wait for the very first element."""

    @contextlib.contextmanager
    def following(self, run: Progress) -> Iterator[None]:
        self._runs = self._runs[0], (*self._runs[1], run)
        self._running.change(1)
        try:
            yield
        finally:
            self._running.change(-1)
            self._place = run.number, run.position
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
        epoch, position = (runs[-1].number, runs[-1].position) if runs else self._place
        return pb.Usage(
            waited_seconds=self._waiting.seconds,
            running_seconds=self._running.seconds,
            elements=elements + sum(run.rounds for run in runs),
            bytes=self.bytes,
            network_bytes=self._network_bytes,
            epoch=epoch,
            position=position,
        )
