"""Transforms that change colours or sharpness. They take uint8 images with 1 or 3 channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.image import adjustments, ranges
from dataservice.image.adjustments import Pixels, packed
from dataservice.image.transform import Transform

_Jitter = float | Sequence[float] | None

_JITTERS: dict[str, Callable[[Pixels, float], Pixels]] = {
    "brightness": adjustments.brightness,
    "contrast": adjustments.contrast,
    "saturation": adjustments.saturation,
    "hue": adjustments.hue,
}


class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue by uniform random amounts, in a random order.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.ColorJitter(0.4, 0.4, 0.4, 0.1)("cat.jpg").shape
        (375, 500, 3)
        >>> image.ColorJitter(brightness=(2, 2))(np.uint8([[[10, 20, 200]]])).tolist()
        [[[20, 40, 255]]]

    Args:
        brightness: The range (min, max) of the factor. A number `b` means (max(0, 1 - b), 1 + b).
        contrast: The same for contrast.
        saturation: The same for saturation.
        hue: The range of the shift, in turns of the colour circle from -0.5 to 0.5. A number `h` means (-h, h).
    """

    def __init__(
        self, brightness: _Jitter = None, contrast: _Jitter = None, saturation: _Jitter = None, hue: _Jitter = None
    ) -> None:
        self.brightness = _jitter_range("brightness", brightness, 1, 0, math.inf)
        self.contrast = _jitter_range("contrast", contrast, 1, 0, math.inf)
        self.saturation = _jitter_range("saturation", saturation, 1, 0, math.inf)
        self.hue = _jitter_range("hue", hue, 0, -0.5, 0.5)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> list[tuple[str, float]]:
        # The name and the amount of each change, in order.
        changes = [(name, rng.uniform(*limits)) for name in _JITTERS if (limits := getattr(self, name)) is not None]
        rng.shuffle(changes)
        return changes

    def apply(self, image: NDArray[Any], drawn: list[tuple[str, float]]) -> Pixels:
        pixels = packed(image, self)
        for name, amount in drawn:
            pixels = _JITTERS[name](pixels, amount)
        return pixels


def _jitter_range(name: str, value: _Jitter, neutral: float, low: float, high: float) -> ranges.Range | None:
    """None if nothing is to change. A hue shift of 0 is not the same, since the way through HSV loses precision."""
    if value is None:
        return None
    limits = ranges.range_around(name, value, neutral, low, high)
    return None if limits == (neutral, neutral) else limits


class Grayscale(Transform):
    """Replaces each pixel by its luma, as Pillow's mode "L" does.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.Grayscale()(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76]]]

    Args:
        num_output_channels: 1, or 3 for three equal channels.
    """

    def __init__(self, num_output_channels: int = 1) -> None:
        self.num_output_channels = arguments.integer("num_output_channels", num_output_channels)
        arguments.one_of("num_output_channels", self.num_output_channels, (1, 3))

    def apply(self, image: NDArray[Any], drawn: None) -> Pixels:
        return adjustments.grayscale(packed(image, self), self.num_output_channels)


class _RandomAdjustment(Transform):
    """Calls `_adjust` with the probability `p`."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = ranges.probability(p)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> bool:
        return rng.random() < self.p

    def apply(self, image: NDArray[Any], drawn: bool) -> Pixels:
        pixels = packed(image, self)  # a wrong image is refused every time, and not only by chance
        return self._adjust(pixels) if drawn else pixels

    def _adjust(self, image: Pixels) -> Pixels:
        raise NotImplementedError


class RandomGrayscale(_RandomAdjustment):
    """Makes an image gray at random, and keeps its number of channels.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.RandomGrayscale(p=1)(np.uint8([[[255, 0, 0]]])).tolist()
        [[[76, 76, 76]]]

    Args:
        p: The probability of the change.
    """

    def __init__(self, p: float = 0.1) -> None:
        super().__init__(p)

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.grayscale(image, image.shape[2])


class RandomSolarize(_RandomAdjustment):
    """Inverts, at random, all values from a threshold up.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.RandomSolarize(128, p=1)(np.uint8([[100, 200]])).ravel().tolist()
        [100, 55]

    Args:
        threshold: The lowest value that is inverted, on the scale from 0 to 255.
        p: The probability of the change.
    """

    def __init__(self, threshold: float, p: float = 0.5) -> None:
        self.threshold = ranges.number_within("threshold", threshold)
        super().__init__(p)

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.solarize(image, self.threshold)


class RandomPosterize(_RandomAdjustment):
    """Keeps, at random, only the highest bits of each value.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.RandomPosterize(bits=2, p=1)(np.uint8([[63, 100, 255]])).ravel().tolist()
        [0, 64, 192]

    Args:
        bits: How many bits to keep, from 0 to 8.
        p: The probability of the change.
    """

    def __init__(self, bits: int, p: float = 0.5) -> None:
        self.bits = arguments.integer("bits", bits, 0, 8)
        super().__init__(p)

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.posterize(image, self.bits)


class RandomAdjustSharpness(_RandomAdjustment):
    """Sharpens or softens an image at random.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> spot = np.uint8([[0, 0, 0], [0, 130, 0], [0, 0, 0]])
        >>> image.RandomAdjustSharpness(2, p=1)(spot)[1].ravel().tolist()
        [0, 210, 0]

    Args:
        sharpness_factor: 0 gives a smoothed image, 1 the original, and 2 a sharper one.
        p: The probability of the change.
    """

    def __init__(self, sharpness_factor: float, p: float = 0.5) -> None:
        self.sharpness_factor = ranges.number_within("sharpness_factor", sharpness_factor, 0)
        super().__init__(p)

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.sharpness(image, self.sharpness_factor)


class RandomInvert(_RandomAdjustment):
    """Replaces an image by its negative at random.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.RandomInvert(p=1)(np.uint8([[0, 55]])).ravel().tolist()
        [255, 200]

    Args:
        p: The probability of the change.
    """

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.invert(image)


class RandomAutocontrast(_RandomAdjustment):
    """Stretches each channel, at random, so that its values reach from 0 to 255.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.RandomAutocontrast(p=1)(np.uint8([[100, 110, 151]])).ravel().tolist()
        [0, 50, 255]

    Args:
        p: The probability of the change.
    """

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.autocontrast(image)


class RandomEqualize(_RandomAdjustment):
    """Equalizes the histogram of each channel at random.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> dark = image.decode("cat.jpg") // 4
        >>> int(dark.max()), int(image.RandomEqualize(p=1)(dark).max())
        (63, 255)

    Args:
        p: The probability of the change.
    """

    def _adjust(self, image: Pixels) -> Pixels:
        return adjustments.equalize(image)
