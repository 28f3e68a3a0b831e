"""A JPEG file whose header has been read, and of which any rectangle can be decoded alone."""

import functools
import io
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice._native import jpeg

MAX_SCANS = 100
"""Each scan of a progressive file is a pass over the whole image, however few bytes it has. Encoders write about 10."""

_SIGNATURE = b"\xff\xd8\xff"
_DCT_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)  # sequential and progressive, with Huffman or arithmetic codes
_VERSIONS_WITH_KNOWN_INTERNALS = ("2", "3")
_ORIENTATION_TAG = 0x0112


class Orientation(NamedTuple):
    """How the stored image becomes upright: it is transposed first, and then flipped."""

    transposes: bool
    flips_rows: bool
    flips_columns: bool


_UPRIGHT = Orientation(False, False, False)
_ORIENTATIONS = {
    2: Orientation(False, False, True),
    3: Orientation(False, True, True),
    4: Orientation(False, True, False),
    5: Orientation(True, False, False),
    6: Orientation(True, False, True),
    7: Orientation(True, True, True),
    8: Orientation(True, True, False),
}


@functools.cache
def decodes_regions() -> bool:
    """Whether Pillow's libjpeg-turbo can be called. If not, Pillow decodes whole images, to the same pixels."""
    from PIL import _imaging

    path = getattr(_imaging, "__file__", None)
    return path is not None and jpeg.find_library(os.fsencode(path)) != 0


@functools.cache
def uses_own_huffman() -> bool:
    """Our Huffman decoder takes the place of a function that the library does not promise to keep."""
    from PIL import _imaging

    version = getattr(_imaging, "libjpeg_turbo_version", "")
    return version.partition(".")[0] in _VERSIONS_WITH_KNOWN_INTERNALS


@dataclass(frozen=True, slots=True)
class JpegFile:
    """Sizes and boxes are those of the upright image, after its sides were divided by `reduction` (1, 2, 4 or 8)."""

    data: bytes
    stored_height: int
    stored_width: int
    components: int
    orientation: Orientation

    def size(self, reduction: int = 1) -> tuple[int, int]:
        """The height and the width."""
        height = -(-self.stored_height // reduction)
        width = -(-self.stored_width // reduction)
        return (width, height) if self.orientation.transposes else (height, width)

    def region(
        self, top: int, left: int, height: int, width: int, *, reduction: int = 1, keeps_channels: bool = False
    ) -> NDArray[np.uint8]:
        """Decodes a box to RGB, or to the file's own channels. The result may not be contiguous."""
        transposes, flips_rows, flips_columns = self.orientation
        if flips_rows:
            top = self.size(reduction)[0] - top - height
        if flips_columns:
            left = self.size(reduction)[1] - left - width
        stored_box = (left, top, width, height) if transposes else (top, left, height, width)
        pixels = self._stored_region(stored_box, reduction, keeps_channels)
        if transposes:
            pixels = pixels.transpose(1, 0, 2)
        return pixels[:: -1 if flips_rows else 1, :: -1 if flips_columns else 1]

    def _stored_region(self, box: tuple[int, int, int, int], reduction: int, keeps_channels: bool) -> NDArray[np.uint8]:
        if not decodes_regions():
            return self._stored_region_by_pillow(box, reduction, keeps_channels)
        is_cmyk = self.components == 4
        channels = self.components if keeps_channels or is_cmyk else 3
        pixels = jpeg.decode_region(self.data, *box, channels, reduction, uses_own_huffman())
        if not is_cmyk:
            return pixels
        from PIL import Image

        inks = Image.frombytes("CMYK", pixels.shape[1::-1], pixels.tobytes(), "raw", "CMYK;I")  # Adobe inverts them
        return np.array(inks if keeps_channels else inks.convert("RGB"))

    def _stored_region_by_pillow(
        self, box: tuple[int, int, int, int], reduction: int, keeps_channels: bool
    ) -> NDArray[np.uint8]:
        top, left, height, width = box
        image = _open_with_pillow(self.data)
        if reduction > 1:
            image.draft(None, (self.stored_width // reduction, self.stored_height // reduction))
        image = image.crop((left, top, left + width, top + height))
        return np.atleast_3d(np.array(image if keeps_channels else image.convert("RGB")))


def open_jpeg(data: bytes) -> JpegFile | None:
    """Returns None for other formats, and for JPEG's rare kinds. Damage raises ValueError, here or in `region`."""
    if not data.startswith(_SIGNATURE):
        return None
    outline = jpeg.outline(data)
    if not outline["has_end"]:
        raise ValueError("it is truncated")
    height = outline["height"]
    width = outline["width"]
    if not (height and width and outline["scans"]):
        raise ValueError("its header is damaged")
    if outline["scans"] > MAX_SCANS:
        raise ValueError(f"it has {outline['scans']:,} scans, and the limit is {MAX_SCANS}")
    _check_pixel_count(height, width)
    is_usual = outline["frame_marker"] in _DCT_FRAME_MARKERS and outline["precision"] == 8
    if not is_usual or outline["components"] not in (1, 3, 4):
        return None
    orientation = _orientation(data[: outline["header_size"]]) if outline["has_metadata"] else _UPRIGHT
    return JpegFile(data, height, width, outline["components"], orientation)


def _check_pixel_count(height: int, width: int) -> None:
    """Pillow refuses the same images."""
    from PIL import Image

    if Image.MAX_IMAGE_PIXELS is not None and height * width > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"it has {height * width:,} pixels, and may be a decompression bomb. The limit is "
            f"{2 * Image.MAX_IMAGE_PIXELS:,}, which is twice PIL.Image.MAX_IMAGE_PIXELS"
        )


def _open_with_pillow(data: bytes) -> Any:
    from PIL import JpegImagePlugin

    return JpegImagePlugin.JpegImageFile(io.BytesIO(data))


def _orientation(header: bytes) -> Orientation:
    try:
        return _ORIENTATIONS.get(_open_with_pillow(header).getexif().get(_ORIENTATION_TAG), _UPRIGHT)
    except Exception:  # Pillow raises many types for malformed EXIF data
        return _UPRIGHT
