"""Decides for each tensor whether LZ4 pays, and with or without the byte shuffle."""

import time
from collections.abc import Callable
from typing import Any

import lz4.block

from dataservice._native.frame import Frame
from dataservice._native.memory import Buffer
from dataservice._native.planes import from_planes, to_planes
from dataservice.errors import DataLoss

LZ4 = 1
SHUFFLED_LZ4 = 2

_MIN_BYTES = 1024
_MAX_BYTES = 2_113_929_216  # of one LZ4 block
_SAMPLE_PIECES = 4
_PIECE_BYTES = 4096
_WORTHWHILE = 0.9
_FASTEST_CODEC = 3e9  # bytes a second: on a faster link, even sampling would be wasted
_REMEMBERED_BYTES = 32 << 20
_REST_FACTOR = 100  # so sampling in vain takes about 1% of the time
_LONGEST_REST_SECONDS = 0.1
_BRIEF_SECONDS = 0.005  # a shorter backlog may only mean that the processors are busy


def _compress(codec: int, data: memoryview | bytes, width: int) -> bytes:
    planes: Buffer | memoryview | bytes = data
    if codec == SHUFFLED_LZ4:
        planes = Buffer.allocate(len(data))
        to_planes(data, planes, width)
    packed: bytes = lz4.block.compress(planes, store_size=False)
    return packed


def expand_block(codec: int, data: memoryview, width: int, target: memoryview) -> None:
    if codec not in (LZ4, SHUFFLED_LZ4) or not 0 < len(target) <= _MAX_BYTES:
        raise DataLoss(f"damaged frame: a block of {len(target)} bytes has codec {codec}")
    try:
        plain = lz4.block.decompress(data, uncompressed_size=len(target))
    except lz4.block.LZ4BlockError as error:
        raise DataLoss(f"damaged frame: {error}") from None
    if len(plain) != len(target):
        raise DataLoss("damaged frame: a block is shorter than it claims")
    if codec == SHUFFLED_LZ4:
        from_planes(plain, target, width)
    else:
        target[:] = plain


def _sample(data: memoryview) -> memoryview | bytes:
    if len(data) <= _SAMPLE_PIECES * _PIECE_BYTES:
        return data
    stride = len(data) // _SAMPLE_PIECES // 16 * 16  # pieces start at an item's first byte
    return b"".join(data[start : start + _PIECE_BYTES] for start in range(0, stride * _SAMPLE_PIECES, stride))


class Compressor:
    """For one connection. With `always`, whatever shrinks is compressed; otherwise what arrives sooner so."""

    def __init__(self, always: bool) -> None:
        self._always = always
        self._sent_bytes = 0.0
        self._sent_seconds = 0.0
        self._rest_seconds = self._free_seconds_per_byte = 0.0

    def pack(self, frame: Frame, allocate: Callable[[int], Any], unsent: int) -> Frame:
        """While the link works off its `unsent` bytes, compressing delays nothing."""
        if not self.may_pay:
            return frame
        self._free_seconds_per_byte = max(0.0, unsent * self._seconds_per_byte - _BRIEF_SECONDS) / len(frame.data)
        started = time.thread_time()
        packed = frame.compress(self.compress_block, allocate)
        if packed is frame:
            self._rest_seconds = min(_REST_FACTOR * (time.thread_time() - started), _LONGEST_REST_SECONDS)
        return packed

    def observe_send(self, size: int, seconds: float) -> None:
        """A send takes long only once the link is what holds it up, which is when compression can help."""
        kept = _REMEMBERED_BYTES / (_REMEMBERED_BYTES + size)
        self._sent_bytes = self._sent_bytes * kept + size
        self._sent_seconds = self._sent_seconds * kept + seconds
        self._rest_seconds -= seconds

    @property
    def _seconds_per_byte(self) -> float:
        return self._sent_seconds / self._sent_bytes if self._sent_bytes else 0.0

    @property
    def may_pay(self) -> bool:
        return self._always or (self._rest_seconds <= 0 and self._seconds_per_byte > 1 / _FASTEST_CODEC)

    def compress_block(self, data: memoryview, width: int) -> tuple[int, bytes] | None:
        if not _MIN_BYTES <= len(data) <= _MAX_BYTES:
            return None
        sample = _sample(data)
        trials = []
        for codec in (LZ4, SHUFFLED_LZ4) if width > 1 else (LZ4,):
            started = time.thread_time()  # a wait for a core or for the GIL says nothing of the codec
            packed = _compress(codec, sample, width)
            trials.append((len(packed), codec, time.thread_time() - started, packed))
        size, codec, seconds, packed = min(trials)
        saved_seconds = (len(sample) - size) * self._seconds_per_byte + len(sample) * self._free_seconds_per_byte
        if size > _WORTHWHILE * len(sample) or not (self._always or saved_seconds > seconds):
            return None
        if sample is not data:
            packed = _compress(codec, data, width)
        return (codec, packed) if len(packed) < len(data) else None
