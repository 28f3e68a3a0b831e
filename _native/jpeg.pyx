"""Reads the outline of a JPEG file, and decodes a rectangle of it. jpeg_region.h has the method."""

from libc.stdint cimport uint8_t

cimport numpy as cnp

import numpy as np

cnp.import_array()

cdef extern from "jpeg_region.h" nogil:
    ctypedef struct JpegOutline:
        int frame_marker, precision, height, width, components, scans, has_end, has_metadata
        size_t header_size

    ctypedef struct JpegRegion:
        const uint8_t *data
        size_t size
        unsigned top, left, height, width
        int channels, reduction, uses_own_huffman
        uint8_t *pixels
        unsigned decoded_left, decoded_width
        char *message

    ctypedef struct Libjpeg:
        int version

    Libjpeg libjpeg
    int MAX_EXTRA_WIDTH, REGION_DAMAGED, REGION_NO_MEMORY
    JpegOutline outline_jpeg(const uint8_t *data, size_t size)
    int decode_jpeg_region(JpegRegion *region)
    int find_libjpeg(const char *path)

cdef int max_side = 65535


def find_library(bytes path not None):
    return find_libjpeg(path)


def outline(bytes data not None):
    cdef const uint8_t *start = data
    cdef size_t size = len(data)
    cdef JpegOutline result
    with nogil:
        result = outline_jpeg(start, size)
    return result


def decode_region(bytes data not None, int top, int left, int height, int width, int channels, int reduction,
                  bint uses_own_huffman):
    cdef JpegRegion region
    cdef int outcome
    if not libjpeg.version:
        raise RuntimeError("find_library has not found libjpeg-turbo")
    if not (0 <= top < max_side and 0 <= left < max_side and 0 < height <= max_side and 0 < width <= max_side):
        raise ValueError("the region is empty, or outside any JPEG image")
    if channels not in (1, 3, 4) or reduction not in (1, 2, 4, 8):
        raise ValueError("channels must be 1, 3 or 4, and the reduction 1, 2, 4 or 8")
    cdef cnp.ndarray room = np.empty(<size_t> height * (width + MAX_EXTRA_WIDTH) * channels, np.uint8)
    region.data = data
    region.size = len(data)
    region.top = top
    region.left = left
    region.height = height
    region.width = width
    region.channels = channels
    region.reduction = reduction
    region.uses_own_huffman = uses_own_huffman
    region.pixels = <uint8_t *> cnp.PyArray_DATA(room)
    with nogil:
        outcome = decode_jpeg_region(&region)
    if outcome == REGION_NO_MEMORY:
        raise MemoryError()
    if outcome == REGION_DAMAGED:
        raise ValueError(region.message.decode(errors="replace"))
    cdef size_t row_size = <size_t> region.decoded_width * channels
    cdef size_t offset = <size_t> (left - region.decoded_left) * channels
    return np.ndarray((height, width, channels), np.uint8, room, offset, (row_size, channels, 1))
