/* Filters over neighbouring pixels, on packed images with any number of channels. */
#pragma once
#include "augment_loops.h"

/* Pillow's SMOOTH filter: 3 by 3 pixels, whose centre counts 5 times. The image's border is kept. */
VECTORISED static void smooth_image(const uint8_t *restrict source, uint8_t *restrict target, size_t height,
                                    size_t width, size_t channels) {
    size_t row_size = width * channels;
    memcpy(target, source, height * row_size);
    for (size_t y = 1; y + 1 < height; y++) {
        const uint8_t *row = source + y * row_size, *above = row - row_size, *below = row + row_size;
        uint8_t *smoothed = target + y * row_size;
        for (size_t at = channels; at < row_size - channels; at++) {
            size_t left = at - channels, right = at + channels;
            uint16_t sum = above[left] + above[at] + above[right] + row[left] + 5 * row[at] + row[right] +
                           below[left] + below[at] + below[right] + 6;
            smoothed[at] = (uint8_t)(sum / 13);
        }
    }
}

/* Half of a symmetric kernel: `weights[0]` is the centre's, and `weights[radius]` is the outermost. */
typedef struct {
    const float *weights;
    ptrdiff_t radius;
} HalfKernel;

/* Mirrors an index at the first and the last pixel. It is less than `size` outside. */
INLINED ptrdiff_t mirrored(ptrdiff_t index, ptrdiff_t size) {
    return index < 0 ? -index : index >= size ? 2 * (size - 1) - index : index;
}

/* Blurs `row`, which has room for `radius` more pixels on each side, into `sums`. */
INLINED void blur_across(float *row, float *restrict sums, ptrdiff_t width, ptrdiff_t channels, HalfKernel kernel) {
    ptrdiff_t row_size = width * channels;
    for (ptrdiff_t step = 1; step <= kernel.radius; step++) {
        for (ptrdiff_t channel = 0; channel < channels; channel++) {
            row[-step * channels + channel] = row[step * channels + channel];
            row[(width - 1 + step) * channels + channel] = row[(width - 1 - step) * channels + channel];
        }
    }
    for (ptrdiff_t at = 0; at < row_size; at++) sums[at] = kernel.weights[0] * row[at];
    for (ptrdiff_t step = 1; step <= kernel.radius; step++) {
        const float *left = row - step * channels, *right = row + step * channels;
        float weight = kernel.weights[step];
        for (ptrdiff_t at = 0; at < row_size; at++) sums[at] += weight * (left[at] + right[at]);
    }
}

/* Each radius is less than its side of the image. `scratch` holds 2 * (width + across.radius) * channels floats. */
#define DEFINE_BLUR(NAME, VALUE, STORED)                                                                            \
    VECTORISED static void NAME(const VALUE *restrict source, VALUE *restrict target, ptrdiff_t height,             \
                                ptrdiff_t width, ptrdiff_t channels, HalfKernel down, HalfKernel across,            \
                                float *restrict scratch) {                                                          \
        ptrdiff_t row_size = width * channels;                                                                      \
        float *sums = scratch, *row = scratch + row_size + across.radius * channels;                                \
        for (ptrdiff_t y = 0; y < height; y++) {                                                                    \
            const VALUE *centre = source + y * row_size;                                                            \
            for (ptrdiff_t at = 0; at < row_size; at++) row[at] = down.weights[0] * (float)centre[at];              \
            for (ptrdiff_t step = 1; step <= down.radius; step++) {                                                 \
                const VALUE *above = source + mirrored(y - step, height) * row_size;                                \
                const VALUE *below = source + mirrored(y + step, height) * row_size;                                \
                float weight = down.weights[step];                                                                  \
                for (ptrdiff_t at = 0; at < row_size; at++) row[at] += weight * (float)(above[at] + below[at]);     \
            }                                                                                                       \
            blur_across(row, sums, width, channels, across);                                                        \
            for (ptrdiff_t at = 0; at < row_size; at++) target[y * row_size + at] = STORED(sums[at]);               \
        }                                                                                                           \
    }

INLINED uint8_t nearest_byte(float value) { return (uint8_t)smaller((int)(value + 0.5f), 255); }

DEFINE_BLUR(blur_bytes, uint8_t, nearest_byte)
DEFINE_BLUR(blur_floats, float, (float))
