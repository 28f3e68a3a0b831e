"""The threads on which a process fetches ahead.

A thread starts when there is a task, and ends when none is left. So an idle process has none, and nothing needs to be
stopped. Tasks are short, and their results are only a saving: whoever needs the bytes can always fetch them itself.
"""

import collections
import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

MAX_THREADS = 32

_Result = TypeVar("_Result")


class Task(Generic[_Result]):
    """Starts in the background. An urgent task goes before all that are not."""

    def __init__(self, function: Callable[[], _Result], is_urgent: bool) -> None:
        self._function = function
        self._queued: Future[_Result] = Future()
        self._future = self._queued
        self._pool = _pool
        _pool.add(self, is_urgent)

    def run(self) -> None:
        future = self._queued
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(self._function())
        except BaseException as error:
            future.set_exception(error)

    @property
    def has_begun(self) -> bool:
        return self._future.running() or self._future.done()

    def result(self) -> _Result:
        """Runs the task in this thread if no other has begun it, or if it was begun before a fork. Keeps the result."""
        if self._pool is not _pool or self._future.cancel():
            value = self._function()
            done: Future[_Result] = Future()
            done.set_result(value)
            self._future = done
            self._pool = _pool
        return self._future.result()

    def cancel(self) -> None:
        if self._pool is _pool:
            self._future.cancel()


class TaskQueue:
    """Runs functions in the background in their order, at most `width` at once. Their errors are dropped."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._pool = _pool
        self._lock = threading.Lock()
        self._waiting: collections.deque[Callable[[], object]] = collections.deque()
        self._running = 0

    def add(self, function: Callable[[], object]) -> None:
        if self._pool is not _pool:  # this is a forked child
            self._start_afresh()
        with self._lock:
            self._waiting.append(function)
            if self._running < self._width:
                self._running += 1
                Task(self._work, is_urgent=False)

    def clear(self) -> None:
        self._waiting.clear()

    def _work(self) -> None:
        while (function := self._next_or_end()) is not None:
            with contextlib.suppress(Exception):
                function()

    def _next_or_end(self) -> Callable[[], object] | None:
        with self._lock:
            try:
                return self._waiting.popleft()
            except IndexError:
                self._running -= 1
                return None


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._urgent: collections.deque[Task[Any]] = collections.deque()
        self._later: collections.deque[Task[Any]] = collections.deque()
        self._threads = 0

    def add(self, task: Task[Any], is_urgent: bool) -> None:
        with self._lock:
            (self._urgent if is_urgent else self._later).append(task)
            if self._threads < MAX_THREADS:
                threading.Thread(target=self._work, name="dataservice-fetch", daemon=True).start()
                self._threads += 1

    def _work(self) -> None:
        while (task := self._next_or_end()) is not None:
            task.run()

    def _next_or_end(self) -> Task[Any] | None:
        with self._lock:
            if self._urgent or self._later:
                return (self._urgent or self._later).popleft()
            self._threads -= 1
        return None


def _reset() -> None:
    global _pool
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_reset)
