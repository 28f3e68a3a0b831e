"""Files with one JSON value on each line, or with one JSON array of records."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dataservice._native.lines import count_openings
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument
from dataservice.sources import inspection, record_format, records
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.json_array import ItemCutter
from dataservice.sources.source_file import File
from dataservice.sources.storage import Bytes
from dataservice.sources.text import Lines, checked_encoding

MAX_NESTING = 48  # leaves later steps room within an element's limit

_TOO_DEEP = f"the value is nested more than {MAX_NESTING} levels deep"
_MARKER = secrets.randbits(60)  # random, so that no file holds it
_SEPARATOR = f",{_MARKER},".encode()
_decode_prefix = json.JSONDecoder().raw_decode

_SPACES = " \t\r\n\ufeff"  # files that were joined keep their byte-order marks
_FIRST_BYTES = 4096
_HEAD_SIZES = (_FIRST_BYTES, 64 << 10, 1 << 20)
_TELLING_LINES = 3
_LINE = re.compile(r"[^\r\n]+")
_NAME_OF_LINES = re.compile(r"\.(jsonl|ndjson|jsonlines)(\.|-|$)", re.I)
_NAME_OF_DOCUMENT = re.compile(r"\.json(\.|-|$)", re.I)


def source(paths: Paths, encoding: str | None, storage_options: StorageOptions) -> Step:
    return records.source(JsonLines(checked_encoding(encoding), reads_arrays=True), paths, storage_options)


@dataclass
class JsonLines(record_format.Format):
    encoding: str | None
    reads_arrays: bool = False
    """False only in a reader that was stored before arrays were read."""

    name = "from_jsonl"
    usual_name = r"\.(jsonl?|ndjson)(\.|-|$)"

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        lines = _Parser(data, name, self.encoding)
        if self.reads_arrays and _is_one_array(lines, data, name):
            return _ArrayParser(data, name, self.encoding)
        return lines

    def listed_options(self) -> dict[str, Any]:
        return {"encoding": self.encoding}

    def inspect(self, files: Files) -> str:
        def is_array(file: File) -> bool:
            with inspection.opened(self, file, files) as opened:
                return isinstance(self.parser(opened.contents, file.name), _ArrayParser)

        return "arrays" if any(inspection.look_at_some(files, is_array)) else ""


def _is_one_array(lines: Lines, data: Bytes, name: str) -> bool:
    """Tells one array from lines that each hold a value. Raises for one object that is spread over many lines."""
    start = lines.excerpt(data, 0, _FIRST_BYTES)[0].lstrip(_SPACES)
    if start and not re.match(r"\[|\{[ \t]*[\r\n]", start):
        return False
    first, *following = _first_lines(lines, data) or [""]
    if not first.startswith("[") and first != "{":
        return False
    if not following:
        return first != "{" and _is_array_on_one_line(first, name)
    if _is_value(first) or all(map(_is_value, following)):  # in the second case, the first line is damaged
        return False
    if first == "{":
        raise InvalidArgument(
            f"{name} holds a JSON object that is spread over many lines. from_jsonl reads a value on each line, or "
            "one array of records. If the records are in a field of that object, write "
            'Dataset.from_sequence(json.load(file)["field"]). If the file is no data, give a glob that leaves it out'
        )
    return True


def _first_lines(lines: Lines, data: Bytes) -> list[str]:
    """Up to three that are not blank. A very long one is cut short."""
    found: list[str] = []
    for size in _HEAD_SIZES:
        head, is_whole = lines.excerpt(data, 0, size)
        stripped = (line[0].strip(_SPACES) for line in _LINE.finditer(head))
        found = list(itertools.islice(filter(None, stripped), _TELLING_LINES + 1))
        if is_whole or len(found) > _TELLING_LINES:
            break
    return found[:_TELLING_LINES]


def _is_array_on_one_line(line: str, name: str) -> bool:
    """The line may also be the only record of a JSONL file, so the file's name decides where it can."""
    base_name = name.rpartition("/")[2]
    if _NAME_OF_LINES.search(base_name):
        return False
    return _NAME_OF_DOCUMENT.search(base_name) is not None or line[1:].lstrip().startswith("{")


def _is_value(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


class _Parser(Lines):
    keeps_blanks = False
    _advice = "Each line must hold one whole value, so the file may be truncated or damaged"

    def decode_all(self, records: list[bytes]) -> list[Any]:
        """Parses all lines as one array, which is much faster than a call for each. A marker stands between the lines.

        A line that is not exactly one value would swallow a marker, or move it to another index.
        """
        if self.encoding != "utf-8" or max(map(count_openings, records)) > MAX_NESTING:
            return super().decode_all(records)
        array: list[Any] = json.loads(f"[{_SEPARATOR.join(records).decode()}]")
        if len(array) != 2 * len(records) - 1 or array[1::2].count(_MARKER) != len(records) - 1:
            raise ValueError("some line is not one value")
        return array[::2]

    def decode(self, record: bytes) -> Any:
        line = self.text(record).strip(_SPACES)
        try:
            value, end = _decode_prefix(line)
        except json.JSONDecodeError as error:
            raise self._invalid(line, error.msg, error.pos) from None
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        if end < len(line):
            raise self._invalid(line, "More follows the value", end)
        if count_openings(record) > MAX_NESTING:
            _check_nesting(value)
        return value

    def _invalid(self, line: str, reason: str, position: int) -> ValueError:
        near = line[max(0, position - 20) : position + 20]
        return ValueError(
            f"it is not JSON: {reason.removesuffix(' at')} at character {position + 1}, near {near!r}. {self._advice}"
        )


class _ArrayParser(_Parser):
    """Each item of the file's array is a record."""

    _advice = "The file was read as one array. Commas must separate its items, and nothing may follow its end"

    def __init__(self, data: Bytes, name: str, encoding: str | None) -> None:
        super().__init__(data, name, encoding)
        if _hides_punctuation(self.encoding):
            raise InvalidArgument(
                f"{name} is one JSON array, whose items cannot be found in {self.encoding}. Convert it to UTF-8"
            )
        self.cutting += " array"
        # Where all items are on one line, an offset says more in a message than the line's number does.
        self.has_lines = _LINE.fullmatch(self.excerpt(data, 0, _FIRST_BYTES)[0].strip()) is None

    def cut(self, data: Bytes) -> Iterator[Spans]:
        return self.cut_by(ItemCutter(), data)


@functools.cache
def _hides_punctuation(encoding: str) -> bool:
    """Whether the byte of a backslash can also be the second byte of another character, as in Shift JIS and GBK."""
    if encoding.startswith(("utf-8", "utf-16", "utf-32")):
        return False
    pairs = (bytes([first, ord("\\")]) for first in range(0x80, 0x100))
    return encoding.startswith("iso2022") or any(len(pair.decode(encoding, "replace")) == 1 for pair in pairs)


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nests = [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]
        if not nests:
            return
        level = [part for parts in nests for part in parts]
    raise ValueError(_TOO_DEEP)
