"""Opens a media file with FFmpeg, through PyAV, so that FFmpeg reads that file and nothing else.

FFmpeg gets a file object and no name. It may use only the formats in `_FORMATS`, which leaves out playlists, `concat`
scripts and the other formats that name further files. It may also use no protocol, so it could not open one.
"""

import contextlib
import os
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import extras
from dataservice.sources.media_file import MediaFile

MAX_PIXELS = 1 << 26
"""In one frame. 8K video has half as many."""

_FORMATS = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dv,eac3,flac,flv,gif,h264,hevc,ivf,m4v,matroska,mov,mp3,mpeg,mpegts,"
    "mpegvideo,mxf,nistsphere,nut,ogg,w64,wav,wv,yuv4mpegpipe"
)
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none", "max_pixels": str(MAX_PIXELS)}
_PLAYLIST_STARTS = (b"#EXTM3U", b"ffconcat")

_EBML_HEADER = b"\x1a\x45\xdf\xa3"
_EBML_SEGMENT = b"\x18\x53\x80\x67"
_UNKNOWN_RIFF_SIZE = 0xFFFFFFFF
_MAX_BOXES = 64


class _FileObject:
    """FFmpeg may take a failed read for the end of the file. So the error is kept here, and raised afterwards."""

    def __init__(self, file: MediaFile) -> None:
        self._file = file
        self._position = 0
        self.error: BaseException | None = None

    def read(self, size: int) -> bytes:
        if self.error is not None or not 0 <= self._position < self._file.size:
            return b""
        try:
            data = self._file.read(self._position, size)
        except BaseException as error:
            self.error = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def library() -> Any:
    return extras.require("av", "decoding video, and audio such as MP3 and M4A,")


@contextlib.contextmanager
def opened(file: MediaFile, options: Mapping[str, str] | None = None) -> Iterator[Any]:
    """Gives a PyAV container. FFmpeg's errors within the block become DataLoss."""
    av = library()
    _check_start(file)
    file_object = _FileObject(file)
    try:
        with av.open(file_object, "r", options={**(options or {}), **_OPTIONS}, metadata_errors="replace") as container:
            yield container
    except av.FFmpegError as error:
        raise DataLoss(f"{file.name} is truncated, damaged or in an unknown format: {error.strerror}") from None
    finally:
        if file_object.error is not None:
            raise file_object.error from None


def main_stream(container: Any, kind: str, file: MediaFile) -> Any:
    """The first "audio" or "video" stream that is marked as a default, or else the first. A cover is not a video."""
    disposition = library().stream.Disposition
    streams = [one for one in getattr(container.streams, kind) if not one.disposition & disposition.attached_pic]
    if not container.streams:
        raise DataLoss(f"{file.name} is truncated or damaged: it has no streams")
    if not streams:
        raise InvalidArgument(f"{file.name} has no {kind} stream")
    stream = next((one for one in streams if one.disposition & disposition.default), streams[0])
    if stream.codec_context is None:
        raise DataLoss(f"{file.name} is damaged, or its {kind} has a codec that this build of FFmpeg lacks")
    for other in container.streams:
        if other is not stream:
            other.discard = library().stream.Discard.all
    stream.codec_context.thread_count = 1
    return stream


def packets_of(container: Any, stream: Any) -> Iterator[Any]:
    """Leaves out empty packets, which would tell the decoder that the stream has ended."""
    for packet in container.demux(stream):
        if packet.size:
            yield packet
        elif packet.pts is None and packet.dts is None and packet.pos is None:
            return  # PyAV's mark of the end. After it, PyAV fails on streams that first appeared in mid-file


def is_mp4(container: Any) -> bool:
    """Also true of MOV, M4A and 3GP."""
    return bool(container.format.name.startswith("mov,"))


def _check_start(file: MediaFile) -> None:
    """FFmpeg reads a truncated file as a shorter one, so this compares the size with what the file declares."""
    head = file.read(0, 256)
    if not head:
        raise file.truncated("it is empty")
    if head.startswith(_PLAYLIST_STARTS):
        raise InvalidArgument(f"{file.name} is a playlist, which is never followed. Pass the files that it names")
    declared = 0
    if head.startswith(_EBML_HEADER):
        declared = _matroska_size(head)
    elif head.startswith(b"FORM"):  # AIFF
        declared = int.from_bytes(head[4:8], "big") + 8
    elif head.startswith(b"RIFF") and head[8:12] == b"AVI ":
        size = int.from_bytes(head[4:8], "little")
        declared = 0 if size == _UNKNOWN_RIFF_SIZE else size + 8
    elif head[4:8] == b"ftyp":
        declared = _mp4_size(file)
    if declared > file.size:
        raise file.truncated(f"it has {file.size:,} of at least {declared:,} bytes")


def _matroska_size(head: bytes) -> int:
    """0 if the writer left the size open, as browsers do."""
    found = head.find(_EBML_SEGMENT)
    start = found + len(_EBML_SEGMENT)
    if found < 0 or start >= len(head) or not head[start]:
        return 0
    width = 9 - head[start].bit_length()
    all_ones = (1 << 7 * width) - 1
    size = int.from_bytes(head[start : start + width], "big") & all_ones
    return 0 if size == all_ones else start + width + size


def _mp4_size(file: MediaFile) -> int:
    """The end of the last box that holds media or tables. Phones append data that is no box, so others do not count."""
    offset = 0
    declared = 0
    for _ in range(_MAX_BOXES):
        header = file.read(offset, 16) if offset < file.size else b""
        if len(header) < 16:
            break
        size, kind, long_size = struct.unpack(">I4sQ", header)
        if size == 1:
            size = long_size
        if size < 8:
            break
        offset += size
        if kind in (b"mdat", b"moov", b"moof"):
            declared = offset
    return declared
