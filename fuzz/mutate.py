"""Damages bytes, as a seeded generator decides."""

_EDGES = [0, 1, 2, 7, 63, 64, 65, 127, 128, 255, 256, 1023, 1024, 1025]
_EDGES += [(1 << bits) + step for bits in (15, 16, 31, 32, 56, 63, 64) for step in (-1, 0)]


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _place(rng, data):
    """Headers and indexes lie at the ends, and runs of zeros are mostly padding."""
    for _ in range(4):
        near = rng.randrange(min(len(data), 256))
        at = rng.choice([near, len(data) - 1 - near, rng.randrange(len(data)), rng.randrange(len(data))])
        if any(data[max(at - 8, 0) : at + 8]):
            break
    return at


def mutate(rng, original, others, words):
    data = bytearray(original)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 6])):
        data = data or bytearray(1)
        at, span, kind = _place(rng, data), rng.choice([1, 1, 2, 4, 8, 16, 64]), rng.randrange(14)
        if kind == 0:
            data[at] ^= 1 << rng.randrange(8)
        elif kind == 1:
            data[at] = rng.randrange(rng.choice([17, 256]))
        elif kind < 6:
            width = rng.choice([1, 1, 2, 4, 8])
            at -= at % width * rng.randrange(2)
            field = data[at : at + width]
            number = rng.choice(_EDGES) if kind < 4 else int.from_bytes(field, "little") + rng.choice([-8, -1, 1, 8])
            data[at : at + width] = (number % 256 ** len(field)).to_bytes(len(field), "little")
        elif kind == 6:
            data[at : at + 1] = _varint(rng.choice(_EDGES))
        elif kind == 7:
            del data[at : at + span]
        elif kind == 8:
            del data[at:]
        elif kind == 9:
            data[at:at] = data[at : at + span] * rng.choice([1, 1, 2, 70])
        else:
            other = rng.choice(others) or b"\0"
            piece = rng.choice(words) if words and kind > 10 else other[_place(rng, other) :][:span]
            data[at : at + rng.choice([0, 1, len(piece), len(piece)])] = piece
    return bytes(data)
