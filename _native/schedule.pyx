"""Which source of a mix fills which position, found in constant time. Part of sequence version 1.

Positions are cut into blocks. At a block's edge, each source has its share of the positions so far, rounded
by largest remainder. Inside, a position goes to the source that would soonest fall a whole element behind.
"""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t

import numpy as np

cnp.import_array()

cdef enum:
    MIN_BLOCK = 256

MAX_TOTAL = 1 << 30


@cython.final
cdef class Schedule:
    """For positive integer weights whose sum is at most MAX_TOTAL."""

    cdef int64_t[::1] weights, before, after, lag, ranks
    cdef int32_t[::1] slots
    cdef int64_t total, size, loaded
    cdef Py_ssize_t sources

    def __init__(self, weights):
        if min(weights) < 1 or sum(weights) > MAX_TOTAL:
            raise ValueError(f"weights must be positive, with a sum of at most {MAX_TOTAL}")
        self.weights, self.sources, self.total = np.array(weights, np.int64), len(weights), sum(weights)
        # Every source gains at least one element per block, so its rounded share never falls.
        self.size = max(MIN_BLOCK, 2 * self.total // min(weights) + 1)
        self.before, self.after, self.lag = [np.empty(self.sources, np.int64) for _ in range(3)]
        self.slots, self.ranks = np.empty(self.size, np.int32), np.empty(self.size, np.int64)
        self.loaded = -1

    cdef void share(self, int64_t position, int64_t[::1] counts) noexcept:
        """Fills `counts`, and `lag` with how far each source is behind, in 1/total of an element."""
        cdef int64_t missing = position, rest = position % self.total
        cdef Py_ssize_t slot, best
        for slot in range(self.sources):
            counts[slot] = position // self.total * self.weights[slot] + rest * self.weights[slot] // self.total
            self.lag[slot] = rest * self.weights[slot] % self.total
            missing -= counts[slot]
        for _ in range(missing):
            best = 0
            for slot in range(self.sources):
                if self.lag[slot] > self.lag[best]:
                    best = slot
            counts[best] += 1
            self.lag[best] -= self.total

    cdef inline bint sooner(self, Py_ssize_t one, Py_ssize_t other) noexcept:
        if (self.lag[one] > 0) != (self.lag[other] > 0):
            return self.lag[one] > 0
        if self.lag[one] <= 0:
            return self.lag[one] > self.lag[other]
        return (self.total - self.lag[one]) * self.weights[other] < (self.total - self.lag[other]) * self.weights[one]

    cdef void load(self, int64_t block) noexcept:
        cdef Py_ssize_t at, slot, best
        if block == self.loaded:
            return
        self.share((block + 1) * self.size, self.after)
        self.share(block * self.size, self.before)
        for at in range(self.size):
            best = -1
            for slot in range(self.sources):
                self.lag[slot] += self.weights[slot]
                if self.before[slot] < self.after[slot] and (best < 0 or self.sooner(slot, best)):
                    best = slot
            self.slots[at], self.ranks[at] = best, self.before[best]
            self.before[best] += 1
            self.lag[best] -= self.total
        self.loaded = block

    def choose(self, const int64_t[::1] positions):
        """For each position: its source, and how many earlier positions that source has."""
        cdef int64_t[::1] slots = np.empty(len(positions), np.int64), ranks = np.empty(len(positions), np.int64)
        cdef Py_ssize_t at
        for at in range(len(positions)):
            if positions[at] < 0:
                raise IndexError("a position is negative")
            self.load(positions[at] // self.size)
            slots[at], ranks[at] = self.slots[positions[at] % self.size], self.ranks[positions[at] % self.size]
        return slots.base, ranks.base

    def counts(self, int64_t position):
        """How many of the positions below this one each source has."""
        cdef int64_t[::1] counts = np.empty(self.sources, np.int64)
        cdef Py_ssize_t at
        if position < 0:
            raise IndexError("a position is negative")
        self.load(position // self.size)
        counts[:] = self.after
        for at in range(position % self.size, self.size):
            counts[self.slots[at]] -= 1
        return counts.base.tolist()

    def position_of(self, Py_ssize_t slot, rank):
        """The inverse of `choose`."""
        cdef int64_t wanted = rank, block
        cdef Py_ssize_t at
        if not 0 <= slot < self.sources or wanted < 0:
            raise IndexError("no such source or rank")
        block = max(0, rank - 1) * <object> self.total // <object> (self.weights[slot] * self.size)
        while True:
            self.load(block)
            if self.after[slot] > wanted:
                break
            block += 1
        for at in range(self.size):
            if self.slots[at] == slot and self.ranks[at] == wanted:
                return block * self.size + at
        raise AssertionError("the rank lies in an earlier block")
