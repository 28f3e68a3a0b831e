"""Text files, and the lines that JSONL and CSV are made of."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dataservice import arguments
from dataservice._native.lines import LineCutter
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import InvalidArgument
from dataservice.sources import record_format, records
from dataservice.sources.index_cache import Spans
from dataservice.sources.storage import Bytes

_UNITS = {"utf-32-le": "<u4", "utf-32-be": ">u4", "utf-16-le": "<u2", "utf-16-be": ">u2"}
_MARKS = {name: "\ufeff".encode(name) for name in (*_UNITS, "utf-8")}
_NEEDS_MARK = ("utf-16", "utf-32")
_PUNCTUATION = '\r\n\t ",;|'


def source(paths: Paths, encoding: str | None, storage_options: StorageOptions) -> Step:
    return records.source(Text(checked_encoding(encoding)), paths, storage_options)


def checked_encoding(encoding: str | None) -> str | None:
    if encoding is None:
        return None
    try:
        name = codecs.lookup(arguments.text("encoding", encoding)).name.removesuffix("-sig")
        if name in _UNITS or name in _NEEDS_MARK or _PUNCTUATION.encode(name) == _PUNCTUATION.encode():
            return name
    except LookupError:
        raise InvalidArgument(f"encoding={encoding!r} is not a text encoding that Python knows") from None
    raise InvalidArgument(f"encoding={encoding!r} does not write line ends as ASCII does. Convert the files to UTF-8")


@dataclass
class Text(record_format.Format):
    encoding: str | None

    name = "from_text"
    usual_name = r"\.te?xt(\.|-|$)"

    def parser(self, data: Bytes, name: str) -> record_format.Parser:
        return Lines(data, name, self.encoding)


class Cutter(Protocol):
    def cut(self, block: bytes) -> Spans:
        """The spans that end in this block, which has one byte for each code unit. An empty block ends the text."""
        ...


class Lines(record_format.Parser):
    """A byte-order mark settles the encoding. Without one it is `encoding`, or UTF-8."""

    has_lines = True
    keeps_blanks = True

    def __init__(self, data: Bytes, name: str, encoding: str | None) -> None:
        head = data.read(0, 4)
        marked = next((known for known, mark in _MARKS.items() if head.startswith(mark)), None)
        if marked is None and head and (encoding in _NEEDS_MARK or (encoding is None and b"\0" in head)):
            raise InvalidArgument(
                f"{name} is not text, or is UTF-16 or UTF-32 without a byte-order mark. In that case give the byte "
                'order, as in encoding="utf-16-le"'
            )
        self.encoding = self.cutting = marked or encoding or "utf-8"
        self._start = len(_MARKS[marked]) if marked else 0
        self._unit = np.dtype(_UNITS.get(self.encoding, "u1"))

    def text(self, record: bytes) -> str:
        try:
            return record.decode(self.encoding)
        except UnicodeDecodeError as error:
            raise ValueError(
                f"byte {error.start + 1} of the line (0x{record[error.start]:02x}) is not valid {self.encoding}. "
                'If the file has another encoding, name it, as in encoding="cp1252"'
            ) from None

    def decode(self, record: bytes) -> Any:
        return self.text(record)

    def cut(self, data: Bytes) -> Iterator[Spans]:
        return self.cut_by(LineCutter(self.keeps_blanks), data)

    def cut_by(self, cutter: Cutter, data: Bytes) -> Iterator[Spans]:
        offset = self._start
        width = self._unit.itemsize
        while True:
            block = data.read(offset, record_format.BLOCK_BYTES)
            spans = cutter.cut(block if width == 1 else self._narrowed(block))
            spans[:, :2] = spans[:, :2] * width + self._start
            yield spans
            if not block:
                return
            offset += len(block)

    def excerpt(self, data: Bytes, offset: int, size: int) -> tuple[str, bool]:
        """The text in `size` bytes, with invalid ones replaced, and whether the file ends there."""
        block = data.read(max(offset, self._start), size)
        return block.decode(self.encoding, "replace"), len(block) < size

    def _narrowed(self, block: bytes) -> bytes:
        """One byte for each code unit, with ASCII kept."""
        units = np.frombuffer(block + b"\xff" * (-len(block) % self._unit.itemsize), self._unit)
        return bytes(np.minimum(units, 255).astype(np.uint8))
