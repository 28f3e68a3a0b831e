"""Tables of delimited text."""

import collections
import contextlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from dataservice import arguments
from dataservice._native.lines import LineCutter, read_rows, split_row
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import record_format, records
from dataservice.sources.files import distinct_names
from dataservice.sources.index_cache import Spans
from dataservice.sources.storage import Bytes
from dataservice.sources.text import Lines, checked_encoding

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 20
_SAMPLED_BYTES = 4 << 20
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_DECLARATION = re.compile(r'"?sep=([ -~\t])"?\1*')  # Excel's way to name the delimiter


def source(
    paths: Paths,
    delimiter: str | None,
    names: Iterable[str] | None,
    skip_lines: int,
    encoding: str | None,
    storage_options: StorageOptions,
) -> Step:
    if delimiter is not None and not re.fullmatch(r'(?!["\r\n])[\x01-\x7f]', arguments.text("delimiter", delimiter)):
        raise InvalidArgument(f"delimiter must be one ASCII character, and no quote or line end, not {delimiter!r}")
    skip_lines = arguments.integer("skip_lines", skip_lines)
    kind = Csv(delimiter, distinct_names("names", names), skip_lines, checked_encoding(encoding))
    return records.source(kind, paths, storage_options)


@dataclass
class Csv(record_format.Format):
    delimiter: str | None
    names: list[str] | None
    skip_lines: int
    encoding: str | None

    name = "from_csv"
    usual_name = r"\.[ct]sv(\.|-|$)"

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return _Parser(data, name, self)


class _Dialect(NamedTuple):
    delimiter: str
    spaced: bool = False
    """Whether spaces follow the delimiter, as in "a, b"."""

    def split(self, row: str) -> list[str]:
        return split_row(row.encode(), ord(self.delimiter), self.spaced)


@dataclass
class _Row:
    line: int
    record: bytes
    width: int
    """Its number of fields, or 0 if it is malformed."""


def _is_table(rows: list[_Row]) -> bool:
    return bool(rows) and rows[0].width > 1 and all(row.width == rows[0].width for row in rows)


class _Parser(Lines):
    """Finds the delimiter and the header in the file's first rows."""

    def __init__(self, data: Bytes, name: str, options: Csv) -> None:
        super().__init__(data, name, options.encoding)
        self._name = name
        self._skipped = options.skip_lines
        samples = {dialect: self._sample(data, dialect) for dialect in self._dialects(data, options)}
        if options.names is None and (header := self._header_below_title(samples)) is not None:
            self._skipped = header - 1
            samples = {dialect: self._sample(data, dialect) for dialect in self._dialects(data, options)}
        self._dialect = self._choose(samples, options.names)
        rows = samples[self._dialect]
        self._names = options.names or []
        self._width = len(options.names or [])
        if rows and options.names is None:
            self._take_header(rows)
        self.cutting = repr((self.encoding, *self._dialect, self._skipped))

    def cut(self, data: Bytes) -> Iterator[Spans]:
        return self._rows(data, self._dialect)

    def decode(self, record: bytes) -> dict[str, str]:
        delimiter, spaced = self._dialect
        try:
            row = record if self.encoding == "utf-8" else self.text(record).encode()
            return read_rows([row], ord(delimiter), spaced, self._names, self._width)[0]
        except UnicodeDecodeError:
            self.text(record)  # it raises with the place in the line
            raise

    def decode_all(self, records: list[bytes]) -> list[dict[str, str]]:
        if self.encoding != "utf-8":
            return super().decode_all(records)
        return read_rows(records, ord(self._dialect.delimiter), self._dialect.spaced, self._names, self._width)

    def _rows(self, data: Bytes, dialect: _Dialect) -> Iterator[Spans]:
        for spans in self.cut_by(LineCutter(False, ord(dialect.delimiter), dialect.spaced), data):
            yield spans[spans[:, 2].searchsorted(self._skipped, "right") :]

    def _first_records(self, data: Bytes, dialect: _Dialect) -> Iterator[tuple[int, bytes]]:
        with contextlib.suppress(DataLoss):  # it is reported when its turn comes
            for spans in self._rows(_Head(data), dialect):
                for start, stop, line in spans[:_SAMPLED_ROWS].tolist():
                    yield line, data.read(start, stop - start)

    def _first_line(self, data: Bytes) -> tuple[int, str]:
        line, record = next(self._first_records(data, _Dialect("\0")), (0, b""))
        return line, record.decode(self.encoding, "replace")

    def _dialects(self, data: Bytes, options: Csv) -> list[_Dialect]:
        """Those that the file may have."""
        line, text = self._first_line(data)
        if declared := _DECLARATION.fullmatch(text):
            self._skipped = line
            _, text = self._first_line(data)
        header = "" if options.names else text
        return [
            _Dialect(delimiter, delimiter != " " and 0 < header.count(delimiter) == header.count(f"{delimiter} "))
            for delimiter in options.delimiter or (declared[1] if declared else _DELIMITERS)
        ]

    def _sample(self, data: Bytes, dialect: _Dialect) -> list[_Row]:
        rows = []
        for line, record in itertools.islice(self._first_records(data, dialect), _SAMPLED_ROWS):
            try:
                rows.append(_Row(line, record, len(dialect.split(record.decode(self.encoding, "replace")))))
            except ValueError:
                rows.append(_Row(line, record, 0))
        return rows

    def _header_below_title(self, samples: dict[_Dialect, list[_Row]]) -> int | None:
        """Its line, if lines of one field stand above what can only be a header and its table."""
        if any(_is_table(rows) and self._filled(rows[0], dialect) > 1 for dialect, rows in samples.items()):
            return None
        for dialect, rows in samples.items():
            table = rows[next((n for n, row in enumerate(rows) if self._filled(row, dialect) != 1), 0) :]
            if len(table) in (0, 1, len(rows)) or not _is_table(table):
                continue
            names, first = (self._fields(row, dialect) for row in table[:2])
            named = len(set(names)) == len(names) and all(names) and not any(map(_NUMBER.fullmatch, names))
            # One column of sentences with a comma each looks like a table too, but seldom has numbers or more commas.
            if named and (len(names) > 2 or any(map(_NUMBER.fullmatch, first))):
                return table[0].line
        return None

    def _fields(self, row: _Row, dialect: _Dialect) -> list[str]:
        return (
            [field.strip() for field in dialect.split(row.record.decode(self.encoding, "replace"))] if row.width else []
        )

    def _filled(self, row: _Row, dialect: _Dialect) -> int:
        return sum(map(bool, self._fields(row, dialect)))

    def _choose(self, samples: dict[_Dialect, list[_Row]], names: list[str] | None) -> _Dialect:
        """The one under which the most rows are as wide as the header."""

        def fit(rows: list[_Row]) -> int:
            width = len(names) if names else rows[0].width if rows else 0
            return sum(row.width == width for row in rows) if width > 1 else 0

        fits = {dialect: fit(rows) for dialect, rows in samples.items()}
        best, *others = [dialect for dialect in fits if fits[dialect] == max(fits.values())]
        if others and fits[best]:
            raise InvalidArgument(
                f"{self._name}: its rows can be split at {best.delimiter!r} and at {others[0].delimiter!r} alike. "
                "Pass delimiter="
            )
        if names is None and 2 * fits[best] <= len(samples[best]):
            self._refuse_title(samples)
        return best

    def _refuse_title(self, samples: dict[_Dialect, list[_Row]]) -> None:
        """Raises if the rows agree on a width among themselves, but not with the first."""
        for (delimiter, _), rows in samples.items():
            runs = [list(run) for _, run in itertools.groupby(rows, lambda row: row.width)]
            table = runs[-1] if runs else []
            if len(table) > 1 and 2 * len(table) >= len(rows) and rows[0].width != table[0].width > 1:
                raise InvalidArgument(
                    f"{self._name}, line {rows[0].line}: it does not have the {table[0].width} fields between "
                    f"{delimiter!r} that the rows from line {table[0].line} on have. If it is a title, pass "
                    f"skip_lines={table[0].line - 1}. If it is the header, pass the right delimiter="
                )

    def _take_header(self, rows: list[_Row]) -> None:
        place = f"{self._name}, line {rows[0].line}"
        self._skipped = rows[0].line
        try:
            names = [name.strip() for name in self._dialect.split(self.text(rows[0].record))]
        except ValueError as error:
            raise InvalidArgument(f"{place}: in the header, {error}") from None
        self._width = len(names)
        while len(names) > 1 and not names[-1]:  # spreadsheets save columns that were once used
            names.pop()
        self._names = names
        advice = "If it is a title, pass skip_lines=. If the file has no header, pass names="
        if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
            raise InvalidArgument(f"{place}: the header has the name {repeated[0]!r} twice. {advice}")
        if len(names) < self._width and 2 * sum(map(self._decodes, rows[1:])) < len(rows) - 1:
            raise InvalidArgument(f"{place}: the header names {len(names)} of {self._width} columns. {advice}")

    def _decodes(self, row: _Row) -> bool:
        try:
            self.decode(row.record)
        except ValueError:
            return False
        return True


@dataclass
class _Head:
    """Under a wrong delimiter, a quote can make one row of a whole file."""

    data: Bytes

    def read(self, offset: int, size: int) -> bytes:
        return self.data.read(offset, size) if offset < _SAMPLED_BYTES else b""
