/* What the loops of the image augmentations share.
 *
 * They are plain C, written so that the compiler vectorises them. Each float operation is a single IEEE operation in a
 * fixed order, and the build forbids fused multiply-add. So every instruction set gives the same bits.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* Compiles a function twice on x86, and picks one when the module is loaded. ARM always has NEON. */
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(AUGMENT_WITHOUT_AVX2)
#define VECTORISED __attribute__((target_clones("avx2", "default")))
#else
#define VECTORISED
#endif

#define INLINED static inline __attribute__((always_inline))

INLINED int smaller(int a, int b) { return a < b ? a : b; }
INLINED int larger(int a, int b) { return a > b ? a : b; }
INLINED int clamped(int value, int low, int high) { return smaller(larger(value, low), high); }

/* Moves from `base` towards `value`, or beyond it, and rounds down as Pillow's blend does. `factor` is at most 256. */
INLINED uint8_t blended(int base, int value, float factor) {
    return (uint8_t)clamped((int)((float)base + factor * (float)(value - base)), 0, 255);
}
