"""Files with one JSON value on each line."""

import json
from dataclasses import dataclass
from typing import Any

from dataservice._native.lines import count_openings
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.sources import records
from dataservice.sources.storage import Bytes
from dataservice.sources.text import Lines, checked_encoding

MAX_NESTING = 48  # leaves later steps room within an element's limit

_TOO_DEEP = f"the value is nested more than {MAX_NESTING} levels deep"
_decode_prefix = json.JSONDecoder().raw_decode


def source(paths: Paths, encoding: str | None, storage_options: StorageOptions) -> Step:
    return records.source(JsonLines(checked_encoding(encoding)), paths, storage_options)


@dataclass
class JsonLines(records.Format):
    encoding: str | None

    name = "from_jsonl"
    usual_name = r"\.(jsonl?|ndjson)(\.|-|$)"

    def parser(self, data: Bytes, name: str) -> records.Parser:
        return _Parser(data, name, self.encoding)


class _Parser(Lines):
    keeps_blanks = False

    def decode_all(self, records: list[bytes]) -> list[Any]:
        if max(map(count_openings, records)) > MAX_NESTING:
            return super().decode_all(records)
        values = []
        encoding = self.encoding
        for record in records:
            line = record.decode(encoding)
            value, end = _decode_prefix(line)
            values.append(value if end == len(line) else self.decode(record))
        return values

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
