"""Turns the bytes that a reader will want into requests, which run in the background."""

import collections
import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.sources.cache import blocks, file_plans
from dataservice.sources.cache.blocks import RemoteBlocks, merged
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.files import Files

_GAPS_IN_A_BLOCK = 16
"""A gap between two records is fetched with them if it is at most this part of a block."""
_MAX_REQUESTED_BYTES = 256 << 20


class ByteRanges(NamedTuple):
    file: int
    starts: Positions
    stops: Positions


def blocks_in(ranges: ByteRanges, files: Files) -> set[int]:
    stops = np.minimum(ranges.stops, files.sizes[ranges.file])
    is_read = ranges.starts < stops
    firsts = ranges.starts[is_read] // blocks.BLOCK_BYTES
    lasts = (stops[is_read] - 1) // blocks.BLOCK_BYTES
    numbers = set(np.unique(np.concatenate([firsts, lasts])).tolist())
    for index in np.flatnonzero(lasts - firsts > 1):
        numbers.update(range(firsts[index], lasts[index]))
    return numbers


def fetch_blocks(files: Files, number: int, numbers: set[int], is_due: bool) -> list[Task[None]]:
    """Renews these blocks of a file where they are cached, and begins to fetch the others."""
    file = files[number]
    if not file.remote:
        return []
    remote = RemoteBlocks(file, files)
    requests = merged(remote.absent(sorted(numbers)))
    return [Task(functools.partial(_store, remote, request), is_due) for request in requests]


def _store(remote: RemoteBlocks, request: range) -> None:
    remote.fetch(request)


def fetch_start(files: Files, number: int, size: int) -> None:
    """Begins to fetch the first bytes of a file that a stream will open soon."""
    stop = min(size, int(files.sizes[number]))
    fetch_blocks(files, number, set(blocks.blocks_of(0, stop)), is_due=False)


def request_exactly(files: Files, wanted: Iterable[ByteRanges]) -> None:
    """Begins to fetch just these bytes into memory, in place of those that were requested before."""
    spans: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    for ranges in wanted:
        stops = np.minimum(ranges.stops, files.sizes[ranges.file])
        spans[ranges.file] += zip(ranges.starts.tolist(), stops.tolist(), strict=True)
    plan: dict[str, file_plans.FilePlan] = {}
    requested = 0
    for number, some in spans.items():
        file = files[number]
        if not file.remote:
            continue
        remote = RemoteBlocks(file, files)
        plan[file.path] = requests = file_plans.Ranges()
        for start, stop in _joined(sorted(some)):
            is_cached = not remote.absent(blocks.blocks_of(start, stop))
            if not is_cached and requested < _MAX_REQUESTED_BYTES and remote.remote.takes_ranges is not False:
                requests.request(remote, start, stop)
                requested += stop - start
    file_plans.set_plan(files, plan)


def _joined(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Sorted spans, of which close neighbours become one request."""
    joined: list[tuple[int, int]] = []
    for start, stop in spans:
        first, last = joined[-1] if joined else (0, 0)
        is_short = stop - first <= blocks.REQUEST_BLOCKS * blocks.BLOCK_BYTES
        if joined and (start < last or (start - last <= blocks.BLOCK_BYTES // _GAPS_IN_A_BLOCK and is_short)):
            joined[-1] = (first, max(last, stop))
        elif start < stop:
            joined.append((start, stop))
    return joined
