/* A prefetch and a copy for targets that are not in the processor's caches. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#define LINE 64

static inline void prefetch_for_writing(char *target, size_t size) {
    for (size_t at = 0; at < size; at += LINE) __builtin_prefetch(target + at, 1);
}

#if defined(__x86_64__)
#include <immintrin.h>

/* In the next two functions, `target` and `size` are multiples of LINE. */
static void stream_with_sse2(char *target, const char *source, size_t size) {
    for (size_t at = 0; at < size; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(target + at), _mm_loadu_si128((const __m128i *)(source + at)));
}

__attribute__((target("avx2"))) static void stream_with_avx2(char *target, const char *source, size_t size) {
    for (size_t at = 0; at < size; at += LINE) {
        __m256i low = _mm256_loadu_si256((const __m256i *)(source + at));
        __m256i high = _mm256_loadu_si256((const __m256i *)(source + at) + 1);
        _mm256_stream_si256((__m256i *)(target + at), low);
        _mm256_stream_si256((__m256i *)(target + at) + 1, high);
    }
}

/* Bypasses the caches. An ordinary store would first read its cache line from memory, only to overwrite it. */
static void copy_past_caches(char *target, const char *source, size_t size) {
    size_t head = -(uintptr_t)target % LINE;
    head = head < size ? head : size;
    size_t body = (size - head) / LINE * LINE;
    memcpy(target, source, head);
    if (__builtin_cpu_supports("avx2"))
        stream_with_avx2(target + head, source + head, body);
    else
        stream_with_sse2(target + head, source + head, body);
    memcpy(target + head + body, source + head + body, size - head - body);
    _mm_sfence(); /* or another process could be told of the frame before these stores reach it */
}
#else
#define copy_past_caches memcpy
#endif
