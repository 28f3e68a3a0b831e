"""ArrayRecord files, through their own library. It opens files by their paths, so it reads only local ones."""

import contextlib
import functools
import re
import resource
from typing import Any

import numpy as np

from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument
from dataservice.sources import decoded, extras, storage
from dataservice.sources.files import Files, listing
from dataservice.sources.formats import chunked
from dataservice.sources.formats.chunked import ChunkedRows, Column
from dataservice.sources.handles import Handles
from dataservice.sources.paths import list_files
from dataservice.sources.progress import Progress
from dataservice.sources.source_file import File

_NAME = "from_array_record"
_RANDOM_ACCESS = "readahead_buffer_size:0,max_parallelism:0"
_BUFFER_BYTES = 32 << 10
_MAX_OPEN_FILES = 4096
_GROUP_SIZE = re.compile(r"group_size:([0-9]+)")
_MAX_BLOCK_BYTES = 256 << 20


def source(paths: Paths) -> Step:
    _library()
    listed = list_files(paths, r"\.array_?record", None)
    for file in listed:
        if file.remote:
            raise InvalidArgument(
                f"{_NAME} cannot read {file.name}, because its library opens only paths. "
                "Copy the files to a local disk, or mount the store"
            )
    files, _ = storage.probe(listed, None, lambda head: True)
    tables = []
    with Progress("opening", "files", len(files)) as progress:
        for file in files:
            tables.append([_column(file, files)])
            progress.advance()
    digest = listing(list(files), chunked.listed_layout(tables))
    return steps.indexed(_NAME, ArrayRecords(files, tables), len(files), digest)


@functools.cache
def _library() -> tuple[Any, Handles[Any]]:
    module = extras.require("array_record.python.array_record_module", _NAME)
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return module, Handles(min(_MAX_OPEN_FILES, descriptors // 4))


def _using(file: File, files: Files) -> contextlib.AbstractContextManager[Any]:
    module, handles = _library()

    def open_reader() -> Any:
        reader = module.ArrayRecordReader(file.path, _RANDOM_ACCESS, file_reader_buffer_size=_BUFFER_BYTES)
        if not reader.ok():
            reader.close()  # raises the cause
        return reader

    return handles.using(files.identity(file), open_reader)


def _column(file: File, files: Files) -> Column:
    message = f"{file.name} is truncated, damaged or not an ArrayRecord file"
    with chunked.as_damage(message), _using(file, files) as reader:
        count = reader.num_records()
        options = _GROUP_SIZE.search(reader.writer_options_string() or "")
    record_bytes = max(1, file.size // max(1, count))
    group_size = int(options[1]) if options else count
    block_rows = max(1, min(group_size, _MAX_BLOCK_BYTES // record_bytes))
    return Column(None, "bytes", np.dtype(object), (count,), block_rows, record_bytes)


class ArrayRecords(ChunkedRows):
    """A part is a file, and a chunk is one of its groups of records."""

    def name_of(self, part: int) -> str:
        return self.files[part].name

    def is_remote(self, part: int) -> bool:
        return False

    def identity(self, part: int, column: Column, rows: range) -> str:
        return self.files.identity(self.files[part])

    def check(self, part: int, column: Column, rows: range) -> None:
        decoded.check_if_local(self.files[part], self.files)

    def decode(self, part: int, column: Column, runs: list[range]) -> list[Any]:
        file = self.files[part]
        try:
            with _using(file, self.files) as reader:
                return [_read(reader, run) for run in runs]
        finally:  # a change explains a failed read, and spoils one that succeeded
            decoded.check_if_local(file, self.files)


def _read(reader: Any, rows: range) -> list[bytes]:
    """Record by record, which needs none of the library's threads. A fork has lost them."""
    reader.seek(rows.start)
    return [reader.read() for _ in rows]
