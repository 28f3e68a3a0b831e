"""TFRecord's framing: a length of 8 bytes, its checksum, the payload, and the payload's checksum."""

from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from crc32c cimport crc32c_extend, crc32c_prepare

import numpy as np

cdef enum:
    HEADER = 12
    FRAMING = 16
    LENGTH_BITS = 56  # a longer length would overflow an offset
    RELEASE_GIL_BYTES = 32768

HEADER_BYTES = HEADER

crc32c_prepare()


cdef inline bint matches(const char *data, size_t size) noexcept nogil:
    """Whether the bytes are followed by their masked checksum."""
    cdef uint32_t stored, crc = crc32c_extend(0, data, size)
    memcpy(&stored, data + size, 4)
    return stored == <uint32_t> (((crc >> 15) | (crc << 17)) + 0xa282ead8U)


cdef inline int64_t length_at(const char *header) noexcept nogil:
    """-1 if this is no header."""
    cdef uint64_t length
    memcpy(&length, header, 8)
    return -1 if length >> LENGTH_BITS or not matches(header, 8) else <int64_t> length


def cut(bytes block not None):
    """Rows (start, stop, 0) for the records whose headers lie in the block, up to the first damaged one."""
    cdef const char *data = block
    cdef int64_t size = len(block), at = 0, length, count = 0
    spans = np.empty((size // FRAMING + 1, 3), np.int64)
    cdef int64_t[:, ::1] rows = spans
    with nogil:
        while at + HEADER <= size:
            length = length_at(data + at)
            if length < 0:
                break
            rows[count, 0], rows[count, 1], rows[count, 2] = at, at + FRAMING + length, 0
            at += FRAMING + length
            count += 1
    return spans[:count]


def find_header(bytes block not None):
    """The offset of the first intact header, or -1."""
    cdef const char *data = block
    cdef Py_ssize_t at
    for at in range(len(block) - HEADER + 1):
        if length_at(data + at) >= 0:
            return at
    return -1


def payload(bytes record not None):
    """The payload of one whole record. Raises ValueError unless both checksums match."""
    cdef const char *data = record
    cdef int64_t length = len(record) - FRAMING
    cdef bint intact
    if len(record) < HEADER:
        raise ValueError("the file ends within this record's header, so it is truncated")
    if length < 0 or length_at(data) != length:
        raise ValueError("the record's length fails its checksum, so the file is damaged or is not a TFRecord file")
    if length < RELEASE_GIL_BYTES:
        intact = matches(data + HEADER, length)
    else:
        with nogil:
            intact = matches(data + HEADER, length)
    if not intact:
        raise ValueError("the record's data fails its checksum, so it is damaged")
    return data[HEADER:HEADER + length]
