"""What the steps give, on plain lists. It imports nothing of dataservice, so it is an independent check."""

import itertools
import math
import random
from fractions import Fraction

import numpy as np

_WORD = 2**64 - 1
_SPLIT, _ELEMENT, _SHUFFLE, _SHARD_ORDER = 1, 2, 3, 4


def chunks(values, size):
    return [values[start : start + size] for start in range(0, len(values), size)]


def in_turn(lists, width):
    waiting = [iter(values) for values in lists]
    turns, waiting = waiting[:width], waiting[width:]
    while turns:
        lane = turns.pop(0)
        value = next(lane, None)
        if value is not None:
            yield value
            turns.append(lane)
        elif waiting:
            turns.insert(0, waiting.pop(0))


# Chance


def _scramble(value):
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _WORD
    return value ^ value >> 31


def _hash(*words, key=0):
    for word in words:
        key = _scramble(_scramble(key + 0x9E3779B97F4A7C15 & _WORD) ^ word)
    return key


def _permuted(values, key):
    """By a Feistel network of 12 rounds, which is applied again until the index is in range."""
    bits = max(8, (len(values) - 1).bit_length())
    low_size, high_size = 2 ** (bits // 2), 2 ** (bits - bits // 2)
    round_keys = chunks([_hash(turn, key=key) for turn in range(12)], 2)

    def move(index):
        while True:
            high, low = divmod(index, low_size)
            for first, second in round_keys:
                high = (high + _scramble(low ^ first)) % high_size
                low = (low + _scramble(high ^ second)) % low_size
            index = high * low_size + low
            if index < len(values):
                return index

    return [values[move(index)] for index in range(len(values))]


def shuffle(values, window, seed, rank=1, epoch=0):
    """`rank` counts the shuffles up to this one."""
    key = _hash(_SHUFFLE, rank, seed, epoch, 0, 0)
    windows = chunks(values, window or len(values) or 1)
    return [value for number, part in enumerate(windows) for value in _permuted(part, _hash(number, key=key))]


def shard_order(shards, seed, epoch):
    return _permuted(shards, _hash(_SHARD_ORDER, 0, seed, epoch, 0, 0, 0))


def split_generator(seed, epoch, split):
    return random.Random(_hash(_SPLIT, 0, 0, epoch, seed, 0, 0, split))


def element_generator(seed, epoch, position):
    key = _hash(_hash(_ELEMENT, 1, epoch, seed, 0, 0), position, 0)

    class Words(np.random.bit_generator.ISeedSequence):
        def generate_state(self, count, dtype):
            return np.array([_hash(number, key=key) for number in range(count)], dtype)

    return np.random.Generator(np.random.PCG64(Words()))


# Mixing


def schedule(weights, block):
    """Yields each position of one block of a mix, with the member that fills it."""
    total, slots = sum(weights), range(len(weights))
    size = max(256, 2 * total // min(weights) + 1)

    def shares(position):
        counts = [position * weight // total for weight in weights]
        for slot in sorted(slots, key=lambda slot: -(position * weights[slot] % total))[: position - sum(counts)]:
            counts[slot] += 1
        return counts

    counts, quotas = shares(block * size), shares((block + 1) * size)
    for position in range(block * size, (block + 1) * size):
        lags = {s: (position + 1) * weights[s] - counts[s] * total for s in slots if counts[s] < quotas[s]}
        deadlines = {slot: Fraction(total - lag, weights[slot]) for slot, lag in lags.items() if lag > 0}
        chosen = min(deadlines, key=deadlines.get) if deadlines else max(lags, key=lags.get)
        counts[chosen] += 1
        yield position, chosen


def mix(lists, weights, stop):
    members = [list(reversed(values)) for values in lists]
    weights = [weight // math.gcd(*weights) for weight in weights]
    mixed = []
    while members:
        for _, slot in itertools.chain.from_iterable(schedule(weights, block) for block in itertools.count()):
            if not members[slot]:
                break
            mixed.append(members[slot].pop())
        if stop == "first":
            break
        del members[slot], weights[slot]
    return mixed


def windows(values, size, shift):
    return [values[start : start + size] for start in range(0, len(values) - size + 1, shift)]


def _uniform(key, position):
    return ((_scramble(key + (position + 1) * 0x9E3779B97F4A7C15 & _WORD) >> 12) + Fraction(1, 2)) / 2**52


def sample(values, weights, count, replace, seed, epoch):
    key = _hash(_SHUFFLE, 1, seed, epoch, 0, 0)
    if not replace:
        times = {at: -math.log(_uniform(key, at)) / weight for at, weight in enumerate(weights) if weight}
        return [values[at] for at in sorted(times, key=times.get)[:count]]
    tickets = [value for value, weight in zip(values, weights, strict=True) for _ in range(weight)]
    return [tickets[int(_uniform(key, position) * len(tickets))] for position in range(count)]


# Grouping. All but `padded` take the elements of one split.


def padded(rows):
    """The batch's values, row after row."""
    width = max(map(len, rows))
    return [value for row in rows for value in row + [0] * (width - len(row))]


def pack(examples, length, mode):
    examples = [example for example in examples if example]
    rows = []
    for segments in _end_to_end(examples, length) if mode == "concat" else _best_fit(examples, length):
        cells = [
            (token, number, position)
            for number, segment in enumerate(segments, 1)
            for position, token in enumerate(segment)
        ]
        cells += [(0, 0, 0)] * (length - len(cells))
        rows.append(dict(zip(("tokens", "segment_ids", "positions"), map(list, zip(*cells, strict=True)), strict=True)))
    return rows


def _end_to_end(examples, length):
    numbered = [(number, token) for number, example in enumerate(examples) for token in example]
    return [
        [[token for _, token in segment] for _, segment in itertools.groupby(row, lambda cell: cell[0])]
        for row in chunks(numbered, length)
    ]


def _best_fit(examples, length):
    def used(row):
        return sum(len(examples[number]) for number in row)

    rows = []
    for number in sorted(range(len(examples)), key=lambda number: -len(examples[number])):
        fitting = [row for row in rows if used(row) + len(examples[number]) <= length]
        if fitting:
            max(fitting, key=used).append(number)
        else:
            rows.append([number])
    return [[examples[number] for number in row] for row in sorted(map(sorted, rows))]


def by_key(values, key_of, size):
    """A batch leaves when its last member arrives."""
    batches = []
    for key in set(map(key_of, values)):
        batches += chunks([at for at, value in enumerate(values) if key_of(value) == key], size)
    return [[values[at] for at in batch] for batch in sorted(batches, key=max)]


def by_size(sizes, budget):
    """Filled from the largest down. A batch leaves in the order of its largest member."""
    batches = []
    for at in sorted(range(len(sizes)), key=lambda at: -sizes[at]):
        if batches and (len(batches[-1]) + 1) * sizes[batches[-1][0]] <= budget:
            batches[-1].append(at)
        else:
            batches.append([at])
    return [[sizes[at] for at in sorted(batch)] for batch in sorted(batches)]


def buckets(lengths, boundaries, sizes):
    """A batch leaves when its last member arrives."""
    batches = []
    for bucket, size in enumerate(sizes):
        arrivals = [at for at, length in enumerate(lengths) if sum(length >= edge for edge in boundaries) == bucket]
        batches += chunks(arrivals, size)
    return [[lengths[at] for at in batch] for batch in sorted(batches, key=max)]
