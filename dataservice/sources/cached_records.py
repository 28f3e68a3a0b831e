"""Reads remote or compressed files of records by an index, through the host cache."""

import contextlib
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.errors import DataLoss
from dataservice.sources import compression, index_cache, record_format, storage
from dataservice.sources.cache.byte_ranges import ByteRanges, fetch_start
from dataservice.sources.cache.unpacked_file import UnpackedFile
from dataservice.sources.files import Files
from dataservice.sources.index_cache import Spans
from dataservice.sources.lazy_attribute import lazy_attribute
from dataservice.sources.positions import CountedFiles, are_consecutive, elements_per_read
from dataservice.sources.progress import Progress
from dataservice.sources.record_format import Format, Parser, Records
from dataservice.sources.record_index import RecordIndex
from dataservice.sources.seekable import Bytes
from dataservice.sources.source_file import in_threads
from dataservice.sources.storage import StoredFile, Window

_PLAIN = -1
"""In place of the unpacked size of a file that is not compressed."""


class IsCompressed(Exception):
    pass


class FileIndex(NamedTuple):
    parser: Parser
    spans: Spans
    unpacked_bytes: int = _PLAIN


class Indexer:
    """Makes the index of one file.

    The index of a compressed file is about its contents. It has one more row, whose first number is their size.
    """

    def __init__(self, kind: Format, files: Files, stored: StoredFile) -> None:
        self._kind = kind
        self._files = files
        self._stored = stored
        self.is_compressed = is_compressed(kind, stored)

    @lazy_attribute
    def _parser(self) -> Parser:
        if not self.is_compressed:
            return self._kind.parser(self._stored, self._stored.file.name)
        with contextlib.closing(self._chunks(reads_ahead=False)) as chunks:
            return self._kind.parser(_window(chunks), self._stored.file.name)

    @lazy_attribute
    def index(self) -> RecordIndex:
        cutting = f"{self._kind.name} {self._parser.cutting}"
        return RecordIndex(self._stored, self._files, f"unpacked {cutting}" if self.is_compressed else cutting)

    def rows(self) -> Spans:
        return self.index.get(self._scan_compressed() if self.is_compressed else self._scan_plain())

    def load(self) -> FileIndex:
        rows = self.rows()
        if self.is_compressed:
            return FileIndex(self._parser, rows[:-1], int(rows[-1, 0]))
        return FileIndex(self._parser, rows)

    def _chunks(self, reads_ahead: bool = True) -> Generator[bytes, None, None]:
        stored = self._stored if reads_ahead else storage.Unannounced(self._stored)
        yield from compression.contents(stored, self._kind.is_plain, self._kind.usual_name)

    def _scan_plain(self) -> Iterator[Spans]:
        self._stored.expect(0, self._stored.file.size)
        yield from self._parser.cut(self._stored)

    def _scan_compressed(self) -> Iterator[Spans]:
        """Damage to the compression becomes a last record that passes the end."""
        size = 0
        damage: DataLoss | None = None

        def up_to_damage() -> Generator[bytes, None, None]:
            nonlocal size, damage
            try:
                for chunk in self._chunks():
                    size += len(chunk)
                    yield chunk
            except DataLoss as error:
                damage = error

        def stored_chunks() -> Generator[bytes, None, None]:
            yield from UnpackedFile(self._files.identity(self._stored.file), up_to_damage, 0).storing()
            if damage is not None:
                raise damage

        reached = line = 0
        is_whole = False
        with contextlib.closing(stored_chunks()) as chunks, contextlib.suppress(DataLoss):
            data = _window(chunks)
            for spans in filter(len, self._kind.parser(data, self._stored.file.name).cut(data)):
                _, reached, line = spans[-1].tolist()
                data.release(reached)
                yield spans
            for _ in chunks:
                pass
            is_whole = damage is None
        if not is_whole and reached <= size:
            yield np.array([[reached, size + 1, line + 1]], np.int64)
        yield np.array([[size, 0, 0]], np.int64)


def is_compressed(kind: Format, stored: StoredFile) -> bool:
    head = stored.read(0, compression.HEAD_BYTES)
    return not kind.is_plain(head) and compression.recognise(head) is not None


def _window(chunks: Iterator[bytes]) -> Window:
    return Window(chunks, record_format.MAX_RECORD_BYTES + record_format.BLOCK_BYTES)


class CachedRecords(CountedFiles):
    """Travels without its indexes. Each process loads or builds them, and compares their checksums.

    Raises:
        IsCompressed: A file is compressed, and `may_unpack` is false.
    """

    def __init__(self, kind: Format, files: Files, may_unpack: bool) -> None:
        self._kind = kind
        self._open: dict[int, FileIndex] = {}

        def measure(number: int) -> tuple[int, int, int]:
            with storage.open_file(files[number], files) as stored:
                indexer = Indexer(kind, files, stored)
                if indexer.is_compressed and not may_unpack:
                    raise IsCompressed
                index = self._keep(number, indexer.load())
            return len(index.spans), index_cache.checksum(index.spans), index.unpacked_bytes

        with Progress("indexing", "files", len(files)) as progress:
            counts, self._checksums, self._unpacked_bytes = np.array(
                in_threads(measure, range(len(files)), progress)
            ).T.copy()
        self._unpacks = bool((self._unpacked_bytes != _PLAIN).any())
        super().__init__(files, counts.tolist())
        self._group = elements_per_read(self.size, int(np.maximum(files.sizes, self._unpacked_bytes).sum()))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def _keep(self, number: int, index: FileIndex) -> FileIndex:
        if len(self._open) >= index_cache.MAX_MAPPED:
            self._open.popitem()
        self._open[number] = index
        return index

    def _index(self, number: int) -> FileIndex:
        if (index := self._open.get(number)) is not None:
            return index
        with storage.open_file(self.files[number], self.files) as stored:
            index = Indexer(self._kind, self.files, stored).load()
        if index_cache.checksum(index.spans) != self._checksums[number]:
            raise stored.file.changed("its records lie elsewhere")
        return self._keep(number, index)

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        index = self._index(number)
        with storage.open_file(self.files[number], self.files) as stored:
            data: Bytes = stored if index.unpacked_bytes == _PLAIN else self._unpacked(number)
            records = Records(data.read, index.spans[rows], are_consecutive(rows))
        return iter(records.elements(index.parser, stored.file))

    def _unpacked(self, number: int) -> UnpackedFile:
        file = self.files[number]

        def unpack() -> Generator[bytes, None, None]:
            # The index has a record for any damage.
            with storage.open_file(file, self.files) as stored, contextlib.suppress(DataLoss):
                yield from compression.contents(stored, self._kind.is_plain, self._kind.usual_name)

        return UnpackedFile(self.files.identity(file), unpack, int(self._unpacked_bytes[number]), self.lacks_room)

    # For the planner

    def byte_ranges(self, positions: Positions) -> Iterable[ByteRanges]:
        numbers, rows, _ = routing.find(self.edges, positions)
        groups = list(routing.groups(numbers))
        in_threads(self._index, [number for number, _ in groups if number not in self._open])
        for number, places in groups:
            spans = self._index(number).spans[rows[places]]
            spans = spans[spans[:, 1] - spans[:, 0] <= record_format.MAX_RECORD_BYTES]
            yield ByteRanges(number, spans[:, 0], spans[:, 1])

    def shard_ranges(self, shard: int) -> Iterable[ByteRanges]:
        yield ByteRanges(shard, np.zeros(1, np.int64), self.files.sizes[shard : shard + 1])

    def prepared_bytes(self, shard: int) -> int:
        if not self._unpacks:
            return 0
        fetched = self.files.sizes[shard] if self.files.remote else 0
        return int(fetched + max(self._unpacked_bytes[shard], 0))

    def prepare_shard(self, shard: int) -> None:
        if self._unpacked_bytes[shard] == _PLAIN:
            fetch_start(self.files, shard, int(self.files.sizes[shard]))
        else:
            self._unpacked(shard).prepare()
