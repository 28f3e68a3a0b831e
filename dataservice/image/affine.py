"""Transforms that rotate, shear, scale and shift uint8 images."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice.image import ranges, warping
from dataservice.image.adjustments import Pixels, packed
from dataservice.image.interpolation import Interpolation, InterpolationMode
from dataservice.image.transform import Transform
from dataservice.image.warping import Fill, Point


class RandomRotation(Transform):
    """Turns an image counter-clockwise by a uniform random angle.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.RandomRotation(15)("cat.jpg").shape
        (375, 500, 3)
        >>> image.RandomRotation((90, 90))(np.uint8([[1, 2], [3, 4]])).squeeze().tolist()
        [[2, 4], [1, 3]]

    Args:
        degrees: The range (min, max) of the angle. A number `d` means (-d, d).
        interpolation: Nearest, bilinear or bicubic.
        expand: Whether the result grows to hold the whole image. Its size then differs from draw to draw.
        center: The point (x, y) to turn around. By default it is the image's centre.
        fill: The value outside the image, or a value for each channel.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        interpolation: Interpolation = InterpolationMode.NEAREST,
        expand: bool = False,
        center: Sequence[float] | None = None,
        fill: Fill = 0,
    ) -> None:
        self.degrees = ranges.range_around("degrees", degrees, 0)
        self.interpolation = warping.checked_interpolation(interpolation)
        self.expand = bool(expand)
        self.center = None if center is None else ranges.pair_within("center", center)
        self.fill = warping.checked_fill(fill)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> float:
        return rng.uniform(*self.degrees)

    def apply(self, image: NDArray[Any], drawn: float) -> Pixels:
        pixels = packed(image, self)
        return warping.rotate(pixels, self.interpolation, self.fill, drawn, expand=self.expand, center=self.center)


class AffineDraw(NamedTuple):
    degrees: float
    shift: Point
    scale: float
    shear_degrees: Point


class RandomAffine(Transform):
    """Turns, shifts, scales and shears an image by uniform random amounts, and keeps its size.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> distort = image.RandomAffine(10, translate=(0.1, 0.1), scale=(0.9, 1.1))
        >>> distort("cat.jpg").shape
        (375, 500, 3)

    Args:
        degrees: The range (min, max) of the clockwise angle. A number `d` means (-d, d).
        translate: The greatest shift either way, as shares of the width and of the height.
        scale: The range of the factor.
        shear: The range of the angle along x in degrees, or 4 numbers for x and y. A number `s` means (-s, s).
        interpolation: Nearest, bilinear or bicubic.
        fill: The value outside the image, or a value for each channel.
        center: The point (x, y) that stays in place, but for the shift. By default it is the image's centre.
    """

    def __init__(
        self,
        degrees: float | Sequence[float],
        translate: Sequence[float] | None = None,
        scale: Sequence[float] | None = None,
        shear: float | Sequence[float] | None = None,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = 0,
        center: Sequence[float] | None = None,
    ) -> None:
        self.degrees = ranges.range_around("degrees", degrees, 0)
        self.translate = (0, 0) if translate is None else ranges.pair_within("translate", translate, 0, 1)
        self.scale = (1, 1) if scale is None else ranges.positive_range("scale", scale)
        if isinstance(shear, Sequence) and len(shear) == 4:
            self.shear = ranges.range_within("shear", shear[:2]) + ranges.range_within("shear", shear[2:])
        else:
            self.shear = (*ranges.range_around("shear", 0 if shear is None else shear, 0), 0, 0)
        self.interpolation = warping.checked_interpolation(interpolation)
        self.fill = warping.checked_fill(fill)
        self.center = None if center is None else ranges.pair_within("center", center)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> AffineDraw:
        most_x = self.translate[0] * width
        most_y = self.translate[1] * height
        return AffineDraw(
            degrees=rng.uniform(*self.degrees),
            shift=(round(rng.uniform(-most_x, most_x)), round(rng.uniform(-most_y, most_y))),
            scale=rng.uniform(*self.scale),
            shear_degrees=(rng.uniform(*self.shear[:2]), rng.uniform(*self.shear[2:])),
        )

    def apply(self, image: NDArray[Any], drawn: AffineDraw) -> Pixels:
        pixels = packed(image, self)
        return warping.affine(pixels, self.interpolation, self.fill, center=self.center, **drawn._asdict())
