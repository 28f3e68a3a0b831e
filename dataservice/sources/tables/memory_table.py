"""A pandas, Arrow or Polars table that `from_arrays` is given."""

import sys
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.errors import InvalidArgument
from dataservice.sources.tables import arrow_types, packed_lists, table_layout
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.fill_null import Fills
from dataservice.sources.tables.table_layout import Layout, Survey
from dataservice.sources.tables.table_reader import Fetched, TableReader, joined

_PLACE = "the table"


class MemoryTable(TableReader):
    def __init__(self, given: Any, fill_null: Any) -> None:
        is_pandas = isinstance(given, getattr(sys.modules.get("pandas"), "DataFrame", ()))
        table = _from_pandas(given) if is_pandas else pa.table(given)
        schema = table_layout.plain_schema(table.schema, None, _PLACE)
        pieces = [table_layout.converted(piece, schema, _PLACE) for piece in table.to_batches() if len(piece)]
        self._batch = packed_lists.pack(joined(pieces)) if pieces else None
        survey = Survey()
        for piece in pieces:
            survey.look_at_batch(piece)
        super().__init__("from_arrays", Layout(schema, survey, Fills(fill_null, schema)), len(table), table.nbytes)

    def fetch(self, rows: Positions) -> Fetched:
        assert self._batch is not None
        return Fetched(packed_lists.unpack(self._batch.take(arrow_types.indices(rows)), self.layout.schema), {})


def _from_pandas(frame: Any) -> Any:
    """An index is a column only if it has a name. A NaN among NumPy floats stays a NaN."""
    named_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if named_levels:
        frame = frame.reset_index(named_levels)
    arrays = []
    for name, series in frame.items():
        holds_floats = isinstance(series.dtype, np.dtype) and series.dtype.kind == "f"
        try:
            arrays.append(pa.array(series.to_numpy() if holds_floats else series, from_pandas=not holds_floats))
        except (pa.ArrowException, OverflowError) as error:
            raise InvalidArgument(
                f"column {name!r} holds values that Arrow cannot keep in one column ({error}). Drop it, or pass a "
                "dict of lists, as in from_arrays(frame.to_dict('list'))"
            ) from None
    return pa.Table.from_arrays(arrays, list(map(str, frame.columns)))
