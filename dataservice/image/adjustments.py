"""Changes the colours of one image, with the same result as Pillow's `ImageEnhance` and `ImageOps`.

Every function takes what `packed` returns.
"""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataservice._native import augment
from dataservice.errors import InvalidArgument

Pixels: TypeAlias = NDArray[np.uint8]

_LEVELS = np.arange(256)


def packed(image: NDArray[Any], transform: object) -> Pixels:
    """Returns the image as contiguous uint8 with 1 or 3 channels, or raises an error that names the transform."""
    name = type(transform).__name__
    if image.dtype != np.uint8:
        raise InvalidArgument(f"{name} needs uint8 pixels, not {image.dtype}. Put it before ToTensor and Normalize")
    if image.ndim != 3 or image.shape[2] not in (1, 3) or not image.size:
        raise InvalidArgument(f"{name} needs an image of (height, width, 1 or 3 channels), not of {image.shape}")
    return np.ascontiguousarray(image)


def _is_gray(image: Pixels) -> bool:
    return bool(image.shape[2] == 1)


def grayscale(image: Pixels, channels: int) -> Pixels:
    return np.repeat(image, channels, axis=2) if _is_gray(image) else augment.gray(image, channels)


def brightness(image: Pixels, factor: float) -> Pixels:
    return augment.scale_from_level(image, 0, factor)


def contrast(image: Pixels, factor: float) -> Pixels:
    gray = grayscale(image, 1)
    mean = augment.total(gray) / gray.size
    return augment.scale_from_level(image, int(mean + 0.5), factor)


def saturation(image: Pixels, factor: float) -> Pixels:
    return image if _is_gray(image) else augment.scale_from_gray(image, factor)


def hue(image: Pixels, turns: float) -> Pixels:
    return image if _is_gray(image) else augment.shift_hue(image, int(turns * 255) % 256)


def sharpness(image: Pixels, factor: float) -> Pixels:
    return augment.scale_from_smoothed(image, factor)


def posterize(image: Pixels, bits: int) -> Pixels:
    dropped_bits = 8 - bits
    return image & np.uint8(255 >> dropped_bits << dropped_bits)


def invert(image: Pixels) -> Pixels:
    return ~image


def solarize(image: Pixels, threshold: float) -> Pixels:
    table = np.where(threshold > _LEVELS, _LEVELS, 255 - _LEVELS)
    return _look_up(image, [table] * image.shape[2])


def autocontrast(image: Pixels) -> Pixels:
    return _look_up(image, [_stretching_table(counts) for counts in augment.histograms(image)])


def equalize(image: Pixels) -> Pixels:
    return _look_up(image, [_equalizing_table(counts) for counts in augment.histograms(image)])


def _stretching_table(counts: NDArray[np.int64]) -> NDArray[Any]:
    present = counts.nonzero()[0]
    darkest = int(present[0])
    lightest = int(present[-1])
    if darkest == lightest:
        return _LEVELS
    scale = 255 / (lightest - darkest)
    return _LEVELS * scale - darkest * scale


def _equalizing_table(counts: NDArray[np.int64]) -> NDArray[Any]:
    darker_pixels = counts.cumsum() - counts
    lightest = counts.nonzero()[0][-1]
    pixels_per_level = int(darker_pixels[lightest]) // 255
    if not pixels_per_level:
        return _LEVELS
    table: NDArray[np.int64] = (darker_pixels + pixels_per_level // 2) // pixels_per_level
    return table


def _look_up(image: Pixels, tables: list[NDArray[Any]]) -> Pixels:
    return augment.look_up(image, np.array(tables).clip(0, 255).astype(np.uint8))
