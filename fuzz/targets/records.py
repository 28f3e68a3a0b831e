"""TFRecord's framing, Example and SequenceExample, and the loops that cut blocks into records."""

import struct

import numpy as np
from support import record_files

from dataservice._native import example, routing, rows, tfrecord
from fuzz.target import Target, exact_buffer, exact_bytes


def examples():
    features = {"label": np.array([3, -1, 300]), "wéight": np.array([0.5, 2], "f4"), "words": [b"a", b""]}
    lists = {"steps": [np.array([1]), np.array([1.5], "f4"), [b"step"]]}
    messages = [record_files.example(features, lists, packed) for packed in (True, False)]
    return [*messages, *(record_files.example({name: values}) for name, values in features.items())]


def seal_tfrecord(data):
    stream, at = bytearray(data), 0
    while at + 12 <= len(stream):
        (size,) = struct.unpack_from("<Q", stream, at)
        if at + 16 + size > len(stream):  # a length's checksum is made as that of a payload is
            stream[at : at + 12] = record_files.tfrecord([stream[at : at + 8]])[12:]
            break
        stream[at : at + 16 + size] = record_files.tfrecord([stream[at + 12 : at + 12 + size]])
        at += 16 + size
    return bytes(stream)


def tfrecord_seeds():
    return [record_files.tfrecord(examples()), record_files.tfrecord([b""])]


def _parse_tfrecord(data):
    block = exact_bytes(data)
    spans = tfrecord.cut(block)
    assert (tfrecord.find_header(block) == 0) == bool(len(spans))
    for record in rows.byte_runs(block, spans, 0) or [block]:
        tfrecord.payload(exact_bytes(record))


def _integers(data, count):
    """So many int64 arrays of one length. Narrow numbers are plausible, and stay within what callers can pass."""
    numbers = np.frombuffer(data[: len(data) // (2 * count) * 2 * count], "<i2").astype(np.int64)
    return [np.frombuffer(exact_buffer(part.tobytes()), np.int64) for part in numbers.reshape(-1, count).T]


def _parse_rows(data):
    starts, sizes = _integers(data, 2)
    rows.byte_runs(exact_bytes(data), np.stack([starts, starts + sizes], 1), len(data) % 3)
    if len(data) % 2:
        rows.segment_marks(64, starts, sizes, sizes)
    else:
        rows.array_runs(np.arange(64), starts)


class _Content(list):
    origin = list.__getitem__


def _parse_routing(data):
    starts, positions = _integers(data, 2)
    assert sum(len(places) for _, places in routing.groups(positions)) == len(positions)
    numbers, indices, _ = routing.find(starts, positions)
    assert (starts[numbers] + indices == positions).all()
    picks = routing.Picks([_Content(range(40))] * 4, numbers, indices)
    assert picks.origins().tolist() == list(picks)


def _pairs():
    data = np.array([(0, 5), (5, 20), (25, 0), (40, 24)], "<i2").tobytes()
    return [data, data + b"\0"]


TARGETS = {
    "tfrecord": Target(_parse_tfrecord, tfrecord_seeds, 1000, seal_tfrecord, refusals=(ValueError,)),
    "example": Target(
        lambda data: example.parse(exact_bytes(data)),
        examples,
        6000,
        words=[b"\x0a", b"\x12", b"\x1a", b"\x08", b"\x0d", b"\x80", b"\x1a\x00", b"\x12\x00"],
        refusals=(ValueError,),
    ),
    "rows": Target(_parse_rows, _pairs, 500, refusals=(ValueError,)),
    "routing": Target(_parse_routing, _pairs, 500, refusals=(IndexError,)),
}
