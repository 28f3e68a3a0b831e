"""Generated images and statistics for the tests of augmentations."""

import math

import numpy as np
from PIL import Image


def picture(seed, height=None, width=None, channels=None):
    """Noise of a random size, over a random part of the range of values. A quarter of them are gray."""
    rng = np.random.default_rng(seed)
    sides = rng.integers(1, 5 if seed % 7 == 6 else 70, 2)
    shape = (height or sides[0], width or sides[1], channels or (1 if seed % 4 == 3 else 3))
    low, high = (0, 255) if seed % 2 == 0 else sorted(rng.integers(0, 256, 2))
    return rng.integers(low, high, shape, np.uint8, endpoint=True)


def to_pillow(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def assert_same_pixels(pixels, pillow_image):
    np.testing.assert_array_equal(pixels, np.atleast_3d(np.asarray(pillow_image)), strict=True)


def draws(transform, count, height=40, width=60):
    rng = np.random.default_rng(0)
    return [transform.draw(rng, height, width) for _ in range(count)]


def assert_share(events, expected):
    """Within four standard errors."""
    assert abs(np.mean(events) - expected) < 4 * math.sqrt(expected * (1 - expected) / len(events))


def assert_uniform(values, low, high):
    """By the Kolmogorov-Smirnov test, at a level of 0.0001."""
    shares = (np.sort(values) - low) / (high - low)
    assert 0 <= shares[0] <= shares[-1] <= 1
    assert np.abs(shares - np.linspace(0, 1, len(shares))).max() < 2.23 / math.sqrt(len(shares))
