"""Turns whatever a transform is called with into an array of (height, width, channels)."""

import os
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice.sources import image_pixels

ImageInput = Any
"""Encoded bytes, a path, a Pillow image, or an array."""


def as_array(image: ImageInput) -> NDArray[Any]:
    if isinstance(image, str | os.PathLike):
        with open(image, "rb") as file:
            image = file.read()
    if isinstance(image, bytes | bytearray | memoryview):
        return image_pixels.decode(bytes(image), False)
    return np.atleast_3d(np.asarray(image))
