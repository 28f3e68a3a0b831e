"""Decides which slot of a task's memory file holds which frame, and when a slot's memory is freed.

A slot is neither used again nor freed while it has a pin. The run that fills it, the stream that holds it, each send
and each loan to a reader have one pin each. A slot without pins is *warm* while it still has its memory, and is used
again first, because fresh pages are many times slower to write.

A reader normally returns its loans. When its connection or the task ends first, the reader may still be using them,
or may be stopped and use them later. Those loans are *stranded*. They keep their pins until the reader has no
descriptor and no mapping of the file left. If the task ends before then, the worker closes the file without touching
the stranded slots. The kernel frees them when the last reader lets go of the file.

All slots lie in one sparse file, unless `ulimit -f` forbids a file of that size. Each further slot then has a file of
its own. A reader is never lent such a slot, so it holds one descriptor however many batches it keeps.
"""

import collections
import enum
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from dataservice.wire.buffers import SLOT_STRIDE, rounded_up
from dataservice.worker.core import commands
from dataservice.worker.core.commands import Commands, FileId, SlotAddress

_IDLE_SECONDS = 2.0
_SLACK_BYTES = 1 << 20
_VIEWED_BYTES = 1 << 15  # readers copy out of a smaller frame, and so never keep it


class FileState(enum.Enum):
    OPEN = enum.auto()
    CLOSING = enum.auto()
    """The task has ended. Each slot is freed as soon as it loses its last pin."""
    CLOSED = enum.auto()


@dataclass(eq=False)
class Slot:
    table: "SlotTable"
    address: SlotAddress
    has_own_file: bool
    stage: int = 0
    executor: int = 0
    node: int | None = None
    """The NUMA node of the executor that has filled it, if that keeps to one."""
    pins: int = 0
    reader_pins: int = 0
    """Those of the pins that belong to sends and loans."""
    size: int = 0
    """The size of its frame."""
    resident: int = 0
    """How much memory it has."""
    unpinned_at: float = 0.0
    needed_at: float = 0.0
    """When a frame last took a fair part of its memory."""

    def pin(self) -> None:
        self.pins += 1

    def unpin(self) -> None:
        self.pins -= 1
        self.table.on_unpinned(self)

    def pin_for_reader(self) -> None:
        self.reader_pins += 1
        self.pin()

    def unpin_for_reader(self) -> None:
        self.reader_pins -= 1
        self.unpin()


class SlotTable:
    """The slots of one file. `size_limit` is the largest file that this process may make."""

    def __init__(self, file: FileId, size_limit: float, clock: Callable[[], float], queue: Commands) -> None:
        self.file = file
        self.state = FileState.OPEN
        self.slots: list[Slot] = []
        self._size_limit = size_limit
        self._clock = clock
        self._queue = queue
        self._warm: dict[tuple[int, int | None], dict[int, list[Slot]]] = collections.defaultdict(dict)
        """By stage, whose frames are alike in size, and node. Then by the executor that has them mapped."""
        self._cold: list[Slot] = []
        self._pinned: set[Slot] = set()
        self._borrower_numbers = itertools.count()
        self._stranded: dict[int, list[Slot]] = {}
        """By borrower, with one entry for each loan."""
        self._checks_under_way = 0

    def take(self, stage: int, executor: int, node: int | None = None) -> Slot:
        """A slot for a run, with that run's pin."""
        warm = self._warm[stage, node]
        if warm:
            owner = executor if executor in warm else next(iter(warm))
            slot = warm[owner].pop()
            if not warm[owner]:
                del warm[owner]
        else:
            slot = self._cold.pop() if self._cold else self._add_slot()
        slot.stage = stage
        slot.node = node
        slot.executor = executor
        slot.pin()
        self._pinned.add(slot)
        return slot

    def _add_slot(self) -> Slot:
        number = len(self.slots)
        has_own_file = (number + 1) * SLOT_STRIDE > self._size_limit
        slot = Slot(self, SlotAddress(self.file, number), has_own_file)
        self.slots.append(slot)
        self._queue.append(commands.AddSlot(slot.address, has_own_file))
        return slot

    def filled(self, slot: Slot, size: int) -> None:
        slot.size = size
        slot.resident = max(size, slot.resident)
        if slot.resident <= 4 * size + _SLACK_BYTES:
            slot.needed_at = self._clock()
        # A small frame, such as a shard's last, is soon given back, and the next large one would fault in every page.
        elif size >= _VIEWED_BYTES or self._clock() - slot.needed_at > _IDLE_SECONDS:
            self._free(slot, rounded_up(size))

    def on_unpinned(self, slot: Slot) -> None:
        if not slot.pins:
            self._pinned.remove(slot)
            slot.unpinned_at = self._clock()
            self._warm[slot.stage, slot.node].setdefault(slot.executor, []).append(slot)
        self._go_on_closing()

    # Borrowers

    def new_borrower(self) -> int:
        return next(self._borrower_numbers)

    def strand(self, borrower: int, loans: list[Slot]) -> None:
        """Takes over the pins of loans that the borrower can no longer return."""
        if loans:
            self._stranded[borrower] = loans
            self._go_on_closing()

    def _check_borrowers(self) -> None:
        if self._stranded:
            self._checks_under_way += 1
            self._queue.append(commands.CheckBorrowers(self.file, list(self._stranded)))

    def borrowers_checked(self, gone: list[int]) -> None:
        """Ends the stranded loans of the borrowers that have let go of the file."""
        for borrower in gone:
            for slot in self._stranded.pop(borrower, ()):
                slot.unpin_for_reader()
        self._checks_under_way -= 1
        self._go_on_closing()

    # Freeing

    def trim(self) -> None:
        """Frees the memory of the slots that have not been needed lately."""
        self._check_borrowers()
        self._free_idle(_IDLE_SECONDS)

    def _free_idle(self, idle_seconds: float) -> None:
        cutoff = self._clock() - idle_seconds
        for by_executor in self._warm.values():
            for executor, slots in list(by_executor.items()):
                idle = [slot for slot in slots if slot.unpinned_at <= cutoff]
                del slots[: len(idle)]
                for slot in idle:
                    self._free(slot, 0)
                    self._cold.append(slot)
                if not slots:
                    del by_executor[executor]

    def _free(self, slot: Slot, start: int) -> None:
        self._queue.append(commands.FreeSlotMemory(slot.address, start))
        slot.resident = start

    def close(self) -> None:
        """Takes effect slot by slot. A batch that a reader keeps holds the file, so the rest must be freed."""
        self._check_borrowers()
        self.state = FileState.CLOSING
        self._go_on_closing()

    def _go_on_closing(self) -> None:
        if self.state is not FileState.CLOSING:
            return
        self._free_idle(0)
        stranded_pins = sum(map(len, self._stranded.values()))
        if not self._checks_under_way and sum(slot.pins for slot in self._pinned) == stranded_pins:
            self.state = FileState.CLOSED
            self._queue.append(commands.CloseFile(self.file))
