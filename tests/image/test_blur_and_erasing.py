import numpy as np
import pytest
from support.pictures import assert_share, assert_uniform, draws, picture

from dataservice import image
from dataservice.errors import InvalidArgument


def exact_blur(pixels, across, down, sigma):
    result = np.pad(pixels.astype(float), [(down // 2,) * 2, (across // 2,) * 2, (0, 0)], mode="reflect")
    for axis, size in enumerate((down, across)):
        weights = np.exp(-0.5 * ((np.arange(size) - size // 2) / sigma) ** 2)
        result = np.lib.stride_tricks.sliding_window_view(result, size, axis) @ (weights / weights.sum())
    return result


def test_a_blur_is_the_rounded_convolution_with_mirrored_edges():
    rng = np.random.default_rng(0)
    for pixels in map(picture, range(60)):
        down, across = (2 * int(rng.integers(side)) + 1 for side in pixels.shape[:2])
        sigma = rng.choice([0.1, 0.7, 2, 30])
        blur = image.GaussianBlur((across, down), sigma)
        expected = exact_blur(pixels, across, down, sigma)
        assert blur(pixels).dtype == np.uint8
        np.testing.assert_allclose(blur(pixels), expected, rtol=0, atol=0.5002)
        np.testing.assert_allclose(blur(pixels.astype(np.float32) - 99), expected - 99, rtol=0, atol=2e-4)


def test_sigma_is_uniform():
    assert_uniform(draws(image.GaussianBlur(23), 2000), 0.1, 2)


def test_erasing_has_the_distribution_that_torchvision_gave():
    drawn = draws(image.RandomErasing(), 8000, height=40, width=60)
    assert_share([one is None for one in drawn], 0.5)
    tops, lefts, heights, widths, _ = np.array([one for one in drawn if one is not None], float).T
    # The means of 20,000 draws of torchvision 0.28.
    assert (heights.mean(), widths.mean()) == pytest.approx((19.66, 21.13), abs=0.6)
    assert (tops.mean(), lefts.mean()) == pytest.approx((10.24, 19.45), abs=0.8)
    assert (tops.min(), lefts.min(), (tops + heights).max(), (lefts + widths).max()) == (0, 0, 40, 60)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("value", [0, (1, 2, 3)])
def test_erasing_writes_the_value_into_the_rectangle_alone(dtype, value):
    erasing = image.RandomErasing(1, value=value)
    pixels = np.full((40, 60, 3), 200, dtype)
    for drawn in draws(erasing, 20):
        expected = pixels.copy()
        expected[drawn.top :, drawn.left :][: drawn.height, : drawn.width] = value
        np.testing.assert_array_equal(erasing.apply(pixels, drawn), expected, strict=True)


@pytest.mark.parametrize(("dtype", "mean", "deviation"), [(np.float32, 0, 1), (np.uint8, 127.5, 73.9)])
def test_random_erasing_writes_noise_that_suits_the_dtype(dtype, mean, deviation):
    erasing = image.RandomErasing(1, (0.3, 0.3), value="random")
    (drawn,) = draws(erasing, 1, 200, 200)
    noise = erasing.apply(np.ones((200, 200, 3), dtype), drawn)[drawn.top :, drawn.left :][
        : drawn.height, : drawn.width
    ]
    assert (noise.mean(), noise.std()) == pytest.approx((mean, deviation), abs=0.03 * deviation)


def test_nothing_is_erased_if_no_rectangle_fits():
    assert draws(image.RandomErasing(1, scale=(1, 1)), 20) == [None] * 20


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: image.GaussianBlur(22), "must be odd"),
        (lambda: image.GaussianBlur(3, 0), "sigma must be positive"),
        (lambda: image.GaussianBlur(23)(picture(0, 11, 40)), r"at most \(79, 21\)"),
        (lambda: image.RandomErasing(value="noise"), "'random'"),
        (lambda: image.RandomErasing(0, value=(1, 2))(picture(0)), "2 values"),
        (lambda: image.RandomErasing(0, value=-1)(picture(0)), "does not fit into uint8"),
    ],
)
def test_a_mistake_is_refused(make, words):
    with pytest.raises(InvalidArgument, match=words):
        make()
