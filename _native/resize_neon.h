/* The NEON kernel of resize.h, which includes this file. */
#pragma once
#include <arm_neon.h>

static inline int32x4_t widen_low(uint16x8_t samples) {
    return vreinterpretq_s32_u32(vmovl_u16(vget_low_u16(samples)));
}

static inline int32x4_t widen_high(uint16x8_t samples) { return vreinterpretq_s32_u32(vmovl_high_u16(samples)); }

/* Rounds eight sums, and clamps them to bytes. */
static inline uint8x8_t packed_levels(int32x4_t first, int32x4_t second) {
    int16x4_t low = vqmovn_s32(vrshrq_n_s32(first, WEIGHT_BITS));
    int16x4_t high = vqmovn_s32(vrshrq_n_s32(second, WEIGHT_BITS));
    return vqmovun_s16(vcombine_s16(low, high));
}

/* A vector holds one pixel. Its unused lanes give bytes that the next pixel overwrites. */
static void resize_rows_neon(uint8_t *const rows[2], int width, int channels, const Weights *weights, void *scratch,
                             uint8_t *const targets[2]) {
    const size_t taps = weights->taps;
    const int count = weights->count;
    int32x4x2_t *pixels = scratch;
    for (size_t x = 0; x < width + taps; x++)
        for (int row = 0; row < 2; row++) pixels[x].val[row] = widen_low(vmovl_u8(vld1_u8(rows[row] + x * channels)));
    for (int x = 0; x < count; x++) {
        const int32x4x2_t *first = pixels + weights->starts[x];
        const int32_t *values = weights->values + x * taps;
        int32x4_t upper = vdupq_n_s32(0);
        int32x4_t lower = upper;
        for (size_t tap = 0; tap < taps; tap += 2) {
            int32x2_t pair = vld1_s32(values + tap);
            upper = vmlaq_lane_s32(vmlaq_lane_s32(upper, first[tap].val[0], pair, 0), first[tap + 1].val[0], pair, 1);
            lower = vmlaq_lane_s32(vmlaq_lane_s32(lower, first[tap].val[1], pair, 0), first[tap + 1].val[1], pair, 1);
        }
        uint8_t levels[8];
        vst1_u8(levels, packed_levels(upper, lower));
        memcpy(targets[0] + (size_t)x * channels, levels, 4);
        memcpy(targets[1] + (size_t)x * channels, levels + 4, 4);
    }
}

static void blend_rows_neon(const uint8_t *rows, size_t stride, const int32_t *weights, int taps, uint8_t *target,
                            size_t size) {
    for (size_t at = 0; at < size; at += 16) {
        int32x4_t a = vdupq_n_s32(0), b = a, c = a, d = a;
        for (int tap = 0; tap < taps; tap++) {
            uint8x16_t samples = vld1q_u8(rows + tap * stride + at);
            uint16x8_t left = vmovl_u8(vget_low_u8(samples));
            uint16x8_t right = vmovl_high_u8(samples);
            a = vmlaq_n_s32(a, widen_low(left), weights[tap]);
            b = vmlaq_n_s32(b, widen_high(left), weights[tap]);
            c = vmlaq_n_s32(c, widen_low(right), weights[tap]);
            d = vmlaq_n_s32(d, widen_high(right), weights[tap]);
        }
        uint8x16_t levels = vcombine_u8(packed_levels(a, b), packed_levels(c, d));
        if (size - at >= 16) {
            vst1q_u8(target + at, levels);
        } else {
            uint8_t last[16];
            vst1q_u8(last, levels);
            memcpy(target + at, last, size - at);
        }
    }
}
