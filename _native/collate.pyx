"""Stacks elements into a batch, and copies each as soon as it exists."""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy

from dataservice._native.memory cimport Arena, copy_array, copy_rows, new_array
from layout cimport INLINE_LIMIT, RANK_LIMIT

import sys

import numpy as np

from dataservice import nest, tensors
from dataservice.errors import InvalidArgument

cnp.import_array()

cdef extern from "streaming.h":
    void copy_past_caches(char *target, const char *source, size_t size) nogil
    void prefetch_for_writing(char *target, size_t size)

cdef enum:
    HOLDS_REFERENCES = 1  # NPY_ITEM_REFCOUNT
    # A few such batches in flight fill any cache, and would push the samples' own data out of it.
    UNCACHED_BATCH_BYTES = 8 << 20
    UNCACHED_ROW_BYTES = 1 << 14

cdef object memmap = np.memmap, numpy_scalar = np.generic
cdef object MISSING = object()


cdef inline bint is_array(value):
    return type(value) is cnp.ndarray or type(value) is memmap


cdef inline bint is_number(value):
    return type(value) is int or type(value) is float or type(value) is bool


cdef inline bint is_scalar(value):
    return isinstance(value, numpy_scalar) and not isinstance(value, (str, bytes))


cdef bint stacks(value):
    return is_number(value) or is_array(value) or is_scalar(value) or tensors.is_tensor(value)


cdef cnp.ndarray new_batch(cnp.dtype dtype, int ndim, cnp.npy_intp *row_shape, Py_ssize_t rows, Arena arena):
    cdef cnp.npy_intp shape[RANK_LIMIT + 1]
    cdef Py_ssize_t offset
    shape[0] = rows
    if ndim:
        memcpy(shape + 1, row_shape, ndim * sizeof(cnp.npy_intp))
    size = <object> rows * <object> (dtype.itemsize * cnp.PyArray_MultiplyList(row_shape, ndim))
    if arena is None or size < INLINE_LIMIT:
        return new_array(dtype, ndim + 1, shape, NULL, None)
    offset = arena.reserve(min(size, sys.maxsize))
    return new_array(dtype, ndim + 1, shape, arena.mapping.data + offset, arena.mapping)


def gather(cnp.ndarray column not None, const cnp.int64_t[::1] rows not None, Arena arena=None):
    """`column[rows]`. Given an arena, a large result lies in it."""
    cdef int ndim = cnp.PyArray_NDIM(column)
    cdef Py_ssize_t at, count = rows.shape[0]
    if not ndim or column.descr.flags & HOLDS_REFERENCES:
        raise TypeError("only an array of plain rows can be gathered from")
    for at in range(count):
        if not 0 <= rows[at] < cnp.PyArray_DIM(column, 0):
            raise IndexError(f"row {rows[at]} is outside {cnp.PyArray_DIM(column, 0)} rows")
    cdef cnp.ndarray batch = new_batch(column.descr, ndim - 1, cnp.PyArray_DIMS(column) + 1, count, arena)
    if count:
        copy_rows(cnp.PyArray_BYTES(batch), column, &rows[0], count)
    return batch


cdef class Column:
    """One field of the batch. `add` returns the column that takes the next row: itself, or a slower one."""

    cdef tuple path

    cdef Column add(self, value, Py_ssize_t row):
        raise NotImplementedError

    cdef finish(self):
        raise NotImplementedError

    cdef refuse(self, first, other, str advice="Make the elements alike, or pass collate="):
        raise InvalidArgument(
            f"cannot batch {nest.field_name(self.path)}: it has {first} in the batch's first element and "
            f"{other} in this one. {advice}"
        )

    cdef refuse_type(self, kind, value):
        first = f"type {kind.__qualname__}"
        other = f"type {type(value).__qualname__}"
        if kind is type(None) or value is None:
            self.refuse(first, other, "Replace the None, as a table's fill_null= does, or pass collate=")
        self.refuse(first, other)


cdef Column column_for(value, tuple path, Py_ssize_t rows, Arena arena):
    cdef Column column
    if is_number(value):
        column = NumberColumn(value, rows)
    elif is_array(value) or is_scalar(value):
        array = np.asarray(value)
        raw = not (<cnp.ndarray> array).descr.flags & HOLDS_REFERENCES and array.itemsize
        column = ArrayColumn(array, None, rows, arena) if raw else MixedColumn([])
    elif tensors.is_plain_tensor(value):
        array, name = tensors.as_array(value)
        column = ArrayColumn(array, name, rows, arena)
    elif tensors.is_tensor(value):
        column = MixedColumn([])
    elif nest.children(value) is None:
        column = ListColumn()
    else:
        column = NestColumn(value, path, rows, arena)
    column.path = path
    return column


cdef Column slower(Column column, list rows, value):
    cdef Column mixed = MixedColumn(rows)
    mixed.path = column.path
    return mixed.add(value, len(rows))


@cython.final
cdef class NestColumn(Column):
    cdef object template
    cdef list keys, columns

    def __init__(self, template, tuple path, Py_ssize_t rows, Arena arena):
        nest.check_depth(len(path))
        parts = nest.children(template)
        self.template, self.keys = template, list(parts)
        self.columns = [column_for(part, (*path, key), rows, arena) for key, part in parts.items()]

    cdef Column add(self, value, Py_ssize_t row):
        cdef Py_ssize_t at, count = len(self.keys)
        if type(value) is not type(self.template):
            self.refuse_type(type(self.template), value)
        if isinstance(value, (tuple, list)):
            if len(value) != count:
                self.refuse(
                    f"{count} items", len(value), "A list or tuple is a nest, and its items are batched one "
                    "by one. Make it an array and pad it, or pass collate="
                )
            for at in range(count):
                self.columns[at] = (<Column> self.columns[at]).add(value[at], row)
            return self
        parts = value if type(value) is dict else dict(nest.children(value))
        for at in range(count):
            part = (<dict> parts).get(self.keys[at], MISSING)
            if part is MISSING:
                self.refuse(f"keys {self.keys}", list(parts))
            self.columns[at] = (<Column> self.columns[at]).add(part, row)
        if len(<dict> parts) != count:
            self.refuse(f"keys {self.keys}", list(parts))
        return self

    cdef finish(self):
        parts = {key: (<Column> column).finish() for key, column in zip(self.keys, self.columns)}
        return nest.rebuild(self.template, parts)


@cython.final
cdef class NumberColumn(Column):
    """Python numbers of one type."""

    cdef object kind
    cdef cnp.ndarray batch

    def __init__(self, first, Py_ssize_t rows):
        self.kind = type(first)
        self.batch = np.empty(rows, np.int64 if self.kind is int else self.kind)

    cdef Column add(self, value, Py_ssize_t row):
        cdef char *data = cnp.PyArray_BYTES(self.batch)
        cdef int overflow = 0
        if type(value) is self.kind:
            if self.kind is int:
                (<int64_t *> data)[row] = PyLong_AsLongLongAndOverflow(value, &overflow)
            elif self.kind is float:
                (<double *> data)[row] = value
            else:
                data[row] = value is True
            if not overflow:
                return self
        return slower(self, self.batch[:row].tolist(), value)

    cdef finish(self):
        return self.batch


@cython.final
cdef class ArrayColumn(Column):
    """Arrays, NumPy scalars or tensors of one dtype and shape."""

    cdef cnp.ndarray batch
    cdef object torch_dtype
    cdef size_t row_size
    cdef bint uncached

    def __init__(self, cnp.ndarray first, torch_dtype, Py_ssize_t rows, Arena arena):
        self.torch_dtype, self.row_size = torch_dtype, cnp.PyArray_NBYTES(first)
        self.batch = new_batch(first.descr, cnp.PyArray_NDIM(first), cnp.PyArray_DIMS(first), rows, arena)
        large = self.row_size >= UNCACHED_ROW_BYTES and cnp.PyArray_NBYTES(self.batch) >= UNCACHED_BATCH_BYTES
        self.uncached = large and arena is not None

    cdef Column add(self, value, Py_ssize_t row):
        cdef cnp.ndarray array = None
        if self.torch_dtype is not None:
            if tensors.is_plain_tensor(value):
                array, name = tensors.as_array(value)
                array = array if name == self.torch_dtype else None
        elif is_array(value):
            array = value
        elif is_scalar(value):
            array = np.asarray(value)
        if array is None or not self.fits(array):
            return slower(self, list(self.wrap(self.batch[:row])), value)
        cdef char *target = cnp.PyArray_BYTES(self.batch) + row * self.row_size
        cdef const char *source = cnp.PyArray_BYTES(array)
        if self.uncached and cnp.PyArray_IS_C_CONTIGUOUS(array):
            with nogil:
                copy_past_caches(target, source, self.row_size)
        else:
            copy_array(target, array)
            if self.row_size < UNCACHED_ROW_BYTES and row + 1 < cnp.PyArray_DIM(self.batch, 0):
                prefetch_for_writing(target + self.row_size, self.row_size)  # while the next element is computed
        return self

    cdef inline bint fits(self, cnp.ndarray array):
        cdef int ndim = cnp.PyArray_NDIM(array)
        if ndim + 1 != cnp.PyArray_NDIM(self.batch):
            return False
        if ndim and memcmp(cnp.PyArray_DIMS(array), cnp.PyArray_DIMS(self.batch) + 1, ndim * sizeof(cnp.npy_intp)):
            return False
        return array.descr is self.batch.descr or array.descr == self.batch.descr

    cdef wrap(self, array):
        return array if self.torch_dtype is None else tensors.from_array(array, self.torch_dtype)

    cdef finish(self):
        return self.wrap(self.batch)


@cython.final
cdef class MixedColumn(Column):
    """Numbers, arrays or tensors that need promotion, or more than a copy of their bytes."""

    cdef list rows

    def __init__(self, list rows):
        self.rows = rows

    cdef Column add(self, value, Py_ssize_t row):
        if type(value) is int and not -2**63 <= value < 2**63:
            raise InvalidArgument(f"cannot batch {nest.field_name(self.path)}: {value} does not fit in int64")
        if self.rows:
            first = self.rows[0]
            if not stacks(value) or tensors.is_tensor(value) != tensors.is_tensor(first):
                self.refuse_type(type(first), value)
            shapes = [tuple(getattr(leaf, "shape", ())) for leaf in (first, value)]
            if shapes[0] != shapes[1]:
                self.refuse(f"shape {shapes[0]}", shapes[1], "Pad or crop to one shape, or pass collate=")
        self.rows.append(value.copy() if is_array(value) else value)
        return self

    cdef finish(self):
        try:
            if tensors.is_tensor(self.rows[0]):
                return sys.modules["torch"].stack(self.rows)
            return np.stack([np.asarray(row) for row in self.rows])
        except (TypeError, RuntimeError) as error:
            raise InvalidArgument(f"cannot batch {nest.field_name(self.path)}: {error}") from None


@cython.final
cdef class ListColumn(Column):
    """Strings, None and other leaves that do not stack."""

    cdef list rows

    def __init__(self):
        self.rows = []

    cdef Column add(self, value, Py_ssize_t row):
        if row and type(value) is not type(self.rows[0]) and (stacks(value) or nest.children(value) is not None):
            self.refuse_type(type(self.rows[0]), value)
        self.rows.append(value)
        return self

    cdef finish(self):
        return self.rows


@cython.final
cdef class Collator:
    """Makes one batch of `rows` elements. Given an arena, it stacks large arrays in it."""

    cdef Column root
    cdef Arena arena
    cdef Py_ssize_t rows
    cdef readonly Py_ssize_t taken

    def __cinit__(self, Py_ssize_t rows, Arena arena=None):
        if rows < 1:
            raise ValueError("a batch needs at least one element")
        self.rows, self.arena = rows, arena

    def fill(self, elements, type stop_at=None):
        """Takes elements from an iterator and returns the batch, or the first element of type `stop_at`."""
        while self.taken < self.rows:
            element = next(elements)
            self.taken += 1
            if type(element) is stop_at:
                return element
            if self.root is None:
                self.root = column_for(element, (), self.rows, self.arena)
            self.root = self.root.add(element, self.taken - 1)
        return self.root.finish()
