from libc.stdint cimport uint32_t

cdef extern from "crc32c.h" nogil:
    int crc_best_method
    void crc32c_prepare()
    uint32_t crc32c_extend(uint32_t crc, const void *data, size_t size)
    uint32_t crc32c_by(int method, uint32_t crc, const void *data, size_t size)
