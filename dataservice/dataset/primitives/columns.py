"""Reads rows out of a nest of columns: the inverse of batching."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from dataservice import nest, tensors
from dataservice._native.collate import gather
from dataservice._native.memory import Arena
from dataservice.dataset.primitives.addresses import Positions
from dataservice.errors import InvalidArgument


def _is_array(value: Any) -> bool:
    return (isinstance(value, np.ndarray) or tensors.is_tensor(value)) and value.ndim > 0


def _holds_columns(value: Any, depth: int) -> bool:
    if _is_array(value) or type(value) is list:
        return True
    parts = nest.children(value)
    nest.check_depth(depth)
    return parts is not None and all(_holds_columns(part, depth + 1) for part in parts.values())


def _is_column(value: Any, depth: int) -> bool:
    """A list is a nest if it holds only columns, as `batch` would make it. Otherwise it is a column."""
    if type(value) is list:
        return not all(_holds_columns(item, depth) for item in value)
    return _is_array(value)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
        return np.array(leaf) if type(leaf) is np.memmap else leaf.copy()
    if isinstance(leaf, np.void):  # a row of a structured array is a view
        return leaf.copy()
    if leaf is None or isinstance(leaf, (np.generic, int, float, str, bytes)):
        return leaf
    return leaf.clone() if tensors.is_tensor(leaf) else copy.deepcopy(leaf)


def _holds_numbers(column: Any) -> bool:
    """Whether a batch of its rows is their bytes, one after another."""
    if type(column) in (np.ndarray, np.memmap):
        return bool(column.dtype.isnative and column.dtype.kind in "biufcmM")
    return tensors.is_plain_tensor(column)


def _gather(column: Any, rows: Positions, arena: Arena | None) -> Any:
    if isinstance(column, np.ndarray):
        return gather(column, rows, arena)
    array, name = tensors.as_array(column)
    return tensors.from_array(gather(array, rows, arena), name)


class BulkTable:
    """A table that makes many batches at a time more quickly than each by itself. Arrow's tables are of this kind."""

    rows: int

    def read(self, positions: Positions) -> Iterator[Any]:
        """Rows that user code may change in place."""
        raise NotImplementedError

    def makes_batches_of(self, size: int) -> bool:
        raise NotImplementedError

    def batches(self, rows: Positions, sizes: Sequence[int]) -> Iterator[Any]:
        """Lazily, for each size: what collating the next that many of `rows` would give, where that is defined.

        A batch with an unreadable row is that row's Failure. One that cannot be made is an InvalidArgument.
        """
        raise NotImplementedError


class Table:
    """A nest whose leaves are arrays, tensors or lists of one length."""

    def __init__(self, columns: Any) -> None:
        self._columns = columns
        self._lengths: dict[nest.Path, int] = {}
        self.gathers = True
        """Whether it has `batch`."""
        self._row = self._compile(columns, ())
        (first, self.rows), *others = self._lengths.items() or [((), 0)]
        for path, rows in others:
            if rows != self.rows:
                raise InvalidArgument(
                    f"{nest.field_name(first)} has {self.rows} rows, but {nest.field_name(path)} has {rows}"
                )

    def __reduce__(self) -> Any:
        return Table, (self._columns,)

    def row(self, index: int) -> Any:
        return self._row(index, False)

    def copy_of_row(self, index: int) -> Any:
        """A row that user code may change in place."""
        return self._row(index, True)

    def read(self, positions: Positions) -> Iterator[Any]:
        return map(self.copy_of_row, positions.tolist())

    def batch(self, rows: Positions, arena: Arena | None) -> Any:
        """What collating these rows would give."""
        return nest.map_leaves(lambda column: _gather(column, rows, arena), self._columns)

    def _compile(self, value: Any, path: nest.Path) -> Callable[[int, bool], Any]:
        if _is_column(value, len(path)):
            self._lengths[path] = len(value)
            self.gathers &= _holds_numbers(value)
            return lambda index, copied: _copy_leaf(value[index]) if copied else value[index]
        parts = nest.children(value)
        if parts is None:
            raise InvalidArgument(
                f"{nest.field_name(path)} has no rows: it is a {type(value).__qualname__}, where an array, a "
                "tensor or a list is needed"
            )
        nest.check_depth(len(path))
        rows = [(key, self._compile(part, (*path, key))) for key, part in parts.items()]
        return lambda index, copied: nest.rebuild(value, {key: row(index, copied) for key, row in rows})
