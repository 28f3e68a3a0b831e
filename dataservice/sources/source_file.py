"""One file of a source, and a way to ask about many files at once."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from dataservice.errors import FailedPrecondition
from dataservice.redaction import without_signature

_THREADS = 16

_Result = TypeVar("_Result")


class File(NamedTuple):
    path: str
    """Absolute, or a URL."""
    size: int
    version: int
    """The time of the last change in nanoseconds, or a hash of what a remote store gives instead."""
    inode: int = 0
    ends: int = 0
    """A checksum of the first and last bytes, or 0 if they have not been read."""

    @property
    def remote(self) -> bool:
        return not self.path.startswith("/")

    @property
    def name(self) -> str:
        """For messages: a URL's password and query are often secrets."""
        return without_signature(self.path) if self.remote else self.path

    def __repr__(self) -> str:
        return f"File({self.name!r}, size={self.size})"

    def changed(self, how: str) -> FailedPrecondition:
        return FailedPrecondition(
            f"{self.name} has changed since the dataset was built: {how}. Restore it, or build the dataset again"
        )


def in_threads(function: Callable[[Any], _Result], items: Sequence[Any]) -> list[_Result]:
    """For work that waits on a disk or a network, once for each file."""
    if len(items) < 2:
        return list(map(function, items))
    results: list[_Result] = []
    pool = ThreadPoolExecutor(_THREADS)
    try:
        remaining = iter(items)
        while some := list(itertools.islice(remaining, 256 * _THREADS)):  # a future for each of millions is costly
            results += pool.map(function, some)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results
