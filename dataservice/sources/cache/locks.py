"""Locks that keep the threads and processes of a machine from doing the same work twice.

Each lock is one byte of a file. The kernel frees the locks of a process that dies, and a fork inherits none. It gives
them to a whole process, so a set here tells the threads apart.
"""

import contextlib
import errno
import fcntl
import threading
import time
from collections.abc import Iterator

_FIRST_PAUSE_SECONDS = 0.001
_LONGEST_PAUSE_SECONDS = 0.02


class Locks:
    """A process needs one for each file, and must keep it: to close any descriptor of the file frees all its locks."""

    def __init__(self, descriptor: int | None) -> None:
        """Without a descriptor, the locks hold only among threads."""
        self._descriptor = descriptor
        self.forget_threads()

    def forget_threads(self) -> None:
        """For a forked child."""
        self._held: set[int] = set()
        self._released = threading.Condition()

    def acquire(self, number: int, patience: float = 0) -> bool:
        """Returns False if the lock is still taken after `patience` seconds."""
        deadline = time.monotonic() + patience
        pause = _FIRST_PAUSE_SECONDS
        with self._released:
            while number in self._held or not self._lock_byte(number):
                if time.monotonic() >= deadline:
                    return False
                self._released.wait(pause)
                pause = min(1.5 * pause, _LONGEST_PAUSE_SECONDS)
            self._held.add(number)
        return True

    def _lock_byte(self, number: int) -> bool:
        if self._descriptor is None:
            return True
        try:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, number)
        except OSError as error:
            return error.errno not in (errno.EAGAIN, errno.EACCES)  # without working locks, work is only repeated
        return True

    def release(self, number: int) -> None:
        with self._released:
            if self._descriptor is not None:
                with contextlib.suppress(OSError):
                    fcntl.lockf(self._descriptor, fcntl.LOCK_UN, 1, number)
            self._held.discard(number)
            self._released.notify_all()

    @contextlib.contextmanager
    def holding(self, number: int, patience: float) -> Iterator[bool]:
        """Gives whether the lock was had. The block runs either way, so a stopped process blocks no other for ever."""
        is_held = self.acquire(number, patience)
        try:
            yield is_held
        finally:
            if is_held:
                self.release(number)
