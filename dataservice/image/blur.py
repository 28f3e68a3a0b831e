"""The Gaussian blur."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice._native import augment
from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.transform import Transform

_NEGLIGIBLE_WEIGHT = 2.0**-26
"""Relative to the centre's. float32 would lose a smaller one in the sum."""


class GaussianBlur(Transform):
    """Blurs a uint8 or float32 image by a random amount. The image is mirrored at its edges.

    Examples:
        >>> image.GaussianBlur((3, 1), sigma=1.0)(np.uint8([[0, 0, 100, 0, 0]])).ravel().tolist()
        [0, 27, 45, 27, 0]

    Args:
        kernel_size: An odd number of pixels, or (width, height). Half of it must be less than the image's side.
        sigma: The standard deviation in pixels, or the range (min, max) to draw it from.
    """

    def __init__(self, kernel_size: int | Sequence[int], sigma: float | Sequence[float] = (0.1, 2.0)) -> None:
        across, down = (arguments.integer("kernel_size", size, 1) for size in _pair("kernel_size", kernel_size))
        if across % 2 == 0 or down % 2 == 0:
            raise InvalidArgument(f"kernel_size must be odd, not {kernel_size!r}")
        self.kernel_size = (across, down)
        self.sigma = ranges.positive_range("sigma", _pair("sigma", sigma))

    def draw(self, rng: np.random.Generator, height: int, width: int) -> float:
        return rng.uniform(*self.sigma)

    def apply(self, image: NDArray[Any], drawn: float) -> NDArray[Any]:
        if image.dtype not in (np.uint8, np.float32):
            raise InvalidArgument(f"GaussianBlur needs uint8 or float32 pixels, not {image.dtype}")
        height, width = image.shape[:2]
        across, down = self.kernel_size
        if across // 2 >= width or down // 2 >= height:
            raise InvalidArgument(
                f"GaussianBlur's kernel_size of {self.kernel_size} is too large for an image of height {height} and "
                f"width {width}. It may be at most {(2 * width - 1, 2 * height - 1)}"
            )
        return augment.blur(np.ascontiguousarray(image), _half_kernel(down, drawn), _half_kernel(across, drawn))


def _pair(name: str, value: Any) -> tuple[Any, Any]:
    if isinstance(value, numbers.Real):
        return value, value
    if not isinstance(value, Sequence) or len(value) not in (1, 2):
        raise TypeError(f"{name} must be a number or a pair of numbers, not {value!r}")
    return value[0], value[-1]


def _half_kernel(size: int, sigma: float) -> NDArray[np.float32]:
    """The weights from the centre outwards. NumPy's `exp` is not used, since its last bits depend on the CPU."""
    weights = []
    for distance in range(size // 2 + 1):
        deviations = distance / sigma
        weight = math.exp(-0.5 * deviations * deviations)
        if weight < _NEGLIGIBLE_WEIGHT:
            break
        weights.append(weight)
    total = 2 * math.fsum(weights) - weights[0]
    return np.array([weight / total for weight in weights], np.float32)
