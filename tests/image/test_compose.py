import pickle
import random

import numpy as np
import pytest
from PIL import Image
from support.images import encoded, exif_with, opened, picture, resized

import dataservice as ds
from dataservice import image
from dataservice.errors import InvalidArgument
from dataservice.sources import jpeg_file

MEAN = np.float32([0.485, 0.456, 0.406])
STD = np.float32([0.229, 0.224, 0.225])
TRAIN = image.Compose([image.RandomResizedCrop(24), image.RandomHorizontalFlip()])


class AddNoise(image.Transform):
    def draw(self, rng, height, width):
        return rng.integers(0, 2, (height, width, 1), np.uint8)

    def apply(self, pixels, drawn):
        return pixels + drawn


@pytest.fixture
def decoded_boxes(monkeypatch):
    """The (height, width, reduction) of each region that is decoded."""
    boxes = []
    region = jpeg_file.JpegFile.region

    def noting(self, top, left, height, width, *, reduction=1):
        boxes.append((height, width, reduction))
        return region(self, top, left, height, width, reduction=reduction)

    monkeypatch.setattr(jpeg_file.JpegFile, "region", noting)
    return boxes


@pytest.mark.parametrize("orientation", [1, 6])
def test_the_training_recipe_is_pillows_crop_and_resize(orientation):
    data = encoded(picture(120, 170), exif=exif_with(orientation))
    whole = opened(data)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        top, left, height, width = TRAIN.transforms[0].draw(rng, whole.height, whole.width)
        expected = np.asarray(resized(whole.crop((left, top, left + width, top + height)), 24, 24))
        expected = expected[:, ::-1] if rng.random() < 0.5 else expected
        assert np.array_equal(TRAIN(data, np.random.default_rng(seed)), expected)


def test_the_evaluation_recipe_decodes_only_what_the_crop_needs(decoded_boxes):
    data = encoded(picture(128, 384))
    steps = [image.Resize(64), image.CenterCrop(32), image.ToTensor(), image.Normalize(MEAN, STD)]
    result = image.Compose(steps)(data)
    levels = np.asarray(resized(opened(data), 64, 192).crop((80, 16, 112, 48)))
    assert result.dtype == np.float32
    assert np.array_equal(result, ((levels.astype(np.float32) / 255 - MEAN) / STD).transpose(2, 0, 1))
    assert decoded_boxes == [(66, 66, 1)]


def test_any_plan_gives_what_its_steps_give_one_by_one():
    choices = [
        image.Resize((31, 17)),
        image.Resize(40, "bicubic"),
        image.Resize(23, "nearest"),
        image.CenterCrop((20, 35)),
        image.RandomCrop(15, pad_if_needed=True),
        image.RandomCrop(18, padding=2, pad_if_needed=True, padding_mode="edge"),
        image.RandomResizedCrop((22, 26)),
        image.RandomHorizontalFlip(),
        image.RandomVerticalFlip(),
        image.Normalize(MEAN, STD),
        AddNoise(),
        np.sort,
    ]
    chooser = random.Random(0)
    for seed in range(300):
        data = encoded(picture(45, 60), exif=exif_with(chooser.randint(1, 8)))
        steps = chooser.choices(choices, k=chooser.randint(0, 5))
        expected = image.decode(data)
        rng = np.random.default_rng(seed)
        for step in steps:
            expected = step(expected, rng) if isinstance(step, image.Transform) else step(expected)
        if np.sort not in steps and seed % 2:
            steps.insert(chooser.randint(0, len(steps)), image.ChannelsFirst())
            expected = expected.transpose(2, 0, 1)
        result = image.Compose([image.Compose(steps[:2]), *steps[2:]])(data, np.random.default_rng(seed))
        assert result.dtype == expected.dtype
        assert result.flags.c_contiguous
        assert np.array_equal(result, expected), steps


def test_a_function_gets_an_array_of_its_own_in_the_current_layout():
    def erase_red(pixels):
        pixels[0] = 0
        return pixels

    pixels = picture(6, 8)
    result = image.Compose([image.ChannelsFirst(), erase_red, image.CenterCrop((2, 4))])(pixels)
    assert np.array_equal(result, (pixels[2:4, 2:6] * [0, 1, 1]).transpose(2, 0, 1))
    assert not np.shares_memory(image.RandomHorizontalFlip(0)(pixels), pixels)
    assert np.array_equal(pixels, picture(6, 8))


def test_functions_may_pass_pillow_images_and_end_with_anything():
    pixels = picture(6, 8)
    steps = [Image.fromarray, lambda photo: photo.convert("L"), image.CenterCrop(4), np.shape]
    assert image.Compose(steps)(Image.fromarray(pixels)) == (4, 4, 1)


def test_a_subclass_keeps_what_it_overrides():
    class DarkCrop(image.CenterCrop):
        def apply(self, pixels, drawn):
            return super().apply(pixels, drawn) // 2

    class TwoCrops(image.CenterCrop):
        def __call__(self, pixels):
            return [super().__call__(pixels)] * 2

    pixels = picture(6, 6)
    assert np.array_equal(image.Compose([DarkCrop(4), TwoCrops(2)])(pixels), [pixels[2:4, 2:4] // 2] * 2)


def test_all_frames_of_a_clip_get_the_same_draws():
    frames = np.stack([picture(40, 50, seed=seed) for seed in range(3)])
    transform = image.Compose([TRAIN, AddNoise(), lambda pixels: pixels ^ np.random.randint(256, dtype=np.uint8)])
    np.random.seed(0)
    clip = transform.apply_to_clip(frames, np.random.default_rng(5))
    for frame, result in zip(frames, clip, strict=True):
        np.random.seed(0)
        assert np.array_equal(result, transform(frame, np.random.default_rng(5)))
    with pytest.raises(InvalidArgument, match="one size"):
        transform.apply_to_clip([picture(9, 9), picture(9, 8)])


def test_a_draft_decodes_fewer_pixels_and_looks_alike(decoded_boxes):
    data = encoded(np.asarray(Image.fromarray(picture(40, 60)).resize((960, 640), Image.BICUBIC)))
    steps = [image.CenterCrop((512, 768)), image.RandomHorizontalFlip(1), image.Resize(100)]
    exact = image.Compose(steps)(data)
    draft = image.Compose(steps, draft=True)(data)
    image.Compose([image.CenterCrop(50)], draft=True)(data)
    assert decoded_boxes == [(512, 768, 1), (128, 192, 4), (50, 50, 1)]
    assert 0 < np.abs(draft.astype(int) - exact).mean() < 2


def test_without_a_generator_the_draws_follow_pythons_random():
    pixels = picture(40, 50)
    random.seed(1)
    first, second = TRAIN(pixels), TRAIN(pixels)
    random.seed(1)
    assert np.array_equal(pickle.loads(pickle.dumps(TRAIN))(pixels), first)
    assert not np.array_equal(first, second)


def test_workers_and_threads_give_the_inline_batches(tmp_path):
    (tmp_path / "cat").mkdir()
    for number in range(12):
        (tmp_path / "cat" / f"{number}.jpg").write_bytes(encoded(picture(60, 80, seed=number)))
    photos = ds.Dataset.from_image_folder(tmp_path, decode=False).shuffle(seed=0)
    data = photos.random_map(lambda photo, rng: TRAIN(photo[0], rng), threads=3).batch(4)
    assert np.array_equal(list(data.distribute(timeout=120)), list(data))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: TRAIN((picture(9, 9), 1)), "For samples with a label"),
        (lambda: TRAIN(picture(9, 9), 1), "rng must be a numpy.random.Generator"),
        (lambda: TRAIN(np.zeros((3, 32, 32), np.uint8)), "moveaxis"),
        (lambda: TRAIN(np.zeros((2, 9, 9, 3), np.uint8)), "apply_to_clip"),
        (lambda: TRAIN(np.zeros(99, np.uint8)), "tobytes"),
        (lambda: TRAIN(Image.new("P", (9, 9))), "palette"),
        (lambda: image.Compose([image.ToTensor]), r"Write ToTensor\("),
    ],
)
def test_mistakes_are_refused_with_what_to_write(call, message):
    with pytest.raises((TypeError, InvalidArgument), match=message):
        call()
