import numpy as np
import pytest
from PIL import Image
from support.images import picture, random_box, resized

from dataservice import image
from dataservice._native import resize
from dataservice.errors import InvalidArgument


def by_pillow(pixels, height, width, resample):
    planes = [Image.fromarray(np.ascontiguousarray(plane)) for plane in np.moveaxis(pixels, 2, 0)]
    return np.dstack([resized(plane, height, width, resample) for plane in planes])


@pytest.mark.parametrize("plain", [False, True], ids=[resize.KERNEL, "plain C"])
@pytest.mark.parametrize("resample", [Image.BILINEAR, Image.BICUBIC])
def test_any_part_of_any_resize_is_pillows(resample, plain):
    rng = np.random.default_rng(0)
    bicubic = resample == Image.BICUBIC
    for _ in range(300):
        height, width, new_height, new_width = np.exp(rng.uniform(0, 5.3, 4)).astype(int).tolist()
        pixels = rng.integers(0, 256, (height, width, rng.integers(1, 6)), np.uint8)
        if rng.random() < 0.3:  # bicubic sums then leave the range of a byte
            pixels = (pixels > 127) * np.uint8(255)
        top, left, rows, columns = random_box(rng, new_height, new_width)
        row_step, column_step = rng.choice([1, -1], 2).tolist()
        vertical = (height, new_height, top, rows, row_step < 0)
        horizontal = (width, new_width, left, columns, column_step < 0)
        needed = pixels[slice(*resize.source_span(vertical, bicubic)), slice(*resize.source_span(horizontal, bicubic))]
        if rng.random() < 0.3:
            needed = np.asfortranarray(needed)
        expected = by_pillow(pixels, new_height, new_width, resample)[top : top + rows, left : left + columns]
        result = resize.resize(needed, vertical, horizontal, bicubic, plain)
        assert np.array_equal(result, expected[::row_step, ::column_step]), (vertical, horizontal)


@pytest.mark.parametrize("shape", [(3, 9000), (9000, 3)])
def test_so_is_a_reduction_by_thousands(shape):
    pixels = picture(*shape)
    assert np.array_equal(image.Resize((2, 2), "bicubic")(pixels), by_pillow(pixels, 2, 2, Image.BICUBIC))


@pytest.mark.parametrize("name", ["nearest", "box", "hamming", "lanczos"])
def test_the_other_filters_are_pillows(name):
    pixels = picture(41, 67)
    expected = Image.fromarray(pixels).resize((29, 50), Image.Resampling[name.upper()])
    assert np.array_equal(image.Resize((50, 29), name)(pixels), expected)


def test_masks_and_deep_images_keep_their_dtype():
    mask = np.arange(12, dtype=np.int64).reshape(3, 4) + 2**40
    assert np.array_equal(image.Resize((6, 8), "nearest")(mask)[..., 0], mask.repeat(2, 0).repeat(2, 1))
    with pytest.raises(InvalidArgument, match='interpolation="nearest"'):
        image.Resize((6, 8))(mask)
    for dtype in np.uint16, np.float32:
        result = image.Resize((1, 1))(np.array([[1000, 3000]], dtype))
        assert (result.dtype, result.tolist()) == (dtype, [[[2000]]])


@pytest.mark.parametrize(
    ("arguments", "shape", "expected"),
    [
        ({"size": 32}, (50, 75), (32, 48)),
        ({"size": [32]}, (77, 50), (49, 32)),
        ({"size": (10, 20)}, (50, 50), (10, 20)),
        ({"size": 32, "max_size": 40}, (50, 75), (26, 40)),
        ({"size": None, "max_size": 100}, (50, 75), (66, 100)),
        ({"size": 8, "max_size": 10}, (1, 300), (1, 10)),
    ],
)
def test_resize_chooses_torchvisions_size(arguments, shape, expected):
    assert image.Resize(**arguments)(picture(*shape)).shape == (*expected, 3)


def test_center_crop_rounds_half_to_even_and_pads_with_zeros():
    row = np.arange(1, 8, dtype=np.uint8)[None]
    assert image.CenterCrop((1, 4))(row).ravel().tolist() == [3, 4, 5, 6]
    assert image.CenterCrop((1, 2))(row).ravel().tolist() == [3, 4]
    assert image.CenterCrop((4, 1))(row).ravel().tolist() == [0, 4, 0, 0]


def test_random_crop_reaches_every_place_in_the_padded_image():
    rng = np.random.default_rng(1)
    crop = image.RandomCrop((1, 2), padding=(1, 0), fill=9)
    seen = {tuple(crop(np.uint8([[1, 2, 3]]), rng).ravel()) for _ in range(60)}
    assert seen == {(9, 1), (1, 2), (2, 3), (3, 9)}
    mirrored = image.RandomCrop((1, 6), padding=(2, 0, 1, 0), padding_mode="reflect")
    assert mirrored(np.uint8([[1, 2, 3]])).ravel().tolist() == [3, 2, 1, 2, 3, 2]


def test_random_crop_pads_a_small_image_only_when_asked():
    with pytest.raises(InvalidArgument, match="pad_if_needed=True"):
        image.RandomCrop(5)(picture(4, 9))
    rng = np.random.default_rng(2)
    crop = image.RandomCrop((1, 3), pad_if_needed=True)
    assert {tuple(crop(np.uint8([[7]]), rng).ravel()) for _ in range(40)} == {(7, 0, 0), (0, 7, 0), (0, 0, 7)}


def test_random_resized_crop_draws_a_uniform_area_and_a_log_uniform_ratio():
    rng = np.random.default_rng(3)
    crop = image.RandomResizedCrop(8, scale=(0.1, 0.4), ratio=(0.5, 2))
    top, left, height, width = np.array([crop.draw(rng, 1000, 1000) for _ in range(4000)]).T
    quantiles = [0, 0.25, 0.5, 0.75, 1]
    assert np.quantile(height * width / 1e6, quantiles) == pytest.approx(np.linspace(0.1, 0.4, 5), abs=0.01)
    assert np.quantile(np.log2(width / height), quantiles) == pytest.approx(np.linspace(-1, 1, 5), abs=0.06)
    for start, size in (top, height), (left, width):
        assert np.quantile(start / (1000 - size), quantiles) == pytest.approx(quantiles, abs=0.03)


def test_random_resized_crop_falls_back_to_the_middle():
    crop = image.RandomResizedCrop(8, scale=(0.9, 1))
    assert crop.draw(np.random.default_rng(0), 30, 900) == (0, 430, 30, 40)
    assert crop.draw(np.random.default_rng(0), 900, 30) == (430, 0, 40, 30)


def test_flips_happen_with_their_probability():
    pixels = picture(5, 7)
    assert np.array_equal(image.RandomHorizontalFlip(1)(pixels), pixels[:, ::-1])
    assert np.array_equal(image.RandomVerticalFlip(1)(pixels), pixels[::-1])
    rng = np.random.default_rng(4)
    assert np.mean([image.RandomVerticalFlip(0.2).draw(rng, 5, 7) for _ in range(2000)]) == pytest.approx(0.2, abs=0.03)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: image.Resize(0), "size must be at least 1"),
        (lambda: image.Resize((1, 2, 3)), "one number or"),
        (lambda: image.Resize(None), "size or max_size"),
        (lambda: image.Resize((4, 4), max_size=9), "one smaller number"),
        (lambda: image.Resize(4, antialias=False), "always resized with antialiasing"),
        (lambda: image.Resize(256)(picture(1, 9000)), "Pass max_size"),
        (lambda: image.RandomResizedCrop(4, scale=(1, 0.5)), "min, max"),
        (lambda: image.RandomCrop(4, padding=(1, 2, 3)), "one, two or four"),
        (lambda: image.RandomCrop(4, padding=1, fill=300)(picture(4, 4)), "does not fit into uint8"),
        (lambda: image.RandomHorizontalFlip(50), "p must be at most 1"),
        (lambda: image.Normalize([0.5], [0]), "must not be zero"),
        (lambda: image.Normalize([0.5] * 3, [1] * 3)(picture(4, 4, 1)), "has 1 channels"),
        (lambda: image.Normalize([124], [58])(picture(4, 4)), "Divide mean and std by 255"),
    ],
)
def test_wrong_arguments_are_refused(make, message):
    with pytest.raises(InvalidArgument, match=message):
        make()
