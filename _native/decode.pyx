"""Reads elements out of a frame, and checks every length against it."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from dataservice._native.frame cimport Frame
from dataservice._native.memory cimport copy_bytes, new_array
from layout cimport *

import numpy as np

from dataservice import nest, tensors
from dataservice.errors import DataLoss

cnp.import_array()

cdef extern from "Python.h":
    const unsigned char *PyUnicode_1BYTE_DATA(object text)
    Py_ssize_t PyUnicode_GET_LENGTH(object text)

cdef enum:
    # A view keeps the whole frame. So an array is copied out if it is small, or cheap to copy and small beside
    # the frame, or small beside its element's largest leaf: a kept label must not pin its images.
    MIN_VIEW_BYTES = 1 << 15
    CHEAP_COPY_BYTES = 1 << 17
    MAX_VIEW_RATIO = 16
    KNOWN_KEYS = 64

cdef tuple COMMON = tuple([np.dtype(chr(letter)) for letter in <bytes> COMMON_DTYPES])
cdef list known_keys = [""] * KNOWN_KEYS


cdef int damaged(str fault) except -1:
    raise DataLoss(f"damaged frame: {fault}")


cdef inline bint is_same_ascii(known, const unsigned char *data, Py_ssize_t size) noexcept:
    """Keys are so short that a loop is faster than a call of memcmp."""
    cdef Py_ssize_t at
    if PyUnicode_GET_LENGTH(known) != size:
        return False
    cdef const unsigned char *characters = PyUnicode_1BYTE_DATA(known)
    for at in range(size):
        if characters[at] != data[at]:
            return False
    return True


@cython.final
cdef class FrameReader:
    """Decodes a frame's elements. If the frame is writable, large arrays are views that keep its memory."""

    cdef Frame frame
    cdef object loads, load_type
    cdef list types
    cdef size_t next_block, blocks_end, min_view
    cdef const unsigned char *cursor
    cdef const unsigned char *end

    def __cinit__(self, Frame frame not None, loads, load_type):
        if frame.compressed:
            damaged("it is still compressed")
        self.frame, self.loads, self.load_type = frame, loads, load_type

    def origin(self, size_t at):
        return self.frame.origin(at)

    def __getitem__(self, size_t at):
        cdef size_t number
        if at >= self.frame.header.element_count:
            raise IndexError(f"element {at} is not in this frame")
        cdef Frame frame = self.frame
        cdef const unsigned char *tags = <unsigned char *> frame.start + frame.blocks[TAGS_BLOCK].offset
        self.cursor, self.end = tags + frame.tags_start(at), tags + frame.entries[at].tags_end
        self.next_block, self.blocks_end = frame.blocks_start(at), frame.entries[at].blocks_end
        self.min_view = min(<size_t> CHEAP_COPY_BYTES, frame.header.size // MAX_VIEW_RATIO)
        self.min_view = max(self.min_view, <size_t> MIN_VIEW_BYTES)
        for number in range(self.next_block, self.blocks_end):
            self.min_view = max(self.min_view, frame.blocks[number].size // MAX_VIEW_RATIO)
        value = self.read(0)
        if self.cursor != self.end or self.next_block != self.blocks_end:
            damaged("an element is shorter than its entry")
        return value

    cdef inline const char *take(self, size_t size) except NULL:
        if size > <size_t> (self.end - self.cursor):
            damaged("an element is longer than its entry")
        self.cursor += size
        return <const char *> self.cursor - size

    cdef inline int64_t number(self) except -1:
        cdef uint64_t value = 0, byte
        cdef int shift
        for shift in range(0, 63, 7):
            byte = <unsigned char> self.take(1)[0]
            value |= (byte & 127) << shift
            if byte < 128:
                return value
        return damaged("a number is too long")

    cdef inline int64_t count(self, int depth) except -1:
        cdef int64_t count = self.number()
        if depth >= NEST_LIMIT or count > self.end - self.cursor:
            damaged("a nest is too deep or too long")
        return count

    cdef const char *run(self, size_t size) except NULL:
        if size < INLINE_LIMIT:
            return self.take(size)
        if self.next_block == self.blocks_end or self.frame.blocks[self.next_block].size != size:
            damaged("a leaf does not match its block")
        self.next_block += 1
        return self.frame.start + self.frame.blocks[self.next_block - 1].offset

    cdef read(self, int depth):
        cdef int64_t tag = self.number(), integer
        cdef double real
        if tag == TAG_INT:
            memcpy(&integer, self.take(8), 8)
            return integer
        if tag == TAG_ARRAY:
            return self.read_array()
        if tag == TAG_DICT:
            return self.read_dict(depth)
        if tag == TAG_STR:
            integer = self.number()
            return text(self.run(integer), integer)
        if tag == TAG_FLOAT:
            memcpy(&real, self.take(8), 8)
            return real
        if tag == TAG_TUPLE:
            return tuple(self.read_items(depth))
        if tag == TAG_LIST:
            return self.read_items(depth)
        if tag == TAG_BYTES or tag == TAG_PICKLE:
            integer = self.number()
            data = PyBytes_FromStringAndSize(self.run(integer), integer)
            return data if tag == TAG_BYTES else self.loads(data)
        if tag <= TAG_TRUE:
            return None if tag == TAG_NONE else tag == TAG_TRUE
        if tag == TAG_SCALAR:
            return scalar(self.read_array())
        if tag == TAG_TENSOR:
            array = self.read_array()
            if self.number() != TAG_STR:
                damaged("a tensor has no dtype")
            integer = self.number()
            return tensor(array, text(self.run(integer), integer))
        if tag == TAG_NAMED_TUPLE or tag == TAG_RECORD:
            kind = self.listed_type(self.number())
            if isinstance(kind, type):
                if tag == TAG_NAMED_TUPLE and nest.is_named_tuple(kind):
                    return tuple.__new__(kind, self.read_items(depth))
                if tag == TAG_RECORD and nest.is_record(kind):
                    return record(kind, self.read_dict(depth))
        damaged(f"tag {tag} is unknown, or does not fit its type")

    cdef list read_items(self, int depth):
        return [self.read(depth + 1) for _ in range(self.count(depth))]

    cdef dict read_dict(self, int depth):
        cdef dict items = {}
        for _ in range(self.count(depth)):
            key = self.read_key(depth + 1)
            value = self.read(depth + 1)
            try:
                items[key] = value
            except (TypeError, ValueError):  # NumPy raises the second for a timedelta without a unit
                damaged("a key cannot be one")
        return items

    cdef read_key(self, int depth):
        """Elements repeat their keys, so short ASCII ones are made and hashed once."""
        cdef Py_ssize_t size
        if self.end - self.cursor < 3 or self.cursor[0] != TAG_STR or not 0 < self.cursor[1] < 128:
            return self.read(depth)
        size = self.take(2)[1]
        cdef const unsigned char *data = <const unsigned char *> self.take(size)
        cdef size_t place = (size * 7 + data[0] * 3 + data[size - 1]) % KNOWN_KEYS
        key = known_keys[place]
        if not is_same_ascii(key, data, size):
            key = text(<const char *> data, size)
            if key.isascii():
                known_keys[place] = key
        return key

    cdef read_array(self):
        cdef cnp.npy_intp shape[RANK_LIMIT]
        cdef cnp.dtype dtype = self.read_dtype()
        cdef int64_t ndim = self.number(), axis
        cdef size_t size = dtype.itemsize
        if ndim > RANK_LIMIT:
            damaged("an array has too many axes")
        for axis in range(ndim):
            shape[axis] = self.number()
            # Saturates, since a later axis may be empty.
            size = FRAME_LIMIT + 1 if size and <size_t> shape[axis] > FRAME_LIMIT // size else size * shape[axis]
        cdef char *data = <char *> self.run(size)
        cdef cnp.ndarray array
        try:
            if size >= self.min_view and not self.frame.data.readonly:
                return new_array(dtype, ndim, shape, data, self.frame.data)
            array = new_array(dtype, ndim, shape, NULL, None)
        except ValueError:
            damaged("an array has an impossible shape")
        copy_bytes(cnp.PyArray_BYTES(array), data, size)
        return array

    cdef cnp.dtype read_dtype(self):
        cdef int64_t code = self.number()
        if code < FIRST_LISTED_DTYPE:
            return <cnp.dtype> COMMON[code]
        dtype = self.listed_type(code - FIRST_LISTED_DTYPE)
        if not isinstance(dtype, np.dtype) or dtype.hasobject or not dtype.itemsize or dtype.subdtype:
            damaged("an array has a dtype that bytes cannot hold")
        return dtype

    cdef listed_type(self, size_t code):
        if self.types is None:
            types, rest = [], self.frame.block(TYPES_BLOCK)
            while len(rest):
                size = int.from_bytes(rest[:8], "little")
                if size > len(rest) - 8:
                    damaged("a type is longer than its block")
                types.append(self.load_type(bytes(rest[8:8 + size])))
                rest = rest[8 + size:]
            self.types = types
        if code >= <size_t> len(self.types):
            damaged("a type is missing")
        return self.types[code]


cdef scalar(cnp.ndarray array):
    # Strings are never sent so, and NumPy would make one of any code points.
    if cnp.PyArray_NDIM(array) or cnp.PyArray_ISFLEXIBLE(array):
        damaged("a scalar is not one number")
    return array[()]


cdef tensor(array, str name):
    try:
        return tensors.from_array(array, name)
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise DataLoss(
            f"damaged frame: this torch cannot make a tensor of {name!r:.50} from an array of {array.dtype}"
        ) from error


cdef record(kind, dict values):
    try:
        return nest.build_record(kind, values)
    except (AttributeError, TypeError) as error:
        raise DataLoss(f"damaged frame: its fields do not fit {kind.__qualname__} ({error})") from error


cdef str text(const char *data, size_t size):
    try:
        return PyUnicode_DecodeUTF8(data, size, "surrogatepass")
    except UnicodeDecodeError:
        damaged("a string is not UTF-8")
