"""Writes elements into a frame."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from dataservice._native.frame cimport seal
from dataservice._native.memory cimport Arena, copy_array, copy_bytes, refuse_size
from layout cimport *

import numpy as np

from dataservice import nest, tensors
from dataservice.errors import InvalidArgument

cnp.import_array()

cdef extern from "Python.h":
    const char *PyUnicode_AsUTF8AndSize(object text, Py_ssize_t *size) except NULL

cdef enum:
    HOLDS_REFERENCES = 1  # NPY_ITEM_REFCOUNT

cdef tuple NUMPY_SCALARS = (np.number, np.bool_, np.datetime64)
cdef tuple COMMON = tuple([np.dtype(chr(letter)) for letter in <bytes> COMMON_DTYPES])
cdef dict COMMON_CODES = {type(dtype): code for code, dtype in enumerate(COMMON)}


@cython.final
cdef class Bytes:
    """A run of bytes that grows."""

    cdef char *data
    cdef size_t size, capacity

    cdef inline char *extend(self, size_t count) except NULL:
        cdef char *grown
        if self.size + count >= self.capacity:
            if self.size + count > FRAME_LIMIT:
                refuse_size()
            grown = <char *> PyMem_Realloc(self.data, 2 * (self.size + count) + 256)
            if grown == NULL:
                raise MemoryError()
            self.data, self.capacity = grown, 2 * (self.size + count) + 256
        self.size += count
        return self.data + self.size - count

    cdef inline int put(self, const void *data, size_t count) except -1:
        memcpy(self.extend(count), data, count)
        return 0

    cdef inline int put_number(self, uint64_t number) except -1:
        """Seven bits a byte, lowest first. Tags are numbers too."""
        while number >= 128:
            self.extend(1)[0] = <char> (number | 128)
            number >>= 7
        self.extend(1)[0] = <char> number
        return 0

    def __dealloc__(self):
        PyMem_Free(self.data)


class Unsendable(Exception):
    """Collects the path to a leaf that cannot be pickled, on its way up through the nest."""


@cython.final
cdef class FrameWriter:
    """Builds one frame in an arena. An array that already lies in the arena is not copied."""

    cdef Arena arena
    cdef Header header
    cdef Bytes tags, types, blocks, entries, ends
    cdef dict type_codes
    cdef list listed  # keeps the ids in type_codes from being reused
    cdef object dumps

    def __cinit__(self, Arena arena not None, address, uint64_t first_split, dumps):
        arena.reset()
        self.arena, self.dumps = arena, dumps
        cdef Header *header = &self.header
        header.stage, header.shard, header.epoch, header.seed, header.copy, header.pass_key = address
        header.first_split, header.flags = first_split, FLAG_PLAIN
        self.tags, self.types, self.blocks, self.entries, self.ends = Bytes(), Bytes(), Bytes(), Bytes(), Bytes()
        self.type_codes, self.listed = {}, []
        self.blocks.extend(FIRST_LEAF_BLOCK * sizeof(Block))

    def __len__(self):
        return self.entries.size // sizeof(Entry)

    @property
    def size(self):
        return self.arena.used + self.tags.size + self.blocks.size + self.entries.size

    def add(self, element, int64_t origin):
        """Appends an element. If that fails, the frame stays valid without it."""
        cdef size_t tags = self.tags.size, blocks = self.blocks.size
        try:
            self.write(element, 0)
        except BaseException as error:
            self.tags.size, self.blocks.size = tags, blocks
            if not isinstance(error, Unsendable):
                raise
            kind, *path = error.args
            raise InvalidArgument(
                f"{nest.field_name(reversed(path))} is a {kind.__qualname__}, which cannot be pickled "
                f"({error.__cause__}), so it cannot leave the worker"
            ) from None
        cdef Entry entry = Entry(origin, self.tags.size, self.blocks.size // sizeof(Block))
        self.entries.put(&entry, sizeof(Entry))

    def end_split(self):
        cdef uint64_t count = len(self)
        self.ends.put(&count, sizeof(count))

    def finish(self, bytes notes=b""):
        """Writes the index and the header, and returns the frame's size."""
        cdef Bytes part
        self.store(TAGS_BLOCK, self.tags.data, self.tags.size)
        self.store(TYPES_BLOCK, self.types.data, self.types.size)
        self.store(NOTES_BLOCK, notes, len(notes))
        self.header.block_count = self.blocks.size // sizeof(Block)
        self.header.element_count = len(self)
        self.header.split_count = self.ends.size // sizeof(uint64_t)
        cdef size_t offset = self.arena.reserve(index_size(&self.header))
        self.header.index_offset = offset
        for part in (self.blocks, self.entries, self.ends):
            copy_bytes(self.arena.mapping.data + offset, part.data, part.size)
            offset += part.size
        seal(self.arena.mapping.data, &self.header)
        return self.header.size

    cdef int store(self, size_t number, const char *data, size_t size) except -1:
        cdef size_t offset = self.arena.reserve(size)
        copy_bytes(self.arena.mapping.data + offset, data, size)
        (<Block *> self.blocks.data)[number] = Block(offset, size, size, 0, 1)
        return 0

    cdef int add_block(self, size_t offset, size_t size, size_t width) except -1:
        cdef Block block = Block(offset, size, size, 0, width if 0 < width <= 16 else 1)
        return self.blocks.put(&block, sizeof(Block))

    cdef char *room(self, size_t size, size_t width) except NULL:
        """Where a run of bytes goes: among the tags if it is short, else in a block of its own."""
        if size < INLINE_LIMIT:
            return self.tags.extend(size)
        cdef size_t offset = self.arena.reserve(size)
        self.add_block(offset, size, width)
        return self.arena.mapping.data + offset

    cdef int write_run(self, int tag, const char *data, size_t size) except -1:
        self.tags.put_number(tag)
        self.tags.put_number(size)
        copy_bytes(self.room(size, 1), data, size)
        return 0

    cdef int write(self, value, int depth) except -1:
        cdef int overflow = 0
        cdef int64_t integer
        cdef double real
        kind = type(value)
        if kind is str:
            return self.write_text(value)
        if kind is int:
            integer = PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                self.tags.put_number(TAG_INT)
                return self.tags.put(&integer, 8)
        elif kind is cnp.ndarray:
            if is_raw((<cnp.ndarray> value).descr):
                return self.write_array(TAG_ARRAY, value)
        elif kind is dict:
            self.tags.put_number(TAG_DICT)
            return self.write_dict(value, depth)
        elif kind is tuple or kind is list:
            self.tags.put_number(TAG_TUPLE if kind is tuple else TAG_LIST)
            return self.write_items(tuple(value), depth)
        elif kind is float:
            real = value
            self.tags.put_number(TAG_FLOAT)
            return self.tags.put(&real, 8)
        elif kind is bytes:
            return self.write_run(TAG_BYTES, PyBytes_AS_STRING(value), len(value))
        elif value is None or kind is bool:
            return self.tags.put_number(TAG_NONE if value is None else TAG_TRUE if value else TAG_FALSE)
        elif isinstance(value, NUMPY_SCALARS) and kind is value.dtype.type:
            return self.write_array(TAG_SCALAR, np.asarray(value))
        elif tensors.is_plain_tensor(value):
            array, name = tensors.as_array(value)
            self.write_array(TAG_TENSOR, array)
            return self.write_text(name)
        elif nest.is_named_tuple(kind) and not getattr(value, "__dict__", None):
            self.tags.put_number(TAG_NAMED_TUPLE)
            self.tags.put_number(self.type_code(id(kind), kind))
            return self.write_items(tuple(value), depth)
        elif nest.is_record(kind):
            self.tags.put_number(TAG_RECORD)
            self.tags.put_number(self.type_code(id(kind), kind))
            return self.write_dict(nest.attributes(value), depth)
        cdef bytes pickled = self.pickle(value)
        return self.write_run(TAG_PICKLE, pickled, len(pickled))

    cdef int write_text(self, text) except -1:
        cdef Py_ssize_t size
        cdef const char *data
        cdef bytes escaped
        try:
            data = PyUnicode_AsUTF8AndSize(text, &size)
        except UnicodeEncodeError:  # lone surrogates, as in file names that are not UTF-8
            escaped = text.encode("utf-8", "surrogatepass")
            data, size = escaped, len(escaped)
        return self.write_run(TAG_STR, data, size)

    cdef int write_items(self, tuple items, int depth) except -1:
        cdef Py_ssize_t at = 0
        if depth >= NEST_LIMIT:
            nest.check_depth(depth)
        self.tags.put_number(len(items))
        try:
            for at in range(len(items)):
                self.write(items[at], depth + 1)
        except Unsendable as error:
            error.args += (at,)
            raise
        return 0

    cdef int write_dict(self, dict items, int depth) except -1:
        if depth >= NEST_LIMIT:
            nest.check_depth(depth)
        self.tags.put_number(len(items))
        key = None
        try:
            for key, value in items.items():
                self.write(key, depth + 1)
                self.write(value, depth + 1)
        except Unsendable as error:
            error.args += (key,)
            raise
        return 0

    cdef int write_array(self, int tag, cnp.ndarray array) except -1:
        cdef size_t size = cnp.PyArray_NBYTES(array), width = cnp.PyArray_ITEMSIZE(array)
        cdef Py_ssize_t offset = -1
        cdef int axis
        self.tags.put_number(tag)
        self.tags.put_number(self.dtype_code(array.descr))
        self.tags.put_number(cnp.PyArray_NDIM(array))
        for axis in range(cnp.PyArray_NDIM(array)):
            self.tags.put_number(cnp.PyArray_DIM(array, axis))
        if size >= INLINE_LIMIT and cnp.PyArray_IS_C_CONTIGUOUS(array):
            offset = self.arena.offset_of(cnp.PyArray_BYTES(array), size)
        if offset >= 0:
            return self.add_block(offset, size, width)
        copy_array(self.room(size, width), array)
        return 0

    cdef Py_ssize_t dtype_code(self, dtype) except -1:
        code = COMMON_CODES.get(type(dtype))
        if code is not None and (dtype is COMMON[code] or is_ordinary(dtype)):
            return code
        # Equal dtypes are often distinct objects, but equality overlooks metadata and alignment.
        plain = dtype.names is None and dtype.metadata is None
        key = (dtype.type, dtype.str) if plain else id(dtype)
        return FIRST_LISTED_DTYPE + self.type_code(key, dtype)

    cdef Py_ssize_t type_code(self, key, kind) except -1:
        """The place of a class or dtype among the frame's types, where each is pickled once."""
        cdef bytes pickled
        cdef uint64_t size
        code = self.type_codes.get(key)
        if code is None:
            pickled = self.pickle(kind)
            size = len(pickled)
            self.types.put(&size, 8)
            self.types.put(<char *> pickled, size)
            code = self.type_codes[key] = len(self.listed)
            self.listed.append(kind)
        return code

    cdef bytes pickle(self, value):
        self.header.flags &= ~FLAG_PLAIN
        try:
            return self.dumps(value)
        except Exception as error:
            raise Unsendable(type(value)) from error


cdef inline bint is_raw(cnp.dtype dtype):
    """Whether an array's bytes are all there is to it: no pointers, and items of some width."""
    return not dtype.flags & HOLDS_REFERENCES and dtype.itemsize > 0


cdef bint is_ordinary(dtype) except -1:
    """Unpickling makes copies of NumPy's own dtypes."""
    return dtype.isnative and dtype.names is None and dtype.metadata is None
