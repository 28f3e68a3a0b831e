"""The loops of the augmentations give the same bits in every instruction set."""

import shutil
import subprocess
from pathlib import Path

import pytest

NATIVE = Path(__file__).parents[2] / "_native"
SOURCE = Path(__file__).with_name("augment_program.c")


def results(folder, compiler, flags, emulator=()):
    if not all(map(shutil.which, [compiler, *emulator])):
        pytest.skip(f"needs {' and '.join([compiler, *emulator])}")
    program = folder / "augment"
    subprocess.run([compiler, *flags, "-ffp-contract=off", f"-I{NATIVE}", SOURCE, "-lm", "-o", program], check=True)
    return subprocess.run([*emulator, program], capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def without_vectors(tmp_path_factory):
    return results(tmp_path_factory.mktemp("plain"), "gcc", ["-O0", "-DAUGMENT_WITHOUT_AVX2"])


@pytest.mark.parametrize(
    "build", [("gcc", ["-O3"]), ("aarch64-linux-gnu-gcc", ["-O3", "-static"], ["qemu-aarch64"])], ids=["host", "arm"]
)
def test_vectorised_loops_give_the_bits_of_plain_ones(build, without_vectors, tmp_path):
    is_same = results(tmp_path, *build) == without_vectors  # pytest would take long to show megabytes
    assert is_same
    assert len(without_vectors) > 10**6
