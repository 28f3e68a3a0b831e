"""Decodes whole images, from bytes or a path."""

import os
from typing import Any, Literal

from numpy.typing import NDArray

from dataservice import arguments
from dataservice.errors import ResourceExhausted
from dataservice.sources import extras, image_pixels
from dataservice.sources.record_format import MAX_RECORD_BYTES

Encoded = bytes | bytearray | memoryview | str | os.PathLike[str]
ENCODED_TYPES = (bytes, bytearray, memoryview, str, os.PathLike)


def decode(data: Encoded, *, mode: Literal["RGB"] | None = "RGB") -> NDArray[Any]:
    """Decodes a JPEG, PNG, WebP, BMP, GIF, TIFF or PPM image, turned upright as its EXIF data says.

    To crop or resize an image, pass its bytes to the transform instead, which then decodes only what it needs.

    Examples:
        >>> pixels = image.decode("cat.jpg")
        >>> pixels.shape, pixels.dtype
        ((375, 500, 3), dtype('uint8'))

    Args:
        data: The file's bytes, or its path.
        mode: "RGB" gives three channels of uint8. None keeps the file's depth and channels.

    Returns:
        An array of (height, width, channels).

    Raises:
        DataLoss: The file is truncated or damaged, has an unknown format, or has too many pixels.
        InvalidArgument: The result could not hold the file's values.
    """
    arguments.one_of("mode", mode, ("RGB", None))
    encoded, name = read_encoded(data)
    with image_pixels.errors_named(name):
        return image_pixels.decode(encoded, keeps_depth=mode is None)


def read_encoded(data: Encoded) -> tuple[bytes, str]:
    """The file's bytes, and its name for errors."""
    if not isinstance(data, ENCODED_TYPES):
        raise TypeError(f"an encoded image must be bytes or a path, not {type(data).__name__}")
    extras.require("PIL.Image", "decoding an image")
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data), "the data"
    with open(data, "rb") as file:
        if os.fstat(file.fileno()).st_size > MAX_RECORD_BYTES:
            raise ResourceExhausted(f"{os.fspath(data)} has more than {MAX_RECORD_BYTES:,} bytes, which is the limit")
        return file.read(), os.fspath(data)
