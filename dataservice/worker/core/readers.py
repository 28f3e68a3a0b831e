"""Decides how a frame reaches a reader, and keeps the reader's loans.

A reader on this host is sent a descriptor of the task's memory file, and is then lent slots. Any other reader is sent
copies. A loan is *owned* if the reader has the frame to itself. An owner may write to the slot or free its memory, so
a slot that anybody else is reading is never lent as owned.
"""

from dataclasses import dataclass, field

from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.wire.messages import Selection
from dataservice.worker.core import commands
from dataservice.worker.core.commands import Commands, ReaderId
from dataservice.worker.core.slots import Slot, SlotTable


@dataclass
class _Loans:
    """What one reader has borrowed of one task's file."""

    table: SlotTable
    borrower: int
    has_file: bool = False
    slots: dict[int, list[Slot]] = field(default_factory=dict)
    """By slot number, with one entry for each loan."""


class Reader:
    """One connection of a client, or of an executor that fetches inputs."""

    def __init__(self, number: ReaderId, shares_memory: bool, compression: str, queue: Commands) -> None:
        self.number = number
        self.compression = compression
        self._shares_memory = shares_memory
        self._queue = queue
        self._has_left = False
        self._loans: dict[int, _Loans] = {}
        """By task."""

    def numa_node(self, subscribe: GetElementRequest.Subscribe) -> int | None:
        """That of a subscriber on this host."""
        return subscribe.numa_node if self._shares_memory and subscribe.HasField("numa_node") else None

    # Sending

    def tell(self, response: GetElementResponse) -> None:
        if not self._has_left:
            self._queue.append(commands.Send(self.number, response))

    def hand_over(self, response: GetElementResponse, slot: Slot) -> None:
        """The reader gets the whole frame for its own."""
        if slot.reader_pins or not self._lend(response, slot, owned=True):
            self.send_copy(response, slot, None)

    def show(self, response: GetElementResponse, slot: Slot, selection: Selection | None) -> None:
        """The reader is lent the frame read-only, or else gets a copy of the selection or of the response's part."""
        if not self._lend(response, slot, owned=False):
            self.send_copy(response, slot, selection)

    def send_copy(self, response: GetElementResponse, slot: Slot, selection: Selection | None) -> None:
        slot.pin_for_reader()
        self._queue.append(commands.SendFrame(self.number, response, slot.address, slot.size, selection))

    # Loans

    def offer_file(self, task_id: int, table: SlotTable) -> None:
        """Before the reader is sent any frame of the task."""
        if self._shares_memory and task_id not in self._loans:
            loans = self._loans[task_id] = _Loans(table, table.new_borrower())
            self._queue.append(commands.ShareFile(self.number, task_id, table.file, loans.borrower))

    def file_shared(self, command: commands.ShareFile, succeeded: bool) -> None:
        """After a failure, as when too many files are open, the reader gets copies until the next offer."""
        loans = self._loans.get(command.task_id)
        if loans is None or loans.table.file != command.file:
            return
        if succeeded:
            loans.has_file = True
        else:
            del self._loans[command.task_id]

    def may_borrow(self, task_id: int, slot: Slot) -> bool:
        loans = self._loans.get(task_id)
        return loans is not None and loans.has_file and not slot.has_own_file

    def _lend(self, response: GetElementResponse, slot: Slot, owned: bool) -> bool:
        """Returns False if the slot cannot be lent to this reader."""
        if not self.may_borrow(response.task_id, slot):
            return False
        slot.pin_for_reader()
        self._loans[response.task_id].slots.setdefault(slot.address.number, []).append(slot)
        response.slot = slot.address.number
        response.slot_bytes = slot.size
        response.read_only = not owned
        self.tell(response)
        return True

    def take_back(self, task_id: int, number: int) -> None:
        loans = self._loans.get(task_id)
        if loans is None or number not in loans.slots:
            return
        slot = loans.slots[number].pop()
        if not loans.slots[number]:
            del loans.slots[number]
        slot.unpin_for_reader()

    def _strand(self, task_id: int) -> None:
        loans = self._loans.pop(task_id)
        loans.table.strand(loans.borrower, [slot for same_number in loans.slots.values() for slot in same_number])

    def task_ended(self, task_id: int) -> None:
        if task_id in self._loans:
            self._strand(task_id)
            self.tell(GetElementResponse(task_id=task_id, task_ended=True))

    def leave(self) -> None:
        for task_id in list(self._loans):
            self._strand(task_id)
        self._has_left = True
        self._queue.append(commands.ForgetReader(self.number))
