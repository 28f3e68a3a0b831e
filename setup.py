"""Builds the Cython kernels in _native/ into the package dataservice._native."""

import os
import sys
import sysconfig
from pathlib import Path

import numpy
from Cython.Build import cythonize
from setuptools import Extension, setup

SHARED_MODULE = "dataservice._native._cython"
"""Holds Cython's support code, such as typed memoryviews. Each module would otherwise compile its own copy."""

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
OPTIMISATION = [] if "-O" in os.environ.get("CFLAGS", "") else ["-O3"]
METADATA_COMMANDS = {"dist_info", "egg_info", "sdist"}


def extension(name, sources):
    return Extension(
        name,
        sources,
        include_dirs=["_native", numpy.get_include()],
        depends=[header.as_posix() for header in Path("_native").glob("*.h")],
        define_macros=[("NPY_NO_DEPRECATED_API", "NPY_1_7_API_VERSION")],
        extra_compile_args=["-g0", "-ffp-contract=off", *OPTIMISATION],  # a fused multiply-add would change last bits
    )


def native_modules():
    sources = sorted(Path("_native").glob("*.pyx"))
    modules = [extension(f"dataservice._native.{source.stem}", [source.as_posix()]) for source in sources]
    if METADATA_COMMANDS.intersection(sys.argv):  # they need no C
        return modules
    return cythonize(
        [extension(SHARED_MODULE, []), *modules],
        build_dir="build/cython",
        include_path=["_native", "."],
        compiler_directives={"language_level": 3, "boundscheck": False, "wraparound": False, "cdivision": True},
        shared_utility_qualified_name=SHARED_MODULE,
        nthreads=CORES,
    )


if __name__ == "__main__":  # Cython's worker processes may import this file
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        sys.exit(
            "dataservice does not support free-threaded Python, because its native modules rely on the GIL. "
            "Install it on the standard build of Python. Its workers are processes, so they use all cores there."
        )
    setup(ext_modules=native_modules(), options={"build_ext": {"parallel": CORES}})
