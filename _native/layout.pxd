from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef extern from "layout.h" nogil:
    const size_t FRAME_LIMIT
    const uint32_t FRAME_MAGIC
    const char *COMMON_DTYPES

    enum:
        FRAME_VERSION, ALIGNMENT, DATA_START, INLINE_LIMIT, NEST_LIMIT, RANK_LIMIT, FIRST_LISTED_DTYPE
        FLAG_PLAIN, TAGS_BLOCK, TYPES_BLOCK, NOTES_BLOCK, FIRST_LEAF_BLOCK
        TAG_NONE, TAG_FALSE, TAG_TRUE, TAG_INT, TAG_FLOAT, TAG_STR, TAG_BYTES, TAG_TUPLE, TAG_LIST, TAG_DICT
        TAG_NAMED_TUPLE, TAG_RECORD, TAG_ARRAY, TAG_SCALAR, TAG_TENSOR, TAG_PICKLE

    ctypedef struct Header:
        uint32_t magic, version, checksum, stage
        uint64_t shard, epoch, seed, copy, pass_key, first_split
        uint32_t split_count, element_count, block_count, flags
        uint64_t index_offset, size

    ctypedef struct Block:
        uint64_t offset, stored_size, size
        uint32_t codec, width

    ctypedef struct Entry:
        int64_t origin
        uint64_t tags_end, blocks_end

    size_t aligned(size_t offset)
    size_t index_size(const Header *header)
