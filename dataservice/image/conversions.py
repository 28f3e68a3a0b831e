"""The steps with which torchvision's recipes change an image's type. Where those give a tensor, these give an array."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import arguments
from dataservice.errors import InvalidArgument
from dataservice.image import other_steps
from dataservice.image.inputs import as_array
from dataservice.image.pending import PendingImage
from dataservice.image.transform import PlannedTransform
from dataservice.image.values import ChannelsFirst

_DTYPES = ("uint8", "float16", "float32", "float64")
_MOST_CHANNELS = 4


class ToImage(ChannelsFirst):
    """torchvision's name for `ChannelsFirst`. Any transform may still follow it.

    Examples:
        >>> image.ToImage()("cat.jpg").shape
        (3, 375, 500)
    """


class PILToTensor(ChannelsFirst):
    """torchvision's older name for `ChannelsFirst`.

    Examples:
        >>> image.PILToTensor()("cat.jpg").shape
        (3, 375, 500)
    """


class Identity(PlannedTransform):
    """Changes nothing.

    Examples:
        >>> image.Identity()(np.uint8([[[1, 2, 3]]])).tolist()
        [[[1, 2, 3]]]
    """

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        return image


class ToPureTensor(Identity):
    """Changes nothing, since results are always plain arrays.

    Examples:
        >>> type(image.Compose([image.ToImage(), image.ToPureTensor()])("cat.jpg"))
        <class 'numpy.ndarray'>
    """


class ToDtype(PlannedTransform):
    """Converts between uint8 and floats.

    Examples:
        >>> image.ToDtype(np.float32, scale=True)(np.uint8([[0, 255]])).ravel()
        array([0., 1.], dtype=float32)

    Args:
        dtype: uint8, float16, float32 or float64, of NumPy or of torch.
        scale: Whether 0 to 255 in uint8 corresponds to 0 to 1 in floats. Otherwise the values are kept.
    """

    def __init__(self, dtype: Any, scale: bool = False) -> None:
        is_of_torch = type(dtype).__module__ == "torch"
        self.dtype = str(dtype).removeprefix("torch.") if is_of_torch else np.dtype(dtype).name
        arguments.one_of("dtype", self.dtype, _DTYPES)
        self.scale = bool(scale)

    def _plan(self, image: PendingImage, drawn: None) -> PendingImage:
        if self.dtype == "float32":
            return image.with_values(self._converted)
        return image.replaced_by(self._converted(image.pixels()))

    def _converted(self, pixels: NDArray[Any]) -> NDArray[Any]:
        if pixels.dtype.name not in _DTYPES:
            raise InvalidArgument(f"{type(self).__name__} converts uint8 and floats, not {pixels.dtype}. Use ToTensor")
        is_float = pixels.dtype.kind == "f"
        if is_float and self.dtype == "uint8":
            pixels = (pixels * np.float32(255.999) if self.scale else pixels).clip(0, 255)  # 256 equal intervals
        elif self.scale and not is_float and self.dtype != "uint8":
            work_type = np.promote_types(self.dtype, np.float32)
            pixels = np.multiply(pixels, 1 / 255, dtype=work_type)
        return pixels.astype(self.dtype, copy=False)


class ConvertImageDtype(ToDtype):
    """torchvision's older name for `ToDtype(dtype, scale=True)`.

    Examples:
        >>> image.ConvertImageDtype(np.float32)(np.uint8([[0, 255]])).ravel()
        array([0., 1.], dtype=float32)

    Args:
        dtype: uint8, float16, float32 or float64, of NumPy or of torch.
    """

    def __init__(self, dtype: Any = np.float32) -> None:
        super().__init__(dtype, scale=True)


class ToPILImage:
    """Gives a Pillow image, for the function after it. Floats are taken to lie between 0 and 1.

    Examples:
        >>> from PIL import ImageOps
        >>> transform = image.Compose([image.CenterCrop(224), image.ToPILImage(), ImageOps.invert, image.ToTensor()])
        >>> transform("cat.jpg").shape
        (3, 224, 224)
    """

    def __call__(self, image: Any) -> Any:
        pixels = as_array(image)
        if pixels.shape[0] <= _MOST_CHANNELS < pixels.shape[2]:
            pixels = pixels.transpose(1, 2, 0)
        if pixels.dtype.kind == "f":
            pixels = (pixels * 255).clip(0, 255).astype(np.uint8)
        return other_steps.pillow_image(pixels)

    def __repr__(self) -> str:
        return "ToPILImage()"


class Lambda:
    """Calls a function. `Compose` takes the function itself just as well.

    Examples:
        >>> centered = image.Compose([image.ToTensor(), image.Lambda(lambda pixels: pixels * 2 - 1)])
        >>> centered(np.uint8([[0, 255]])).ravel().tolist()
        [-1.0, 1.0]

    Args:
        lambd: A function of one image, which is a NumPy array unless the function before it returned something else.
    """

    def __init__(self, lambd: Callable[[Any], Any]) -> None:
        arguments.function("lambd", lambd)
        self.lambd = lambd

    def __call__(self, image: Any) -> Any:
        return self.lambd(image)

    def __repr__(self) -> str:
        return f"Lambda({self.lambd!r})"
