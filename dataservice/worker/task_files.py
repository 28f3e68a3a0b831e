"""The files of one task: the memory file that holds its frames, and the blobs of its dataset."""

import os

from dataservice import linux
from dataservice.wire.blobs import BlobFile
from dataservice.wire.buffers import SLOT_STRIDE, SlotMappings

_FILE_NAME = "dataservice-frames"


class TaskFiles:
    """It only does what the core's `SlotTable` has decided."""

    def __init__(self, blobs: list[BlobFile]) -> None:
        self.blobs = blobs
        self.main_file = SlotMappings(linux.memory_file(_FILE_NAME))
        self.own_files: dict[int, SlotMappings] = {}
        """By number, for the slots that do not fit into the main file."""

    def add_slot(self, number: int, has_own_file: bool) -> None:
        if has_own_file:
            file = self.own_files[number] = SlotMappings(linux.memory_file(_FILE_NAME))
            os.ftruncate(file.descriptor, min(SLOT_STRIDE, linux.file_size_limit()))
        else:
            os.ftruncate(self.main_file.descriptor, (number + 1) * SLOT_STRIDE)

    def _locate(self, number: int) -> tuple[SlotMappings, int]:
        """The file that holds the slot, and the slot's index in that file."""
        own_file = self.own_files.get(number)
        return (self.main_file, number) if own_file is None else (own_file, 0)

    def view(self, number: int, size: int) -> memoryview:
        file, index = self._locate(number)
        return memoryview(file.map(index, size))[:size]

    def write(self, number: int, data: bytes) -> None:
        file, index = self._locate(number)
        os.pwrite(file.descriptor, data, index * SLOT_STRIDE)

    def free(self, number: int, start: int) -> None:
        file, index = self._locate(number)
        linux.discard_from_file(file.descriptor, index * SLOT_STRIDE + start, SLOT_STRIDE - start)

    def open_for_borrower(self, borrower: int) -> int:
        """A descriptor of the main file that holds the borrower's lock. The caller sends and closes it."""
        return linux.open_with_lock(self.main_file.descriptor, borrower)

    def has_let_go(self, borrower: int) -> bool:
        """The kernel keeps the lock for as long as the borrower has a descriptor or a mapping of the file."""
        return not linux.is_locked(self.main_file.descriptor, borrower)

    def close(self) -> None:
        for file in (self.main_file, *self.own_files.values()):
            file.close()
