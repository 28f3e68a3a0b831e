"""Reads files that are a series of records, by an index or as a stream.

A format cuts a file into spans, and decodes one span by itself. Damage is a span that fails to decode. Both kinds
of access use the same two calls, so they give the same elements.
"""

import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import numpy as np

from dataservice.dataset import files as steps
from dataservice.dataset.failure import Failure
from dataservice.dataset.file_sources import Paths, StorageOptions
from dataservice.dataset.scope import Positions
from dataservice.dataset.step import Step
from dataservice.errors import DataLoss, ResourceExhausted
from dataservice.sources import index_cache, storage
from dataservice.sources.files import File, Files, in_threads, listing
from dataservice.sources.index_cache import Spans
from dataservice.sources.paths import list_files
from dataservice.sources.positions import CountedFiles, are_consecutive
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
    digest = listing(listed, vars(kind))
    if direct:
        return steps.indexed(kind.name, IndexedRecords(kind, files), len(files), digest)
    return steps.streamed(kind.name, StreamedRecords(kind, files), len(files), digest)


def _elements(parser: Parser, file: File, spans: list[list[int]], records: Iterable[bytes]) -> Iterator[Any]:
    decode = parser.decode
    for (start, stop, line), record in zip(spans, records, strict=True):
        try:
            if len(record) == stop - start:
                yield decode(record)
                continue
            reason = "the file ends within this record, so it is truncated"
        except ValueError as error:
            reason = str(error)
        place = f"{file.name}, {f'line {line}' if parser.has_lines else f'offset {start}'}"
        if stop - start > MAX_RECORD_BYTES:
            limit = f"the record has {stop - start:,} bytes, and the limit is {MAX_RECORD_BYTES:,}"
            yield Failure(ResourceExhausted(f"{place}: {limit}"), "")
        else:
            yield Failure(DataLoss(f"{place}: {reason}"), "")


def _read_each(read: Callable[[int, int], bytes], spans: list[list[int]]) -> Iterator[bytes]:
    return (read(start, stop - start) if stop - start <= MAX_RECORD_BYTES else b"" for start, stop, _ in spans)


def _can_join(spans: list[list[int]]) -> bool:
    return len(spans) > 1 and spans[-1][1] - spans[0][0] <= min(_MAX_JOINED_BYTES, MAX_RECORD_BYTES)


def _read_joined(read: Callable[[int, int], bytes], spans: list[list[int]]) -> list[bytes]:
    first = spans[0][0]
    block = read(first, spans[-1][1] - first)
    return [block[start - first : stop - first] for start, stop, _ in spans]


class IndexedRecords(CountedFiles):
    """Travels without its indexes. Each process loads or builds them, and compares their checksums."""

    def __init__(self, kind: Format, files: Files) -> None:
        self._kind, self.files = kind, files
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
            return os.pread(local.descriptor, min(size, local.file.size - offset), offset)

        try:
            parser, index = self._open.get(number) or self._load(number, local, self._checksums[number])
            spans = index[rows].tolist()
            joined = _can_join(spans) and are_consecutive(rows)
            records = _read_joined(read, spans) if joined else list(_read_each(read, spans))
            local.check()
        finally:
            local.close()
        return _elements(parser, local.file, spans, records)


class StreamedRecords:
    """Each file is a shard."""

    def __init__(self, kind: Format, files: Files) -> None:
        self._kind, self._files, self.shards = kind, files, len(files)
        # A missing library, a refused key or a wrong option shows in the first file, and is best raised now.
        with contextlib.closing(self.read(0)) as elements:
            next(elements, None)

    def path_of(self, shard: int) -> str:
        return self._files[shard].name

    def read(self, shard: int) -> Generator[Any, None, None]:
        file, reached = self._files[shard], 0
        with storage.open_file(file, self._files) as stored:
            data = Window(storage.contents(stored, self._kind.is_plain), MAX_RECORD_BYTES + BLOCK_BYTES)
            try:
                parser = self._kind.parser(data, file.name)
                for spans in filter(None, map(np.ndarray.tolist, parser.cut(data))):
                    records = _read_joined(data.read, spans) if _can_join(spans) else [*_read_each(data.read, spans)]
                    # The stream's own damage explains a record that it cut short.
                    cut_short = data.damage is not None and len(records[-1]) < spans[-1][1] - spans[-1][0]
                    whole = len(spans) - cut_short
                    reached = spans[-1][0 if cut_short else 1]
                    data.release(reached)
                    yield from _elements(parser, file, spans[:whole], records[:whole])
                    if cut_short:
                        break
                damage = data.damage
            except DataLoss as error:
                damage = error
        if damage is not None:
            yield Failure(DataLoss(f"{file.name}, after offset {reached} of its contents: {damage}"), "")
