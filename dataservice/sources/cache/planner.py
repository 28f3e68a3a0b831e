"""Fetches what an indexed source will read, before it is read.

A stage announces the positions of each run, and some that follow. The planner then works in one of three ways:

| The data | The planner |
|---|---|
| Fits the cache | Fetches the blocks of the announced records. Once it has seen every block, it does nothing more |
| Is read by `shuffle(shards=n)` | Keeps the current shards, and fetches as many next ones as there is room for |
| Neither | Requests just the records of the current run, all at once, and caches nothing |

Every process has its own planner. The cache's locks keep them from fetching a block twice. A planner only saves time:
it changes no element, and a fault that it meets is left for the read to report.
"""

import collections
import contextlib
import functools
import itertools
import logging
import time
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.steps.files import ShardWindow
from dataservice.errors import DataServiceError
from dataservice.sources.cache import blocks, file_plans, host_cache
from dataservice.sources.cache.blocks import RemoteBlocks, merged
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.files import Files

logger = logging.getLogger("dataservice")

USABLE_SHARE = 0.85
"""Of the cache's limit. The cache removes a tenth of its entries at a time."""

_REMEMBERED_SECONDS = 60.0
"""Then a planner looks at the cache again, since another program may have pushed its blocks out."""
_AHEAD_BYTES = 256 << 20
_GAPS_IN_A_BLOCK = 16
"""A gap between two records is fetched with them if it is at most this part of a block."""
_MAX_REQUESTED_BYTES = 256 << 20
_SHARDS_PREPARED_AHEAD = 2


class ByteRanges(NamedTuple):
    file: int
    starts: Positions
    stops: Positions


class Planned:
    """The base of an indexed reader. A subclass overrides `byte_ranges`, or `prepared_bytes` and `prepare_shard`."""

    files: Files
    edges: Any = None
    """An array of each shard's first position, and the end of the last. None where a file is one record."""

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        """What `read` will ask of the files that `storage.open_file` gives. Only remote sources are asked."""
        return ()

    def shard_ranges(self, shard: int) -> Iterable[ByteRanges]:
        """`byte_ranges` for a whole shard."""
        return self.byte_ranges(np.arange(self.edges[shard], self.edges[shard + 1], dtype=np.int64))

    def prepared_bytes(self, shard: int) -> int:
        """About how much of the cache a shard takes once it is decoded. 0 for a reader that decodes nothing into it."""
        return 0

    def prepare_shard(self, shard: int) -> None:
        """Decodes the shard into the cache, unless it is there. It is called on other threads than `read`."""

    @property
    def may_fetch_ahead(self) -> bool:
        return _planner_of(self).is_needed

    @property
    def fetches_ahead(self) -> bool:
        return _planner_of(self).has_work()

    def expect(self, positions: Positions, is_due: bool) -> None:
        with contextlib.suppress(DataServiceError, OSError):
            _planner_of(self).expect(self, positions, is_due)

    def expect_shards(self, window: ShardWindow) -> None:
        with contextlib.suppress(DataServiceError, OSError):
            _planner_of(self).expect_shards(self, window)


class _Planner:
    """It holds no reference to its reader, so that both go when the dataset does."""

    def __init__(self, reader: Planned) -> None:
        edges = reader.edges
        self._file_blocks = -(-reader.files.sizes // blocks.BLOCK_BYTES)
        self._shard_bytes = np.zeros(0, np.int64)
        if edges is not None and type(reader).prepared_bytes is not Planned.prepared_bytes:
            self._shard_bytes = np.array(list(map(reader.prepared_bytes, range(len(edges) - 1))), np.int64)
        self._prepares = bool(self._shard_bytes.any())
        self.total_bytes = int(self._shard_bytes.sum() if self._prepares else reader.files.sizes.sum())
        self.is_needed = self._prepares or reader.files.remote
        self.is_in_use = False
        self._start_afresh()
        self._window_is_too_large = False
        self._tasks: list[Task[object]] = []
        self._has_warned = False

    def _start_afresh(self) -> None:
        self._expiry = time.monotonic() + _REMEMBERED_SECONDS
        self._unseen = len(self._shard_bytes) if self._prepares else int(self._file_blocks.sum())
        self._seen_blocks: dict[int, set[int]] = collections.defaultdict(set)
        self._seen_shards: set[int] = set()
        self._window: tuple[Sequence[int], bool] | None = None

    def has_work(self) -> bool:
        if self.is_needed and time.monotonic() >= self._expiry:
            self._start_afresh()
        return self.is_needed and self._unseen > 0

    def _room(self) -> int:
        """This source's part of the cache, in proportion to its size among those that the process reads."""
        self.is_in_use = True
        total = sum(planner.total_bytes for planner in list(_planners.values()) if planner.is_in_use)
        return int(USABLE_SHARE * host_cache.shared().limit * self.total_bytes / max(total, 1))

    # By positions

    def expect(self, reader: Planned, positions: Positions, is_due: bool) -> None:
        fits = self.total_bytes <= self._room()
        if self._prepares:
            self._expect_prepared(reader, positions, is_due, fits)
        elif fits:
            file_plans.set_plan(reader.files, file_plans.IN_BLOCKS)
            self._expect_blocks(reader.files, reader.byte_ranges(positions), is_due)
        elif is_due:
            _request_exactly(reader, positions)

    def _expect_blocks(self, files: Files, wanted: Iterable[ByteRanges], is_due: bool) -> None:
        for ranges in wanted:
            seen = self._seen_blocks[ranges.file]
            if len(seen) < self._file_blocks[ranges.file] and (new := _blocks_in(ranges, files) - seen):
                seen |= new
                self._unseen -= len(new)
                _fetch(files, ranges.file, new, is_due)

    def _expect_prepared(self, reader: Planned, positions: Positions, is_due: bool, fits: bool) -> None:
        assert reader.edges is not None
        shards = list(dict.fromkeys(routing.find(reader.edges, positions)[0].tolist()))
        if not fits and len(shards) > _SHARDS_PREPARED_AHEAD:
            if is_due:
                self._warn(
                    "shuffle() reads rows from all shards, which take %s bytes when decoded, and the cache has room "
                    "for %s. Shards are decoded again and again. Write shuffle(shards=16)",
                    self.total_bytes,
                )
            return
        new = [shard for shard in shards if shard not in self._seen_shards]
        for shard in new:
            Task(functools.partial(reader.prepare_shard, shard), is_due)
        if fits:
            self._seen_shards.update(new)
            self._unseen -= len(new)
        else:
            self._seen_shards = set(shards)

    def _warn(self, message: str, needed: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning(f"{message}, or raise DATASERVICE_CACHE_BYTES", f"{needed:,}", f"{self._room():,}")

    # By shards

    def expect_shards(self, reader: Planned, window: ShardWindow) -> None:
        moment = (window.shards, window.is_past_middle)
        if moment == self._window and not self._window_is_too_large:
            return
        self._window = moment
        room = self._room()
        fits = self.total_bytes <= room
        sizes = functools.cache(functools.partial(self._bytes_of_shard, reader))
        current = sum(map(sizes, window.shards))
        self._window_is_too_large = current > room
        if self._window_is_too_large:
            self._serve_without_room(reader, window, current)
            return
        # Until the middle of a window, another executor or rank may still read the one before.
        spare = room - current * (1 if window.is_past_middle or fits else 2)
        budget = min(spare, max(current, _AHEAD_BYTES))
        totals = itertools.accumulate(map(sizes, window.following))
        count = sum(1 for _ in itertools.takewhile(budget.__ge__, totals))
        file_plans.set_plan(reader.files, file_plans.IN_BLOCKS)
        if not fits:
            self._forget()
        for index, shard in enumerate([*window.shards, *window.following[:count]]):
            if shard not in self._seen_shards:
                self._seen_shards.add(shard)
                self._begin_shard(reader, shard, index < len(window.shards), fits)

    def _serve_without_room(self, reader: Planned, window: ShardWindow, needed: int) -> None:
        self._warn(
            "the shards that shuffle(shards=n) mixes take %s bytes, and the cache has room for %s. "
            "That is slow. Lower n",
            needed,
        )
        if not self._prepares:
            _request_exactly(reader, window.positions())

    def _forget(self) -> None:
        """Shards that are announced again are renewed in the order of their use, so the cache drops past ones first."""
        for task in self._tasks:
            task.cancel()
        self._tasks = []
        self._seen_shards = set()

    def _begin_shard(self, reader: Planned, shard: int, is_due: bool, fits: bool) -> None:
        if self._prepares:
            tasks: list[Task[object]] = [Task(functools.partial(reader.prepare_shard, shard), is_due)]
            self._unseen -= fits
        elif fits:
            self._expect_blocks(reader.files, reader.shard_ranges(shard), is_due)
            return
        else:
            tasks = []
            for ranges in reader.shard_ranges(shard):
                tasks += _fetch(reader.files, ranges.file, _blocks_in(ranges, reader.files), is_due)
        if not fits:
            self._tasks += tasks

    def _bytes_of_shard(self, reader: Planned, shard: int) -> int:
        if self._prepares:
            return int(self._shard_bytes[shard])
        assert reader.edges is not None
        if len(reader.edges) - 1 == len(reader.files):
            return int(reader.files.sizes[shard])
        return self.total_bytes * int(reader.edges[shard + 1] - reader.edges[shard]) // max(int(reader.edges[-1]), 1)


def _blocks_in(ranges: ByteRanges, files: Files) -> set[int]:
    stops = np.minimum(ranges.stops, files.sizes[ranges.file])
    is_read = ranges.starts < stops
    firsts = ranges.starts[is_read] // blocks.BLOCK_BYTES
    lasts = (stops[is_read] - 1) // blocks.BLOCK_BYTES
    numbers = set(np.unique(np.concatenate([firsts, lasts])).tolist())
    for index in np.flatnonzero(lasts - firsts > 1):
        numbers.update(range(firsts[index], lasts[index]))
    return numbers


def _fetch(files: Files, number: int, numbers: set[int], is_due: bool) -> list[Task[object]]:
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
    _fetch(files, number, set(blocks.blocks_of(0, stop)), is_due=False)


def _request_exactly(reader: Planned, positions: Positions) -> None:
    spans: dict[int, list[tuple[int, int]]] = collections.defaultdict(list)
    for ranges in reader.byte_ranges(positions):
        stops = np.minimum(ranges.stops, reader.files.sizes[ranges.file])
        spans[ranges.file] += zip(ranges.starts.tolist(), stops.tolist(), strict=True)
    plan: dict[str, file_plans.FilePlan] = {}
    requested = 0
    for number, some in spans.items():
        file = reader.files[number]
        if not file.remote:
            continue
        remote = RemoteBlocks(file, reader.files)
        plan[file.path] = requests = file_plans.Ranges()
        for start, stop in _joined(sorted(some)):
            is_cached = not remote.absent(blocks.blocks_of(start, stop))
            if not is_cached and requested < _MAX_REQUESTED_BYTES and remote.remote.takes_ranges is not False:
                requests.request(remote, start, stop)
                requested += stop - start
    file_plans.set_plan(reader.files, plan)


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


_planners: weakref.WeakKeyDictionary[Planned, _Planner] = weakref.WeakKeyDictionary()


def _planner_of(reader: Planned) -> _Planner:
    if reader not in _planners:
        _planners[reader] = _Planner(reader)
    return _planners[reader]
