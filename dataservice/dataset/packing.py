"""Packs token sequences into rows of one length."""

import bisect
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice import nest
from dataservice.dataset.padding import as_sequence, check_fields, filled, like, pad_value_of
from dataservice.dataset.regroup import Regroup
from dataservice.dataset.scope import Positions, Scope
from dataservice.dataset.step import Items
from dataservice.errors import InvalidArgument

TOKENS, SEGMENT_IDS, POSITIONS = "tokens", "segment_ids", "positions"


@dataclass(slots=True)
class _Example:
    values: dict[Any, Any]
    arrays: dict[Any, NDArray[Any]]
    size: int


class _Pieces(NamedTuple):
    """Runs of tokens, in the order of the examples. Each lies within one example and one row."""

    sizes: Positions
    rows: Positions


@dataclass(eq=False, kw_only=True, repr=False)
class Pack(Regroup):
    row_length: int
    whole_examples: bool
    too_long: str
    pad_value: Any

    wants_long_splits = True

    @property
    def label(self) -> str:
        return f"pack({self.row_length}, {'fit' if self.whole_examples else 'concat'})"

    def _examine(self, element: Any) -> _Example:
        if (
            type(element) is np.ndarray
            and element.ndim
            and (not self.whole_examples or len(element) <= self.row_length)
        ):
            values = {TOKENS: element}
            return _Example(values, values, len(element))
        values = element if isinstance(element, dict) else {TOKENS: element}
        arrays = {}
        for key, value in values.items():
            array = as_sequence(value)
            if array is None:
                raise InvalidArgument(
                    f"cannot pack {nest.field_name([key] if values is element else [])}: it is a "
                    f"{type(value).__qualname__}, not an array or a list of numbers. Drop it before pack()"
                )
            arrays[key] = array
        sizes = set(map(len, arrays.values()))
        if len(sizes) != 1:
            found = {key: len(array) for key, array in arrays.items()}
            raise InvalidArgument(f"the fields of a packed example must have one length, but have {found}")
        if SEGMENT_IDS in arrays or POSITIONS in arrays:
            raise InvalidArgument(f"pack() adds {SEGMENT_IDS!r} and {POSITIONS!r}. Rename the example's own field")
        size = sizes.pop()
        if self.whole_examples and size > self.row_length:
            if self.too_long == "raise":
                raise InvalidArgument(
                    f"an example of {size} tokens does not fit a row of {self.row_length}. "
                    'Pass too_long="truncate" or "split", or filter it out'
                )
            if self.too_long == "truncate":
                size, arrays = (self.row_length, {key: array[: self.row_length] for key, array in arrays.items()})
        return _Example(values, arrays, size)

    def _regroup(self, items: Items, scope: Scope) -> Items:
        positions: list[int] = []
        examples: list[_Example] = []
        for position, example in items:
            if examples and example.arrays.keys() != examples[0].arrays.keys():
                fault = f"one example has the fields {list(examples[0].arrays)}, and this one {list(example.arrays)}"
                yield position, self.fail(InvalidArgument(fault), [position], scope)
            elif example.size:
                positions.append(position)
                examples.append(example)
        if not examples:
            return
        sizes = np.array([example.size for example in examples], np.int64)
        pieces = self._best_fit(sizes) if self.whole_examples else self._end_to_end(sizes)
        try:
            fields = self._fill(examples, pieces)
        except (TypeError, ValueError) as error:
            yield positions[0], self.fail(error, positions, scope)
            return
        first_pieces = np.unique(pieces.rows, return_index=True)[1]
        owners = np.searchsorted(np.cumsum(sizes), np.cumsum(pieces.sizes)[first_pieces])
        for row, owner in enumerate(owners.tolist()):
            yield positions[owner], {key: field[row] for key, field in fields.items()}

    def _end_to_end(self, sizes: Positions) -> _Pieces:
        ends = np.cumsum(sizes)
        ends = np.union1d(ends, np.arange(self.row_length, ends[-1], self.row_length))
        return _Pieces(np.diff(ends, prepend=0), (ends - 1) // self.row_length)

    def _best_fit(self, sizes: Positions) -> _Pieces:
        """Longest first, each into the fullest row that has room. Rows leave in the order of their examples."""
        pieces: list[int] = []
        for size in sizes.tolist():
            whole, rest = divmod(size, self.row_length)
            pieces += [self.row_length] * whole + [rest] * (rest > 0)
        rows, count = [0] * len(pieces), 0
        room: list[tuple[int, int]] = []
        for piece in sorted(range(len(pieces)), key=pieces.__getitem__, reverse=True):
            place = bisect.bisect_left(room, (pieces[piece], 0))
            free, rows[piece] = room.pop(place) if place < len(room) else (self.row_length, count)
            count = max(count, rows[piece] + 1)
            if free > pieces[piece]:
                bisect.insort(room, (free - pieces[piece], rows[piece]))
        order = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        return _Pieces(np.array(pieces, np.int64), np.array([order[row] for row in rows], np.int64))

    def _fill(self, examples: list[_Example], pieces: _Pieces) -> dict[Any, Any]:
        sizes, rows = pieces
        order = np.argsort(rows, kind="stable")
        starts = np.cumsum(sizes[order]) - sizes[order]
        first_in_row = np.searchsorted(rows[order], rows[order])
        columns, segments = np.empty_like(sizes), np.empty_like(sizes)
        columns[order] = starts - starts[first_in_row]
        segments[order] = np.arange(len(sizes)) - first_in_row + 1
        within = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        targets = np.repeat(rows * self.row_length + columns, sizes) + within
        shape, first = (int(rows.max()) + 1, self.row_length), examples[0]
        check_fields(self.pad_value, first.arrays, ())
        fields = {}
        for key, array in first.arrays.items():
            arrays = [example.arrays[key] for example in examples]
            fields[key] = filled(shape + array.shape[1:], arrays, arrays, pad_value_of(self.pad_value, key), (key,))
            fields[key].reshape(-1, *array.shape[1:])[targets] = np.concatenate(arrays)
        for key, values in ((SEGMENT_IDS, np.repeat(segments, sizes)), (POSITIONS, within)):
            fields[key] = np.zeros(shape, np.int32)
            fields[key].reshape(-1)[targets] = values
        template = next(iter(first.values.values()))
        return {key: like(first.values.get(key, template), field) for key, field in fields.items()}
