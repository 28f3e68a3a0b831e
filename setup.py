"""Builds the Cython kernels in _native/ into the package dataservice._native."""

import os
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

OPTIMISATION = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O3"]

extensions = [
    Extension(
        f"dataservice._native.{source.stem}",
        [source.as_posix()],
        include_dirs=["_native", numpy.get_include()],
        depends=[header.as_posix() for header in Path("_native").glob("*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=["-g0", "-ffp-contract=off", *OPTIMISATION],  # a fused multiply-add would change last bits
    )
    for source in sorted(Path("_native").glob("*.pyx"))
]

setup(
    ext_modules=cythonize(
        extensions,
        build_dir="build/cython",
        include_path=["_native", "."],
        compiler_directives={"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True},
    ),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
