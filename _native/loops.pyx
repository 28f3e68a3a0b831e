"""The loops that a stage runs once for each element."""

cimport cython
from libc.stdint cimport int64_t


@cython.final
cdef class Numbered:
    """Pairs (origin, record) for up to `count` records, whose origins descend from `first`.

    Each origin is put in `cell` just before its record is made.
    """

    cdef object records
    cdef int64_t[::1] cell
    cdef int64_t first, count
    cdef readonly int64_t taken

    def __init__(self, records, int64_t first, int64_t count, int64_t[::1] cell not None):
        if not len(cell):
            raise ValueError("the cell is empty")
        self.records, self.first, self.count, self.cell = records, first, count, cell

    def __iter__(self):
        return self

    def __next__(self):
        if self.taken >= self.count:
            raise StopIteration
        self.cell[0] = self.first - self.taken
        item = self.first - self.taken, next(self.records)
        self.taken += 1
        return item


def pour(items, add, Py_ssize_t room, type stop_at):
    """Calls `add(element, origin)` for up to `room` pairs (origin, element). Returns (room left, origin, cause).

    It stops early at an element of type `stop_at` or an exception from `add`, which is the cause. Else that is None.
    """
    if room > 0:
        for origin, element in items:
            room -= 1
            if type(element) is stop_at:
                return room, origin, element
            try:
                add(element, origin)
            except Exception as error:
                return room, origin, error
            if not room:
                break
    return room, 0, None
