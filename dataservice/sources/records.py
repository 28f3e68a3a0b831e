"""Reads files that are a series of records, by an index or as a stream.

A format cuts a file into spans, and decodes one span by itself. Damage is a span that fails to decode. Both kinds
of access use the same two calls, so they give the same elements.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import Any

import numpy as np

from dataservice._native.rows import byte_runs
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, ResourceExhausted
from dataservice.sources import index_cache, storage
from dataservice.sources.files import Files, listing
from dataservice.sources.index_cache import Spans
from dataservice.sources.paths import list_files
from dataservice.sources.positions import CountedFiles, are_consecutive
from dataservice.sources.source_file import File, in_threads
from dataservice.sources.storage import Bytes, LocalFile, Window

MAX_RECORD_BYTES = 1 << 30
BLOCK_BYTES = 256 << 10

_MAX_JOINED_BYTES = 1 << 20
_MAX_OPEN_INDEXES = 16_384  # each is a mapping, of which a process may have about 65,000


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


def source(kind: Format, paths: Paths, storage_options: StorageOptions) -> Step:
    listed = list_files(paths, kind.usual_name, storage_options)
    files, direct = storage.probe(listed, storage_options, kind.is_plain)
    digest = listing(list(files), vars(kind))
    if direct:
        return steps.indexed(kind.name, IndexedRecords(kind, files), len(files), digest)
    return steps.streamed(kind.name, StreamedRecords(kind, files), len(files), digest)


class _Records:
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


class IndexedRecords(CountedFiles):
    """Travels without its indexes. Each process loads or builds them, and compares their checksums."""

    def __init__(self, kind: Format, files: Files) -> None:
        self._kind = kind
        self._open: dict[int, tuple[Parser, Spans]] = {}

        def measure(number: int) -> tuple[int, int]:
            with contextlib.closing(LocalFile(files[number], files)) as local:
                _, spans = self._load(number, local)
            return len(spans), index_cache.checksum(spans)

        counts, checksums = zip(*in_threads(measure, range(len(files))), strict=True)
        self._checksums = np.array(checksums, np.int64)
        super().__init__(files, counts)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def _load(self, number: int, local: LocalFile, checksum: int | None = None) -> tuple[Parser, Spans]:
        local.check()
        parser = self._kind.parser(local, local.file.name)
        entry = index_cache.Entry(local, f"{self._kind.name} {parser.cutting}")
        spans = entry.load()
        if spans is None:
            rows = bytearray()
            for some in parser.cut(local):
                rows += some.tobytes()
            spans = np.frombuffer(rows, np.int64).reshape(-1, 3)
            entry.store(spans)
            spans = spans if (mapped := entry.load()) is None else mapped
        if checksum is not None and checksum != index_cache.checksum(spans):
            raise local.file.changed("its records lie elsewhere")
        if len(self._open) >= _MAX_OPEN_INDEXES:
            self._open.popitem()
        self._open[number] = parser, spans
        return parser, spans

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        local = LocalFile(self.files[number], self.files)

        def read(offset: int, size: int) -> bytes:
            return local.pread(local.descriptor, min(size, local.file.size - offset), offset)

        try:
            parser, index = self._open.get(number) or self._load(number, local, self._checksums[number])
            records = _Records(read, index[rows], are_consecutive(rows))
            local.check()
        finally:
            local.close()
        return iter(records.elements(parser, local.file))


class StreamedRecords:
    """Each file is a shard."""

    def __init__(self, kind: Format, files: Files) -> None:
        self._kind = kind
        self._files = files
        self.shards = len(files)
        # A missing library, a refused key or a wrong option shows in the first file, and is best raised now.
        with contextlib.closing(self.read(0)) as elements:
            next(elements, None)

    @property
    def files(self) -> Files:
        return self._files

    def path_of(self, shard: int) -> str:
        return self._files[shard].name

    def read(self, shard: int) -> Generator[Any, None, None]:
        file = self._files[shard]
        reached = 0
        with storage.open_file(file, self._files) as stored:
            data = Window(storage.contents(stored, self._kind.is_plain), MAX_RECORD_BYTES + BLOCK_BYTES)
            try:
                parser = self._kind.parser(data, file.name)
                for spans in filter(len, parser.cut(data)):
                    records = _Records(data.read, spans, adjacent=True)
                    elements = records.elements(parser, file)
                    reached = int(spans[-1, 1])
                    if data.damage and not records.complete:  # that explains the last record
                        yield from elements[:-1]
                        reached = int(spans[-1, 0])
                        break
                    data.release(reached)
                    yield from elements
                damage = data.damage
            except DataLoss as error:
                damage = error
        if damage is not None:
            yield Failure(DataLoss(f"{file.name}, after offset {reached} of its contents: {damage}"), "")
