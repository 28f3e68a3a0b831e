"""The loops of the image augmentations. An image is a packed array of (height, width, channels), and is not empty.

Every function returns a new array, and works without the GIL.
"""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport INT32_MAX, int64_t, uint8_t, uint64_t

cimport numpy as cnp
import numpy as np

cdef extern from "augment_colors.h" nogil:
    void rgb_to_gray(const uint8_t *rgb, uint8_t *gray, size_t pixels)
    void gray_to_rgb(const uint8_t *gray, uint8_t *rgb, size_t pixels)
    uint64_t sum_bytes(const uint8_t *values, size_t count)
    void blend_with_level(const uint8_t *source, uint8_t *target, size_t count, int level, float factor)
    void blend_into(uint8_t *base, const uint8_t *source, size_t count, float factor)
    void count_values(const uint8_t *source, int64_t *counts, size_t pixels, int channels)
    void look_up_values(const uint8_t *source, uint8_t *target, size_t pixels, int channels, const uint8_t *tables)
    void shift_hue_of_rgb(const uint8_t *source, uint8_t *target, size_t pixels, int shift)

cdef extern from "augment_filters.h" nogil:
    ctypedef struct HalfKernel:
        const float *weights
        ptrdiff_t radius

    void smooth_image(const uint8_t *source, uint8_t *target, size_t height, size_t width, size_t channels)
    void blur_bytes(const uint8_t *source, uint8_t *target, ptrdiff_t height, ptrdiff_t width, ptrdiff_t channels,
                    HalfKernel down, HalfKernel across, float *scratch)
    void blur_floats(const float *source, float *target, ptrdiff_t height, ptrdiff_t width, ptrdiff_t channels,
                     HalfKernel down, HalfKernel across, float *scratch)

cdef extern from "augment_warp.h" nogil:
    ctypedef struct Warp:
        const uint8_t *source
        int source_height
        int source_width
        uint8_t *target
        int height
        int width
        double matrix[6]
        const uint8_t *fill

    void warp_image(const Warp *warp, int channels, int taps)

cnp.import_array()


cdef struct Layout:
    size_t height
    size_t width
    size_t channels
    size_t pixels
    size_t values


cdef Layout layout_of(cnp.ndarray image, int value_type=cnp.NPY_UINT8) except *:
    cdef Layout layout
    if image is None or image.ndim != 3 or cnp.PyArray_TYPE(image) != value_type:
        raise ValueError("the image must have three axes, and the function's dtype")
    if not cnp.PyArray_ISCARRAY_RO(image) or not cnp.PyArray_SIZE(image):
        raise ValueError("the image must be contiguous, and not empty")
    layout.height = image.shape[0]
    layout.width = image.shape[1]
    layout.channels = image.shape[2]
    layout.pixels = layout.height * layout.width
    layout.values = layout.pixels * layout.channels
    return layout


cdef Layout gray_or_rgb_layout(cnp.ndarray image) except *:
    cdef Layout layout = layout_of(image)
    if layout.channels != 1 and layout.channels != 3:
        raise ValueError("the image must have 1 or 3 channels")
    return layout


cdef Layout rgb_layout(cnp.ndarray image) except *:
    cdef Layout layout = layout_of(image)
    if layout.channels != 3:
        raise ValueError("the image must have 3 channels")
    return layout


cdef cnp.ndarray new_image(size_t height, size_t width, size_t channels, int value_type=cnp.NPY_UINT8):
    cdef cnp.npy_intp[3] shape = [height, width, channels]
    return cnp.PyArray_EMPTY(3, shape, value_type, 0)


cdef inline uint8_t *bytes_of(cnp.ndarray image) noexcept nogil:
    return <uint8_t *> cnp.PyArray_DATA(image)


cdef float blend_factor(double factor) except? -1:
    """Beyond 256, a difference of 1 already reaches black or white."""
    if factor != factor:
        raise ValueError("the factor is not a number")
    return <float> min(max(factor, -256.0), 256.0)


def gray(cnp.ndarray image, int channels):
    """The luma of an RGB image, in 1 channel or 3."""
    cdef Layout layout = rgb_layout(image)
    cdef cnp.ndarray luma = new_image(layout.height, layout.width, 1)
    with nogil:
        rgb_to_gray(bytes_of(image), bytes_of(luma), layout.pixels)
    if channels == 1:
        return luma
    cdef cnp.ndarray result = new_image(layout.height, layout.width, 3)
    with nogil:
        gray_to_rgb(bytes_of(luma), bytes_of(result), layout.pixels)
    return result


def total(cnp.ndarray image):
    cdef Layout layout = layout_of(image)
    cdef uint64_t result
    with nogil:
        result = sum_bytes(bytes_of(image), layout.values)
    return result


def scale_from_level(cnp.ndarray image, uint8_t level, double factor):
    """Multiplies each value's distance from `level`."""
    cdef Layout layout = layout_of(image)
    cdef float scale = blend_factor(factor)
    cdef cnp.ndarray result = new_image(layout.height, layout.width, layout.channels)
    with nogil:
        blend_with_level(bytes_of(image), bytes_of(result), layout.values, level, scale)
    return result


def scale_from_gray(cnp.ndarray image, double factor):
    """Multiplies each value's distance from its pixel's luma."""
    cdef Layout layout = rgb_layout(image)
    cdef float scale = blend_factor(factor)
    cdef cnp.ndarray result = gray(image, 3)
    with nogil:
        blend_into(bytes_of(result), bytes_of(image), layout.values, scale)
    return result


def scale_from_smoothed(cnp.ndarray image, double factor):
    """Multiplies each value's distance from the weighted mean of its 3 by 3 neighbours."""
    cdef Layout layout = layout_of(image)
    cdef float scale = blend_factor(factor)
    cdef cnp.ndarray result = new_image(layout.height, layout.width, layout.channels)
    with nogil:
        smooth_image(bytes_of(image), bytes_of(result), layout.height, layout.width, layout.channels)
        blend_into(bytes_of(result), bytes_of(image), layout.values, scale)
    return result


def shift_hue(cnp.ndarray image, uint8_t shift):
    cdef Layout layout = rgb_layout(image)
    cdef cnp.ndarray result = new_image(layout.height, layout.width, 3)
    with nogil:
        shift_hue_of_rgb(bytes_of(image), bytes_of(result), layout.pixels, shift)
    return result


def histograms(cnp.ndarray image):
    """How often each value occurs, as (channels, 256)."""
    cdef Layout layout = gray_or_rgb_layout(image)
    result = np.zeros((layout.channels, 256), np.int64)
    cdef int64_t[:, ::1] counts = result
    with nogil:
        count_values(bytes_of(image), &counts[0, 0], layout.pixels, layout.channels)
    return result


def look_up(cnp.ndarray image, const uint8_t[:, ::1] tables not None):
    """Replaces each value by its entry in its channel's table."""
    cdef Layout layout = gray_or_rgb_layout(image)
    if <size_t> tables.shape[0] != layout.channels or tables.shape[1] != 256:
        raise ValueError("each channel needs a table of 256 values")
    cdef cnp.ndarray result = new_image(layout.height, layout.width, layout.channels)
    with nogil:
        look_up_values(bytes_of(image), bytes_of(result), layout.pixels, layout.channels, &tables[0, 0])
    return result


cdef HalfKernel half_kernel(const float[::1] weights, size_t side) except *:
    if not 0 < <size_t> weights.shape[0] <= side:
        raise ValueError("a kernel's radius must be less than the image's side")
    return HalfKernel(&weights[0], weights.shape[0] - 1)


def blur(cnp.ndarray image not None, const float[::1] weights_down not None, const float[::1] weights_across not None):
    """Convolves uint8 or float32 with two symmetric kernels, each given from its centre outwards."""
    cdef int value_type = cnp.NPY_FLOAT32 if cnp.PyArray_TYPE(image) == cnp.NPY_FLOAT32 else cnp.NPY_UINT8
    cdef Layout layout = layout_of(image, value_type)
    cdef HalfKernel down = half_kernel(weights_down, layout.height)
    cdef HalfKernel across = half_kernel(weights_across, layout.width)
    cdef cnp.ndarray result = new_image(layout.height, layout.width, layout.channels, value_type)
    cdef cnp.ndarray scratch = new_image(2, layout.width + across.radius, layout.channels, cnp.NPY_FLOAT32)
    with nogil:
        if value_type == cnp.NPY_UINT8:
            blur_bytes(bytes_of(image), bytes_of(result), layout.height, layout.width, layout.channels,
                       down, across, <float *> bytes_of(scratch))
        else:
            blur_floats(<float *> bytes_of(image), <float *> bytes_of(result), layout.height, layout.width,
                        layout.channels, down, across, <float *> bytes_of(scratch))
    return result


def warp(cnp.ndarray image, matrix, int height, int width, int taps, bytes fill not None):
    """Samples the image through an affine matrix. `taps` is 1 for nearest, 2 for bilinear, and 4 for bicubic."""
    cdef Layout layout = gray_or_rgb_layout(image)
    if max(layout.height, layout.width) > INT32_MAX - 4 or min(height, width) < 1:
        raise ValueError("a side is too long, or not positive")
    if <size_t> len(fill) != layout.channels:
        raise ValueError("each channel needs a fill value")
    cdef cnp.ndarray result = new_image(height, width, layout.channels)
    cdef Warp task
    task.source = bytes_of(image)
    task.source_height = layout.height
    task.source_width = layout.width
    task.target = bytes_of(result)
    task.height = height
    task.width = width
    task.matrix = matrix
    task.fill = fill
    with nogil:
        warp_image(&task, layout.channels, taps)
    return result
