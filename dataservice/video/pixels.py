"""Turns a decoded frame into upright RGB pixels, which are the same on every CPU.

FFmpeg's fast conversion differs between CPUs, and its exact one is slow. So the usual formats go through
`_native/yuv.h`, whose arithmetic gives what the fast conversion gives on x86.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice._native import yuv
from dataservice.sources import media_container
from dataservice.video.index import Header

_HALVED_ROWS = {"yuv420p": True, "yuvj420p": True, "yuv422p": False, "yuvj422p": False}
_FULL_RANGE = 2
_EXACT_BILINEAR = 0x2 | 0x40000 | 0x80000
"""FFmpeg's SWS_BILINEAR, SWS_ACCURATE_RND and SWS_BITEXACT. PyAV 17 has no names for the last two."""

# The shares of red and blue in luma, by FFmpeg's number of the colour space. Untagged video counts as BT.601.
_BT601 = (0.299, 0.114)
_LUMA_SHARES = {1: (0.2126, 0.0722), 2: _BT601, 5: _BT601, 6: _BT601, 9: (0.2627, 0.0593)}
_FACTOR_SCALE = 1 << 13


class Converter:
    """For the frames of one video, in one thread."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._is_upright = not (header.is_transposed or header.reverses_rows or header.reverses_columns)
        self._reformatter = media_container.library().video.reformatter.VideoReformatter()

    def write(self, frame: Any, out: NDArray[np.uint8]) -> None:
        header = self._header
        if self._is_upright:
            self._convert(frame, out)
            return
        pixels = np.empty((header.stored_height, header.stored_width, 3), np.uint8)
        self._convert(frame, pixels)
        whole_pixels = pixels.view("V3")[:, :, 0]  # copied several times faster than single bytes
        turned = whole_pixels.T if header.is_transposed else whole_pixels
        out.view("V3")[:, :, 0] = turned[:: -1 if header.reverses_rows else 1, :: -1 if header.reverses_columns else 1]

    def _convert(self, frame: Any, out: NDArray[np.uint8]) -> None:
        """A frame of another size than the first, as video calls have, is scaled to that size."""
        height, width, _ = out.shape
        layout = frame.format.name
        is_usual = layout in _HALVED_ROWS and frame.colorspace in _LUMA_SHARES and not frame.interlaced_frame
        if is_usual and (frame.height, frame.width) == (height, width):
            planes = frame.planes
            is_full_range = frame.color_range == _FULL_RANGE or layout.startswith("yuvj")
            factors = _factors(frame.colorspace, is_full_range)
            yuv.to_rgb(planes, tuple(plane.line_size for plane in planes), _HALVED_ROWS[layout], factors, out)
            return
        converted = self._reformatter.reformat(frame, width, height, "rgb24", interpolation=_EXACT_BILINEAR, threads=1)
        out[:] = converted.to_ndarray()


@functools.cache
def _factors(colour_space: int, is_full_range: bool) -> tuple[int, ...]:
    """The level of black, and then the factors of luma, of V for red, of U and V for green, and of U for blue."""
    red, blue = _LUMA_SHARES[colour_space]
    green = 1 - red - blue
    luma_gain = 1 if is_full_range else 255 / 219
    chroma_gain = 1 if is_full_range else 255 / 224
    red_v = 2 * (1 - red) * chroma_gain
    blue_u = 2 * (1 - blue) * chroma_gain
    factors = (luma_gain, red_v, -blue_u * blue / green, -red_v * red / green, blue_u)
    return (0 if is_full_range else 16, *(round(factor * _FACTOR_SCALE) for factor in factors))
