"""Gives the many Arrow types that hold the same values one plain type, and converts arrays to it.

A plain type has no dictionary, view or run-end encoding, and its strings and lists have 64-bit offsets. Its only
extension type is Arrow's tensor of a fixed shape. So the arrays of any two files can be joined.
"""

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataservice.errors import DataLoss
from dataservice.sources import extras

pa = extras.require("pyarrow", "reading a table")

Path: TypeAlias = tuple[str, ...]
"""A column's name, and then for each level below it a field's name, or ITEM."""

ITEM = "[]"

_NUMBER_DTYPES = {pa.from_numpy_dtype(dtype).id: dtype for dtype in map(np.dtype, "?bBhHiIlLefd")}
_LARGE_TYPES = {
    "string": pa.large_string(),
    "string_view": pa.large_string(),
    "binary": pa.large_binary(),
    "binary_view": pa.large_binary(),
}
_LIST_TYPES = ("ListType", "LargeListType", "FixedSizeListType", "MapType", "ListViewType", "LargeListViewType")
_RAY_TENSORS = ("ray.data.arrow_tensor", "ray.data.arrow_tensor_v2")


def dtype_of(kind: Any) -> np.dtype[Any] | None:
    """None for a type that NumPy does not hold."""
    types = pa.types
    if kind.id in _NUMBER_DTYPES:
        return _NUMBER_DTYPES[kind.id]
    if types.is_date(kind):
        return np.dtype("M8[D]" if types.is_date32(kind) else "M8[ms]")
    if types.is_timestamp(kind) or types.is_duration(kind) or types.is_time(kind):
        return np.dtype(f"{'M' if types.is_timestamp(kind) else 'm'}8[{kind.unit}]")
    return None


def is_list(kind: Any) -> bool:
    return type(kind).__name__ in _LIST_TYPES


def is_tensor(kind: Any) -> bool:
    return isinstance(kind, pa.FixedShapeTensorType)


def storage_of(kind: Any) -> Any:
    return kind.storage_type if isinstance(kind, pa.BaseExtensionType) else kind


def parts_of(kind: Any) -> list[tuple[str, Any]]:
    """The name and the type of each level directly below a plain type. A tensor has none."""
    if is_list(kind):
        return [(ITEM, kind.field(0).type)]
    return [(field.name, field.type) for field in kind] if pa.types.is_struct(kind) else []


def walk(kind: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A plain type and all types within it, with their paths."""
    yield path, kind
    for name, part in parts_of(kind):
        yield from walk(part, (*path, name))


def walk_schema(schema: Any) -> Iterator[tuple[Path, Any]]:
    for field in schema:
        yield from walk(field.type, (field.name,))


def depth_of(kind: Any) -> int:
    kind = storage_of(kind)
    return max((1 + depth_of(kind.field(number).type) for number in range(kind.num_fields)), default=0)


# Types


def plain_type(field: Any, reads_extensions: bool = True) -> Any:
    """The plain type for a field's values. Without `reads_extensions`, an extension type is just its storage."""
    if reads_extensions and (meant := _meaning_of_extension(field)) is not None:
        return meant
    kind = storage_of(field.type)
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return plain_type(pa.field("", kind.value_type), reads_extensions)
    if pa.types.is_struct(kind):
        return pa.struct([(part.name, plain_type(part, reads_extensions)) for part in kind])
    if pa.types.is_map(kind):
        return pa.map_(plain_type(kind.key_field, reads_extensions), plain_type(kind.item_field, reads_extensions))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_field, reads_extensions), kind.list_size)
    if is_list(kind):
        return pa.large_list(plain_type(kind.value_field, reads_extensions))
    return _LARGE_TYPES.get(str(kind), kind)


def _meaning_of_extension(field: Any) -> Any:
    """The same whether or not the library that defines the extension has been imported. None if it adds nothing."""
    kind = field.type
    if is_tensor(kind):
        return kind if dtype_of(kind.value_type) is not None else None
    metadata = field.metadata or {}
    name = getattr(kind, "extension_name", None) or metadata.get(b"ARROW:extension:name", b"").decode("latin-1")
    if name == "arrow.bool8":
        return pa.bool_()
    if name not in _RAY_TENSORS and not name.startswith("datasets.features.features.Array"):
        return None
    is_registered = isinstance(kind, pa.ExtensionType)
    shape = kind.shape if is_registered else _stored_shape(name, metadata.get(b"ARROW:extension:metadata", b""))
    item = storage_of(kind)
    while is_list(item):
        item = item.field(0).type
    is_fixed = isinstance(shape, (list, tuple)) and shape and all(type(size) is int and size > 0 for size in shape)
    return pa.fixed_shape_tensor(item, shape) if is_fixed and dtype_of(item) is not None else None


def _stored_shape(name: str, metadata: bytes) -> Any:
    with contextlib.suppress(ValueError, LookupError, TypeError):
        described = json.loads(metadata)
        return described if name in _RAY_TENSORS else described[0]
    return None


# Arrays


def bits_of(buffer: Any, array: Any) -> NDArray[np.bool_]:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)


def nulls_of(array: Any) -> NDArray[np.bool_]:
    return ~bits_of(array.buffers()[0], array) if array.null_count else np.zeros(len(array), bool)


def validity(nulls: NDArray[np.bool_] | None) -> Any:
    return pa.py_buffer(np.packbits(~nulls, bitorder="little")) if nulls is not None and nulls.any() else None


def indices(numbers: NDArray[np.int64], nulls: NDArray[np.bool_] | None = None) -> Any:
    """An argument for `take`. `pa.array` would import pandas in every executor."""
    data = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), len(numbers), [validity(nulls), data])


def split_lists(array: Any) -> tuple[Any, NDArray[np.int64]]:
    """The items of all lists, and where each list starts among them. A null list has no items."""
    kind = array.type
    if not len(array):
        return pa.nulls(0, kind.field(0).type), np.zeros(1, np.int64)
    if pa.types.is_fixed_size_list(kind):
        return array.flatten(), _offsets(~nulls_of(array) * kind.list_size)
    width = 8 if type(kind).__name__.startswith("Large") else 4
    buffers = array.buffers()
    if "View" in type(kind).__name__:
        sizes = np.frombuffer(buffers[2], f"i{width}", len(array), array.offset * width)
        return array.flatten(), _offsets(~nulls_of(array) * sizes)
    offsets = np.frombuffer(buffers[1], f"i{width}", len(array) + 1, array.offset * width).astype(np.int64)
    items = array.values[int(offsets[0]) : int(offsets[-1])]
    if array.null_count:
        lengths = np.diff(offsets)
        nulls = nulls_of(array)
        if lengths[nulls].any():  # Arrow lets a null list cover items
            return items.take(indices(np.flatnonzero(np.repeat(~nulls, lengths)))), _offsets(~nulls * lengths)
    return items, offsets - offsets[0]


def _offsets(lengths: NDArray[Any]) -> NDArray[np.int64]:
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


def spread(items: Any, nulls: NDArray[np.bool_], size: int) -> Any:
    """The items of lists of one size, with that many nulls put in for each null list."""
    if len(items) != size * int((~nulls).sum()):
        raise DataLoss(f"a tensor or a list does not have the {size} values that its type declares")
    if not nulls.any():
        return items
    absent = np.repeat(nulls, size)
    return items.take(indices(np.maximum(np.cumsum(~absent) - 1, 0), absent))


def join_lists(kind: Any, items: Any, offsets: NDArray[np.int64], nulls: NDArray[np.bool_] | None) -> Any:
    """The inverse of `split_lists`, for a plain list or map. For lists of a fixed size, `items` must be spread."""
    # pyarrow 16 aborts unless the nulls of a map's entries and keys have been counted.
    if pa.types.is_map(kind):
        keys, values = items.flatten()
        if keys.null_count:
            raise DataLoss("a map has a null key")
        items = join_fields(items.type, [keys, values], np.zeros(len(items), bool))
    buffers = [validity(nulls)]
    if not pa.types.is_fixed_size_list(kind):
        buffers.append(pa.py_buffer(offsets.astype(np.int32 if pa.types.is_map(kind) else np.int64, copy=False)))
    return pa.Array.from_buffers(kind, len(offsets) - 1, buffers, children=[items])


def join_fields(kind: Any, parts: list[Any], nulls: NDArray[np.bool_]) -> Any:
    return pa.Array.from_buffers(kind, len(nulls), [validity(nulls)], children=parts)


def all_null(count: int, kind: Any) -> Any:
    stored = pa.nulls(count, storage_of(kind))
    return pa.ExtensionArray.from_storage(kind, stored) if is_tensor(kind) else stored


def convert(array: Any, kind: Any) -> Any:
    """The array in this plain type. A field that the array lacks is null."""
    if array.type == kind:
        return array
    array = _decoded(array)
    if pa.types.is_null(array.type):
        return all_null(len(array), kind)
    if is_tensor(kind):
        return _convert_tensors(array, kind)
    if pa.types.is_struct(kind):
        own = dict(zip((field.name for field in array.type), array.flatten(), strict=True))
        absent = pa.nulls(len(array))
        return join_fields(kind, [convert(own.get(field.name, absent), field.type) for field in kind], nulls_of(array))
    if not is_list(kind):
        return array.cast(kind)
    items, offsets = split_lists(array)
    items = convert(items, kind.field(0).type)
    if pa.types.is_fixed_size_list(kind):
        items = spread(items, nulls_of(array), kind.list_size)
    return join_lists(kind, items, offsets, nulls_of(array))


def _decoded(array: Any) -> Any:
    """Without an encoding that changes no value."""
    while True:
        if isinstance(array, pa.ExtensionArray):
            array = array.storage
        elif pa.types.is_dictionary(array.type):
            array = convert(array.dictionary, plain_type(pa.field("", array.type))).take(array.indices)
        elif pa.types.is_run_end_encoded(array.type):
            array = extras.require("pyarrow.compute", "reading a table").run_end_decode(array)
        else:
            return array


def _convert_tensors(array: Any, kind: Any) -> Any:
    items = array
    while is_list(items.type):
        items = split_lists(items)[0]
    nulls = nulls_of(array)
    items = spread(convert(items, kind.value_type), nulls, math.prod(kind.shape))
    stored = pa.Array.from_buffers(kind.storage_type, len(array), [validity(nulls)], children=[items])
    return pa.ExtensionArray.from_storage(kind, stored)
