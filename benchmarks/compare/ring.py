"""The limit: processes that write samples straight into shared buffers, and do nothing else.

It is told the shapes in advance, checks nothing, survives no fault, and overwrites each batch soon after the next.
"""

import itertools
import math
import mmap
import multiprocessing
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.compare.meter import Epochs
from benchmarks.compare.workloads import Samples

BUFFERS = 3
UNBATCHED_GROUP = 256
_FORK = multiprocessing.get_context("fork")


def _shared(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, mmap.mmap(-1, math.prod(shape) * np.dtype(dtype).itemsize))


def _groups(work: Samples, size: int) -> Iterator[np.ndarray]:
    for order in map(work.order, itertools.count()):
        yield from (order[start : start + size] for start in range(0, len(order), size))


class _Producer:
    """A process that computes every `work.concurrency`-th group of all epochs, from the `first` on."""

    def __init__(self, work: Samples, size: int, like: np.ndarray, first: int) -> None:
        buffers = [(_shared((size,), np.int64), _shared((size, *like.shape), like.dtype)) for _ in range(BUFFERS)]
        self._buffers = itertools.cycle(buffers)
        self.emptied, self._filled = _FORK.Semaphore(BUFFERS), _FORK.Semaphore(0)
        groups = itertools.islice(_groups(work, size), first, None, work.concurrency)
        _FORK.Process(target=self._fill, args=(work, groups), daemon=True).start()

    def _fill(self, work: Samples, groups: Iterator[np.ndarray]) -> None:
        for group, (ids, values) in zip(groups, self._buffers, strict=False):
            self.emptied.acquire()
            for place, index in enumerate(group.tolist()):
                sample = work[index]
                ids[place] = sample["id"]
                values[place] = sample["x"]
            self._filled.release()

    def take(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        self._filled.acquire()
        ids, values = next(self._buffers)
        return ids[:count], values[:count]


def ring(work: Samples) -> Epochs:
    size, like = work.batch_size or UNBATCHED_GROUP, work[0]["x"]
    producers = itertools.cycle([_Producer(work, size, like, first) for first in range(work.concurrency)])

    def epoch() -> Iterator[dict[str, Any]]:
        for left in range(len(work), 0, -size):
            producer = next(producers)
            ids, values = producer.take(min(left, size))
            if work.batch_size:
                yield {"id": ids, "x": values}
            else:
                for index, value in zip(ids.tolist(), values, strict=True):
                    yield {"id": index, "x": value}
            producer.emptied.release()

    return epoch
