"""The ways to sample an image between its pixels."""

import enum
from typing import Any, Literal, TypeAlias

from dataservice.errors import InvalidArgument


class InterpolationMode(enum.Enum):
    """The filters that sample an image between its pixels, under torchvision's names.

    An `interpolation` argument also takes a mode's value, such as "bilinear", torchvision's mode, or Pillow's constant.
    Resizes take all modes. Rotations and shears take `NEAREST`, `BILINEAR` and `BICUBIC`.

    Examples:
        >>> enlarge = image.Resize((1, 4), interpolation=image.InterpolationMode.NEAREST)
        >>> enlarge(np.uint8([[0, 100]])).ravel().tolist()
        [0, 0, 100, 100]
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


_Name = Literal["nearest", "nearest-exact", "bilinear", "bicubic", "box", "hamming", "lanczos"]
Interpolation: TypeAlias = InterpolationMode | enum.Enum | _Name | int
"""A mode, its name, torchvision's mode, or Pillow's constant."""

_PILLOW_CONSTANTS: dict[Any, str] = dict(enumerate(["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]))


def interpolation_mode(value: Interpolation) -> InterpolationMode:
    name = value.value if isinstance(value, enum.Enum) else value
    try:
        return InterpolationMode(_PILLOW_CONSTANTS.get(name, name))
    except (TypeError, ValueError):
        raise InvalidArgument(
            f'interpolation must be an InterpolationMode or its name, such as "bilinear", not {value!r}'
        ) from None
