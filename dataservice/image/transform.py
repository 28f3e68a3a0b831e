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
    """The base class of operations on one image. A subclass defines `apply`, and also `draw` if it is random.

    Call an instance with an image, and optionally with a NumPy generator. Because the random choices are made apart
    from the work on pixels, `Compose.apply_to_clip` can give all frames of a clip the same choices.

    Examples:
        >>> class RandomChannelOrder(image.Transform):
        ...     def draw(self, rng, height, width):
        ...         return rng.permutation(3)
        ...     def apply(self, pixels, drawn):
        ...         return pixels[:, :, drawn]
        >>> RandomChannelOrder()(np.uint8([[[10, 20, 30]]]), np.random.default_rng(0)).tolist()
        [[[30, 10, 20]]]
    """

    def draw(self, rng: np.random.Generator, height: int, width: int) -> Any:
        """Makes all random choices for one image.

        Examples:
            >>> image.RandomCrop(224).draw(np.random.default_rng(0), 375, 500)
            Box(top=129, left=176, height=224, width=224)

        Args:
            rng: The only source of chance that the method may use.
            height: The image's height in pixels.
            width: The image's width in pixels.

        Returns:
            The choices, in any form that `apply` understands. None for a transform that is not random.
        """
        return None

    def apply(self, image: NDArray[Any], drawn: Any) -> NDArray[Any]:
        """Transforms an image with the choices that `draw` has made. The result depends only on the arguments.

        Examples:
            >>> crop = image.RandomCrop(2)
            >>> drawn = crop.draw(np.random.default_rng(0), 4, 4)
            >>> photo, mask = np.zeros((4, 4, 3), np.uint8), np.ones((4, 4, 1), np.uint8)
            >>> crop.apply(photo, drawn).shape, crop.apply(mask, drawn).shape  # the same crop for both
            ((2, 2, 3), (2, 2, 1))

        Args:
            image: An array of (height, width, channels), also after `ChannelsFirst`. It is uint8, or float32 after
                `Normalize` or `ToTensor`. It may not be contiguous, and the method must not change it.
            drawn: What `draw` has returned.

        Returns:
            The transformed image, as an array of (height, width, channels).
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(image, drawn)")

    def __call__(self, data_or_array: ImageInput, rng: np.random.Generator | None = None) -> Any:
        """Transforms one image.

        Args:
            data_or_array: Encoded bytes, a path, a Pillow image, or an array of (height, width, channels).
            rng: The source of random choices, such as the generator that `random_map` passes. Without it they follow
                Python's `random`, which dataservice and PyTorch both seed in their workers.

        Returns:
            A new array. For an encoded image it is uint8 of (height, width, 3), unless the transform says otherwise.

        Raises:
            DataLoss: The file is truncated or damaged, has an unknown format, or has too many pixels.
            InvalidArgument: The transform does not take an image of this shape or dtype.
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
