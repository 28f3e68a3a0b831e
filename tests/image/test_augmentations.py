"""What holds for every augmentation, and the transforms that choose among others."""

import hashlib
import pickle
import random

import numpy as np
import pytest
from support.pictures import assert_share, picture

from dataservice import Dataset, image

DIGESTS = [
    (image.ColorJitter(0.8, 0.8, 0.8, 0.5), "7bb33e2a24b1bfab"),
    (image.RandomGrayscale(0.5), "3464140fe1c04cb1"),
    (image.GaussianBlur(23), "3fe4bb6eef74de53"),
    (image.RandAugment(3, 20), "de7d47d4459f1a49"),
    (image.TrivialAugmentWide(interpolation="bilinear"), "9b0cba3011c40d1c"),
    (image.RandomRotation(180, "bicubic"), "c36a1169e3612b3b"),
    (image.RandomAffine(20, (0.1, 0.1), (0.5, 2), 10, "bilinear"), "b3a4cffedea0c136"),
    (image.RandomErasing(value="random"), "90de2996fe22c267"),
    (image.RandomApply([image.RandomRotation(9, expand=True), image.RandomErasing(1)]), "03bbeaaf235fc79f"),
]
TRANSFORMS = [transform for transform, _ in DIGESTS]


def name_of(value):
    return type(value).__name__


def digest_of(transform):
    """Follows NumPy's streams of random numbers, as all draws of a pipeline do."""
    rng = np.random.default_rng(0)
    results = (transform(picture(seed, 37, 53), rng).tobytes() for seed in range(40))
    return hashlib.sha256(b"".join(results)).hexdigest()[:16]


@pytest.mark.parametrize(("transform", "digest"), DIGESTS, ids=name_of)
def test_the_bits_are_the_same_on_every_machine(transform, digest):
    assert digest_of(transform) == digest
    assert digest_of(pickle.loads(pickle.dumps(transform))) == digest


@pytest.mark.parametrize("transform", TRANSFORMS, ids=name_of)
def test_a_read_only_view_gives_the_same_as_its_copy(transform):
    view = picture(0, 60, 40).transpose(1, 0, 2)[::-1, ::2]
    view.flags.writeable = False
    for seed in range(20):
        expected = transform(view.copy(), np.random.default_rng(seed))
        np.testing.assert_array_equal(transform(view, np.random.default_rng(seed)), expected)


@pytest.mark.parametrize("transform", TRANSFORMS, ids=name_of)
def test_the_frames_of_a_clip_share_their_draws(transform):
    for seed in range(10):
        first, second = image.Compose([transform]).apply_to_clip([picture(0, 30, 30)] * 2, np.random.default_rng(seed))
        np.testing.assert_array_equal(first, second)


def test_without_a_generator_the_draws_follow_pythons():
    transform = image.Compose(TRANSFORMS)
    results = []
    for seed in (1, 1, 2):
        random.seed(seed)
        results.append(transform(picture(0, 30, 30)).tobytes())
    assert results[0] == results[1] != results[2]


def test_workers_give_the_batches_of_the_inline_run():
    transform = image.Compose(TRANSFORMS[:-1])
    samples = Dataset.from_arrays((np.stack([picture(0, 30, 30)] * 24), np.arange(24) % 3))
    batches = samples.map(lambda sample: (transform(sample[0]), sample[1])).batch(4)
    batches = batches.random_map(image.CutMix(num_classes=3))
    with batches.distribute(executors=2) as loader:
        served = [images.tobytes() + labels.tobytes() for images, labels in loader]
    assert served == [images.tobytes() + labels.tobytes() for images, labels in batches]
    assert len(set(served)) == 6


def appending(digit):
    return lambda pixels: pixels * 10 + digit


def outcomes(transform):
    rng = np.random.default_rng(0)
    return np.array([transform(np.zeros((1, 1, 1), np.uint8), rng).item() for _ in range(1000)])


def test_random_apply_runs_all_or_none():
    results = outcomes(image.RandomApply([appending(1), appending(2)], p=0.8))
    assert set(results) == {0, 12}
    assert_share(results == 12, 0.8)


def test_random_choice_runs_one_by_its_weight():
    results = outcomes(image.RandomChoice([appending(1), appending(2), appending(3)], p=[1, 0, 3]))
    assert set(results) == {1, 3}
    assert_share(results == 3, 0.75)


def test_random_order_runs_all():
    results = outcomes(image.RandomOrder([appending(1), appending(2)]))
    assert set(results) == {12, 21}
    assert_share(results == 12, 0.5)


def test_a_choice_within_compose_draws_from_its_generator_and_keeps_the_layout():
    erasing = image.RandomErasing(1, value="random")
    chosen = image.Compose([image.ToTensor(), image.RandomApply([erasing], p=1)])
    direct = image.Compose([image.ToTensor(), erasing])
    rng = np.random.default_rng(0)
    rng.random()  # as RandomApply does
    pixels = picture(0, 30, 40)
    np.testing.assert_array_equal(chosen(pixels, np.random.default_rng(0)), direct(pixels, rng))


def test_a_transform_in_place_of_a_list_is_refused():
    with pytest.raises(TypeError, match=r"RandomApply\(\[ColorJitter"):
        image.RandomApply(image.ColorJitter())
