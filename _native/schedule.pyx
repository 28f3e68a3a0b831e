"""Which source of a mix fills which position. The result is part of the sequence, and must never change.

Positions are cut into blocks. At a block's edge, each source has its share of the positions so far, rounded
by largest remainder. Inside a block, a position goes to the source that would soonest fall a whole element behind.
If no source is behind, it goes to the source that is least ahead. A tie goes to the first source.

A block is filled only as far as it is asked for. Two heaps keep the cost of a position logarithmic in the sources.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

import numpy as np

cnp.import_array()

cdef extern from *:
    ctypedef long long int128 "__int128"

cdef enum:
    MIN_BLOCK = 256

cdef int64_t ENDLESS = <int64_t> 1 << 62

MAX_TOTAL = 1 << 30


cdef struct Entry:
    # The entry with the lowest fraction comes first.
    int64_t numerator
    int32_t denominator
    int32_t slot


cdef struct Heap:
    Entry *entries
    Py_ssize_t size


cdef inline bint precedes(Entry one, Entry other) noexcept nogil:
    cdef int128 left = <int128> one.numerator * other.denominator
    cdef int128 right = <int128> other.numerator * one.denominator
    return left < right or (left == right and one.slot < other.slot)


cdef inline void sift_up(Heap *heap, Py_ssize_t at, Entry entry) noexcept nogil:
    while at and precedes(entry, heap.entries[(at - 1) // 2]):
        heap.entries[at] = heap.entries[(at - 1) // 2]
        at = (at - 1) // 2
    heap.entries[at] = entry


cdef inline void push(Heap *heap, int64_t numerator, int64_t denominator, int32_t slot) noexcept nogil:
    heap.size += 1
    sift_up(heap, heap.size - 1, Entry(numerator, <int32_t> denominator, slot))


cdef inline int32_t remove(Heap *heap, Py_ssize_t at) noexcept nogil:
    """Takes out the entry at this index, and returns its slot."""
    cdef int32_t slot = heap.entries[at].slot
    cdef Py_ssize_t child = 2 * at + 1
    heap.size -= 1
    if at == heap.size:
        return slot
    while child < heap.size:
        if child + 1 < heap.size and precedes(heap.entries[child + 1], heap.entries[child]):
            child += 1
        heap.entries[at] = heap.entries[child]
        at = child
        child = 2 * at + 1
    sift_up(heap, at, heap.entries[heap.size])
    return slot


@cython.final
cdef class Schedule:
    """For positive integer weights whose sum is at most MAX_TOTAL."""

    cdef int64_t[::1] weights
    cdef int64_t total, size
    cdef Py_ssize_t sources

    # The current block. `before` and `after` are each source's count at its edges, and `taken` the count so far.
    cdef int64_t block, filled
    cdef int64_t[::1] before, after, taken, ranks
    cdef int32_t[::1] slots
    # After `step` positions of the block, a source is `lag + weight * step` behind, in 1/total of an element.
    cdef int64_t[::1] lag
    # The sources with elements left in the block: by when they are a whole element behind, or by when they get behind.
    cdef Heap behind, ahead
    cdef unsigned char[:, ::1] heap_memory

    def __init__(self, weights):
        given = np.array(weights, np.int64)
        if given.min() < 1 or given.max() > MAX_TOTAL or given.sum() > MAX_TOTAL:
            raise ValueError(f"weights must be positive, with a sum of at most {MAX_TOTAL}")
        self.weights = given
        self.sources = len(given)
        self.total = given.sum()
        # Every source gains at least one element per block, so its rounded share never falls.
        self.size = max(MIN_BLOCK, 2 * self.total // int(given.min()) + 1)
        self.before, self.after, self.taken, self.lag = np.empty((4, self.sources), np.int64)
        self.slots = np.empty(self.size, np.int32)
        self.ranks = np.empty(self.size, np.int64)
        self.heap_memory = np.empty((2, self.sources * sizeof(Entry)), np.uint8)
        self.behind.entries = <Entry *> &self.heap_memory[0, 0]
        self.ahead.entries = <Entry *> &self.heap_memory[1, 0]
        self.block = -1

    cdef void share(self, int64_t position, int64_t *counts) noexcept:
        """Fills `counts` and `lag` for a block's edge."""
        cdef int64_t missing = position
        cdef int64_t cycles = position // self.total
        cdef int64_t rest = position % self.total
        cdef int32_t slot
        self.ahead.size = 0
        for slot in range(self.sources):
            counts[slot] = cycles * self.weights[slot] + rest * self.weights[slot] // self.total
            self.lag[slot] = rest * self.weights[slot] % self.total
            missing -= counts[slot]
            push(&self.ahead, -self.lag[slot], 1, slot)
        for _ in range(missing):
            slot = remove(&self.ahead, 0)
            counts[slot] += 1
            self.lag[slot] -= self.total

    cdef void start(self, int64_t block) noexcept:
        cdef int32_t slot
        if block == self.block:
            return
        self.share((block + 1) * self.size, &self.after[0])
        self.share(block * self.size, &self.before[0])
        self.block = block
        self.filled = 0
        self.behind.size = 0
        self.ahead.size = 0
        for slot in range(self.sources):
            self.taken[slot] = self.before[slot]
            self.enqueue(slot, 1)

    cdef inline void enqueue(self, int32_t slot, int64_t step) noexcept:
        if self.taken[slot] >= self.after[slot]:
            return
        if self.lag[slot] + self.weights[slot] * step > 0:
            push(&self.behind, self.total - self.lag[slot], self.weights[slot], slot)
        else:
            push(&self.ahead, -self.lag[slot], self.weights[slot], slot)

    cdef Py_ssize_t least_ahead(self, int64_t step) noexcept:
        """Its index in the heap `ahead`."""
        cdef Py_ssize_t at
        cdef Py_ssize_t best = -1
        cdef int64_t lag
        cdef int64_t best_lag = 0
        cdef Entry entry
        for at in range(self.ahead.size):
            entry = self.ahead.entries[at]
            lag = entry.denominator * step - entry.numerator
            if best < 0 or lag > best_lag or (lag == best_lag and entry.slot < self.ahead.entries[best].slot):
                best = at
                best_lag = lag
        return best

    cdef void fill(self, int64_t count) noexcept:
        """Decides the first `count` positions of the current block."""
        cdef int64_t step
        cdef int32_t slot
        while self.filled < count:
            step = self.filled + 1
            while self.ahead.size and self.ahead.entries[0].numerator < self.ahead.entries[0].denominator * step:
                self.enqueue(remove(&self.ahead, 0), step)
            if self.behind.size:
                slot = remove(&self.behind, 0)
            else:
                slot = remove(&self.ahead, self.least_ahead(step))
            self.slots[self.filled] = slot
            self.ranks[self.filled] = self.taken[slot]
            self.filled = step
            self.taken[slot] += 1
            self.lag[slot] -= self.total
            self.enqueue(slot, step + 1)

    def choose(self, const int64_t[::1] positions):
        """For each position: its source, and how many earlier positions that source has."""
        cdef int64_t[::1] slots = np.empty(len(positions), np.int64)
        cdef int64_t[::1] ranks = np.empty(len(positions), np.int64)
        cdef Py_ssize_t at
        cdef int64_t offset
        for at in range(len(positions)):
            if positions[at] < 0:
                raise IndexError("a position is negative")
            offset = positions[at] % self.size
            self.start(positions[at] // self.size)
            self.fill(offset + 1)
            slots[at] = self.slots[offset]
            ranks[at] = self.ranks[offset]
        return slots.base, ranks.base

    def counts(self, int64_t position):
        """How many of the positions below this one each source has."""
        cdef int64_t[::1] counts = np.empty(self.sources, np.int64)
        cdef Py_ssize_t at
        if position < 0:
            raise IndexError("a position is negative")
        self.start(position // self.size)
        self.fill(position % self.size)
        counts[:] = self.taken
        for at in range(position % self.size, self.filled):
            counts[self.slots[at]] -= 1
        return counts.base.tolist()

    def first_shortage(self, available):
        """The first position whose source has already given its `available` elements, and that source.

        Returns (2**62, -1) if no lower position is one.
        """
        cdef const int64_t[::1] counts = np.ascontiguousarray(available, np.int64)
        cdef int128 block = ENDLESS // self.size + 1
        cdef Py_ssize_t at, slot
        if len(counts) != self.sources:
            raise ValueError("there must be one count for each source")
        for slot in range(self.sources):
            block = min(block, <int128> max(0, counts[slot] - 1) * self.total // (self.weights[slot] * self.size))
        while block * self.size < ENDLESS:
            self.start(<int64_t> block)
            if np.greater(self.after, counts).any():
                for at in range(min(self.size, ENDLESS - self.block * self.size)):
                    self.fill(at + 1)
                    if self.ranks[at] >= counts[self.slots[at]]:
                        return self.block * self.size + at, self.slots[at]
            block += 1
        return ENDLESS, -1
