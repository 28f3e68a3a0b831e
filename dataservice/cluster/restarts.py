"""Decides whether a server that has ended is started again, or cannot stay up.

A server is given up when it has ended `MOST_ENDS` times in a row. Two things start that count anew:

- The server has stayed up for `STEADY_SECONDS`.
- A training loop has received elements. That forgives only ends that came from outside, such as a kill. A server that
  keeps failing by itself is given up even if it serves a little each time.
"""

import os
import signal
import weakref
from collections.abc import Callable
from typing import Any

from dataservice.errors import FailedPrecondition

MOST_ENDS = 5
STEADY_SECONDS = 600.0

_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

owners: "weakref.WeakValueDictionary[str, Any]" = weakref.WeakValueDictionary()
"""This program's open clusters, by address. A loader that is given only the address learns of a failure from them."""

os.register_at_fork(after_in_child=owners.clear)


class ServerFailed(FailedPrecondition):
    """A server that the program has started is gone for good. A loader raises this, and does not wait."""


def is_own_failure(status: int) -> bool:
    """Given `Popen.returncode`. A server exits with status 0 only when it was told to."""
    return status != 0 and -status not in _OUTSIDE_SIGNALS


def given_up(server: str, last_end: str) -> ServerFailed:
    """`last_end` completes a sentence about the server, such as "exited with status 1"."""
    return ServerFailed(
        f"{server} cannot stay up: it has ended {MOST_ENDS} times in a row. The last time, it {last_end}"
    )


class Restarts:
    """For one server, through all its lives. Make it when the server first starts."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._started_at = clock()
        self._failures = 0
        self._kills = 0

    def note_progress(self) -> None:
        self._kills = 0

    def note_end(self, status: int) -> bool:
        """Returns whether to start the server again."""
        now = self._clock()
        if now - self._started_at >= STEADY_SECONDS:
            self._failures = 0
            self._kills = 0
        self._started_at = now
        if is_own_failure(status):
            self._failures += 1
        else:
            self._kills += 1
        return self._failures + self._kills < MOST_ENDS
