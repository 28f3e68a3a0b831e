"""The steps that change an image's type, and the steps of a Compose that want another type."""

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.pictures import assert_same_pixels, picture, to_pillow

from dataservice import image
from dataservice.errors import InvalidArgument

PIXELS = picture(0, 20, 30)
PLANES = PIXELS.transpose(2, 0, 1)


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([image.ToImage(), image.RandomInvert(1), image.ToPureTensor()], 255 - PLANES),
        ([image.PILToTensor(), image.ConvertImageDtype()], PLANES * np.float32(1 / 255)),
        ([image.ToDtype("float32")], PIXELS.astype(np.float32)),
        ([image.ToDtype(np.float16, scale=True)], (PIXELS * np.float32(1 / 255)).astype(np.float16)),
        ([image.ToDtype(np.uint8, scale=True)], PIXELS),
        ([image.ToTensor(), image.ToDtype(np.uint8, scale=True)], PLANES),
        ([image.Lambda(np.flipud)], PIXELS[::-1]),
        ([image.ToPILImage(), ImageOps.mirror, image.Identity()], PIXELS[:, ::-1]),
        ([image.ToTensor(), image.ToPILImage(), ImageOps.flip, image.ToImage()], PLANES[:, ::-1]),
    ],
)
def test_a_conversion_gives_what_torchvision_gives(steps, expected):
    np.testing.assert_array_equal(image.Compose(steps)(PIXELS), expected, strict=True)


def test_a_dtype_may_be_torchs():
    torch = pytest.importorskip("torch")
    assert image.ToDtype(torch.float)(PIXELS).dtype == np.float32
    with pytest.raises(InvalidArgument, match="not 'bfloat16'"):
        image.ToDtype(torch.bfloat16)


def test_pad_equals_pillows_expand():
    assert_same_pixels(image.Pad((1, 2, 3, 4), 9)(PIXELS), ImageOps.expand(to_pillow(PIXELS), (1, 2, 3, 4), (9, 9, 9)))


class OfTorchvision:
    """Stands for one of torchvision's transforms, which are known by their module."""

    __module__ = "torchvision.transforms.v2._misc"

    def __call__(self, given):
        return given


def test_a_transform_of_torchvision_gets_a_pillow_image_and_not_an_array_that_it_would_skip():
    given = image.Compose([OfTorchvision()])(PIXELS)
    assert isinstance(given, Image.Image)
    assert_same_pixels(PIXELS, given)
    with pytest.raises(InvalidArgument, match="only with the channels first"):
        image.Compose([image.Normalize(0.5, 0.5), OfTorchvision()])(PIXELS)


def test_a_transform_of_torchvision_gets_a_tensor_once_the_channels_are_first():
    torch = pytest.importorskip("torch")
    assert torch.equal(image.Compose([image.ToImage(), OfTorchvision()])(PIXELS), torch.from_numpy(PLANES))


@pytest.mark.parametrize("ours", [image.RandAugment(), image.Compose([]), image.RandomOrder([image.Identity()])])
def test_a_transform_refuses_to_stand_in_a_container_whose_later_steps_would_skip_its_array(ours):
    container = eval("lambda step, given: step(given)", {"__name__": "torchvision.transforms.v2._container"})
    with pytest.raises(InvalidArgument, match=r"Use image\.Compose"):
        container(ours, PIXELS)


def test_a_function_for_pillow_images_is_told_what_to_put_before_it():
    with pytest.raises(AttributeError, match=r"put image.ToPILImage\(\) directly before"):
        image.Compose([lambda given: given.convert("RGB")])(PIXELS)
