"""Accepts whatever a transform is called with: encoded bytes, a path, a Pillow image, an array or a tensor."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import tensors
from dataservice.errors import InvalidArgument
from dataservice.image import decoding
from dataservice.image.origins import ArrayOrigin, JpegOrigin
from dataservice.image.pending import PendingImage
from dataservice.sources import image_pixels, jpeg_file

ImageInput = Any
"""Encoded bytes, a path, a Pillow image, or an array of (height, width, channels) or (height, width)."""

_MAX_USUAL_CHANNELS = 4


def as_pending(image: ImageInput, *, draft: bool = False) -> PendingImage:
    """Of a JPEG file, only the header is read."""
    if not isinstance(image, decoding.ENCODED_TYPES):
        return PendingImage.of(ArrayOrigin(_checked_layout(as_array(image))))
    data, name = decoding.read_encoded(image)
    with image_pixels.errors_named(name):
        jpeg = jpeg_file.open_jpeg(data)
        if jpeg is None:
            return PendingImage.of(ArrayOrigin(image_pixels.decode_with_pillow(data, keeps_depth=False)))
    return PendingImage.of(JpegOrigin(jpeg, name, may_reduce=draft))


def as_array(image: Any) -> NDArray[Any]:
    """An array of three dimensions, in the layout that the image has."""
    if isinstance(image, np.ndarray) or tensors.is_tensor(image):
        array = np.asarray(image)
    elif isinstance(image, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        array = _array_of_pillow_image(image)
    else:
        raise TypeError(
            f"a transform takes one image, as bytes, a path, an array or a Pillow image, not {type(image).__name__}. "
            "For samples with a label, write: random_map(lambda sample, rng: (transform(sample[0], rng), sample[1]))"
        )
    if array.ndim == 1 and array.dtype == np.uint8:
        raise InvalidArgument("the image has one dimension. If it holds an encoded file, pass its .tobytes()")
    if array.ndim not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise InvalidArgument(
            f"an image must be numbers of (height, width, channels), not {array.dtype} of shape {array.shape}. "
            "For the frames of a clip, call Compose.apply_to_clip"
        )
    return array[:, :, None] if array.ndim == 2 else array


def _checked_layout(array: NDArray[Any]) -> NDArray[Any]:
    if array.shape[0] in (1, 3) and array.shape[2] > _MAX_USUAL_CHANNELS:
        raise InvalidArgument(
            f"the image has the shape {array.shape}, but a transform takes (height, width, channels). Pass "
            "np.moveaxis(image, 0, -1), or put this transform into one Compose with the step that gave that layout"
        )
    return array


def _array_of_pillow_image(image: Any) -> NDArray[Any]:
    if image.mode in ("P", "PA"):
        raise InvalidArgument(
            'the Pillow image has a palette. Pass image.convert("RGB") for its colours, or np.asarray(image) for the '
            "indices of a mask"
        )
    if image.mode in ("CMYK", "YCbCr"):
        return np.asarray(image.convert("RGB"))
    return np.asarray(image.convert("L") if image.mode == "1" else image)
