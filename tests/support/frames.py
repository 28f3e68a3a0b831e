"""Frames made and read in the test's own process."""

import os

from dataservice import linux, pickling
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.memory import MAX_FRAME_BYTES, Arena
from dataservice.dataset.primitives.addresses import Address
from dataservice.wire.messages import elements_of

ADDRESS = Address(1, 2, 3, 4, 5, 6)

_file = linux.memory_file("test-frames")
os.ftruncate(_file, MAX_FRAME_BYTES)


def new_writer():
    arena = Arena(_file, 0)
    return FrameWriter(arena, ADDRESS, 7, pickling.dumps), arena


def encode(elements):
    writer, arena = new_writer()
    for number, element in enumerate(elements):
        writer.add(element, 100 + number)
    writer.end_split()
    writer.finish()
    return Frame(bytearray(arena.view()))


def decode(frame):
    reader = elements_of(frame)
    return [reader[index] for index in range(len(frame))]
