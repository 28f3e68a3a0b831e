"""Rotates, shears, scales and shifts one image, with the same result as Pillow's `transform` and `rotate`.

A matrix (a, b, c, d, e, f) takes the point (x, y) of the result to (ax + by + c, dx + ey + f) in the source.
"""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from dataservice._native import augment
from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.adjustments import Pixels
from dataservice.image.interpolation import Interpolation, InterpolationMode, interpolation_mode

Fill = float | Sequence[float] | None
Point = tuple[float, float]

_TAPS = {InterpolationMode.NEAREST: 1, InterpolationMode.BILINEAR: 2, InterpolationMode.BICUBIC: 4}


def checked_interpolation(value: Interpolation) -> InterpolationMode:
    mode = interpolation_mode(value)
    if mode not in _TAPS:
        raise InvalidArgument(f"interpolation must be nearest, bilinear or bicubic here, not {value!r}")
    return mode


def checked_fill(fill: Any) -> tuple[int, ...]:
    """Returns one value for all channels, or one for each."""
    values = [0] if fill is None else [fill] if isinstance(fill, numbers.Real) else fill
    if not isinstance(values, Sequence) or len(values) not in (1, 3):
        raise TypeError(f"fill must be a number, or a number for each of 3 channels, not {fill!r}")
    return tuple(int(ranges.number_within("fill", value, 0, 255)) for value in values)


def affine(
    image: Pixels,
    interpolation: InterpolationMode,
    fill: tuple[int, ...],
    *,
    degrees: float = 0,
    shift: Point = (0, 0),
    scale: float = 1,
    shear_degrees: Point = (0, 0),
    center: Point | None = None,
) -> Pixels:
    """Shears, turns clockwise and scales around `center`, and then shifts. The image keeps its size."""
    height, width = image.shape[:2]
    center_x, center_y = (width / 2, height / 2) if center is None else center
    angle = math.radians(degrees)
    slope = math.tan(math.radians(shear_degrees[0]))
    tilt = math.radians(shear_degrees[1])

    # Where rotation and shear take the unit vectors. They keep areas, so the inverse needs no determinant.
    right_x = math.cos(angle - tilt) / math.cos(tilt)
    right_y = math.sin(angle - tilt) / math.cos(tilt)
    down_x = -(right_x * slope + math.sin(angle))
    down_y = math.cos(angle) - right_y * slope

    def matrix_row(per_x: float, per_y: float, origin: float) -> list[float]:
        return [per_x, per_y, origin - per_x * (center_x + shift[0]) - per_y * (center_y + shift[1])]

    matrix = matrix_row(down_y / scale, -down_x / scale, center_x)
    matrix += matrix_row(-right_y / scale, right_x / scale, center_y)
    return _warp(image, matrix, height, width, interpolation, fill)


def rotate(
    image: Pixels,
    interpolation: InterpolationMode,
    fill: tuple[int, ...],
    degrees: float,
    *,
    expand: bool = False,
    center: Point | None = None,
) -> Pixels:
    """Turns counter-clockwise around `center`. With `expand`, the result grows to hold the corners."""
    height, width = image.shape[:2]
    center_x, center_y = (width / 2, height / 2) if center is None else center
    angle = math.radians(degrees % 360)
    cos = round(math.cos(angle), 15)  # so that right angles are exact
    sin = round(math.sin(angle), 15)
    origin_x = cos * -center_x - sin * -center_y + center_x
    origin_y = sin * -center_x + cos * -center_y + center_y

    def source_of(x: float, y: float) -> Point:
        return cos * x - sin * y + origin_x, sin * x + cos * y + origin_y

    new_height, new_width = height, width
    if expand and center is None and degrees % 180 == 90:
        new_height, new_width = width, height
    elif expand:
        xs, ys = zip(*(source_of(x, y) for x in (0, width) for y in (0, height)), strict=True)
        new_width = math.ceil(max(xs)) - math.floor(min(xs))
        new_height = math.ceil(max(ys)) - math.floor(min(ys))
    left, top = source_of((width - new_width) / 2, (height - new_height) / 2)
    return _warp(image, [cos, -sin, left, sin, cos, top], new_height, new_width, interpolation, fill)


def _warp(
    image: Pixels, matrix: list[float], height: int, width: int, interpolation: InterpolationMode, fill: tuple[int, ...]
) -> Pixels:
    channels = image.shape[2]
    if len(fill) not in (1, channels):
        raise InvalidArgument(f"fill has {len(fill)} values, but the image has {channels} channel. Give one number")
    color = bytes(fill * channels if len(fill) == 1 else fill)
    return augment.warp(image, matrix, height, width, _TAPS[interpolation], color)
