/* The loops of the byte shuffle, in C because the compiler vectorises them only with `restrict`. */
#pragma once
#include <stddef.h>
#include <string.h>

/* Items go through a tile on the stack, whose planes are a known distance apart. */
#define TILE 256

#define DEFINE_WIDTH(W)                                                                                   \
    static void split_##W(const unsigned char *restrict items, unsigned char *restrict planes,            \
                          size_t count) {                                                                 \
        unsigned char tile[W][TILE];                                                                      \
        for (size_t first = 0; first + TILE <= count; first += TILE, items += TILE * W) {                 \
            for (size_t item = 0; item < TILE; item++)                                                    \
                for (size_t byte = 0; byte < W; byte++) tile[byte][item] = items[item * W + byte];        \
            for (size_t byte = 0; byte < W; byte++) memcpy(planes + byte * count + first, tile[byte], TILE); \
        }                                                                                                 \
    }                                                                                                     \
    static void join_##W(const unsigned char *restrict planes, unsigned char *restrict items,             \
                         size_t count) {                                                                  \
        unsigned char tile[W][TILE];                                                                      \
        for (size_t first = 0; first + TILE <= count; first += TILE, items += TILE * W) {                 \
            for (size_t byte = 0; byte < W; byte++) memcpy(tile[byte], planes + byte * count + first, TILE); \
            for (size_t item = 0; item < TILE; item++)                                                    \
                for (size_t byte = 0; byte < W; byte++) items[item * W + byte] = tile[byte][item];        \
        }                                                                                                 \
    }

DEFINE_WIDTH(2)
DEFINE_WIDTH(4)
DEFINE_WIDTH(8)

static void split_items(const unsigned char *items, unsigned char *planes, size_t count, size_t width) {
    size_t done = count - count % TILE;
    if (width == 2) split_2(items, planes, count);
    else if (width == 4) split_4(items, planes, count);
    else if (width == 8) split_8(items, planes, count);
    else done = 0;
    for (size_t item = done; item < count; item++)
        for (size_t byte = 0; byte < width; byte++) planes[byte * count + item] = items[item * width + byte];
}

static void join_items(const unsigned char *planes, unsigned char *items, size_t count, size_t width) {
    size_t done = count - count % TILE;
    if (width == 2) join_2(planes, items, count);
    else if (width == 4) join_4(planes, items, count);
    else if (width == 8) join_8(planes, items, count);
    else done = 0;
    for (size_t item = done; item < count; item++)
        for (size_t byte = 0; byte < width; byte++) items[item * width + byte] = planes[byte * count + item];
}
