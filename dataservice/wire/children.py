"""Knows which of the children that this process has forked are still running.

A forked child inherits the batches of its parent, and those may lie in shared memory. The parent must not return such
memory to its worker while the child can still read it. Each child holds the write end of a pipe. The pipe closes when
the child and its own forks have all ended or called exec.

`any_running` may be called in any thread and inside the garbage collector, so nothing here takes a lock.
"""

import itertools
import os
import threading
import weakref

from dataservice._native.memory import loan_count


class _Child:
    def __init__(self, read_end: int) -> None:
        self._read_end = read_end
        os.set_blocking(read_end, False)
        weakref.finalize(self, os.close, read_end).atexit = False

    def is_running(self) -> bool:
        try:
            return os.read(self._read_end, 1) != b""
        except BlockingIOError:
            return True


latest = 0
"""The number of the latest fork. The first has number 1."""

_numbers = itertools.count(1)
_children: dict[int, _Child] = {}
_write_ends: dict[int, int] = {}
"""By the thread that is forking."""


def any_running(after: int, until: int) -> bool:
    """Whether a child whose number is above `after` and at most `until` is running."""
    for number, child in _children.copy().items():
        if after < number <= until:
            if child.is_running():
                return True
            _children.pop(number, None)
    return False


def _before_fork() -> None:
    global latest
    for number, child in _children.copy().items():
        if not child.is_running():
            _children.pop(number, None)
    if not loan_count():
        return
    read_end, write_end = os.pipe()
    _write_ends[threading.get_ident()] = write_end
    number = next(_numbers)
    _children[number] = _Child(read_end)
    latest = max(latest, number)


def _after_fork_in_parent() -> None:
    write_end = _write_ends.pop(threading.get_ident(), None)
    if write_end is not None:
        os.close(write_end)


def _after_fork_in_child() -> None:
    _write_ends.clear()  # they stay open for as long as this process runs
    _children.clear()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
