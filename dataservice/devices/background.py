"""Runs an allocator on a thread, for a caller that must never wait, such as a worker's supervisor."""

import contextlib
import functools
import logging
import queue
import threading
from collections.abc import Callable

from dataservice.devices.allocator import MAX_WAIT_SECONDS, POLL_SECONDS, GpuAllocator, Request
from dataservice.devices.grants import Assignment
from dataservice.errors import Cancelled, DataServiceError

logger = logging.getLogger("dataservice.devices")

Done = Callable[[Assignment | DataServiceError], None]


class BackgroundAllocator:
    """Calls take effect in their order, but a request that waits holds up no other. Only `close` blocks."""

    def __init__(self, allocator: GpuAllocator) -> None:
        self._allocator = allocator
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        # The thread's own.
        self._waiting: dict[Request, Done] = {}
        self._unstored: dict[str, Callable[[str], None]] = {}
        """Changes that the ledger refused. They are tried until it takes them, or their GPUs would be lost."""
        self._thread = threading.Thread(target=self._run, name="gpu-allocator", daemon=True)
        self._thread.start()

    def assign(self, owner: str, count: int, done: Done, timeout: float = MAX_WAIT_SECONDS) -> None:
        """`done` is called once, never from within this call, and may take the lock that the caller holds."""
        request = Request(self._allocator, owner, count, timeout)
        if not self._submit(functools.partial(self._waiting.update, {request: done})):
            raise Cancelled("the GPU allocator is closed")

    def mark_stopping(self, owner: str) -> None:
        """Also cancels the owner's request, if it still waits."""
        self._submit(functools.partial(self._change, owner, self._allocator.mark_stopping))

    def release(self, owner: str) -> None:
        """Also cancels the owner's request, if it still waits."""
        self._submit(functools.partial(self._change, owner, self._allocator.release))

    def close(self) -> None:
        """Cancels what waits, and closes the allocator. Do not hold a lock that a `done` takes."""
        with self._lock:
            self._closed = True
            self._calls.put(None)
        self._thread.join()
        self._allocator.close()

    def _submit(self, call: Callable[[], None]) -> bool:
        with self._lock:
            if not self._closed:
                self._calls.put(call)
            return not self._closed

    def _run(self) -> None:
        while (call := self._next_call()) is not None:
            call()
            for owner in list(self._unstored):
                with contextlib.suppress(DataServiceError):
                    self._store(owner)
            for request in list(self._waiting):
                self._attempt(request)
        for request, done in self._waiting.items():
            done(request.cancelled())

    def _next_call(self) -> Callable[[], None] | None:
        try:
            return self._calls.get(timeout=POLL_SECONDS if self._waiting or self._unstored else None)
        except queue.Empty:
            return lambda: None

    def _attempt(self, request: Request) -> None:
        result: Assignment | DataServiceError | None
        try:
            self._store(request.owner)
            result = request.attempt()
        except DataServiceError as error:
            result = error
        if result is not None:
            self._waiting.pop(request)(result)

    def _change(self, owner: str, change: Callable[[str], None]) -> None:
        for request in [request for request in self._waiting if request.owner == owner]:
            self._waiting.pop(request)(request.cancelled())
        if self._unstored.get(owner) != self._allocator.release:
            self._unstored[owner] = change
        try:
            self._store(owner)
        except DataServiceError as error:
            logger.warning("the GPUs of %r stay granted for now: %s", owner, error)

    def _store(self, owner: str) -> None:
        if owner in self._unstored:
            self._unstored[owner](owner)
            del self._unstored[owner]
