"""A thread that does, in order, the sends that must not hold up the supervisor."""

import queue
import threading
from collections.abc import Callable


class Outbox:
    def __init__(self, name: str) -> None:
        self._sends: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._queued = self._done = 0
        self._thread = threading.Thread(target=self._drain, name=name, daemon=True)
        self._thread.start()

    @property
    def idle(self) -> bool:
        """While it is, the caller may send by itself and spare a thread's waking."""
        return self._queued == self._done

    def put(self, send: Callable[[], object]) -> None:
        """Callers take turns, under the supervisor's lock."""
        self._queued += 1
        self._sends.put(send)

    def _drain(self) -> None:
        while (send := self._sends.get()) is not None:
            send()
            del send
            self._done += 1

    def close(self) -> None:
        """Waits for the sends that are queued. The caller must not hold a lock that they take."""
        self._sends.put(None)
        self._thread.join()
