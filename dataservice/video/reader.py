"""Decodes chosen frames of a video by its index.

The index groups the wanted frames into runs of packets, each of which begins at a keyframe. For each run the reader
seeks, and then finds its place by comparing packets with the index, since a seek alone is not exact in many formats.
Every packet is decoded under its number, so a frame tells which packet it came from. Frames that are not wanted, and
that no other frame refers to, are not decoded at all.

A file may call a packet a keyframe although decoding cannot begin there. A run that lacks a frame is therefore tried
again from earlier keyframes, with nothing skipped. A wrong or a nearby frame is never returned.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import ResourceExhausted
from dataservice.sources import media_container
from dataservice.sources.media_file import MediaFile
from dataservice.video import codec
from dataservice.video.index import NO_FRAME, NO_TIME, Run, VideoIndex
from dataservice.video.pixels import Converter

MAX_BYTES = 8 << 30
"""Of the frames of one call, before any transform."""

# FFmpeg decodes some frames when it opens a file, to learn what the index already holds.
_WITHOUT_PROBING = {"skip_frame": "all", "probesize": "32", "analyzeduration": "1", "fpsprobesize": "0"}
_DESCRIBED_BY_HEADER = (b"ftyp", b"\x1a\x45\xdf\xa3")  # MP4 and Matroska
_CAN_SKIP_FRAMES = frozenset({"h264", "hevc"})
_KEYS_BACK_TO_SEEK = (0, 1, 3)
_KEYS_BACK_TO_RETRY = (1, 4, 16, 256)
_MAX_UNKNOWN_PACKETS = 4
"""After a seek in an MPEG stream, the first packets may be fragments."""


class _BadRun(Exception):
    """Decoding from this keyframe did not give the wanted frames."""

    def __init__(self, problem: str, is_damage: bool) -> None:
        super().__init__(problem)
        self.is_damage = is_damage


def read_frames(file: MediaFile, index: VideoIndex, frames: Sequence[int]) -> NDArray[np.uint8]:
    """An array of (frames, height, width, 3). `frames` are valid indices from 0, in any order and with any repeats."""
    height, width, channels = index.shape
    if len(frames) * height * width * channels > MAX_BYTES:
        raise ResourceExhausted(
            f"{len(frames):,} frames of {file.name} would take more than {MAX_BYTES >> 30} GiB, which is the limit "
            "for one call. Ask for fewer at a time"
        )
    out = np.empty((len(frames), height, width, channels), np.uint8)
    places = {frame: place for place, frame in enumerate(frames)}
    targets = {frame: out[place] for frame, place in places.items()}
    for run in _Pass(file, index, targets).decode_all(index.runs(list(places))):
        _retry(file, index, targets, run)
    for place, frame in enumerate(frames):
        if places[frame] != place:
            out[place] = targets[frame]
    return out


def _retry(file: MediaFile, index: VideoIndex, targets: dict[int, NDArray[np.uint8]], run: Run) -> None:
    problem = ""
    for first in dict.fromkeys(index.key_before(run.first, back) for back in (0, *_KEYS_BACK_TO_RETRY)):
        try:
            _Pass(file, index, targets).decode_carefully(run._replace(first=first))
            return
        except _BadRun as failure:
            problem = str(failure)
            if failure.is_damage and first < run.first:
                break
    raise file.damaged(f"frames {min(run.frames)} to {max(run.frames)} cannot be decoded, because {problem}")


class _Pass:
    """One opening of the file. It writes each wanted frame into its array in `targets`."""

    def __init__(self, file: MediaFile, index: VideoIndex, targets: dict[int, NDArray[np.uint8]]) -> None:
        self._file = file
        self._index = index
        self._targets = targets
        self._converter = Converter(index.header)

    def decode_all(self, runs: list[Run]) -> list[Run]:
        """The fast way. Returns the runs for which it failed."""
        head = self._file.read(0, 8)
        options = _WITHOUT_PROBING if any(mark in head for mark in _DESCRIBED_BY_HEADER) else None
        failed = []
        with media_container.opened(self._file, options) as container:
            stream = self._stream_of(container)
            may_skip = stream.codec_context.codec.canonical_name in _CAN_SKIP_FRAMES
            for number, run in enumerate(runs):
                try:
                    is_at_start = number == 0 and run.first == self._index.keys[0]
                    packets = self._from_start(container, stream) if is_at_start else self._seek(container, stream, run)
                    self._decode(stream.codec_context, packets, run, may_skip)
                except _BadRun:
                    failed.append(run)
        return failed

    def decode_carefully(self, run: Run) -> None:
        """Reads the packets from the file's start, so that no seek is needed, and skips no frame of the run."""
        with media_container.opened(self._file) as container:
            stream = self._stream_of(container)
            self._decode(stream.codec_context, self._from_start(container, stream), run, may_skip=False)

    def _stream_of(self, container: Any) -> Any:
        stream = media_container.main_stream(container, "video", self._file)
        header = self._index.header
        decoder = codec.decoder_of(stream)
        if header.x264_build >= 0:
            decoder.options["x264_build"] = str(header.x264_build)
        return stream

    def _from_start(self, container: Any, stream: Any) -> Iterator[tuple[int, Any]]:
        return enumerate(media_container.packets_of(container, stream))

    def _seek(self, container: Any, stream: Any, run: Run) -> Iterator[tuple[int, Any]]:
        """The packets with their numbers, from the run's first or from an earlier one."""
        for back in _KEYS_BACK_TO_SEEK:
            time = int(self._index.packets["time"][self._index.key_before(run.first, back)])
            if time == NO_TIME:
                break
            try:
                container.seek(time, stream=stream)
                packets = media_container.packets_of(container, stream)
                for packet in itertools.islice(packets, _MAX_UNKNOWN_PACKETS):
                    number = self._number_of(packet)
                    if number is not None and number <= run.first:
                        return enumerate(itertools.chain([packet], packets), number)
            except media_container.library().FFmpegError:
                break
        raise _BadRun("the file does not allow a seek", is_damage=False)

    def _number_of(self, packet: Any) -> int | None:
        table = self._index.packets
        found = np.flatnonzero(table["offset"] == codec.offset_of(packet))
        found = found[self._index.sizes[found] == packet.size]
        if len(found) > 1:  # an edit list may show a packet twice
            found = found[table["time"][found] == codec.time_of(packet)]
        return int(found[0]) if len(found) == 1 else None

    def _decode(self, decoder: Any, packets: Iterator[tuple[int, Any]], run: Run, may_skip: bool) -> None:
        missing = set(run.frames)
        frame_of_packet = self._index.packets["frame"]
        key_frame = int(frame_of_packet[run.first])
        previous = NO_FRAME
        try:
            for picture in self._pictures(decoder, packets, run, may_skip):
                number = NO_FRAME if picture.pts is None else int(frame_of_packet[picture.pts])
                if number < max(key_frame, 0) and number not in missing:
                    continue  # is shown before the keyframe, and so may refer to frames that were not decoded
                if picture.is_corrupt:
                    raise _BadRun(f"the data of frame {number} is invalid", is_damage=True)
                if number <= previous:
                    raise _BadRun("the timestamps contradict the order of the frames", is_damage=True)
                previous = number
                if number in missing:
                    self._converter.write(picture, self._targets[number])
                    missing.remove(number)
        except media_container.library().FFmpegError as error:
            raise _BadRun(f"FFmpeg reports: {error.strerror}", is_damage=True) from None
        if missing:
            raise _BadRun(f"the decoder gives no frame {min(missing)}", is_damage=False)

    def _pictures(self, decoder: Any, packets: Iterator[tuple[int, Any]], run: Run, may_skip: bool) -> Iterator[Any]:
        wanted = set(self._index.packet_of_frame[run.frames].tolist())
        decoder.flush_buffers()
        decoder.reorder_depth = self._index.header.reorder_depth
        for number, packet in packets:
            if number < run.first:
                continue
            if packet.size != self._index.sizes[number]:
                raise _BadRun("its packets are not those of its index", is_damage=True)
            if may_skip:
                decoder.skip_frame = "DEFAULT" if number in wanted else "NONREF"
            yield from codec.decode_numbered(decoder, packet, number)
            if number == run.last:
                break
        yield from decoder.decode(None)
