"""Packs token sequences into rows of one length."""

import bisect
import collections
import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataservice import nest
from dataservice._native.rows import segment_marks
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.padding import as_sequence, check_fields, filled, like, pad_value_of
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.primitives.tags import Tag, join_tags
from dataservice.dataset.steps.regroup import Regroup
from dataservice.errors import InvalidArgument

TOKENS = "tokens"
SEGMENT_IDS = "segment_ids"
POSITIONS = "positions"

_Form = frozenset[tuple[Any, tuple[int, ...]]]
_BARE_TOKENS: _Form = frozenset([(TOKENS, ())])


@dataclass(slots=True)
class _Example:
    values: dict[Any, Any]
    arrays: dict[Any, NDArray[Any]]
    size: int
    form: _Form

    def __len__(self) -> int:
        return self.size


_Examined: TypeAlias = _Example | NDArray[Any]
"""A bare array of tokens stands for itself: they are many, and short."""


def _form(example: _Examined) -> _Form:
    return example.form if isinstance(example, _Example) else _BARE_TOKENS


def _field(examples: list[_Examined], key: Any) -> list[NDArray[Any]]:
    return [example.arrays[key] if isinstance(example, _Example) else example for example in examples]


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
    joins_tags = True

    @property
    def label(self) -> str:
        return f"pack({self.row_length}, {'fit' if self.whole_examples else 'concat'})"

    def _examine(self, element: Any) -> _Examined:
        if (
            type(element) is np.ndarray
            and element.ndim == 1
            and (not self.whole_examples or len(element) <= self.row_length)
        ):
            return element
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
                size = self.row_length
                arrays = {key: array[: self.row_length] for key, array in arrays.items()}
        return _Example(values, arrays, size, frozenset((key, array.shape[1:]) for key, array in arrays.items()))

    def _regroup(self, items: Items, scope: Scope) -> Items:
        """The form that most examples have is the right one, so that a stray first example is the one to fail."""
        given = [item for item in items if len(item[1])]
        if not given:
            return
        usual = _BARE_TOKENS
        strays = []
        if any(type(example) is _Example for _, example in given):
            usual = collections.Counter(_form(example) for _, example in given).most_common(1)[0][0]
            strays = [item for item in given if _form(item[1]) != usual]
            given = [item for item in given if _form(item[1]) == usual] if strays else given
        positions = [item[0] for item in given]
        examples = [item[1] for item in given]
        sizes = np.fromiter(map(len, examples), np.int64, len(examples))
        pieces = self._best_fit(sizes) if self.whole_examples else self._end_to_end(sizes)
        try:
            fields, owners = self._fill(examples, sizes, pieces)
        except (TypeError, ValueError) as error:  # the pad value is at fault, which no skipping mends
            yield positions[0], dataclasses.replace(self.fail(error, positions[:1], scope), final=True)
            return
        if type(positions[0]) is Tag:
            yield from self._tagged_rows(fields, positions, sizes, pieces)
        else:
            for row, owner in enumerate(owners):
                yield positions[owner], {key: field[row] for key, field in fields.items()}
        for position, example in strays:
            fault = f"most examples hold {_describe(usual)}, and this one {_describe(_form(example))}"
            yield position, self.fail(InvalidArgument(fault), [position], scope)

    def _tagged_rows(self, fields: dict[Any, Any], tags: list[int], lengths: Positions, pieces: _Pieces) -> Items:
        """Each row with the joined tag of its examples, and without those that are excluded."""
        numbers = np.cumsum(lengths).searchsorted(np.cumsum(pieces.sizes) - pieces.sizes, "right")
        members: dict[int, list[int]] = collections.defaultdict(list)
        for row, number in zip(pieces.rows.tolist(), numbers.tolist(), strict=True):
            members[row].append(tags[number])
        for row in range(len(members)):
            tag, stays = join_tags(members[row])
            values = {key: field[row] for key, field in fields.items()}
            yield tag, values if all(stays) else self._with_segments(values, stays)

    def _with_segments(self, row: dict[Any, Any], stays: list[bool]) -> dict[Any, Any]:
        """The row as if only these of its segments had been packed into it."""
        segments = np.asarray(row[SEGMENT_IDS])
        is_kept = np.array([False, *stays])[segments]
        new_ids = np.cumsum([0, *stays]).astype(segments.dtype)
        result = {}
        for key, value in row.items():
            kept = (new_ids[segments] if key == SEGMENT_IDS else np.asarray(value))[is_kept]
            pad_value = 0 if key in (SEGMENT_IDS, POSITIONS) else pad_value_of(self.pad_value, key)
            field = filled((self.row_length, *kept.shape[1:]), [kept], pad_value, (key,))
            field[: len(kept)] = kept
            result[key] = like(value, field)
        return result

    def _end_to_end(self, sizes: Positions) -> _Pieces:
        ends = np.cumsum(sizes)
        ends = np.sort(np.concatenate([ends, np.arange(self.row_length, ends[-1], self.row_length)]))
        sizes = np.diff(ends, prepend=0)
        return _Pieces(sizes[sizes > 0], (ends[sizes > 0] - 1) // self.row_length)

    def _best_fit(self, sizes: Positions) -> _Pieces:
        """Longest first, each into the fullest row that has room. Rows leave in the order of their examples."""
        pieces: list[int] = []
        for size in sizes.tolist():
            whole, rest = divmod(size, self.row_length)
            pieces += [self.row_length] * whole + ([rest] if rest > 0 else [])
        rows = [0] * len(pieces)
        count = 0
        room: list[tuple[int, int]] = []
        for piece in sorted(range(len(pieces)), key=pieces.__getitem__, reverse=True):
            place = bisect.bisect_left(room, (pieces[piece], 0))
            free, rows[piece] = room.pop(place) if place < len(room) else (self.row_length, count)
            count = max(count, rows[piece] + 1)
            if free > pieces[piece]:
                bisect.insort(room, (free - pieces[piece], rows[piece]))
        order = {row: number for number, row in enumerate(dict.fromkeys(rows))}
        return _Pieces(np.array(pieces), np.array([order[row] for row in rows]))

    def _fill(self, examples: list[_Examined], lengths: Positions, pieces: _Pieces) -> tuple[dict[Any, Any], list[int]]:
        """The rows of each field, and for each row the first example in it."""
        sizes, rows = pieces
        count = int(rows.max()) + 1
        first = examples[0]
        values = first.values if isinstance(first, _Example) else {TOKENS: first}
        check_fields(self.pad_value, values, ())
        sources = np.cumsum(sizes) - sizes
        ends = np.cumsum(lengths)
        numbers = ends.searchsorted(sources, "right")
        # From here on, the pieces are in the order in which they lie in the rows.
        order = np.argsort(rows, kind="stable")
        sizes, rows, numbers, offsets = (
            one[order] for one in (sizes, rows, numbers, sources - (ends - lengths)[numbers])
        )
        leaders = rows.searchsorted(np.arange(count))
        before = np.cumsum(sizes) - sizes
        starts = before - before[leaders][rows] + rows * self.row_length
        fields = {}
        for key in values:
            arrays = _field(examples, key)
            rest = arrays[0].shape[1:]
            field = filled((count * self.row_length, *rest), arrays, pad_value_of(self.pad_value, key), (key,))
            if self.whole_examples:
                for number, offset, size, start in np.stack([numbers, offsets, sizes, starts], 1).tolist():
                    field[start : start + size] = arrays[number][offset : offset + size]
            else:
                np.concatenate(arrays, out=field[: ends[-1]], casting="unsafe")
            fields[key] = field.reshape(count, self.row_length, *rest)
        marks = segment_marks(count * self.row_length, starts, sizes, np.arange(len(rows)) - leaders[rows] + 1)
        fields[SEGMENT_IDS], fields[POSITIONS] = marks.reshape(2, count, -1)
        owners = numbers[leaders].tolist()
        template = next(iter(values.values()))
        return {key: like(values.get(key, template), field) for key, field in fields.items()}, owners


def _describe(form: _Form) -> str:
    shapes = (f"{key!r} of shape ({', '.join(['n', *map(str, rest)])})" for key, rest in form)
    return " and ".join(sorted(shapes))
