"""The ways to sample an image between its pixels."""

import enum
from typing import Any, TypeAlias

from dataservice.errors import InvalidArgument


class InterpolationMode(enum.Enum):
    """torchvision's names for the filters. Each transform says which of them it takes.

    Example:
        >>> turn = image.RandomRotation(15, interpolation=image.InterpolationMode.BILINEAR)
    """

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


Interpolation: TypeAlias = InterpolationMode | enum.Enum | str | int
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
