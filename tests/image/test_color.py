"""The colour transforms give Pillow's pixels, by the calls that torchvision makes on a Pillow image."""

import collections
import platform

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support.pictures import assert_same_pixels, assert_share, assert_uniform, draws, picture, to_pillow

from dataservice import image
from dataservice.errors import InvalidArgument

pillow_of_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere Pillow fuses multiply and add")


def pillow_hue(source, turns):
    if source.mode == "L":
        return source
    hue, saturation, value = source.convert("HSV").split()
    hue = hue.point(lambda level: (level + int(turns * 255)) % 256)
    return Image.merge("HSV", (hue, saturation, value)).convert("RGB")


@pillow_of_x86
def test_color_jitter_equals_pillow():
    enhancers = {
        "brightness": ImageEnhance.Brightness,
        "contrast": ImageEnhance.Contrast,
        "saturation": ImageEnhance.Color,
    }
    jitter = image.ColorJitter(0.9, 0.9, (0, 5), 0.5)
    for seed, changes in enumerate(draws(jitter, 200)):
        expected = to_pillow(picture(seed))
        for name, amount in changes:
            expected = pillow_hue(expected, amount) if name == "hue" else enhancers[name](expected).enhance(amount)
        assert_same_pixels(jitter.apply(picture(seed), changes), expected)


@pillow_of_x86
@pytest.mark.parametrize("first", range(3))
def test_the_hue_of_a_million_colours_equals_pillows(first):
    numbers = np.arange(first, 2**24, 17, dtype="<u4")
    colors = numbers.view(np.uint8).reshape(1, -1, 4)[..., :3]
    turns = (0.0, 0.3, -0.11)[first]
    shifted = image.ColorJitter().apply(colors, [("hue", turns)])
    assert_same_pixels(shifted, pillow_hue(to_pillow(np.ascontiguousarray(colors)), turns))


@pytest.mark.parametrize(
    ("transform", "by_pillow"),
    [
        (image.Grayscale(), lambda source: source.convert("L")),
        (image.Grayscale(3), lambda source: source.convert("L").convert("RGB")),
        (image.RandomGrayscale(1), lambda source: source.convert("L").convert(source.mode)),
        (image.RandomGrayscale(0), lambda source: source),
        (image.RandomInvert(1), ImageOps.invert),
        (image.RandomEqualize(1), ImageOps.equalize),
        (image.RandomAutocontrast(1), ImageOps.autocontrast),
        (image.RandomSolarize(128, 1), lambda source: ImageOps.solarize(source, 128)),
        (image.RandomSolarize(99.5, 1), lambda source: ImageOps.solarize(source, 99.5)),
        (image.RandomPosterize(3, 1), lambda source: ImageOps.posterize(source, 3)),
        (image.RandomAdjustSharpness(0, 1), lambda source: ImageEnhance.Sharpness(source).enhance(0)),
        (image.RandomAdjustSharpness(1.75, 1), lambda source: ImageEnhance.Sharpness(source).enhance(1.75)),
        (image.ColorJitter((1e9, 1e9)), lambda source: source.point(lambda level: 255 * bool(level))),
    ],
    ids=lambda value: repr(value) if isinstance(value, image.Transform) else "",
)
def test_an_adjustment_equals_pillows(transform, by_pillow):
    for pixels in [*map(picture, range(60)), np.full((30, 30, 3), 9, np.uint8)]:
        assert_same_pixels(transform(pixels), by_pillow(to_pillow(pixels)))


def test_color_jitter_draws_uniform_amounts_in_a_uniform_order():
    drawn = draws(image.ColorJitter(0.4, 1.5, (0.5, 0.7), 0.1), 3000)
    limits = {"brightness": (0.6, 1.4), "contrast": (0, 2.5), "saturation": (0.5, 0.7), "hue": (-0.1, 0.1)}
    for name, (low, high) in limits.items():
        assert_uniform([dict(changes)[name] for changes in drawn], low, high)
    orders = [tuple(dict(changes)) for changes in drawn]
    assert len(collections.Counter(orders)) == 24
    for order in set(orders):
        assert_share([order == other for other in orders], 1 / 24)


def test_a_jitter_of_zero_is_left_out_since_hsv_would_lose_precision():
    assert draws(image.ColorJitter(0, (1, 1), None, 0), 1) == [[]]


def test_random_grayscale_has_its_probability():
    assert_share(draws(image.RandomGrayscale(), 4000), 0.1)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: image.ColorJitter(-0.1), "brightness must be at least 0"),
        (lambda: image.ColorJitter(hue=0.6), "hue must be at most 0.5"),
        (lambda: image.ColorJitter(contrast=(1.2, 0.8)), r"contrast must be \(min, max\)"),
        (lambda: image.ColorJitter(saturation=float("nan")), "saturation must be finite"),
        (lambda: image.RandomGrayscale(20), "p must be at most 1"),
        (lambda: image.Grayscale(2), "must be one of 1, 3"),
        (lambda: image.RandomGrayscale(0)(np.zeros((8, 8, 3), np.float32)), "Put it before ToTensor"),
        (lambda: image.ColorJitter(0.1)(np.zeros((8, 8, 4), np.uint8)), "1 or 3 channels"),
    ],
)
def test_a_mistake_is_refused(make, words):
    with pytest.raises(InvalidArgument, match=words):
        make()
