"""The file of one stored split, version 1. Integers are little-endian.

    head      magic, version, CRC32C of the file's name and of all else up to the origins, and three counts
    notes     JSON
    table     for each block: its first element, offset, sizes, CRC32C and codec. The origins are block 0
    blocks    the origins as int64, then frames of version 1 that each hold one element or about 8 KiB

Each block is checked and compressed by itself, so one element costs two small reads.
"""

import bisect
import collections
import json
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import lz4.block
import numpy as np

from dataservice._native.decode import FrameReader
from dataservice._native.encode import FrameWriter
from dataservice._native.frame import Frame
from dataservice._native.link import crc32c
from dataservice._native.memory import Arena, Buffer
from dataservice._native.planes import from_planes, to_planes
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.snapshot.leaves import Leaves, is_pickle
from dataservice.errors import DataLoss, FailedPrecondition

FORMAT = 1

_MAGIC = b"DSSN"
_START = struct.Struct("<4sII")
_COUNTS = struct.Struct("<III")
_HEAD_BYTES = _START.size + _COUNTS.size
_ROW = struct.Struct("<QQQQII")
_PLAIN = 0  # any other codec is LZ4, after a byte shuffle of items of that width

_BLOCK_BYTES = 8192
_FIRST_READ = 2048
_MAX_LZ4_BYTES = 2_113_929_216
_MAX_EXPANSION = 256
_SAMPLE_BYTES = 1 << 15
_WORTHWHILE = 0.75  # a smaller gain is not worth undoing in every epoch


def newer_format(path: str, version: object) -> FailedPrecondition:
    return FailedPrecondition(f"{path} has format {version}, and this release reads {FORMAT}. Upgrade dataservice")


def _compress(data: memoryview, width: int) -> bytes:
    planes: Buffer | memoryview = data
    if width > 1:
        planes = Buffer.allocate(len(data))
        to_planes(data, planes, width)
    packed: bytes = lz4.block.compress(planes, store_size=False)
    return packed


def _pack(data: memoryview, width: int) -> tuple[int, bytes]:
    if 0 < len(data) <= _MAX_LZ4_BYTES:
        sample = data[max(0, len(data) - _SAMPLE_BYTES) // 128 * 64 :][:_SAMPLE_BYTES]
        size, codec, packed = min((len(tried := _compress(sample, one)), one, tried) for one in {1, width})
        if size <= _WORTHWHILE * len(sample):
            return codec, packed if len(sample) == len(data) else _compress(data, codec)
    return _PLAIN, bytes(data)


def _commonest_width(frame: Frame) -> int:
    weights: collections.Counter[int] = collections.Counter()
    frame.compress(lambda data, width: weights.update({width: len(data)}), Buffer.allocate)
    return weights.most_common(1)[0][0]


class SplitWriter:
    """A stage's sink. A failure leaves a hole, since its cause may be gone by the next run."""

    def __init__(self, leaves: Leaves) -> None:
        self._leaves = leaves
        self.origins: list[int] = []
        self.failures: dict[int, Failure] = {}
        self._blocks: list[tuple[int, int, int, bytes]] = []
        self._frame: FrameWriter | None = None
        self._arena: Arena | None = None
        self._pickled = False

    def __len__(self) -> int:
        return len(self.origins)

    def add(self, element: Any, origin: int) -> None:
        if type(element) is Failure:
            self.failures[len(self)] = element
            element = None
        if self._arena is None:
            self._arena = Arena()
        if self._frame is None:
            self._frame = FrameWriter(self._arena, Address(), 0, self._dumps)
        self._frame.add(element, 0)
        self.origins.append(origin)
        if self._frame.size >= _BLOCK_BYTES:
            self.end_split()

    def _dumps(self, value: Any) -> bytes:
        data = self._leaves.dumps(value)
        self._pickled |= is_pickle(data)
        return data

    def end_split(self) -> None:
        frame = self._frame
        self._frame = None
        if frame is not None and self._arena is not None and len(frame):
            frame.end_split()
            frame.finish()
            data = self._arena.view()
            self._blocks.append((len(self) - len(frame), len(data), *_pack(data, _commonest_width(Frame(data)))))

    def close(self) -> None:
        self._arena = None

    def chunks(self, name: str, skips: Sequence[Any] = ()) -> list[bytes]:
        """The file. Whoever sets `origins` and adds nothing stores only those."""
        origins = memoryview(np.array(self.origins, "<i8").tobytes())
        blocks = [(0, len(origins), *_pack(origins, 8)), *self._blocks]
        given = {"holes": sorted(self.failures), "skips": skips, "pickled": self._pickled}
        notes = json.dumps({key: value for key, value in given.items() if value}).encode()
        index = [_COUNTS.pack(len(self), len(blocks), len(notes)), notes]
        offset = _HEAD_BYTES + len(notes) + len(blocks) * _ROW.size
        for first, size, codec, stored in blocks:
            index.append(_ROW.pack(first, offset, len(stored), size, crc32c(stored), codec))
            offset += len(stored)
        checked = b"".join(index)
        start = _START.pack(_MAGIC, FORMAT, crc32c(checked, crc32c(name.encode())))
        return [start + checked, *(block[3] for block in blocks)]


class SplitFile:
    """Raises DataLoss, with the path, at whatever is not as it was written. `read(size, offset)` gives its bytes."""

    def __init__(self, read: Callable[[int, int], Any], size: int, path: str, name: str, leaves: Leaves) -> None:
        self._read = read
        self._size = size
        self.path = path
        self._leaves = leaves
        head = bytes(read(min(size, _FIRST_READ), 0))
        self._require(len(head) >= _HEAD_BYTES and head.startswith(_MAGIC), "it does not start like a stored split")
        _, version, checksum = _START.unpack_from(head)
        counts: tuple[int, int, int] = _COUNTS.unpack_from(head, _START.size)
        self.count, self._blocks, notes_bytes = counts
        self._table = _HEAD_BYTES + notes_bytes
        end = self._table + self._blocks * _ROW.size
        self._require(end <= size and self._blocks > 0, "it is cut short")
        self._index = head[:end] if end <= len(head) else bytes(read(end, 0))
        sound = crc32c(self._index[_START.size :], crc32c(name.encode())) == checksum
        self._require(sound, "its index has a wrong checksum, or it belongs elsewhere")
        self._require(version == FORMAT, "it has another format than its snapshot")
        self._require(sum(self._row(self._blocks - 1)[1:3]) == size, "its length is not the one in its index")
        notes = self._notes() if notes_bytes > len("{}") else {}
        self.holes: list[int] = notes.get("holes", [])
        self.skips: list[Any] = notes.get("skips", [])
        self.pickled: bool = notes.get("pickled", False)
        self._held: tuple[range, FrameReader] | None = None

    def _require(self, sound: bool, fault: str) -> None:
        if not sound:
            raise DataLoss(f"{self.path} is damaged: {fault}")

    def _notes(self) -> Any:
        try:
            notes = json.loads(self._index[_HEAD_BYTES : self._table])
            sound = all(type(hole) is int for hole in notes.get("holes", []))
            sound &= all(len(skip) == 5 for skip in notes.get("skips", []))
        except (AttributeError, RecursionError, TypeError, ValueError):
            sound = False
        self._require(sound, "its notes cannot be read")
        return notes

    def _row(self, block: int) -> tuple[int, ...]:
        return _ROW.unpack_from(self._index, self._table + block * _ROW.size)

    def _stored(self, block: int) -> Any:
        _, offset, stored_size, _, checksum, _ = self._row(block)
        self._require(offset + stored_size <= self._size, "it is cut short")
        stored = self._read(stored_size, offset)
        self._require(crc32c(stored) == checksum, f"block {block} has a wrong checksum")
        return stored

    def _block(self, block: int) -> memoryview:
        data = self._stored(block)
        (_, _, stored_size, size, _, codec) = self._row(block)
        if codec != _PLAIN:
            self._require(0 < size <= min(stored_size * _MAX_EXPANSION, _MAX_LZ4_BYTES), "a block claims a wrong size")
            try:
                data = lz4.block.decompress(data, uncompressed_size=size, return_bytearray=True)
            except lz4.block.LZ4BlockError as error:
                self._require(False, str(error))
        if codec > 1:
            planes = data
            data = Buffer.allocate(len(data))
            from_planes(planes, data, codec)
        return memoryview(data)

    def verify(self) -> None:
        for block in range(self._blocks):
            self._stored(block)

    def origins(self) -> list[int]:
        data = self._block(0)
        self._require(len(data) == 8 * self.count, "it does not have an origin for each element")
        return list(np.frombuffer(data, "<i8").tolist())

    def __getitem__(self, offset: int) -> Any:
        if self._held is not None and offset in self._held[0]:
            return self._held[1][offset - self._held[0].start]
        block = bisect.bisect_right(range(self._blocks), offset, 1, key=lambda block: self._row(block)[0]) - 1
        first = self._row(block)[0]
        data = self._block(block)
        stop = self._row(block + 1)[0] if block + 1 < self._blocks else self.count
        # Arrays are views of a writable frame, which therefore serves once.
        frame = Frame(data if stop - first == 1 else data.toreadonly())
        self._require(first <= offset < stop == first + len(frame), "a block does not hold what its index says")
        reader = FrameReader(frame, self._leaves.loads, self._leaves.loads)
        self._held = (range(first, stop), reader) if len(frame) > 1 else None
        return reader[offset - first]

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(self.count))
