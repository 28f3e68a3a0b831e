"""Turns the bytes of an MDS sample into its values. MosaicML's own reader needs torch, and loads pickles."""

import decimal
import functools
import io
import json
import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.sources import extras

Decoder: TypeAlias = Callable[[bytes], Any]

_DTYPES = {
    8: "uint8",
    9: "int8",
    16: "uint16",
    17: "int16",
    18: "float16",
    32: "uint32",
    33: "int32",
    34: "float32",
    64: "uint64",
    65: "int64",
    66: "float64",
}
_PLAIN: dict[str, Decoder] = {
    "bytes": bytes,
    "str": bytes.decode,
    "int": lambda data: struct.unpack("<q", data)[0],
    "json": lambda data: json.loads(data.decode()),
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: decimal.Decimal(data.decode()),
}
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")  # some of Pillow's others start a program
_RAW_IMAGE = struct.Struct("<III")  # width, height, and the length of the mode's name


def decoder(encoding: str, decode_images: bool, subject: str) -> Decoder:
    """`subject` names the column in an error."""
    kind, *options = encoding.split(":")
    if encoding in _PLAIN:
        return _PLAIN[encoding]
    if encoding in _DTYPES.values():
        return lambda data: np.frombuffer(data, encoding).reshape(())[()]
    if kind == "ndarray" and len(options) <= 2 and (not options or options[0] in _DTYPES.values()):
        return functools.partial(_array, options)
    if encoding == "pil" or (encoding in ("jpeg", "png") and decode_images):
        pillow = extras.require("PIL.Image", f"decoding {subject}")
        return functools.partial(_raw_image if encoding == "pil" else _image, pillow)
    if encoding in ("jpeg", "png"):
        return bytes
    if encoding in ("list[pil]", "list[jpeg]", "list[png]"):
        return functools.partial(_list, decoder(encoding[5:-1], decode_images, subject), 4)
    if encoding in ("jpeg_array", "jpegarray"):
        return functools.partial(_list, decoder("jpeg", decode_images, subject), 0)
    reason = "holds pickled objects, which are never loaded" if encoding == "pkl" else f"is encoded as {encoding!r:.80}"
    raise InvalidArgument(f"{subject} {reason}. Leave it out with columns=")


def split(data: bytes, sizes: Sequence[int | None], start: int = 0) -> list[bytes]:
    """The values that follow `start`. Before them stands a uint32 for each size that is None."""
    count = sizes.count(None)
    stored_sizes = iter(struct.unpack_from(f"<{count}I", data, start))
    offset = start + 4 * count
    values = []
    for size in sizes:
        stop = offset + (next(stored_sizes) if size is None else size)
        values.append(data[offset:stop])
        offset = stop
    if offset != len(data):
        raise ValueError(f"its values need {offset:,} bytes, and it has {len(data):,}")
    return values


def _array(options: list[str], data: bytes) -> Any:
    """What the encoding does not name stands before the values: first the dtype, and then the shape."""
    offset = 0 if options else 1
    dtype = options[0] if options else _DTYPES[data[0]]
    if len(options) == 2:
        shape = [int(size) for size in options[1].split(",")]
    else:
        axes, width_code = divmod(data[offset], 4)
        sizes = np.frombuffer(data, f"<u{1 << width_code}", axes, offset + 1)
        shape = sizes.tolist()
        offset += 1 + sizes.nbytes
    return np.frombuffer(data, dtype, offset=offset).reshape(shape).copy()


def _list(decode: Decoder, start: int, data: bytes) -> list[Any]:
    (count,) = struct.unpack_from("<I", data, start)
    if 4 * count > len(data):
        raise ValueError(f"a list of {len(data):,} bytes claims {count:,} items")
    return list(map(decode, split(data, [None] * count, start + 4)))


def _image(pillow: Any, data: bytes) -> Any:
    image = pillow.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    image.load()  # so that damage shows here
    return image


def _raw_image(pillow: Any, data: bytes) -> Any:
    width, height, mode_bytes = _RAW_IMAGE.unpack_from(data)
    start = _RAW_IMAGE.size + mode_bytes
    if width * height > 8 * len(data):
        raise ValueError(f"an image of {len(data):,} bytes claims {width} x {height} pixels")
    return pillow.frombytes(data[_RAW_IMAGE.size : start].decode(), (width, height), data[start:])
