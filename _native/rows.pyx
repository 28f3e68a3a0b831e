"""Cuts blocks and columns into rows, and marks the segments of packed ones."""

cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memcpy

from dataservice._native.memory cimport new_array

import numpy as np

cnp.import_array()


def byte_runs(bytes block not None, const int64_t[:, :] spans not None, int64_t offset):
    """The part of a block that each row (start, stop, ...) covers, given that the block begins at `offset`."""
    cdef const char *data = block
    cdef int64_t size = len(block), start, stop
    cdef Py_ssize_t at
    cdef list runs = []
    if spans.shape[1] < 2:
        raise ValueError("a span needs a start and a stop")
    for at in range(spans.shape[0]):
        start = min(max(spans[at, 0] - offset, 0), size)
        stop = min(max(spans[at, 1] - offset, start), size)
        runs.append(PyBytes_FromStringAndSize(data + start, stop - start))
    return runs


def array_runs(cnp.ndarray numbers not None, const int64_t[::1] offsets not None):
    """A copy of the numbers from each offset to the next."""
    if cnp.PyArray_NDIM(numbers) != 1 or not cnp.PyArray_IS_C_CONTIGUOUS(numbers) or numbers.dtype.hasobject:
        raise ValueError("the numbers must lie one after another")
    cdef size_t width = cnp.PyArray_ITEMSIZE(numbers)
    cdef cnp.npy_intp count
    cdef cnp.ndarray run
    cdef Py_ssize_t at
    cdef list runs = []
    for at in range(offsets.shape[0] - 1):
        if not 0 <= offsets[at] <= offsets[at + 1] <= cnp.PyArray_DIM(numbers, 0):
            raise ValueError("a list lies outside its column")
        count = offsets[at + 1] - offsets[at]
        run = new_array(numbers.descr, 1, &count, NULL, None)
        memcpy(cnp.PyArray_DATA(run), cnp.PyArray_BYTES(numbers) + offsets[at] * width, count * width)
        runs.append(run)
    return runs


def dicts(list names not None, list columns not None, Py_ssize_t count):
    """A dict for each row of these lists."""
    if len(names) != len(columns) or any([type(column) is not list or len(column) != count for column in columns]):
        raise ValueError(f"each name needs a list of {count} values")
    cdef dict row, template = dict.fromkeys(names)  # a copy of it never has to grow
    cdef Py_ssize_t at, field
    cdef list rows = []
    for at in range(count):
        row = template.copy()
        for field in range(len(names)):
            row[names[field]] = (<list> columns[field])[at]
        rows.append(row)
    return rows


def segment_marks(Py_ssize_t slots, const int64_t[:] starts, const int64_t[:] sizes, const int64_t[:] segments):
    """For each slot, the segment that covers it and its position in that. Both are 0 where none does."""
    if not starts.shape[0] == sizes.shape[0] == segments.shape[0]:
        raise ValueError("each segment needs a start and a size")
    marks = np.zeros((2, slots), np.int32)
    cdef int32_t[:, ::1] both = marks
    cdef Py_ssize_t at, position, start
    cdef int32_t segment
    for at in range(starts.shape[0]):
        start, segment = starts[at], <int32_t> segments[at]
        if not 0 <= start <= slots or sizes[at] > slots - start:
            raise ValueError("a segment lies outside the rows")
        for position in range(sizes[at]):
            both[0, start + position], both[1, start + position] = segment, <int32_t> position
    return marks
