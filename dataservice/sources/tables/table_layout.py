"""Settles, when a table source is built, the one form that each column has in all its batches.

Three things could make a column's form vary: files with different types, nulls in only some batches, and lists whose
lengths happen to agree in only some. A `Survey` collects these facts, and a `Layout` holds what follows from them.
"""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.sources.tables import arrow, arrow_types
from dataservice.sources.tables.arrow_types import ITEM, Path, is_list, is_tensor, pa
from dataservice.sources.tables.fill_null import Fills

MAX_NESTING = 48  # leaves later steps room within an element's limit

VARIES = -1


def plain_schema(stored: Any, wanted: Iterable[str] | None, place: str) -> Any:
    """Those of the wanted columns that a file has, in plain types."""
    counts = collections.Counter(stored.names)
    fields = []
    for name in counts if wanted is None else wanted:
        if counts[name] > 1:
            raise InvalidArgument(
                f"{place} has {counts[name]} columns named {name!r}. Choose columns= from {stored.names!r:.1000}"
            )
        if counts[name]:
            field = stored.field(name)
            if arrow_types.depth_of(field.type) > MAX_NESTING:
                raise InvalidArgument(f"{place} has a column that is nested more than {MAX_NESTING} levels deep")
            fields.append((name, arrow_types.plain_type(field)))
    return pa.schema(fields)


def common_schema(schemas: Mapping[str, Any]) -> Any:
    """Given plain schemas by their files' names: all their columns, each in a type that holds all its values."""
    first_seen: dict[str, str] = {}
    common: dict[str, Any] = {}
    for place, schema in schemas.items():
        for field in schema:
            first_seen.setdefault(field.name, place)
            known = common.setdefault(field.name, field)
            try:
                if known != field:
                    pair = [pa.schema([known]), pa.schema([field])]
                    common[field.name] = pa.unify_schemas(pair, promote_options="permissive").field(0)
            except pa.ArrowException:
                raise InvalidArgument(
                    f"column {field.name!r} is {known.type} in {first_seen[field.name]}, but {field.type} in {place}. "
                    "Leave it out with columns=, or build a dataset for each kind of file and concatenate them"
                ) from None
    return pa.schema(common.values())


def chosen_schema(schema: Any, columns: list[str] | None, all_names: list[str], place: str) -> Any:
    for name in columns or ():
        if name not in schema.names:
            raise InvalidArgument(f"{place} has no columns named {name!r}. Choose columns= from {all_names!r:.1000}")
    return schema if columns is None else pa.schema(map(schema.field, columns))


@dataclasses.dataclass
class Survey:
    """What is known of some rows, before nulls are filled."""

    nulls: set[Path] = dataclasses.field(default_factory=set)
    lengths: dict[Path, int] = dataclasses.field(default_factory=dict)
    """The length that all lists at a path have, or VARIES."""

    def note_length(self, path: Path, length: int) -> None:
        if self.lengths.setdefault(path, length) != length:
            self.lengths[path] = VARIES

    def add(self, other: "Survey") -> None:
        self.nulls |= other.nulls
        for path, length in other.lengths.items():
            self.note_length(path, length)

    def look_at(self, array: Any, path: Path) -> None:
        """The array has a plain type."""
        kind = array.type
        if not len(array):
            return
        if array.null_count or (is_tensor(kind) and array.storage.flatten().null_count):
            self.nulls.add(path)
        if is_list(kind):
            items, offsets = arrow_types.split_lists(array)
            if not pa.types.is_fixed_size_list(kind):
                lengths = np.diff(offsets)
                self.note_length(path, int(lengths[0]) if (lengths == lengths[0]).all() else VARIES)
            elif array.null_count:
                items = arrow_types.spread(items, arrow_types.nulls_of(array), kind.list_size)
            self.look_at(items, (*path, ITEM))
        elif pa.types.is_struct(kind):
            for field, part in zip(kind, array.flatten(), strict=True):
                self.look_at(part, (*path, field.name))

    def look_at_batch(self, batch: Any) -> None:
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            self.look_at(array, (name,))

    def note_absent(self, own: Any, common: Any) -> None:
        """What the common schema has and a file's own lacks is null in that file."""
        present = {path for path, kind in arrow_types.walk_schema(own) if not pa.types.is_null(kind)}
        for path, kind in arrow_types.walk_schema(common):
            if path not in present and (len(path) == 1 or path[:-1] in present):
                self.look_at(arrow_types.all_null(1, kind), path)


def converted(batch: Any, schema: Any, place: str) -> Any:
    """A record batch with the schema's columns and types. Those that the batch lacks are null."""
    own = dict(zip(batch.schema.names, batch.columns, strict=True))
    arrays = []
    for field in schema:
        try:
            array = own[field.name] if field.name in own else pa.nulls(len(batch))
            arrays.append(arrow_types.convert(array, field.type))
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            raise InvalidArgument(
                f"column {field.name!r} of {place} does not fit {field.type}, the type that it has in the dataset "
                f"({error}). Leave it out with columns=, or build a dataset for each kind of file"
            ) from None
    return pa.RecordBatch.from_arrays(arrays, schema=schema)


class Layout:
    """Makes rows and batches from record batches of its `schema`."""

    def __init__(self, schema: Any, survey: Survey, fills: Fills) -> None:
        if not len(schema):
            raise InvalidArgument("the table has no columns")
        self.schema = schema
        self.fills = fills
        kinds = dict(arrow_types.walk_schema(schema))
        nulls = {path for path in survey.nulls & kinds.keys() if not fills.removes_nulls(path, kinds[path])}
        nulls |= {path for path in kinds if path[0] in fills.masked_columns}
        self.masked = {path for path in nulls if arrow.holds_numbers(kinds[path])}
        """The arrays that have a mask in every batch."""
        uneven = {path for path in nulls if arrow_types.parts_of(kinds[path])} | self.masked
        uneven |= {path for path, length in survey.lengths.items() if length == VARIES and path in kinds}
        around_uneven = {path[:depth] for path in uneven for depth in range(1, len(path) + 1)}
        self.ragged = {path for path in around_uneven if is_list(kinds[path])}
        """The lists that cannot be stacked, and so come as values and offsets."""

    def gives_same_as(self, other: "Layout") -> bool:
        """For two layouts with the same `fill_null`."""
        return bool(self.schema == other.schema) and self.masked == other.masked and self.ragged == other.ragged

    def arrays(self, batch: Any) -> dict[str, Any]:
        """The columns, with their nulls filled."""
        columns = zip(self.schema.names, batch.columns, strict=True)
        return {name: self.fills.apply(array, (name,)) for name, array in columns}

    def rows(self, batch: Any) -> list[Any]:
        return arrow.rows(self.schema.names, list(self.arrays(batch).values()), len(batch))

    def columns(self, batch: Any) -> dict[str, Any]:
        """An element of a source with `batch_size`."""
        return {name: arrow.column(array, (name,), self.masked) for name, array in self.arrays(batch).items()}
