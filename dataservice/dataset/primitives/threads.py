"""The threads of a `map`. ThreadPoolExecutor's futures cost more than many of the calls that they would run."""

import collections
import contextvars
import queue
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any

from dataservice._native import loops
from dataservice.dataset.primitives.concurrency import ConcurrencySearch

_IDLE_SECONDS = 5.0


class Call:
    __slots__ = ("_arguments", "_context", "_done", "cancelled", "error", "result")

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        self._arguments = arguments
        self._context = contextvars.copy_context()
        self._done = threading.Lock()
        self._done.acquire()
        self.cancelled = False
        self.result: Any = None
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            if not self.cancelled:
                self.result = loops.call_with(self._context.run, self._arguments)
        except BaseException as error:
            self.error = error
        self._arguments = ()
        self._done.release()

    def wait(self, seconds: float = -1) -> bool:
        return self._done.acquire(timeout=seconds)


def _serve(calls: "queue.SimpleQueue[Call | None]") -> None:
    while (call := calls.get()) is not None:
        call.run()
        del call
    calls.put(None)


class Threads:
    """They end when this is collected."""

    def __init__(self, count: int) -> None:
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()
        weakref.finalize(self, self._calls.put, None)
        for _ in range(count):
            threading.Thread(target=_serve, args=(self._calls,), name="map", daemon=True).start()

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Call:
        call = Call((function, *arguments))
        self._calls.put(call)
        return call


class AutoThreads:
    """Runs as many calls at once as a `ConcurrencySearch` says. A thread ends when it has been idle for a while."""

    def __init__(self) -> None:
        self._search = ConcurrencySearch(time.monotonic(), time.process_time())
        self._waiting: collections.deque[Call] = collections.deque()
        self._lock = threading.Lock()
        self._has_work = threading.Condition(self._lock)
        self._running = 0
        self._woken = 0
        """The threads that have been started or woken, and have yet to look for a call."""
        self._idle = 0

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Call:
        call = Call((function, *arguments))
        with self._lock:
            self._waiting.append(call)
            self._wake()
        return call

    def _wake(self) -> None:
        while self._woken < min(len(self._waiting), self._search.limit - self._running):
            self._woken += 1
            if self._idle:
                self._idle -= 1
                self._has_work.notify()
            else:
                threading.Thread(target=self._serve, name="map", daemon=True).start()

    def _serve(self) -> None:
        with self._lock:
            while True:
                self._woken -= 1
                while self._waiting and self._running < self._search.limit:
                    self._run_next()
                self._idle += 1
                # A thread may be woken just as its wait times out. It is then no longer counted as idle.
                if not self._has_work.wait(_IDLE_SECONDS) and self._idle:
                    self._idle -= 1
                    return

    def _run_next(self) -> None:
        """Releases the lock during the call."""
        call = self._waiting.popleft()
        self._running += 1
        running = self._running
        window = None if call.cancelled else self._search.window
        self._wake()
        self._lock.release()
        started = time.monotonic()
        call.run()
        now = time.monotonic()
        self._lock.acquire()
        self._running -= 1
        if window == self._search.window and self._search.call_ended(now - started, running, now):
            self._search.end_window(now, time.process_time())
