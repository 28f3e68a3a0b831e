import io
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from support.equality import assert_same

import dataservice as ds


def encoded(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def grey(level):
    return encoded(Image.new("L", (2, 1), level))


@pytest.fixture
def root(write, tmp_path):
    for level, name in enumerate(["cat/1.png", "cat/more/_2.PNG", "cat-fish/1.png", "dog/1.jpg"]):
        write(grey(level), f"train/{name}")
    for name in ("cat/notes.txt", "cat/._1.png", ".ipynb_checkpoints/1.png", "labels/all.csv"):
        write(b"?", f"train/{name}")
    return tmp_path / "train"


def levels(dataset):
    return [(int(image[0, 0, 0]), label) for image, label in dataset]


def test_folders_are_classes_in_sorted_order(root):
    dataset = ds.Dataset.from_image_folder(root)
    assert levels(dataset) == [(0, 0), (1, 0), (2, 1), (3, 2)]
    assert_same(dataset[3], (np.full((1, 2, 3), 3, np.uint8), 2))
    assert ds.Dataset.from_image_folder(root, decode=False)[3] == (grey(3), 2)
    assert pickle.loads(pickle.dumps(dataset.shuffle().filter(bool).batch(2))).classes == ["cat", "cat-fish", "dog"]
    assert not hasattr(dataset.concatenate(dataset), "classes")


def test_an_image_that_is_named_or_in_a_flat_folder_takes_its_folders_class(root):
    for paths in (f"{root}/{{cat-fish,dog}}", f"{root}/[cd]*[hg]/*"):
        dataset = ds.Dataset.from_image_folder(paths)
        assert (dataset.classes, levels(dataset)) == (["cat-fish", "dog"], [(2, 0), (3, 1)])


def test_given_classes_keep_labels_alike_where_one_is_absent(root):
    assert levels(ds.Dataset.from_image_folder(root / "dog", classes=["cat", "fox", "dog"])) == [(3, 2)]
    with pytest.raises(ds.errors.InvalidArgument, match="'cat-fish', which classes= lacks"):
        ds.Dataset.from_image_folder(root, classes=["cat", "dog"])


def test_images_without_a_class_and_folders_without_images_are_refused(root, write):
    write(grey(9), "train/preview.png")
    with pytest.raises(ds.errors.InvalidArgument, match=r"no class's folder, such as .*preview\.png.*train/\*/\*"):
        ds.Dataset.from_image_folder(root)
    shutil.rmtree(root / "cat/more")
    assert levels(ds.Dataset.from_image_folder(root / "*/*")) == [(2, 1), (0, 0), (3, 2)]
    with pytest.raises(ds.errors.NotFound, match="found no file that ends in"):
        ds.Dataset.from_image_folder(root / "labels")


@pytest.mark.filterwarnings("error")
def test_every_mode_becomes_upright_rgb(write):
    turned = Image.Exif()
    turned[0x0112] = 6
    palette = Image.new("P", (1, 1))
    palette.putpalette([1, 2, 3, 4, 5, 6])
    for data, pixels in (
        (encoded(Image.fromarray(np.uint8([[1, 2]])), exif=turned), [[[1] * 3], [[2] * 3]]),
        (encoded(Image.fromarray(np.uint16([[0x8000]]))), [[[128] * 3]]),
        (encoded(palette, transparency=b"\x80\x40"), [[[1, 2, 3]]]),
        (encoded(Image.new("CMYK", (1, 1), (0, 255, 255, 0)), "TIFF"), [[[255, 0, 0]]]),
    ):
        assert_same(ds.Dataset.from_image_folder(write(data, "a/1.png"))[0][0], np.uint8(pixels))


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "it is empty"), (grey(7)[:-24], "truncated"), (encoded(Image.new("L", (1, 1)), "EPS"), "format is unknown")],
    ids=["empty", "truncated", "postscript"],
)
def test_a_damaged_image_is_named_and_can_be_skipped(root, write, data, message):
    path = write(data, "train/cat/0.png")
    with pytest.raises(ds.errors.DataLoss, match=f"{path} cannot be decoded.*{message}"):
        list(ds.Dataset.from_image_folder(root))
    assert len(list(ds.Dataset.from_image_folder(root).ignore_errors())) == 4
