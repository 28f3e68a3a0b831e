"""The base class of image transforms, which keeps their random choices apart from their work on pixels."""

import random
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.image import other_steps
from dataservice.image.inputs import ImageInput, as_array, as_pending
from dataservice.image.origins import ArrayOrigin
from dataservice.image.pending import PendingImage


class Transform:
    """An operation on one image. A subclass defines `apply`, and also `draw` if it is random.

    `apply` always gets an array of (height, width, channels). The array is uint8 unless `Normalize` or `ToTensor`
    came before, which give float32. After `ChannelsFirst`, `Compose` still passes (height, width, channels), and
    restores the layout afterwards. `apply` must not change the array that it gets, which may not be contiguous.

    Example:
        >>> class RandomInvert(image.Transform):
        ...     def draw(self, rng, height, width):
        ...         return rng.random() < 0.5
        ...     def apply(self, pixels, drawn):
        ...         return 255 - pixels if drawn else pixels
    """

    def draw(self, rng: np.random.Generator, height: int, width: int) -> Any:
        """Makes all random choices for an image of this size, and returns them for `apply`."""
        return None

    def apply(self, image: NDArray[Any], drawn: Any) -> NDArray[Any]:
        """Returns the transformed image. The result depends only on the arguments."""
        raise NotImplementedError(f"{type(self).__name__} must define apply(image, drawn)")

    def __call__(self, data_or_array: ImageInput, rng: np.random.Generator | None = None) -> Any:
        """Transforms one image.

        Args:
            data_or_array: Encoded bytes, a path, a Pillow image, or an array of (height, width, channels).
            rng: The source of random choices, such as the generator that `random_map` passes. Without it they follow
                Python's `random`, which dataservice and PyTorch both seed in their workers.
        """
        other_steps.refuse_torchvision_as_caller()
        rng = generator(rng)
        image = as_pending(data_or_array)
        return self._add_to(image, self.draw(rng, *image.size)).result()

    def _add_to(self, image: PendingImage, drawn: Any) -> PendingImage:
        """The image after this transform."""
        return image.replaced_by(as_array(self.apply(image.pixels(), drawn)))

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({arguments})"


class PlannedTransform(Transform):
    """A transform that only notes its work on a `PendingImage`. A subclass defines `_plan` instead of `apply`."""

    def _plan(self, image: PendingImage, drawn: Any) -> PendingImage:
        raise NotImplementedError

    def apply(self, image: NDArray[Any], drawn: Any) -> NDArray[Any]:
        return self._plan(PendingImage.of(ArrayOrigin(as_array(image))), drawn).result()

    def _add_to(self, image: PendingImage, drawn: Any) -> PendingImage:
        has_own_apply = type(self).apply is not PlannedTransform.apply  # as a user's subclass may
        return super()._add_to(image, drawn) if has_own_apply else self._plan(image, drawn)


def generator(rng: np.random.Generator | None) -> np.random.Generator:
    """Returns `rng`, or without one a new generator that is seeded from Python's `random`."""
    if rng is None:
        return np.random.default_rng(random.getrandbits(64))
    if not isinstance(rng, np.random.Generator):
        raise TypeError(
            f"rng must be a numpy.random.Generator or None, not {type(rng).__name__}. "
            "A transform takes one image, so pass the label around it: lambda s, rng: (transform(s[0], rng), s[1])"
        )
    return rng
