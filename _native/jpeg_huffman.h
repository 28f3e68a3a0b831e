/* Decodes the Huffman codes of a sequential JPEG scan, which are most of the work of decoding a photograph.
 *
 * A scan is a row-by-row sequence of MCUs. An MCU is a few blocks of 64 coefficients, and covers 8 to 32 pixels each
 * way. The codes have no fixed length, so an MCU is found only by passing all before it, or all since a restart marker.
 *
 * This decoder is faster than libjpeg-turbo's for three reasons. It removes the escape bytes beforehand, so reading
 * bits needs no branch. One look-up yields up to two coefficients. And for MCUs outside the crop, it only counts
 * the bits.
 */
#pragma once
#include <stdlib.h>

#include "jpeg_markers.h"
#include "libjpeg_abi.h"

#define LOOKUP_BITS 10
#define END_OF_BLOCK 128 /* as a step's advance */
/* The end of the data is checked once an MCU, so this many zeros follow it. A coefficient has at most 31 bits. */
#define SCAN_PADDING (LIBJPEG_MAX_BLOCKS * 64 * 4 + 32)
#define ALWAYS_INLINE static inline __attribute__((always_inline))

/* What the next bits mean: one coefficient, or two. With one, the members for the second repeat the first. */
typedef struct {
    uint8_t second_end;     /* bits up to the end of the second value. 0 if the code is longer than LOOKUP_BITS */
    uint8_t second_advance; /* from the coefficient before this step, in zigzag order */
    uint8_t first_end;
    uint8_t first_advance;
    uint16_t first_mask; /* selects the value from the bits before its end */
    uint16_t second_mask;
} HuffmanStep;

typedef struct {
    HuffmanStep steps[1 << LOOKUP_BITS];
    uint32_t code_limits[17]; /* by length: the first code that is not in use */
    int symbol_offsets[17];   /* by length: what to add to a code to get its place in `symbols` */
    const uint8_t *symbols;
    int is_dc, is_built;
} HuffmanTable;

typedef struct {
    uint64_t bits; /* the next bit is the highest */
    unsigned count;
    const uint8_t *next;
} BitReader;

typedef struct {
    HuffmanTable dc_tables[4], ac_tables[4];
    int block_count; /* in one MCU */
    struct {
        const HuffmanTable *dc, *ac;
        int component;
    } blocks[LIBJPEG_MAX_BLOCKS];
    uint8_t *data;          /* without escapes and markers */
    size_t *interval_starts; /* in `data`, with one more for the end of the last */
    size_t interval_count;
    size_t interval_size; /* MCUs between restart markers */
    BitReader reader;
    size_t next_mcu;
    size_t interval_end_mcu;
    size_t interval_end_bit;
    unsigned last_dc[4];
} HuffmanScan;

/* From zigzag order to rows. Places after the block's end lead to the DC coefficient, which is written last. */
static uint8_t row_order[256];

static void compute_row_order(void) {
    int place = 0;
    for (int diagonal = 0; diagonal < 15; diagonal++) {
        for (int along = 0; along <= diagonal; along++) {
            int row = diagonal % 2 ? along : diagonal - along;
            int column = diagonal - row;
            if (row < 8 && column < 8) row_order[place++] = 8 * row + column;
        }
    }
}

/* A symbol's low half is the size of the value that follows the code. Its high half counts the zeros before it. */
ALWAYS_INLINE HuffmanStep single_step(int code_length, int symbol, int is_dc) {
    int value_size = symbol & 15;
    int zeros = symbol >> 4;
    int advance = is_dc || (value_size == 0 && zeros != 15) ? END_OF_BLOCK : zeros + 1;
    int end = code_length + value_size;
    int mask = (1 << value_size) - 1;
    return (HuffmanStep){end, advance, end, advance, mask, mask};
}

/* Adds a second coefficient to each step whose look-up bits also hold the whole of the next code. */
static void pair_steps(HuffmanTable *table) {
    for (unsigned index = 0; index < 1 << LOOKUP_BITS; index++) {
        HuffmanStep *step = &table->steps[index];
        if (!step->first_end || step->first_end >= LOOKUP_BITS || step->first_advance == END_OF_BLOCK) continue;
        const HuffmanStep *next = &table->steps[(index << step->first_end) & ((1 << LOOKUP_BITS) - 1)];
        int code_length = next->first_end - __builtin_ctz(next->first_mask + 1);
        if (!next->first_end || step->first_end + code_length > LOOKUP_BITS) continue;
        step->second_end = step->first_end + next->first_end;
        step->second_advance = step->first_advance + next->first_advance;
        step->second_mask = next->first_mask;
    }
}

/* Returns 0 if the table has more codes than fit. */
static int build_table(HuffmanTable *table, const LibjpegHuffmanTable *stored, int is_dc) {
    uint32_t code = 0;
    int place = 0;
    memset(table->steps, 0, sizeof table->steps);
    table->symbols = stored->huffval;
    table->is_dc = is_dc;
    for (int length = 1; length <= 16; length++, code <<= 1) {
        int count = stored->bits[length];
        if (code + count > 1u << length || place + count > 256) return 0;
        table->symbol_offsets[length] = place - (int)code;
        for (; count--; code++, place++) {
            if (length > LOOKUP_BITS) continue;
            HuffmanStep step = single_step(length, stored->huffval[place], is_dc);
            int free_bits = LOOKUP_BITS - length;
            for (uint32_t index = code << free_bits; index < (code + 1) << free_bits; index++)
                table->steps[index] = step;
        }
        table->code_limits[length] = code;
    }
    if (!is_dc) pair_steps(table);
    table->is_built = 1;
    return 1;
}

/* Copies the coded data into `scan->data`, and notes where its restart intervals begin. It stops at any marker but
 * the restart marker that is due. `scan->interval_count` is lowered to the number that was found. */
static void remove_escapes(HuffmanScan *scan, const uint8_t *at, const uint8_t *end) {
    uint8_t *target = scan->data;
    size_t found = 1;
    scan->interval_starts[0] = 0;
    for (;;) {
        const uint8_t *escape = memchr(at, 0xFF, end - at);
        if (!escape) break;
        memcpy(target, at, escape - at);
        target += escape - at;
        for (at = escape; at < end && *at == 0xFF; at++) continue;
        if (at == end) break;
        int marker = *at++;
        int has_fill_bytes = at - escape > 2; /* which only a marker may have */
        if (marker == 0 && !has_fill_bytes) {
            *target++ = 0xFF;
        } else if (found < scan->interval_count && marker == MARKER_FIRST_RESTART + (int)((found - 1) % 8)) {
            scan->interval_starts[found++] = target - scan->data;
        } else {
            break;
        }
    }
    scan->interval_starts[found] = target - scan->data;
    scan->interval_count = found;
    memset(target, 0, SCAN_PADDING);
}

/* Afterwards the reader holds at least 56 bits. */
ALWAYS_INLINE void refill(BitReader *reader) {
    uint64_t word;
    memcpy(&word, reader->next, 8);
#if __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__
    word = __builtin_bswap64(word);
#endif
    reader->bits |= word >> reader->count;
    reader->next += (63 - reader->count) >> 3;
    reader->count |= 56;
}

ALWAYS_INLINE void drop_bits(BitReader *reader, unsigned count) {
    reader->bits <<= count;
    reader->count -= count;
}

static __attribute__((noinline, cold)) HuffmanStep step_of_long_code(const HuffmanTable *table, uint64_t bits) {
    for (int length = LOOKUP_BITS + 1; length <= 16; length++) {
        uint32_t code = bits >> (64 - length);
        if (code < table->code_limits[length])
            return single_step(length, table->symbols[(int)code + table->symbol_offsets[length]], table->is_dc);
    }
    return (HuffmanStep){0};
}

/* Returns NULL if the bits are no code. The look-up does not wait for the refill, since 25 bits are always left. */
ALWAYS_INLINE const HuffmanStep *next_step(BitReader *reader, const HuffmanTable *table, HuffmanStep *spare) {
    const HuffmanStep *step = &table->steps[reader->bits >> (64 - LOOKUP_BITS)];
    refill(reader);
    if (__builtin_expect(step->second_end != 0, 1)) return step;
    *spare = step_of_long_code(table, reader->bits);
    return spare->second_end ? spare : NULL;
}

/* A value whose first bit is 0 is negative. */
ALWAYS_INLINE int coefficient(uint64_t bits, unsigned end, int mask) {
    int value = (int)(bits >> (-end & 63)) & mask;
    return value - (mask & ((2 * value - mask) >> 31));
}

/* With `block` NULL it only passes the block. Otherwise `block` must hold zeros. Returns 0 for an invalid code. */
ALWAYS_INLINE int decode_block(BitReader *reader, const HuffmanTable *dc, const HuffmanTable *ac, unsigned *last_dc,
                               int16_t *block, int stores) {
    HuffmanStep spare;
    const HuffmanStep *step = next_step(reader, dc, &spare);
    if (!step) return 0;
    *last_dc += coefficient(reader->bits, step->first_end, step->first_mask);
    drop_bits(reader, step->first_end);
    size_t place = 0;
    int last_mask;
    do {
        if (!(step = next_step(reader, ac, &spare))) return 0;
        size_t first_place = place + step->first_advance;
        if (stores) block[row_order[first_place]] = coefficient(reader->bits, step->first_end, step->first_mask);
        if (first_place >= 63) { /* the second code belongs to the next block */
            place = first_place;
            last_mask = step->first_mask;
            drop_bits(reader, step->first_end);
            break;
        }
        place += step->second_advance;
        last_mask = step->second_mask;
        unsigned end = step->second_end;
        if (stores) block[row_order[place]] = coefficient(reader->bits, end, last_mask);
        drop_bits(reader, end);
    } while (place < 63);
    if (stores) block[0] = (int16_t)*last_dc;
    int has_value_after_end = (place > 63) & (last_mask != 0);
    return !has_value_after_end;
}

static void start_interval(HuffmanScan *scan, size_t interval) {
    scan->reader = (BitReader){0, 0, scan->data + scan->interval_starts[interval]};
    refill(&scan->reader);
    scan->next_mcu = interval * scan->interval_size;
    scan->interval_end_mcu = scan->next_mcu + scan->interval_size;
    scan->interval_end_bit = 8 * scan->interval_starts[interval + 1];
    memset(scan->last_dc, 0, sizeof scan->last_dc);
}

/* Returns NULL, or what is wrong with the data. */
ALWAYS_INLINE const char *decode_next_mcu(HuffmanScan *scan, int16_t **blocks, int stores) {
    BitReader reader = scan->reader;
    int is_valid = 1;
    for (int index = 0; index < scan->block_count && is_valid; index++) {
        unsigned *last_dc = &scan->last_dc[scan->blocks[index].component];
        int16_t *block = stores ? blocks[index] : NULL;
        is_valid = decode_block(&reader, scan->blocks[index].dc, scan->blocks[index].ac, last_dc, block, stores);
    }
    scan->reader = reader;
    scan->next_mcu++;
    size_t bits_read = 8 * (size_t)(reader.next - scan->data) - reader.count;
    if (bits_read > scan->interval_end_bit) return "its coded data ends early";
    return is_valid ? NULL : "its coded data has an invalid Huffman code";
}

ALWAYS_INLINE const char *seek_and_decode(HuffmanScan *scan, size_t mcu, int16_t **blocks) {
    if (mcu >= scan->interval_end_mcu) {
        size_t interval = mcu / scan->interval_size;
        if (interval >= scan->interval_count) return "a restart marker is missing";
        start_interval(scan, interval);
    }
    while (scan->next_mcu < mcu) {
        const char *damage = decode_next_mcu(scan, NULL, 0);
        if (damage) return damage;
    }
    return decode_next_mcu(scan, blocks, 1);
}

#if defined(__x86_64__)
/* The same code, with the faster shifts of newer processors. */
__attribute__((target("bmi,bmi2")))
static const char *decode_mcu_bmi2(HuffmanScan *scan, size_t mcu, int16_t **blocks) {
    return seek_and_decode(scan, mcu, blocks);
}
#endif

/* Decodes the MCU with this number, which must be higher in each call. Returns NULL, or what is wrong with the data. */
static const char *decode_mcu_at(HuffmanScan *scan, size_t mcu, int16_t **blocks) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) return decode_mcu_bmi2(scan, mcu, blocks);
#endif
    return seek_and_decode(scan, mcu, blocks);
}
