"""Memory that frames live in, and the copies into it."""

cimport cython
cimport numpy as cnp
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from cpython.ref cimport Py_INCREF
from libc.stdlib cimport free
from libc.string cimport memcpy, memset
from posix.mman cimport MAP_FAILED, MAP_FIXED, MAP_PRIVATE, MAP_SHARED, PROT_READ, PROT_WRITE, mmap, munmap
from posix.stdlib cimport posix_memalign

from layout cimport ALIGNMENT, DATA_START, FRAME_LIMIT, aligned

import os
import sys

from dataservice.errors import ResourceExhausted

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    object PyArray_NewFromDescr(type, cnp.dtype, int, cnp.npy_intp *, cnp.npy_intp *, void *, int, void *)

cdef extern from *:
    void prefetch "__builtin_prefetch" (const void *address) noexcept nogil

cdef enum:
    ROWS_AHEAD = 8
    # Below this, handing the GIL over costs more than the copy.
    RELEASE_GIL_BYTES = 32768
    FIRST_PRIVATE_BYTES = 65536

MAX_FRAME_BYTES = FRAME_LIMIT


cdef class Buffer:
    """Aligned, writable memory. Unlike Python's mmap, a mapped one holds no descriptor."""

    @staticmethod
    def allocate(size_t size):
        cdef Buffer buffer = Buffer.__new__(Buffer)
        if posix_memalign(<void **> &buffer.data, ALIGNMENT, size or 1):
            raise MemoryError(f"cannot allocate a buffer of {size:,} bytes")
        buffer.size = size
        return buffer

    @staticmethod
    def map(int descriptor, size_t offset, size_t size, bint copy_on_write=False):
        cdef Buffer buffer = Buffer.__new__(Buffer)
        cdef int sharing = MAP_PRIVATE if copy_on_write else MAP_SHARED
        cdef void *data = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing, descriptor, offset)
        if data == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        buffer.data, buffer.size, buffer.mapped = <char *> data, size, True
        return buffer

    @property
    def address(self):
        return <size_t> self.data

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.size, 0, flags)

    def __dealloc__(self):
        if self.mapped:
            munmap(self.data, self.size)
        else:
            free(self.data)


cdef Py_ssize_t loans = 0
cdef object is_finalizing = sys.is_finalizing


def loan_count():
    """How many are alive in this process."""
    return loans


@cython.no_gc
cdef class Loan:
    """The first `size` bytes of a buffer. Calls `give_back(buffer)` when the last view of it dies."""

    cdef Buffer buffer
    cdef object give_back
    cdef readonly size_t size

    def __cinit__(self, Buffer buffer not None, size_t size, give_back):
        global loans
        if size > buffer.size:
            raise ValueError(f"cannot lend {size} bytes of a buffer of {buffer.size}")
        loans += 1
        self.buffer, self.size, self.give_back = buffer, size, give_back

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.buffer.data, self.size, 0, flags)

    def __dealloc__(self):
        global loans
        loans -= self.buffer is not None
        if self.give_back is not None and not is_finalizing():  # by then, modules may have lost their globals
            self.give_back(self.buffer)


cdef class Arena:
    """Hands out consecutive parts of one region of a shared file, and maps more of it as needed.

    Without a file, it uses memory of this process. That memory moves when it grows, so only a FrameWriter may use it.
    """

    def __cinit__(self, int descriptor=-1, size_t start=0):
        self.descriptor = descriptor
        self.start = start
        if descriptor < 0:
            self.limit = FRAME_LIMIT
            self.mapping = Buffer.allocate(FIRST_PRIVATE_BYTES)
        else:
            self.limit = min(os.fstat(descriptor).st_size - start, MAX_FRAME_BYTES)
            self.mapping = Buffer.map(descriptor, start, 1 << 20)
        self.reset()

    def reset(self):
        self.outgrown = []
        self.used = DATA_START
        self.overflowed = False

    def stop_sharing(self):
        """For a forked child. What it writes to the arena from now on does not reach the file."""
        cdef Buffer mapping
        cdef int flags = MAP_PRIVATE | MAP_FIXED
        cdef void *data
        if self.descriptor < 0:
            return
        for mapping in (self.mapping, *self.outgrown):
            data = mmap(mapping.data, mapping.size, PROT_READ | PROT_WRITE, flags, self.descriptor, self.start)
            if data == MAP_FAILED:
                PyErr_SetFromErrno(OSError)
        self.descriptor = -1

    def size_error(self):
        """The error for a frame that does not fit."""
        return size_error(self.limit)

    def view(self):
        return memoryview(self.mapping)[:self.used]

    cdef Py_ssize_t reserve(self, size_t size) except -1:
        cdef size_t offset = aligned(self.used), capacity = self.mapping.size
        cdef Buffer grown
        if offset > self.limit or size > self.limit - offset:
            self.overflowed = True
            raise size_error(self.limit)
        if offset + size > capacity:
            while capacity < offset + size:
                capacity *= 2
            if self.descriptor < 0:
                grown = Buffer.allocate(capacity)
                copy_bytes(grown.data, self.mapping.data, self.used)
            else:
                grown = Buffer.map(self.descriptor, self.start, capacity)
                self.outgrown.append(self.mapping)  # earlier arrays keep the old mapping, which shows the same pages
            self.mapping = grown
        memset(self.mapping.data + self.used, 0, offset - self.used)
        self.used = offset + size
        return offset

    cdef Py_ssize_t offset_of(self, const char *data, size_t size) noexcept:
        """Where these bytes lie in the arena, or -1 if they are elsewhere."""
        cdef Buffer mapping
        if self.mapping.data <= data and data + size <= self.mapping.data + self.used:
            return data - self.mapping.data
        for mapping in self.outgrown:
            if mapping.data <= data and data + size <= mapping.data + mapping.size:
                return data - mapping.data
        return -1


cdef object size_error(size_t limit):
    if limit < FRAME_LIMIT:
        return ResourceExhausted(
            f"the output of one split is larger than {limit:,} bytes, which is the worker's file size limit "
            "(ulimit -f). Raise that limit, or use smaller batches or smaller splits (with_options(split_size=...))"
        )
    return ResourceExhausted(
        f"the output of one split is larger than {FRAME_LIMIT >> 30} GiB. Use smaller batches, smaller splits "
        "(with_options(split_size=...)), or Dataset.from_shards for long files"
    )


cdef int refuse_size() except -1:
    raise size_error(FRAME_LIMIT)


cdef void copy_bytes(char *target, const char *source, size_t size) noexcept:
    if size >= RELEASE_GIL_BYTES:
        with nogil:
            memcpy(target, source, size)
    elif size:
        memcpy(target, source, size)


cdef inline void gather(
    char *target, const char *source, Py_ssize_t count, Py_ssize_t stride, size_t width
) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(count):
        memcpy(target + at * width, source + at * stride, width)


cdef char *copy_strided(
    char *target, const char *source, int ndim, cnp.npy_intp *shape, cnp.npy_intp *strides, size_t width
) noexcept nogil:
    cdef Py_ssize_t at
    if ndim > 1:
        for at in range(shape[0]):
            target = copy_strided(target, source + at * strides[0], ndim - 1, shape + 1, strides + 1, width)
        return target
    # A literal width lets the compiler turn memcpy into one move.
    if width == 1:
        gather(target, source, shape[0], strides[0], 1)
    elif width == 2:
        gather(target, source, shape[0], strides[0], 2)
    elif width == 4:
        gather(target, source, shape[0], strides[0], 4)
    elif width == 8:
        gather(target, source, shape[0], strides[0], 8)
    else:
        gather(target, source, shape[0], strides[0], width)
    return target + shape[0] * width


cdef void copy_array(char *target, cnp.ndarray source) noexcept:
    """Writes the array's items in C order, whatever its strides."""
    cdef size_t size = cnp.PyArray_NBYTES(source), width = cnp.PyArray_ITEMSIZE(source)
    cdef const char *data = cnp.PyArray_BYTES(source)
    cdef int ndim = cnp.PyArray_NDIM(source)
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(source)
    cdef cnp.npy_intp *strides = cnp.PyArray_STRIDES(source)
    if size == 0 or cnp.PyArray_IS_C_CONTIGUOUS(source):
        copy_bytes(target, data, size)
        return
    while ndim > 1 and (shape[ndim - 1] == 1 or strides[ndim - 1] == <cnp.npy_intp> width):
        ndim -= 1
        width *= shape[ndim]
    if size >= RELEASE_GIL_BYTES:
        with nogil:
            copy_strided(target, data, ndim, shape, strides, width)
    else:
        copy_strided(target, data, ndim, shape, strides, width)


cdef void copy_rows(char *target, cnp.ndarray source, const cnp.int64_t *rows, Py_ssize_t count) noexcept:
    """Writes these rows, which must exist, one after another."""
    cdef const char *data = cnp.PyArray_BYTES(source)
    cdef int ndim = cnp.PyArray_NDIM(source)
    cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(source)
    cdef cnp.npy_intp *strides = cnp.PyArray_STRIDES(source)
    cdef size_t width = cnp.PyArray_ITEMSIZE(source)
    cdef Py_ssize_t at
    if not cnp.PyArray_NBYTES(source):
        return
    while ndim > 1 and (shape[ndim - 1] == 1 or strides[ndim - 1] == <cnp.npy_intp> width):
        ndim -= 1
        width *= shape[ndim]
    with nogil:
        for at in range(count):
            if at + ROWS_AHEAD < count:
                prefetch(data + rows[at + ROWS_AHEAD] * strides[0])
            if ndim > 1:
                target = copy_strided(target, data + rows[at] * strides[0], ndim - 1, shape + 1, strides + 1, width)
            else:
                memcpy(target + at * width, data + rows[at] * strides[0], width)


cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, char *data, object owner):
    """A C-ordered array over `data`, which `owner` keeps alive, or over memory of its own if that is NULL."""
    Py_INCREF(dtype)  # NumPy takes this reference
    cdef cnp.ndarray array = PyArray_NewFromDescr(
        cnp.ndarray, dtype, ndim, shape, NULL, data, cnp.NPY_ARRAY_CARRAY if data else 0, NULL
    )
    if data:
        cnp.set_array_base(array, owner)
    return array
