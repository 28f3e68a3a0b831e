/* Short messages that one thread leaves for another to send. A system call that wakes the peer would cost a
 * training loop more than all the rest of taking a batch. */
#pragma once
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define POST_SHORTEST_NAP 0.004
#define POST_LONGEST_NAP 0.25
#define POST_JOINED_BYTES (1 << 16)

typedef struct {
    pthread_mutex_t lock; /* never held across a system call that waits */
    char *data;           /* messages, each after its uint32 size */
    size_t size, capacity, last;
    int last_has_action, ends_in_action;
    double acted_at, interval;
    double patience; /* for which an action waits for a part to follow it */
} AckBatcher;

static inline double post_clock(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static inline size_t post_size_at(const char *message) {
    uint32_t size;
    memcpy(&size, message, sizeof size);
    return size;
}

/* Joins the part to the last message, which may have only one action. Returns how many bytes of earlier messages wait,
 * or -1 without memory. */
static inline long post_add(AckBatcher *batcher, const char *part, size_t size, int is_action) {
    uint32_t joined = 0;
    long earlier = -1;
    pthread_mutex_lock(&batcher->lock);
    size_t needed = batcher->size + sizeof joined + size;
    char *data = needed <= batcher->capacity ? batcher->data : realloc(batcher->data, 2 * needed + 256);
    if (data) {
        batcher->capacity = needed <= batcher->capacity ? batcher->capacity : 2 * needed + 256;
        batcher->data = data;
        if (!batcher->size || (is_action && batcher->last_has_action) || batcher->size - batcher->last > POST_JOINED_BYTES) {
            batcher->last = batcher->size;
            batcher->size += sizeof joined;
            batcher->last_has_action = 0;
        }
        memcpy(data + batcher->size, part, size);
        batcher->size += size;
        joined = batcher->size - batcher->last - sizeof joined;
        memcpy(data + batcher->last, &joined, sizeof joined);
        earlier = batcher->last;
        batcher->ends_in_action = is_action;
    }
    if (data && is_action) {
        double now = post_clock();
        batcher->interval = now - batcher->acted_at;
        batcher->acted_at = now;
        batcher->last_has_action = 1;
    }
    pthread_mutex_unlock(&batcher->lock);
    return earlier;
}

/* Takes the messages out, or all but a last one with an action. The caller frees them. NULL if there are none. */
static inline char *post_take(AckBatcher *batcher, int keep_last, size_t *size) {
    pthread_mutex_lock(&batcher->lock);
    *size = keep_last && batcher->last_has_action ? batcher->last : batcher->size;
    char *taken = *size ? malloc(*size) : NULL;
    if (taken) {
        memcpy(taken, batcher->data, *size);
        batcher->size -= *size;
        memmove(batcher->data, batcher->data + *size, batcher->size);
        batcher->last = 0;
    }
    pthread_mutex_unlock(&batcher->lock);
    return taken;
}

/* How long its sender may sleep before it looks again: a quarter of the time between actions. */
static inline int post_nap_milliseconds(AckBatcher *batcher, int *is_due) {
    pthread_mutex_lock(&batcher->lock);
    double age = post_clock() - batcher->acted_at, nap = (age > batcher->interval ? age : batcher->interval) / 4;
    *is_due = batcher->size && (!batcher->ends_in_action || age >= batcher->patience);
    if (batcher->size && !*is_due && nap > batcher->patience) nap = batcher->patience;
    if (nap < POST_SHORTEST_NAP) nap = POST_SHORTEST_NAP;
    pthread_mutex_unlock(&batcher->lock);
    return 1000 * (nap < POST_LONGEST_NAP ? nap : POST_LONGEST_NAP);
}
