cimport numpy as cnp


cdef class Buffer:
    cdef char *data
    cdef readonly size_t size
    cdef bint mapped


cdef class Arena:
    cdef int descriptor
    cdef size_t start
    cdef Buffer mapping
    cdef list outgrown
    cdef readonly size_t used
    cdef readonly size_t limit
    cdef readonly bint overflowed  # whether anything did not fit since the last reset

    cdef Py_ssize_t reserve(self, size_t size) except -1
    cdef Py_ssize_t offset_of(self, const char *data, size_t size) noexcept


cdef int refuse_size() except -1
cdef void copy_bytes(char *target, const char *source, size_t size) noexcept
cdef void copy_array(char *target, cnp.ndarray source) noexcept
cdef void copy_rows(char *target, cnp.ndarray source, const cnp.int64_t *rows, Py_ssize_t count) noexcept
cdef cnp.ndarray new_array(cnp.dtype dtype, int ndim, cnp.npy_intp *shape, char *data, object owner)
