"""Runs transforms one after another, on one image or on the frames of a clip."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.dataset.primitives import seeding
from dataservice.errors import InvalidArgument
from dataservice.image import other_steps
from dataservice.image.inputs import ImageInput, as_array, as_pending
from dataservice.image.origins import ArrayOrigin
from dataservice.image.pending import PendingImage
from dataservice.image.transform import Transform, generator

Step = Transform | Callable[[Any], Any]


class Chooser:
    """A step that decides at random which of its transforms run. `Compose` runs the chosen ones in its place."""

    def _choose(self, rng: np.random.Generator) -> list[Step]:
        raise NotImplementedError


class Compose:
    """Runs transforms in order. Given a JPEG file, it draws the crop first, and decodes only that part.

    The result is the same as if the whole image had been decoded, and each step had run alone.

    A transform that only torchvision has may stand among the steps. It gets a Pillow image, or a tensor once the
    channels are first, and draws from torch's generator. Put `ToPILImage()` before a function for Pillow images.

    Examples:
        >>> transform = image.Compose([image.RandomResizedCrop(224), image.RandomHorizontalFlip()])
        >>> photos = Dataset.from_image_folder("pets", decode=False).shuffle()
        >>> data = photos.random_map(lambda sample, rng: (transform(sample[0], rng), sample[1])).batch(4)
        >>> pixels, labels = next(iter(data))
        >>> pixels.shape, pixels.dtype
        ((4, 224, 224, 3), dtype('uint8'))

    Args:
        transforms: Transforms, other `Compose` objects, and any functions of one image. A function gets an array of
            its own, or whatever the function before it returned.
        draft: Whether a JPEG file may be decoded at a half, a quarter or an eighth of its size, where a resize to no
            more than that follows. This is faster for large photographs, but changes the pixels.
    """

    def __init__(self, transforms: Iterable[Step], *, draft: bool = False) -> None:
        self.transforms = list(transforms)
        self.draft = bool(draft)
        for step in self.transforms:
            arguments.function("each transform", step)
            if isinstance(step, type) and issubclass(step, Transform):
                raise TypeError(f"Compose got the class {step.__name__}. Write {step.__name__}(...)")

    def __call__(self, data_or_array: ImageInput, rng: np.random.Generator | None = None) -> Any:
        """Transforms one image.

        Args:
            data_or_array: Encoded bytes, a path, a Pillow image, or an array of (height, width, channels).
            rng: The source of random choices, such as the generator that `random_map` passes. Without it they follow
                Python's `random`, which dataservice and PyTorch both seed in their workers.

        Returns:
            A new array of uint8 (height, width, 3) for an encoded image, unless a step gives something else.

        Raises:
            DataLoss: The file is truncated or damaged, has an unknown format, or has too many pixels.
            InvalidArgument: A step does not take an image of this shape or dtype.
        """
        other_steps.refuse_torchvision_as_caller()
        (result,) = self._run([data_or_array], generator(rng))
        return result

    def apply_to_clip(self, frames: Iterable[ImageInput], rng: np.random.Generator | None = None) -> NDArray[Any]:
        """Transforms the frames of a clip, with the same random choices for all frames.

        Examples:
            >>> transform = image.Compose([image.RandomCrop(64), image.RandomHorizontalFlip()])
            >>> transform.apply_to_clip(np.zeros((8, 90, 120, 3), np.uint8)).shape
            (8, 64, 64, 3)

        Args:
            frames: Images of one size, or an array of (frames, height, width, channels).
            rng: The source of random choices. Without it they follow Python's `random`.

        Returns:
            The transformed frames, stacked along a first axis.

        Raises:
            InvalidArgument: There is no frame, or the frames differ in size.
        """
        frames = list(frames)
        if not frames:
            raise InvalidArgument("a clip needs at least one frame")
        return np.stack(self._run(frames, generator(rng)))

    def __repr__(self) -> str:
        return f"Compose({self.transforms!r}{', draft=True' if self.draft else ''})"

    def _run(self, inputs: list[Any], rng: np.random.Generator) -> list[Any]:
        """Between steps, each image is a `PendingImage`, or else whatever a function returned."""
        draft = self._allows_draft()
        images: list[Any] = [as_pending(image, draft=draft) for image in inputs]
        channels_first = False
        for step in _chosen_steps(self.transforms, rng):
            if _is_transform(step):
                assert isinstance(step, Transform)
                images = _transform_all(step, [_pending_again(image, channels_first) for image in images], rng)
                channels_first = images[0].channels_first
            else:
                images = _call_on_all(step, list(map(_finished, images)), channels_first)
                channels_first = channels_first and not other_steps.is_pillow_image(images[0])
        return list(map(_finished, images))

    def _allows_draft(self) -> bool:
        return self.draft or any(type(step) is Compose and step._allows_draft() for step in self.transforms)


def _chosen_steps(steps: list[Step], rng: np.random.Generator) -> Iterator[Step]:
    """Replaces each `Compose` and `Chooser` by the steps within it that run this time."""
    for step in steps:
        if type(step) is Compose:
            yield from _chosen_steps(step.transforms, rng)
        elif isinstance(step, Chooser):
            yield from _chosen_steps(step._choose(rng), rng)
        else:
            yield step


def _is_transform(step: Step) -> bool:
    """A subclass with a `__call__` of its own is called like any function."""
    return type(step).__call__ is Transform.__call__


def _transform_all(transform: Transform, images: list[PendingImage], rng: np.random.Generator) -> list[PendingImage]:
    size = images[0].size
    for image in images[1:]:
        if image.size != size:
            raise InvalidArgument(f"the frames of a clip must have one size, but have {size} and {image.size}")
    drawn = transform.draw(rng, *size)
    return [transform._add_to(image, drawn) for image in images]


def _call_on_all(function: Callable[[Any], Any], images: list[Any], channels_first: bool) -> list[Any]:
    """A function that draws from the global generators draws the same for every frame."""
    results = []
    for image in images[:-1]:
        with seeding.generators_kept():
            results.append(other_steps.call(function, image, channels_first))
    return [*results, other_steps.call(function, images[-1], channels_first)]


def _finished(image: Any) -> Any:
    return image.result() if isinstance(image, PendingImage) else image


def _pending_again(image: Any, channels_first: bool) -> PendingImage:
    """A function is taken to keep the layout that it got."""
    if isinstance(image, PendingImage):
        return image
    if not channels_first:
        return as_pending(image)
    array = as_array(image)
    pixels = array.transpose(1, 2, 0) if np.ndim(image) == 3 else array
    return PendingImage.of(ArrayOrigin(pixels), channels_first=True)
