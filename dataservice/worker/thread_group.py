"""Starts short-lived threads, and joins them when their owner stops."""

import threading
import time
from collections.abc import Callable

_JOIN_SECONDS = 5.0


class ThreadGroup:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[threading.Thread] = []

    def start(self, name: str, target: Callable[[], object]) -> None:
        thread = threading.Thread(target=target, name=name, daemon=True)
        with self._lock:
            thread.start()
            self._threads = [other for other in self._threads if other.is_alive()]
            self._threads.append(thread)

    def join(self) -> None:
        """The owner has told them to end. A thread that is stuck in the kernel does not hold up the exit for long."""
        deadline = time.monotonic() + _JOIN_SECONDS
        with self._lock:
            threads = list(self._threads)
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
