/* Converts 8-bit YUV with one chroma sample for two pixels of a row to RGB, in 16-bit integers.
 * The compiler vectorises the one loop for each instruction set, so all give the same bytes. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* The factors are scaled by 2^13 and the samples by 2^3. The high half of a product is then in units of a pixel. */
typedef struct {
    int16_t black, luma, red_v, green_u, green_v, blue_u;
} YuvMatrix;

typedef struct {
    const uint8_t *y, *u, *v;
    size_t y_stride, u_stride, v_stride;
    size_t width, height;
    int chroma_row_shift;
} YuvPlanes;

#define YUV_INLINE static inline __attribute__((always_inline))
#define YUV_TILE 512

YUV_INLINE int16_t high_half(int16_t a, int16_t b) { return (int16_t)(((int32_t)a * b) >> 16); }

YUV_INLINE uint8_t clamped(int16_t value) {
    value = value < 0 ? 0 : value;
    return (uint8_t)(value > 255 ? 255 : value);
}

YUV_INLINE void convert_tile(const uint8_t *restrict y, const uint8_t *restrict u, const uint8_t *restrict v,
                             size_t width, YuvMatrix matrix, uint8_t *restrict rgb) {
    int16_t red[YUV_TILE], green[YUV_TILE], blue[YUV_TILE];
    for (size_t pair = 0; pair < (width + 1) / 2; pair++) {
        int16_t centred_u = (int16_t)((u[pair] - 128) * 8);
        int16_t centred_v = (int16_t)((v[pair] - 128) * 8);
        red[2 * pair] = red[2 * pair + 1] = high_half(centred_v, matrix.red_v);
        green[2 * pair] = green[2 * pair + 1] =
            (int16_t)(high_half(centred_u, matrix.green_u) + high_half(centred_v, matrix.green_v));
        blue[2 * pair] = blue[2 * pair + 1] = high_half(centred_u, matrix.blue_u);
    }
    for (size_t x = 0; x < width; x++) {
        int16_t luma = high_half((int16_t)((y[x] - matrix.black) * 8), matrix.luma);
        rgb[3 * x] = clamped((int16_t)(luma + red[x]));
        rgb[3 * x + 1] = clamped((int16_t)(luma + green[x]));
        rgb[3 * x + 2] = clamped((int16_t)(luma + blue[x]));
    }
}

YUV_INLINE void convert_planes(const YuvPlanes *planes, YuvMatrix matrix, uint8_t *rgb) {
    for (size_t row = 0; row < planes->height; row++) {
        const uint8_t *y = planes->y + row * planes->y_stride;
        const uint8_t *u = planes->u + (row >> planes->chroma_row_shift) * planes->u_stride;
        const uint8_t *v = planes->v + (row >> planes->chroma_row_shift) * planes->v_stride;
        for (size_t x = 0; x < planes->width; x += YUV_TILE) {
            size_t width = planes->width - x < YUV_TILE ? planes->width - x : YUV_TILE;
            convert_tile(y + x, u + x / 2, v + x / 2, width, matrix, rgb + 3 * (row * planes->width + x));
        }
    }
}

#ifdef __x86_64__
__attribute__((target("avx2"))) static void convert_with_avx2(const YuvPlanes *planes, YuvMatrix matrix, uint8_t *rgb) {
    convert_planes(planes, matrix, rgb);
}
#endif

static void convert_to_rgb(const YuvPlanes *planes, YuvMatrix matrix, uint8_t *rgb) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2")) {
        convert_with_avx2(planes, matrix, rgb);
        return;
    }
#endif
    convert_planes(planes, matrix, rgb);
}
