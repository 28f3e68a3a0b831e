"""Parquet files. Each row group is a shard."""

import collections
import contextlib
import io
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np

from dataservice import arguments
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, DataServiceError, InvalidArgument
from dataservice.sources import compression, extras, storage
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.paths import list_files
from dataservice.sources.positions import elements_per_read
from dataservice.sources.seekable import Seekable
from dataservice.sources.shard_prefetch import ShardsAhead
from dataservice.sources.source_file import in_threads

MAX_NESTING = 48  # leaves later steps room within an element's limit

_NAME = "from_parquet"
_BUFFER_BYTES = 8 << 20
_UNBUFFERED_BYTES = 32 << 20  # up to which a row group's pages are read in one go, which saves a copy
_DECODED_BYTES = 16 << 20
_DECODED_BATCHES = 8  # a footer's sizes are those before dictionaries are expanded
_KEPT_FOOTERS = 64

_Batch: TypeAlias = tuple[list[str], list[Any], int]
"""The names of the columns, their arrays, and the number of rows."""


def source(paths: Paths, columns: Iterable[str] | None, batch_size: int | None, options: StorageOptions) -> Step:
    names = distinct_names("columns", columns)
    batch_size = arguments.optional_integer("batch_size", batch_size, 1, 2**31 - 1)
    extras.require("pyarrow.parquet", _NAME)
    listed = list_files(paths, r"\.(parquet|parq|pq)(\.|-|$)", options)
    files = storage.probe(listed, options, _is_plain)[0]
    reader = RowGroups(files, names, batch_size)
    digest = listing(list(files), names, batch_size)
    return steps.streamed(_NAME, reader, len(listed), digest, reader.size, batch_size or 1)


def _is_plain(head: bytes) -> bool:
    return head.startswith(b"PAR1")


def _is_damage(error: Exception) -> bool:
    """pyarrow reports bad bytes as an OSError too, but one without a number."""
    if isinstance(error, (DataServiceError, MemoryError)):
        return isinstance(error, DataLoss)
    return getattr(error, "errno", None) is None


class RowGroups:
    def __init__(self, files: Files, columns: list[str] | None, batch_size: int | None) -> None:
        self._files = files
        self._columns = columns
        self._batch_size = batch_size
        self._footers: dict[int, Any] = {}
        counts = in_threads(self._count_rows, range(len(files)))
        groups = [(number, group) for number, rows in enumerate(counts) for group, count in enumerate(rows) if count]
        self._groups = np.array(groups, np.int64)
        self.shards = len(groups)
        self._ahead = ShardsAhead(len(groups))
        self.size = sum(divide_up(count, batch_size or 1) for rows in counts for count in rows)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footers": {}}

    @property
    def files(self) -> Files:
        return self._files

    def path_of(self, shard: int) -> str:
        return self._files[self._groups[shard, 0]].name

    @contextlib.contextmanager
    def _open(self, number: int, group: int | None = None) -> Iterator[tuple[Any, storage.LocalFile | None]]:
        """Also gives the local file to check, if pyarrow reads that by itself."""
        parquet = extras.require("pyarrow.parquet", _NAME)
        file = self._files[number]
        with storage.open_file(file, self._files) as stored, contextlib.ExitStack() as stack:
            footer = self._footers.get(number)
            local = None
            plain = footer is not None or _is_plain(stored.read(0, 4))
            data: Any = Seekable(stored, file.size)
            if not plain:
                data = io.BytesIO(b"".join(compression.contents(stored, _is_plain)))
            elif isinstance(stored, storage.LocalFile):
                data = stack.enter_context(extras.require("pyarrow", _NAME).OSFile(file.path))
                local = stored
                local.check()
            footer = footer or parquet.read_metadata(data)
            if plain:
                if len(self._footers) >= _KEPT_FOOTERS:
                    self._footers = {}
                self._footers[number] = footer
            small = group is not None and footer.row_group(group).total_byte_size <= _UNBUFFERED_BYTES
            options = {"pre_buffer": False, "page_checksum_verification": True}
            yield (
                parquet.ParquetFile(data, metadata=footer, buffer_size=0 if small else _BUFFER_BYTES, **options),
                local,
            )

    def _count_rows(self, number: int) -> list[int]:
        """Of each row group, since a footer's total can be wrong."""
        file = self._files[number]
        if not file.size:
            raise DataLoss(f"{file.name} is empty, and so lacks Parquet's footer. Write it again, or leave it out")
        try:
            with self._open(number) as (table, _):
                footer = table.metadata
                names = table.schema_arrow.names
                depth = max(map(_depth, table.schema_arrow.types), default=0)
        except Exception as error:
            if not _is_damage(error):
                raise
            raise DataLoss(f"{file.name} is truncated, damaged or not a Parquet file ({error})") from None
        counts = collections.Counter(names)
        for name in self._columns or names:
            if counts[name] != 1:
                found = f"{counts[name] or 'no'} columns"
                raise InvalidArgument(f"{file.name} has {found} named {name!r}. Choose columns= from {names!r:.1000}")
        if depth > MAX_NESTING:
            raise InvalidArgument(f"{file.name} has a column that is nested more than {MAX_NESTING} levels deep")
        return [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]

    def read(self, shard: int) -> Generator[Any, None, None]:
        """In columns, pyarrow's threads are busier with a row group each than with a column each."""
        batches = self._ahead.take(shard, self._read_if_small) if self._batch_size else None
        if batches is None:
            yield from self._read(shard, threads=True)
            return
        with storage.open_file(self._files[self._groups[shard, 0]], self._files) as stored:
            assert isinstance(stored, storage.LocalFile)
            while batches:
                stored.check()
                yield batches.pop(0)

    def _read_if_small(self, shard: int) -> list[Any] | None:
        number, group = self._groups[shard].tolist()
        if self._files[number].remote:
            return None
        footer = self._footers.get(number)
        if footer is None:
            with self._open(number):
                footer = self._footers.get(number)
        about = footer and footer.row_group(group)
        if about is None or max(about.total_byte_size, 4 * about.num_rows * about.num_columns) > _UNBUFFERED_BYTES:
            return None
        return list(self._read(shard, threads=False))

    def _read(self, shard: int, threads: bool) -> Generator[Any, None, None]:
        (number, group), row = self._groups[shard].tolist(), 0
        with self._open(number, group) as (table, local):
            from dataservice.sources import arrow  # only now is pyarrow known to be installed

            about = table.metadata.row_group(group)
            size = self._batch_size or elements_per_read(about.num_rows, about.total_byte_size)
            try:
                threads &= local is not None  # they must not call into a Python file
                for names, arrays, count in self._batches(table, group, min(size, about.num_rows), threads):
                    if local:
                        local.check()
                    if self._batch_size is None:
                        yield from arrow.rows(names, arrays, count)
                    else:
                        yield dict(zip(names, map(arrow.column, arrays), strict=True))
                    row += count
                if row != about.num_rows:
                    raise DataLoss(f"the footer promises {about.num_rows} rows")
            except Exception as error:
                if not _is_damage(error):
                    raise
                if local:
                    local.check()
                offset = about.column(0).dictionary_page_offset or about.column(0).data_page_offset
                place = f"{self.path_of(shard)}, row group {group} at offset {offset}"
                yield Failure(DataLoss(f"{place}: it is damaged, and unreadable from its row {row} on ({error})"), "")

    def _batches(self, table: Any, group: int, size: int, threads: bool) -> Iterator[_Batch]:
        """Several are decoded at once, since pyarrow's threads wait for one another after each call."""

        def decoded(together: int) -> Iterator[_Batch]:
            for rows in table.iter_batches(together, [group], self._columns, use_threads=threads):
                names = self._columns or rows.schema.names
                arrays = list(map(rows.column, names))
                for start in range(0, len(rows), size):
                    yield names, [array.slice(start, size) for array in arrays], min(size, len(rows) - start)

        about = table.metadata.row_group(group)
        given = 0
        fitting = _DECODED_BYTES * about.num_rows // max(about.total_byte_size, 1) // size
        together = min(size * max(1, min(fitting, _DECODED_BATCHES)), about.num_rows)
        try:
            for batch in decoded(together):
                yield batch
                given += 1
        except Exception as error:
            if together == size or not _is_damage(error):
                raise
            yield from itertools.islice(decoded(size), given, None)  # those before the damage can still be had


def _depth(kind: Any) -> int:
    return max((1 + _depth(kind.field(number).type) for number in range(kind.num_fields)), default=0)
