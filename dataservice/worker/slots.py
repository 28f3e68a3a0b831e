"""A task's shared memory, whose slots each hold one frame and are used again while they are warm.

A slot is neither used again nor freed while it has a pin. The run that fills it, the stream that holds it, each send
and each loan to a reader have one pin each.

A reader normally returns its loans. When its connection or the task ends first, the reader may still be using them,
or may be stopped and use them later. Those loans are *stranded*, and they keep their pins until the reader has no
descriptor and no mapping of the file left. The kernel tells that: each reader is sent a descriptor that holds a lock
of its own. If the task ends before then, the worker closes the file without touching the stranded slots. The kernel
frees them when the last reader lets go of the file.

All slots lie in one sparse file, unless `ulimit -f` forbids a file of that size. Each further slot then has a file of
its own. A reader is never lent such a slot, so it holds one descriptor however many batches it keeps.
"""

import collections
import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass

from dataservice import linux
from dataservice._native.frame import Frame
from dataservice._native.memory import Arena
from dataservice.wire.buffers import SLOT_STRIDE, SlotMappings, rounded_up

_FILE_NAME = "dataservice-frames"
_IDLE_SECONDS = 2.0
_SLACK_BYTES = 1 << 20
_VIEWED_BYTES = 1 << 15  # readers copy out of a smaller frame, and so never keep it


@dataclass(eq=False)
class Slot:
    file: "SlotFile"
    number: int
    stage: int = 0
    executor: int = 0
    pins: int = 0
    reader_pins: int = 0
    """Those of the pins that belong to sends and loans."""
    size: int = 0
    resident: int = 0
    freed_at: float = 0.0
    needed_at: float = 0.0
    """When a frame last took a fair part of its memory."""

    def unpin(self) -> None:
        self.pins -= 1
        if not self.pins:
            self.file.give_back(self)

    def pin_for_reader(self) -> None:
        self.pins += 1
        self.reader_pins += 1

    def unpin_for_reader(self) -> None:
        self.reader_pins -= 1
        self.unpin()


class SlotFile:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._size_limit = linux.file_size_limit()
        self._mappings = SlotMappings(linux.memory_file(_FILE_NAME))
        self.descriptor = self._mappings.descriptor
        self.own_files: dict[int, SlotMappings] = {}
        """By number, for the slots that do not fit into the main file."""
        self._warm: dict[int, dict[int, list[Slot]]] = collections.defaultdict(dict)
        """By stage, whose frames are alike in size, and by the executor that has them mapped."""
        self._cold: list[int] = []
        self._count = 0
        self._in_use: set[Slot] = set()
        self._borrowers = itertools.count()
        self._stranded: dict[int, list[Slot]] = {}
        """By borrower, with one entry for each loan."""
        self._closing = False
        self._closed = False

    def take(self, stage: int, executor: int) -> Slot:
        warm = self._warm[stage]
        free = warm.get(executor) or max(warm.values(), key=len, default=None)
        if free:
            slot = free.pop()
        elif self._cold:
            slot = Slot(self, self._cold.pop())
        else:
            slot = self._add_slot()
        slot.stage, slot.executor, slot.pins = stage, executor, 1
        self._in_use.add(slot)
        return slot

    def _add_slot(self) -> Slot:
        number = self._count
        self._count += 1
        main_size = self._count * SLOT_STRIDE
        if main_size <= self._size_limit:
            os.ftruncate(self.descriptor, main_size)
        else:
            file = self.own_files[number] = SlotMappings(linux.memory_file(_FILE_NAME))
            os.ftruncate(file.descriptor, min(SLOT_STRIDE, self._size_limit))
        return Slot(self, number)

    def _locate(self, slot: Slot) -> tuple[SlotMappings, int]:
        """The file that holds the slot, and the slot's index in that file."""
        own_file = self.own_files.get(slot.number)
        return (self._mappings, slot.number) if own_file is None else (own_file, 0)

    def filled(self, slot: Slot, size: int) -> None:
        slot.size, slot.resident = size, max(size, slot.resident)
        if slot.resident <= 4 * size + _SLACK_BYTES:
            slot.needed_at = self._clock()
        # A small frame, such as a shard's last, is soon given back, and the next large one would fault in every page.
        elif size >= _VIEWED_BYTES or self._clock() - slot.needed_at > _IDLE_SECONDS:
            self._discard(slot, rounded_up(size))

    def frame(self, slot: Slot) -> Frame:
        file, index = self._locate(slot)
        return Frame(memoryview(file.map(index, slot.size))[: slot.size])

    def arena(self, slot: Slot) -> Arena:
        file, index = self._locate(slot)
        return Arena(file.descriptor, index * SLOT_STRIDE)

    def give_back(self, slot: Slot) -> None:
        self._in_use.remove(slot)
        slot.freed_at = self._clock()
        self._warm[slot.stage].setdefault(slot.executor, []).append(slot)
        self._go_on_closing()

    # Readers

    def open_for_borrower(self) -> tuple[int, int]:
        """Returns a new borrower's number, and a descriptor of the main file. The caller sends and closes that."""
        borrower = next(self._borrowers)
        return borrower, linux.open_with_lock(self.descriptor, borrower)

    def strand(self, borrower: int, loans: list[Slot]) -> None:
        """Takes over the pins of loans that the borrower can no longer return."""
        if not loans:
            return
        self._stranded[borrower] = loans
        self._go_on_closing()

    def _reclaim(self) -> None:
        """Ends the stranded loans of the borrowers that have let go of the file."""
        gone = [borrower for borrower in self._stranded if not linux.is_locked(self.descriptor, borrower)]
        loans = [slot for borrower in gone for slot in self._stranded.pop(borrower)]
        for slot in loans:
            slot.unpin_for_reader()

    # Freeing

    def trim(self) -> None:
        """Frees the memory of the slots that have not been needed lately."""
        self._reclaim()
        self._free_idle(_IDLE_SECONDS)

    def _free_idle(self, idle_seconds: float) -> None:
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
        file, index = self._locate(slot)
        linux.discard_from_file(file.descriptor, index * SLOT_STRIDE + start, SLOT_STRIDE - start)
        slot.resident = start

    def close(self) -> None:
        """Takes effect slot by slot. A batch that a reader keeps holds the file, so the rest must be freed."""
        self._reclaim()
        self._closing = True
        self._go_on_closing()

    def _go_on_closing(self) -> None:
        if not self._closing or self._closed:
            return
        self._free_idle(0)
        stranded_pins = sum(map(len, self._stranded.values()))
        if sum(slot.pins for slot in self._in_use) == stranded_pins:
            self._closed = True
            for file in (self._mappings, *self.own_files.values()):
                file.close()
