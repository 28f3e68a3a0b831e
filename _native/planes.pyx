"""The byte shuffle: groups the first bytes of all items, then the second ones, which LZ4 packs better."""

from libc.string cimport memcpy

cdef extern from "planes.h" nogil:
    void split_items(const unsigned char *items, unsigned char *planes, size_t count, size_t width)
    void join_items(const unsigned char *planes, unsigned char *items, size_t count, size_t width)


cdef size_t item_count(const unsigned char[::1] source, unsigned char[::1] target, size_t width) except? 0:
    """Also copies the bytes after the last whole item, which stay where they are."""
    cdef size_t size = source.shape[0]
    if width == 0 or size != <size_t> target.shape[0]:
        raise ValueError("the byte shuffle needs a positive width, and buffers of one size")
    if size % width:
        memcpy(&target[size - size % width], &source[size - size % width], size % width)
    return size // width


def to_planes(const unsigned char[::1] source, unsigned char[::1] target, size_t width):
    cdef size_t count = item_count(source, target, width)
    with nogil:
        split_items(&source[0], &target[0], count, width)


def from_planes(const unsigned char[::1] source, unsigned char[::1] target, size_t width):
    cdef size_t count = item_count(source, target, width)
    with nogil:
        join_items(&source[0], &target[0], count, width)
