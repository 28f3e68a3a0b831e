"""Turns Arrow arrays of plain types into rows, and into the columns of `batch_size=`.

Types depend on the data alone, never on whether pandas is installed.
"""

import itertools
from collections.abc import Container
from typing import Any

import numpy as np

from dataservice._native.rows import array_runs, dicts
from dataservice.errors import InvalidArgument
from dataservice.sources.tables import arrow_types
from dataservice.sources.tables.arrow_types import ITEM, Path, dtype_of, is_list, is_tensor, nulls_of, pa, split_lists


def numbers(array: Any) -> Any:
    """Of an array of numbers or tensors: a NumPy array, which is a masked one if there are nulls.

    It takes over the array's memory if that may be written.
    """
    if is_tensor(array.type):
        return _tensors(array)
    dtype = dtype_of(array.type)
    assert dtype is not None
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        found: Any = arrow_types.bits_of(array.buffers()[1], array)
    else:
        stored = np.dtype(f"i{array.type.bit_width // 8}") if dtype.kind in "mM" else dtype
        found = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
        found = found.astype(dtype, copy=not found.flags.writeable)
    if not array.null_count:
        return found
    nulls = nulls_of(array)
    return np.ma.MaskedArray(np.where(nulls, np.zeros((), dtype), found), nulls)  # Arrow leaves them undefined


def _tensors(array: Any) -> Any:
    kind = array.type
    stored = array.storage
    items = arrow_types.spread(stored.flatten(), nulls_of(stored), stored.type.list_size)
    stacked = numbers(items).reshape(len(array), *kind.shape)
    if not kind.permutation:
        return stacked
    return stacked.transpose(0, *(axis + 1 for axis in kind.permutation)).copy(order="C")


def holds_numbers(kind: Any) -> bool:
    return dtype_of(kind) is not None or is_tensor(kind)


def numbers_of_one_type(array: Any, path: Path, masked: Container[Path] | None) -> Any:
    """A masked array if `masked` has the path, and a plain one if not. Without `masked`, whichever the values need."""
    found = numbers(array)
    has_nulls = isinstance(found, np.ma.MaskedArray)
    if masked is None or has_nulls == (path in masked):
        return found
    if has_nulls:
        raise InvalidArgument(
            f"column {path[0]!r} holds a null that its file gave no sign of, so its batches are arrays without a mask. "
            f"Pass fill_null={{{path[0]!r}: 0}} to replace nulls, or fill_null={{{path[0]!r}: numpy.ma.masked}}"
        )
    return np.ma.MaskedArray(found, np.zeros(found.shape, bool))


def column(array: Any, path: Path, masked: Container[Path] | None) -> Any:
    """All values together."""
    if holds_numbers(array.type):
        return numbers_of_one_type(array, path, masked)
    if is_list(array.type):
        items, offsets = split_lists(array)
        return {"values": column(items, (*path, ITEM), masked), "offsets": offsets}
    if pa.types.is_struct(array.type):
        parts = zip(array.type, array.flatten(), strict=True)
        return {field.name: column(part, (*path, field.name), masked) for field, part in parts}
    return array.to_pylist()


def rows(names: list[str], arrays: list[Any], count: int, widens_floats: bool = False) -> list[Any]:
    """A dict for each row. With `widens_floats`, a float32 or float16 becomes a Python float."""
    return dicts(names, [_values(array, widens_floats) for array in arrays], count)


def _values(array: Any, widens_floats: bool) -> list[Any]:
    """The value of each row."""
    found: list[Any]
    if (dtype := dtype_of(array.type)) is not None:
        plain = np.asarray(numbers(array))
        is_narrow_float = dtype.kind == "f" and dtype.itemsize < 8
        keeps_dtype = dtype.kind in "mM" or (is_narrow_float and not widens_floats)
        found = list(plain) if keeps_dtype else plain.tolist()
    elif is_tensor(array.type):
        found = list(map(_own_copy, numbers(array)))
    elif is_list(array.type):
        found = _list_values(array, widens_floats)
    elif pa.types.is_struct(array.type):
        found = rows([field.name for field in array.type], array.flatten(), len(array), widens_floats)
    else:
        return list(array.to_pylist())
    if array.null_count:
        for row in np.flatnonzero(nulls_of(array)).tolist():
            found[row] = None
    return found


def _list_values(array: Any, widens_floats: bool) -> list[Any]:
    items, offsets = split_lists(array)
    ranges = itertools.pairwise(offsets.tolist())
    if dtype_of(items.type) is not None:
        flat = numbers(items)
        if not items.null_count:
            return array_runs(flat, offsets)
        return [_own_copy(flat[start:stop]) for start, stop in ranges]
    if pa.types.is_map(array.type):
        flat = list(zip(*(_values(part, widens_floats) for part in items.flatten()), strict=True))
    else:
        flat = _values(items, widens_floats)
    return [flat[start:stop] for start, stop in ranges]


def _own_copy(part: Any) -> Any:
    """It has a mask only if it holds a null."""
    needs_no_mask = isinstance(part, np.ma.MaskedArray) and not part.mask.any()
    return (part.data if needs_no_mask else part).copy()
