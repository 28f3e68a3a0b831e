"""Decides whether the quotation marks of a table enclose its fields, or are plain text.

Spreadsheets and CSV libraries enclose a field in quotes if it holds a quote, a delimiter or a line end. Many files
with tabs or bars between their fields are written without any such rule. Each row with a quote is tried both ways:

| The row | Speaks for |
|---|---|
| Has the header's width only if quotes enclose fields | Quoting |
| Has an enclosed field with doubled quotes, or an empty one | Quoting |
| Is malformed if quotes enclose fields, as `"Stop" he said` is | Plain text |
| Has a quote within a field that is not enclosed, as `a 12" record` has | Plain text |
| Has enclosed fields, and fits both ways | Quoting, if a writer that quotes would have enclosed just those |
"""

import enum
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from dataservice._native.lines import LineCutter, split_row

DELIMITERS = "\t|"
"""Those with which a quote may be plain text. With any other, quotes enclose fields."""

_MAJORITY = 4
"""The rows that speak for one reading must be so many times those that speak for the other."""
_FIRST_ROWS = 50
_MAX_ROWS = 400
_NEVER_ENCLOSED = re.compile(rb"[^A-Za-z\x80-\xff]*|[-+\d.]+e[-+]?\d+|na|nan|null|none|true|false", re.I)
_REASON_TO_ENCLOSE = re.compile(rb"[,;]|^ | $")  # Excel also encloses these in a file with tabs


class Verdict(enum.Enum):
    NO_QUOTES = enum.auto()
    QUOTED = enum.auto()
    PLAIN_WITHIN_FIELDS = enum.auto()
    """Plain text, of which no field starts with a quote. Both readings give the same rows."""
    PLAIN = enum.auto()
    AMBIGUOUS = enum.auto()


@dataclass(frozen=True)
class Table:
    delimiter: str
    spaced: bool
    width: int

    def plain_fields(self, line: bytes) -> list[bytes]:
        fields = line.split(self.delimiter.encode())
        return [one.lstrip(b" ") for one in fields] if self.spaced else fields

    def quoted_fields(self, row: bytes) -> list[str] | None:
        try:
            return split_row(row, ord(self.delimiter), self.spaced)
        except ValueError:
            return None

    def with_quotes_escaped(self, line: bytes) -> bytes:
        """A line of plain text, as a writer that quotes would have written it."""
        fields = self.plain_fields(line.replace(b'"', b'""'))
        return b'"' + f'"{self.delimiter}"'.encode().join(fields) + b'"'


def judge(text: str, is_whole: bool, table: Table, has_header: bool) -> tuple[Verdict, str]:
    """The verdict, and a row that shows why if it is AMBIGUOUS.

    Args:
        text: Starts where a row does.
        is_whole: Whether the file ends with `text`.
        table: How the rows are divided.
        has_header: Whether the first row is the header.
    """
    if '"' not in text:
        return Verdict.NO_QUOTES, ""
    rows = list(_examined_rows(text.encode(errors="replace"), is_whole, table))
    if has_header and rows and _has_enclosed_field(rows[0], table) and table.quoted_fields(rows[0]) is not None:
        return Verdict.QUOTED, ""
    evidence = _Evidence(table)
    for row in rows:
        evidence.add(row)
    return evidence.verdict(), evidence.example.decode()


def _examined_rows(data: bytes, is_whole: bool, table: Table) -> Iterator[bytes]:
    """The first rows and later ones with a quote, as they are divided if quotes enclose fields."""
    cutter = LineCutter(False, ord(table.delimiter), table.spaced)
    rows = [data[start:stop] for start, stop, _ in cutter.cut(data).tolist()]
    for start, stop, _ in cutter.cut(b"").tolist():
        if is_whole:
            rows.append(data[start:stop])
        elif table.width > 1 and len(lines := data[start:stop].splitlines()) > 1:  # a quote is still open
            rows.append(b"\n".join(lines[:-1]))
    yield from rows[:_FIRST_ROWS]
    yield from [row for row in rows[_FIRST_ROWS:] if b'"' in row][:_MAX_ROWS]


def _has_enclosed_field(row: bytes, table: Table) -> bool:
    return any(one.startswith(b'"') for one in table.plain_fields(row))


@dataclass
class _Evidence:
    """Counts of the rows that speak for each reading."""

    table: Table
    need_quoting: int = 0
    suggest_quoting: int = 0
    need_plain: int = 0
    suggest_plain: int = 0
    joined: int = 0
    """Rows that are several whole rows if quotes are plain text."""
    example: bytes = b""
    enclosed: list[tuple[int, bytes]] = field(default_factory=list)
    """The column and the text of each enclosed field that is also right as plain text."""
    unenclosed: list[tuple[int, bytes]] = field(default_factory=list)

    def add(self, row: bytes) -> None:
        if not _has_enclosed_field(row, self.table):
            if b'"' in row:
                self.suggest_plain += 1
            self.unenclosed += enumerate(self.table.plain_fields(row))
            return
        self.example = self.example or row
        lines = [line for line in row.splitlines() if line.strip(f" \t{self.table.delimiter}".encode())]
        quoted = self.table.quoted_fields(row)
        fits_quoted = quoted is not None and len(quoted) == self.table.width
        fits_plain = all(len(self.table.plain_fields(line)) == self.table.width for line in lines)
        if fits_quoted and not fits_plain:
            self.need_quoting += 1
        elif not fits_quoted:
            self.need_plain += fits_plain or (quoted is None and len(lines) == 1)
        elif len(lines) > 1:
            self.joined += 1
        else:
            self._add_line_that_fits_both(row)

    def _add_line_that_fits_both(self, row: bytes) -> None:
        fields = list(enumerate(self.table.plain_fields(row)))
        enclosed = [(column, one[1:-1]) for column, one in fields if one.startswith(b'"')]
        unenclosed = [(column, one) for column, one in fields if not one.startswith(b'"')]
        self.suggest_quoting += any(not text or b'"' in text for _, text in enclosed)
        self.suggest_plain += any(b'"' in text for _, text in unenclosed)
        self.enclosed += enclosed
        self.unenclosed += unenclosed

    def verdict(self) -> Verdict:
        if self.need_quoting and not self.need_plain:
            return Verdict.QUOTED
        for_plain = self.need_plain + self.suggest_plain
        for_quoting = self.need_quoting + self.suggest_quoting
        if self._encloses_whole_columns() or (not for_plain and self._encloses_as_excel_does()):
            for_quoting += len(self.enclosed) if len(self.enclosed) > 1 or not for_plain else 0
        if for_plain and for_plain >= _MAJORITY * for_quoting:
            return Verdict.PLAIN if self.example else Verdict.PLAIN_WITHIN_FIELDS
        is_in_doubt = for_plain or self.joined or self.enclosed
        if not is_in_doubt or (for_quoting and for_quoting >= _MAJORITY * for_plain):
            return Verdict.QUOTED
        return Verdict.AMBIGUOUS

    def _encloses_whole_columns(self) -> bool:
        """Some writers enclose every field, or every field that is no number."""
        columns = {column for column, _ in self.enclosed}
        return all(_NEVER_ENCLOSED.fullmatch(text) for column, text in self.unenclosed if column in columns)

    def _encloses_as_excel_does(self) -> bool:
        all_have_reason = all(_REASON_TO_ENCLOSE.search(text) for _, text in self.enclosed)
        return all_have_reason and not any(b"," in text for _, text in self.unenclosed)
