"""A thread that does, in order, the sends that must not hold up their caller."""

import queue
import threading
from collections.abc import Callable


class Outbox:
    """One thread at a time may call `put`."""

    def __init__(self, name: str) -> None:
        self._sends: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._queued = 0
        self._done = 0
        self._thread = threading.Thread(target=self._drain, name=name, daemon=True)
        self._thread.start()

    @property
    def is_idle(self) -> bool:
        """While it is, the caller may send by itself and spare a thread's waking."""
        return self._queued == self._done

    def put(self, send: Callable[[], object]) -> None:
        self._queued += 1
        self._sends.put(send)

    def _drain(self) -> None:
        while (send := self._sends.get()) is not None:
            send()
            del send
            self._done += 1

    def stop(self) -> None:
        """The thread ends after the sends that are queued."""
        self._sends.put(None)

    def join(self) -> None:
        self._thread.join()

    def close(self) -> None:
        self.stop()
        self.join()
