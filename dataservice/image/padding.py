"""Adds borders to an image."""

from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.image.pending import PendingImage

PaddingMode = Literal["constant", "edge", "reflect", "symmetric"]
PADDING_MODES = get_args(PaddingMode)


class Borders(NamedTuple):
    left: int
    top: int
    right: int
    bottom: int


def padded(
    image: PendingImage, borders: Borders, mode: Any = "constant", fill: tuple[float, ...] = (0,)
) -> PendingImage:
    if not any(borders):
        return image
    left, top, right, bottom = borders
    pixels = image.pixels()
    if mode != "constant":
        return image.replaced_by(np.pad(pixels, ((top, bottom), (left, right), (0, 0)), mode))
    height, width, channels = pixels.shape
    _check_fill(fill, channels, pixels.dtype)
    result = np.zeros((top + height + bottom, left + width + right, channels), pixels.dtype)
    if any(fill):
        result[...] = fill
    result[top : top + height, left : left + width] = pixels
    return image.replaced_by(result)


def _check_fill(fill: tuple[float, ...], channels: int, dtype: np.dtype[Any]) -> None:
    if len(fill) not in (1, channels):
        raise InvalidArgument(f"fill has {len(fill)} values, for an image with {channels} channels")
    if dtype.kind in "iu" and any(fill):
        limits = np.iinfo(dtype)
        if not all(limits.min <= value <= limits.max and value == int(value) for value in fill):
            raise InvalidArgument(f"fill={fill} does not fit into {dtype} pixels")
