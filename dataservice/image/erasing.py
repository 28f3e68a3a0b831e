"""Random erasing, after Zhong et al., "Random Erasing Data Augmentation" (2020)."""

import functools
import math
import numbers
import statistics
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.transform import Transform

_ATTEMPTS = 10


class Erasure(NamedTuple):
    top: int
    left: int
    height: int
    width: int
    noise_seed: int


class RandomErasing(Transform):
    """Overwrites a random rectangle. It may stand before or after `Normalize`.

    Examples:
        >>> erased = image.RandomErasing(p=1, value=9)(np.zeros((32, 32, 3), np.uint8), np.random.default_rng(0))
        >>> np.unique(erased).tolist()
        [0, 9]

    Args:
        p: The probability of erasing. Nothing is erased if 10 drawn rectangles in a row do not fit.
        scale: The range of the rectangle's share of the image's area.
        ratio: The range of its height over its width. The logarithm is uniform.
        value: What is written: a number, a number for each channel, or "random". That is standard normal noise in
            an image of floats, and uniform noise in one of integers.
        inplace: Has no effect. The caller's array is never changed.
    """

    def __init__(
        self,
        p: float = 0.5,
        scale: Sequence[float] = (0.02, 0.33),
        ratio: Sequence[float] = (0.3, 3.3),
        value: float | Sequence[float] | Literal["random"] = 0,
        inplace: bool = False,
    ) -> None:
        self.p = ranges.probability(p)
        self.scale = ranges.range_within("scale", scale, 0, 1)
        self.ratio = ranges.positive_range("ratio", ratio)
        self.value = _checked_value(value)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> Erasure | None:
        if rng.random() >= self.p:
            return None
        for _ in range(_ATTEMPTS):
            area = height * width * rng.uniform(*self.scale)
            ratio = math.exp(rng.uniform(math.log(self.ratio[0]), math.log(self.ratio[1])))
            rows = round(math.sqrt(area * ratio))
            columns = round(math.sqrt(area / ratio))
            if rows < height and columns < width:
                top = int(rng.integers(height - rows + 1))
                left = int(rng.integers(width - columns + 1))
                return Erasure(top, left, rows, columns, noise_seed=int(rng.integers(2**63)))
        return None

    def apply(self, image: NDArray[Any], drawn: Erasure | None) -> NDArray[Any]:
        self._check_fits(image)
        if drawn is None:
            return image
        result = image.copy(order="K")  # in the same order in memory, which may be channels first
        rectangle = result[drawn.top : drawn.top + drawn.height, drawn.left : drawn.left + drawn.width]
        if isinstance(self.value, str):
            rectangle[...] = _noise(drawn.noise_seed, rectangle.shape, image.dtype)
        else:
            rectangle[...] = np.array(self.value, image.dtype)
        return result

    def _check_fits(self, image: NDArray[Any]) -> None:
        if isinstance(self.value, str):
            return
        channels = image.shape[2]
        if len(self.value) not in (1, channels):
            raise InvalidArgument(f"RandomErasing has {len(self.value)} values, for an image of shape {image.shape}")
        if image.dtype.kind in "iu":
            limits = np.iinfo(image.dtype)
            if not all(limits.min <= value <= limits.max for value in self.value):
                raise InvalidArgument(f"RandomErasing's value {self.value} does not fit into {image.dtype} pixels")


def _checked_value(value: Any) -> tuple[float, ...] | str:
    if isinstance(value, str):
        arguments.one_of("value", value, ("random",))
        return value
    values = [value] if isinstance(value, numbers.Real) else value
    if not isinstance(values, Sequence):
        raise TypeError(f'value must be a number, a number for each channel, or "random", not {value!r}')
    return tuple(arguments.real("value", one) for one in values)


def _noise(seed: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    rng = np.random.default_rng(seed)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    count = math.prod(shape)
    indices = rng.bit_generator.random_raw(count // 4 + 1).astype("<u8", copy=False).view("<u2")
    return _normal_quantiles().take(indices[:count].reshape(shape))


@functools.cache
def _normal_quantiles() -> NDArray[np.float32]:
    """65,536 equally likely values. Looking one up is several times as fast as NumPy's normal draw."""
    normal = statistics.NormalDist()
    lower = np.array([normal.inv_cdf((index + 0.5) / 2**16) for index in range(2**15)], np.float32)
    return np.concatenate([lower, -lower[::-1]])
