"""The `fill_null` option of tables: which value replaces the nulls of which column."""

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.sources.tables import arrow_types
from dataservice.sources.tables.arrow_types import ITEM, Path, dtype_of, is_list, is_tensor, nulls_of, pa


class Fills:
    """A value fills the leaves of its own sort: a number fills numbers and booleans, a `str` fills strings.

    Args:
        given: None, one value for all columns, or a dict of values by column.
        schema: The table's columns, in plain types.
    """

    def __init__(self, given: Any, schema: Any) -> None:
        self.values: dict[str, Any] = {}
        self.masked_columns: set[str] = set()
        """Those that the user wants as masked arrays."""
        is_by_column = isinstance(given, Mapping)
        for name, value in (given if is_by_column else dict.fromkeys(schema.names, given)).items():
            if name not in schema.names:
                raise InvalidArgument(f"fill_null names {name!r}, but the columns are {schema.names!r:.1000}")
            kind = schema.field(name).type
            if value is np.ma.masked:
                self.masked_columns.add(name)
            elif any(_suits(value, part) for _, part in arrow_types.walk(kind)):
                self.values[name] = value
            elif is_by_column and value is not None:
                raise InvalidArgument(f"fill_null gives {value!r} for column {name!r}, whose type is {kind}")
        if isinstance(given, (list, tuple, set, np.ndarray)) and given is not np.ma.masked:
            raise TypeError(f"fill_null must be one value, or a dict of values by column, not {type(given).__name__}")

    @property
    def description(self) -> list[Any]:
        """For a source's listing."""
        return [sorted((name, str(value)) for name, value in self.values.items()), sorted(self.masked_columns)]

    def removes_nulls(self, path: Path, kind: Any) -> bool:
        """Whether no null is left at this place. Raises if the value does not fit there."""
        if path[0] not in self.values:
            return False
        if arrow_types.parts_of(kind):
            return True
        if not _suits(self.values[path[0]], kind):
            return False
        self._scalar(path, kind.value_type if is_tensor(kind) else kind)
        return True

    def apply(self, array: Any, path: Path) -> Any:
        """A null list becomes empty, and a null struct or tensor becomes one of filled values."""
        kind = array.type
        if path[0] not in self.values:
            return array
        if is_tensor(kind):
            if not _suits(self.values[path[0]], kind):
                return array
            return pa.ExtensionArray.from_storage(kind, self.apply(array.storage, path))
        if is_list(kind):
            items, offsets = arrow_types.split_lists(array)
            if pa.types.is_fixed_size_list(kind):
                items = arrow_types.spread(items, nulls_of(array), kind.list_size)
            return arrow_types.join_lists(kind, self.apply(items, (*path, ITEM)), offsets, None)
        if pa.types.is_struct(kind):
            parts = [self.apply(part, (*path, field.name)) for field, part in zip(kind, array.flatten(), strict=True)]
            return arrow_types.join_fields(kind, parts, np.zeros(len(array), bool))
        if not array.null_count or not _suits(self.values[path[0]], kind):
            return array
        rows = np.where(nulls_of(array), len(array), np.arange(len(array)))
        return pa.concat_arrays([array, self._scalar(path, kind)]).take(arrow_types.indices(rows))

    def _scalar(self, path: Path, kind: Any) -> Any:
        """As an array of one value."""
        value = self.values[path[0]]
        dtype = dtype_of(kind)
        try:
            if dtype is None or dtype.kind in "mM":
                return pa.array([value]).cast(kind)
            with np.errstate(invalid="raise", over="raise"):
                stored = np.array([value], dtype)
            if dtype.kind == "f" or stored[0] == value:
                return pa.Array.from_buffers(kind, 1, [None, pa.py_buffer(stored)])
        except (ArithmeticError, TypeError, ValueError, NotImplementedError):
            pass
        raise InvalidArgument(
            f"fill_null gives {value!r} for column {path[0]!r}, which does not fit its type {kind}. "
            f"Give each column its own value, as in fill_null={{{path[0]!r}: 0}}"
        )


def _suits(value: Any, kind: Any) -> bool:
    if value is None or arrow_types.parts_of(kind) or pa.types.is_null(kind):
        return False
    dtype = dtype_of(kind.value_type if is_tensor(kind) else kind)
    if isinstance(value, (numbers.Real, np.bool_)) and not isinstance(value, np.timedelta64):
        return dtype is not None and dtype.kind in "biuf"
    if isinstance(value, str):
        return bool(kind == pa.large_string())
    if isinstance(value, bytes):
        return bool(kind == pa.large_binary() or pa.types.is_fixed_size_binary(kind))
    try:
        own = pa.array([value]).type
    except (TypeError, ValueError, NotImplementedError):
        return False
    sorts = (pa.types.is_timestamp, pa.types.is_date, pa.types.is_time, pa.types.is_duration, pa.types.is_decimal)
    return any(is_sort(own) and is_sort(kind) for is_sort in sorts)
