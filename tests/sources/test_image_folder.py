import io
import pickle
import random
import shutil
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from support.equality import assert_same

import dataservice as ds
from dataservice.dataset.dataset import plan_of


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


def image_in(write, data, **options):
    return ds.Dataset.from_image_folder(write(data, "a/1.png"), **options)[0][0]


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (np.float32([[0, 0.5, 1]]), "TIFF"),
        (np.float32([[0, np.nan, 200]]), "TIFF"),
        (np.int32([[-1000, 0, 60_000]]), "TIFF"),
        (np.uint16([[291, 400, 694]]), "TIFF"),
        (np.array([[291, 400, 694]], ">u2"), "TIFF"),
        (np.uint16([[31_000, 32_768, 34_000]]), "PNG"),
    ],
)
def test_a_deep_image_is_refused_or_keeps_its_values(write, values, format):
    data = encoded(Image.fromarray(values), format)
    with pytest.raises(ds.errors.InvalidArgument, match=r"1\.png has .* values from .*Pass mode=None"):
        image_in(write, data)
    kept = image_in(write, data, mode=None)
    assert kept.dtype == values.dtype.newbyteorder("=")
    np.testing.assert_array_equal(kept, values[..., None])


@pytest.mark.parametrize(
    ("values", "expected"),
    [(np.uint16([[0, 0xFFFF]]), [0, 255]), (np.int32([[0, 3]]), [0, 3]), (np.float32([[0.5, 200]]), [0, 200])],
)
def test_a_deep_image_that_fits_8_bits_is_rgb(write, values, expected):
    assert image_in(write, encoded(Image.fromarray(values), "TIFF"))[0].tolist() == [[level] * 3 for level in expected]


def test_colours_of_16_bits_are_not_reduced_in_silence(write):
    def png(level):
        def chunk(body):
            return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

        header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
        pixels = b"IDAT" + zlib.compress(struct.pack(">B3H", 0, level, level, level))
        return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(pixels) + chunk(b"IEND")

    assert image_in(write, png(0x8000)).tolist() == [[[128] * 3]]
    for data, mode in ((png(4000), "RGB"), (png(0x8000), None)):
        with pytest.raises(ds.errors.InvalidArgument, match=r"several channels of 16 bits.*decode=False"):
            image_in(write, data, mode=mode)


@pytest.mark.parametrize(("mode", "channels"), [("1", 1), ("L", 1), ("P", 3), ("RGBA", 4)])
def test_without_a_mode_an_image_keeps_its_channels(write, mode, channels):
    assert_same(image_in(write, encoded(Image.new(mode, (2, 1))), mode=None), np.zeros((1, 2, channels), np.uint8))


@pytest.mark.parametrize("format", ["PNG", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_as_pillow_turns_it(write, format, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = encoded(Image.fromarray(np.arange(18, dtype=np.uint8).reshape(2, 3, 3)), format, exif=exif)
    assert_same(image_in(write, data), np.array(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_malformed_exif_data_fails_no_image(write, format):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "maker", 0x011A: 72.0, 0x0128: 2})
    exif.get_ifd(0x8769)[0x9003] = "2024:01:01 00:00:00"
    whole = exif.tobytes()
    rng = random.Random(0)
    for number in range(150):
        damaged = bytearray(whole)
        for _ in range(2):
            damaged[rng.randrange(6, len(whole))] = rng.choice([0, 1, 2, 3, 5, 7, 255])
        write(encoded(Image.new("RGB", (2, 1)), format, exif=bytes(damaged)), f"a/{number}.png")
    shapes = [image.shape for image, _ in ds.Dataset.from_image_folder(write(b"", "a/notes").parent)]
    assert set(shapes) == {(2, 1, 3), (1, 2, 3)}
    assert shapes.count((2, 1, 3)) > 75


def test_a_remote_folder_is_fetched_ahead_and_gives_the_same(root, tmp_path):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.put(str(root), f"{tmp_path}/copy", recursive=True)
    dataset = ds.Dataset.from_image_folder(f"memory://{tmp_path}/copy")
    assert levels(dataset.shuffle()) == levels(ds.Dataset.from_image_folder(root).shuffle())
    reader = plan_of(dataset).steps[0].code
    ranges = [(one.file, *one.starts, *one.stops) for one in reader.byte_ranges(np.array([3, 0]))]
    assert ranges == [(3, 0, len(grey(3))), (0, 0, len(grey(0)))]
    memory.rm(f"{tmp_path}/copy", recursive=True)
