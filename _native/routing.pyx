"""Finds where the positions of a stage lie, and takes their elements from there."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t

cnp.import_array()


cdef inline cnp.ndarray new_integers(cnp.npy_intp count):
    return cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)


cdef inline cnp.ndarray as_integers(values):
    return cnp.PyArray_FROMANY(values, cnp.NPY_INT64, 1, 1, cnp.NPY_ARRAY_IN_ARRAY)


cdef inline int64_t *items(cnp.ndarray integers) noexcept:
    return <int64_t *> cnp.PyArray_DATA(integers)


def consecutive(int64_t start, int64_t stop):
    """`numpy.arange`. NumPy's own functions take tens of microseconds once a large batch has emptied the caches."""
    cdef cnp.ndarray positions = new_integers(max(stop - start, 0))
    cdef int64_t at
    for at in range(stop - start):
        items(positions)[at] = start + at
    return positions


def members(positions, int64_t size, int64_t lead, int64_t most, int64_t length):
    """For each position, the first `most` of the `size` positions from `position * size + lead` on, below `length`."""
    cdef cnp.ndarray wanted = as_integers(positions)
    cdef int64_t at, first, member, count = 0
    for at in range(len(wanted)):
        count += max(0, min(most, length - (items(wanted)[at] * size + lead)))
    cdef cnp.ndarray found = new_integers(count)
    cdef int64_t *target = items(found)
    for at in range(len(wanted)):
        first = items(wanted)[at] * size + lead
        for member in range(min(most, length - first)):
            target[0] = first + member
            target += 1
    return found


def find(starts, positions):
    """For each position, the last of the ascending `starts` that is not above it, and how far past that it is.

    Also the highest such number. Raises IndexError for a position before all of them.
    """
    cdef cnp.ndarray edges = as_integers(starts), wanted = as_integers(positions)
    cdef Py_ssize_t count = len(wanted), last = len(edges) - 1, at, low = 0, high, middle, highest = -1
    cdef cnp.ndarray numbers = new_integers(count), indices = new_integers(count)
    cdef int64_t *edge = items(edges)
    cdef int64_t position
    for at in range(count):
        position = items(wanted)[at]
        if last < 0 or position < edge[0]:
            raise IndexError(f"position {position} lies before the first start")
        if position < edge[low] or (low < last and edge[low + 1] <= position):  # else it is with its neighbour
            low, high = 0, last
            while low < high:
                middle = (low + high + 1) // 2
                low, high = (middle, high) if edge[middle] <= position else (low, middle - 1)
        items(numbers)[at], items(indices)[at] = low, position - edge[low]
        highest = max(highest, low)
    return numbers, indices, highest


@cython.final
cdef class Places:
    """The places in `values` that hold one of them."""

    cdef cnp.ndarray found
    cdef Py_ssize_t count


def groups(values):
    """Each distinct value, in ascending order, with the places where it stands."""
    cdef cnp.ndarray given = as_integers(values)
    cdef int64_t *value = items(given)
    cdef Py_ssize_t at
    cdef dict by_value = {}
    cdef Places places = None
    for at in range(len(given)):
        if not at or value[at] != value[at - 1]:
            places = by_value.get(value[at]) or by_value.setdefault(value[at], Places())
        places.count += 1
    for places in by_value.values():
        places.found, places.count = new_integers(places.count), 0
    for at in range(len(given)):
        if not at or value[at] != value[at - 1]:
            places = by_value[value[at]]
        items(places.found)[places.count] = at
        places.count += 1
    return [(key, (<Places> by_value[key]).found) for key in sorted(by_value)]


@cython.final
cdef class Picks:
    """Gives `contents[number][index]` for each number and index, one at a time."""

    cdef tuple contents
    cdef cnp.ndarray numbers, indices
    cdef Py_ssize_t taken, count

    def __init__(self, contents, numbers, indices):
        self.contents, self.numbers, self.indices = tuple(contents), as_integers(numbers), as_integers(indices)
        self.count = min(len(self.numbers), len(self.indices))

    def __iter__(self):
        return self

    @cython.boundscheck(True)
    def __next__(self):
        if self.taken == self.count:
            raise StopIteration
        self.taken += 1
        return self.contents[items(self.numbers)[self.taken - 1]][items(self.indices)[self.taken - 1]]

    @cython.boundscheck(True)
    def origins(self):
        """`contents[number].origin(index)` for all of them."""
        cdef cnp.ndarray origins = new_integers(self.count)
        cdef Py_ssize_t at
        for at in range(self.count):
            items(origins)[at] = self.contents[items(self.numbers)[at]].origin(items(self.indices)[at])
        return origins
