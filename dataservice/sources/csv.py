"""Tables of delimited text."""

import collections
import contextlib
import itertools
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dataservice import arguments
from dataservice._native.lines import LineCutter, read_rows, split_row
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import csv_quoting, csv_stray_rows, inspection, record_format, records
from dataservice.sources.csv_quoting import Verdict
from dataservice.sources.files import Files, distinct_names
from dataservice.sources.index_cache import Spans
from dataservice.sources.source_file import File
from dataservice.sources.storage import Bytes
from dataservice.sources.text import Lines, checked_encoding

_DELIMITERS = ",;\t|"
_SAMPLED_ROWS = 20
_SAMPLED_BYTES = 4 << 20
_NUMBER = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?")
_DECLARATION = re.compile(r'"?sep=([ -~\t])"?\1*')  # Excel's way to name the delimiter
_NAME_OF_TSV = re.compile(r"\.tsv(\.[^/]*)?$", re.I)
_QUOTING_NUMBERS: dict[object, str] = {0: "minimal", 1: "minimal", 3: "none"}  # the constants of the module csv

_JUDGED_BYTES = 256 << 10
_TAIL_BYTES = 16 << 10
_INSPECTED_BYTES = 1 << 20
_INSPECTED_REMOTE_BYTES = 128 << 10
_INSPECTED_PACKED_BYTES = 32 << 20
"""Of all local, compressed files together, whose last rows can be found only by unpacking them."""


def source(
    paths: Paths,
    delimiter: str | None,
    names: Iterable[str] | None,
    skip_lines: int,
    encoding: str | None,
    quoting: str | int,
    stray_rows: str,
    storage_options: StorageOptions,
) -> Step:
    if delimiter is not None and not re.fullmatch(r'(?!["\r\n])[\x01-\x7f]', arguments.text("delimiter", delimiter)):
        raise InvalidArgument(f"delimiter must be one ASCII character, and no quote or line end, not {delimiter!r}")
    skip_lines = arguments.integer("skip_lines", skip_lines)
    quoting = _QUOTING_NUMBERS.get(quoting, quoting) if type(quoting) is int else quoting
    arguments.one_of("quoting", quoting, ("auto", "minimal", "none"))
    arguments.one_of("stray_rows", stray_rows, ("raise", "skip", "keep"))
    kind = Csv(
        delimiter, distinct_names("names", names), skip_lines, checked_encoding(encoding), str(quoting), stray_rows
    )
    return records.source(kind, paths, storage_options)


@dataclass
class Csv(record_format.Format):
    delimiter: str | None
    names: list[str] | None
    skip_lines: int
    encoding: str | None
    # A reader that was stored before these options existed has their defaults here.
    quoting: str = "minimal"
    stray_rows: str = "keep"

    name = "from_csv"
    usual_name = r"\.[ct]sv(\.|-|$)"

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return _Parser(data, name, self)

    def listed_options(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("delimiter", "names", "skip_lines", "encoding")}
        if self.quoting == "none":
            options["quoting"] = self.quoting
        if self.stray_rows == "skip":
            options["stray_rows"] = self.stray_rows
        return options

    def inspect(self, files: Files) -> str:
        findings = inspection.look_at_some(files, lambda file: self._look_at(file, files))
        if self.stray_rows == "raise":
            files.stray_rows = {end: text for _, messages in reversed(findings) for end, text in messages.items()}
        return "plain quotes" if any(was_misread for was_misread, _ in findings) else ""

    def _look_at(self, file: File, files: Files) -> tuple[bool, dict[str, str]]:
        """Whether sequence version 1 misread the file's quotes, and messages about its stray rows."""
        with inspection.opened(self, file, files) as opened:
            is_packed = opened.is_compressed
            limit = (
                _INSPECTED_PACKED_BYTES // min(len(files), inspection.LOCAL_FILES) if is_packed else _INSPECTED_BYTES
            )
            parser = _Parser(opened.contents, file.name, self)
            last = parser.last_records(opened.contents, _INSPECTED_REMOTE_BYTES if file.remote else limit)
            if last is None and not is_packed and self.stray_rows == "raise":
                last = parser.last_lines(opened.stored, file.size)
        return parser.was_misread, parser.stray_row_messages(last or [])


class _Dialect(NamedTuple):
    delimiter: str
    spaced: bool = False
    """Whether spaces follow the delimiter, as in "a, b"."""
    plain: bool = False
    """Whether quotes are plain text."""

    def table(self, width: int = 0) -> csv_quoting.Table:
        return csv_quoting.Table(self.delimiter, self.spaced, width)

    def split(self, row: str) -> list[str]:
        escaped = self.table().with_quotes_escaped(row.encode()) if self.plain else row.encode()
        return split_row(escaped, ord(self.delimiter), self.spaced)


class _RowCutter:
    """Finds the rows of a table, in which quotes may be plain text from some block on."""

    def __init__(self, dialect: _Dialect, judge: Callable[[], Verdict] | None = None) -> None:
        """`judge` is asked when a block has a quote, until it has seen one too."""
        self._lines = LineCutter(False, ord(dialect.delimiter), dialect.spaced)
        self._judge = judge
        self.plain = dialect.plain

    def cut(self, block: bytes) -> Spans:
        if self._judge is not None and b'"' in block and (verdict := self._judge()) is not Verdict.NO_QUOTES:
            self._judge = None
            self.plain = verdict is not Verdict.QUOTED
        return self._lines.cut(block.replace(b'"', b"'") if self.plain else block)


@dataclass
class _Row:
    line: int
    start: int
    record: bytes
    width: int
    """Its number of fields, or 0 if it is malformed."""


def _is_table(rows: list[_Row]) -> bool:
    return bool(rows) and rows[0].width > 1 and all(row.width == rows[0].width for row in rows)


def _agreeing(rows: list[_Row]) -> int:
    """How many rows have the most common width, of those above 1."""
    return max(collections.Counter(row.width for row in rows if row.width > 1).values(), default=0)


class _Parser(Lines):
    """Finds the delimiter, the meaning of quotes and the header in the file's first rows.

    If those rows have no quote, `cut` decides what quotes mean when it meets the first. `decode` may run in another
    process, so the spans must carry that decision: a row of plain text then starts with the line end before it.
    """

    def __init__(self, data: Bytes, name: str, options: Csv) -> None:
        super().__init__(data, name, options.encoding)
        self._name = name
        self._options = options
        self._skipped = options.skip_lines
        self._judges_later = False
        self.was_misread = False
        """Whether a field was seen to start with a quote that is plain text. Sequence version 1 took it as quoting."""
        samples = self._samples(data)
        if options.names is None and (header := self._header_below_title(samples)) is not None:
            self._skipped = header - 1
            samples = self._samples(data)
        self._dialect = self._choose(samples, options.names)
        rows = samples[self._dialect]
        self._names = options.names or []
        self._width = len(self._names) or (rows[0].width if rows else 0)
        self._first_start = rows[0].start if rows else 0
        self._judges_quotes = options.quoting == "auto" and self._dialect.delimiter in csv_quoting.DELIMITERS
        if self._judges_quotes and rows:
            rows = self._settle_quotes(data, rows)
        if rows and options.names is None:
            self._take_header(rows)
            rows = rows[1:]
        self._first_rows = rows
        if options.stray_rows == "skip" and (leading := self._leading_rows()):
            self._skipped = leading[-1].line
            self._first_rows = [row for row in rows if row.line > self._skipped]
        self.cutting = repr((self.encoding, self._dialect.delimiter, self._dialect.spaced, self._skipped))
        if self._dialect.plain:
            self.cutting += " plain quotes"
        if self._judges_later:
            self.cutting += " judged quotes"
        if options.stray_rows == "skip":
            self.cutting += " without totals"

    # Reading

    def cut(self, data: Bytes) -> Iterator[Spans]:
        rows = self._rows_judging_quotes(data) if self._judges_later else self._rows(data, _RowCutter(self._dialect))
        return self._without_trailing_rows(data, rows) if self._options.stray_rows == "skip" else rows

    def decode(self, record: bytes) -> dict[str, str]:
        try:
            row = record if self.encoding == "utf-8" else self.text(record).encode()
            return self._read_rows([self._escaped(row)])[0]
        except UnicodeDecodeError:
            self.text(record)  # it raises with the place in the line
            raise
        except ValueError as error:
            if self._dialect.plain or '"' not in record.decode(self.encoding, "replace"):
                raise
            raise ValueError(f'{error}. If quotation marks are plain text in this file, pass quoting="none"') from None

    def decode_all(self, records: list[bytes]) -> list[dict[str, str]]:
        if self.encoding != "utf-8":
            return super().decode_all(records)
        may_be_plain = self._judges_later and min(map(operator.itemgetter(0), records)) <= ord("\r")
        return self._read_rows(list(map(self._escaped, records)) if self._dialect.plain or may_be_plain else records)

    def _read_rows(self, rows: list[bytes]) -> list[dict[str, str]]:
        return read_rows(rows, ord(self._dialect.delimiter), self._dialect.spaced, self._names, self._width)

    def _escaped(self, row: bytes) -> bytes:
        """The row in the form that `read_rows` takes, in which quotes enclose fields."""
        line = row.lstrip(b"\r\n")
        is_plain = self._dialect.plain or len(line) < len(row)
        return self._dialect.table().with_quotes_escaped(line) if is_plain and b'"' in line else line

    def _rows(self, data: Bytes, cutter: _RowCutter) -> Iterator[Spans]:
        for spans in self.cut_by(cutter, data):
            yield spans[spans[:, 2].searchsorted(self._skipped, "right") :]

    # Quotes

    def _settle_quotes(self, data: Bytes, rows: list[_Row]) -> list[_Row]:
        """Decides what quotes mean if the first rows have one. Returns those rows as they are then divided."""
        if not any('"' in row.record.decode(self.encoding, "replace") for row in rows):
            self._judges_later = not self._dialect.plain
            return rows
        if not self._width:  # the header is malformed if quotes enclose fields
            self._width = self._sample(data, self._dialect._replace(plain=True))[0].width
        verdict = self._judge(data, self._first_start, _JUDGED_BYTES)
        dialect = self._dialect._replace(plain=verdict in (Verdict.PLAIN, Verdict.PLAIN_WITHIN_FIELDS))
        self._judges_later = verdict is Verdict.NO_QUOTES
        if dialect == self._dialect:
            return rows
        self._dialect = dialect
        return self._sample(data, dialect)

    def _judge(self, data: Bytes, start: int, size: int) -> Verdict:
        text, is_whole = self.excerpt(data, start, size)
        has_header = start == self._first_start and self._options.names is None
        verdict, example = csv_quoting.judge(text, is_whole, self._dialect.table(self._width), has_header)
        if verdict is Verdict.AMBIGUOUS:
            raise InvalidArgument(
                f"{self._name}: its quotation marks may enclose fields or be plain text, as in {example!r:.200}. "
                'Pass quoting="minimal" if they enclose fields, or quoting="none" if they are plain text'
            )
        self.was_misread |= verdict is Verdict.PLAIN
        return verdict

    def _rows_judging_quotes(self, data: Bytes) -> Iterator[Spans]:
        reached = self._first_start
        blocks = 1

        def judge() -> Verdict:
            block_end = self._start + blocks * record_format.BLOCK_BYTES
            return self._judge(data, reached, max(block_end - reached, 0) + _JUDGED_BYTES)

        cutter = _RowCutter(self._dialect, judge)
        for spans in self._rows(data, cutter):
            blocks += 1
            if len(spans):
                reached = int(spans[-1, 1])
            if cutter.plain:
                spans[spans[:, 0] > self._start, 0] -= self._unit.itemsize
            yield spans

    # Rows that are no data

    def _cells(self, record: bytes) -> list[str] | None:
        try:
            return [value.strip() for value in self.decode(record).values()]
        except ValueError:
            return None

    def _first_cells(self) -> list[list[str]]:
        return list(filter(None, (self._cells(row.record) for row in self._first_rows)))

    def _leading_rows(self) -> list[_Row]:
        """The first rows, if they hold units or further names."""
        leading = self._first_rows[: csv_stray_rows.leading_count(self._names, self._first_cells())]
        return leading if all(self._cells(row.record) for row in leading) else []

    def _trailing_count(self, last: list[bytes]) -> int:
        first = self._first_cells()[len(self._leading_rows()) :]
        return csv_stray_rows.trailing_count(self._names, first, list(map(self._cells, last)))

    def _without_trailing_rows(self, data: Bytes, rows: Iterator[Spans]) -> Iterator[Spans]:
        held = np.zeros((0, 3), np.int64)
        try:
            for spans in rows:
                held = np.concatenate([held, spans])
                yield held[: -csv_stray_rows.MAX_TRAILING]
                held = held[-csv_stray_rows.MAX_TRAILING :]
        except DataLoss:
            yield held
            raise
        yield held[: len(held) - self._trailing_count(_records_at(data, held))]

    def last_records(self, data: Bytes, limit: int) -> list[bytes] | None:
        """None if the rows go on past `limit`."""
        last: list[bytes] = []
        for spans in self.cut(_Head(data, limit + 2 * (record_format.BLOCK_BYTES + _JUDGED_BYTES))):
            if len(spans) and spans[-1, 1] > limit:
                return None
            last = [*last, *_records_at(data, spans[-csv_stray_rows.MAX_TRAILING :])][-csv_stray_rows.MAX_TRAILING :]
        return last

    def last_lines(self, data: Bytes, size: int) -> list[bytes]:
        """The last lines that are not blank. They are the last rows unless a field spans several lines."""
        start = max(size - _TAIL_BYTES, 0)
        text, _ = self.excerpt(data, start - start % self._unit.itemsize, size)
        lines = [line for line in re.split("[\r\n]", text)[1:] if line.strip(f" \t{self._dialect.delimiter}")]
        return [line.encode(self.encoding, "replace") for line in lines[-csv_stray_rows.MAX_TRAILING :]]

    def stray_row_messages(self, last: list[bytes]) -> dict[str, str]:
        """An error's message for each end of the file, "first" or "last", that has rows which are no data."""
        advice = (
            'Pass stray_rows="skip" to leave it out, or stray_rows="keep" if it is data. A filter() may drop it too'
        )
        messages = {}
        if leading := self._leading_rows():
            messages["first"] = (
                f"{self._name}, line {leading[0].line}: the row {self._cells(leading[0].record)!r:.200} has words "
                f"where the rows below have numbers, so it seems to hold units or names. {advice}"
            )
        if count := self._trailing_count(last):
            messages["last"] = (
                f"{self._name}: the row {self._cells(last[-count])!r:.200} at its end does not fit the columns, and "
                f"seems to be a total or a note. {advice}"
            )
        return messages

    # The delimiter and the header

    def _first_records(self, data: Bytes, dialect: _Dialect) -> Iterator[tuple[int, int, bytes]]:
        with contextlib.suppress(DataLoss):  # it is reported when its turn comes
            for spans in self._rows(_Head(data, _SAMPLED_BYTES), _RowCutter(dialect)):
                for start, stop, line in spans[:_SAMPLED_ROWS].tolist():
                    yield line, start, data.read(start, stop - start)

    def _first_line(self, data: Bytes) -> tuple[int, str]:
        dialect = _Dialect("\0", plain=self._options.quoting == "none")
        line, _, record = next(self._first_records(data, dialect), (0, 0, b""))
        return line, record.decode(self.encoding, "replace")

    def _dialects(self, data: Bytes) -> list[_Dialect]:
        """Those that the file may have. The first is taken for a file of one column."""
        options = self._options
        line, text = self._first_line(data)
        if declared := _DECLARATION.fullmatch(text):
            self._skipped = line
            _, text = self._first_line(data)
        header = "" if options.names else text
        usual = _DELIMITERS
        if options.quoting != "minimal" and _NAME_OF_TSV.search(self._name):
            usual = "\t" + usual.replace("\t", "")
        dialects = []
        for delimiter in options.delimiter or (declared[1] if declared else usual):
            spaced = delimiter != " " and 0 < header.count(delimiter) == header.count(f"{delimiter} ")
            dialects.append(_Dialect(delimiter, spaced, plain=options.quoting == "none"))
        return dialects

    def _samples(self, data: Bytes) -> dict[_Dialect, list[_Row]]:
        """The first rows under each delimiter. Quotes count as plain text here if that gives the best table."""
        samples = {dialect: self._sample(data, dialect) for dialect in self._dialects(data)}
        if self._options.quoting != "auto" or any(map(_is_table, samples.values())):
            return samples
        best = max(map(_agreeing, samples.values()))
        improved = {}
        for dialect, rows in samples.items():
            if dialect.delimiter in csv_quoting.DELIMITERS and any(b'"' in row.record for row in rows):
                plain_rows = self._sample(data, dialect._replace(plain=True))
                if _agreeing(plain_rows) > best:
                    improved[dialect._replace(plain=True)] = plain_rows
                    continue
            improved[dialect] = rows
        return improved

    def _sample(self, data: Bytes, dialect: _Dialect) -> list[_Row]:
        rows = []
        for line, start, record in itertools.islice(self._first_records(data, dialect), _SAMPLED_ROWS):
            try:
                width = len(dialect.split(record.decode(self.encoding, "replace")))
            except ValueError:
                width = 0
            rows.append(_Row(line, start, record, width))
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
        for (delimiter, *_), rows in samples.items():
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


def _records_at(data: Bytes, spans: Spans) -> list[bytes]:
    """A record past the limit is given as an empty one."""
    sizes = [(start, stop - start) for start, stop, _ in spans.tolist()]
    return [data.read(start, size) if size <= record_format.MAX_RECORD_BYTES else b"" for start, size in sizes]


@dataclass
class _Head:
    """The start of a file. Under a wrong delimiter, a quote can make one row of all of it."""

    data: Bytes
    size: int

    def read(self, offset: int, size: int) -> bytes:
        return self.data.read(offset, size) if offset < self.size else b""
