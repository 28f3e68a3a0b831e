"""Decodes an image, upright, and never with its values clipped or flattened."""

import contextlib
import io
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import jpeg_file

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "PPM", "TIFF")  # some of Pillow's others start a program
_EXIF_MARK = b"Exif\0\0"
_HIDDEN_MARK = b"Hide\0\0"
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}
_MIN_SPAN = 32
"""A deep image is reduced to 8 bits only if its values then span so many of the 256 levels."""
_KEEP_VALUES = "Pass mode=None to keep its values, and scale them in a map"
_USE_ANOTHER_DECODER = "Pass decode=False, and decode it in a map with a library such as OpenCV or tifffile"


class TooDeep(Exception):
    """The image is sound, but the result would not hold its values. The message goes on from the file's name."""


class _StrictFile(io.BytesIO):
    """Raises at the end of its data, where Pillow would make up pixels if `LOAD_TRUNCATED_IMAGES` is set."""

    is_strict = False

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if self.is_strict and size and not data:
            raise ValueError("it is truncated")
        return data


@contextlib.contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Turns what decoding raises into `DataLoss` or `InvalidArgument` with this name."""
    try:
        yield
    except MemoryError:
        raise
    except TooDeep as error:
        raise InvalidArgument(f"{name} {error}") from None
    except Exception as error:  # Pillow's decoders raise many types
        raise DataLoss(f"{name} cannot be decoded as an image: {error}") from None


def decode(data: bytes, keeps_depth: bool) -> NDArray[Any]:
    """An array of (height, width, channels): RGB in uint8, or with `keeps_depth` the file's own."""
    jpeg = jpeg_file.open_jpeg(data)
    if jpeg is None:
        return decode_with_pillow(data, keeps_depth)
    return np.ascontiguousarray(jpeg.region(0, 0, *jpeg.size(), keeps_channels=keeps_depth))


def decode_with_pillow(data: bytes, keeps_depth: bool) -> NDArray[Any]:
    image = _opened(data)
    is_16_bit = image.mode.startswith("I;16") or (image.mode == "I" and image.format in ("PNG", "PPM"))
    is_reduced = _is_reduced_by_pillow(image)
    image.load()
    image = _upright(image)
    if is_reduced:
        _check_reduced(image, keeps_depth)
    if keeps_depth:
        return _own_values(image, is_16_bit)
    if is_16_bit or image.mode in ("I", "F"):
        values = np.asarray(image)
        grey = _high_bytes(values) if is_16_bit else _values_as_bytes(values)
        return np.repeat(grey[..., None], 3, 2)
    if image.mode == "P" and "transparency" in image.info:  # or Pillow warns
        image = image.convert("RGBA")
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _opened(data: bytes) -> Any:
    """Pillow gives up on a JPEG file if the resolution in its EXIF data is malformed, so then that data is hidden."""
    image = _identified(data, _FORMATS)
    if image is None and _EXIF_MARK in data:
        image = _identified(data.replace(_EXIF_MARK, _HIDDEN_MARK, 1), ("JPEG",))
        for _, segment in image.applist if image else ():
            if segment.startswith(_HIDDEN_MARK):  # its orientation may still be sound
                image.info["exif"] = _EXIF_MARK + segment.removeprefix(_HIDDEN_MARK)
    if image is None:
        raise ValueError("its format is unknown" if data else "it is empty")
    return image


def _identified(data: bytes, formats: tuple[str, ...]) -> Any:
    """None unless Pillow takes it for one of these formats."""
    from PIL import Image, ImageFile, UnidentifiedImageError

    file = _StrictFile(data)
    try:
        image = Image.open(file, formats=formats)
    except UnidentifiedImageError:
        return None
    file.is_strict = ImageFile.LOAD_TRUNCATED_IMAGES
    return image


def _upright(image: Any) -> Any:
    """Unlike `ImageOps.exif_transpose`, it does not write the EXIF data again, which fails for any malformed tag."""
    from PIL import Image

    try:
        turn = _TURNS.get(image.getexif().get(_ORIENTATION_TAG))
    except Exception:  # Pillow raises many types for malformed EXIF data
        return image
    return image if turn is None else image.transpose(Image.Transpose[turn])


def _is_reduced_by_pillow(image: Any) -> bool:
    """Pillow keeps only the high byte of an image with several channels of 16 bits. Ask before it is loaded."""
    if image.format not in ("PNG", "TIFF", "PPM") or len(image.getbands()) == 1 or not image.tile:
        return False
    decoder, _, _, arguments = image.tile[0]
    if decoder.startswith("ppm"):
        return bool(arguments[-1] > 255)
    raw_mode = arguments if isinstance(arguments, str) else arguments[0]
    return re.search(";16[BLN]", raw_mode) is not None


def _check_reduced(image: Any, keeps_depth: bool) -> None:
    if keeps_depth:
        raise TooDeep(f"has several channels of 16 bits, which Pillow reduces to 8. {_USE_ANOTHER_DECODER}")
    if np.asarray(image.convert("RGB")).max() < _MIN_SPAN:
        raise TooDeep(f"has several channels of 16 bits, and would be nearly black in 8. {_USE_ANOTHER_DECODER}")


def _own_values(image: Any, is_16_bit: bool) -> NDArray[Any]:
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif image.mode == "1":
        image = image.convert("L")
    values = np.asarray(image)
    return np.atleast_3d(values.astype(np.uint16 if is_16_bit else values.dtype.newbyteorder("=")))


def _high_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    low = int(values.min())
    high = int(values.max())
    if low < high and (high >> 8) - (low >> 8) < _MIN_SPAN:
        raise TooDeep(f"has 16-bit values from {low} to {high}, and would be nearly flat in 8 bits. {_KEEP_VALUES}")
    return np.asarray(values >> 8, np.uint8)


def _values_as_bytes(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Floats and 32-bit integers have no fixed range, so they are taken only where they already are 8-bit levels."""
    low = values.min()
    high = values.max()
    if low >= 0 and high <= 255:
        levels = values.astype(np.uint8)
        if high - low >= _MIN_SPAN or np.array_equal(levels, values):
            return levels
    raise TooDeep(f"has {values.dtype.name} values from {low:g} to {high:g}, which uint8 cannot hold. {_KEEP_VALUES}")
