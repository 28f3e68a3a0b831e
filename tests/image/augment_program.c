/* Runs every loop of the augmentations on seeded images, and writes all results to the standard output. */
#include <stdio.h>
#include <stdlib.h>

#include "augment_colors.h"
#include "augment_filters.h"
#include "augment_warp.h"

#define MAX_SIDE 40
#define MAX_VALUES (MAX_SIDE * MAX_SIDE * 3)

static uint8_t source[MAX_VALUES], target[MAX_VALUES];

static int below(int limit) {
    static uint64_t state = 1;
    state = state * 6364136223846793005u + 1442695040888963407u;
    return (int)((state >> 33) % limit);
}

static double between(double low, double high) { return low + (high - low) * below(1000000) / 1e6; }

static void show(const void *result, size_t size) { fwrite(result, 1, size, stdout); }

static void run_colors(size_t pixels) {
    uint8_t gray[MAX_VALUES];
    rgb_to_gray(source, gray, pixels);
    uint64_t sum = sum_bytes(gray, pixels);
    show(&sum, sizeof sum);
    gray_to_rgb(gray, target, pixels);
    blend_into(target, source, 3 * pixels, between(0, 3));
    show(target, 3 * pixels);
    blend_with_level(source, target, 3 * pixels, gray[0], between(0, 3));
    show(target, 3 * pixels);
    shift_hue_of_rgb(source, target, pixels, below(256));
    show(target, 3 * pixels);
}

static void run_filters(int height, int width, int channels) {
    size_t values = (size_t)height * width * channels;
    smooth_image(source, target, height, width, channels);
    show(target, values);

    float weights[MAX_SIDE], scratch[4 * MAX_SIDE * 3], floats[MAX_VALUES], blurred[MAX_VALUES];
    for (int step = 0; step < MAX_SIDE; step++) weights[step] = between(0, 0.4) / (1 + step * step);
    for (size_t at = 0; at < values; at++) floats[at] = between(-2, 2);
    HalfKernel down = {weights, below(height)};
    HalfKernel across = {weights, below(width)};
    blur_bytes(source, target, height, width, channels, down, across, scratch);
    show(target, values);
    blur_floats(floats, blurred, height, width, channels, down, across, scratch);
    show(blurred, values * sizeof(float));
}

static void run_warps(int height, int width, int channels) {
    const double extremes[] = {0, 1, 0.5, 32767.9, -32767.9, 1e300, INFINITY, NAN};
    const uint8_t fill[] = {1, 2, 3};
    for (int taps = 1; taps <= 4; taps *= 2) {
        Warp warp = {source, height, width, target, height, width, {0}, fill};
        for (int at = 0; at < 6; at++) warp.matrix[at] = below(8) ? between(-1, 1.5) : extremes[below(8)];
        warp_image(&warp, channels, taps);
        show(target, (size_t)height * width * channels);
    }
}

int main(void) {
    for (int image = 0; image < 300; image++) {
        int height = 1 + below(MAX_SIDE);
        int width = 1 + below(MAX_SIDE);
        int channels = image % 3 ? 3 : 1;
        for (int at = 0; at < MAX_VALUES; at++) source[at] = (uint8_t)below(256);
        run_colors((size_t)height * width);
        run_filters(height, width, channels);
        run_warps(height, width, channels);
    }
    return 0;
}
