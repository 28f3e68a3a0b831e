"""Compiles the image kernels for what this machine does not run: an ARM processor, and libjpeg's other interface."""

import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.images import random_box, resized

NATIVE = Path(__file__).parents[2] / "_native"
NEON = 2


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs Debian's gcc-aarch64-linux-gnu, libc6-dev-arm64-cross and qemu-user",
)
def test_the_neon_kernel_gives_pillows_pixels(tmp_path):
    program = tmp_path / "resize"
    source = Path(__file__).with_name("resize_program.c")
    flags = ["-O3", "-ffp-contract=off", "-static", f"-I{NATIVE}"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, source, "-o", program], check=True)
    rng = np.random.default_rng(0)
    jobs = bytearray()
    expected = bytearray([NEON])
    for number in range(400):
        height, width, new_height, new_width = np.exp(rng.uniform(0, 5.3, 4)).astype(int).tolist()
        channels = int(rng.integers(1, 5))
        pixels = rng.integers(0, 256, (height, width, channels), np.uint8)
        if number % 3 == 0:
            pixels = (pixels > 127) * np.uint8(255)
        top, left, rows, columns = random_box(rng, new_height, new_width)
        is_bicubic, is_flipped = rng.integers(2, size=2).tolist()
        axes = [height, new_height, top, rows, 0, width, new_width, left, columns, is_flipped]
        jobs += np.array([*axes, channels, is_bicubic], "<i4").tobytes() + pixels.tobytes()
        planes = [Image.fromarray(pixels[..., channel]) for channel in range(channels)]
        resample = Image.BICUBIC if is_bicubic else Image.BILINEAR
        whole = np.dstack([resized(plane, new_height, new_width, resample) for plane in planes])
        expected += whole[top : top + rows, left : left + columns][:, :: -1 if is_flipped else 1].tobytes()
    result = subprocess.run(["qemu-aarch64", program], input=jobs, capture_output=True, check=True).stdout
    assert np.array_equal(np.frombuffer(result, np.uint8), expected)


def used_members(declaration):
    """The names in a C struct's body, but those of members that are only counted."""
    declaration = re.sub(r"/\*.*?\*/|\[.*?\]|(?<=\))\(.*?\)", "", declaration)
    names = re.findall(r"(\w+)\)?[,;]", declaration)
    return [name for name in names if not name.startswith("unused") and name != "common"]


@pytest.mark.skipif(not Path("/usr/include/jpegint.h").exists(), reason="needs Debian's libjpeg-dev")
@pytest.mark.parametrize("version", [62, 80])
def test_our_declarations_match_libjpegs_headers(version):
    header = (NATIVE / "libjpeg_abi.h").read_text()
    bodies = {name: body for body, name in re.findall(r"typedef struct {(.*?)} (\w+);", header, re.DOTALL)}
    bodies["Decoder"] = re.search(r"    struct {(.*?)}", header, re.DOTALL)[1]
    theirs = {
        "LibjpegErrors": "struct jpeg_error_mgr",
        "LibjpegSource": "struct jpeg_source_mgr",
        "LibjpegHuffmanTable": "JHUFF_TBL",
        "LibjpegComponent": "jpeg_component_info",
        "LibjpegEntropy": "struct jpeg_entropy_decoder",
        "LibjpegCommon": "struct jpeg_decompress_struct",
        "Decoder": "struct jpeg_decompress_struct",
    }
    facts = [
        f"offsetof({ours}, {member}) == offsetof({theirs[ours]}, {member})"
        for ours in theirs
        for member in used_members(bodies[ours])
    ]
    assert len(facts) > 30
    facts += [f"sizeof({ours}) == sizeof({theirs[ours]})" for ours in ("Decoder", "LibjpegErrors")]
    constants = {"GREY": "JCS_GRAYSCALE", "RGB": "JCS_RGB", "CMYK": "JCS_CMYK", "MESSAGE_SIZE": "JMSG_LENGTH_MAX"}
    facts += [f"(int)LIBJPEG_{ours} == {name}" for ours, name in constants.items()]
    lines = [
        "#include <stdio.h>",
        "#include <jconfig.h>",
        "#define JCONFIG_INCLUDED",
        "#undef JPEG_LIB_VERSION",
        f"#define JPEG_LIB_VERSION {version}",
        "#define JPEG_INTERNALS",
        "#include <jpeglib.h>",
        header,
        f"typedef __typeof__(((LibjpegDecoder *)0)->v{version}) Decoder;",
        *(f'_Static_assert({fact}, "{fact}");' for fact in facts),
    ]
    command = ["gcc", "-w", "-fsyntax-only", "-x", "c", "-"]
    done = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
