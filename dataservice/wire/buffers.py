"""Memory for the frames that a reader receives: recycled private buffers, or slots of a task's shared file.

Both come back through a Loan's callback, which may run in any thread and inside the garbage collector. So
they take no lock.
"""

import collections
import contextlib
import os
from collections.abc import Callable

from dataservice import linux
from dataservice._native.memory import MAX_FRAME_BYTES, Buffer, Loan, loan_count
from dataservice.errors import DataLoss

SLOT_STRIDE = MAX_FRAME_BYTES
"""A task's shared file is sparse, with room for the largest frame in each slot."""

_POOLED_FROM = 1 << 16
_IDLE_BUFFERS = 8
_CACHED_MAPPINGS = 512
_MAX_LOANS = 16_384  # the kernel allows a process about 65,000 mappings


def rounded_up(size: int) -> int:
    """To one of eight steps per doubling, so that frames of about one size fit one buffer."""
    step = max(1 << max(size.bit_length() - 4, 0), 4096)
    return -(-size // step) * step


class BufferPool:
    """Writing to a fresh buffer faults in every page, which is several times slower than the copy."""

    def __init__(self) -> None:
        self._idle: collections.deque[Buffer] = collections.deque(maxlen=_IDLE_BUFFERS)

    def allocate(self, size: int) -> Loan | Buffer:
        if size < _POOLED_FROM:
            return Buffer.allocate(size)
        with contextlib.suppress(IndexError):
            while True:
                buffer = self._idle.pop()
                if size <= buffer.size <= 2 * size:
                    return Loan(buffer, size, self._idle.append)
        return Loan(Buffer.allocate(rounded_up(size + size // 16)), size, self._idle.append)

    def close(self) -> None:
        self._idle.clear()
        self._idle = collections.deque(maxlen=0)


class SlotMappings:
    """Owns a descriptor of a task's shared file, and keeps recent slots mapped: a new mapping faults again."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._cache: dict[int, Buffer] = {}

    def map(self, slot: int, size: int) -> Buffer:
        buffer = self._cache.pop(slot, None)
        if buffer is None or buffer.size < size:
            if size > SLOT_STRIDE or slot * SLOT_STRIDE + size > os.fstat(self.descriptor).st_size:
                raise DataLoss(f"slot {slot}, of {size} bytes, lies outside its shared file")
            buffer = Buffer.map(self.descriptor, slot * SLOT_STRIDE, min(2 * rounded_up(size), SLOT_STRIDE))
        self._cache[slot] = buffer
        if len(self._cache) > _CACHED_MAPPINGS:
            del self._cache[next(iter(self._cache))]
        return buffer

    def borrow(self, slot: int, size: int, give_back: Callable[[Buffer], None]) -> Loan | Buffer:
        """The slot's frame. If the caller keeps very many, a copy, and the slot is given back at once."""
        loan = Loan(self.map(slot, size), size, give_back)
        if loan_count() <= _MAX_LOANS:
            return loan
        copy = Buffer.allocate(size)
        memoryview(copy)[:] = memoryview(loan)
        return copy

    def close(self) -> None:
        self._cache.clear()
        os.close(self.descriptor)


def discard(buffer: Buffer) -> None:
    """Frees a slot that its worker will never use again."""
    linux.discard_from_mapping(buffer.address, buffer.size)
