"""Recognises the rows of a table that are no data: units below the header, and totals or notes at the end.

Such a row is known only by cells that plainly contradict the columns, whose kinds the first rows show.
"""

import re
from collections.abc import Sequence
from typing import TypeAlias

MAX_LEADING = 2
MAX_TRAILING = 3

Cells: TypeAlias = Sequence[str]

_MIN_NUMBERS = 2
_MANY_NUMBERS = 10
_ROUNDING = 0.99
_NUMBER = re.compile(r"(?=.*\d)[\W\dETZe]+")  # also with a currency or a separator, and a date or a time
_MISSING = re.compile(
    r"[-\u2013\u2014?.*_]*|#.*|\\n|<na>|n[./]?[ad]\.?|nan|nat|null|nil|none|missing|unknown|[-+]?inf(inity)?", re.I
)
_NAME = re.compile(r"[^\d]{3,}")
_UNIT = re.compile(
    r"[(\[].+[)\]]|in \S+|[^\W\d]{1,4}/[^\W\d]{1,4}[23]?|[%$€£¥]|°[CF]?|[kmµ]?[gl]|[kcm]?m[23]?|m?s|min|h|k?Wh?|k?Hz"
    r"|EUR|USD|GBP|CHF|JPY|CNY|lbs?|years|days|hours|minutes|seconds|percent|pcs"
)
_TOTAL = re.compile(
    r"\W*((grand |sub-?)?totals?|sum|summe|gesamt(summe)?|insgesamt|totale|totaal|totalt|somme|summa|suma|razem"
    r"|итого|всего|合计|合計|总计|總計|합계)\b",
    re.I,
)


class Columns:
    """What the first rows of a table show about its columns."""

    def __init__(self, names: Cells, rows: Sequence[Cells]) -> None:
        self._names = names
        body = [row for row in rows if not _TOTAL.match(_label(row)) and not _is_one_remark(row)]
        self._values = [[row[column] for row in body if not _is_missing(row[column])] for column in range(len(names))]
        self._numeric = [column for column, values in enumerate(self._values) if _are_numbers(values)]
        self._always_filled = [column for column, values in enumerate(self._values) if 0 < len(values) == len(body)]

    def are_contradicted_by_units(self, row: Cells) -> bool:
        """Whether the row has words, such as units or more names, where the other rows have numbers."""
        numbers = [column for column in self._numeric if _NUMBER.fullmatch(row[column])]
        words = [column for column in self._numeric if _is_word(row[column])]
        if len(words) <= len(numbers):
            return False
        if len(words) > 1:
            return True
        (column,) = words
        others = [other for other in self._always_filled if other != column]
        has_nothing_else = bool(others) and all(_is_missing(row[other]) for other in others)
        is_unit = _UNIT.fullmatch(row[column]) is not None
        is_name = _NAME.fullmatch(row[column]) is not None and len(self._values[column]) >= _MANY_NUMBERS
        return has_nothing_else or is_unit or is_name or row[column] == self._names[column]

    def are_contradicted_by_total(self, row: Cells) -> bool:
        """A word such as "Total" is not enough, since it may be a name or an entry of a word list."""
        if not _TOTAL.match(_label(row)) or not any(map(_NUMBER.fullmatch, row)):
            return False
        has_word_for_number = any(_is_word(row[column]) for column in self._numeric)
        is_bare_label = _TOTAL.fullmatch(_label(row).rstrip(": ")) is not None
        has_gap = any(not row[column] for column in self._always_filled)
        return has_word_for_number or (is_bare_label and (has_gap or self._covers_sums(row)))

    def are_contradicted_by_note(self, row: Cells) -> bool:
        """Whether the row is one remark, such as "Source: ...", in a column of numbers."""
        return _is_one_remark(row) and 0 in self._numeric and len(self._always_filled) > 1

    def _covers_sums(self, row: Cells) -> bool:
        """Whether some number is at least the sum of those in the first rows."""
        for column in self._numeric:
            for decimal_mark in ".,":
                least = sum(_amount(value, decimal_mark) for value in self._values[column])
                if 0 < _ROUNDING * least <= _amount(row[column], decimal_mark):
                    return True
        return False


def leading_count(names: Cells, rows: Sequence[Cells]) -> int:
    """How many of a table's first `rows` hold units or further names."""
    for count in range(MAX_LEADING, 0, -1):
        columns = Columns(names, rows[count:])
        if len(rows) > count and all(map(columns.are_contradicted_by_units, rows[:count])):
            return count
    return 0


def trailing_count(names: Cells, first_rows: Sequence[Cells], last_rows: Sequence[Cells | None]) -> int:
    """How many of `last_rows`, counted from the end, are totals or notes. None stands for a malformed row."""
    columns = Columns(names, first_rows)
    count = 0
    for number, row in enumerate(reversed(last_rows), 1):
        if row is not None and (columns.are_contradicted_by_total(row) or columns.are_contradicted_by_note(row)):
            count = number
        elif row is None or not _is_one_remark(row):  # any remark below a total is a note
            break
    return count


def _label(row: Cells) -> str:
    return next(filter(None, row), "")


def _is_missing(cell: str) -> bool:
    return _MISSING.fullmatch(cell) is not None


def _is_word(cell: str) -> bool:
    return not _is_missing(cell) and not _NUMBER.fullmatch(cell) and not cell[0].isdigit()


def _is_one_remark(row: Cells) -> bool:
    return len(row) > 1 and _is_word(row[0]) and not any(row[1:])


def _are_numbers(values: Cells) -> bool:
    return len(values) >= _MIN_NUMBERS and all(map(_NUMBER.fullmatch, values))


def _amount(cell: str, decimal_mark: str) -> float:
    """NaN unless the cell is a number with that mark. The other mark may separate thousands."""
    other_mark = "," if decimal_mark == "." else "."
    digits = re.sub(rf"[\s'$€£¥%]|[{other_mark}](?=\d{{3}}(?!\d))", "", cell)
    try:
        return float(digits.replace(decimal_mark, "."))
    except ValueError:
        return float("nan")
