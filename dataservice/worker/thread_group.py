"""Starts threads, and joins them when their owner stops."""

import threading
import time
from collections.abc import Callable

_JOIN_SECONDS = 5.0


class ThreadGroup:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: set[threading.Thread] = set()

    def start(self, name: str, target: Callable[[], object]) -> None:
        def run() -> None:
            target()
            with self._lock:
                self._running.remove(threading.current_thread())

        thread = threading.Thread(target=run, name=name, daemon=True)
        with self._lock:
            thread.start()
            self._running.add(thread)

    def join(self, seconds: float = _JOIN_SECONDS) -> None:
        """Call it after telling the threads to end. A stuck thread holds up the exit for a few seconds at most."""
        deadline = time.monotonic() + seconds
        with self._lock:
            threads = list(self._running)
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
