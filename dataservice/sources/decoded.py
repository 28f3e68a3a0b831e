"""Bytes that are decoded once for a machine, kept in the host cache, and then read in small parts."""

import collections
import os
import threading
from collections.abc import Callable, Iterable

from dataservice.errors import DataLoss
from dataservice.sources import storage
from dataservice.sources.cache import host_cache
from dataservice.sources.cache.blocks import RemoteBlocks
from dataservice.sources.files import Files
from dataservice.sources.source_file import File, in_threads

HELD_BYTES = 512 << 20
"""Of the entries that a process keeps mapped, or in its own memory if the cache has no room for them."""

_MAX_HELD = 2048


class Decoded:
    """One entry. If `make` raises DataLoss, the process remembers that, and does not decode again for each row.

    `key` names everything that the contents depend on.
    """

    def __init__(self, key: str, make: Callable[[], bytes | memoryview]) -> None:
        self._make = make
        self._key = key
        self._cache = host_cache.shared()
        self._held_key = f"{self._cache.folder} {key}"

    def read(self, offset: int, size: int) -> bytes:
        """Verifies only the pages that it reads, so a row of a large entry costs little."""
        held = recall(self._held_key)
        if held is None:
            data = self._cache.read(self._cache.entry(self._key), offset, size)
            if data is not None:
                return data
            held = self._load()
        if isinstance(held, str):
            raise DataLoss(held)
        return bytes(held[offset : offset + size])

    def _load(self) -> memoryview | str:
        held: memoryview | str
        try:
            held = self._cache.get(self._key, self._make)
        except DataLoss as error:
            held = str(error)
        hold(self._held_key, held)
        return held

    def prepare(self) -> None:
        """Makes the entry for later reads, unless it exists."""
        if self._cache.limit:
            self._cache.prepare(self._key, self._make)

    def _is_absent(self) -> bool:
        return recall(self._held_key) is None and not self._cache.renew(self._cache.entry(self._key))


def load_together(entries: Iterable[Decoded]) -> None:
    """Makes the absent entries at the same time, for those that wait on a store."""
    in_threads(Decoded._load, list(filter(Decoded._is_absent, entries)))


def read_to_decode(file: File, files: Files, start: int, stop: int) -> bytes:
    """Remote bytes that are about to be decoded stay out of the cache, where they would push out what they become."""
    stop = min(stop, file.size)
    if start >= stop:
        return b""
    if file.remote:
        blocks = RemoteBlocks(file, files)
        is_whole = stop - start == file.size
        if is_whole or blocks.remote.takes_ranges is not False:
            return blocks.exactly(start, stop)[0]
    with storage.open_file(file, files) as stored:
        return stored.read(start, stop - start)


def check_if_local(file: File, files: Files) -> None:
    """Raises if a local file has changed. Reading its decoded entry would not show that."""
    if not file.remote:
        with storage.open_file(file, files) as stored:
            stored.read(0, 0)


def hold(key: str, entry: memoryview | str) -> None:
    """Keeps the entry in this process, until newer ones take its place."""
    _held.add(key, entry)


def recall(key: str) -> memoryview | str | None:
    return _held.get(key)


class _Held:
    """The entries that this process used last. A text stands for an entry's damage."""

    def __init__(self) -> None:
        self._entries: collections.OrderedDict[str, memoryview | str] = collections.OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def get(self, key: str) -> memoryview | str | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def add(self, key: str, entry: memoryview | str) -> None:
        with self._lock:
            self._bytes += len(entry) - len(self._entries.pop(key, ""))
            self._entries[key] = entry
            while len(self._entries) > 1 and (self._bytes > HELD_BYTES or len(self._entries) > _MAX_HELD):
                self._bytes -= len(self._entries.popitem(last=False)[1])


def _forget_held() -> None:
    global _held
    _held = _Held()


_held = _Held()
os.register_at_fork(after_in_child=_forget_held)
