"""Parquet files as a stream, in which each row group is a shard. `RowGroups.indexed` gives them an index."""

import functools
import os
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from dataservice import arguments
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss
from dataservice.redaction import without_signature
from dataservice.sources import extras, storage
from dataservice.sources.cache import host_cache
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.former_listing import ListedAs
from dataservice.sources.paths import list_files
from dataservice.sources.source_file import File
from dataservice.sources.tables import arrow, arrow_types
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.parquet_catalog import Catalog
from dataservice.sources.tables.parquet_decoder import GroupDecoder
from dataservice.sources.tables.parquet_files import UNBUFFERED_BYTES, ParquetFiles
from dataservice.sources.tables.parquet_indexed import IndexedBatches, IndexedRows
from dataservice.sources.tables.row_filter import RowFilter
from dataservice.sources.tables.shard_prefetch import ShardsAhead
from dataservice.sources.tables.table_layout import Layout

_NAME = "from_parquet"
_MAX_BYTES_AHEAD = 32 << 20  # of one row group. The many requests for a larger one already run at once


def source(
    paths: Paths,
    columns: Iterable[str] | None,
    batch_size: int | None,
    filters: Any,
    fill_null: Any,
    options: StorageOptions,
) -> Step:
    names = distinct_names("columns", columns)
    batch_size = arguments.optional_integer("batch_size", batch_size, 1, 2**31 - 1)
    extras.require("pyarrow.parquet", _NAME)
    row_filter = None if filters is None else RowFilter(filters)
    paths = list(paths) if isinstance(paths, Iterator) else paths
    listed = list_files(paths, r"\.(parquet|parq|pq)(\.|-|$)", options)
    first_path = paths if isinstance(paths, (str, os.PathLike)) else next(iter(paths))
    catalog = Catalog(listed, os.fsdecode(first_path), names, row_filter, fill_null, options)
    reader = RowGroups(catalog, batch_size)

    files = list(catalog.files)
    digest = listing(files, names, batch_size)
    has_new_options = row_filter is not None or fill_null is not None
    if has_new_options or catalog.differs_from_release(in_columns=batch_size is not None):
        reader.misread_listing = None if has_new_options else digest
        details = [catalog.layout.schema.names, catalog.decoder.description(0), catalog.layout.fills.description]
        digest = listing(files, names, batch_size, details)
    catalog.files.listed_as = _ParquetListedAs(catalog, batch_size, os.fsdecode(first_path), names, fill_null)
    return steps.streamed(_NAME, reader, len(files), digest, reader.size, batch_size or 1)


class _ParquetListedAs(ListedAs):
    """All files together decide the columns and their forms, so an added file may change the rows of the others."""

    def __init__(
        self, catalog: Catalog, batch_size: int | None, given_path: str, columns: list[str] | None, fill_null: Any
    ) -> None:
        super().__init__(columns, batch_size)
        self._row_filter = catalog.decoder.row_filter
        self._descriptions = [sys.intern(catalog.decoder.description(number)) for number in range(len(catalog.files))]
        self._layout = catalog.layout
        self._given_path = without_signature(given_path)
        self._columns = columns
        self._fill_null = fill_null

    def listings(self, files: Sequence[File], kept: list[int]) -> Iterator[str]:
        former = [files[number] for number in kept]
        details = [self._layout.schema.names, self._descriptions[kept[0]], self._layout.fills.description]
        if self._row_filter is None and self._fill_null is None:
            yield listing(former, *self.options)
        yield listing(former, *self.options, details)

    def reads_alike(self, files: Files, kept: list[int]) -> bool:
        former = [files[number] for number in kept]
        options = files.storage_options
        catalog = Catalog(former, self._given_path, self._columns, self._row_filter, self._fill_null, options)
        return catalog.layout.gives_same_as(self._layout)


class RowGroups:
    """A StreamReader. One from a journal of release 0.1 has no layout, and gives each file's own columns."""

    misread_listing: str | None = None
    _layout: Layout | None = None

    def __init__(self, catalog: Catalog, batch_size: int | None) -> None:
        self._files = catalog.files
        self._columns: list[str] | None = None
        self._batch_size = batch_size
        self._decoder = catalog.decoder
        self._layout = catalog.layout
        self._groups = np.array(catalog.groups, np.int64).reshape(-1, 4)
        self.shards = len(catalog.groups)
        self._ahead = ShardsAhead(self.shards)
        self.size: int | None = None
        if catalog.decoder.row_filter is None:
            self.size = sum(divide_up(group.rows, batch_size or 1) for group in catalog.groups)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if self._layout is None:
            self._decoder = GroupDecoder(ParquetFiles(self._files, widens_int96=False), {}, None, pa.schema([]))

    @property
    def files(self) -> Files:
        return self._files

    def path_of(self, shard: int) -> str:
        return self._files[self._groups[shard, 0]].name

    @property
    def file_of_parts(self) -> Positions:
        return self._groups[:, 0]

    def records_before(self, shard: int) -> int | None:
        """In the shard's file. None if only reading would show how many rows pass the filter."""
        if self.size is None:
            return None
        earlier = self._groups[:shard]
        rows = earlier[earlier[:, 0] == self._groups[shard, 0], 2]
        return sum(divide_up(count, self._batch_size or 1) for count in rows.tolist())

    # An index

    @property
    def can_be_indexed(self) -> bool:
        return self._layout is not None

    def is_cheap_to_index(self) -> bool:
        """Counting the rows that pass a filter reads only the columns that it tests."""
        return True

    def indexed(self) -> IndexedRows | IndexedBatches | None:
        if self._layout is None:
            return None
        rows = IndexedRows(self._decoder, self._layout, self._groups, self._batch_size)
        reader = rows if self._batch_size is None else IndexedBatches(rows, self._batch_size)
        vars(reader)["misread_listing"] = self.misread_listing
        return reader

    # The stream

    def expect_shards(self, shards: Sequence[int], open_shards: int) -> None:
        """Begins to fetch the remote row groups that this machine will read next."""
        if self._layout is None:
            return
        for shard in shards:
            size = int(self._groups[shard, 3])
            if size <= _MAX_BYTES_AHEAD and 2 * size * (len(shards) + open_shards) <= host_cache.shared().limit:
                Task(functools.partial(self._begin_fetching, shard, self._layout.schema.names), is_urgent=False)

    def _begin_fetching(self, shard: int, names: list[str]) -> None:
        number, group = self._groups[shard, :2].tolist()
        self._decoder.begin_fetching(number, group, names)

    def read(self, shard: int) -> Generator[Any, None, None]:
        """In columns, pyarrow's threads are busier with a row group each than with a column each."""
        batches = self._ahead.take(shard, self._read_if_small) if self._batch_size else None
        elements = self._read(shard, threads=True) if batches is None else _emptying(batches)
        file = self._files[self._groups[shard, 0]]
        if file.remote or not self._batch_size:
            yield from elements
            return
        with storage.open_file(file, self._files) as stored:
            assert isinstance(stored, storage.LocalFile)
            for element in elements:
                stored.check()
                yield element

    def _read_if_small(self, shard: int) -> list[Any] | None:
        number, group = self._groups[shard, :2].tolist()
        if self._files[number].remote:
            return None
        footer = self._decoder.files.footer(number)
        about = footer.metadata.row_group(group)
        if footer.is_wrapped or max(about.total_byte_size, 4 * about.num_rows * about.num_columns) > UNBUFFERED_BYTES:
            return None
        return list(self._read(shard, threads=False))

    def _read(self, shard: int, threads: bool) -> Iterator[Any]:
        number, group = self._groups[shard, :2].tolist()
        layout = self._layout
        try:
            schema = self._own_schema(number) if layout is None else layout.schema
            for batch in self._decoder.batches(number, group, schema, self._batch_size, threads):
                if layout is None:
                    yield from self._elements_as_released(batch)
                elif self._batch_size is None:
                    yield from layout.rows(batch)
                else:
                    yield layout.columns(batch)
        except DataLoss as error:
            yield Failure(error, "")

    def _own_schema(self, number: int) -> Any:
        stored = self._decoder.files.footer(number).schema
        fields = map(stored.field, self._columns or stored.names)
        return pa.schema([(field.name, arrow_types.plain_type(field, reads_extensions=False)) for field in fields])

    def _elements_as_released(self, batch: Any) -> list[Any]:
        names = batch.schema.names
        if self._batch_size is None:
            return arrow.rows(names, batch.columns, len(batch), widens_floats=True)
        return [{name: arrow.column(batch.column(name), (name,), None) for name in names}]


def _emptying(batches: list[Any]) -> Iterator[Any]:
    """Holds no batch that it has given."""
    while batches:
        yield batches.pop(0)
