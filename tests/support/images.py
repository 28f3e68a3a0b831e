"""Makes images for tests, and gives what Pillow makes of them."""

import io

import numpy as np
import PIL
from PIL import Image, ImageOps

HAS_PILLOW_13 = int(PIL.__version__.partition(".")[0]) >= 13


def picture(height, width, channels=3, seed=0):
    """Waves, sharp edges and some noise, so that a JPEG file has both short and long codes."""
    rng = np.random.default_rng(seed)
    y, x, channel = np.ogrid[:height, :width, :channels]
    waves = 128 + 90 * np.sin(x * rng.uniform(0.02, 0.4) + 2 * channel) * np.cos(y * rng.uniform(0.02, 0.4) + channel)
    edges = 110 * ((x // 11 + y // 7 + channel) % 3 == 0)
    noise = rng.normal(0, 40, (height, width, channels)) * ((x + y) // 24 % 2)
    return np.clip(waves + edges + noise, 0, 255).astype(np.uint8)


def encoded(pixels, format="JPEG", mode=None, **options):
    image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    file = io.BytesIO()
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def exif_with(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif


def opened(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


def resized(image, height, width, resample=Image.BILINEAR):
    """As Pillow 13 resizes. Earlier versions may order the two passes otherwise, so they get one pass at a time."""
    if not HAS_PILLOW_13:
        is_height_first = image.height - height > max(0, 2 * (image.width - width))
        image = image.resize((image.width, height) if is_height_first else (width, image.height), resample)
    return image.resize((width, height), resample)


def random_box(rng, height, width):
    """(top, left, height, width). Tiny boxes, and boxes at the edges, are common."""
    top, bottom = _random_span(rng, height)
    left, right = _random_span(rng, width)
    return top, left, bottom - top, right - left


def _random_span(rng, size):
    count = int(rng.integers(1, (min(size, 4) if rng.random() < 0.25 else size) + 1))
    start = int(rng.choice([0, size - count, rng.integers(size - count + 1)], p=[0.15, 0.15, 0.7]))
    return start, start + count
