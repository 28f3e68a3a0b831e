"""Wakes a loop that waits for its readers."""

import queue
from collections.abc import Callable


class Wakeup:
    """Like an event that a wait clears. `set` is safe anywhere, even in a finalizer or a signal handler."""

    def __init__(self) -> None:
        self._signals: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.is_set = False
        """For a loop that is not waiting. The loop clears it."""
        self.on_reply: Callable[[], bool] | None = None
        """Deals with replies in the thread that received them. It returns False if the loop must be woken."""

    def set(self) -> None:
        self.is_set = True
        if self._signals.empty():
            self._signals.put(None)

    def wait(self, seconds: float) -> None:
        try:
            self._signals.get(timeout=seconds)
        except queue.Empty:
            return
