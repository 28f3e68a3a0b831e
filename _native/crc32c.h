/* CRC32C (Castagnoli), by the fastest of three methods that the processor has. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define CRC_LANE 2048
#define CRC_STRIDE 256 /* bytes that one step of the folding takes */

enum { CRC_BY_TABLE, CRC_BY_INSTRUCTION, CRC_BY_FOLDING };

static uint32_t crc_of_byte[8][256];  /* [k][b]: byte b followed by k zero bytes */
static uint32_t crc_skip_lane[4][256]; /* moves a state past CRC_LANE zero bytes */
static uint32_t crc_skip_stride[2];    /* factors that move each half of 16 bytes on by CRC_STRIDE */
static int crc_best_method;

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
#include <immintrin.h>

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

#if defined(__x86_64__) && (__GNUC__ >= 9 || __clang_major__ >= 9)
/* Carry-less products fold the data, stride by stride, into one stride that has the same remainder. */
__attribute__((target("avx512f,vpclmulqdq")))
static uint32_t crc_by_folding(uint32_t state, const unsigned char *data, size_t size) {
    if (size < 2 * CRC_STRIDE) return crc_by_instruction(state, data, size);
    const __m512i factors = _mm512_broadcast_i32x4(_mm_set_epi64x(crc_skip_stride[1], crc_skip_stride[0]));
    __m512i sums[CRC_STRIDE / 64];
    memcpy(sums, data, CRC_STRIDE);
    sums[0] = _mm512_xor_si512(sums[0], _mm512_maskz_set1_epi32(1, (int)state));
    for (data += CRC_STRIDE, size -= CRC_STRIDE; size >= CRC_STRIDE; data += CRC_STRIDE, size -= CRC_STRIDE)
        for (int k = 0; k < CRC_STRIDE / 64; k++) {
            __builtin_prefetch(data + 64 * k + 4096); /* the processor's own prefetcher stops at a page's end */
            __m512i low = _mm512_clmulepi64_epi128(sums[k], factors, 0x00);
            __m512i high = _mm512_clmulepi64_epi128(sums[k], factors, 0x11);
            sums[k] = _mm512_ternarylogic_epi64(low, high, _mm512_loadu_si512(data + 64 * k), 0x96); /* xor */
        }
    unsigned char folded[CRC_STRIDE];
    memcpy(folded, sums, CRC_STRIDE);
    return crc_by_instruction(crc_by_instruction(0, folded, CRC_STRIDE), data, size);
}
#define CRC_HAS_FOLDING (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("vpclmulqdq"))
#else
#define crc_by_folding crc_by_instruction
#define CRC_HAS_FOLDING 0
#endif

static inline uint32_t crc_times_x(uint32_t state, int times) {
    while (times--) state = (state >> 1) ^ (state & 1 ? 0x82f63b78u : 0);
    return state;
}

static void crc32c_prepare(void) {
    static const unsigned char zeros[CRC_LANE];
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int k = 0; k < 8; k++) crc_of_byte[k][byte] = state = crc_times_x(state, 8);
    }
    /* The map is linear: compute it for single bits, and combine those. */
    for (int k = 0; k < 4; k++)
        for (uint32_t byte = 1; byte < 256; byte++) {
            uint32_t low = byte & -byte;
            crc_skip_lane[k][byte] = byte == low ? crc_by_table(byte << 8 * k, zeros, CRC_LANE)
                                                 : crc_skip_lane[k][low] ^ crc_skip_lane[k][byte ^ low];
        }
    /* Bits are reflected, so 1 is the top bit, and a product with a 32-bit factor comes out 33 places on. */
    crc_skip_stride[0] = crc_times_x(1u << 31, 8 * CRC_STRIDE + 64 - 33);
    crc_skip_stride[1] = crc_times_x(1u << 31, 8 * CRC_STRIDE - 33);
    crc_best_method = !CRC_HAS_INSTRUCTION ? CRC_BY_TABLE : CRC_HAS_FOLDING ? CRC_BY_FOLDING : CRC_BY_INSTRUCTION;
}

static inline uint32_t crc32c_by(int method, uint32_t crc, const void *data, size_t size) {
    if (method == CRC_BY_FOLDING) return ~crc_by_folding(~crc, data, size);
    return method == CRC_BY_INSTRUCTION ? ~crc_by_instruction(~crc, data, size) : ~crc_by_table(~crc, data, size);
}

static inline uint32_t crc32c_extend(uint32_t crc, const void *data, size_t size) {
    return crc32c_by(crc_best_method, crc, data, size);
}
