"""Turns the spectra of some frames into the logarithms of their mel bands."""

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

cdef extern from "mel.h" nogil:
    float write_log_bands(const double *spectra, size_t frames, size_t bins, const double *weights,
                          const int64_t *spans, size_t mels, double *work, float *out, size_t out_stride)


def log_bands(const double[:, ::1] spectra, const double[:, ::1] weights, const int64_t[:, ::1] spans,
              float[:, ::1] out, Py_ssize_t first):
    cdef Py_ssize_t frames = spectra.shape[0], mels = weights.shape[0], bins = weights.shape[1], mel
    cdef float peak
    if spectra.shape[1] != 2 * bins or spans.shape[0] != mels or spans.shape[1] != 2 or out.shape[0] != mels:
        raise ValueError("the spectra, the filters and the output do not fit each other")
    if frames == 0 or not 0 <= first <= out.shape[1] - frames:
        raise ValueError("the frames do not lie within the output")
    for mel in range(mels):
        if spans[mel, 0] < 0 or spans[mel, 1] > bins:
            raise ValueError("a filter does not lie within the spectrum")
    cdef double *work = <double *> malloc((bins + 1) * frames * sizeof(double))
    if work == NULL:
        raise MemoryError
    with nogil:
        peak = write_log_bands(&spectra[0, 0], frames, bins, &weights[0, 0], &spans[0, 0], mels, work,
                               &out[0, first], out.shape[1])
    free(work)
    return peak
