"""What a format of records must provide, and how a damaged record becomes an error.

A format cuts a file into spans, and decodes one span by itself. Damage is a span that fails to decode. Indexed and
streamed reads use the same two calls, so they give the same elements.
"""

from collections.abc import Callable, Iterator
from typing import Any

from dataservice._native.rows import byte_runs
from dataservice.dataset.primitives.failure import Failure
from dataservice.errors import DataLoss, ResourceExhausted
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.source_file import File
from dataservice.sources.storage import Bytes

MAX_RECORD_BYTES = 1 << 30
BLOCK_BYTES = 256 << 10

_MAX_JOINED_BYTES = 1 << 20


class Parser:
    """Cuts and decodes one file."""

    cutting = ""
    """Everything besides the format and the file that bears on `cut`."""
    has_lines = False

    def cut(self, data: Bytes) -> Iterator[Spans]:
        """The last span of a truncated file may pass its end. Nothing is read before the last span's stop."""
        raise NotImplementedError

    def decode(self, record: bytes) -> Any:
        """Raises ValueError for a damaged record."""
        raise NotImplementedError

    def decode_all(self, records: list[bytes]) -> list[Any]:
        """May raise ValueError for anything unusual. Each record is then given to `decode`."""
        return list(map(self.decode, records))


class Format:
    """A dataclass of the options that change the elements."""

    name: str
    usual_name: str

    def is_plain(self, head: bytes) -> bool:
        """Whether a file that starts so is surely of this format, even if it looks compressed."""
        return False

    def parser(self, data: Bytes, name: str) -> Parser:
        raise NotImplementedError

    def listed_options(self) -> dict[str, Any]:
        """The options that go into the source's listing, by which states and snapshots know it."""
        return vars(self)

    def inspect(self, files: Files) -> str:
        """Runs once when the source is built, before any file is indexed. It may raise.

        Returns "" if the files are read as in sequence version 1. Otherwise it returns a word for the new reading,
        which becomes part of the listing.
        """
        return ""


class Records:
    """The bytes of some spans, of which there is at least one. Those of a span past the limit are left out."""

    def __init__(self, read: Callable[[int, int], bytes], spans: Spans, adjacent: bool) -> None:
        self.spans = spans
        first = int(spans[0, 0])
        last = int(spans[-1, 1])
        if adjacent and len(spans) > 1 and last - first <= min(_MAX_JOINED_BYTES, MAX_RECORD_BYTES):
            block = read(first, last - first)
            self.data = byte_runs(block, spans, first)
            self.complete = len(block) == last - first
        else:
            starts = spans[:, 0].tolist()
            sizes = (spans[:, 1] - spans[:, 0]).tolist()
            ranges = zip(starts, sizes, strict=True)
            self.data = [read(start, size) if size <= MAX_RECORD_BYTES else b"" for start, size in ranges]
            self.complete = sum(map(len, self.data)) == sum(sizes)

    def elements(self, parser: Parser, file: File) -> list[Any]:
        if self.complete:
            try:
                return parser.decode_all(self.data)
            except ValueError:
                pass
        return [self._element(parser, file, number) for number in range(len(self.data))]

    def _element(self, parser: Parser, file: File, number: int) -> Any:
        start, stop, line = self.spans[number].tolist()
        size = stop - start
        reason = "the file ends within this record, so it is truncated"
        if len(self.data[number]) == size:
            try:
                return parser.decode(self.data[number])
            except ValueError as error:
                reason = str(error)
        place = f"line {line}" if parser.has_lines else f"offset {start}"
        if size > MAX_RECORD_BYTES:
            reason = f"the record has {size:,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
            return Failure(ResourceExhausted(f"{file.name}, {place}: {reason}"), "")
        return Failure(DataLoss(f"{file.name}, {place}: {reason}"), "")
