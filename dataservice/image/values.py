"""Brings an image into the form that a model takes: floats, normalised, and with the channels first."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import InvalidArgument
from dataservice.image import ranges
from dataservice.image.pending import PendingImage
from dataservice.image.transform import PlannedTransform


class Normalize(PlannedTransform):
    """Gives `(value - mean) / std` for each channel, in float32. uint8 and uint16 are first scaled to 0 to 1.

    Examples:
        >>> image.Normalize(mean=0.5, std=0.5)(np.uint8([[0, 255]])).ravel()
        array([-1., 1.], dtype=float32)

    Args:
        mean: One number for each channel, or one for all.
        std: Likewise.
        inplace: Has no effect. The caller's array is never changed.

    Raises:
        InvalidArgument: `std` is zero, or the numbers do not match the image's channels. Also if a mean above 1 meets
            uint8 or uint16 pixels.
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float], inplace: bool = False) -> None:
        self.mean = _numbers("mean", mean)
        self.std = _numbers("std", std)
        if not np.array(self.std, np.float32).all():
            raise InvalidArgument(f"std must not be zero, but is {std!r}")

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        return image.with_values(self._normalized)

    def _normalized(self, pixels: NDArray[Any]) -> NDArray[np.float32]:
        channels = pixels.shape[2]
        if len(self.mean) not in (1, channels) or len(self.std) not in (1, channels):
            raise InvalidArgument(
                f"Normalize has {len(self.mean)} means and {len(self.std)} deviations, but the image has {channels} "
                'channels. Give one for each channel, or for a Pillow image call convert("RGB") first'
            )
        if pixels.dtype.kind == "u" and max(self.mean) > 1:
            raise InvalidArgument(
                f"Normalize scales {pixels.dtype} pixels to 0 to 1 first, so mean={self.mean} is too large. "
                f"Divide mean and std by {np.iinfo(pixels.dtype).max}"
            )
        values = _unit_floats(pixels) - np.array(self.mean, np.float32)
        values /= np.array(self.std, np.float32)
        return values


class ChannelsFirst(PlannedTransform):
    """Lays the result out as (channels, height, width), which PyTorch's models take. It keeps the dtype.

    uint8 has a quarter of the bytes of float32. With a GPU it pays to end with this step, and to normalise on the GPU.

    Examples:
        >>> pixels = image.Compose([image.CenterCrop(224), image.ChannelsFirst()])("cat.jpg")
        >>> pixels.shape, pixels.dtype
        ((3, 224, 224), dtype('uint8'))
    """

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        return image._replace(channels_first=True)


class ToTensor(PlannedTransform):
    """Gives float32 of (channels, height, width), with uint8 and uint16 scaled to 0 to 1.

    The result is a NumPy array, which PyTorch's default collation and `distribute(framework="torch")` make a tensor.

    Examples:
        >>> pixels = image.Compose([image.CenterCrop(224), image.ToTensor()])("cat.jpg")
        >>> pixels.shape, pixels.dtype
        ((3, 224, 224), dtype('float32'))
    """

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        return image.with_values(_unit_floats)._replace(channels_first=True)


def _unit_floats(pixels: NDArray[Any]) -> NDArray[np.float32]:
    if pixels.dtype.kind in "fb":
        return pixels.astype(np.float32, copy=False)
    if pixels.dtype.kind != "u" or pixels.dtype.itemsize > 2:
        raise InvalidArgument(
            f"{pixels.dtype} pixels have no fixed range. Convert them to uint8, or scale them to floats"
        )
    return pixels.astype(np.float32) / np.float32(256**pixels.dtype.itemsize - 1)


def _numbers(name: str, values: Any) -> tuple[float, ...]:
    numbers = tuple(ranges.number_within(name, value) for value in np.asarray(values).reshape(-1).tolist())
    if not numbers:
        raise InvalidArgument(f"{name} must not be empty")
    return numbers
