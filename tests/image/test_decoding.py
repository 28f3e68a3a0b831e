import io
import itertools
import re
import shutil
import struct
import subprocess

import numpy as np
import pytest
from PIL import Image, ImageFile
from support.images import encoded, exif_with, opened, picture, random_box

import dataservice as ds
from dataservice import image
from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import jpeg_file

CORNER = image.RandomResizedCrop(4, scale=(0.001, 0.002))


@pytest.fixture(params=["own Huffman decoder", "the library's Huffman decoder", "Pillow alone"])
def decoder(request, monkeypatch):
    if request.param == "Pillow alone":
        monkeypatch.setattr(jpeg_file, "decodes_regions", lambda: False)
    elif request.param != "own Huffman decoder":
        monkeypatch.setattr(jpeg_file, "uses_own_huffman", lambda: False)


def assert_regions_are_pillows(data, rng, count=6):
    expected = np.asarray(opened(data))
    assert np.array_equal(image.decode(data), expected)
    file = jpeg_file.open_jpeg(data)
    for _ in range(count):
        top, left, height, width = box = random_box(rng, *file.size())
        assert np.array_equal(file.region(*box), expected[top : top + height, left : left + width]), box


def scan_start(data):
    marker = data.index(b"\xff\xda")
    return marker + 2 + int.from_bytes(data[marker + 2 : marker + 4], "big")


def test_the_installed_pillow_gives_the_fast_path():
    assert jpeg_file.decodes_regions()
    assert jpeg_file.uses_own_huffman()


@pytest.mark.parametrize("progressive", [False, True])
@pytest.mark.parametrize("kind", ["4:4:4", "4:2:2", "4:2:0", "L", "CMYK"])
def test_any_region_of_a_jpeg_file_is_pillows(decoder, kind, progressive):
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (2, 3), (5, 4), (8, 8), (16, 17), (33, 15), (3, 260), *rng.integers(1, 220, (8, 2)).tolist()]
    for seed, size in enumerate(sizes):
        options = {"subsampling": kind} if ":" in kind else {"mode": kind}
        options["quality"] = int(rng.choice([3, 50, 90] if progressive else [3, 50, 90, 100]))
        options["optimize"] = options["quality"] < 100 and seed % 2 == 0
        options["restart_marker_blocks"] = int(rng.choice([0, 0, 1, 7]))
        assert_regions_are_pillows(encoded(picture(*size, seed=seed), progressive=progressive, **options), rng)


@pytest.mark.skipif(not shutil.which("cjpeg"), reason="needs cjpeg, from Debian's libjpeg-turbo-progs")
@pytest.mark.parametrize(
    "options",
    [
        *(f"-sample {factors}" for factors in ("1x2", "4x1", "4x2", "1x4", "3x1", "2x3", "2x2,2x1,1x2", "1x1,2x2,1x1")),
        "-grayscale -sample 2x2",
        "-rgb",
        "-arithmetic",
        "-restart 1",
        "-quality 1",
        "-scans separate",
        "-scans unfinished",
    ],
)
def test_so_is_any_region_of_the_rarer_kinds(options, tmp_path):
    (tmp_path / "separate").write_text("0; 1; 2;")
    (tmp_path / "unfinished").write_text("0 1 2: 0 0 0 1; 0: 1 2 0 1;")  # the decoder smooths such a file's blocks
    rng = np.random.default_rng(1)
    for size in (7, 9), (70, 301), (131, 97):
        source = encoded(picture(*size), "PPM")
        data = subprocess.run(["cjpeg", *options.split()], input=source, capture_output=True, cwd=tmp_path).stdout
        assert_regions_are_pillows(data, rng, 25)


def test_so_is_any_region_of_a_real_photograph():
    datasets = pytest.importorskip("sklearn.datasets")
    for path in datasets.load_sample_images().filenames:
        with open(path, "rb") as file:
            assert_regions_are_pillows(file.read(), np.random.default_rng(2), 40)


@pytest.mark.parametrize("orientation", range(10))
def test_an_image_is_turned_upright(decoder, orientation):
    assert_regions_are_pillows(encoded(picture(37, 58), exif=exif_with(orientation)), np.random.default_rng(3))


@pytest.mark.parametrize(("subsampling", "reduction"), list(itertools.product(["4:4:4", "4:2:2", "4:2:0"], [2, 4, 8])))
def test_a_reduced_region_is_pillows_draft(decoder, subsampling, reduction):
    data = encoded(picture(203, 301), subsampling=subsampling)
    draft = Image.open(io.BytesIO(data))
    draft.draft(None, (301 // reduction, 203 // reduction))
    file = jpeg_file.open_jpeg(data)
    assert file.size(reduction) == draft.size[::-1]
    rng = np.random.default_rng(4)
    for _ in range(25):
        top, left, height, width = box = random_box(rng, *file.size(reduction))
        expected = np.asarray(draft)[top : top + height, left : left + width]
        assert np.array_equal(file.region(*box, reduction=reduction), expected), box


@pytest.mark.parametrize("format", ["PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"])
def test_other_formats_are_pillows(format):
    data = encoded(picture(20, 30), format)
    assert np.array_equal(image.decode(data), opened(data))
    assert np.array_equal(image.CenterCrop(10)(data), opened(data).crop((10, 5, 20, 15)))


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
def test_mode_none_keeps_a_files_channels(decoder, mode):
    data = encoded(picture(20, 30), mode=mode)
    assert np.array_equal(image.decode(data, mode=None), np.atleast_3d(Image.open(io.BytesIO(data))))


def test_deep_values_are_kept_or_refused_by_name(tmp_path):
    depths = np.uint16([[[300], [900]]])
    (tmp_path / "depth.png").write_bytes(encoded(depths, "PNG"))
    assert np.array_equal(image.decode(tmp_path / "depth.png", mode=None), depths)
    with pytest.raises(InvalidArgument, match=r"depth\.png has 16-bit values.*mode=None"):
        image.decode(tmp_path / "depth.png")


def test_bytes_paths_and_image_folders_give_the_same_writable_array(tmp_path):
    data = encoded(picture(20, 30), exif=exif_with(6))
    path = tmp_path / "cat" / "0.jpg"
    path.parent.mkdir()
    path.write_bytes(data)
    results = [image.decode(given) for given in (data, bytearray(data), memoryview(data), path, str(path))]
    for pixels in *results, ds.Dataset.from_image_folder(tmp_path)[0][0]:
        assert np.array_equal(pixels, opened(data))
        assert pixels.flags.c_contiguous
        assert pixels.flags.writeable


@pytest.mark.parametrize("progressive", [False, True])
def test_a_file_that_is_cut_anywhere_is_refused_whatever_the_crop(decoder, progressive):
    thumbnail = encoded(picture(8, 8))  # its end marker must not count
    data = encoded(picture(48, 48), progressive=progressive, comment=thumbnail)
    for size in range(3, len(data)):
        with pytest.raises(DataLoss, match="truncated"):
            CORNER(data[:size])
    with pytest.raises(DataLoss, match="truncated"):
        CORNER(data[:-300] + bytes(300))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP", "GIF"])
def test_pillows_switch_for_truncated_images_changes_nothing(format, monkeypatch):
    data = encoded(picture(48, 48), format)
    expected = image.decode(data)
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    assert np.array_equal(image.decode(data), expected)
    with pytest.raises(DataLoss, match="truncated"):
        image.decode(data[: len(data) * 3 // 4])


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 2}], ids=str)
def test_missing_coded_data_is_refused_although_the_end_marker_is_there(options):
    data = encoded(picture(64, 64), **options)
    with pytest.raises(DataLoss, match=r"ends early|premature end|restart marker"):
        image.decode(data[:-200] + data[-2:])


def test_an_invalid_code_is_refused():
    data = encoded(picture(64, 64))
    middle = scan_start(data) + 300
    with pytest.raises(DataLoss, match="invalid Huffman code"):
        image.decode(data[:middle] + b"\xff\x00" * 8 + data[middle:])
    with pytest.raises(DataLoss):
        image.decode(data[:middle] + b"\xff\xff\x00" + data[middle:])


def test_bytes_between_segments_or_after_the_end_are_harmless(decoder):
    data = encoded(picture(30, 30), progressive=True)
    padded = data.replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1)[:-2] + b"\0\0\0\xff\xd9 and a video"
    assert np.array_equal(image.decode(padded), opened(data))


def test_damage_is_reported_with_the_files_name(tmp_path):
    path = tmp_path / "cat" / "0.jpg"
    path.parent.mkdir()
    path.write_bytes(encoded(picture(48, 48))[:-50])
    for read in image.decode, CORNER:
        with pytest.raises(DataLoss, match=re.escape(f"{path} cannot be decoded as an image: it is truncated")):
            read(path)
    photos = ds.Dataset.from_image_folder(tmp_path, decode=False).random_map(lambda photo, rng: CORNER(photo[0], rng))
    with pytest.raises(DataLoss) as caught:
        list(photos)
    assert str(path) in "".join([str(caught.value), *getattr(caught.value, "__notes__", [])])
    assert list(photos.ignore_errors()) == []


def with_size(data, height, width):
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def test_bombs_are_refused(monkeypatch):
    data = encoded(picture(16, 16))
    with pytest.raises(DataLoss, match="4,225,000,000 pixels, and may be a decompression bomb"):
        CORNER(with_size(data, 65000, 65000))
    with pytest.raises(DataLoss, match="ends early"):
        image.decode(with_size(data, 13000, 13000))
    progressive = encoded(picture(16, 16), progressive=True)
    last_scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    with pytest.raises(DataLoss, match="scans, and the limit is 100"):
        image.decode(progressive[:-2] + last_scan * 100 + progressive[-2:])
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    for small in data, encoded(picture(16, 16), "PNG"):
        with pytest.raises(DataLoss, match="decompression bomb"):
            image.decode(small)


def test_wrong_arguments_are_refused():
    with pytest.raises(InvalidArgument, match="mode must be one of 'RGB', None"):
        image.decode(b"", mode="BGR")
    with pytest.raises(TypeError, match="bytes or a path, not ndarray"):
        image.decode(picture(2, 2))
    with pytest.raises(DataLoss, match="it is empty"):
        image.decode(b"")
