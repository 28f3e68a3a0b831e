"""RandAugment and TrivialAugmentWide, which draw from the same 14 operations.

The methods are those of Cubuk et al., "RandAugment" (2020), and of Müller and Hutter, "TrivialAugment" (2021). The
strengths are those that torchvision gives them.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.image import adjustments, warping
from dataservice.image.adjustments import Pixels, packed
from dataservice.image.interpolation import Interpolation, InterpolationMode
from dataservice.image.transform import Transform
from dataservice.image.warping import Fill

_ENHANCEMENTS = {
    "Brightness": adjustments.brightness,
    "Color": adjustments.saturation,
    "Contrast": adjustments.contrast,
    "Sharpness": adjustments.sharpness,
}
_SIGNED = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *_ENHANCEMENTS)
_NAMES = ("Identity", *_SIGNED, "Posterize", "Solarize", "AutoContrast", "Equalize")


class Operation(NamedTuple):
    name: str
    amount: float


class _Limits(NamedTuple):
    """What the operations do at the highest magnitude."""

    shear: float
    shift_x: float
    shift_y: float
    degrees: float
    enhancement: float
    dropped_bits: int


class _DrawnOperations(Transform):
    """Applies the list of operations that a subclass draws."""

    def __init__(self, num_magnitude_bins: int, interpolation: Interpolation, fill: Fill) -> None:
        self.num_magnitude_bins = arguments.integer("num_magnitude_bins", num_magnitude_bins, 2)
        self.interpolation = warping.checked_interpolation(interpolation)
        self.fill = warping.checked_fill(fill)

    def _draw_operation(self, rng: np.random.Generator, magnitude: int, limits: _Limits) -> Operation:
        name = _NAMES[rng.integers(len(_NAMES))]
        amount = _amount(name, magnitude, self.num_magnitude_bins - 1, limits)
        is_reversed = name in _SIGNED and rng.random() < 0.5
        return Operation(name, -amount if is_reversed else amount)

    def apply(self, image: NDArray[Any], drawn: list[Operation]) -> Pixels:
        pixels = packed(image, self)
        for name, amount in drawn:
            pixels = self._apply_operation(pixels, name, amount)
        return pixels

    def _apply_operation(self, image: Pixels, name: str, amount: float) -> Pixels:
        match name:
            case "Identity":
                return image
            case "ShearX" | "ShearY":
                degrees = math.degrees(math.atan(amount))
                shear = (degrees, 0.0) if name == "ShearX" else (0.0, degrees)
                return warping.affine(image, self.interpolation, self.fill, shear_degrees=shear, center=(0, 0))
            case "TranslateX" | "TranslateY":
                shift = (int(amount), 0) if name == "TranslateX" else (0, int(amount))
                # A shift by whole pixels gives the same with any interpolation.
                return warping.affine(image, InterpolationMode.NEAREST, self.fill, shift=shift)
            case "Rotate":
                return warping.rotate(image, self.interpolation, self.fill, amount)
            case "Posterize":
                return adjustments.posterize(image, int(amount))
            case "Solarize":
                return adjustments.solarize(image, 255 * amount)
            case "AutoContrast":
                return adjustments.autocontrast(image)
            case "Equalize":
                return adjustments.equalize(image)
        return _ENHANCEMENTS[name](image, 1 + amount)


def _amount(name: str, magnitude: int, top_magnitude: int, limits: _Limits) -> float:
    match name:
        case "ShearX" | "ShearY":
            return _between(0, limits.shear, magnitude, top_magnitude)
        case "TranslateX":
            return _between(0, limits.shift_x, magnitude, top_magnitude)
        case "TranslateY":
            return _between(0, limits.shift_y, magnitude, top_magnitude)
        case "Rotate":
            return _between(0, limits.degrees, magnitude, top_magnitude)
        case "Posterize":
            dropped_bits = np.float32(magnitude) / np.float32(top_magnitude / limits.dropped_bits)
            return round(float(np.float32(8) - dropped_bits))
        case "Solarize":
            return _between(1, 0, magnitude, top_magnitude)
    return _between(0, limits.enhancement, magnitude, top_magnitude) if name in _ENHANCEMENTS else 0.0


def _between(first: float, last: float, steps: int, all_steps: int) -> float:
    """Rounds as `torch.linspace` does, in float32 from the nearer end. A last bit can decide a pixel of a shift."""
    start = np.float32(first)
    end = np.float32(last)
    step = float((end - start) / np.float32(all_steps))
    is_near_start = steps < (all_steps + 1) // 2
    value = float(start) + step * steps if is_near_start else float(end) - step * (all_steps - steps)
    return float(np.float32(value))


class RandAugment(_DrawnOperations):
    """Applies some operations at one fixed strength. Each is drawn uniformly from 14, with a random direction.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> transform = image.Compose([image.RandomResizedCrop(224), image.RandAugment(num_ops=2, magnitude=9)])
        >>> transform("cat.jpg").shape
        (224, 224, 3)

    Args:
        num_ops: How many operations are applied.
        magnitude: Their strength, from 0 to `num_magnitude_bins - 1`.
        num_magnitude_bins: How many strengths there are.
        interpolation: Nearest, bilinear or bicubic, for shears and rotations.
        fill: The value outside the image, or a value for each channel. The default is black.
    """

    def __init__(
        self,
        num_ops: int = 2,
        magnitude: int = 9,
        num_magnitude_bins: int = 31,
        interpolation: Interpolation = InterpolationMode.NEAREST,
        fill: Fill = None,
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)
        self.num_ops = arguments.integer("num_ops", num_ops)
        self.magnitude = arguments.integer("magnitude", magnitude, 0, self.num_magnitude_bins - 1)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> list[Operation]:
        share = 150 / 331
        limits = _Limits(
            shear=0.3, shift_x=share * width, shift_y=share * height, degrees=30, enhancement=0.9, dropped_bits=4
        )
        return [self._draw_operation(rng, self.magnitude, limits) for _ in range(self.num_ops)]


class TrivialAugmentWide(_DrawnOperations):
    """Applies one of 14 operations. The operation, its strength and its direction are drawn uniformly.

    The image must be uint8 with 1 or 3 channels, so put this step before `ToTensor` and `Normalize`.

    Examples:
        >>> image.TrivialAugmentWide(interpolation="bilinear")("cat.jpg").shape
        (375, 500, 3)

    Args:
        num_magnitude_bins: How many strengths there are.
        interpolation: Nearest, bilinear or bicubic, for shears and rotations.
        fill: The value outside the image, or a value for each channel. The default is black.
    """

    def __init__(
        self, num_magnitude_bins: int = 31, interpolation: Interpolation = InterpolationMode.NEAREST, fill: Fill = None
    ) -> None:
        super().__init__(num_magnitude_bins, interpolation, fill)

    def draw(self, rng: np.random.Generator, height: int, width: int) -> list[Operation]:
        limits = _Limits(shear=0.99, shift_x=32, shift_y=32, degrees=135, enhancement=0.99, dropped_bits=6)
        magnitude = int(rng.integers(self.num_magnitude_bins))
        return [self._draw_operation(rng, magnitude, limits)]
