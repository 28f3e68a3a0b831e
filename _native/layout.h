/* The layout of a frame, version 1. Integers are little-endian. docs/formats/stored.md draws it. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__ || __SIZEOF_POINTER__ != 8
#error "dataservice needs a 64-bit little-endian machine"
#endif

#define FRAME_MAGIC 0x52465344u /* "DSFR" */
#define FRAME_VERSION 1
#define FRAME_LIMIT ((size_t)1 << 32)
#define ALIGNMENT 64
#define DATA_START 128
#define INLINE_LIMIT 1024 /* shorter byte runs lie among the tags, longer ones in a block */
#define NEST_LIMIT 64
#define RANK_LIMIT 64

typedef struct {
    uint32_t magic, version;
    uint32_t checksum; /* CRC32C of the rest of the header and of the index */
    uint32_t stage;
    uint64_t shard, epoch, seed, copy, pass_key, first_split;
    uint32_t split_count, element_count, block_count, flags;
    uint64_t index_offset, size;
} Header;

enum { FLAG_PLAIN = 1 }; /* a hint: nothing in its elements is pickled. Readers ignore flags that they do not know */

/* The index follows the blocks: Block[block_count], Entry[element_count], uint64 split_ends[split_count]. */
typedef struct {
    uint64_t offset, stored_size, size;
    uint32_t codec; /* 0: stored as it is */
    uint32_t width; /* bytes per item, for the byte shuffle */
} Block;

typedef struct {
    int64_t origin;
    uint64_t tags_end, blocks_end;
} Entry;

enum { TAGS_BLOCK, TYPES_BLOCK, NOTES_BLOCK, FIRST_LEAF_BLOCK };

enum {
    TAG_NONE, TAG_FALSE, TAG_TRUE, TAG_INT, TAG_FLOAT, TAG_STR, TAG_BYTES, TAG_TUPLE, TAG_LIST, TAG_DICT,
    TAG_NAMED_TUPLE, TAG_RECORD, TAG_ARRAY, TAG_SCALAR, TAG_TENSOR, TAG_PICKLE
};

/* Codes below FIRST_LISTED_DTYPE index these NumPy type characters; the others, the frame's types. */
#define COMMON_DTYPES "?bBhHiIlLqQefdFD"
#define FIRST_LISTED_DTYPE 16

static inline size_t aligned(size_t offset) { return (offset + ALIGNMENT - 1) & ~(size_t)(ALIGNMENT - 1); }

static inline size_t index_size(const Header *header) {
    return header->block_count * sizeof(Block) + header->element_count * sizeof(Entry)
           + header->split_count * sizeof(uint64_t);
}
