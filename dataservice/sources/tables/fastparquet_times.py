"""Restores the INT96 times that fastparquet stores wrongly.

INT96 holds nanoseconds. fastparquet stores a column's numbers without converting them, so a column of microseconds,
which is the default of pandas 3, reads as dates in January 1970 with pyarrow and with fastparquet itself. Nothing is
lost, since the footer names the column's true unit.
"""

import json
import re
from typing import Any

from dataservice.sources.tables.arrow_types import pa

_LAST_FAULTY_VERSION = (2026, 11)
"""The newest that is known to have the fault. A file of a later version is read as it is stored."""
_WRITER = re.compile(r"fastparquet-python version (\d{1,9})\.(\d{1,9})")
_TIME_TYPE = re.compile(r"datetime64\[(s|ms|us|ns)\b")


def true_units(metadata: Any) -> dict[str, str]:
    """For each INT96 column, the unit of the numbers that pass for nanoseconds. Empty if the file is right."""
    writer = _WRITER.match(metadata.created_by or "")
    if writer is None or (int(writer[1]), int(writer[2])) > _LAST_FAULTY_VERSION:
        return {}
    int96 = {column.path for column in metadata.schema if column.physical_type == "INT96"}
    try:
        columns = json.loads((metadata.metadata or {})[b"pandas"])["columns"]
        types = {column["name"]: _TIME_TYPE.match(column["numpy_type"]) for column in columns}
    except (LookupError, TypeError, ValueError):
        return {}
    units = {name: found[1] if (found := types.get(name)) else "ns" for name in int96}
    return {} if set(units.values()) == {"ns"} else units


def restored(block: Any, units: dict[str, str]) -> Any:
    """A record batch whose INT96 times were read in nanoseconds, with all of them right and in microseconds."""
    columns = []
    for name, column in zip(block.schema.names, block.columns, strict=True):
        if name in units:
            column = column.view(pa.timestamp(units[name])).cast(pa.timestamp("us"), safe=False)
        columns.append(column)
    return pa.RecordBatch.from_arrays(columns, block.schema.names)
