"""Keeps a library's open files between reads, since opening one reads its index again."""

import atexit
import collections
import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_Handle = TypeVar("_Handle", bound=_Closable)


class Handles(Generic[_Handle]):
    """One thread at a time uses the handles. A fork waits for that thread, and the child opens handles of its own.

    Create it after importing the library. A fork then takes this lock before any lock of the library, as readers do.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._open: collections.OrderedDict[tuple[int, str], _Handle] = collections.OrderedDict()
        self._lock = threading.Lock()
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._lock.release
        )
        atexit.register(self._close_all)

    @contextlib.contextmanager
    def using(self, identity: str, open_handle: Callable[[], _Handle]) -> Iterator[_Handle]:
        """After an error the handle is closed, since a library may stay in its failed state."""
        key = os.getpid(), identity
        with self._lock:
            handle = self._open.pop(key) if key in self._open else open_handle()
            try:
                yield handle
            except BaseException:
                with contextlib.suppress(Exception):
                    handle.close()
                raise
            self._open[key] = handle
            if len(self._open) > self._limit:
                self._open.popitem(last=False)[1].close()

    def _close_all(self) -> None:
        with self._lock:
            while self._open:
                self._open.popitem()[1].close()
