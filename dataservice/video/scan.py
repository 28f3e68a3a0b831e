"""Builds the index of a video.

Usually the packets' timestamps tell the order of the frames, and only the first frame is decoded. Some files have no
such timestamps, or have packets that give no frame. Those are decoded once from end to end, and the index notes which
packet gave which frame.
"""

import array
import itertools
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import ResourceExhausted
from dataservice.sources import media_container
from dataservice.sources.media_file import MediaFile
from dataservice.video import codec
from dataservice.video.index import KEY_BIT, NO_FRAME, NO_TIME, PACKET, Header, VideoIndex

MAX_PACKETS = 1 << 24
"""More than three days at 60 frames a second."""

_ONE_FRAME_A_PACKET = frozenset({"av1", "ffv1", "h264", "hevc", "vp8", "vp9"})
_TIMED_FORMATS = frozenset({"flv", "ivf", "matroska", "mov", "mpegts"})
_VP8_SHOWN_BIT = 0x10
_INTRA_PICTURE = 1
_X264_BUILD = re.compile(rb"x264 - core (\d{1,6})")
_USUAL_RATE = 25
"""What FFmpeg assumes of a stream that tells none."""


def scan(file: MediaFile) -> VideoIndex:
    with media_container.opened(file) as container:
        stream = media_container.main_stream(container, "video", file)
        _check_pixels(stream.codec_context, file)
        decoder = codec.decoder_of(stream)
        packets = _Packets(file, stream)
        first_frame = None
        for packet in packets.read(container):
            if first_frame is None:
                first_frame = next(iter(decoder.decode(packet)), None)
        if first_frame is None:
            first_frame = next(iter(decoder.decode(None)), None)
        if first_frame is None:
            raise file.damaged("no frame of its video can be decoded")
        _check_pixels(first_frame, file)
        may_trust_times = _has_timed_frames(container, decoder, first_frame)
        reorder_depth = decoder.reorder_depth
        orientation = _orientation(first_frame)
        time_base = stream.time_base
        frame_seconds = 1 / Fraction(stream.guessed_rate or _USUAL_RATE)

    table = packets.table()
    order = packets.order_by_time(table, reorder_depth) if may_trust_times else None
    if order is None:
        order, reorder_depth = _order_by_decoding(file, table)
    table["frame"][order] = np.arange(len(order))
    last_duration = packets.last_duration or max(1, round(frame_seconds / time_base))
    size = (first_frame.width, first_frame.height)
    timing = (time_base.numerator, time_base.denominator, last_duration)
    return VideoIndex(Header(*size, *orientation, reorder_depth, *timing, packets.x264_build), table)


class _Packets:
    """Notes what the index needs of each packet."""

    def __init__(self, file: MediaFile, stream: Any) -> None:
        self._file = file
        self._stream = stream
        self._is_vp8 = stream.codec_context.codec.canonical_name == "vp8"
        self._rows = array.array("q")
        self._hidden: list[int] = []
        self._lacks_times = False
        self._latest_time = NO_TIME
        self.last_duration = 0
        self.x264_build = -1

    def read(self, container: Any) -> Iterator[Any]:
        """Yields the packets from the first keyframe on, since nothing before it can be decoded."""
        has_begun = False
        for number, packet in enumerate(media_container.packets_of(container, self._stream)):
            if number >= MAX_PACKETS:
                raise ResourceExhausted(f"{self._file.name} has more than {MAX_PACKETS:,} frames. Cut it into parts")
            if packet.is_corrupt and media_container.is_mp4(container):
                raise self._file.truncated("it ends within a frame")
            self._note(number, packet)
            has_begun = has_begun or packet.is_keyframe
            if has_begun:
                yield packet

    def _note(self, number: int, packet: Any) -> None:
        time = codec.time_of(packet)
        self._rows.extend((time, codec.offset_of(packet), packet.size | (KEY_BIT if packet.is_keyframe else 0)))
        if number == 0 and (found := _X264_BUILD.search(bytes(packet))):
            self.x264_build = int(found[1])
        if packet.pts is None:
            self._lacks_times = True
        if packet.is_discard or (self._is_vp8 and not memoryview(packet)[0] & _VP8_SHOWN_BIT):
            self._hidden.append(number)
        elif time >= self._latest_time:
            self._latest_time = time
            self.last_duration = packet.duration or 0

    def table(self) -> NDArray[np.void]:
        rows = np.frombuffer(self._rows, np.int64).reshape(-1, 3)
        table = np.empty(len(rows), PACKET)
        table["time"], table["offset"], table["size_and_key"] = rows.T
        table["frame"] = NO_FRAME
        return table

    def order_by_time(self, table: NDArray[np.void], reorder_depth: int) -> NDArray[np.int64] | None:
        """The packet of each frame, or None if the timestamps cannot be relied on."""
        shown = np.delete(np.arange(len(table)), self._hidden)
        if self._lacks_times or not len(shown):
            return None
        times = table["time"][shown]
        order: NDArray[np.int64] = shown[np.argsort(times, kind="stable")]
        first_key = _first_key(table)
        was_cut_within_a_group = shown[0] < first_key or times.min() < table["time"][first_key]
        has_equal_times = bool((np.diff(table["time"][order]) == 0).any())
        # A raw stream that was copied into a container has its timestamps in the order of the packets.
        hides_reordering = reorder_depth > 0 and bool((order == shown).all())
        # Timestamps that start again, as in joined files, move frames further than a decoder can.
        jumps_back = bool((np.arange(len(order)) - shown.searchsorted(order)).max() > codec.MAX_FRAMES_MOVED)
        if was_cut_within_a_group or has_equal_times or hides_reordering or jumps_back:
            return None
        return order


def _has_timed_frames(container: Any, decoder: Any, first_frame: Any) -> bool:
    """Whether each packet of such a stream is one frame, with the time at which it is shown."""
    if decoder.codec.intra_only and decoder.codec.canonical_name != "gif":
        return True
    if decoder.codec.canonical_name == "h264" and first_frame.interlaced_frame:
        return False  # each field may have a packet of its own
    is_timed = container.format.name.partition(",")[0] in _TIMED_FORMATS
    return is_timed and decoder.codec.canonical_name in _ONE_FRAME_A_PACKET


def _order_by_decoding(file: MediaFile, table: NDArray[np.void]) -> tuple[NDArray[np.int64], int]:
    """The packet of each frame, and the depth of reordering that the decoder met.

    Also takes the mark of a keyframe from packets that give none, such as the placeholders that Xvid writes.
    """
    order: list[int] = []
    is_key = np.zeros(len(table), bool)
    with media_container.opened(file) as container:
        stream = media_container.main_stream(container, "video", file)
        decoder = codec.decoder_of(stream)
        for frame in _numbered_frames(decoder, media_container.packets_of(container, stream)):
            order.append(frame.pts)
            if frame.pts is not None:
                is_key[frame.pts] = frame.key_frame or frame.pict_type == _INTRA_PICTURE
        reorder_depth = decoder.reorder_depth
    if not order or None in order or len(set(order)) < len(order):
        raise file.damaged("its frames cannot be matched with its packets. Encode it again")
    is_key[_first_key(table)] = True
    table["size_and_key"][~is_key] &= KEY_BIT - 1
    return np.array(order, np.int64), reorder_depth


def _numbered_frames(decoder: Any, packets: Iterator[Any]) -> Iterator[Any]:
    for number, packet in itertools.dropwhile(lambda pair: not pair[1].is_keyframe, enumerate(packets)):
        yield from codec.decode_numbered(decoder, packet, number)
    yield from decoder.decode(None)


def _first_key(table: NDArray[np.void]) -> int:
    return int(np.argmax(table["size_and_key"] >= KEY_BIT))


def _check_pixels(picture: Any, file: MediaFile) -> None:
    if picture.width * picture.height > media_container.MAX_PIXELS:
        raise ResourceExhausted(
            f"{file.name} has frames of {picture.width} x {picture.height} pixels, "
            f"and the limit is {media_container.MAX_PIXELS:,} pixels"
        )


def _orientation(frame: Any) -> tuple[bool, bool, bool]:
    """The three fields of the header, from the matrix that maps a stored (x, y) to (ax + cy, bx + dy)."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return True, b < 0, c < 0
    return False, d < 0, a < 0
