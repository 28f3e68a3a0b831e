"""Reads the footers of a source's Parquet files, and settles its row groups and the layout of its columns."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataservice.errors import DataLoss
from dataservice.sources import storage
from dataservice.sources.files import Files
from dataservice.sources.progress import Progress
from dataservice.sources.source_file import File, in_threads
from dataservice.sources.tables import arrow_types, partitions, table_layout
from dataservice.sources.tables.arrow_types import Path, dtype_of, is_list, is_tensor, pa
from dataservice.sources.tables.fill_null import Fills
from dataservice.sources.tables.parquet_decoder import GroupDecoder
from dataservice.sources.tables.parquet_files import Footer, ParquetFiles, is_plain
from dataservice.sources.tables.row_filter import RowFilter
from dataservice.sources.tables.table_layout import VARIES, Layout, Survey

_MAX_SURVEYED_BYTES = 32 << 20
_MAX_SURVEYED_GROUPS = 256
_SURVEYED_ROWS = 1 << 16
_OFFSET_BYTES = 8


class Group(NamedTuple):
    file: int
    number: int
    rows: int
    """Before any filter."""
    decoded_bytes: int


class _Leaf(NamedTuple):
    """One Parquet column."""

    path: Path
    lists: int
    """How many lists whose length may vary lie around it."""
    is_repeated: bool
    is_number: bool
    value_bytes: int


class _FileSchema(NamedTuple):
    place: str
    """The first file that has this schema."""
    names: list[str]
    plain: Any
    """Of the columns that will be read."""
    leaves: dict[str, list[_Leaf]]
    gains_types: bool
    """Whether release 0.1 read some of these columns as other types."""


class _FileFacts:
    """What one footer says of the columns that will be read."""

    def __init__(self, schema: _FileSchema) -> None:
        self.schema = schema
        self.groups: list[Group] = []
        self.survey = Survey()
        self.doubtful: set[str] = set()
        """Columns whose nulls the statistics leave open."""
        self.column_bytes = dict.fromkeys(schema.leaves, 0)
        self.stored_bytes = 0

    def add_group(self, footer: Footer, file: int, number: int) -> None:
        about = footer.metadata.row_group(number)
        if about.num_rows < 0:
            raise DataLoss(f"row group {number} has {about.num_rows} rows")
        if not about.num_rows:
            return
        decoded_bytes = 1
        for name, leaves in self.schema.leaves.items():
            for leaf, column in zip(leaves, footer.leaves[name], strict=True):
                chunk = about.column(column)
                if chunk.physical_type != footer.physical_types[column]:  # its statistics would abort the process
                    raise DataLoss(f"column {name!r} has another type in row group {number}")
                size = max(chunk.total_uncompressed_size, chunk.num_values * leaf.value_bytes)
                offset_arrays = leaf.lists if leaf.is_number else leaf.lists + 1
                decoded_bytes += size + _OFFSET_BYTES * about.num_rows * offset_arrays
                self.column_bytes[name] += size
                self.stored_bytes += chunk.total_compressed_size
                if leaf.is_number or leaf.is_repeated:
                    self._add_chunk(leaf, chunk, about.num_rows)
        self.groups.append(Group(file, number, about.num_rows, min(max(decoded_bytes, 1), 2**40)))

    def _add_chunk(self, leaf: _Leaf, chunk: Any, rows: int) -> None:
        """Statistics count a null item, a null list and an empty list alike."""
        statistics = chunk.statistics
        nulls = statistics.null_count if statistics is not None and statistics.has_null_count else None
        if nulls and not leaf.lists:
            self.survey.nulls.add(leaf.path)
        if nulls is None or (nulls and leaf.is_repeated):
            self.doubtful.add(leaf.path[0])
        if leaf.lists:
            length, remainder = divmod(chunk.num_values, rows)
            self.survey.note_length(leaf.path, VARIES if remainder or nulls else length)


def _leaves(kind: Any, path: Path, lists: int = 0, is_repeated: bool = False) -> list[_Leaf]:
    if is_list(kind):
        is_repeated = True
        if not pa.types.is_fixed_size_list(kind):
            lists += 1
    if parts := arrow_types.parts_of(kind):
        return [leaf for name, part in parts for leaf in _leaves(part, (*path, name), lists, is_repeated)]
    dtype = dtype_of(kind.value_type if is_tensor(kind) else kind)
    return [_Leaf(path, lists, is_repeated or is_tensor(kind), dtype is not None, dtype.itemsize if dtype else 0)]


class Catalog:
    """It exists only while the source is built.

    Args:
        listed: The files that the user's paths name.
        given_path: The first of those paths.
        columns: The user's `columns`.
        row_filter: The user's `filters`.
        fill_null: The user's `fill_null`.
        storage_options: The user's `storage_options`.
    """

    def __init__(
        self,
        listed: list[File],
        given_path: str,
        columns: list[str] | None,
        row_filter: RowFilter | None,
        fill_null: Any,
        storage_options: Any,
    ) -> None:
        self._columns = columns
        self._filter = row_filter
        self._schemas: dict[tuple[bytes, str | None], _FileSchema] = {}
        self._partitions = partitions.columns_of([file.name for file in listed], given_path, self._is_asked_for)
        listed = self._without_filtered_partitions(listed, storage_options)
        self.files = storage.probe(listed, storage_options, is_plain)[0]
        self._parquet = ParquetFiles(self.files)
        with Progress("reading the footers of", "files", len(listed)) as progress:
            facts = in_threads(self._read_footer, range(len(listed)), progress)
        self._file_schemas = {id(one.schema): (number, one.schema) for number, one in reversed(list(enumerate(facts)))}
        self.groups = [group for one in facts for group in one.groups]

        common, all_names = self._common_schema()
        schema = table_layout.chosen_schema(common, columns, all_names, self.files[0].name)
        tested = pa.schema([field for field in common if self._is_tested(field.name)])
        if row_filter is not None:
            row_filter.check(tested, all_names)
        others = [name for name in schema.names if name not in tested.names]
        self._parquet.choose(tested.names, others, sum(one.stored_bytes for one in facts))
        self.decoder = GroupDecoder(self._parquet, self._partitions, row_filter, tested)
        self.layout = Layout(schema, self._survey(facts, schema), Fills(fill_null, schema))

    def _is_tested(self, name: str) -> bool:
        return self._filter is not None and self._filter.uses(name)

    def _is_asked_for(self, name: str) -> bool:
        return name in (self._columns or ()) or self._is_tested(name)

    def _is_read(self, name: str) -> bool:
        return self._columns is None or self._is_asked_for(name)

    # Files and row groups

    def _partition_values(self, number: int, schema: _FileSchema) -> dict[str, Any]:
        """Those that the filter tests."""
        columns = self._partitions.items()
        return {name: values[number] for name, values in columns if self._is_tested(name) and name not in schema.names}

    def _with_partitions(self, schema: _FileSchema) -> Any:
        columns = self._partitions.items()
        added = [(name, values.type) for name, values in columns if self._is_read(name) and name not in schema.names]
        return pa.schema([*schema.plain, *added])

    def _without_filtered_partitions(self, listed: list[File], storage_options: Any) -> list[File]:
        """Leaves out the files whose folders fail the filter. One file always stays, to tell the columns."""
        if self._filter is None or not any(map(self._is_tested, self._partitions)):
            return listed
        first = self._schema_of(ParquetFiles(Files(listed[:1], storage_options)).footer(0), listed[0].name)
        known = [self._partition_values(number, first) for number in range(len(listed))]
        kept = np.flatnonzero(self._filter.may_pass(self._with_partitions(first), known)).tolist() or [0]
        self._partitions = {name: values.take(kept) for name, values in self._partitions.items()}
        return [listed[number] for number in kept]

    def _schema_of(self, footer: Footer, place: str) -> _FileSchema:
        key = (footer.schema.remove_metadata().serialize().to_pybytes(), footer.int96_unit)
        if key not in self._schemas:
            stored = footer.schema
            plain = table_layout.plain_schema(stored, filter(self._is_read, dict.fromkeys(stored.names)), place)
            leaves = {field.name: _leaves(field.type, (field.name,)) for field in plain}
            former = [arrow_types.plain_type(stored.field(name), reads_extensions=False) for name in plain.names]
            physical = {footer.physical_types[leaf] for name in leaves for leaf in footer.leaves[name]}
            gains_types = former != plain.types or (footer.int96_unit is not None and "INT96" in physical)
            self._schemas.setdefault(key, _FileSchema(place, stored.names, plain, leaves, gains_types))
        return self._schemas[key]

    def _read_footer(self, number: int) -> _FileFacts:
        footer = self._parquet.footer(number)
        name = self.files[number].name
        facts = _FileFacts(self._schema_of(footer, name))
        groups: Sequence[int] = range(footer.metadata.num_row_groups)
        try:
            footer.check_chunks(facts.schema.plain.names)
            if self._filter is not None and footer.int96_unit is None:
                schema = self._with_partitions(facts.schema)
                known = self._partition_values(number, facts.schema)
                groups = self._filter.possible_groups(pa.py_buffer(footer.tail), len(groups), schema, known)
            for group in groups:
                facts.add_group(footer, number, group)
        except (DataLoss, LookupError, OSError, ValueError, pa.ArrowException) as error:
            raise DataLoss(f"{name} has a damaged footer ({error})") from None
        return facts

    # Columns

    def _common_schema(self) -> tuple[Any, list[str]]:
        """Of the columns that will be read, and the names of all."""
        in_order = sorted(self._file_schemas.values(), key=lambda pair: pair[0])
        schemas = {self.files[number].name: self._with_partitions(schema) for number, schema in in_order}
        names = [name for _, schema in in_order for name in schema.names]
        return table_layout.common_schema(schemas), list(dict.fromkeys([*names, *self._partitions]))

    def _survey(self, facts: list[_FileFacts], schema: Any) -> Survey:
        """From the footers. Columns that those leave in doubt are read, if they are small."""
        survey = Survey()
        for one in facts:
            survey.add(one.survey)
        absent = Survey()
        for own in {id(one.schema): one.schema for one in facts if one.groups}.values():
            absent.note_absent(self._with_partitions(own), schema)
        survey.add(Survey(absent.nulls, dict.fromkeys(absent.lengths, VARIES)))
        survey.nulls |= {(name,) for name, values in self._partitions.items() if values.null_count}

        doubtful = {name for one in facts for name in one.doubtful}
        doubtful |= {path[0] for path, length in survey.lengths.items() if length != VARIES}  # it is only an average
        if self._filter is not None:
            known = [{path[0]: pa.scalar(None)} for path in sorted(survey.nulls)]
            verdicts = self._filter.may_pass(self.decoder.tested, known) if known else []
            survey.nulls = {
                path for path, may_pass in zip(sorted(survey.nulls), verdicts, strict=True) if may_pass or len(path) > 1
            }
            doubtful |= {path[0] for path in (*survey.nulls, *survey.lengths)}
        doubtful &= set(schema.names)
        read = doubtful | set(self.decoder.tested.names)
        size = sum(one.column_bytes.get(name, 0) for one in facts for name in read)
        if doubtful and size <= _MAX_SURVEYED_BYTES and len(self.groups) <= _MAX_SURVEYED_GROUPS:
            with contextlib.suppress(DataLoss):  # the read reports it in its proper place
                return self._with_rows_surveyed(
                    survey, pa.schema([field for field in schema if field.name in doubtful])
                )
        return survey

    def _with_rows_surveyed(self, guessed: Survey, schema: Any) -> Survey:
        survey = Survey(
            {path for path in guessed.nulls if path[0] not in schema.names},
            {path: length for path, length in guessed.lengths.items() if path[0] not in schema.names},
        )
        look: Callable[[Group], Survey] = functools.partial(self._survey_group, schema)
        for found in in_threads(look, self.groups):
            survey.add(found)
        return survey

    def _survey_group(self, schema: Any, group: Group) -> Survey:
        survey = Survey()
        for batch in self.decoder.batches(group.file, group.number, schema, _SURVEYED_ROWS):
            survey.look_at_batch(batch)
        return survey

    def differs_from_release(self, in_columns: bool) -> bool:
        """Whether the elements differ from those that release 0.1 gave for these files and columns."""
        schema = self.layout.schema
        if any(own.gains_types or not _has_same_fields(own.plain, schema) for _, own in self._file_schemas.values()):
            return True
        if in_columns:
            return bool(self.layout.masked)
        narrow = (pa.float16(), pa.float32())
        return any(kind in narrow and path[-1] != arrow_types.ITEM for path, kind in arrow_types.walk_schema(schema))


def _has_same_fields(one: Any, other: Any) -> bool:
    return {field.name: field.type for field in one} == {field.name: field.type for field in other}
