"""A task's shared file, whose slots each hold one frame and are used again while they are warm."""

import collections
import os
from collections.abc import Callable
from dataclasses import dataclass

from dataservice import linux
from dataservice._native.frame import Frame
from dataservice._native.memory import Arena
from dataservice.wire.buffers import SLOT_STRIDE, SlotMappings, rounded_up

_IDLE_SECONDS = 2.0
_SLACK_BYTES = 1 << 20
_VIEWED_BYTES = 1 << 15  # readers copy out of a smaller frame, and so never keep it


@dataclass(eq=False)
class Slot:
    """In use until every pin is gone: the stream's, and those of sends and loans."""

    file: "SlotFile"
    number: int
    stage: int = 0
    executor: int = 0
    pins: int = 0
    size: int = 0
    resident: int = 0
    freed_at: float = 0.0
    needed_at: float = 0.0
    """When a frame last took a fair part of its memory."""
    abandoned: bool = False

    def unpin(self) -> None:
        self.pins -= 1
        if not self.pins:
            self.file.give_back(self)


class SlotFile:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._mappings = SlotMappings(linux.memory_file("dataservice-frames"))
        self.descriptor = self._mappings.descriptor
        self._warm: dict[int, dict[int, list[Slot]]] = collections.defaultdict(dict)
        """By stage, whose frames are alike in size, and by the executor that has them mapped."""
        self._cold: list[int] = []
        self._count = self._in_use = 0
        self._closed = False

    def take(self, stage: int, executor: int) -> Slot:
        warm = self._warm[stage]
        free = warm.get(executor) or max(warm.values(), key=len, default=None)
        if free:
            slot = free.pop()
        elif self._cold:
            slot = Slot(self, self._cold.pop())
        else:
            os.ftruncate(self.descriptor, (self._count + 1) * SLOT_STRIDE)
            slot, self._count = Slot(self, self._count), self._count + 1
        slot.stage, slot.executor, slot.pins = stage, executor, 1
        self._in_use += 1
        return slot

    def filled(self, slot: Slot, size: int) -> None:
        slot.size, slot.resident = size, max(size, slot.resident)
        if slot.resident <= 4 * size + _SLACK_BYTES:
            slot.needed_at = self._clock()
        # A small frame, such as a shard's last, is soon given back, and the next large one would fault in every page.
        elif size >= _VIEWED_BYTES or self._clock() - slot.needed_at > _IDLE_SECONDS:
            self._discard(slot, rounded_up(size))

    def frame(self, slot: Slot) -> Frame:
        return Frame(memoryview(self._mappings.map(slot.number, slot.size))[: slot.size])

    def arena(self, slot: Slot) -> Arena:
        return Arena(self.descriptor, slot.number * SLOT_STRIDE)

    def give_back(self, slot: Slot) -> None:
        self._in_use -= 1
        if not slot.abandoned:  # if it is, a reader may still use it, and will free it
            slot.freed_at = self._clock()
            self._warm[slot.stage].setdefault(slot.executor, []).append(slot)
        if self._closed:
            self.close()

    def trim(self, idle_seconds: float = _IDLE_SECONDS) -> None:
        """Frees the memory of the slots that have not been needed lately."""
        cutoff = self._clock() - idle_seconds
        for by_executor in self._warm.values():
            for executor, slots in list(by_executor.items()):
                idle = [slot for slot in slots if slot.freed_at <= cutoff]
                del slots[: len(idle)]
                for slot in idle:
                    self._discard(slot, 0)
                    self._cold.append(slot.number)
                if not slots:
                    del by_executor[executor]

    def _discard(self, slot: Slot, start: int) -> None:
        linux.discard_from_file(self.descriptor, slot.number * SLOT_STRIDE + start, SLOT_STRIDE - start)
        slot.resident = start

    def close(self) -> None:
        """Takes effect slot by slot. A batch that a reader keeps holds the file, so the rest must be freed."""
        self._closed = True
        self.trim(0)
        if not self._in_use:
            self._mappings.close()
