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
from collections.abc import Iterable
from typing import Any

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.steps.files import ShardWindow
from dataservice.errors import DataServiceError
from dataservice.sources.cache import blocks, file_plans
from dataservice.sources.cache.byte_ranges import ByteRanges as ByteRanges
from dataservice.sources.cache.byte_ranges import blocks_in, fetch_blocks, request_exactly
from dataservice.sources.cache.fetch_threads import Task, TaskQueue
from dataservice.sources.cache.room import Need, room_for
from dataservice.sources.files import Files

logger = logging.getLogger("dataservice")

_REMEMBERED_SECONDS = 60.0
"""Then a planner looks at the cache again, since another program may have pushed its blocks out."""
_AHEAD_BYTES = 256 << 20
_DECODED_AT_ONCE_BYTES = 256 << 20
_MOST_DECODED_AT_ONCE = 8
_SHARDS_OF_A_RUN_IN_ORDER = 2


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

    @property
    def lacks_room(self) -> bool:
        """Whether the shards that are being mixed do not fit the cache."""
        return _planner_of(self).lacks_room

    def expect(self, positions: Positions, is_due: bool) -> None:
        with contextlib.suppress(DataServiceError, OSError):
            _planner_of(self).expect(self, positions, is_due)

    def expect_shards(self, window: ShardWindow) -> None:
        with contextlib.suppress(DataServiceError, OSError):
            _planner_of(self).expect_shards(self, window)


class _Planner:
    """What both kinds of planner share. None refers to its reader, so that both go when the dataset does."""

    def __init__(self, files: Files, total_bytes: int, is_needed: bool) -> None:
        self.is_needed = is_needed
        self.lacks_room = False
        self._total_bytes = total_bytes
        self._need = Need(files.names_digest() if is_needed else "", total_bytes)
        self._window: tuple[list[int], bool] | None = None
        self._has_warned = False
        self._expiry = time.monotonic() + _REMEMBERED_SECONDS

    def has_work(self) -> bool:
        if time.monotonic() >= self._expiry:
            self._expiry = time.monotonic() + _REMEMBERED_SECONDS
            self._window = None
            self._forget()
        return self.is_needed and not self._has_seen_all()

    @property
    def _room(self) -> int:
        return room_for(self, self._need)

    def expect_shards(self, reader: Planned, window: ShardWindow) -> None:
        if self._window == (window.shards, window.is_past_middle):
            return
        room = self._room
        fits = self._total_bytes <= room
        size_of = functools.partial(self._bytes_of_shard, reader)
        current = sum(map(size_of, window.shards))
        self.lacks_room = current > room
        if self.lacks_room:
            self._window = None
            self._warn(f"the shards that shuffle(shards=n) mixes take {current:,} bytes", "Lower n")
            self._expect_without_room(reader, window.positions())
            return
        self._window = (window.shards, window.is_past_middle)

        # Until the middle of a window, another executor or rank may still read the one before.
        windows_kept = 1 if window.is_past_middle or fits else 2
        budget = min(room - windows_kept * current, max(current, _AHEAD_BYTES))
        totals = itertools.accumulate(map(size_of, window.following))
        count = len(list(itertools.takewhile(lambda total: total <= budget, totals)))

        # All of them are then renewed in the order of their use, so the cache drops the shards of past windows first.
        if not fits:
            self._cancel()
            self._forget()
        file_plans.set_plan(reader.files, file_plans.IN_BLOCKS)
        for shard in window.shards:
            self._expect_shard(reader, shard, is_due=True)
        for shard in window.following[:count]:
            self._expect_shard(reader, shard, is_due=False)

    def _warn(self, need: str, advice: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = "%s, and the cache has room for %s. That is slow. %s, or raise DATASERVICE_CACHE_BYTES"
            logger.warning(message, need, f"{self._room:,}", advice)

    def expect(self, reader: Planned, positions: Positions, is_due: bool) -> None:
        raise NotImplementedError

    def _expect_shard(self, reader: Planned, shard: int, is_due: bool) -> None:
        raise NotImplementedError

    def _expect_without_room(self, reader: Planned, positions: Positions) -> None:
        raise NotImplementedError

    def _bytes_of_shard(self, reader: Planned, shard: int) -> int:
        raise NotImplementedError

    def _has_seen_all(self) -> bool:
        raise NotImplementedError

    def _forget(self) -> None:
        """Forgets what it has announced."""
        raise NotImplementedError

    def _cancel(self) -> None:
        """Drops the work that has not begun."""
        raise NotImplementedError


class _BlockPlanner(_Planner):
    """For a reader that takes its records straight from the files' bytes."""

    def __init__(self, files: Files) -> None:
        super().__init__(files, int(files.sizes.sum()), is_needed=files.remote)
        self._file_blocks = -(-files.sizes // blocks.BLOCK_BYTES)
        self._all_blocks = int(self._file_blocks.sum())
        self._tasks: list[Task[None]] = []
        self._forget()

    def _forget(self) -> None:
        self._seen: dict[int, set[int]] = collections.defaultdict(set)
        self._seen_count = 0

    def _has_seen_all(self) -> bool:
        return self._seen_count == self._all_blocks and self._total_bytes <= self._room

    def _cancel(self) -> None:
        for task in self._tasks:
            task.cancel()
        self._tasks = []

    def expect(self, reader: Planned, positions: Positions, is_due: bool) -> None:
        if self._total_bytes <= self._room:
            file_plans.set_plan(reader.files, file_plans.IN_BLOCKS)
            self._fetch_unseen(reader.files, reader.byte_ranges(positions), is_due)
        elif is_due:
            self._expect_without_room(reader, positions)

    def _expect_without_room(self, reader: Planned, positions: Positions) -> None:
        request_exactly(reader.files, reader.byte_ranges(positions))

    def _expect_shard(self, reader: Planned, shard: int, is_due: bool) -> None:
        self._tasks = [task for task in self._tasks if not task.has_begun]
        self._tasks += self._fetch_unseen(reader.files, reader.shard_ranges(shard), is_due)

    def _fetch_unseen(self, files: Files, wanted: Iterable[ByteRanges], is_due: bool) -> list[Task[None]]:
        tasks = []
        for ranges in wanted:
            seen = self._seen[ranges.file]
            if len(seen) < self._file_blocks[ranges.file] and (new := blocks_in(ranges, files) - seen):
                seen |= new
                self._seen_count += len(new)
                tasks += fetch_blocks(files, ranges.file, new, is_due)
        return tasks

    def _bytes_of_shard(self, reader: Planned, shard: int) -> int:
        if len(reader.edges) - 1 == len(reader.files):
            return int(reader.files.sizes[shard])
        records = int(reader.edges[shard + 1] - reader.edges[shard])
        return self._total_bytes * records // max(int(reader.edges[-1]), 1)


class _DecodingPlanner(_Planner):
    """For a reader that decodes whole shards into the cache. Each takes memory, so only a few are decoded at once."""

    def __init__(self, files: Files, shard_bytes: list[int]) -> None:
        super().__init__(files, sum(shard_bytes), is_needed=True)
        self._shard_bytes = shard_bytes
        self._queue = TaskQueue(max(1, min(_MOST_DECODED_AT_ONCE, _DECODED_AT_ONCE_BYTES // max(shard_bytes))))
        self._forget()

    def _forget(self) -> None:
        self._seen: set[int] = set()

    def _has_seen_all(self) -> bool:
        return len(self._seen) == len(self._shard_bytes) and self._total_bytes <= self._room

    def _cancel(self) -> None:
        self._queue.clear()

    def expect(self, reader: Planned, positions: Positions, is_due: bool) -> None:
        shards = list(dict.fromkeys(routing.find(reader.edges, positions)[0].tolist()))
        if self._total_bytes <= self._room:
            self.lacks_room = False
        else:
            if len(shards) > _SHARDS_OF_A_RUN_IN_ORDER:
                self.lacks_room = True
                if is_due:
                    need = f"a shuffle reads from all shards, which take {self._total_bytes:,} bytes when decoded"
                    self._warn(need, "Write shuffle(shards=16)")
                return
            self._seen &= set(shards)
        for shard in shards:
            self._expect_shard(reader, shard, is_due)

    def _expect_without_room(self, reader: Planned, positions: Positions) -> None:
        """Each read decodes its shard."""

    def _expect_shard(self, reader: Planned, shard: int, is_due: bool) -> None:
        if shard not in self._seen:
            self._seen.add(shard)
            self._queue.add(functools.partial(_prepare, weakref.ref(reader), shard))

    def _bytes_of_shard(self, reader: Planned, shard: int) -> int:
        return self._shard_bytes[shard]


def _prepare(reference: weakref.ref[Planned], shard: int) -> None:
    """Work that still waits must not keep a dropped dataset alive."""
    if (reader := reference()) is not None:
        reader.prepare_shard(shard)


_planners: weakref.WeakKeyDictionary[Planned, _Planner] = weakref.WeakKeyDictionary()


def _planner_of(reader: Planned) -> _Planner:
    if reader not in _planners:
        shards = range(0 if reader.edges is None else len(reader.edges) - 1)
        shard_bytes = [int(reader.prepared_bytes(shard)) for shard in shards]
        files = reader.files
        _planners[reader] = _DecodingPlanner(files, shard_bytes) if any(shard_bytes) else _BlockPlanner(files)
    return _planners[reader]
