"""Turns Arrow arrays into elements. Types depend on the data alone, never on whether pandas is installed."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dataservice._native.rows import array_runs, dicts

_NUMBER_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "?bBhHiIlLefd")}


def _plain(array: Any) -> Any:
    """Without an encoding that changes no value."""
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        else:
            return array


def _dtype(kind: Any) -> np.dtype[Any] | None:
    """None for a type that NumPy does not hold."""
    types = pa.types
    if kind.id in _NUMBER_DTYPES:
        return _NUMBER_DTYPES[kind.id]
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    return None


def _is_list(kind: Any) -> bool:
    return isinstance(kind, (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.MapType))


def _bits(buffer: Any, array: Any) -> NDArray[np.bool_]:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def _nulls(array: Any) -> NDArray[np.bool_]:
    return ~_bits(array.buffers()[0], array)


def _numbers(array: Any, dtype: np.dtype[Any]) -> Any:
    """Takes over the memory if it may be written. The array is a masked one if there are nulls."""
    if not len(array):
        return np.empty(0, dtype)
    if dtype.kind == "b":
        values: Any = _bits(array.buffers()[1], array)
    else:
        stored = np.dtype(f"i{array.type.bit_width // 8}") if dtype.kind in "mM" else dtype
        values = np.frombuffer(array.buffers()[1], stored, len(array), array.offset * stored.itemsize)
        values = values.astype(dtype, copy=not values.flags.writeable)
    if not array.null_count:
        return values
    nulls = _nulls(array)
    values[nulls] = np.zeros((), dtype)  # Arrow leaves them undefined
    return np.ma.MaskedArray(values, nulls)


def _lists(array: Any) -> tuple[Any, NDArray[np.int64]]:
    """The items of all lists, and where each list starts among them."""
    if isinstance(array.type, pa.FixedSizeListType):
        size = array.type.list_size
        present = ~_nulls(array) if array.null_count else np.ones(len(array), bool)
        return _plain(array.flatten()), np.concatenate([[0], np.cumsum(present * size)])
    if not len(array):
        return _plain(array.values[:0]), np.zeros(1, np.int64)
    width = 8 if isinstance(array.type, pa.LargeListType) else 4
    offsets = np.frombuffer(array.buffers()[1], f"i{width}", len(array) + 1, array.offset * width).astype(np.int64)
    first = int(offsets[0])
    last = int(offsets[-1])
    return _plain(array.values[first:last]), offsets - first


def column(array: Any) -> Any:
    """All values together."""
    array = _plain(array)
    if (dtype := _dtype(array.type)) is not None:
        return _numbers(array, dtype)
    if _is_list(array.type):
        items, offsets = _lists(array)
        return {"values": column(items), "offsets": offsets}
    if pa.types.is_struct(array.type):
        return {field.name: column(part) for field, part in zip(array.type, array.flatten(), strict=True)}
    return array.to_pylist()


def values(array: Any) -> list[Any]:
    """The value of each row."""
    array = _plain(array)
    found: list[Any]
    if (dtype := _dtype(array.type)) is not None:
        numbers = np.asarray(_numbers(array, dtype))
        found = list(numbers) if dtype.kind in "mM" else numbers.tolist()
    elif _is_list(array.type):
        found = _list_values(array)
    elif pa.types.is_struct(array.type):
        found = rows([field.name for field in array.type], array.flatten(), len(array))
    else:
        return list(array.to_pylist())
    if array.null_count:
        for row in np.flatnonzero(_nulls(array)).tolist():
            found[row] = None
    return found


def _list_values(array: Any) -> list[Any]:
    items, offsets = _lists(array)
    ranges = itertools.pairwise(offsets.tolist())
    if (dtype := _dtype(items.type)) is not None:
        numbers = _numbers(items, dtype)
        if not items.null_count:
            return array_runs(numbers, offsets)
        lists = (numbers[start:stop].copy() for start, stop in ranges)
        return [one if one.mask.any() else one.data for one in lists]
    flat = list(zip(*map(values, items.flatten()), strict=True)) if pa.types.is_map(array.type) else values(items)
    return [flat[start:stop] for start, stop in ranges]


def rows(names: list[str], arrays: list[Any], count: int) -> list[Any]:
    return dicts(names, list(map(values, arrays)), count)
