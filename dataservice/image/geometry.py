"""Resizes, crops and flips, with the arguments and the distributions of torchvision's transforms."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataservice import arguments
from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.interpolation import Interpolation, InterpolationMode, interpolation_mode
from dataservice.image.padding import PADDING_MODES, Borders, PaddingMode, padded
from dataservice.image.pending import PendingImage
from dataservice.image.pillow_resize import NEAREST_MODES
from dataservice.image.transform import PlannedTransform

Size = int | Sequence[int]

MAX_SIDE = 65535
MAX_RESIZED_PIXELS = 1 << 28
_CROP_ATTEMPTS = 10


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class Resize(PlannedTransform):
    """Resizes the image, with antialiasing.

    Each channel is resized alone, so alpha is not premultiplied.

    Examples:
        >>> image.Resize(150)("cat.jpg").shape  # the photo is 375 high and 500 wide
        (150, 200, 3)
        >>> image.Resize((64, 64), interpolation="bicubic")("cat.jpg").shape
        (64, 64, 3)

    Args:
        size: (height, width), or the length of the shorter side, which keeps the aspect ratio. With None, the longer
            side becomes `max_size`.
        interpolation: Bilinear and bicubic are the fast ones. Use "nearest" for masks.
        max_size: With one number as `size`, the most that the longer side may have. The shorter side then gets less.
        antialias: Must be true, since Pillow always antialiases.

    Raises:
        InvalidArgument: A side is more than 65,535, or a call would give more than 268 million pixels.
    """

    def __init__(
        self,
        size: Size | None,
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        max_size: int | None = None,
        antialias: bool | None = True,
    ) -> None:
        self.size = None if size is None else _sides(size)
        self.interpolation = interpolation_mode(interpolation)
        self.max_size = arguments.optional_integer("max_size", max_size, 1, MAX_SIDE)
        _check_antialias(antialias, self.interpolation)
        if self.size is None and max_size is None:
            raise InvalidArgument("Resize needs size or max_size")
        if self.size and self.max_size and (len(self.size) == 2 or self.max_size <= self.size[0]):
            raise InvalidArgument(f"max_size={max_size} needs a size that is one smaller number, not {size!r}")

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        height, width = self._new_size(*image.size)
        if height * width > MAX_RESIZED_PIXELS:
            raise InvalidArgument(
                f"Resize would turn an image of {image.size} into {(height, width)}, which is more than the limit of "
                f"{MAX_RESIZED_PIXELS:,} pixels. Pass max_size"
            )
        return image.resized(height, width, self.interpolation)

    def _new_size(self, height: int, width: int) -> tuple[int, int]:
        if self.size is not None and len(self.size) == 2:
            return self.size[0], self.size[1]
        short, long = sorted((height, width))
        if self.size is not None:
            short, long = self.size[0], int(self.size[0] * long / short)
        if self.max_size is not None and (self.size is None or long > self.max_size):
            short, long = max(1, int(self.max_size * short / long)), self.max_size
        return (long, short) if width <= height else (short, long)


class CenterCrop(PlannedTransform):
    """Cuts out the middle of the image. A smaller image is padded with zeros.

    Examples:
        >>> image.CenterCrop(224)("cat.jpg").shape
        (224, 224, 3)

    Args:
        size: (height, width), or the side of a square.
    """

    def __init__(self, size: Size) -> None:
        self.size = _height_and_width(size)

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        height, width = image.size
        kept_height = min(height, self.size[0])
        kept_width = min(width, self.size[1])
        top = round((height - kept_height) / 2)
        left = round((width - kept_width) / 2)
        more_rows = self.size[0] - kept_height
        more_columns = self.size[1] - kept_width
        borders = Borders(more_columns // 2, more_rows // 2, (more_columns + 1) // 2, (more_rows + 1) // 2)
        return padded(image.cropped(top, left, kept_height, kept_width), borders)


class RandomCrop(PlannedTransform):
    """Cuts out a rectangle of a fixed size, at a random place.

    To crop a mask as its image was cropped, give both calls generators with the same seed.

    Examples:
        >>> image.RandomCrop(32, padding=4)(np.zeros((32, 32, 3), np.uint8)).shape
        (32, 32, 3)

    Args:
        size: (height, width), or the side of a square.
        padding: Pixels to add first: on all sides, or (left and right, top and bottom), or (left, top, right, bottom).
        pad_if_needed: Whether to pad an image that is too small. Otherwise such an image raises.
        fill: The value of constant padding, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as in `numpy.pad`.

    Raises:
        InvalidArgument: A call gets an image that is smaller than `size`, and `pad_if_needed` is false.
    """

    def __init__(
        self,
        size: Size,
        padding: Size | None = None,
        pad_if_needed: bool = False,
        fill: float | Sequence[float] = 0,
        padding_mode: PaddingMode = "constant",
    ) -> None:
        arguments.one_of("padding_mode", padding_mode, PADDING_MODES)
        self.size = _height_and_width(size)
        self.padding = _borders(padding)
        self.pad_if_needed = bool(pad_if_needed)
        self.fill = tuple(ranges.number_within("fill", value) for value in _as_tuple(fill))
        self.padding_mode = padding_mode

    def draw(self, rng: np.random.Generator, height: int, width: int) -> Box:
        # The box is in the padded image.
        left, top, right, bottom = self._borders_for(height, width)
        spare_rows = height + top + bottom - self.size[0]
        spare_columns = width + left + right - self.size[1]
        if spare_rows < 0 or spare_columns < 0:
            raise InvalidArgument(
                f"RandomCrop cannot cut {self.size} out of an image of {(height, width)}. "
                "Pass pad_if_needed=True, or put a Resize before it"
            )
        return Box(int(rng.integers(spare_rows + 1)), int(rng.integers(spare_columns + 1)), *self.size)

    def _plan(self, image: PendingImage, drawn: Box) -> PendingImage:
        return padded(image, self._borders_for(*image.size), self.padding_mode, self.fill).cropped(*drawn)

    def _borders_for(self, height: int, width: int) -> Borders:
        if not self.pad_if_needed:
            return self.padding
        left, top, right, bottom = self.padding
        missing_rows = max(0, self.size[0] - (height + top + bottom))
        missing_columns = max(0, self.size[1] - (width + left + right))
        return Borders(left + missing_columns, top + missing_rows, right + missing_columns, bottom + missing_rows)


class Pad(PlannedTransform):
    """Adds borders.

    Examples:
        >>> image.Pad((2, 0), padding_mode="reflect")(np.uint8([[1, 2, 3]])).ravel().tolist()
        [3, 2, 1, 2, 3, 2, 1]

    Args:
        padding: Pixels to add: on all sides, or (left and right, top and bottom), or (left, top, right, bottom).
        fill: The value of constant padding, or one for each channel.
        padding_mode: "constant", "edge", "reflect" or "symmetric", as in `numpy.pad`.
    """

    def __init__(
        self, padding: Size, fill: float | Sequence[float] = 0, padding_mode: PaddingMode = "constant"
    ) -> None:
        arguments.one_of("padding_mode", padding_mode, PADDING_MODES)
        self.padding = _borders(padding)
        self.fill = tuple(ranges.number_within("fill", value) for value in _as_tuple(fill))
        self.padding_mode = padding_mode

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        return padded(image, self.padding, self.padding_mode, self.fill)


class RandomResizedCrop(PlannedTransform):
    """Cuts out a rectangle of a random area and shape, and resizes it. This is the crop of ImageNet's recipe.

    Examples:
        >>> crop = image.RandomResizedCrop(224, scale=(0.25, 1.0))
        >>> crop("cat.jpg", np.random.default_rng(0)).shape
        (224, 224, 3)

    Args:
        size: The result's (height, width), or the side of a square.
        scale: The range of the rectangle's share of the image's area.
        ratio: The range of its width divided by its height.
        interpolation: Bilinear and bicubic are the fast ones. Use "nearest" for masks.
        antialias: Must be true, since Pillow always antialiases.
    """

    def __init__(
        self,
        size: Size,
        scale: tuple[float, float] = (0.08, 1.0),
        ratio: tuple[float, float] = (3 / 4, 4 / 3),
        interpolation: Interpolation = InterpolationMode.BILINEAR,
        antialias: bool | None = True,
    ) -> None:
        self.size = _height_and_width(size)
        self.scale = ranges.range_within("scale", scale, 0)
        self.ratio = ranges.positive_range("ratio", ratio)
        self.interpolation = interpolation_mode(interpolation)
        _check_antialias(antialias, self.interpolation)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> Box:
        for _ in range(_CROP_ATTEMPTS):
            area = height * width * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            rows = round(math.sqrt(area / ratio))
            columns = round(math.sqrt(area * ratio))
            if 0 < rows <= height and 0 < columns <= width:
                return Box(int(rng.integers(height - rows + 1)), int(rng.integers(width - columns + 1)), rows, columns)
        return self._largest_central_box(height, width)

    def _plan(self, image: PendingImage, drawn: Box) -> PendingImage:
        return image.cropped(*drawn).resized(*self.size, self.interpolation)

    def _largest_central_box(self, height: int, width: int) -> Box:
        rows = max(1, round(width / self.ratio[0])) if width / height < self.ratio[0] else height
        columns = max(1, round(height * self.ratio[1])) if width / height > self.ratio[1] else width
        return Box((height - rows) // 2, (width - columns) // 2, rows, columns)


class _RandomFlip(PlannedTransform):
    def __init__(self, p: float = 0.5) -> None:
        self.p = ranges.probability(p)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> bool:
        return rng.random() < self.p


class RandomHorizontalFlip(_RandomFlip):
    """Swaps left and right.

    Examples:
        >>> image.RandomHorizontalFlip(p=1)(np.uint8([[1, 2], [3, 4]])).squeeze().tolist()
        [[2, 1], [4, 3]]

    Args:
        p: The probability of the flip.
    """

    def _plan(self, image: PendingImage, drawn: bool) -> PendingImage:
        return image.flipped_horizontally() if drawn else image


class RandomVerticalFlip(_RandomFlip):
    """Swaps top and bottom.

    Examples:
        >>> image.RandomVerticalFlip(p=1)(np.uint8([[1, 2], [3, 4]])).squeeze().tolist()
        [[3, 4], [1, 2]]

    Args:
        p: The probability of the flip.
    """

    def _plan(self, image: PendingImage, drawn: bool) -> PendingImage:
        return image.flipped_vertically() if drawn else image


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return (value,) if isinstance(value, numbers.Number | str) or value is None else tuple(value)


def _sides(size: Size) -> tuple[int, ...]:
    sides = tuple(arguments.integer("size", side, 1, MAX_SIDE) for side in _as_tuple(size))
    if len(sides) not in (1, 2):
        raise InvalidArgument(f"size must be one number or (height, width), not {size!r}")
    return sides


def _height_and_width(size: Size) -> tuple[int, int]:
    sides = _sides(size)
    return sides[0], sides[-1]


def _borders(padding: Size | None) -> Borders:
    widths = [
        arguments.integer("padding", width, 0, MAX_SIDE) for width in _as_tuple(0 if padding is None else padding)
    ]
    if len(widths) not in (1, 2, 4):
        raise InvalidArgument(f"padding must be one, two or four numbers, not {padding!r}")
    return Borders(*widths * (4 // len(widths)))


def _check_antialias(antialias: bool | None, mode: InterpolationMode) -> None:
    if antialias is False and mode not in NEAREST_MODES:
        raise InvalidArgument("images are always resized with antialiasing, as Pillow does. Leave out antialias=False")
