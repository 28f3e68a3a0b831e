"""An open remote file, which is read through the host cache.

A read takes its bytes from the first of these that has them:

1. The blocks that this object holds in memory, or is fetching because `expect` announced them.
2. The blocks in the host cache.
3. The ranges that a planner has requested, where the data does not fit the cache.
4. The store. Bytes that were announced come as whole blocks. Others, such as a header, are requested exactly, and are
   cached as an entry of their own.
"""

import functools
import weakref

from dataservice.sources.cache import blocks, file_plans
from dataservice.sources.cache.blocks import Held, RemoteBlocks, blocks_of, merged
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.files import Files
from dataservice.sources.source_file import File

_FIRST_BLOCKS_AHEAD = 16
_MIN_BLOCKS_AHEAD = 8
_PROCESS_BLOCKS_AHEAD = 64
"""The files that a process reads in order divide these among them."""

_read_in_order: "weakref.WeakSet[CachedFile]" = weakref.WeakSet()


class CachedFile:
    """For one thread at a time."""

    def __init__(self, file: File, files: Files) -> None:
        self.file = file
        self.chunk_bytes = blocks.BLOCK_BYTES
        self._files = files
        self._blocks = RemoteBlocks(file, files)
        self._held: Held = {}
        self._tasks: dict[int, Task[Held]] = {}
        self._expected = range(0)
        self._next_ahead = 0
        self._follows_plan = True
        self._last_start = 0
        self._last_range = b""
        """The last small range that was read exactly. A parser often reads a file's start, and then parts of that."""

    def expect(self, start: int, stop: int) -> None:
        self._cancel()
        self._expected = blocks_of(start, min(stop, self.file.size))
        self._next_ahead = self._expected.start
        _read_in_order.add(self)

    def ignore_plan(self) -> None:
        """For a reader of a footer. A small read then brings no whole blocks, which nobody else would use."""
        self._follows_plan = False

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.file.size)
        if offset >= stop:
            return b""
        numbers = blocks_of(offset, stop)
        parts: list[bytes] = []
        for number in numbers:
            base = number * blocks.BLOCK_BYTES
            start = max(offset - base, 0)
            end = min(stop - base, blocks.BLOCK_BYTES)
            part = self._at_hand(number, start, end)
            if part is None:
                rest = self._outside_blocks(number, base + start, stop)
                if rest is not None:
                    return b"".join([*parts, rest])
                self._hold(number, self._blocks.load(number, min(numbers.stop, number + 2 * blocks.REQUEST_BLOCKS)))
                part = self._held[number][start:end]
            parts.append(part)
        return b"".join(parts)

    def _at_hand(self, number: int, start: int, end: int) -> bytes | None:
        if number in self._expected:
            self._fetch_ahead(number)
        if (task := self._tasks.get(number)) is not None:
            self._tasks = {other: its for other, its in self._tasks.items() if its is not task}
            self._hold(number, task.result())
        if number in self._held:
            return self._held[number][start:end]
        return self._blocks.cache.read(self._blocks.entry(number), start, end - start)

    def _hold(self, number: int, new: Held) -> None:
        """Lets go of the blocks before this one, unless the server would send the whole file again for them."""
        if self._blocks.remote.takes_ranges:
            self._held = {other: block for other, block in self._held.items() if number <= other in self._expected}
        self._held |= new

    def _fetch_ahead(self, number: int) -> None:
        share = max(_MIN_BLOCKS_AHEAD, _PROCESS_BLOCKS_AHEAD // max(len(_read_in_order), 1))
        ahead = min(share, _FIRST_BLOCKS_AHEAD + number - self._expected.start)
        self._next_ahead = max(self._next_ahead, number)
        if self._tasks and min(self._tasks) < number:  # the reader has skipped them
            self._tasks = {other: task for other, task in self._tasks.items() if other >= number}
        while self._next_ahead < min(number + ahead, self._expected.stop):
            is_first = self._next_ahead == self._expected.start  # one block alone comes sooner
            stop = min(self._next_ahead + (1 if is_first else blocks.REQUEST_BLOCKS), self._expected.stop)
            absent = self._blocks.absent(one for one in range(self._next_ahead, stop) if one not in self._held)
            if absent and self._tasks and not self._blocks.remote.takes_ranges:
                return  # the answer to the first request may be the whole file
            for request in merged(absent):
                task = Task(functools.partial(self._blocks.fetch, request), is_urgent=request.start == number)
                self._tasks |= dict.fromkeys(request, task)
            self._next_ahead = stop

    def _outside_blocks(self, number: int, start: int, stop: int) -> bytes | None:
        """None if these bytes should be fetched as whole blocks."""
        if number in self._expected or self._blocks.remote.takes_ranges is False:
            return None
        if self._last_start <= start and stop <= self._last_start + len(self._last_range):
            return self._last_range[start - self._last_start : stop - self._last_start]
        data = self._range(start, stop)
        if data is not None and len(data) <= blocks.BLOCK_BYTES:
            self._last_start = start
            self._last_range = data
        return data

    def _range(self, start: int, stop: int) -> bytes | None:
        plan = file_plans.plan_of(self._files, self.file) if self._follows_plan else None
        if isinstance(plan, file_plans.Ranges):
            requested = plan.take(start, stop)
            return self._exactly(start, stop) if requested is None else requested
        if plan is file_plans.IN_BLOCKS or self.file.size <= blocks.BLOCK_BYTES or stop - start >= blocks.BLOCK_BYTES:
            return None if self._blocks.cache.limit else self._exactly(start, stop)
        key = f"range {start} {stop} {self._blocks.identity}"
        return bytes(self._blocks.cache.get(key, functools.partial(self._exactly, start, stop)))

    def _exactly(self, start: int, stop: int) -> bytes:
        data, whole = self._blocks.exactly(start, stop)
        self._held |= whole
        return data

    def _cancel(self) -> None:
        for task in self._tasks.values():
            task.cancel()
        self._tasks = {}

    def close(self) -> None:
        self._held = {}
        self._last_range = b""
        if self._expected:
            self._cancel()
            _read_in_order.discard(self)
