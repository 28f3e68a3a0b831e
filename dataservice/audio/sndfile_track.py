"""Reads WAV, FLAC, Ogg, AIFF and their like with libsndfile, through soundfile."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from dataservice.audio.track import END, Samples, check_size
from dataservice.sources import extras
from dataservice.sources.media_file import MediaFile

# MP3 is left to FFmpeg. libsndfile guesses the length of an MP3 file that states none, and stops reading there.
_STARTS = (b"RIFF", b"RIFX", b"RF64", b"riff", b"FORM", b"fLaC", b"OggS", b"caff", b".snd", b"NIST")

_SHORT_CHUNK = re.compile(r"^\s*(?:data|SSND|Data Size)\s*: (\d+) \(should be (\d+)\)", re.MULTILINE)
_LEAST_PLACEHOLDER = 0x7F000000
"""A program that writes to a pipe cannot know the size. It declares one that is near 2 GiB or 4 GiB."""

_OGG_HEADER_BYTES = 27
_MAX_OGG_PAGE_BYTES = _OGG_HEADER_BYTES + 255 + 255 * 255
_OGG_POSITION = slice(6, 14)
_OGG_SERIAL = slice(14, 18)
_MAX_VORBIS_BLOCK = 8192


class SndfileTrack:
    def __init__(self, sound: Any, file: MediaFile) -> None:
        self._sound = sound
        self._file = file
        self.rate: int = sound.samplerate
        self.channels: int = sound.channels

    def length(self) -> int:
        return int(self._sound.frames)

    def read(self, start: int, stop: int) -> Samples:
        count = min(stop, self.length()) - start
        if count <= 0:
            return np.zeros((self.channels, 0), np.float32)
        check_size(self._file.name, count * self.channels)
        if start:
            self._seek(start)
        samples: Samples = self._sound.read(count, dtype="float32", always_2d=True)
        if len(samples) < count:
            raise self._file.truncated(f"it ends at sample {start + len(samples):,} of {self.length():,}")
        return samples.T

    def _seek(self, start: int) -> None:
        """libsndfile misplaces a seek into the last page of Ogg Vorbis. This seeks before that page, and reads on."""
        target = start
        if self._sound.subtype == "VORBIS":
            target = min(start, max(0, _samples_before_last_ogg_page(self._file) - _MAX_VORBIS_BLOCK))
        self._sound.seek(target)
        for _ in self._sound.blocks(1 << 16, frames=start - target, dtype="float32"):
            pass


@contextlib.contextmanager
def opened(source: bytes | str, file: MediaFile) -> Iterator[SndfileTrack | None]:
    """Gives None for a file that FFmpeg must read."""
    soundfile = extras.require("soundfile", "decoding audio")
    sound = _open(soundfile, source, file)
    if sound is None:
        yield None
        return
    with sound:
        has_length = 0 < sound.frames < END
        if not has_length or sound.subtype.startswith("MPEG") or not sound.seekable():
            yield None
            return
        _check_data_chunk(sound, file)
        try:
            yield SndfileTrack(sound, file)
        except soundfile.LibsndfileError as error:
            raise file.damaged(f"it is truncated, or cannot be decoded ({error.error_string})") from None


def _open(soundfile: Any, source: bytes | str, file: MediaFile) -> Any:
    head = file.read(0, _OGG_HEADER_BYTES)
    if not head.startswith(_STARTS):
        return None
    if head.startswith(b"OggS") and _last_ogg_page(file)[_OGG_SERIAL] != head[_OGG_SERIAL]:
        return None  # libsndfile would stop after the first of several streams
    try:
        return soundfile.SoundFile(io.BytesIO(source) if isinstance(source, bytes) else os.fsencode(source))
    except soundfile.LibsndfileError:
        return None


def _check_data_chunk(sound: Any, file: MediaFile) -> None:
    """libsndfile reads a truncated file as a shorter one, and only notes the difference in its log."""
    if found := _SHORT_CHUNK.search(sound.extra_info):
        declared, present = map(int, found.groups())
        if present < declared < _LEAST_PLACEHOLDER:
            raise file.truncated(f"it has {present:,} of {declared:,} bytes of samples")


def _last_ogg_page(file: MediaFile) -> bytes:
    """The header of the last page. Raises if the file ends within that page."""
    tail = file.read(max(0, file.size - _MAX_OGG_PAGE_BYTES), _MAX_OGG_PAGE_BYTES)
    page = tail[max(0, tail.rfind(b"OggS\0")) :]
    body_start = _OGG_HEADER_BYTES + sum(page[_OGG_HEADER_BYTES - 1 : _OGG_HEADER_BYTES])
    if body_start + sum(page[_OGG_HEADER_BYTES:body_start]) > len(page):
        raise file.truncated("its last page is incomplete")
    return page[:_OGG_HEADER_BYTES]


def _samples_before_last_ogg_page(file: MediaFile) -> int:
    """Negative if no packet ends on the page before the last."""
    tail = file.read(max(0, file.size - 2 * _MAX_OGG_PAGE_BYTES), 2 * _MAX_OGG_PAGE_BYTES)
    previous = tail.rfind(b"OggS\0", 0, tail.rfind(b"OggS\0"))
    return int.from_bytes(tail[previous:][_OGG_POSITION], "little", signed=True)
