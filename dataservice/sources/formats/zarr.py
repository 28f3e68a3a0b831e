"""Zarr arrays and groups, in format 2 or 3, through the zarr library. Every file is listed when a dataset is built."""

import bisect
import json
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, FailedPrecondition, InvalidArgument, NotFound
from dataservice.redaction import without_signature
from dataservice.sources import decoded, extras, paths
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.formats import chunked, zarr_store
from dataservice.sources.formats.chunked import ChunkedRows, Column
from dataservice.sources.formats.zarr_store import ListedStore
from dataservice.sources.source_file import File, in_threads

_NAME = "from_zarr"
_METADATA = ("zarr.json", ".zarray")
_NODE_FILES = (*_METADATA, ".zgroup")
_FIRST_COORDINATE = re.compile(r"(?:c[./])?([0-9]+)(?:[./][0-9]+)*")
_PICKLE = re.compile(r"(^|\.)pickle$")
_CODEC_FIELDS = ("codecs", "compressor", "filters")


class _Array(NamedTuple):
    """Where the files of one array are among those of the source."""

    folder: str
    numbers: range
    metadata: int
    file_rows: int
    """How many rows share a chunk file."""
    coordinates: Positions
    """Sorted: the coordinate of each chunk file on the first axis."""
    chunk_files: Positions
    """Their numbers, in the same order."""

    def files_of(self, rows: range) -> list[int]:
        first, stop = self.coordinates.searchsorted([rows.start // self.file_rows, -(-rows.stop // self.file_rows)])
        return [self.metadata, *self.chunk_files[first:stop].tolist()]


def source(stores: Paths, columns: Iterable[str] | None, storage_options: StorageOptions) -> Step:
    names = distinct_names("columns", columns)
    extras.require("zarr", _NAME)
    roots = [_folder(match) for match in _matches(stores, storage_options)]
    chosen = in_threads(lambda root: _chosen_arrays(root, names, storage_options), roots)
    listed = [file for arrays in chosen for _, own in arrays.values() for file in own]
    files = Files(listed, storage_options)
    tables = []
    places: dict[tuple[int, str | None], _Array] = {}
    start = 0
    for part, arrays in enumerate(chosen):
        table = []
        for name, (folder, own) in arrays.items():
            column, places[part, name] = _describe(name, folder, own, files, start)
            table.append(column)
            start += len(own)
        chunked.check_columns(without_signature(roots[part]), table)
        tables.append(table)
    reader = ZarrRows(files, tables, [without_signature(root) for root in roots], places)
    return steps.indexed(_NAME, reader, len(files), listing(listed, chunked.listed_layout(tables)))


def _matches(stores: Paths, storage_options: StorageOptions) -> list[paths.Match]:
    try:
        return paths.matches(stores, storage_options)
    except NotFound as error:
        if not str(error).startswith("http"):
            raise
        raise NotFound(f"{error}, or its server cannot list folders. Use the store's own URL, as in s3://") from None


def _folder(match: paths.Match) -> str:
    if isinstance(match, File):
        raise InvalidArgument(
            f"{_NAME} takes the folder of an array or a group, and {match.name} is a file. Unpack a zipped store. "
            "A web server must be able to list the folder"
        )
    return match.rstrip("/")


def _chosen_arrays(
    root: str, names: list[str] | None, storage_options: StorageOptions
) -> dict[str | None, tuple[str, list[File]]]:
    """Each array's folder and files, by its name."""
    shown = without_signature(root)
    found = sorted(paths.walk(root, lambda name: False, storage_options))
    all_paths = [file.path for file in found]
    if not any(path.removeprefix(f"{root}/") in _NODE_FILES for path in all_paths):
        raise InvalidArgument(
            f"{shown} is not a Zarr array or group, since it has none of {', '.join(_NODE_FILES)}. "
            f"If it holds several stores, write {_NAME}({shown + '/*.zarr'!r})"
        )
    described = [file for file in found if file.path.rpartition("/")[2] in _METADATA]
    documents = in_threads(lambda file: _read_metadata(file, Files([file], storage_options)), described)
    folders = {}
    for file, document in zip(described, documents, strict=True):
        if document.get("shape"):
            folder = file.path.rpartition("/")[0]
            folders[folder[len(root) + 1 :]] = folder

    def with_files(folder: str) -> tuple[str, list[File]]:
        first = bisect.bisect_left(all_paths, f"{folder}/")
        stop = bisect.bisect_left(all_paths, f"{folder}0")  # the character after "/"
        return folder, found[first:stop]

    if "" in folders:
        if names is not None:
            raise InvalidArgument(f"{shown} is one array, and columns= chooses the arrays of a group. Leave it out")
        return {None: with_files(root)}
    chunked.check_names(shown, names, sorted(folders))
    return {name: with_files(folders[name.strip("/")]) for name in names or sorted(folders)}


def _read_metadata(file: File, files: Files) -> dict[str, Any]:
    data = decoded.read_to_decode(file, files, 0, file.size)
    with chunked.as_damage(f"{file.name} is damaged"):
        return dict(json.loads(data))


def _names_pickle(value: Any) -> bool:
    if isinstance(value, (dict, list)):
        return any(map(_names_pickle, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and _PICKLE.search(value) is not None


def _open(folder: str, files: Files, numbers: range) -> Any:
    zarr = extras.require("zarr", _NAME)
    shown = without_signature(folder)
    store = ListedStore(files, numbers, folder)
    if zarr.__version__.startswith("2.") and ".zarray" not in store:
        raise FailedPrecondition(f"{shown} has format 3, which needs zarr 3 here and on every worker. Upgrade zarr")
    for file in filter(None, map(store.find, _METADATA)):
        document = _read_metadata(file, files)
        if _names_pickle([document.get(field) for field in _CODEC_FIELDS]):
            raise InvalidArgument(f"{shown} holds pickled objects, which are never loaded. Leave it out with columns=")
    try:
        with chunked.as_damage(f"zarr cannot open {shown}, so its metadata is damaged or names an unknown codec"):
            return zarr_store.open_array(zarr, store)
    except DataLoss as error:  # no row is to blame, so ignore_errors must not skip it
        raise FailedPrecondition(str(error)) from None


def _describe(name: str | None, folder: str, own: list[File], files: Files, start: int) -> tuple[Column, _Array]:
    numbers = range(start, start + len(own))
    array = _open(folder, files, numbers)
    keys = [file.path[len(folder) + 1 :] for file in own]
    metadata = start + next(keys.index(key) for key in _METADATA if key in keys)
    matches = map(_FIRST_COORDINATE.fullmatch, keys)
    pairs = sorted((int(match[1]), number) for number, match in zip(numbers, matches, strict=True) if match)
    coordinates, chunk_files = np.ascontiguousarray(np.array(pairs, np.int64).reshape(-1, 2).T)
    file_rows = (getattr(array, "shards", None) or array.chunks)[0]
    column = Column(name, "fixed", array.dtype, tuple(array.shape), array.chunks[0])
    if array.dtype.kind in "OT":
        document = _read_metadata(files[metadata], files)
        codecs = json.dumps([document.get(field) for field in _CODEC_FIELDS])
        if "vlen-utf8" not in codecs and "vlen-bytes" not in codecs:
            raise InvalidArgument(f"{without_signature(folder)} holds Python objects. Leave it out with columns=")
        column = column._replace(kind="str" if "vlen-utf8" in codecs else "bytes", dtype=np.dtype(object))
    return column, _Array(folder, numbers, metadata, file_rows, coordinates, chunk_files)


class ZarrRows(ChunkedRows):
    """A part is a store: one array, or a group."""

    def __init__(
        self, files: Files, tables: list[list[Column]], roots: list[str], arrays: dict[tuple[int, str | None], _Array]
    ) -> None:
        self._roots = roots
        self._arrays = arrays
        self._opened: dict[tuple[int, str | None], Any] = {}
        super().__init__(files, tables)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_opened": {}}

    def name_of(self, part: int) -> str:
        return self._roots[part]

    def is_remote(self, part: int) -> bool:
        return not self._roots[part].startswith("/")

    def identity(self, part: int, column: Column, rows: range) -> str:
        numbers = self._arrays[part, column.name].files_of(rows)
        return " ".join(self.files.identity(self.files[number]) for number in numbers)

    def check(self, part: int, column: Column, rows: range) -> None:
        if not self.is_remote(part):
            for number in self._arrays[part, column.name].files_of(rows):
                decoded.check_if_local(self.files[number], self.files)

    def decode(self, part: int, column: Column, runs: list[range]) -> list[Any]:
        key = part, column.name
        place = self._arrays[key]
        decoded.check_if_local(self.files[place.metadata], self.files)
        if key not in self._opened:
            self._opened[key] = _open(place.folder, self.files, place.numbers)
        return [self._opened[key][run.start : run.stop] for run in runs]
