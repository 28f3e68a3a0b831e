"""The hash and the permutation of the sequence. Changing either changes every user's batches."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

cnp.import_array()

cdef enum:
    ROUNDS = 12
    # A Feistel network mixes poorly on a few bits, so short lengths walk through a larger domain.
    MIN_BITS = 8
    LANES = 64


cdef inline uint64_t mix(uint64_t value) noexcept nogil:
    """SplitMix64's finalizer."""
    value = (value ^ (value >> 30)) * 0xbf58476d1ce4e5b9ULL
    value = (value ^ (value >> 27)) * 0x94d049bb133111ebULL
    return value ^ (value >> 31)


cdef inline uint64_t absorb(uint64_t key, uint64_t word) noexcept nogil:
    return mix(mix(key + 0x9e3779b97f4a7c15ULL) ^ word)


def derive(*words):
    """Hashes unsigned 64-bit integers into one."""
    cdef uint64_t key = 0
    for word in words:
        key = absorb(key, word)
    return key


def expand(uint64_t key, cnp.npy_intp count):
    """`count` unsigned 64-bit words made from a key."""
    cdef cnp.ndarray words = cnp.PyArray_EMPTY(1, &count, cnp.NPY_UINT64, 0)
    cdef cnp.npy_intp at
    for at in range(count):
        (<uint64_t *> cnp.PyArray_DATA(words))[at] = absorb(key, at)
    return words


cdef struct Permutation:
    uint64_t length
    int low_bits
    uint64_t low_mask
    uint64_t high_mask
    uint64_t keys[ROUNDS]


cdef void prepare(Permutation *permutation, uint64_t length, uint64_t key) noexcept nogil:
    cdef int bits = MIN_BITS, turn
    while (length - 1) >> bits:
        bits += 1
    permutation.length = length
    permutation.low_bits = bits // 2
    permutation.low_mask = (1ULL << permutation.low_bits) - 1
    permutation.high_mask = (1ULL << (bits - permutation.low_bits)) - 1
    for turn in range(ROUNDS):
        permutation.keys[turn] = absorb(key, turn)


cdef void apply(
    const Permutation *permutation, const int64_t *positions, int64_t *moved, int count, int64_t start
) noexcept nogil:
    """Encrypts until each value is in range again. Addition, unlike XOR, reaches odd permutations too.

    A round waits for the one before, so up to LANES values go through each together.
    """
    cdef uint64_t low[LANES]
    cdef uint64_t high[LANES]
    cdef int place[LANES]
    cdef uint64_t value
    cdef int turn, lane, left
    for lane in range(count):
        value, place[lane] = positions[lane] - start, lane
        low[lane], high[lane] = value & permutation.low_mask, value >> permutation.low_bits
    while count:
        for turn in range(0, ROUNDS, 2):
            for lane in range(count):
                high[lane] = (high[lane] + mix(low[lane] ^ permutation.keys[turn])) & permutation.high_mask
            for lane in range(count):
                low[lane] = (low[lane] + mix(high[lane] ^ permutation.keys[turn + 1])) & permutation.low_mask
        left = 0
        for lane in range(count):
            value = high[lane] << permutation.low_bits | low[lane]
            moved[place[lane]] = start + value
            low[left], high[left], place[left] = low[lane], high[lane], place[lane]
            left += value >= permutation.length
        count = left


def permute(const int64_t[::1] positions, int64_t length, int64_t window, uint64_t key):
    """Where each position goes when every `window` consecutive positions of `length` are shuffled."""
    cdef cnp.npy_intp count = positions.shape[0], at
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    cdef int64_t *moved = <int64_t *> cnp.PyArray_DATA(result)
    cdef int64_t start = 0, stop = 0
    cdef Permutation permutation
    cdef int lanes
    prepare(&permutation, 1, key)
    if window < 1:
        raise ValueError(f"a window of {window} positions is empty")
    for at in range(count):
        if not 0 <= positions[at] < length:
            raise IndexError(f"position {positions[at]} is outside a length of {length}")
    with nogil:
        at = 0
        while at < count:
            if not start <= positions[at] < stop:
                start = positions[at] - positions[at] % window
                stop = start + min(window, length - start)
                prepare(&permutation, stop - start, absorb(key, start // window))
            lanes = 1
            while lanes < LANES and at + lanes < count and start <= positions[at + lanes] < stop:
                lanes += 1
            apply(&permutation, &positions[at], moved + at, lanes, start)
            at += lanes
    return result
