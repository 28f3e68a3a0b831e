"""Imports the libraries that the core install leaves out."""

import importlib
from typing import Any

from dataservice.errors import FailedPrecondition

_EXTRAS = {
    "pyarrow": ("pyarrow", "parquet"),
    "PIL": ("Pillow", "images"),
    "fsspec": ("fsspec", "remote"),
    "zstandard": ("zstandard", "zstd"),
    "array_record": ("array-record", "array-record"),
    "av": ("av", "video"),
    "soundfile": ("soundfile", "audio"),
    "soxr": ("soxr", "audio"),
    "h5py": ("h5py", "hdf5"),
    "lance": ("pylance", "lance"),
    "zarr": ("zarr", "zarr"),
}


def require(module: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package, extra = _EXTRAS[module.partition(".")[0]]
        raise FailedPrecondition(
            f"{purpose} needs {package} (the extra {extra!r}), here and on every worker. Run: pip install {package}"
        ) from error
