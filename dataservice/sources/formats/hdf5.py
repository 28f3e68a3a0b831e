"""HDF5 files, through h5py. It is given a file object, so that local and remote files are read and checked alike.

h5py lets one thread into the library at a time. So the chunks of a remote block are fetched first, outside that
lock, and the library then finds them in memory.
"""

import bisect
import contextlib
import functools
import importlib
import io
import os
import resource
from collections.abc import Iterable
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition, InvalidArgument
from dataservice.sources import decoded, extras, storage
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.formats import chunked
from dataservice.sources.formats.chunked import ChunkedRows, Column
from dataservice.sources.handles import Handles
from dataservice.sources.paths import list_files
from dataservice.sources.progress import Progress
from dataservice.sources.source_file import File, in_threads

_NAME = "from_hdf5"
_MAX_OPEN_FILES = 256
_MAX_GAP_BYTES = 16 << 10
_HEAD_BYTES = 16 << 10


def source(paths: Paths, columns: Iterable[str] | None, storage_options: StorageOptions) -> Step:
    names = distinct_names("columns", columns)
    _library()
    listed = list_files(paths, r"\.(h5|hdf5?|he5)$", storage_options)
    files, _ = storage.probe(listed, storage_options, lambda head: True)
    with Progress("opening", "files", len(files)) as progress:
        tables = in_threads(lambda number: _layout(files[number], files, names), range(len(files)), progress)
    digest = listing(list(files), chunked.listed_layout(tables))
    return steps.indexed(_NAME, Hdf5Rows(files, tables), len(files), digest)


@functools.cache
def _library() -> tuple[Any, Handles["_OpenFile"]]:
    h5py = extras.require("h5py", _NAME)
    with contextlib.suppress(ImportError):
        importlib.import_module("hdf5plugin")  # importing it adds filters such as Blosc and zstd
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)  # 256 on macOS
    return h5py, Handles(min(_MAX_OPEN_FILES, descriptors // 4))


class _FileObject(io.RawIOBase):
    """Holds no descriptor or connection. `fetched` has some ranges of the file, in order, as (start, bytes)."""

    def __init__(self, file: File, files: Files, head: bytes) -> None:
        self.file = file
        self.files = files
        self.fetched: list[tuple[int, bytes]] = []
        self._head = head
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self._read(self._position, len(view))
        view[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _read(self, offset: int, size: int) -> bytes | memoryview:
        if offset >= self.file.size:
            return b""
        index = bisect.bisect_right(self.fetched, offset, key=lambda one: one[0])
        start, data = self.fetched[index - 1] if index else (0, self._head)
        if offset + size <= start + len(data):
            return memoryview(data)[offset - start : offset - start + size]
        with storage.open_file(self.file, self.files) as stored:
            return stored.read(offset, size)


class _OpenFile:
    def __init__(self, file: File, files: Files, head: bytes) -> None:
        self.file_object = _FileObject(file, files, head)
        self.root = _library()[0].File(self.file_object, "r", rdcc_nbytes=0)
        self._datasets: dict[str | None, Any] = {}
        self._chunks: dict[str | None, Positions] = {}

    def dataset(self, column: Column) -> Any:
        if column.name not in self._datasets:
            self._datasets[column.name] = self.root[column.name]
        return self._datasets[column.name]

    def stored_ranges(self, column: Column, rows: range) -> list[tuple[int, int]]:
        """Where the library will read these rows, apart from its own bookkeeping and the values of varying size."""
        dataset = self.dataset(column)
        if dataset.chunks is None:
            offset = dataset.id.get_offset()
            if offset is None or column.kind != "fixed":
                return []
            return [(offset + rows.start * column.row_bytes, offset + rows.stop * column.row_bytes)]
        if column.name not in self._chunks:
            self._chunks[column.name] = _list_chunks(dataset)
        chunks = self._chunks[column.name]
        first, stop = chunks[0].searchsorted([rows.start, rows.stop])
        return sorted(zip(chunks[1, first:stop].tolist(), chunks[2, first:stop].tolist(), strict=True))

    def close(self) -> None:
        self.root.close()


def _list_chunks(dataset: Any) -> Positions:
    """Three rows, sorted by the first: each chunk's first row, its start in the file, and its stop."""
    found: list[tuple[int, int, int]] = []

    def note(chunk: Any) -> None:
        found.append((chunk.chunk_offset[0], chunk.byte_offset, chunk.byte_offset + chunk.size))

    if hasattr(dataset.id, "chunk_iter"):  # an old build of HDF5 lacks it, and then fetches as it reads
        dataset.id.chunk_iter(note)
    return np.ascontiguousarray(np.array(sorted(found), np.int64).reshape(-1, 3).T)


def _using(file: File, files: Files, head: bytes = b"") -> contextlib.AbstractContextManager[_OpenFile]:
    # An open file reads with the storage options of `files`, so two sources do not share one.
    return _library()[1].using(f"{id(files)} {files.identity(file)}", lambda: _OpenFile(file, files, head))


def _layout(file: File, files: Files, names: list[str] | None) -> list[Column]:
    with storage.open_file(file, files) as stored:
        head = stored.read(0, _HEAD_BYTES)
    with chunked.as_damage(f"{file.name} is truncated, damaged or not an HDF5 file"), _using(file, files, head) as one:
        if names is None or not all(_is_present(one.root, name) for name in names):
            present = _array_names(one.root)
            chunked.check_names(file.name, names, present)
            names = names or present
        table = [_column(one.root, name, file) for name in names]
    chunked.check_columns(file.name, table)
    return table


def _is_present(root: Any, name: str) -> bool:
    """Whether it is an array with rows, or a link to another file."""
    h5py = _library()[0]
    if isinstance(root.get(name, getlink=True), h5py.ExternalLink):
        return True
    found = root.get(name)
    return isinstance(found, h5py.Dataset) and bool(found.shape)


def _array_names(group: Any, above: tuple[Any, ...] = ()) -> list[str]:
    """Sorted. Unlike h5py's own walk, this gives links too, so none is passed over in silence."""
    names = []
    for name in sorted(group):
        if _is_present(group, name):
            names.append(name)
        elif isinstance(inner := group.get(name), _library()[0].Group) and inner not in (group, *above):
            names += [f"{name}/{below}" for below in _array_names(inner, (group, *above))]
    return names


def _column(root: Any, name: str, file: File) -> Column:
    h5py = _library()[0]
    subject = chunked.subject_of(name, file.name)
    is_link = isinstance(root.get(name, getlink=True), h5py.ExternalLink)
    if is_link or root[name].is_virtual or root[name].external:
        raise InvalidArgument(
            f"{subject} is stored in other files. Give those files to {_NAME}, or leave it out with columns="
        )
    dataset = root[name]
    _check_filters(dataset, subject)
    chunk_rows = dataset.chunks[0] if dataset.chunks else 1
    if not dataset.dtype.hasobject:
        shape = dataset.shape + dataset.dtype.shape
        return Column(name, "fixed", np.lib.format.drop_metadata(dataset.dtype.base), shape, chunk_rows)
    if h5py.check_string_dtype(dataset.dtype):
        return Column(name, "str", np.dtype(object), dataset.shape, chunk_rows)
    items = h5py.check_vlen_dtype(dataset.dtype)
    if items is None or np.dtype(items).hasobject:
        raise InvalidArgument(f"{subject} holds references, or fields of varying size. Leave it out with columns=")
    return Column(name, "ragged", np.dtype(items), dataset.shape, chunk_rows)


def _check_filters(dataset: Any, subject: str) -> None:
    """Or a missing filter would look like damage."""
    properties = dataset.id.get_create_plist()
    for index in range(properties.get_nfilters()):
        number, _, _, label = properties.get_filter(index)
        if not _library()[0].h5z.filter_avail(number):
            raise FailedPrecondition(
                f"{subject} needs HDF5's filter {number} ({label.decode(errors='replace'):.40}), here and on every "
                "worker. Run: pip install hdf5plugin"
            )


class Hdf5Rows(ChunkedRows):
    """A part is a file."""

    def name_of(self, part: int) -> str:
        return self.files[part].name

    def is_remote(self, part: int) -> bool:
        return self.files[part].remote

    def identity(self, part: int, column: Column, rows: range) -> str:
        return self.files.identity(self.files[part])

    def check(self, part: int, column: Column, rows: range) -> None:
        decoded.check_if_local(self.files[part], self.files)

    def decode(self, part: int, column: Column, runs: list[range]) -> list[Any]:
        file = self.files[part]
        decoded.check_if_local(file, self.files)  # the library may have all that it needs in memory
        fetched = self._fetch(file, column, runs) if file.remote else []
        with _using(file, self.files) as opened:
            dataset = opened.dataset(column)
            opened.file_object.fetched = fetched
            try:
                return [dataset[run.start : run.stop] for run in runs]
            except OSError:
                _check_filters(dataset, chunked.subject_of(column.name, file.name))
                raise
            finally:
                opened.file_object.fetched = []

    def _fetch(self, file: File, column: Column, runs: list[range]) -> list[tuple[int, bytes]]:
        with _using(file, self.files) as opened:
            ranges = sorted(one for run in runs for one in opened.stored_ranges(column, run))
        joined: list[tuple[int, int]] = []
        for start, stop in ranges:
            if joined and start - joined[-1][1] <= min(_MAX_GAP_BYTES, (stop - start) // 4):
                joined[-1] = (joined[-1][0], stop)
            else:
                joined.append((start, stop))
        return in_threads(lambda span: (span[0], decoded.read_to_decode(file, self.files, *span)), joined)
