"""Reads the files of the host cache. Each is a header, a CRC32C for each page of the contents, and the contents.

The header ends with the size of the contents. These functions open the files by themselves, so Python's audit hook
does not report them as files that a user's step has read.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint32_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcmp, memcpy
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open
from posix.uio cimport iovec, preadv
from posix.unistd cimport close, pread

from crc32c cimport crc32c_extend, crc32c_prepare

cdef enum:
    PAGE = 4096
    HEADER = 64
    PREFIX = 56
    ALIGNMENT = 64

PREFIX_BYTES = PREFIX
HEADER_BYTES = HEADER

crc32c_prepare()


cdef inline int64_t page_count(int64_t size) noexcept nogil:
    return (size + PAGE - 1) // PAGE


cdef inline int64_t start_of_contents(int64_t size) noexcept nogil:
    return HEADER + (4 * page_count(size) + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def contents_offset(int64_t size):
    return start_of_contents(size)


def checksums(const unsigned char[::1] contents):
    """All that stands between the header and the contents."""
    cdef int64_t page, size = contents.shape[0]
    cdef uint32_t crc
    cdef bytearray table = bytearray(start_of_contents(size) - HEADER)
    cdef char *out = table
    with nogil:
        for page in range(page_count(size)):
            crc = crc32c_extend(0, &contents[page * PAGE], min(<int64_t> PAGE, size - page * PAGE))
            memcpy(out + 4 * page, &crc, 4)
    return table


cdef bint pages_match(iovec *parts, const uint32_t *expected, int64_t size) noexcept nogil:
    """`parts` are three buffers that hold `size` bytes together, from the start of a page."""
    cdef int part = 0
    cdef int64_t page, left, taken, used = 0
    cdef uint32_t crc
    for page in range(page_count(size)):
        crc = 0
        left = min(<int64_t> PAGE, size - page * PAGE)
        while left:
            taken = min(left, <int64_t> parts[part].iov_len - used)
            crc = crc32c_extend(crc, <char *> parts[part].iov_base + used, taken)
            left -= taken
            used += taken
            if used == <int64_t> parts[part].iov_len:
                part += 1
                used = 0
        if crc != expected[page]:
            return False
    return True


cdef int64_t read_open(int descriptor, const char *prefix, int64_t offset, char *out, int64_t count) noexcept nogil:
    """Returns how many bytes it has read in all, or -1 if the file is damaged."""
    cdef char header[HEADER]
    cdef char before[PAGE]
    cdef char after[PAGE]
    cdef iovec parts[3]
    cdef int64_t size
    if pread(descriptor, header, HEADER, 0) != HEADER or memcmp(header, prefix, PREFIX):
        return -1
    memcpy(&size, header + PREFIX, 8)
    if size < offset + count:
        return -1
    cdef int64_t first = offset // PAGE * PAGE
    cdef int64_t length = min(page_count(offset + count) * PAGE, size) - first
    cdef int64_t table_bytes = 4 * page_count(length)
    parts[0].iov_base = before
    parts[0].iov_len = offset - first
    parts[1].iov_base = out
    parts[1].iov_len = count
    parts[2].iov_base = after
    parts[2].iov_len = first + length - offset - count
    cdef uint32_t *expected = <uint32_t *> malloc(table_bytes + 4)
    cdef bint is_whole = (
        expected != NULL
        and pread(descriptor, expected, table_bytes, HEADER + 4 * (first // PAGE)) == table_bytes
        and preadv(descriptor, parts, 3, start_of_contents(size) + first) == length
        and pages_match(parts, expected, length)
    )
    free(expected)
    return HEADER + table_bytes + length if is_whole else -1


def read(bytes path, bytes prefix, int64_t offset, int64_t count):
    """These bytes of the contents, and how many bytes were read for them.

    The first is None if the file is absent, has another prefix, is too short or is damaged in those pages.
    """
    if len(prefix) != PREFIX or offset < 0 or count < 0:
        raise ValueError("the prefix or the range is wrong")
    cdef bytes data = PyBytes_FromStringAndSize(NULL, count)
    cdef char *out = PyBytes_AS_STRING(data)
    cdef const char *name = path
    cdef const char *expected = prefix
    cdef int64_t total = -1
    cdef int descriptor
    with nogil:
        descriptor = open(name, O_RDONLY | O_CLOEXEC)
        if descriptor >= 0:
            total = read_open(descriptor, expected, offset, out, count)
            close(descriptor)
    return (data, total) if total >= 0 else (None, 0)


def open_to_read(bytes path):
    """A descriptor, or -1."""
    return open(path, O_RDONLY | O_CLOEXEC)
