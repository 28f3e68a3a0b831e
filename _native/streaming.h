/* A copy that bypasses the caches. An ordinary store first reads its line from memory, only to overwrite it. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <emmintrin.h>

#define LINE 64

static void copy_past_caches(char *target, const char *source, size_t size) {
    size_t at = -(uintptr_t)target % LINE;
    at = at < size ? at : size;
    memcpy(target, source, at);
    for (; at + LINE <= size; at += LINE)
        for (size_t part = at; part < at + LINE; part += sizeof(__m128i))
            _mm_stream_si128((__m128i *)(target + part), _mm_loadu_si128((const __m128i *)(source + part)));
    memcpy(target + at, source + at, size - at);
    _mm_sfence(); /* or another process could be told of the frame before these stores reach it */
}
#else
#define copy_past_caches memcpy
#endif
