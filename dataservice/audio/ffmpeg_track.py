"""Reads MP3, M4A, WebM and the sound of videos with FFmpeg, through PyAV.

A position is a count of decoded samples. Timestamps would not do, since Matroska rounds them and MP3 has none. For the
common codecs a packet's number of samples is known without decoding it. The packets before a span are then only
counted, up to a short stretch that the decoder needs to reach its proper state.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataservice.audio.track import END, Samples, check_size
from dataservice.sources import media_container
from dataservice.sources.media_file import MediaFile

_EQUAL_PACKETS = frozenset({"aac", "ac3", "eac3", "mp2", "mp3"})
"""The codecs whose packets all hold the same number of samples."""
_WARM_UP_PACKETS = 32
"""An MP3 packet may take its bits from the packets before it, and Opus predicts from earlier sound."""

_OPUS_FRAME_SAMPLES = (480, 960, 1920, 2880) * 3 + (480, 960) * 2 + (120, 240, 480, 960) * 4
"""At 48 kHz, for each configuration of RFC 6716, section 3.1."""
_ID3_HEADER_BYTES = 10
_MP3_TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_MP3_SYNC_BYTE = 0xFF


class FfmpegTrack:
    def __init__(self, container: Any, file: MediaFile) -> None:
        self._container = container
        self._file = file
        self._stream = media_container.main_stream(container, "audio", file)
        self._decoder = self._stream.codec_context
        self._codec: str = self._decoder.codec.canonical_name
        checks = "explode" if self._codec == "mp3" else "crccheck+explode"  # some MP3 encoders write wrong checksums
        self._decoder.options = {"flags": "+bitexact", "err_detect": checks}
        self.rate: int = self._decoder.sample_rate
        self.channels: int = self._decoder.channels
        if not self.rate or not self.channels:
            raise file.damaged("its audio has no sample rate or no channels")
        if container.format.name == "mp3":
            _check_mp3_size(file)

    def length(self) -> int:
        return sum(count for count, _ in self._pieces(END))

    def read(self, start: int, stop: int) -> Samples:
        parts = [np.zeros((self.channels, 0), np.float32)]
        position = 0
        for count, frame in self._pieces(start):
            if position + count > start:
                check_size(self._file.name, (min(position + count, stop) - start) * self.channels)
                parts.append(self._samples_of(frame)[:, max(0, start - position) : min(count, stop - position)])
            position += count
            if position >= stop:
                break
        return np.concatenate(parts, axis=1)

    def _pieces(self, start: int) -> Iterator[tuple[int, Any]]:
        """Each packet's number of samples, with its decoded frame, or with None well before `start`."""
        position = 0
        frames_decoded = 0
        usual_count = 0
        # After the packets comes None, which tells the decoder that the stream has ended.
        packets = itertools.pairwise(itertools.chain(self._packets(), [None, None]))
        for number, (packet, following) in enumerate(packets):
            count = 0 if following is None else self._count_of(packet, usual_count)
            if count and position + count * (_WARM_UP_PACKETS + 1) <= start:
                position += count
                yield count, None
                continue
            for frame in self._decode(packet, is_first=number == 0):
                if frame.sample_rate != self.rate:
                    raise self._file.damaged(f"its sample rate changes from {self.rate} to {frame.sample_rate}")
                frames_decoded += 1
                if frames_decoded == 2:  # the encoder's delay is cut from the first
                    usual_count = frame.samples
                count = self._without_padding(packet, frame) if following is None else frame.samples
                position += count
                yield count, frame

    def _packets(self) -> Iterator[Any]:
        # In a transport stream, joining files marks a packet as corrupt. PCM is read in blocks, and the last is short.
        trusts_mark = self._container.format.name != "mpegts" and not self._codec.startswith("pcm_")
        for packet in media_container.packets_of(self._container, self._stream):
            if packet.is_corrupt and trusts_mark:
                raise self._file.truncated("it ends within a packet")
            yield packet

    def _decode(self, packet: Any, is_first: bool) -> list[Any]:
        """The first packet may be a fragment, where the sound was cut from a longer one. MP3 may have tags anywhere."""
        try:
            frames: list[Any] = self._decoder.decode(packet)
        except media_container.library().InvalidDataError:
            is_tag = self._codec == "mp3" and packet is not None and bytes(packet).startswith(_MP3_TAGS)
            if not (is_first or is_tag):
                raise
            return []
        return frames

    def _count_of(self, packet: Any, usual_count: int) -> int:
        """The packet's number of samples, or 0 if only the decoder can tell."""
        if not usual_count or packet.is_discard or packet.has_sidedata("skip_samples"):
            return 0
        if self._codec == "opus":
            return _opus_samples(bytes(memoryview(packet)[:2]))
        if self._codec == "mp3" and memoryview(packet)[0] != _MP3_SYNC_BYTE:
            return 0
        return usual_count if self._codec in _EQUAL_PACKETS else 0

    def _without_padding(self, packet: Any, frame: Any) -> int:
        """An encoder fills its last packet with silence. In MP4, the packet's duration leaves that out."""
        if packet is None or not packet.duration or not media_container.is_mp4(self._container):
            return int(frame.samples)
        return int(min(frame.samples, round(packet.duration * self._stream.time_base * self.rate)))

    def _samples_of(self, frame: Any) -> Samples:
        if frame.format.name == "fltp":  # as most codecs give. For these, `to_ndarray` takes as long as decoding
            stored = np.array([np.frombuffer(plane, np.float32, frame.samples) for plane in frame.planes])
        else:
            stored = frame.to_ndarray()
        if not frame.format.is_planar:
            stored = stored.reshape(frame.samples, -1).T
        if len(stored) != self.channels:
            raise self._file.damaged(f"its number of channels changes from {self.channels} to {len(stored)}")
        samples: Samples = stored.astype(np.float32, copy=False)
        if stored.dtype.kind == "f":
            return samples
        full_scale = np.float32(1 << 8 * stored.itemsize - 1)
        return (samples - full_scale if stored.dtype.kind == "u" else samples) / full_scale


@contextlib.contextmanager
def opened(file: MediaFile) -> Iterator[FfmpegTrack]:
    with media_container.opened(file) as container:
        yield FfmpegTrack(container, file)


def _opus_samples(head: bytes) -> int:
    frames = (1, 2, 2, head[-1] & 0x3F)[head[0] & 3]
    return frames * _OPUS_FRAME_SAMPLES[head[0] >> 3]


def _check_mp3_size(file: MediaFile) -> None:
    """Most encoders write the size of the stream into its first frame, after the word "Xing" or "Info"."""
    tag = file.read(0, _ID3_HEADER_BYTES)
    start = 0
    if tag.startswith(b"ID3"):
        start = _ID3_HEADER_BYTES + sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
    frame = file.read(start, 64)
    word = max(frame.find(b"Xing"), frame.find(b"Info"))
    has_counts = 0 <= word <= len(frame) - 16 and frame[word + 7] & 3 == 3
    if has_counts:
        declared = int.from_bytes(frame[word + 12 : word + 16], "big")
        if declared > file.size:  # some encoders count the tags too
            raise file.truncated(f"it has {file.size:,} of at least {declared:,} bytes")
