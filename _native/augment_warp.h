/* Affine warps of packed images with 1 or 3 channels of 8 bits. Each equals Pillow's on x86, bit for bit.
 *
 * The matrix (a, b, c, d, e, f) takes a point (x, y) of the target to (ax + by + c, dx + ey + f) in the source. The
 * centre of the first pixel is (0.5, 0.5). A pixel whose centre falls outside the source gets the fill colour.
 */
#pragma once
#include <math.h>

#include "augment_loops.h"

typedef struct {
    const uint8_t *source;
    int source_height, source_width;
    uint8_t *target;
    int height, width;
    double matrix[6];
    const uint8_t *fill; /* a value for each channel */
} Warp;

INLINED const uint8_t *source_pixel(const Warp *warp, ptrdiff_t x, ptrdiff_t y, int channels) {
    return warp->source + (y * warp->source_width + x) * channels;
}

INLINED int is_inside(const Warp *warp, double x, double y) {
    return x >= 0 && x < warp->source_width && y >= 0 && y < warp->source_height;
}

/* Nearest neighbours. Which pixel is nearest depends on how coordinates are rounded. Pillow adds up steps: of 16.16
 * fixed point where the matrix turns or shears and all corners fit into that, and otherwise of doubles. */

static int uses_fixed_point(const Warp *warp) {
    const double *m = warp->matrix;
    for (int corner = 0; corner < 4; corner++) {
        double x = corner & 1 ? warp->width : 0, y = corner & 2 ? warp->height : 0;
        if (!(fabs(x * m[0] + y * m[1] + m[2]) < 32768 && fabs(x * m[3] + y * m[4] + m[5]) < 32768)) return 0;
    }
    return m[1] != 0 || m[3] != 0;
}

INLINED int64_t fixed_point(double value) { return (int64_t)floor(value * 65536 + 0.5); }

INLINED void warp_nearest_in_fixed_point(const Warp warp, int channels) {
    const double *m = warp.matrix;
    int64_t first_x = fixed_point(m[2] + m[0] * 0.5 + m[1] * 0.5), first_y = fixed_point(m[5] + m[3] * 0.5 + m[4] * 0.5);
    int64_t x_step = fixed_point(m[0]), y_step = fixed_point(m[3]);
    uint8_t *target = warp.target;
    for (int row = 0; row < warp.height; row++) {
        int64_t x = first_x + row * fixed_point(m[1]), y = first_y + row * fixed_point(m[4]);
        for (int column = 0; column < warp.width; column++, target += channels, x += x_step, y += y_step) {
            if ((uint64_t)(x >> 16) < (uint64_t)warp.source_width && (uint64_t)(y >> 16) < (uint64_t)warp.source_height)
                memcpy(target, source_pixel(&warp, x >> 16, y >> 16, channels), channels);
            else
                memcpy(target, warp.fill, channels);
        }
    }
}

INLINED void warp_nearest_in_doubles(const Warp warp, int channels) {
    const double *m = warp.matrix;
    double row_x = m[2] + m[1] * 0.5 + m[0] * 0.5, row_y = m[5] + m[4] * 0.5 + m[3] * 0.5;
    uint8_t *target = warp.target;
    for (int row = 0; row < warp.height; row++, row_x += m[1], row_y += m[4]) {
        double x = row_x, y = row_y;
        for (int column = 0; column < warp.width; column++, target += channels, x += m[0], y += m[3]) {
            if (is_inside(&warp, x, y))
                memcpy(target, source_pixel(&warp, (ptrdiff_t)x, (ptrdiff_t)y, channels), channels);
            else
                memcpy(target, warp.fill, channels);
        }
    }
}

/* Interpolation. The channels of a pixel are the lanes of one vector. Beyond the border, the last pixel repeats. */

typedef double Channels __attribute__((vector_size(32)));
typedef int32_t WholeChannels __attribute__((vector_size(16)));

INLINED void load_channels(Channels *values, const uint8_t *pixel, int channels) {
    WholeChannels whole = {pixel[0], channels == 3 ? pixel[1] : 0, channels == 3 ? pixel[2] : 0, 0};
    *values = __builtin_convertvector(whole, Channels);
}

/* Between the middle two of 2 or 4 values. The cubic is Keys's, with a = -1. */
INLINED void interpolate(Channels *result, const Channels *v, int taps, double share) {
    if (taps == 2) {
        *result = v[0] + (v[1] - v[0]) * share;
        return;
    }
    Channels linear = v[2] - v[0];
    Channels square = 2 * (v[0] - v[1]) + v[2] - v[3];
    Channels cube = v[1] - v[0] - v[2] + v[3];
    *result = v[1] + share * (linear + share * (square + share * cube));
}

INLINED void interpolate_pixel(const Warp *warp, uint8_t *target, double x, double y, int channels, int taps) {
    x -= 0.5;
    y -= 0.5;
    int left = x < 0 ? -1 : (int)x, top = y < 0 ? -1 : (int)y;
    Channels neighbours[4], rows[4], result;
    for (int row = 0; row < taps; row++) {
        int source_y = clamped(top + row + 1 - taps / 2, 0, warp->source_height - 1);
        for (int column = 0; column < taps; column++) {
            int source_x = clamped(left + column + 1 - taps / 2, 0, warp->source_width - 1);
            load_channels(&neighbours[column], source_pixel(warp, source_x, source_y, channels), channels);
        }
        interpolate(&rows[row], neighbours, taps, x - left);
    }
    interpolate(&result, rows, taps, y - top);
    WholeChannels whole = __builtin_convertvector(result, WholeChannels);
    for (int channel = 0; channel < channels; channel++)
        target[channel] = (uint8_t)(taps == 2 ? whole[channel] : clamped(whole[channel], 0, 255));
}

INLINED void warp_interpolating(const Warp warp, int channels, int taps) {
    const double *m = warp.matrix;
    uint8_t *target = warp.target;
    for (int row = 0; row < warp.height; row++) {
        for (int column = 0; column < warp.width; column++, target += channels) {
            double x = m[0] * (column + 0.5) + m[1] * (row + 0.5) + m[2];
            double y = m[3] * (column + 0.5) + m[4] * (row + 0.5) + m[5];
            if (is_inside(&warp, x, y))
                interpolate_pixel(&warp, target, x, y, channels, taps);
            else
                memcpy(target, warp.fill, channels);
        }
    }
}

INLINED void warp_with_channels(const Warp *warp, int channels, int taps) {
    if (taps == 4) warp_interpolating(*warp, channels, 4);
    else if (taps == 2) warp_interpolating(*warp, channels, 2);
    else if (uses_fixed_point(warp)) warp_nearest_in_fixed_point(*warp, channels);
    else warp_nearest_in_doubles(*warp, channels);
}

/* `taps` is 1 for the nearest pixel, 2 for bilinear and 4 for bicubic. Each case is compiled with its constants. */
VECTORISED static void warp_image(const Warp *warp, int channels, int taps) {
    if (channels == 3) warp_with_channels(warp, 3, taps);
    else warp_with_channels(warp, 1, taps);
}
