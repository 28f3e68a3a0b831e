"""The `filters` option of Parquet: pyarrow evaluates it, on rows and on what is known of whole files."""

import hashlib
import pickle
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.sources import extras
from dataservice.sources.tables import arrow, arrow_types
from dataservice.sources.tables.arrow_types import pa

_ROW = "\0row"
_EXAMPLE = 'filters=[("year", ">=", 2020), ("label", "in", ["cat", "dog"])]'


def _module(name: str) -> Any:
    return extras.require(f"pyarrow.{name}", "filters=")


class RowFilter:
    """Takes what `pyarrow.parquet.read_table` takes: an expression, a list of conditions, or a list of such lists."""

    def __init__(self, given: Any) -> None:
        self._names: set[str] | None = None
        if isinstance(given, _module("compute").Expression):
            self._expression = given
            self.description = hashlib.sha256(pickle.dumps(given, 4)).hexdigest()  # its text cuts long lists short
            return
        try:
            alternatives = [given] if isinstance(given[0][0], str) else given
            ordered = [[(name, test, _in_order(value)) for name, test, value in each] for each in alternatives]
            self._expression = _module("parquet").filters_to_expression(ordered)
        except (LookupError, TypeError, ValueError, pa.ArrowException) as error:
            raise InvalidArgument(
                f"filters cannot be understood ({error}). Write {_EXAMPLE}, or give a pyarrow expression"
            ) from None
        self._names = {name for each in ordered for name, _, _ in each}
        self.description = repr(ordered)

    def uses(self, name: str) -> bool:
        """An expression does not list its columns, so a string in it may be taken for one. That costs only a read."""
        if self._names is not None:
            return name in self._names
        return re.search(rf"(?<!\w){re.escape(name)}(?!\w)", str(self._expression)) is not None

    def check(self, schema: Any, all_names: list[str]) -> None:
        try:
            pa.Table.from_batches([], schema).filter(self._expression)
        except (TypeError, pa.ArrowException) as error:
            types = ", ".join(f"{field.name} is {field.type}" for field in schema if self.uses(field.name))
            raise InvalidArgument(
                f"filters does not suit the files ({str(error).splitlines()[0]}). "
                f"The columns are {all_names!r:.1000}{f', and {types}' if types else ''}"
            ) from None

    def passing(self, batch: Any) -> Any:
        """The numbers of the record batch's rows that pass, in order, as an argument for `take`."""
        tested = {name: batch.column(name) for name in batch.schema.names if self.uses(name)}
        tested[_ROW] = arrow_types.indices(np.arange(len(batch)))
        table = pa.Table.from_arrays(list(tested.values()), list(tested))
        try:
            passed = table.filter(self._expression).column(_ROW)
        except pa.ArrowException as error:
            raise InvalidArgument(f"filters cannot be evaluated ({error})") from None
        parts = [np.zeros(0, np.int64), *map(arrow.numbers, passed.chunks)]
        return arrow_types.indices(np.sort(np.concatenate(parts)))

    def may_pass(self, schema: Any, known: Sequence[Mapping[str, Any]]) -> list[bool]:
        """For each of these sets of Arrow scalars by column: whether a row that has those values may pass."""
        dataset = _module("dataset")
        try:
            fragments = dataset.FileSystemDataset.from_paths(
                [f"/{number}" for number in range(len(known))],  # they are never opened
                schema,
                dataset.ParquetFileFormat(),
                _module("fs").LocalFileSystem(),
                list(map(_guarantee, known)),
            ).get_fragments(self._expression)
            kept = {int(fragment.path[1:]) for fragment in fragments}
        except (TypeError, pa.ArrowException):  # as when the schema lacks a column that only other files have
            return [True] * len(known)
        return [number in kept for number in range(len(known))]

    def possible_groups(self, footer: Any, count: int, schema: Any, known: Mapping[str, Any]) -> Sequence[int]:
        """The row groups that the statistics in a footer's bytes do not rule out."""
        tested = [kind for path, kind in arrow_types.walk_schema(schema) if self.uses(path[0])]
        if any(map(pa.types.is_floating, tested)):  # statistics leave NaN out
            return range(count)
        try:
            fragment = (
                _module("dataset").ParquetFileFormat().make_fragment(footer, partition_expression=_guarantee(known))
            )
            return sorted(group.id for group in fragment.subset(self._expression, schema).row_groups)
        except (TypeError, OSError, pa.ArrowException):
            return range(count)


def _in_order(value: Any) -> Any:
    """A set's order differs from process to process, and the text of a long array is cut short."""
    if isinstance(value, (set, frozenset)):
        return sorted(value, key=repr)
    if hasattr(value, "to_pylist"):
        return value.to_pylist()
    return list(value) if np.ndim(value) else value


def _guarantee(values: Mapping[str, Any]) -> Any:
    compute = _module("compute")
    guarantee = compute.scalar(True)
    for name, value in values.items():
        guarantee &= compute.field(name) == value if value.is_valid else compute.field(name).is_null()
    return guarantee
