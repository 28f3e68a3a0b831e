"""Moves a remote file into the host cache in blocks, so that a machine requests each block once."""

import contextlib
import functools
import itertools
import os
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from dataservice.sources.cache import host_cache
from dataservice.sources.cache.host_cache import PATIENCE_SECONDS, Entry, HostCache
from dataservice.sources.files import Files
from dataservice.sources.lazy_attribute import lazy_attribute
from dataservice.sources.remote import RemoteFile
from dataservice.sources.source_file import File

BLOCK_BYTES = 1 << 20
REQUEST_BLOCKS = 4
"""Neighbouring blocks are merged into requests of up to this many."""

_ROOMY_BYTES_FOR_EACH_CORE = 512 << 20
"""In a cache of this size, a block that was fetched ahead is still there when it is read."""

Held: TypeAlias = dict[int, bytes]
"""Blocks in memory, by their numbers."""


def blocks_of(start: int, stop: int) -> range:
    return range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))


def merged(numbers: Iterable[int]) -> Iterator[range]:
    """One range for each request. The numbers must increase."""
    for _, group in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in group]
        for first in run[::REQUEST_BLOCKS]:
            yield range(first, min(first + REQUEST_BLOCKS, run[-1] + 1))


@functools.lru_cache(1 << 14)
def block_entry(cache: HostCache, identity: str, block_bytes: int, number: int) -> Entry:
    return cache.entry(f"block {block_bytes} {number} {identity}")


class RemoteBlocks:
    """Whoever requests a block holds its lock, until the block is stored. Any thread may use it."""

    def __init__(self, file: File, files: Files) -> None:
        self.file = file
        self.cache = host_cache.shared()
        self.identity = files.identity(file)
        self._storage_options = files.storage_options

    @lazy_attribute
    def remote(self) -> RemoteFile:
        return RemoteFile(self.file, self._storage_options)

    def entry(self, number: int) -> Entry:
        return block_entry(self.cache, self.identity, BLOCK_BYTES, number)

    def absent(self, numbers: Iterable[int]) -> list[int]:
        """Renews the blocks that are present."""
        return [number for number in numbers if not self.cache.renew(self.entry(number))]

    def fetch(self, numbers: range) -> Held:
        """Fetches those that are absent, and that nobody else is fetching. Returns what may not stay in the cache."""
        held: Held = {}
        is_kept = self.cache.limit < _ROOMY_BYTES_FOR_EACH_CORE * (os.cpu_count() or 1)
        with contextlib.ExitStack() as locks:
            own = [number for number in numbers if locks.enter_context(self._lock(number, 0))]
            for request in merged(self.absent(own)):
                held |= self._download(request, is_kept)
        return held

    def load(self, number: int, stop: int) -> Held:
        """This block for certain. The same request brings those below `stop`, as far as they are absent too."""
        size = min(BLOCK_BYTES, self.file.size - number * BLOCK_BYTES)
        with contextlib.ExitStack() as locks:
            locks.enter_context(self._lock(number, PATIENCE_SECONDS))
            if not self.remote.takes_ranges:
                locks.enter_context(self._lock(-1, PATIENCE_SECONDS))
            if (block := self.cache.read(self.entry(number), 0, size)) is not None:
                return {number: block}
            end = number + 1
            while end < stop and locks.enter_context(self._lock(end, 0)) and self.absent([end]):
                end += 1
            return self._request(range(number, end), is_kept=True)

    def exactly(self, start: int, stop: int) -> tuple[bytes, Held]:
        """Requests only these bytes, and stores nothing. A server that ignores ranges gives all blocks as well."""
        first, data = self.remote.fetch(start, stop)
        if len(data) == stop - start:
            return data, {}
        return data[start - first : stop - first], self._store(0, data, is_kept=True)

    def _lock(self, number: int, patience: float) -> contextlib.AbstractContextManager[bool]:
        """Number -1 stands for the whole file, which is what a server without ranges answers any request with."""
        return self.cache.locks.holding(self.entry(number).lock, patience)

    def _download(self, numbers: range, is_kept: bool) -> Held:
        if not self.remote.takes_ranges:
            with self._lock(-1, PATIENCE_SECONDS):
                if not self.remote.takes_ranges:  # the holder before may have found that it does
                    return self._request(numbers, is_kept) if self.absent(numbers) else {}
        return self._request(numbers, is_kept)

    def _request(self, numbers: range, is_kept: bool) -> Held:
        first, data = self.remote.fetch(numbers.start * BLOCK_BYTES, min(numbers.stop * BLOCK_BYTES, self.file.size))
        return self._store(first // BLOCK_BYTES, data, is_kept)

    def _store(self, first: int, data: bytes, is_kept: bool) -> Held:
        held = {}
        for number, start in enumerate(range(0, len(data), BLOCK_BYTES), first):
            block = memoryview(data)[start : start + BLOCK_BYTES]
            if not self.cache.store(self.entry(number), block) or is_kept:
                held[number] = data if len(block) == len(data) else bytes(block)
        return held
