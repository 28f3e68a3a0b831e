"""JPEG files through a crop and a resize, and the resize kernels with any sizes."""

import functools
import io
import itertools
import zlib

import numpy as np
from PIL import Image

from dataservice._native import jpeg, resize
from dataservice.sources import jpeg_file
from fuzz.target import Target, exact_bytes

_MAX_PIXELS = 1 << 20


@functools.cache
def _jpeg_seeds():
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(0, 256, (40, 56, 3), np.uint8))
    smooth = noise.resize((6, 5)).resize(noise.size)
    seeds = []
    for image, options in (
        (smooth, {"subsampling": "4:2:0"}),
        (smooth, {"subsampling": "4:2:2", "restart_marker_blocks": 2, "optimize": True}),
        (noise, {"subsampling": "4:4:4", "quality": 100}),
        (noise.convert("L"), {"optimize": True}),
        (smooth.convert("CMYK"), {}),
        (smooth, {"progressive": True}),
    ):
        file = io.BytesIO()
        image.save(file, "JPEG", **options)
        seeds.append(file.getvalue())
    return seeds


def _span(rng, size):
    count = int(rng.integers(1, size + 1))
    return int(rng.integers(size - count + 1)), count


def _parse_jpeg(data):
    """Whatever both Huffman decoders accept, they must decode alike."""
    data = exact_bytes(data)
    outline = jpeg.outline(data)
    assert outline["header_size"] <= len(data)
    if not 0 < outline["height"] * outline["width"] <= _MAX_PIXELS or outline["components"] not in (1, 3, 4):
        return
    assert jpeg_file.decodes_regions()
    rng = np.random.default_rng(zlib.crc32(data))
    reduction = int(rng.choice([1, 1, 1, 2, 4, 8]))
    top, height = _span(rng, -(-outline["height"] // reduction))
    left, width = _span(rng, -(-outline["width"] // reduction))
    request = (data, top, left, height, width, outline["components"], reduction)
    assert np.array_equal(jpeg.decode_region(*request, True), jpeg.decode_region(*request, False))


def _resize(data):
    """The vector kernel must agree with the plain one."""
    values = itertools.cycle(data or b"\0")
    channels = 1 + next(values) % 5
    is_bicubic = next(values) % 2 == 1
    axes = []
    for _ in range(2):
        source_size, resized_size = 1 + next(values), 1 + next(values)
        first = next(values) % resized_size
        axes.append((source_size, resized_size, first, 1 + next(values) % (resized_size - first), next(values) % 2))
    (top, bottom), (left, right) = (resize.source_span(axis, is_bicubic) for axis in axes)
    shape = (bottom - top, right - left, channels)
    levels = exact_bytes(np.resize(np.frombuffer(data or b"\0", np.uint8), shape).tobytes())
    pixels = np.frombuffer(levels, np.uint8).reshape(shape)[:, :: -1 if next(values) % 2 else 1]
    assert np.array_equal(resize.resize(pixels, *axes, is_bicubic), resize.resize(pixels, *axes, is_bicubic, True))
    assert np.array_equal(resize.contiguous_copy(pixels), pixels)
    tables = np.tile(np.arange(256, dtype=np.float32), (channels, 1))
    assert np.array_equal(resize.look_up(pixels, tables, is_bicubic), pixels)


def _resize_seeds():
    return [np.random.default_rng(seed).bytes(16) for seed in range(20)] + [bytes(16)]


_JPEG_WORDS = [b"\xff\x00", b"\xff\xff", b"\xff\xd0", b"\xff\xd1", b"\xff\xd9", b"\xff\xdd\0\4\0\1", b"\x41", b"\x14"]

TARGETS = {
    "jpeg": Target(_parse_jpeg, _jpeg_seeds, 2000, words=_JPEG_WORDS, refusals=(ValueError,)),
    "resize": Target(_resize, _resize_seeds, 200),
}
