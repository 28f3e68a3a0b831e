"""Resizes 8-bit images as Pillow does, copies them, and turns their levels into floats. resize.h has the method."""

cimport numpy as cnp
from libc.stdint cimport uint8_t

import numpy as np

cnp.import_array()

cdef extern from "resize.h" nogil:
    ctypedef struct ResizeAxis:
        int source_size, resized_size, first, count, reversed

    ctypedef struct ResizeSource:
        const uint8_t *data
        int height, width, channels
        ptrdiff_t row_stride, pixel_stride, channel_stride

    int RESIZE_BILINEAR, RESIZE_BICUBIC, RESIZE_PLAIN
    void axis_span(const ResizeAxis *axis, int filter, int *start, int *stop)
    void gather_row(const ResizeSource *source, int row, uint8_t *target)
    int best_resize_kernel()
    int resize_image(const ResizeSource *source, const ResizeAxis *vertical, const ResizeAxis *horizontal, int filter,
                     int kernel, uint8_t *target)

cdef int best_kernel = best_resize_kernel()
cdef int max_size = 1 << 30

KERNEL = ("plain", "avx2", "neon")[best_kernel]


cdef ResizeAxis checked_axis(axis) except *:
    cdef ResizeAxis result
    result.source_size, result.resized_size, result.first, result.count, result.reversed = axis
    if not (0 < result.source_size <= max_size and 0 < result.count <= result.resized_size <= max_size):
        raise ValueError(f"the sizes of a resize must be from 1 to {max_size}")
    if not 0 <= result.first <= result.resized_size - result.count:
        raise ValueError("the wanted outputs must lie within the resized axis")
    return result


cdef ResizeSource checked_source(cnp.ndarray image) except *:
    if image is None or image.ndim != 3 or cnp.PyArray_TYPE(image) != cnp.NPY_UINT8:
        raise ValueError("the image must be uint8, with three dimensions")
    if not all([0 < image.shape[axis] <= max_size for axis in range(3)]):
        raise ValueError(f"the image's dimensions must be from 1 to {max_size}")
    return ResizeSource(
        <const uint8_t *> cnp.PyArray_DATA(image), image.shape[0], image.shape[1], image.shape[2],
        image.strides[0], image.strides[1], image.strides[2],
    )


cdef int span_size(const ResizeAxis *axis, int filter) noexcept:
    cdef int start, stop
    axis_span(axis, filter, &start, &stop)
    return stop - start


def source_span(axis, bint bicubic):
    cdef ResizeAxis checked = checked_axis(axis)
    cdef int start, stop
    axis_span(&checked, RESIZE_BICUBIC if bicubic else RESIZE_BILINEAR, &start, &stop)
    return start, stop


def resize(image, vertical, horizontal, bint bicubic, bint plain=False):
    cdef ResizeSource source = checked_source(image)
    cdef ResizeAxis down = checked_axis(vertical)
    cdef ResizeAxis across = checked_axis(horizontal)
    cdef int filter = RESIZE_BICUBIC if bicubic else RESIZE_BILINEAR
    cdef int kernel = RESIZE_PLAIN if plain else best_kernel
    cdef int done
    if source.height != span_size(&down, filter) or source.width != span_size(&across, filter):
        raise ValueError("the image must hold exactly the source spans of both axes")
    cdef cnp.ndarray result = np.empty((down.count, across.count, source.channels), np.uint8)
    cdef uint8_t *target = <uint8_t *> cnp.PyArray_DATA(result)
    with nogil:
        done = resize_image(&source, &down, &across, filter, kernel, target)
    if not done:
        raise MemoryError()
    return result


def contiguous_copy(image):
    cdef ResizeSource source = checked_source(image)
    cdef cnp.ndarray result = np.empty(image.shape, np.uint8)
    cdef uint8_t *target = <uint8_t *> cnp.PyArray_DATA(result)
    cdef int y
    with nogil:
        for y in range(source.height):
            gather_row(&source, y, target + <size_t> y * source.width * source.channels)
    return result


cdef void look_up_row(const uint8_t *levels, ptrdiff_t level_stride, const float *table, float *target,
                      ptrdiff_t target_stride, int width) noexcept nogil:
    cdef int x
    for x in range(width):
        target[x * target_stride] = table[levels[x * level_stride]]


def look_up(image, cnp.ndarray tables not None, bint channels_first):
    cdef ResizeSource source = checked_source(image)
    cdef ptrdiff_t height = source.height, width = source.width, channels = source.channels
    cdef ptrdiff_t y, channel
    cdef const uint8_t *levels
    cdef float *target
    if (<object> tables).shape != (channels, 256) or tables.dtype != np.float32 or not tables.flags.c_contiguous:
        raise ValueError("the tables must be contiguous float32, with 256 values for each channel")
    shape = (channels, height, width) if channels_first else (height, width, channels)
    cdef cnp.ndarray result = np.empty(shape, np.float32)
    cdef float *values = <float *> cnp.PyArray_DATA(result)
    cdef const float *table = <const float *> cnp.PyArray_DATA(tables)
    with nogil:
        for y in range(height):
            for channel in range(channels):
                levels = source.data + y * source.row_stride + channel * source.channel_stride
                target = values + ((channel * height + y) * width if channels_first else y * width * channels + channel)
                look_up_row(levels, source.pixel_stride, table + 256 * channel, target,
                            1 if channels_first else channels, width)
    return result.transpose(1, 2, 0) if channels_first else result
