"""One file of a source, and a way to ask about many files at once."""

import resource
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from dataservice import linux
from dataservice.errors import FailedPrecondition
from dataservice.redaction import without_signature
from dataservice.sources.progress import Progress

_THREADS = 32
_ROUND = 4096
_MANY = 256
_LONG_SECONDS = 0.01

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


def in_threads(
    function: Callable[[Any], _Result], items: Sequence[Any], progress: Progress | None = None
) -> list[_Result]:
    """For work that may wait on a disk or a network, once for each file. The first error in the items' order is raised.

    Work that turns out to wait little, as on files in the page cache, goes on in the calling thread. Threads would only
    contend for the interpreter.
    """

    def work(item: Any) -> _Result:
        result = function(item)
        if progress is not None:
            progress.advance()
        return result

    if len(items) < 2:
        return list(map(work, items))
    results: list[_Result] = []
    pool = ThreadPoolExecutor(_THREADS)
    try:
        for start in range(0, len(items), _ROUND):  # a future for each of millions is costly
            some = items[start : start + _ROUND]
            if len(some) >= _MANY:
                results += _while_busy(work, some)
            results += pool.map(work, some[len(results) - start :])
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    return results


def _while_busy(work: Callable[[Any], _Result], items: Sequence[Any]) -> list[_Result]:
    """The results of the first items, up to one that takes long or to where this thread has often had to wait."""
    results: list[_Result] = []
    first = latest = resource.getrusage(linux.USAGE_OF_THREAD)
    for item in items:
        before = latest
        results.append(work(item))
        latest = resource.getrusage(linux.USAGE_OF_THREAD)
        seconds = latest.ru_utime + latest.ru_stime - before.ru_utime - before.ru_stime
        if seconds > _LONG_SECONDS or latest.ru_nvcsw - first.ru_nvcsw > len(results) // 4:
            break
    return results
