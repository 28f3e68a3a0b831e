/* CRC32C (Castagnoli), with the processor's instruction where there is one. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define CRC_LANE 2048

static uint32_t crc_of_byte[8][256];  /* [k][b]: byte b followed by k zero bytes */
static uint32_t crc_skip_lane[4][256]; /* moves a state past CRC_LANE zero bytes */
static int crc_in_hardware;

static uint32_t crc_by_table(uint32_t state, const unsigned char *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint32_t next = 0;
        for (int k = 0; k < 8; k++)
            next ^= crc_of_byte[7 - k][data[k] ^ (k < 4 ? (state >> 8 * k) & 255 : 0)];
        state = next;
    }
    while (size--) state = crc_of_byte[0][(state ^ *data++) & 255] ^ (state >> 8);
    return state;
}

#if defined(__x86_64__)
#include <nmmintrin.h>

static inline uint64_t crc_word(const unsigned char *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    return word;
}

static inline uint32_t crc_skip(uint32_t state) {
    uint32_t moved = 0;
    for (int k = 0; k < 4; k++) moved ^= crc_skip_lane[k][(state >> 8 * k) & 255];
    return moved;
}

/* The instruction takes three cycles but can start every cycle, so three lanes run at once. */
__attribute__((target("sse4.2")))
static uint32_t crc_by_instruction(uint32_t state, const unsigned char *data, size_t size) {
    for (; size >= 3 * CRC_LANE; data += 3 * CRC_LANE, size -= 3 * CRC_LANE) {
        uint64_t first = state, second = 0, third = 0;
        for (size_t at = 0; at < CRC_LANE; at += 8) {
            first = _mm_crc32_u64(first, crc_word(data + at));
            second = _mm_crc32_u64(second, crc_word(data + CRC_LANE + at));
            third = _mm_crc32_u64(third, crc_word(data + 2 * CRC_LANE + at));
        }
        state = crc_skip(crc_skip((uint32_t)first) ^ (uint32_t)second) ^ (uint32_t)third;
    }
    for (; size >= 8; data += 8, size -= 8) state = (uint32_t)_mm_crc32_u64(state, crc_word(data));
    while (size--) state = _mm_crc32_u8(state, *data++);
    return state;
}
#define CRC_HAS_INSTRUCTION __builtin_cpu_supports("sse4.2")
#else
#define crc_by_instruction crc_by_table
#define CRC_HAS_INSTRUCTION 0
#endif

static void crc32c_prepare(void) {
    static const unsigned char zeros[CRC_LANE];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int k = 0; k < 8; k++) {
            for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? 0x82f63b78u : 0);
            crc_of_byte[k][byte] = state;
        }
    }
    /* The map is linear: compute it for single bits, and combine those. */
    for (int k = 0; k < 4; k++)
        for (uint32_t byte = 1; byte < 256; byte++) {
            uint32_t low = byte & -byte;
            crc_skip_lane[k][byte] = byte == low ? crc_by_table(byte << 8 * k, zeros, CRC_LANE)
                                                 : crc_skip_lane[k][low] ^ crc_skip_lane[k][byte ^ low];
        }
    crc_in_hardware = CRC_HAS_INSTRUCTION;
}

static inline uint32_t crc32c_portable(uint32_t crc, const void *data, size_t size) {
    return ~crc_by_table(~crc, data, size);
}

static inline uint32_t crc32c_extend(uint32_t crc, const void *data, size_t size) {
    return crc_in_hardware ? ~crc_by_instruction(~crc, data, size) : crc32c_portable(crc, data, size);
}
