"""Files with one JSON value on each line."""

import json
import secrets
from dataclasses import dataclass
from typing import Any

from dataservice._native.lines import count_openings
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.sources import record_format, records
from dataservice.sources.storage import Bytes
from dataservice.sources.text import Lines, checked_encoding

MAX_NESTING = 48  # leaves later steps room within an element's limit

_TOO_DEEP = f"the value is nested more than {MAX_NESTING} levels deep"
_MARKER = secrets.randbits(60)  # random, so that no file holds it
_SEPARATOR = f",{_MARKER},".encode()
_decode_prefix = json.JSONDecoder().raw_decode


def source(paths: Paths, encoding: str | None, storage_options: StorageOptions) -> Step:
    return records.source(JsonLines(checked_encoding(encoding)), paths, storage_options)


@dataclass
class JsonLines(record_format.Format):
    encoding: str | None

    name = "from_jsonl"
    usual_name = r"\.(jsonl?|ndjson)(\.|-|$)"

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return _Parser(data, name, self.encoding)


class _Parser(Lines):
    keeps_blanks = False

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
        line = self.text(record).strip(" \t\ufeff")  # files that were joined keep their marks
        try:
            value, end = _decode_prefix(line)
        except json.JSONDecodeError as error:
            raise _invalid(line, error.msg, error.pos) from None
        except RecursionError:
            raise ValueError(_TOO_DEEP) from None
        if end < len(line):
            raise _invalid(line, "More follows the value", end)
        if count_openings(record) > MAX_NESTING:
            _check_nesting(value)
        return value


def _invalid(line: str, reason: str, position: int) -> ValueError:
    near = line[max(0, position - 20) : position + 20]
    return ValueError(
        f"it is not JSON: {reason.removesuffix(' at')} at character {position + 1}, near {near!r}. Each line must "
        "hold one whole value, so the file may be truncated, or be one JSON document of many lines"
    )


def _check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        nests = [one.values() if type(one) is dict else one for one in level if type(one) in (dict, list)]
        if not nests:
            return
        level = [part for parts in nests for part in parts]
    raise ValueError(_TOO_DEEP)
