/* An antialiased resize of 8-bit images, whose results equal those of Pillow 13 bit for bit.
 *
 * Each output pixel is a weighted sum of neighbouring source pixels. Each axis is resized in a pass of its own,
 * with a rounding to 8 bits in between. The weights are integers with 22 fractional bits, so the sums are exact, and
 * the plain, AVX2 and NEON kernels agree. Compile with -ffp-contract=off, since a fused multiply-add changes weights.
 *
 * This file does not depend on Python, so that a test can compile it for another processor.
 */
#pragma once
#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define WEIGHT_BITS 22
#define WEIGHT_HALF (1 << (WEIGHT_BITS - 1))
#define RESIZE_GROUP 4  /* output pixels that a vector kernel computes at once */
#define RESIZE_SLACK 64 /* bytes after a scratch row that a vector kernel may read or write */

enum { RESIZE_BILINEAR, RESIZE_BICUBIC };
enum { RESIZE_PLAIN, RESIZE_AVX2, RESIZE_NEON };

/* The resize along one axis, of which only the outputs from `first` to `first + count` are wanted. */
typedef struct {
    int source_size, resized_size;
    int first, count;
    int reversed; /* whether the wanted outputs are written last to first */
} ResizeAxis;

/* Strides are in bytes, and may be negative. */
typedef struct {
    const uint8_t *data;
    int height, width, channels;
    ptrdiff_t row_stride, pixel_stride, channel_stride;
} ResizeSource;

/* Every output has `taps` weights, an even number. Zeros fill the unused ones, and the outputs up to a whole group. */
typedef struct {
    int count, taps;
    int *starts; /* each output's first source pixel, counted from the start of the axis's span */
    int32_t *values;
} Weights;

static double filter_value(int filter, double distance) {
    distance = fabs(distance);
    if (filter == RESIZE_BILINEAR) return distance < 1.0 ? 1.0 - distance : 0.0;
    if (distance < 1.0) return (1.5 * distance - 2.5) * distance * distance + 1;
    if (distance < 2.0) return (((distance - 5) * distance + 8) * distance - 4) * -0.5;
    return 0.0;
}

/* Pillow holds the source's size in a float, which rounds sizes above 2^24. */
static double axis_scale(const ResizeAxis *axis) { return (double)(float)axis->source_size / axis->resized_size; }

/* The source pixels from `*start` to `*stop` contribute to this output. */
static void output_span(const ResizeAxis *axis, int filter, int output, int *start, int *stop) {
    double scale = axis_scale(axis);
    double reach = (filter == RESIZE_BILINEAR ? 1.0 : 2.0) * (scale < 1.0 ? 1.0 : scale);
    double centre = (output + 0.5) * scale;
    double low = centre - reach + 0.5;
    double high = centre + reach + 0.5;
    *start = low < 0 ? 0 : (int)low;
    *stop = high > axis->source_size ? axis->source_size : (int)high;
}

/* The source pixels from `*start` to `*stop` contribute to the wanted outputs. */
static void axis_span(const ResizeAxis *axis, int filter, int *start, int *stop) {
    int unused;
    output_span(axis, filter, axis->first, start, &unused);
    output_span(axis, filter, axis->first + axis->count - 1, &unused, stop);
}

/* Returns 0 without memory. The caller frees `starts` and `values` in either case. */
static int compute_weights(const ResizeAxis *axis, int filter, Weights *weights) {
    int origin, start, stop;
    int taps = 1;
    axis_span(axis, filter, &origin, &stop);
    for (int index = 0; index < axis->count; index++) {
        output_span(axis, filter, axis->first + index, &start, &stop);
        if (stop - start > taps) taps = stop - start;
    }
    taps += taps & 1;
    size_t outputs = (size_t)axis->count + RESIZE_GROUP;
    weights->count = axis->count;
    weights->taps = taps;
    weights->starts = calloc(outputs, sizeof(int));
    weights->values = calloc(outputs * taps, sizeof(int32_t));
    double *exact = malloc(taps * sizeof(double));
    if (!weights->starts || !weights->values || !exact) {
        free(exact);
        return 0;
    }
    double scale = axis_scale(axis);
    double narrowing = scale < 1.0 ? 1.0 : 1.0 / scale;
    for (int index = 0; index < axis->count; index++) {
        int output = axis->first + (axis->reversed ? axis->count - 1 - index : index);
        double centre = (output + 0.5) * scale;
        double total = 0.0;
        output_span(axis, filter, output, &start, &stop);
        for (int tap = 0; tap < stop - start; tap++) {
            exact[tap] = filter_value(filter, (start + tap - centre + 0.5) * narrowing);
            total += exact[tap];
        }
        for (int tap = 0; tap < stop - start && total != 0.0; tap++) {
            double scaled = exact[tap] / total * (1 << WEIGHT_BITS);
            weights->values[(size_t)index * taps + tap] = (int32_t)(scaled < 0 ? scaled - 0.5 : scaled + 0.5);
        }
        weights->starts[index] = start - origin;
    }
    free(exact);
    return 1;
}

/* Copies one row of the source, so that its samples are adjacent. */
static void gather_row(const ResizeSource *source, int row, uint8_t *target) {
    const uint8_t *pixel = source->data + row * source->row_stride;
    int channels = source->channels;
    int width = source->width;
    ptrdiff_t pixel_stride = source->pixel_stride;
    ptrdiff_t channel_stride = channels == 1 ? 1 : source->channel_stride;
    if (pixel_stride == channels && channel_stride == 1) {
        memcpy(target, pixel, (size_t)width * channels);
    } else if (channels == 3 && channel_stride == 1) {
        for (int x = 0; x < width; x++) memcpy(target + (size_t)3 * x, pixel + x * pixel_stride, 3);
    } else {
        for (int x = 0; x < width; x++)
            for (int channel = 0; channel < channels; channel++)
                *target++ = pixel[x * pixel_stride + channel * channel_stride];
    }
}

static inline uint8_t rounded_level(int32_t sum) {
    int32_t level = (sum + WEIGHT_HALF) >> WEIGHT_BITS;
    return level < 0 ? 0 : level > 255 ? 255 : level;
}

/* A kernel has two functions.
 *
 * `resize_rows` resizes two rows of `width` pixels. `weights->taps` more pixels and RESIZE_SLACK bytes may be read
 * after each row, and RESIZE_SLACK bytes may be written after each target. `scratch` has 32 bytes for each of those
 * pixels.
 *
 * `blend_rows` writes exactly `size` bytes, which are the weighted sums of `taps` rows that are `stride` bytes apart.
 */
typedef struct {
    void (*resize_rows)(uint8_t *const rows[2], int width, int channels, const Weights *weights, void *scratch,
                        uint8_t *const targets[2]);
    void (*blend_rows)(const uint8_t *rows, size_t stride, const int32_t *weights, int taps, uint8_t *target,
                       size_t size);
} ResizeKernel;

static void resize_rows_plain(uint8_t *const rows[2], int width, int channels, const Weights *weights, void *scratch,
                              uint8_t *const targets[2]) {
    for (int row = 0; row < 2; row++) {
        uint8_t *target = targets[row];
        for (int x = 0; x < weights->count; x++) {
            const int32_t *values = weights->values + (size_t)x * weights->taps;
            const uint8_t *first = rows[row] + (size_t)weights->starts[x] * channels;
            for (int channel = 0; channel < channels; channel++) {
                int32_t sum = 0;
                for (int tap = 0; tap < weights->taps; tap++)
                    sum += first[(size_t)tap * channels + channel] * values[tap];
                *target++ = rounded_level(sum);
            }
        }
    }
}

static void blend_rows_plain(const uint8_t *rows, size_t stride, const int32_t *weights, int taps, uint8_t *target,
                             size_t size) {
    for (size_t at = 0; at < size; at++) {
        int32_t sum = 0;
        for (int tap = 0; tap < taps; tap++) sum += rows[tap * stride + at] * weights[tap];
        target[at] = rounded_level(sum);
    }
}

#if defined(__x86_64__)
#include "resize_avx2.h"
#elif defined(__aarch64__)
#include "resize_neon.h"
#endif

static int best_resize_kernel(void) {
#if defined(__x86_64__)
    return __builtin_cpu_supports("avx2") ? RESIZE_AVX2 : RESIZE_PLAIN;
#elif defined(__aarch64__)
    return RESIZE_NEON;
#else
    return RESIZE_PLAIN;
#endif
}

/* Also brings the weights into the form that the kernel reads. The vector kernels take up to four channels. */
static ResizeKernel prepare_kernel(int kernel, int channels, Weights *across, Weights *down) {
#if defined(__x86_64__)
    if (kernel == RESIZE_AVX2 && channels <= 4) {
        split_weights(across);
        split_weights(down);
        return (ResizeKernel){resize_rows_avx2, blend_rows_avx2};
    }
#elif defined(__aarch64__)
    if (kernel == RESIZE_NEON && channels <= 4) return (ResizeKernel){resize_rows_neon, blend_rows_neon};
#endif
    return (ResizeKernel){resize_rows_plain, blend_rows_plain};
}

/* A whole number of RESIZE_SLACK, with at least that much to spare. */
static size_t padded_size(size_t size) { return (size + 2 * RESIZE_SLACK - 1) / RESIZE_SLACK * RESIZE_SLACK; }

/* Room for rows that `blend_rows` reads. The `taps` rows after the last are read only with weights of zero. */
static uint8_t *allocate_rows(int count, int taps, size_t stride) {
    uint8_t *rows = aligned_alloc(RESIZE_SLACK, ((size_t)count + taps) * stride);
    if (rows) memset(rows + count * stride, 0, taps * stride);
    return rows;
}

typedef struct {
    const ResizeSource *source;
    const Weights *across, *down;
    ResizeKernel kernel;
    uint8_t *wide_rows[2]; /* the input of `resize_rows` */
    void *scratch;
    uint8_t *target;
} Resizing;

static void blend_for_output(const Resizing *job, const uint8_t *rows, size_t stride, int y, uint8_t *target,
                             size_t size) {
    const Weights *down = job->down;
    job->kernel.blend_rows(rows + down->starts[y] * stride, stride, down->values + (size_t)y * down->taps, down->taps,
                           target, size);
}

static int resize_width_first(const Resizing *job) {
    const ResizeSource *source = job->source;
    size_t row_size = (size_t)job->across->count * source->channels;
    size_t stride = padded_size(row_size);
    uint8_t *narrowed = allocate_rows(source->height, job->down->taps, stride);
    if (!narrowed) return 0;
    for (int y = 0; y < source->height; y += 2) {
        uint8_t *const targets[2] = {narrowed + y * stride, narrowed + (y + 1) * stride};
        gather_row(source, y, job->wide_rows[0]);
        if (y + 1 < source->height) gather_row(source, y + 1, job->wide_rows[1]);
        job->kernel.resize_rows(job->wide_rows, source->width, source->channels, job->across, job->scratch, targets);
    }
    for (int y = 0; y < job->down->count; y++)
        blend_for_output(job, narrowed, stride, y, job->target + y * row_size, row_size);
    free(narrowed);
    return 1;
}

static int resize_height_first(const Resizing *job) {
    const ResizeSource *source = job->source;
    size_t wide_size = (size_t)source->width * source->channels;
    size_t stride = padded_size(wide_size);
    size_t row_size = (size_t)job->across->count * source->channels;
    uint8_t *gathered = allocate_rows(source->height, job->down->taps, stride);
    uint8_t *finished = malloc(2 * padded_size(row_size));
    int has_memory = gathered && finished;
    if (has_memory) {
        uint8_t *const targets[2] = {finished, finished + padded_size(row_size)};
        for (int y = 0; y < source->height; y++) gather_row(source, y, gathered + y * stride);
        for (int y = 0; y < job->down->count; y += 2) {
            int rows = y + 1 < job->down->count ? 2 : 1;
            for (int row = 0; row < rows; row++)
                blend_for_output(job, gathered, stride, y + row, job->wide_rows[row], wide_size);
            job->kernel.resize_rows(job->wide_rows, source->width, source->channels, job->across, job->scratch,
                                    targets);
            for (int row = 0; row < rows; row++) memcpy(job->target + (y + row) * row_size, targets[row], row_size);
        }
    }
    free(gathered);
    free(finished);
    return has_memory;
}

/* The order of the passes changes the rounding. This is the choice that Pillow makes from its version 13 on. */
static int is_height_first(const ResizeAxis *vertical, const ResizeAxis *horizontal) {
    int64_t rows_lost = vertical->source_size - vertical->resized_size;
    int64_t columns_lost = horizontal->source_size - horizontal->resized_size;
    return rows_lost > 0 && rows_lost > 2 * columns_lost;
}

static int resize_with_weights(const ResizeSource *source, Weights *across, Weights *down, int height_first, int kernel,
                               uint8_t *target) {
    size_t padded_width = (size_t)source->width + across->taps;
    size_t wide_size = padded_size(padded_width * source->channels);
    uint8_t *wide_rows = calloc(2, wide_size);
    void *scratch = aligned_alloc(32, padded_width * 32);
    int done = 0;
    if (wide_rows && scratch) {
        ResizeKernel functions = prepare_kernel(kernel, source->channels, across, down);
        Resizing job = {source, across, down, functions, {wide_rows, wide_rows + wide_size}, scratch, target};
        done = height_first ? resize_height_first(&job) : resize_width_first(&job);
    }
    free(wide_rows);
    free(scratch);
    return done;
}

/* `source` holds exactly the spans of both axes, and `target` the wanted outputs. Returns 0 without memory. */
static int resize_image(const ResizeSource *source, const ResizeAxis *vertical, const ResizeAxis *horizontal,
                        int filter, int kernel, uint8_t *target) {
    Weights across = {0};
    Weights down = {0};
    int done = compute_weights(horizontal, filter, &across) && compute_weights(vertical, filter, &down) &&
               resize_with_weights(source, &across, &down, is_height_first(vertical, horizontal), kernel, target);
    free(across.starts);
    free(across.values);
    free(down.starts);
    free(down.values);
    return done;
}
