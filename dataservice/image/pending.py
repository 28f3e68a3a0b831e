"""An image whose crops, resizes, flips, scaling and layout have been noted, but not yet carried out.

Transforms pass a `PendingImage` on, and its pixels are computed when a step needs them, or at the end. By then the
final rectangle is known. It is traced back through each resize to the file, of which only that part is decoded.
A flip after a resize only reverses the resize's weights. Any number of steps that scale values become one table.

The result is always the same as if each step had run alone.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice._native import resize
from dataservice.image import pillow_resize
from dataservice.image.interpolation import InterpolationMode
from dataservice.image.origins import ArrayOrigin, JpegOrigin, Origin, ResizedOrigin, Span

_NATIVE_MODES = (InterpolationMode.BILINEAR, InterpolationMode.BICUBIC)
_REDUCTIONS = (8, 4, 2)
_LEVELS = np.arange(256, dtype=np.uint8).reshape(256, 1, 1)


class PendingImage(NamedTuple):
    origin: Origin
    rows: Span
    columns: Span
    level_values: NDArray[np.float32] | None = None
    """The float that each of the origin's levels becomes, as an image of (256, 1, channels)."""
    channels_first: bool = False

    @staticmethod
    def of(origin: Origin, channels_first: bool = False) -> "PendingImage":
        height, width, _ = origin.shape
        return PendingImage(origin, Span(0, height), Span(0, width), None, channels_first)

    @property
    def size(self) -> tuple[int, int]:
        """The height and the width."""
        return self.rows.size, self.columns.size

    def replaced_by(self, pixels: NDArray[Any]) -> "PendingImage":
        """Other pixels of (height, width, channels), which will get the same layout."""
        return PendingImage.of(ArrayOrigin(pixels), self.channels_first)

    def cropped(self, top: int, left: int, height: int, width: int) -> "PendingImage":
        if not (0 <= top <= self.rows.size - height and 0 <= left <= self.columns.size - width):
            raise ValueError(f"the box {(top, left, height, width)} is not inside an image of {self.size}")
        return self._with_spans(self.rows.part(top, height), self.columns.part(left, width))

    def flipped_horizontally(self) -> "PendingImage":
        return self._with_spans(self.rows, self.columns.reversed())

    def flipped_vertically(self) -> "PendingImage":
        return self._with_spans(self.rows.reversed(), self.columns)

    def resized(self, height: int, width: int, mode: InterpolationMode) -> "PendingImage":
        if (height, width) == self.size:
            return self
        source = self._reduced_for(height, width)
        if mode not in _NATIVE_MODES or not self._has_levels or self.level_values is not None:
            return self.replaced_by(pillow_resize.resize(source.pixels(), height, width, mode))
        is_bicubic = mode is InterpolationMode.BICUBIC
        origin = ResizedOrigin(source.origin, source.rows, source.columns, height, width, is_bicubic)
        return PendingImage.of(origin, self.channels_first)

    def with_values(self, function: Callable[[NDArray[Any]], NDArray[np.float32]]) -> "PendingImage":
        """`function` maps an image to floats, each of which depends only on one value and on its channel."""
        if not self._has_levels:
            return self.replaced_by(function(self.pixels()))
        if self.level_values is None:
            return self._replace(level_values=function(_LEVELS.repeat(self.origin.shape[2], axis=2)))
        return self._replace(level_values=function(self.level_values))

    def pixels(self) -> NDArray[Any]:
        """Computes an array of (height, width, channels), which may be a view of the caller's array."""
        pixels = self.origin.pixels(self.rows, self.columns)
        if self.level_values is None:
            return pixels
        tables = np.ascontiguousarray(self.level_values[:, 0].T)
        return resize.look_up(pixels, tables, self.channels_first)

    def result(self) -> NDArray[Any]:
        """Computes a contiguous array in the final layout, which shares no memory with the caller's array."""
        pixels = self.pixels()
        is_new = self.level_values is not None or not isinstance(self.origin, ArrayOrigin)
        arranged = pixels.transpose(2, 0, 1) if self.channels_first else pixels
        if is_new and arranged.flags.c_contiguous:
            return arranged
        if pixels.dtype == np.uint8 and not self.channels_first:
            return resize.contiguous_copy(pixels)  # NumPy is slow to copy three bytes at a time
        return arranged.copy()

    def _with_spans(self, rows: Span, columns: Span) -> "PendingImage":
        return PendingImage(self.origin, rows, columns, self.level_values, self.channels_first)

    @property
    def _has_levels(self) -> bool:
        """Whether the origin's pixels are uint8."""
        return not isinstance(self.origin, ArrayOrigin) or self.origin.array.dtype == np.uint8

    def _reduced_for(self, height: int, width: int) -> "PendingImage":
        """In a draft, the same rectangle at the smallest scale of the JPEG decoder that leaves this many pixels."""
        origin = self.origin
        if isinstance(origin, JpegOrigin) and origin.may_reduce:
            for reduction in _REDUCTIONS:
                if self.rows.size >= height * reduction and self.columns.size >= width * reduction:
                    reduced = JpegOrigin(origin.file, origin.name, reduction=reduction)
                    rows = _reduced_span(self.rows, reduction)
                    columns = _reduced_span(self.columns, reduction)
                    return self._replace(origin=reduced, rows=rows, columns=columns)
        return self


def _reduced_span(span: Span, reduction: int) -> Span:
    """The reduced pixels that the span touches."""
    start = span.start // reduction
    stop = -(-(span.start + span.size) // reduction)
    return Span(start, stop - start, span.is_reversed)
