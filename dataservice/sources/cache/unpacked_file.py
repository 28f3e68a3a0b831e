"""The contents of a compressed file, which are unpacked into the host cache so that they can be read at any offset."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

from dataservice.sources import decoded
from dataservice.sources.cache import blocks, host_cache
from dataservice.sources.cache.blocks import block_entry, blocks_of
from dataservice.sources.cache.host_cache import Entry

_PATIENCE_SECONDS = 600.0
_MOST_HELD_BYTES = 2 << 30


class UnpackedFile:
    """A stream can only be unpacked from its start, so one absent block costs the whole file.

    Args:
        identity: Names the version of the compressed file.
        unpack: Gives the contents in chunks, up to any damage.
        size: How many bytes that is.
        lacks_room: Whether the cache would drop the contents before they are read.
    """

    def __init__(
        self, identity: str, unpack: Callable[[], Generator[bytes, None, None]], size: int, lacks_room: bool = False
    ) -> None:
        self._identity = f"unpacked {identity}"
        self._unpack = unpack
        self._size = size
        self._lacks_room = lacks_room
        self._cache = host_cache.shared()
        self._held_key = f"{self._cache.folder} {self._identity}"
        self._whole = decoded.recall(self._held_key)

    def _entry(self, number: int) -> Entry:
        return block_entry(self._cache, self._identity, blocks.BLOCK_BYTES, number)

    def storing(self) -> Generator[bytes, None, None]:
        """Unpacks the file, and stores each block as it yields it."""
        with contextlib.closing(self._unpack()) as chunks:
            for number, block in enumerate(_in_blocks(chunks)):
                self._cache.store(self._entry(number), block)
                yield block

    def prepare(self) -> None:
        """Unpacks the file unless all its blocks are present, or another thread of the machine is unpacking it."""
        with self._cache.locks.holding(self._entry(-1).lock, 0) as is_held:
            present = [self._cache.renew(self._entry(number)) for number in blocks_of(0, self._size)]
            if is_held and not all(present):
                for _ in self.storing():
                    pass

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self._size)
        data = self._at_hand(offset, stop)
        if data is not None:
            return data
        limit = self._cache.limit
        memory_holds_more = self._lacks_room and limit < decoded.HELD_BYTES
        if memory_holds_more or self._cache.is_failing or self._size > limit:
            return self._unpack_to_memory(offset, stop)
        with self._cache.locks.holding(self._entry(-1).lock, _PATIENCE_SECONDS):
            data = self._cached(offset, stop)
            return _part(self.storing(), offset, stop) if data is None else data

    def _unpack_to_memory(self, offset: int, stop: int) -> bytes:
        """Without this, each record would cost the whole file."""
        with contextlib.closing(self._unpack()) as chunks:
            if self._size > _MOST_HELD_BYTES:
                return _part(itertools.islice(_in_blocks(chunks), blocks_of(offset, stop).stop), offset, stop)
            contents = bytearray()
            for chunk in chunks:
                contents += chunk
        self._whole = memoryview(contents)
        decoded.hold(self._held_key, self._whole)
        return bytes(self._whole[offset:stop])

    def _at_hand(self, offset: int, stop: int) -> bytes | None:
        if isinstance(self._whole, memoryview):
            return bytes(self._whole[offset:stop])
        return self._cached(offset, stop)

    def _cached(self, offset: int, stop: int) -> bytes | None:
        parts = []
        for number in blocks_of(offset, stop) if offset < stop else ():
            base = number * blocks.BLOCK_BYTES
            start = max(offset - base, 0)
            part = self._cache.read(self._entry(number), start, min(stop - base, blocks.BLOCK_BYTES) - start)
            if part is None:
                return None
            parts.append(part)
        return b"".join(parts)


def _part(all_blocks: Iterator[bytes], offset: int, stop: int) -> bytes:
    wanted = blocks_of(offset, stop)
    joined = b"".join(block for number, block in enumerate(all_blocks) if number in wanted)
    first = wanted.start * blocks.BLOCK_BYTES
    return joined[offset - first : stop - first]


def _in_blocks(chunks: Iterator[bytes]) -> Iterator[bytes]:
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= blocks.BLOCK_BYTES:
            yield bytes(memoryview(pending)[: blocks.BLOCK_BYTES])
            del pending[: blocks.BLOCK_BYTES]
    if pending:
        yield bytes(pending)
