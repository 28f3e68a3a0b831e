"""The threads of a `map`. ThreadPoolExecutor's futures cost more than many of the calls that they would run."""

import contextvars
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from dataservice._native import loops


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
