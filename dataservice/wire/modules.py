"""Carries the source of a program's own modules, for workers that lack the files or have others by now."""

import contextlib
import functools
import hashlib
import importlib.abc
import importlib.machinery
import importlib.util
import json
import os
import sys
import warnings
from pathlib import Path
from typing import Any

from dataservice.errors import FailedPrecondition

MAX_BYTES = 64 << 20

_INDEX_SIZE = 8


@functools.lru_cache(maxsize=2)
def bundle(key: str, files: tuple[tuple[str, str], ...]) -> bytes:
    """From (name, path) pairs: the sources, their index as JSON, and its size. `key` changes when a file does.

    The index gives a module's path, start and stop. For a module that does not fit, it gives the path and a digest.
    """
    data = bytearray()
    index: dict[str, tuple[str, int, int] | tuple[str, str]] = {}
    left_out = []
    for name, path in files:
        with contextlib.suppress(OSError):
            if len(data) + os.path.getsize(path) > MAX_BYTES:
                left_out.append(path)
                index[name] = path, _digest(path)
                continue
            start = len(data)
            data += Path(path).read_bytes()
            index[name] = path, start, len(data)
    if left_out:
        warnings.warn(
            f"the program's own modules pass {MAX_BYTES >> 20} MiB, so {len(left_out)} of them do not travel, such as "
            f"{left_out[0]}. Workers need the same files at the same paths",
            stacklevel=2,
        )
    text = json.dumps(index).encode()
    return bytes(data + text + len(text).to_bytes(_INDEX_SIZE, "little"))


def _digest(path: str) -> str:
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def _read_unchanged(path: str, digest: str) -> memoryview:
    """For a module that did not travel. Its error is no ImportError, which code often takes for a missing extra."""
    with contextlib.suppress(OSError):
        source = Path(path).read_bytes()
        if hashlib.sha256(source).hexdigest() == digest:
            return memoryview(source)
    raise FailedPrecondition(
        f"the module {path} did not travel, since the program's modules pass {MAX_BYTES >> 20} MiB, and this worker "
        "has no such file or another version. Copy the file to the worker, or make the loader again after an edit"
    )


class _Source(importlib.abc.SourceLoader):
    def __init__(self, path: str, source: memoryview) -> None:
        self._path = path
        self._source = source

    def get_filename(self, fullname: str | None = None) -> str:
        return self._path

    def get_data(self, path: str) -> bytes:
        return bytes(self._source) if path == self._path else Path(path).read_bytes()


def _has_older_bytecode(file: str) -> bool:
    """Python would trust it after an edit that kept the size and the second."""
    cached = importlib.util.cache_from_source(file)
    return os.path.exists(cached) and os.stat(cached).st_mtime_ns <= os.stat(file).st_mtime_ns


class _Finder:
    """A module keeps its path, so that it finds data beside it wherever that exists."""

    def __init__(self) -> None:
        self.sources: dict[str, tuple[str, memoryview]] = {}
        self.left_out: dict[str, tuple[str, str]] = {}
        """The path and the digest of each module that did not travel."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name in self.left_out and name not in self.sources:
            file, digest = self.left_out[name]
            self.sources[name] = file, _read_unchanged(file, digest)
        if name not in self.sources:
            return None
        file, source = self.sources[name]
        with contextlib.suppress(OSError):
            if Path(file).read_bytes() == source and not _has_older_bytecode(file):
                return importlib.util.spec_from_file_location(name, file)  # which caches its bytecode
        folders = [os.path.dirname(file)] if os.path.basename(file) == "__init__.py" else None
        loader = _Source(file, source)
        return importlib.util.spec_from_file_location(name, file, loader=loader, submodule_search_locations=folders)


_finder = _Finder()


def install(data: memoryview) -> None:
    """In a template, or in an executor that loads its dataset."""
    end = len(data) - _INDEX_SIZE
    index = json.loads(bytes(data[end - int.from_bytes(data[end:], "little") : end]))
    for name, entry in index.items():
        match entry:
            case file, start, stop:
                _finder.sources.setdefault(name, (file, data[start:stop]))
            case file, digest:
                _finder.left_out.setdefault(name, (file, digest))
    if _finder not in sys.meta_path:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), _finder)


def carries_below(package: str) -> bool:
    return any(name.startswith(f"{package}.") for name in _finder.sources)
