"""Decodes a row group into record batches: with its partition columns, in the source's types, and filtered."""

from collections.abc import Iterable, Iterator
from typing import Any

from dataservice.errors import DataLoss
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.positions import elements_per_read
from dataservice.sources.tables import fastparquet_times, table_layout
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.parquet_files import ParquetFiles
from dataservice.sources.tables.row_filter import RowFilter
from dataservice.sources.tables.table_reader import is_damage, joined, validate

_DECODED_BYTES = 16 << 20
_DECODED_BATCHES = 8  # a footer's sizes are those before dictionaries are expanded
_COUNTED_ROWS = 1 << 16


class GroupDecoder:
    """Any thread may use it.

    Args:
        files: The source's files.
        partitions: For each partition column, an array with a value for each file.
        row_filter: The user's `filters`.
        tested: The schema of the columns that the filter tests.
    """

    def __init__(
        self, files: ParquetFiles, partitions: dict[str, Any], row_filter: RowFilter | None, tested: Any
    ) -> None:
        self.files = files
        self.row_filter = row_filter
        self.tested = tested
        self._partitions = partitions

    def description(self, number: int) -> str:
        """What decides a file's rows, besides its contents and the schema."""
        values = {name: (str(column.type), column[number].as_py()) for name, column in self._partitions.items()}
        return repr([values, self.row_filter and self.row_filter.description, [str(field) for field in self.tested]])

    def begin_fetching(self, number: int, group: int, names: list[str]) -> list[Task[memoryview]]:
        """Brings the remote bytes that `batches` will read for these columns into the cache."""
        wanted = {*names, *self.tested.names}
        return list(self.files.begin_fetching(number, group, wanted, is_kept=True, is_urgent=False).values())

    def batches(
        self, number: int, group: int, schema: Any, size: int | None, threads: bool = False, keeps_bytes: bool = True
    ) -> Iterator[Any]:
        """Batches of `size` rows, but for the last. Damage raises DataLoss, after the whole batches before it.

        Args:
            number: The file's.
            group: The row group's number within the file.
            schema: The columns to give.
            size: None chooses one that suits the making of rows.
            threads: Whether pyarrow may decode the columns side by side.
            keeps_bytes: Whether remote bytes should stay in the cache even if it has little room.
        """
        about = self.files.footer(number).metadata.row_group(group)
        size = min(size or elements_per_read(about.num_rows, about.total_byte_size), about.num_rows)
        decoded = pa.schema([*schema, *(field for field in self.tested if field.name not in schema.names)])
        blocks = self._blocks(number, group, decoded, size, threads, keeps_bytes)
        if self.row_filter is not None:
            passing = self.row_filter.passing
            blocks = (block.select(schema.names).take(passing(block)) for block in blocks)
        return _in_batches(blocks, size)

    def count(self, number: int, group: int) -> int:
        """The rows that pass the filter. If damage hides that, all rows, so that the read reports it in its place."""
        assert self.row_filter is not None
        blocks = self._blocks(number, group, self.tested, _COUNTED_ROWS, threads=False, keeps_bytes=True)
        try:
            return sum(len(self.row_filter.passing(block)) for block in blocks)
        except DataLoss:
            return int(self.files.footer(number).metadata.row_group(group).num_rows)

    def _blocks(
        self, number: int, group: int, schema: Any, size: int, threads: bool, keeps_bytes: bool
    ) -> Iterator[Any]:
        """Record batches in the schema, of at least `size` rows where the row group has as many."""
        footer = self.files.footer(number)
        about = footer.metadata.row_group(group)
        name = self.files.files[number].name
        stored = [column for column in schema.names if column in footer.leaves]
        row = 0
        with self.files.open(number, group, stored, keeps_bytes) as (reader, local):
            try:
                # pyarrow's threads must not call into a Python file.
                for block, count in _stored_blocks(reader, group, stored, size, threads and local is not None):
                    if local:
                        local.check()
                    if footer.true_units and block is not None:
                        block = fastparquet_times.restored(block, footer.true_units)
                    yield table_layout.converted(self._with_partitions(block, count, number, schema), schema, name)
                    row += count
                if row != about.num_rows:
                    raise DataLoss(f"the footer promises {about.num_rows} rows")
            except Exception as error:
                if not is_damage(error):
                    raise
                if local:
                    local.check()
                offset = min(footer.spans(group, stored), default=(0, 0))[0]
                place = f"{name}, row group {group} at offset {offset}"
                raise DataLoss(f"{place}: it is damaged, and unreadable from its row {row} on ({error})") from None

    def _with_partitions(self, block: Any, count: int, number: int, schema: Any) -> Any:
        """A column in the file goes before a folder's name."""
        if block is not None and not self._partitions:
            return block
        arrays = (
            {"\0count": pa.nulls(count)} if block is None else dict(zip(block.schema.names, block.columns, strict=True))
        )
        for name, values in self._partitions.items():
            if name in schema.names and name not in arrays:
                arrays[name] = pa.repeat(values[number], count)
        return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))


def _stored_blocks(reader: Any, group: int, names: list[str], size: int, threads: bool) -> Iterator[tuple[Any, int]]:
    """Each with its number of rows. Several batches are decoded at once, which keeps pyarrow's threads busy."""
    about = reader.metadata.row_group(group)
    fitting = _DECODED_BYTES * about.num_rows // max(about.total_byte_size, 1) // size
    together = min(size * max(1, min(fitting, _DECODED_BATCHES)), about.num_rows)
    if not names:
        yield from ((None, min(together, about.num_rows - start)) for start in range(0, about.num_rows, together))
        return

    def decoded(rows: int) -> Iterator[Any]:
        for block in reader.iter_batches(rows, [group], names, use_threads=threads):
            validate(block)  # without checksums, a damaged string shows only here
            yield block

    given = 0
    try:
        for block in decoded(together):
            yield block, len(block)
            given += len(block)
    except Exception as error:
        if together <= size or not is_damage(error):
            raise
        for block in decoded(size):  # those before the damage can still be had
            if given < len(block):
                yield block.slice(given), len(block) - given
            given = max(0, given - len(block))


def _in_batches(blocks: Iterable[Any], size: int) -> Iterator[Any]:
    waiting: list[Any] = []
    lacking = size
    for block in blocks:
        start = 0
        while len(block) - start >= lacking:
            yield joined([*waiting, block.slice(start, lacking)])
            start += lacking
            waiting = []
            lacking = size
        if start < len(block):
            waiting.append(block.slice(start))
            lacking -= len(block) - start
    if waiting:
        yield joined(waiting)
