"""The doctor's findings about the installed software and its settings."""

import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterator
from importlib import metadata

import dataservice
from dataservice import linux
from dataservice.command.doctor.finding import Finding

_REQUIRED = ("cloudpickle", "grpcio", "h11", "lz4", "numpy", "prometheus-client", "protobuf", "zlib-ng")
_FRAMEWORKS = ("torch", "torchvision", "jax", "accelerate", "lightning", "transformers", "datasets", "ray")
_FORMATS = ("Pillow", "av", "soundfile", "soxr", "pyarrow", "pylance", "h5py", "zarr", "array-record", "zstandard")
_STORES = ("fsspec", "s3fs", "gcsfs", "adlfs", "huggingface-hub")
_OTHER_VARIABLES = ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "LD_PRELOAD", *linux.BINDING_VARIABLES)


def _installed(packages: tuple[str, ...]) -> str:
    found = []
    for package in packages:
        try:
            found.append(f"{package} {metadata.version(package)}")
        except metadata.PackageNotFoundError:
            continue
    return ", ".join(found) or "none"


def _own_version() -> str:
    """pip records the commit of a package that it installed from a git URL."""
    origin = json.loads(metadata.distribution("dataservice").read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id")
    return f"{dataservice.__version__} (commit {commit})" if commit else dataservice.__version__


def versions() -> Iterator[Finding]:
    yield Finding("Python", f"{sys.version} at {sys.executable}")
    yield Finding("system", platform.platform())
    yield Finding("required packages", _installed(_REQUIRED))
    yield Finding("frameworks", _installed(_FRAMEWORKS))
    yield Finding("formats", _installed(_FORMATS))
    yield Finding("object stores", _installed(_STORES))
    yield Finding("dataservice", f"{_own_version()} in {os.path.dirname(dataservice.__file__)}")


def settings() -> Iterator[Finding]:
    names = [name for name in sorted(os.environ) if name.startswith("DATASERVICE_") or name in _OTHER_VARIABLES]
    for name in names:
        yield Finding(name, "(set)" if name.endswith("_TOKEN") else os.environ[name])
    if not names:
        yield Finding("environment variables", "none that concern dataservice")


def fast_paths() -> Iterator[Finding]:
    from dataservice._native import link, resize

    yield from _system_paths()
    yield _bytecode()
    yield _protobuf()
    yield Finding("checksums", f"by {link.CRC_METHODS[-1]}")
    slow_resize = "This processor has neither AVX2 nor NEON, so images are resized without vector instructions."
    yield Finding("resizing images", resize.KERNEL, slow_resize if resize.KERNEL == "plain" else "")
    yield _jpeg()


def _system_paths() -> Iterator[Finding]:
    for description, is_in_use in linux.fast_paths().items():
        advice = f'This system lacks what it takes for "{description}". That needs Linux with /proc.'
        yield Finding("in use" if is_in_use else "not in use", description, "" if is_in_use else advice)


def _bytecode() -> Finding:
    """Each server is a new process, so it compiles every module that has no cached bytecode."""
    if os.path.exists(importlib.util.cache_from_source(__file__)):
        return Finding("cached bytecode", "yes")
    folder = os.path.dirname(dataservice.__file__)
    advice = f"Servers start slowly without cached bytecode. Run: python -m compileall -q {folder}"
    return Finding("cached bytecode", "no", advice)


def _protobuf() -> Finding:
    from google.protobuf.internal import api_implementation

    kind = api_implementation.Type()
    advice = "protobuf runs in pure Python. Install its wheel, and unset PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION."
    return Finding("protobuf", kind, advice if kind == "python" else "")


def _jpeg() -> Finding:
    from dataservice.sources import jpeg_file

    if importlib.util.find_spec("PIL") is None:
        return Finding("decoding JPEG", "Pillow is not installed")
    if not jpeg_file.decodes_regions():
        advice = "This Pillow has no libjpeg-turbo that dataservice can call. Install Pillow's wheel from PyPI."
        return Finding("decoding JPEG", "whole images, by Pillow", advice)
    huffman = "dataservice's" if jpeg_file.uses_own_huffman() else "the library's"
    return Finding("decoding JPEG", f"only the crop, by libjpeg-turbo with {huffman} Huffman decoder")
