"""Recognises gzip, zlib, zstd, xz, bzip2 and zip by their first bytes, and decompresses them in bounded steps."""

import codecs
import contextlib
import functools
import importlib
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, cast

from zlib_ng import zlib_ng

from dataservice.errors import DataLoss, FailedPrecondition, InvalidArgument
from dataservice.sources import extras, zip_archive
from dataservice.sources.seekable import Stored

HEAD_BYTES = 1024

_CODECS = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or one to skip
    "bzip2": rb"BZh[1-9](?:1AY&SY|\x17rE8P\x90)",  # a block, or the end of an empty stream
    "xz": rb"\xfd7zXZ\x00",
    "LZ4": rb"\x04\x22\x4d\x18",
    "zip": rb"PK\x03\x04|PK\x05\x06",  # a member, or the end of an empty archive
}
_MAGIC = re.compile(b"|".join(b"(%b)" % magic for magic in _CODECS.values()))

# A step's output is at most about 1,000 times its input for zlib and gzip, and 32,000 times for zstd.
# The libraries of xz and bzip2 take a limit for their output.
_STEP_BYTES = {"gzip": 32 << 10, "zlib": 32 << 10, "zstd": 8 << 10, "xz": 32 << 10, "bzip2": 32 << 10}
_MAX_OUTPUT_BYTES = 1 << 20
_MAX_WINDOW_BYTES = 1 << 31
_ZlibError = cast(type[Exception], zlib_ng.error)  # its stub declares an instance
_WINDOW_BITS = {"zlib": zlib_ng.MAX_WBITS, "gzip": zlib_ng.MAX_WBITS + 16}


def recognise(head: bytes) -> str | None:
    found = _MAGIC.match(head)
    if found is None or found.lastindex is None or (head.startswith(b"x^") and not _is_zlib(head)):
        return None
    return list(_CODECS)[found.lastindex - 1]


def _is_zlib(head: bytes) -> bool:
    """One of zlib's headers is also how a formula may start."""
    with contextlib.suppress(UnicodeDecodeError):
        if "".join(codecs.utf_8_decode(head)[0].split()).isprintable():
            return False
    try:
        zlib_ng.decompressobj().decompress(head)
    except _ZlibError:
        return False
    return True


def contents(stored: Stored, is_plain: Callable[[bytes], bool], usual_name: str = "") -> Iterator[bytes]:
    """The file's bytes in chunks, decompressed unless its first bytes are plainly those of its format.

    `usual_name` is a pattern for the names of the format's files, which chooses among the members of a zip archive.
    """
    stored.expect(0, stored.file.size)
    first = stored.read(0, stored.chunk_bytes)

    def chunks() -> Iterator[bytes]:
        yield first
        for offset in range(len(first), stored.file.size, stored.chunk_bytes):
            yield stored.read(offset, stored.chunk_bytes)

    codec = codec_of(first, is_plain)
    if codec == "zip":
        return _unzipped(stored, is_plain, usual_name)
    return chunks() if codec is None else decompress(codec, chunks(), stored.file.name)


def codec_of(first_chunk: bytes, is_plain: Callable[[bytes], bool]) -> str | None:
    head = first_chunk[:HEAD_BYTES]
    return None if is_plain(head) else recognise(head)


def _unzipped(stored: Stored, is_plain: Callable[[bytes], bool], usual_name: str) -> Iterator[bytes]:
    """The member may be compressed itself, as when a site has zipped `data.jsonl.gz` for download."""
    rest = zip_archive.contents(stored, usual_name)
    first = next(rest, b"")
    chunks = itertools.chain([first], rest)
    codec = codec_of(first, is_plain)
    yield from chunks if codec is None else decompress(codec, chunks, f"the file in {stored.file.name}")


def decompress(codec: str, chunks: Iterator[bytes], name: str) -> Iterator[bytes]:
    """Reads on through streams that follow one another. Raises DataLoss after the last bytes that it could read."""
    if codec not in _STEP_BYTES:
        raise InvalidArgument(f"{name} is compressed as {codec}. Unpack it, or compress it with gzip, zstd or xz")
    if codec == "zstd":
        zstandard = extras.require("zstandard", f"reading {name}")
        new_stream = zstandard.ZstdDecompressor(max_window_size=_MAX_WINDOW_BYTES).decompressobj
        return _read_streams(codec, chunks, new_stream, zstandard.ZstdError)
    if codec == "xz":
        lzma = _standard_module("lzma", name)
        new_stream = functools.partial(lzma.LZMADecompressor, lzma.FORMAT_XZ, memlimit=_MAX_WINDOW_BYTES)
        return _read_streams(codec, chunks, new_stream, lzma.LZMAError)
    if codec == "bzip2":
        return _read_streams(codec, chunks, _standard_module("bz2", name).BZ2Decompressor, OSError)
    new_stream = functools.partial(zlib_ng.decompressobj, _WINDOW_BITS[codec])
    return _read_streams(codec, chunks, new_stream, _ZlibError)


def _standard_module(module: str, name: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise FailedPrecondition(
            f"reading {name} needs the module {module}, and this Python was built without it. "
            "Use another build, or unpack the file"
        ) from error


def _outputs(codec: str, stream: Any, data: bytes) -> Iterator[bytes]:
    if codec not in ("xz", "bzip2"):
        yield stream.decompress(data)
        return
    output = stream.decompress(data, _MAX_OUTPUT_BYTES)
    yield output
    while output and not stream.eof:
        output = stream.decompress(b"", _MAX_OUTPUT_BYTES)
        yield output


def _read_streams(
    codec: str, chunks: Iterator[bytes], new_stream: Callable[[], Any], damage: type[Exception]
) -> Iterator[bytes]:
    stream = None
    step = _STEP_BYTES[codec]
    for chunk in chunks:
        for start in range(0, len(chunk), step):
            data = chunk[start : start + step]
            while data:
                if stream is None:
                    data = data.lstrip(b"\0")  # tape blocks are padded
                    if not data:
                        break
                    stream = new_stream()
                try:
                    yield from _outputs(codec, stream, data)
                except damage as error:
                    raise DataLoss(f"its {codec} stream is damaged ({error}), so the rest cannot be read") from None
                if not stream.eof:
                    break
                data = stream.unused_data
                stream = None
    if stream is not None:
        raise DataLoss(f"its {codec} stream has no end, so the file is truncated")
