"""Frames, the nests and tensors in them, the byte shuffle, and the link that carries them."""

import collections
import contextlib
import dataclasses
import os
import socket
import struct
import sys
import types

import numpy as np

from dataservice import linux
from dataservice._native.decode import FrameReader
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.link import Link, crc32c
from dataservice._native.memory import Arena, Buffer
from dataservice._native.planes import from_planes, to_planes
from dataservice.errors import ResourceExhausted, Unavailable
from dataservice.wire.compression import Compressor, expand_block
from fuzz.target import Target, exact_buffer, forbid_end

_HEADER_BYTES, _DATA_START = 96, 128
_PREFIX = struct.Struct("<IIQII")

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(slots=True)
class Point:
    x: object


class _Tensor:
    """Stands in for torch's, whose import alone would outlast the run. It refuses what torch refuses."""

    is_cpu, layout, requires_grad, is_quantized, is_nested, dtype = True, None, False, False, False, "torch.int16"

    def __init__(self, array):
        if array.dtype.kind not in "biufc":
            raise TypeError(f"torch has no {array.dtype}")
        self.numpy, self.view = lambda: array, array.view

    def resolve_conj(self):
        return self

    resolve_neg = resolve_conj


sys.modules["torch"] = types.SimpleNamespace(Tensor=_Tensor, from_numpy=_Tensor, strided=None)

# A number stands for each pickle, so nothing is ever unpickled.
_TYPES = [Pair, Point, *map(np.dtype, ["U2", "S3", ">i4", "m8", "M8[s]", "u1,f4", "O", "U0", "(2,)i4"]), int, 1j]
PLAIN = [
    {"id": 7, "text": "héllo", 3: None, (1, "a"): [True, 1.5, b"ab"], np.int8(3): np.datetime64(5, "s")},
    [np.arange(6, dtype="f2").reshape(2, 3), np.zeros((0, 4)), np.array(["ab"]), np.array([b"abc"])],
    (np.arange(3, dtype=">i4"), np.zeros(2, "u1,f4"), np.zeros(1, "m8")),
]
_SMALL = [*PLAIN, Pair(1, Point([Point("x")])), {"tensor": _Tensor(np.arange(4, dtype="i2")), "pickled": 1j}]
LARGE = [{"tokens": np.arange(300), "text": "words " * 180}, np.ones((2, 300), "f2")]
_VIEW = np.zeros((2, 4096), "f4")


def _encode(*splits):
    with open(linux.memory_file("fuzz"), "rb") as file:
        os.ftruncate(file.fileno(), 1 << 20)
        arena = Arena(file.fileno(), 0)
    writer = FrameWriter(arena, (1, 2, 3, 4, 5, 6), 7, lambda value: bytes([_TYPES.index(value)]))
    for elements in splits:
        for element in elements:
            writer.add(element, len(writer))
        writer.end_split()
    writer.finish(b"notes")
    return Frame(bytearray(arena.view()))


def _load_type(data):
    return _TYPES[sum(data) % len(_TYPES)]


def _decode(frame):
    reader = FrameReader(frame, bytes, _load_type)
    for at in range(len(frame)):
        _touch(reader[at])


def _touch(value):
    """Copies every array, since a view is made without reading it."""
    if isinstance(value, np.ndarray):
        value.tobytes()
    elif isinstance(value, dict | list | tuple):
        for part in value.values() if isinstance(value, dict) else value:
            _touch(part)


def _frame_seeds():
    mixed = _encode(_SMALL[:2], [], [*LARGE, *_SMALL[2:]])
    frames = [_encode([]), _encode(_SMALL), mixed, mixed.select(9, [3, 0, 2], b"", bytearray), _encode([_VIEW])]
    frames += [frame.compress(Compressor(always=True).compress_block, bytearray) for frame in frames[2:]]
    return [bytes(frame.data) for frame in frames]


def seal_frame(data):
    """Takes the index to be at the end, and as long as the counts say."""
    if len(data) < _DATA_START:
        return data
    frame = bytearray(data)
    splits, elements, blocks = struct.unpack_from("<III", frame, 64)
    if (index := len(frame) - 8 * splits - 24 * elements - 32 * blocks) >= 0:
        struct.pack_into("<QQ", frame, 80, index, len(frame))
        struct.pack_into("<I", frame, 8, crc32c(frame[index:], crc32c(frame[12:_HEADER_BYTES])))
    return bytes(frame)


def _parse_frame(data):
    frame = Frame(exact_buffer(data))
    assert len(frame.sizes) == 8 * frame.split_count
    assert frame.bounds((frame.first_split + frame.split_count - 1) % 2**64)[1] == len(frame)
    frame = frame.expand(expand_block, Buffer.allocate)
    selected = frame.select(0, list(range(len(frame)))[::-2], frame.notes, Buffer.allocate)
    _decode(frame)
    _decode(selected)


def _blocks_of(frame):
    data = bytes(frame.data)
    count, _, index = struct.unpack_from("<IIQ", data, 72)
    return [data[offset:][:size] for offset, size in struct.iter_unpack("<QQ16x", data[index:][: 32 * count])]


_ALL_TYPES = _encode(_SMALL)
_NEST_HEADER, _NEST_TYPES = bytes(_encode([0]).data)[:_DATA_START], _blocks_of(_ALL_TYPES)[1]


def _nest_seeds():
    """The tags of single elements, which number their types alike."""
    return [_blocks_of(_ALL_TYPES.select(0, [at], b"", bytearray))[0] for at in range(len(_SMALL))]


def _parse_nest(tags):
    """Puts a frame around the tags, so that they can change their length."""
    header, types = _NEST_HEADER, _NEST_TYPES
    blocks = [(_DATA_START + len(types), len(tags)), (_DATA_START, len(types)), (_DATA_START, 0)]
    index = b"".join(struct.pack("<QQQII", offset, size, size, 0, 1) for offset, size in blocks)
    index += struct.pack("<qQQQ", 0, len(tags), len(blocks), 1)
    frame = Frame(memory := exact_buffer(seal_frame(header + types + tags + index)))
    forbid_end(memory, len(index))  # the frame has its own copy, so this shows a read past the tags
    _decode(frame)


def _parse_planes(data):
    width, items = sum(data[:1]), exact_buffer(data[1:])
    planes, back = Buffer.allocate(len(items)), Buffer.allocate(len(items))
    to_planes(items, planes, width)
    from_planes(planes, back, width)
    assert memoryview(back) == items


def _link_seeds():
    seeds = []
    for messages in [(b"head", None)], [(b"", b"x"), (b"a", b"frame" * 9), (b"b", b"frame" * 8), (b"end", None)]:
        ours, theirs = socket.socketpair()
        with contextlib.closing(Link(ours)) as link, theirs:
            for message in messages:
                link.send(*message)
            seeds.append(theirs.recv(1 << 16))
    return seeds


def _seal_link(data):
    stream, at = bytearray(data), 0
    while at + _PREFIX.size <= len(stream):
        _, head_size, size, _, _ = _PREFIX.unpack_from(stream, at)
        head = at + _PREFIX.size
        struct.pack_into("<I", stream, head - 8, crc32c(stream[head : head + head_size]))
        struct.pack_into("<I", stream, head - 4, crc32c(stream[at : head - 4]))
        at = head + head_size + (size and size + 4)
        if size and at <= len(stream):
            struct.pack_into("<I", stream, at - 4, crc32c(stream[at - 4 - size : at - 4]))
    return bytes(stream)


def _allocate_payload(size):
    if size > 1 << 20:
        raise ResourceExhausted("the receiver has no room")
    return Buffer.allocate(size)


def _parse_link(data):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    with contextlib.closing(Link(ours)) as link:
        try:
            while True:
                link.receive(_allocate_payload)
        except Unavailable as error:
            if str(error) != "the connection closed":
                raise


TARGETS = {
    "frame": Target(_parse_frame, _frame_seeds, 4000, seal_frame),
    "nest": Target(_parse_nest, _nest_seeds, 6000, words=[bytes([tag]) for tag in range(24)]),
    "planes": Target(
        _parse_planes,
        lambda: [bytes([width]) + bytes(range(256)) * (width + 1) for width in (1, 2, 3, 4, 8)],
        300,
        refusals=(ValueError,),
    ),
    "link": Target(_parse_link, _link_seeds, 1000, _seal_link),
}
