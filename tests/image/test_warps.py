"""Rotations, shears and shifts give Pillow's pixels, and the automatic augmentations have torchvision's draws."""

import collections
import math
import platform

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps
from support.pictures import assert_same_pixels, assert_share, assert_uniform, draws, picture, to_pillow

from dataservice import image
from dataservice.errors import InvalidArgument
from dataservice.image.affine import AffineDraw

pillow_of_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="elsewhere Pillow fuses multiply and add")
every_filter = pytest.mark.parametrize("resample", [Image.NEAREST, Image.BILINEAR, Image.BICUBIC])


def fill_for(pixels):
    return (9, 99, 199)[: pixels.shape[2]]


@pillow_of_x86
@every_filter
@pytest.mark.parametrize("expand", [False, True])
@pytest.mark.parametrize("center", [None, (3, 8)])
def test_a_rotation_equals_pillows(resample, expand, center):
    for seed, degrees in enumerate([0, 90, 180, -90, 45, *np.random.default_rng(0).uniform(-400, 400, 30)]):
        pixels = picture(seed)
        turned = image.RandomRotation((degrees, degrees), resample, expand, center, fill_for(pixels))(pixels)
        assert_same_pixels(turned, to_pillow(pixels).rotate(degrees, resample, expand, center, None, fill_for(pixels)))


def test_a_rotation_beyond_the_range_of_fixed_point_equals_pillows():
    pixels = picture(0, 3, 40_000)
    assert_same_pixels(image.RandomRotation(1).apply(pixels, 0.003), to_pillow(pixels).rotate(0.003))


def test_an_affine_transform_shears_turns_and_scales_around_the_centre_and_then_shifts():
    pixels = np.zeros((101, 101, 1), np.uint8)
    pixels[40, 70] = 255  # 20 to the right of the centre, and 10 above
    drawn = AffineDraw(degrees=90, shift=(3, -25), scale=2, shear_degrees=(45, 0))
    rows, columns, _ = np.nonzero(image.RandomAffine(0, interpolation="bilinear").apply(pixels, drawn))
    assert (columns.mean(), rows.mean()) == (50 + 20 + 3, 50 + 60 - 25)


def test_random_affine_draws_uniformly():
    drawn = draws(image.RandomAffine(30, (0.1, 0.5), (0.5, 2), (-5, 5, 1, 2)), 2000, height=40, width=60)
    assert_uniform([one.degrees for one in drawn], -30, 30)
    assert_uniform([one.scale for one in drawn], 0.5, 2)
    assert_uniform([one.shear_degrees[0] for one in drawn], -5, 5)
    assert_uniform([one.shear_degrees[1] for one in drawn], 1, 2)
    assert {one.shift[0] for one in drawn} == set(range(-6, 7))
    assert {one.shift[1] for one in drawn} == set(range(-20, 21))


def pillow_operation(source, name, amount, resample, fill):
    slope = math.tan(math.radians(math.degrees(math.atan(amount))))
    matrices = {
        "ShearX": (1, slope, 0, 0, 1, 0),
        "ShearY": (1, 0, 0, slope, 1, 0),
        "TranslateX": (1, 0, -int(amount), 0, 1, 0),
        "TranslateY": (1, 0, 0, 0, 1, -int(amount)),
    }
    if name in matrices:
        return source.transform(source.size, Image.AFFINE, matrices[name], resample, fillcolor=fill)
    if hasattr(ImageEnhance, name):
        return getattr(ImageEnhance, name)(source).enhance(1 + amount)
    others = {
        "Identity": lambda: source,
        "Rotate": lambda: source.rotate(amount, resample, fillcolor=fill),
        "Posterize": lambda: ImageOps.posterize(source, amount),
        "Solarize": lambda: ImageOps.solarize(source, 255 * amount),
        "AutoContrast": lambda: ImageOps.autocontrast(source),
        "Equalize": lambda: ImageOps.equalize(source),
    }
    return others[name]()


@pillow_of_x86
@every_filter
@pytest.mark.parametrize("kind", [image.RandAugment, image.TrivialAugmentWide])
def test_the_operations_equal_pillows(kind, resample):
    rng = np.random.default_rng(resample)
    for pixels in map(picture, range(200)):
        transform = kind(interpolation=resample, fill=fill_for(pixels))
        operations = transform.draw(rng, *pixels.shape[:2])
        expected = to_pillow(pixels)
        for name, amount in operations:
            expected = pillow_operation(expected, name, amount, resample, fill_for(pixels))
        assert_same_pixels(transform.apply(pixels, operations), expected)


def amounts_by_name(transform, count, height=40, width=60):
    amounts = collections.defaultdict(list)
    for operations in draws(transform, count, height, width):
        for name, amount in operations:
            amounts[name].append(amount)
    return amounts


def test_rand_augment_has_the_strengths_that_torchvision_gave():
    amounts = amounts_by_name(image.RandAugment(), 500, height=224, width=500)
    signed = {"ShearX": 0.09, "ShearY": 0.09, "TranslateX": 67.97583, "TranslateY": 30.453173, "Rotate": 9}
    signed |= dict.fromkeys(["Brightness", "Color", "Contrast", "Sharpness"], 0.27)
    expected = {name: [-amount, amount] for name, amount in signed.items()}
    expected |= {"Posterize": [7], "Solarize": [0.7], "Identity": [0], "AutoContrast": [0], "Equalize": [0]}
    assert amounts.keys() == expected.keys()
    assert sum(map(len, amounts.values())) == 1000
    for name, values in amounts.items():
        assert sorted(set(values)) == pytest.approx(expected[name], rel=1e-6)


def test_trivial_augment_draws_operation_strength_and_direction_uniformly():
    amounts = amounts_by_name(image.TrivialAugmentWide(), 14_000)
    names = np.repeat(list(amounts), list(map(len, amounts.values())))
    for name in amounts:
        assert_share(names == name, 1 / 14)
    for name, most in {"ShearY": 0.99, "TranslateX": 32, "Rotate": 135, "Color": 0.99}.items():
        assert sorted(set(amounts[name])) == pytest.approx(np.linspace(-most, most, 61), rel=1e-6)
        assert_share(np.signbit(amounts[name]), 0.5)
    assert set(amounts["Posterize"]) == set(range(2, 9))
    assert sorted(set(amounts["Solarize"])) == pytest.approx(np.linspace(0, 1, 31), abs=1e-6)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: image.RandAugment(magnitude=31), "magnitude must be at most 30"),
        (lambda: image.RandAugment(interpolation="lanczos"), "nearest, bilinear or bicubic"),
        (lambda: image.TrivialAugmentWide(fill=300), "fill must be at most 255"),
        (lambda: image.RandomAffine(0, scale=(0, 1)), "scale must be positive"),
        (lambda: image.RandomRotation(9, fill=(1, 2, 3))(picture(0, channels=1)), "Give one number"),
    ],
)
def test_a_mistake_is_refused(make, words):
    with pytest.raises(InvalidArgument, match=words):
        make()
