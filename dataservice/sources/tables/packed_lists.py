"""Views a column of lists of numbers as a column of byte strings, and back. No value is copied.

Arrow's `take` copies a list item by item, but a byte string at once, which is several times faster.
"""

from typing import Any

import numpy as np

from dataservice.sources.tables import arrow_types
from dataservice.sources.tables.arrow_types import pa


def pack(batch: Any) -> Any:
    """For a record batch in plain types. Lists that hold a null stay as they are."""
    return pa.RecordBatch.from_arrays(list(map(_packed, batch.columns)), batch.schema.names)


def _packed(array: Any) -> Any:
    kind = array.type
    dtype = arrow_types.dtype_of(kind.value_type) if pa.types.is_large_list(kind) else None
    if dtype is None or dtype.kind == "b":
        return array
    items, offsets = arrow_types.split_lists(array)
    if items.null_count:
        return array
    width = items.type.bit_width // 8
    data = items.buffers()[1].slice(items.offset * width, len(items) * width) if len(items) else pa.py_buffer(b"")
    buffers = [arrow_types.validity(arrow_types.nulls_of(array)), pa.py_buffer(offsets * width), data]
    return pa.Array.from_buffers(pa.large_binary(), len(array), buffers)


def unpack(batch: Any, schema: Any) -> Any:
    """The record batch in the schema that it had before it was packed."""
    return pa.RecordBatch.from_arrays(list(map(_unpacked, batch.columns, schema.types)), schema=schema)


def _unpacked(array: Any, kind: Any) -> Any:
    if not (pa.types.is_large_list(kind) and pa.types.is_large_binary(array.type)):
        return array
    _, stored_offsets, data = array.buffers()
    width = kind.value_type.bit_width // 8
    offsets = np.frombuffer(stored_offsets, np.int64, len(array) + 1, array.offset * 8) // width
    items = pa.Array.from_buffers(kind.value_type, int(offsets[-1]), [None, data or pa.py_buffer(b"")])
    return arrow_types.join_lists(kind, items, offsets, arrow_types.nulls_of(array) if array.null_count else None)
