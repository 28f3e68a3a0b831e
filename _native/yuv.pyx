"""Converts a video frame's planes of 8-bit YUV 4:2:0 or 4:2:2 to RGB."""

from libc.stdint cimport int16_t, uint8_t

cdef extern from "yuv.h" nogil:
    ctypedef struct YuvMatrix:
        int16_t black, luma, red_v, green_u, green_v, blue_u

    ctypedef struct YuvPlanes:
        const uint8_t *y
        const uint8_t *u
        const uint8_t *v
        size_t y_stride, u_stride, v_stride
        size_t width, height
        int chroma_row_shift

    void convert_to_rgb(const YuvPlanes *planes, YuvMatrix matrix, uint8_t *rgb)


cdef const uint8_t *start_of(const uint8_t[::1] plane, size_t stride, size_t width, size_t height) except NULL:
    if stride < width or stride > <size_t> plane.shape[0] or (height - 1) * stride + width > <size_t> plane.shape[0]:
        raise ValueError("a plane is smaller than the frame")
    return &plane[0]


def to_rgb(tuple planes, tuple strides, bint halved_rows, tuple factors, uint8_t[:, :, ::1] out):
    cdef const uint8_t[::1] y, u, v
    cdef YuvPlanes frame
    cdef YuvMatrix matrix
    if out.shape[0] == 0 or out.shape[1] == 0 or out.shape[2] != 3:
        raise ValueError("the output must be of (height, width, 3)")
    y, u, v = planes
    frame.y_stride, frame.u_stride, frame.v_stride = strides
    matrix.black, matrix.luma, matrix.red_v, matrix.green_u, matrix.green_v, matrix.blue_u = factors
    frame.height = out.shape[0]
    frame.width = out.shape[1]
    frame.chroma_row_shift = halved_rows
    cdef size_t chroma_width = (frame.width + 1) // 2
    cdef size_t chroma_height = (frame.height + 1) // 2 if halved_rows else frame.height
    frame.y = start_of(y, frame.y_stride, frame.width, frame.height)
    frame.u = start_of(u, frame.u_stride, chroma_width, chroma_height)
    frame.v = start_of(v, frame.v_stride, chroma_width, chroma_height)
    with nogil:
        convert_to_rgb(&frame, matrix, &out[0, 0, 0])
