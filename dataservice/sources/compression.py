"""Recognises gzip, zlib and zstd by their first bytes, and decompresses them in bounded steps."""

import codecs
import contextlib
import importlib
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import extras

HEAD_BYTES = 1024

_CODECS = {
    "gzip": rb"\x1f\x8b\x08",
    "zlib": rb"\x78[\x01\x5e\x9c\xda]",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",  # a frame, or one to skip
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "LZ4": rb"\x04\x22\x4d\x18",
    "ZIP (such as .xlsx)": rb"PK\x03\x04",
}
_MAGIC = re.compile(b"|".join(b"(%b)" % magic for magic in _CODECS.values()))

# A step's output is at most about 1,000 times its input for zlib and gzip, and 32,000 times for zstd.
_STEP_BYTES = {"gzip": 32 << 10, "zlib": 32 << 10, "zstd": 8 << 10}
_MAX_ZSTD_WINDOW = 1 << 31

_RESERVED_GZIP_FLAGS = 0xE0

_isal: Any = None
with contextlib.suppress(ImportError):
    _isal = importlib.import_module("isal.isal_zlib")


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
        zlib.decompressobj().decompress(head)
    except zlib.error:
        return False
    return True


def decompress(codec: str, chunks: Callable[[], Iterator[bytes]], name: str) -> Iterator[bytes]:
    """Reads on through streams that follow one another. Raises DataLoss after the last bytes that it could read."""
    if codec not in _STEP_BYTES:
        raise InvalidArgument(f"{name} is compressed as {codec}. Unpack it, or compress it with gzip, zlib or zstd")
    if codec == "zstd":
        return _decompress(codec, chunks(), extras.require("zstandard", f"reading {name}"))
    return _decompress(codec, chunks(), zlib) if _isal is None else _inflate_fast(codec, chunks)


def _inflate_fast(codec: str, chunks: Callable[[], Iterator[bytes]]) -> Iterator[bytes]:
    """ISA-L gives up on a damaged file sooner than zlib. So zlib has the last word, and the extra changes nothing."""
    given = 0
    with contextlib.suppress(DataLoss):
        for data in _decompress(codec, chunks(), _isal):
            given += len(data)
            yield data
        return
    for data in _decompress(codec, chunks(), zlib):
        yield data[given:]
        given = max(0, given - len(data))


def _decompress(codec: str, chunks: Iterator[bytes], library: Any) -> Iterator[bytes]:
    damage = (library.ZstdError,) if codec == "zstd" else (library.error, zlib.error)
    stream, step = None, _STEP_BYTES[codec]
    for chunk in chunks:
        for start in range(0, len(chunk), step):
            data = chunk[start : start + step]
            while data := data if stream else data.lstrip(b"\0"):  # tape blocks are padded
                stream = stream or _new_stream(codec, library, data)
                try:
                    yield stream.decompress(data)
                except damage as error:
                    raise DataLoss(f"its {codec} stream is damaged ({error}), so the rest cannot be read") from None
                data, stream = (stream.unused_data, None) if stream.eof else (b"", stream)
    if stream is not None:
        raise DataLoss(f"its {codec} stream has no end, so the file is truncated")


def _new_stream(codec: str, library: Any, head: bytes) -> Any:
    if codec == "zstd":
        return library.ZstdDecompressor(max_window_size=_MAX_ZSTD_WINDOW).decompressobj()
    if codec == "gzip" and (len(head) < 4 or head[3] & _RESERVED_GZIP_FLAGS):
        library = zlib  # only that refuses them
    return library.decompressobj(zlib.MAX_WBITS + 16 * (codec == "gzip"))
