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
} Postbox;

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
static inline long post_add(Postbox *box, const char *part, size_t size, int is_action) {
    uint32_t joined = 0;
    long earlier = -1;
    pthread_mutex_lock(&box->lock);
    size_t needed = box->size + sizeof joined + size;
    char *data = needed <= box->capacity ? box->data : realloc(box->data, 2 * needed + 256);
    if (data) {
        box->capacity = needed <= box->capacity ? box->capacity : 2 * needed + 256;
        box->data = data;
        if (!box->size || (is_action && box->last_has_action) || box->size - box->last > POST_JOINED_BYTES) {
            box->last = box->size;
            box->size += sizeof joined;
            box->last_has_action = 0;
        }
        memcpy(data + box->size, part, size);
        box->size += size;
        joined = box->size - box->last - sizeof joined;
        memcpy(data + box->last, &joined, sizeof joined);
        earlier = box->last;
        box->ends_in_action = is_action;
    }
    if (data && is_action) {
        double now = post_clock();
        box->interval = now - box->acted_at;
        box->acted_at = now;
        box->last_has_action = 1;
    }
    pthread_mutex_unlock(&box->lock);
    return earlier;
}

/* Takes the messages out, or all but a last one with an action. The caller frees them. NULL if there are none. */
static inline char *post_take(Postbox *box, int keep_last, size_t *size) {
    pthread_mutex_lock(&box->lock);
    *size = keep_last && box->last_has_action ? box->last : box->size;
    char *taken = *size ? malloc(*size) : NULL;
    if (taken) {
        memcpy(taken, box->data, *size);
        box->size -= *size;
        memmove(box->data, box->data + *size, box->size);
        box->last = 0;
    }
    pthread_mutex_unlock(&box->lock);
    return taken;
}

/* How long its sender may sleep before it looks again: a quarter of the time between actions. */
static inline int post_nap_milliseconds(Postbox *box, int *is_due) {
    pthread_mutex_lock(&box->lock);
    double age = post_clock() - box->acted_at, nap = (age > box->interval ? age : box->interval) / 4;
    *is_due = box->size && (!box->ends_in_action || age >= box->patience);
    if (box->size && !*is_due && nap > box->patience) nap = box->patience;
    if (nap < POST_SHORTEST_NAP) nap = POST_SHORTEST_NAP;
    pthread_mutex_unlock(&box->lock);
    return 1000 * (nap < POST_LONGEST_NAP ? nap : POST_LONGEST_NAP);
}
