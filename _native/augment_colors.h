/* Changes of colour, on packed pixels of 8 bits a channel. Each equals Pillow's on x86, bit for bit. */
#pragma once
#include "augment_loops.h"

/* ITU-R 601 luma, with weights of 16 bits. */
INLINED int luma(const uint8_t *pixel) { return (pixel[0] * 19595 + pixel[1] * 38470 + pixel[2] * 7471 + 32768) >> 16; }

VECTORISED static void rgb_to_gray(const uint8_t *restrict rgb, uint8_t *restrict gray, size_t pixels) {
    for (size_t at = 0; at < pixels; at++) gray[at] = (uint8_t)luma(rgb + 3 * at);
}

VECTORISED static void gray_to_rgb(const uint8_t *restrict gray, uint8_t *restrict rgb, size_t pixels) {
    for (size_t at = 0; at < pixels; at++) rgb[3 * at] = rgb[3 * at + 1] = rgb[3 * at + 2] = gray[at];
}

VECTORISED static uint64_t sum_bytes(const uint8_t *values, size_t count) {
    const size_t block = 1 << 16; /* so that its sum fits into 32 bits */
    uint64_t total = 0;
    for (size_t start = 0; start < count; start += block) {
        size_t stop = start + block < count ? start + block : count;
        uint32_t sum = 0;
        for (size_t at = start; at < stop; at++) sum += values[at];
        total += sum;
    }
    return total;
}

VECTORISED static void blend_with_level(const uint8_t *restrict source, uint8_t *restrict target, size_t count,
                                        int level, float factor) {
    for (size_t at = 0; at < count; at++) target[at] = blended(level, source[at], factor);
}

/* `base` gets the result. */
VECTORISED static void blend_into(uint8_t *restrict base, const uint8_t *restrict source, size_t count, float factor) {
    for (size_t at = 0; at < count; at++) base[at] = blended(base[at], source[at], factor);
}

/* `counts` and `tables` have 256 entries for each channel. */
static void count_values(const uint8_t *restrict source, int64_t *restrict counts, size_t pixels, int channels) {
    if (channels == 1) {
        for (size_t at = 0; at < pixels; at++) counts[source[at]]++;
        return;
    }
    for (size_t at = 0; at < pixels; at++, source += 3) {
        counts[source[0]]++;
        counts[256 + source[1]]++;
        counts[512 + source[2]]++;
    }
}

static void look_up_values(const uint8_t *restrict source, uint8_t *restrict target, size_t pixels, int channels,
                           const uint8_t *restrict tables) {
    if (channels == 1) {
        for (size_t at = 0; at < pixels; at++) target[at] = tables[source[at]];
        return;
    }
    for (size_t at = 0; at < pixels; at++, source += 3, target += 3) {
        target[0] = tables[source[0]];
        target[1] = tables[256 + source[1]];
        target[2] = tables[512 + source[2]];
    }
}

/* Hue. A pixel goes to 8-bit HSV and back, which loses precision, and the losses have to be Pillow's. That decides
 * which steps below are float and which are double. A test compares the colours. */

#define HUE_TILE 256

/* `condition ? yes : no` without a branch, which would keep the loop from being vectorised. */
INLINED int chosen(int condition, int yes, int no) { return no ^ ((yes ^ no) & -condition); }

/* From 0 to 254, where 255 would be the whole circle. */
INLINED int hue_of(int red, int green, int blue, int high, int low) {
    int middle = red + green + blue - high - low;
    int primary = chosen(red == high, 0, chosen(green == high, 2, 4)); /* in sixths of the circle */
    int preceding = chosen(red == high, blue, chosen(green == high, red, green));
    int side = chosen(preceding == low, 1, -1);
    float way_back = (float)(high - middle) / (float)(high - low + (high == low));
    float sixths = (float)(primary + side) - (float)side * way_back;
    int wrap = chosen(primary + side < 0, 6, 0);
    float turns = (float)(((double)sixths + wrap) * (1.0 / 6.0));
    return (int)(turns * 255.0);
}

INLINED void shift_hue_of_planes(int *restrict reds, int *restrict greens, int *restrict blues, int count, int shift) {
    for (int at = 0; at < count; at++) {
        int red = reds[at], green = greens[at], blue = blues[at];
        int high = larger(red, larger(green, blue));
        int low = smaller(red, smaller(green, blue));
        int hue = (hue_of(red, green, blue, high, low) + shift) & 255;
        int saturation = (int)((float)(high - low) / (float)(high + (high == 0)) * 255.0);

        int sector = (hue * 6 * 257 + 257) >> 16; /* hue * 6 / 255 */
        float along = (float)(hue * 6 - sector * 255) / 255.0f;
        float strength = (float)saturation / 255.0f;
        int falling = (int)(high * (1.0 - strength * along) + 0.5);
        int rising = (int)(high * (1.0 - strength * (1.0 - along)) + 0.5);
        int lowest = (int)((float)high * (1.0f - strength) + 0.5f);
        int middle = chosen(sector & 1, falling, rising);

        /* In each sector one channel is highest and one is lowest. Sector 6 is sector 0. */
        reds[at] = chosen(sector >= 2 && sector <= 3, lowest, chosen(sector >= 1 && sector <= 4, middle, high));
        greens[at] = chosen(sector >= 1 && sector <= 2, high, chosen(sector >= 4, lowest, middle));
        blues[at] = high + middle + lowest - reds[at] - greens[at];
    }
}

VECTORISED static void shift_hue_of_rgb(const uint8_t *restrict source, uint8_t *restrict target, size_t pixels,
                                        int shift) {
    int reds[HUE_TILE], greens[HUE_TILE], blues[HUE_TILE];
    for (size_t start = 0; start < pixels; start += HUE_TILE, source += 3 * HUE_TILE, target += 3 * HUE_TILE) {
        size_t count = pixels - start < HUE_TILE ? pixels - start : HUE_TILE;
        for (size_t at = 0; at < count; at++) {
            reds[at] = source[3 * at];
            greens[at] = source[3 * at + 1];
            blues[at] = source[3 * at + 2];
        }
        shift_hue_of_planes(reds, greens, blues, (int)count, shift);
        for (size_t at = 0; at < count; at++) {
            target[3 * at] = (uint8_t)reds[at];
            target[3 * at + 1] = (uint8_t)greens[at];
            target[3 * at + 2] = (uint8_t)blues[at];
        }
    }
}
