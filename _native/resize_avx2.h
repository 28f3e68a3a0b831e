/* The AVX2 kernel of resize.h, which includes this file.
 *
 * The instruction vpmaddwd multiplies pairs of 16-bit numbers and adds each pair. A weight needs 24 bits, so it is
 * split into a high and a low part, which are summed apart and joined at the end.
 */
#pragma once
#include <immintrin.h>

#define LOW_BITS 11
#define WITH_AVX2 __attribute__((target("avx2")))

/* Replaces each two weights by their two high parts and their two low parts, in the same eight bytes. */
static void split_weights(Weights *weights) {
    int32_t *pair = weights->values;
    int32_t *end = pair + (size_t)weights->count * weights->taps;
    for (; pair < end; pair += 2) {
        int16_t low_mask = (1 << LOW_BITS) - 1;
        int16_t parts[4] = {pair[0] >> LOW_BITS, pair[1] >> LOW_BITS, pair[0] & low_mask, pair[1] & low_mask};
        memcpy(pair, parts, sizeof parts);
    }
}

typedef struct {
    __m256i high, low;
} SplitSums;

WITH_AVX2 static inline SplitSums empty_sums(void) {
    return (SplitSums){_mm256_setzero_si256(), _mm256_set1_epi32(WEIGHT_HALF)};
}

WITH_AVX2 static inline void add_two_taps(SplitSums *sums, __m256i sample_pairs, const int32_t *split_pair) {
    sums->high = _mm256_add_epi32(sums->high, _mm256_madd_epi16(sample_pairs, _mm256_set1_epi32(split_pair[0])));
    sums->low = _mm256_add_epi32(sums->low, _mm256_madd_epi16(sample_pairs, _mm256_set1_epi32(split_pair[1])));
}

WITH_AVX2 static inline __m256i joined(SplitSums sums) {
    return _mm256_srai_epi32(_mm256_add_epi32(_mm256_slli_epi32(sums.high, LOW_BITS), sums.low), WEIGHT_BITS);
}

WITH_AVX2 static inline __m256i packed_levels(SplitSums a, SplitSums b, SplitSums c, SplitSums d) {
    return _mm256_packus_epi16(_mm256_packs_epi32(joined(a), joined(b)), _mm256_packs_epi32(joined(c), joined(d)));
}

/* By the number of channels: shuffles that pair each sample with that of the next pixel, in 16 bits each. */
static const int8_t PAIRING[5][16] = {
    [1] = {0, -1, 1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1, -1},
    [2] = {0, -1, 2, -1, 1, -1, 3, -1, -1, -1, -1, -1, -1, -1, -1, -1},
    [3] = {0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1},
    [4] = {0, -1, 4, -1, 1, -1, 5, -1, 2, -1, 6, -1, 3, -1, 7, -1},
};
/* By the number of channels: shuffles that remove the unused channels from four pixels of four bytes. */
static const int8_t COMPACTING[5][16] = {
    [1] = {0, 4, 8, 12},
    [2] = {0, 1, 4, 5, 8, 9, 12, 13},
    [3] = {0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14},
    [4] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15},
};

/* Each half of a vector works on one of the two rows. */
WITH_AVX2 static void resize_rows_avx2(uint8_t *const rows[2], int width, int channels, const Weights *weights,
                                       void *scratch, uint8_t *const targets[2]) {
    const __m256i pairing = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)PAIRING[channels]));
    const __m256i compacting = _mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i *)COMPACTING[channels]));
    const size_t taps = weights->taps;
    const int count = weights->count;
    const int *starts = weights->starts;
    const int32_t *values = weights->values;
    const uint8_t *upper = rows[0];
    const uint8_t *lower = rows[1];
    __m256i *pairs = scratch;
    for (size_t x = 0; x < width + taps; x++, upper += channels, lower += channels) {
        __m256i both = _mm256_castsi128_si256(_mm_loadu_si128((const __m128i *)upper));
        both = _mm256_inserti128_si256(both, _mm_loadu_si128((const __m128i *)lower), 1);
        pairs[x] = _mm256_shuffle_epi8(both, pairing);
    }
    uint8_t *upper_target = targets[0];
    uint8_t *lower_target = targets[1];
    for (int x = 0; x < count; x += RESIZE_GROUP, values += RESIZE_GROUP * taps) {
        SplitSums a = empty_sums(), b = a, c = a, d = a;
        for (size_t tap = 0; tap < taps; tap += 2) {
            add_two_taps(&a, pairs[starts[x] + tap], values + tap);
            add_two_taps(&b, pairs[starts[x + 1] + tap], values + taps + tap);
            add_two_taps(&c, pairs[starts[x + 2] + tap], values + 2 * taps + tap);
            add_two_taps(&d, pairs[starts[x + 3] + tap], values + 3 * taps + tap);
        }
        __m256i levels = _mm256_shuffle_epi8(packed_levels(a, b, c, d), compacting);
        _mm_storeu_si128((__m128i *)upper_target, _mm256_castsi256_si128(levels));
        _mm_storeu_si128((__m128i *)lower_target, _mm256_extracti128_si256(levels, 1));
        upper_target += RESIZE_GROUP * channels;
        lower_target += RESIZE_GROUP * channels;
    }
}

WITH_AVX2 static void blend_rows_avx2(const uint8_t *rows, size_t stride, const int32_t *weights, int taps,
                                      uint8_t *target, size_t size) {
    const __m256i zero = _mm256_setzero_si256();
    for (size_t at = 0; at < size; at += 32) {
        SplitSums a = empty_sums(), b = a, c = a, d = a;
        for (int tap = 0; tap < taps; tap += 2) {
            __m256i upper = _mm256_load_si256((const __m256i *)(rows + tap * stride + at));
            __m256i lower = _mm256_load_si256((const __m256i *)(rows + (tap + 1) * stride + at));
            __m256i left = _mm256_unpacklo_epi8(upper, lower);
            __m256i right = _mm256_unpackhi_epi8(upper, lower);
            add_two_taps(&a, _mm256_unpacklo_epi8(left, zero), weights + tap);
            add_two_taps(&b, _mm256_unpackhi_epi8(left, zero), weights + tap);
            add_two_taps(&c, _mm256_unpacklo_epi8(right, zero), weights + tap);
            add_two_taps(&d, _mm256_unpackhi_epi8(right, zero), weights + tap);
        }
        __m256i levels = packed_levels(a, b, c, d);
        if (size - at >= 32) {
            _mm256_storeu_si256((__m256i *)(target + at), levels);
        } else {
            uint8_t last[32];
            _mm256_storeu_si256((__m256i *)last, levels);
            memcpy(target + at, last, size - at);
        }
    }
}
