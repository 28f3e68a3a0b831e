"""Batches elements of unequal shapes by padding their arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dataservice import nest, tensors
from dataservice._native.collate import Collator
from dataservice.errors import InvalidArgument

LENGTHS = "lengths"


def as_sequence(value: Any) -> NDArray[Any] | None:
    """An array with at least one axis, for such an array, a tensor or lists of numbers. Else None."""
    first = value
    for _ in range(nest.MAX_DEPTH):
        if type(first) is not list or not first:
            break
        first = first[0]
    if type(value) is list and (not value or isinstance(first, (int, float, np.number))):
        try:
            array = np.asarray(value, None if value else np.int64)
        except ValueError:
            return None
        return array if array.dtype.kind in "biuf" else None
    if tensors.is_tensor(value):
        value = tensors.leaf_to_numpy(value)
    return value if isinstance(value, np.ndarray) and value.ndim else None


def filled(shape: tuple[int, ...], arrays: list[NDArray[Any]], pad: Any, path: nest.Path) -> Any:
    """An array of `pad`, of the dtype that holds all the arrays. An empty one's is often an accident."""
    dtype = np.result_type(*{array.dtype for array in arrays if array.size} or [arrays[0].dtype])
    if dtype.kind in "US" and pad == 0:
        pad = ""
    try:
        with np.errstate(invalid="ignore"):
            fits = dtype.kind not in "biu" or np.array(pad).astype(dtype) == pad
        if fits:
            return np.full(shape, pad, dtype)
    except (TypeError, ValueError):
        pass
    raise InvalidArgument(f"the pad value {pad!r} does not fit {nest.field_name(path)}, whose dtype is {dtype}")


def like(template: Any, array: NDArray[Any]) -> Any:
    return tensors.leaf_to_torch(array) if tensors.is_tensor(template) else array


def pad_value_of(pad_value: Any, key: Any) -> Any:
    if isinstance(pad_value, dict):
        return pad_value.get(key, 0)
    if isinstance(pad_value, list):
        return pad_value[key] if isinstance(key, int) and key < len(pad_value) else 0
    return pad_value


def check_fields(pad_value: Any, fields: dict[Any, Any], path: nest.Path) -> None:
    named = pad_value if isinstance(pad_value, dict) else range(len(pad_value)) if isinstance(pad_value, list) else ()
    for key in named:
        if key not in fields:
            raise InvalidArgument(f"pad_value names {key!r}, but {nest.field_name(path)} has only {list(fields)}")


def pad(rows: list[Any], pad_value: Any, multiple: int) -> Any:
    """A dict gains the key "lengths". Any other batch comes as (batch, lengths)."""
    batch, lengths = _pad(rows, pad_value, multiple, ())
    if not isinstance(batch, dict):
        return batch, lengths
    if LENGTHS in batch:
        raise InvalidArgument(f"padding adds the key {LENGTHS!r}, which the elements already have. Rename theirs")
    batch[LENGTHS] = lengths
    return batch


def _pad(rows: list[Any], pad_value: Any, multiple: int, path: nest.Path) -> tuple[Any, Any]:
    arrays = [array for array in map(as_sequence, rows) if array is not None]
    if len(arrays) == len(rows) and not (pad_value is None and type(rows[0]) is list):
        if pad_value is None:
            return _stack(rows, path), None
        return _pad_arrays(rows, arrays, pad_value, multiple, path)
    if all(type(row) is list for row in rows):
        if pad_value is None or all(isinstance(item, (str, bytes)) for row in rows for item in row):
            return [list(row) for row in rows], None
        if len(set(map(len, rows))) > 1 or arrays:
            raise InvalidArgument(
                f"cannot pad {nest.field_name(path)}: its lists hold neither numbers in equal rows nor strings. "
                "Give it the pad value None to keep the lists as they are"
            )
    first = nest.children(rows[0])
    if first is None:
        return _stack(rows, path), None
    nest.check_depth(len(path))
    check_fields(pad_value, first, path)
    parts = [nest.children(row) or {} for row in rows]
    for part in parts:
        if part.keys() != first.keys():
            raise InvalidArgument(
                f"cannot batch {nest.field_name(path)}: one element has {list(first)}, and another {list(part)}"
            )
    padded = {}
    lengths = {}
    for key in first:
        column = [part[key] for part in parts]
        padded[key], lengths[key] = _pad(column, pad_value_of(pad_value, key), multiple, (*path, key))
    if isinstance(rows[0], dict):
        return nest.rebuild(rows[0], padded), {key: part for key, part in lengths.items() if part is not None}
    return nest.rebuild(rows[0], padded), nest.rebuild(rows[0], lengths)


def _stack(rows: list[Any], path: nest.Path) -> Any:
    """Stacks as `batch` does. The rows are wrapped in their path, so that an error names the field."""
    for key in reversed(path):
        rows = [{key: row} for row in rows]
    batch = Collator(len(rows)).fill(iter(rows))
    for key in path:
        batch = batch[key]
    return batch


def _pad_arrays(
    rows: list[Any], arrays: list[NDArray[Any]], pad_value: Any, multiple: int, path: nest.Path
) -> tuple[Any, Any]:
    shapes = [array.shape for array in arrays if len(array)] or [arrays[0].shape]
    if len(set(map(len, shapes))) > 1:
        raise InvalidArgument(f"{nest.field_name(path)} has a different number of axes in different elements")
    longest, *rest = map(max, zip(*shapes, strict=True))
    batch = filled((len(rows), -(-longest // multiple) * multiple, *rest), arrays, pad_value, path)
    for row, array in zip(batch, arrays, strict=True):
        if len(array):
            row[tuple(map(slice, array.shape))] = array
    return like(rows[0], batch), like(rows[0], np.array([len(array) for array in arrays], np.int64))
