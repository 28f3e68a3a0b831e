"""Makes from Arrow columns the batches that `batch` would make from their rows, without making the rows.

The columns of several batches are converted at once. Each becomes a `Cutter`, which gives one batch's part of it.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dataservice.errors import InvalidArgument
from dataservice.sources.tables import arrow, arrow_types
from dataservice.sources.tables.arrow_types import ITEM, Path, dtype_of, is_list, pa
from dataservice.sources.tables.table_layout import Layout

Cutter: TypeAlias = Callable[[int, int], Any]
"""Takes the first row of a batch, and the row after its last."""


def cutter(batch: Any, layout: Layout) -> Cutter:
    """For a record batch whose memory nothing else uses."""
    return _of_dict({name: _collated(array, (name,), layout) for name, array in layout.arrays(batch).items()})


def _of_sequence(values: Any) -> Cutter:
    if not isinstance(values, np.ma.MaskedArray):
        return lambda start, stop: values[start:stop]
    data = values.data
    mask = np.ma.getmaskarray(values)
    return lambda start, stop: np.ma.MaskedArray(data[start:stop], mask[start:stop])


def _of_dict(parts: dict[str, Cutter]) -> Cutter:
    return lambda start, stop: {name: cut(start, stop) for name, cut in parts.items()}


def _fields(array: Any, path: Path, layout: Layout, make: Callable[[Any, Path, Layout], Cutter]) -> dict[str, Cutter]:
    parts = zip(array.type, array.flatten(), strict=True)
    return {field.name: make(part, (*path, field.name), layout) for field, part in parts}


def _collated(array: Any, path: Path, layout: Layout) -> Cutter:
    kind = array.type
    if pa.types.is_struct(kind):
        return _of_dict(_fields(array, path, layout, _collated))
    if is_list(kind) and path not in layout.ragged:
        return _stacked(array, path, layout)
    if not pa.types.is_integer(kind):
        return _in_columns(array, path, layout)
    integers = arrow.numbers_of_one_type(array, path, layout.masked)
    if kind == pa.uint64() and (largest := int(np.asarray(integers).max(initial=0))) >= 2**63:
        raise InvalidArgument(
            f"cannot batch column {path[0]!r}: {largest} does not fit in int64. Leave it out with columns=, or "
            "make it a numpy.uint64 in a map"
        )
    return _of_sequence(integers.astype(np.int64, copy=False))  # as Python's integers are batched


def _stacked(array: Any, path: Path, layout: Layout) -> Cutter:
    """Lists of one length. Those of numbers become one array. Others are nests, whose items are batched one by one."""
    items, offsets = arrow_types.split_lists(array)
    length = int(offsets[1]) if len(array) else 0
    if array.null_count or (np.diff(offsets) != length).any():
        raise InvalidArgument(
            f"cannot batch column {path[0]!r}: its lists differ in length, which its file gave no sign of. Pass "
            f"fill_null={{{path[0]!r}: numpy.ma.masked}} to get values and offsets, or use padded_batch"
        )
    inner = (*path, ITEM)
    if dtype_of(items.type) is not None:
        return _of_sequence(arrow.numbers_of_one_type(items, inner, layout.masked).reshape(len(array), length))
    places = [items.take(arrow_types.indices(offsets[:-1] + place)) for place in range(length)]
    if pa.types.is_map(array.type):
        pairs = [tuple(_fields(place, inner, layout, _collated).values()) for place in places]
        return lambda start, stop: [(key(start, stop), value(start, stop)) for key, value in pairs]
    parts = [_collated(place, inner, layout) for place in places]
    return lambda start, stop: [cut(start, stop) for cut in parts]


def _in_columns(array: Any, path: Path, layout: Layout) -> Cutter:
    """In the form of `arrow.column`."""
    if pa.types.is_struct(array.type):
        return _of_dict(_fields(array, path, layout, _in_columns))
    if not is_list(array.type):
        return _of_sequence(arrow.column(array, path, layout.masked))
    items, offsets = arrow_types.split_lists(array)
    cut_items = _in_columns(items, (*path, ITEM), layout)

    def cut(start: int, stop: int) -> dict[str, Any]:
        first = offsets[start]
        return {"values": cut_items(first, offsets[stop]), "offsets": offsets[start : stop + 1] - first}

    return cut
