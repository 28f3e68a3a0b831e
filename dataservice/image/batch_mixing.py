"""MixUp and CutMix, which mix each image of a batch, and its label, with the one before it.

The methods are those of Zhang et al., "mixup" (2018), and of Yun et al., "CutMix" (2019).
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments, nest, tensors
from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.transform import generator

_IMAGE_BATCH_AXES = 4
_MOST_CHANNELS = 4

_LabelsGetter = Callable[[Any], Any] | Literal["default"]


def batch_and_generator(inputs: tuple[Any, ...], rng: np.random.Generator | None) -> tuple[Any, np.random.Generator]:
    """Reads the arguments (batch), (images, labels), or either one with a generator after it."""
    if inputs and rng is None and (inputs[-1] is None or isinstance(inputs[-1], np.random.Generator)):
        rng = inputs[-1]
        inputs = inputs[:-1]
    return inputs[0] if len(inputs) == 1 else inputs, generator(rng)


class BatchMixer:
    """Finds the images and the labels of a batch, and mixes the labels. A subclass mixes the images."""

    def __init__(self, alpha: float, num_classes: int | None, labels_getter: _LabelsGetter) -> None:
        self.alpha = ranges.number_within("alpha", alpha)
        if self.alpha <= 0:
            raise InvalidArgument(f"alpha must be positive, not {alpha}")
        self.num_classes = arguments.optional_integer("num_classes", num_classes, 1)
        if labels_getter != "default":
            arguments.function("labels_getter", labels_getter)
        self._labels_getter = labels_getter

    def __call__(self, *inputs: Any, rng: np.random.Generator | None = None) -> Any:
        """Returns the batch with mixed images, and with labels as probabilities of (batch, classes).

        Args:
            inputs: The images and the labels, or one tuple or dict that holds them. They are NumPy arrays or torch
                tensors. Every array with 4 or more axes counts as images, and all else is passed on unchanged.
            rng: The source of random choices. It may also follow the inputs, as it does under `random_map`.

        Raises:
            InvalidArgument: The batch has no images or no labels, or a label does not fit `num_classes`.
        """
        batch, rng = batch_and_generator(inputs, rng)
        labels = self._labels_of(batch)
        all_images = [leaf for leaf in _leaves(batch) if _is_array(leaf) and leaf.ndim >= _IMAGE_BATCH_AXES]
        if not all_images:
            raise InvalidArgument(f"{self._name} found no images in the batch. They need 4 axes: batch, and 3 more")
        for images in all_images:
            if len(images) != len(labels):
                raise InvalidArgument(f"{self._name} got {len(images)} images, but {len(labels)} labels")

        # Rounding to float32 hides the last bits, in which the mathematical libraries of machines differ.
        own_share = float(np.float32(rng.beta(self.alpha, self.alpha)))
        mixed_images, own_share = self._mix_images(all_images, own_share, rng)
        mixed = {id(images): result for images, result in zip(all_images, mixed_images, strict=True)}
        mixed[id(labels)] = _mix_with_previous(self._probabilities(labels), own_share)
        return nest.map_leaves(lambda leaf: mixed.get(id(leaf), leaf), batch)

    def _mix_images(self, all_images: list[Any], own_share: float, rng: np.random.Generator) -> tuple[list[Any], float]:
        """Returns the mixed arrays, and the share that each image really has in its result."""
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _labels_of(self, batch: Any) -> Any:
        labels = _default_labels(batch) if self._labels_getter == "default" else self._labels_getter(batch)
        if not _is_array(labels) or not any(leaf is labels for leaf in _leaves(batch)):
            raise InvalidArgument(
                f"{self._name} found no array of labels in the batch. Call it after batch(), with (images, labels) or "
                'a dict that has "labels". Or pass a labels_getter that returns one of the arrays in the batch'
            )
        return labels

    def _probabilities(self, labels: Any) -> Any:
        if labels.ndim == 2 and self.num_classes in (None, labels.shape[1]):
            if _is_floating(labels):
                return labels
            return labels.float() if tensors.is_tensor(labels) else labels.astype(np.float32)
        if labels.ndim != 1:
            raise InvalidArgument(
                f"{self._name} needs labels of shape (batch,) or (batch, {self.num_classes or 'classes'}), "
                f"not {tuple(labels.shape)}"
            )
        if self.num_classes is None:
            raise InvalidArgument(f"{self._name} needs num_classes, since the labels are numbers of classes")
        classes = tensors.leaf_to_numpy(labels)
        if classes.dtype.kind not in "iu":
            raise InvalidArgument(f"{self._name} needs integers as the numbers of classes, not {classes.dtype}")
        unknown = classes[(classes < 0) | (classes >= self.num_classes)]
        if unknown.size:
            raise InvalidArgument(f"{self._name} got the label {unknown[0]}, but num_classes is {self.num_classes}")
        one_hot = np.zeros((len(classes), self.num_classes), np.float32)
        one_hot[np.arange(len(classes)), classes] = 1
        return tensors.leaf_to_torch(one_hot).to(labels.device) if tensors.is_tensor(labels) else one_hot

    def __repr__(self) -> str:
        return f"{self._name}(alpha={self.alpha}, num_classes={self.num_classes})"


class MixUp(BatchMixer):
    """Blends each image of a batch, and its label, with the one before it. uint8 images are rounded and stay uint8.

    Shuffle before batching. The batch may hold NumPy arrays or torch tensors, with the channels first or last. The
    labels become probabilities of (batch, classes).

    Examples:
        >>> samples = Dataset.from_arrays((np.zeros((8, 32, 32, 3), np.uint8), np.arange(8)))
        >>> batches = samples.shuffle().batch(4).random_map(image.MixUp(alpha=0.2, num_classes=10))
        >>> images, probabilities = next(iter(batches))
        >>> images.shape, probabilities.shape
        ((4, 32, 32, 3), (4, 10))

    Args:
        alpha: An image's own share is drawn from Beta(alpha, alpha), once for the batch.
        num_classes: How many classes there are. It may be left out if the labels are already probabilities.
        labels_getter: A function that picks the labels from a batch. By default they are a tuple's second item, or
            the value of a dict's key that has "label" in it.
    """

    def __init__(
        self, *, alpha: float = 1.0, num_classes: int | None = None, labels_getter: _LabelsGetter = "default"
    ) -> None:
        super().__init__(alpha, num_classes, labels_getter)

    def _mix_images(self, all_images: list[Any], own_share: float, rng: np.random.Generator) -> tuple[list[Any], float]:
        return [_mix_with_previous(images, own_share) for images in all_images], own_share


class CutMix(BatchMixer):
    """Pastes into each image of a batch a rectangle of the one before it, and mixes their labels by area.

    Shuffle before batching. The batch may hold NumPy arrays or torch tensors, with the channels first or last. The
    labels become probabilities of (batch, classes).

    Examples:
        >>> mix = image.CutMix(num_classes=10)
        >>> images, probabilities = mix(np.zeros((4, 32, 32, 3), np.uint8), np.arange(4))  # as in a collate_fn
        >>> images.shape, probabilities.shape
        ((4, 32, 32, 3), (4, 10))

    Args:
        alpha: The share of an image that is kept is drawn from Beta(alpha, alpha), once for the batch. The rectangle
            has a uniform random centre, and is cut off at the image's edges.
        num_classes: How many classes there are. It may be left out if the labels are already probabilities.
        labels_getter: A function that picks the labels from a batch. By default they are a tuple's second item, or
            the value of a dict's key that has "label" in it.
        channels_first: Whether the channels come before the height and the width. By default they are the axis that
            is at most 4 long. Where that does not decide, a tensor has them first, and an array is refused.
    """

    def __init__(
        self,
        *,
        alpha: float = 1.0,
        num_classes: int | None = None,
        labels_getter: _LabelsGetter = "default",
        channels_first: bool | None = None,
    ) -> None:
        super().__init__(alpha, num_classes, labels_getter)
        self.channels_first = channels_first

    def _mix_images(self, all_images: list[Any], own_share: float, rng: np.random.Generator) -> tuple[list[Any], float]:
        layouts = [self._has_channels_first(images) for images in all_images]
        sizes = {
            tuple(images.shape[-2:] if channels_first else images.shape[-3:-1])
            for images, channels_first in zip(all_images, layouts, strict=True)
        }
        if len(sizes) > 1:
            raise InvalidArgument(f"CutMix needs images of one height and width, not {sorted(sizes)}")
        height, width = sizes.pop()
        half_side = math.sqrt(1 - own_share) / 2
        rows = _span_around(int(rng.integers(height)), int(half_side * height), height)
        columns = _span_around(int(rng.integers(width)), int(half_side * width), width)
        mixed = [
            _paste_from_previous(images, (rows, columns) if channels_first else (rows, columns, slice(None)))
            for images, channels_first in zip(all_images, layouts, strict=True)
        ]
        pasted_area = (rows.stop - rows.start) * (columns.stop - columns.start)
        return mixed, 1 - pasted_area / (height * width)

    def _has_channels_first(self, images: Any) -> bool:
        if self.channels_first is not None:
            return self.channels_first
        may_be_first = min(images.shape[1:-2]) <= _MOST_CHANNELS  # clips have frames before or after the channels
        may_be_last = images.shape[-1] <= _MOST_CHANNELS
        if may_be_last and min(images.shape[-3:-1]) > _MOST_CHANNELS:
            return False
        if (may_be_first and not may_be_last) or tensors.is_tensor(images):
            return True
        raise InvalidArgument(
            f"CutMix cannot tell which axis of {images.shape} has the channels. Pass channels_first=True or False"
        )


def _span_around(center: int, radius: int, size: int) -> slice:
    return slice(max(center - radius, 0), min(center + radius, size))


def _paste_from_previous(images: Any, rectangle: tuple[slice, ...]) -> Any:
    result = images.clone() if tensors.is_tensor(images) else images.copy()
    source = images[(..., *rectangle)]
    target = result[(..., *rectangle)]
    target[1:] = source[:-1]
    target[:1] = source[-1:]
    return result


def _mix_with_previous(batch: Any, own_share: float) -> Any:
    """Multiplies and adds in separate operations, so that no CPU fuses them and rounds differently."""
    if not tensors.is_tensor(batch):
        return _mix_array_with_previous(batch, own_share)
    values = batch if batch.is_floating_point() else batch.float()
    mixed = values.roll(1, 0).mul_(1 - own_share).add_(values.mul(own_share))
    return mixed if batch.is_floating_point() else mixed.round_().to(batch.dtype)


def _mix_array_with_previous(batch: NDArray[Any], own_share: float) -> NDArray[Any]:
    work_type = np.promote_types(batch.dtype, np.float32).type
    if batch.ndim < _IMAGE_BATCH_AXES:
        mixed: NDArray[Any] = np.roll(batch, 1, 0) * work_type(1 - own_share) + batch * work_type(own_share)
        return mixed.astype(batch.dtype, copy=False)
    result = np.empty(batch.shape, batch.dtype)
    own = np.empty(batch.shape[1:], work_type)
    previous = np.empty_like(own)
    for index in range(len(batch)):  # one image at a time stays in the processor's cache
        np.multiply(batch[index], own_share, out=own, dtype=work_type)
        np.multiply(batch[index - 1], 1 - own_share, out=previous, dtype=work_type)
        own += previous
        result[index] = own if _is_floating(batch) else np.rint(own, out=own)
    return result


def _is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or tensors.is_tensor(value)


def _is_floating(array: Any) -> bool:
    return bool(array.is_floating_point() if tensors.is_tensor(array) else array.dtype.kind not in "biu")


def _leaves(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    nest.map_leaves(leaves.append, batch)
    return leaves


def _default_labels(batch: Any) -> Any:
    """A tuple's second item. In a dict, the value of "labels", or else of the first key that has "label" in it."""
    holder = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else batch
    if not isinstance(holder, dict):
        return None if holder is batch else holder
    keys = [key for key in holder if "label" in str(key).lower()]
    exact_keys = [key for key in keys if str(key).lower() == "labels"]
    return holder[(exact_keys or keys)[0]] if keys else None
