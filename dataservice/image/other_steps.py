"""Lets transforms work together with other steps: plain functions, and torchvision's transforms."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import tensors
from dataservice.errors import InvalidArgument
from dataservice.sources import extras


def call(step: Callable[[Any], Any], image: Any, channels_first: bool) -> Any:
    """`channels_first` is the layout of `image`, if that is an array."""
    if isinstance(image, np.ndarray) and _is_of_torchvision(step):
        return step(_for_torchvision(step, image, channels_first))
    try:
        return step(image)
    except AttributeError as error:
        if isinstance(error.obj, np.ndarray) and (remedy := _remedy(str(error.name))) is not None:
            raise AttributeError(f"{error}. A function in a Compose gets a NumPy array. {remedy}") from error
        raise


def refuse_torchvision_as_caller() -> None:
    """For the `__call__` of a transform. The steps after it in a v2 container would silently skip its array."""
    caller = sys._getframe(1).f_back
    if caller is not None and str(caller.f_globals.get("__name__")).startswith("torchvision.transforms.v2."):
        raise InvalidArgument(
            "a transform of dataservice.image stands inside one of torchvision's v2, whose other steps would skip the "
            "NumPy array that it gives. Use image.Compose and image.RandomApply, which also take torchvision's steps"
        )


def is_pillow_image(image: Any) -> bool:
    return isinstance(image, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def pillow_image(pixels: NDArray[Any]) -> Any:
    """From (height, width, channels)."""
    pillow = extras.require("PIL.Image", "A Pillow image")
    return pillow.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def _is_of_torchvision(step: object) -> bool:
    return any(kind.__module__.startswith("torchvision.transforms.") for kind in type(step).__mro__)


def _for_torchvision(step: object, pixels: NDArray[Any], channels_first: bool) -> Any:
    """What the step would get in torchvision's own Compose. Its v2 transforms would silently skip an array."""
    if channels_first:
        return tensors.leaf_to_torch(pixels)
    if pixels.dtype != np.uint8:
        name = type(step).__name__
        raise InvalidArgument(f"torchvision's {name} takes {pixels.dtype} only with the channels first. Add ToImage()")
    return pillow_image(np.atleast_3d(pixels))


def _remedy(attribute: str) -> str | None:
    if hasattr(getattr(sys.modules.get("PIL.Image"), "Image", None), attribute):
        return "For a Pillow image, put image.ToPILImage() directly before the function"
    if hasattr(getattr(sys.modules.get("torch"), "Tensor", None), attribute):
        return "For a tensor, put torch.from_numpy directly before the function"
    return None
