from libc.stdint cimport uint64_t

from layout cimport Block, Entry, Header


cdef class Frame:
    cdef readonly object data
    cdef char *start
    cdef Header header
    cdef Block *blocks
    cdef Entry *entries
    cdef uint64_t *ends

    cdef check_index(self)
    cdef block(self, size_t number)
    cdef size_t tags_start(self, size_t element) noexcept
    cdef size_t blocks_start(self, size_t element) noexcept


cdef void seal(char *frame, Header *header) noexcept
