"""The resizes that our own kernel lacks: other filters, and pixels that are not uint8."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import InvalidArgument
from dataservice.image.interpolation import InterpolationMode
from dataservice.sources import extras

NEAREST_MODES = (InterpolationMode.NEAREST, InterpolationMode.NEAREST_EXACT)  # Pillow has only the exact one


def resize(pixels: NDArray[Any], height: int, width: int, mode: InterpolationMode) -> NDArray[Any]:
    """Keeps the dtype. Each channel is resized alone."""
    if mode in NEAREST_MODES:
        return pixels.take(_nearest(pixels.shape[0], height), axis=0).take(_nearest(pixels.shape[1], width), axis=1)
    dtype = pixels.dtype
    if dtype.kind != "f" and (dtype.kind == "b" or dtype.itemsize > 2):
        raise InvalidArgument(
            f"{dtype} pixels cannot be resized with {mode.value} interpolation. For a mask, pass "
            'interpolation="nearest". Otherwise convert the image to float32'
        )
    planes = np.moveaxis(pixels if dtype == np.uint8 else pixels.astype(np.float32), 2, 0)
    resized = np.stack([_resize_plane(plane, height, width, mode) for plane in planes], axis=2)
    if dtype.kind in "iu" and dtype != np.uint8:
        limits = np.iinfo(dtype)
        resized = np.clip(np.rint(resized), limits.min, limits.max)
    return resized.astype(dtype, copy=False)


def _nearest(size: int, new_size: int) -> NDArray[Any]:
    """The position that Pillow takes for each new one."""
    positions = np.arange(size, dtype=np.int32)[None]
    nearest: NDArray[Any] = _resize_plane(positions, 1, new_size, InterpolationMode.NEAREST)[0]
    return nearest


def _resize_plane(plane: NDArray[Any], height: int, width: int, mode: InterpolationMode) -> NDArray[Any]:
    pillow = extras.require("PIL.Image", f"resizing {plane.dtype} pixels with {mode.value} interpolation")
    image = pillow.fromarray(np.ascontiguousarray(plane))
    return np.asarray(image.resize((width, height), pillow.Resampling[mode.name]))
