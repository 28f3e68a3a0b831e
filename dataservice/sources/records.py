"""Reads files that are a series of records, by an index or as a stream."""

import collections
import contextlib
import weakref
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import ENDLESS, Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, DataServiceError
from dataservice.sources import cached_records, compression, index_cache, record_format, record_index, storage
from dataservice.sources.cache import byte_ranges, host_cache, room
from dataservice.sources.cached_records import CachedRecords, FileIndex, Indexer
from dataservice.sources.files import Files, listing
from dataservice.sources.former_listing import ListedAs
from dataservice.sources.index_cache import Spans
from dataservice.sources.paths import list_files
from dataservice.sources.positions import CountedFiles, are_consecutive, elements_per_read
from dataservice.sources.progress import Progress
from dataservice.sources.record_format import Format, Parser, Records
from dataservice.sources.record_index import RecordIndex
from dataservice.sources.seekable import InMemory, Stored
from dataservice.sources.source_file import in_threads
from dataservice.sources.storage import LocalFile, Window

_FETCHED_START_BYTES = 16 << 20
_FETCHED_FOR_EACH_SHARD = 4
_GROUP = 256

_next_shards: "weakref.WeakKeyDictionary[StreamedRecords, collections.deque[int]]" = weakref.WeakKeyDictionary()


def source(kind: Format, paths: Paths, storage_options: StorageOptions) -> Step:
    listed = list_files(paths, kind.usual_name, storage_options)
    files, direct = storage.probe(listed, storage_options, kind.is_plain)
    digest = listing(list(files), kind.listed_options())
    reading = kind.inspect(files)
    files.listed_as = ListedAs(dict(kind.listed_options()), *filter(None, [reading]))
    reader: Any = IndexedRecords(kind, files) if direct else StreamedRecords(kind, files)
    if reading:
        reader.misread_listing = digest
        digest = listing(list(files), kind.listed_options(), reading)
    return (steps.indexed if direct else steps.streamed)(kind.name, reader, len(files), digest)


class IndexedRecords(CountedFiles):
    """Travels without its indexes. Each process loads or builds them, and compares their checksums."""

    def __init__(self, kind: Format, files: Files) -> None:
        self._kind = kind
        self._open: dict[int, tuple[Parser, Spans]] = {}

        def measure(number: int) -> tuple[int, int]:
            with contextlib.closing(LocalFile(files[number], files)) as local:
                _, spans = self._load(number, local, files)
            return len(spans), index_cache.checksum(spans)

        with Progress("indexing", "files", len(files)) as progress:
            counts, checksums = zip(*in_threads(measure, range(len(files)), progress), strict=True)
        self._checksums = np.array(checksums, np.int64)
        super().__init__(files, counts)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    @property
    def kind(self) -> Format:
        return self._kind

    def _load(self, number: int, local: LocalFile, files: Files, checksum: int | None = None) -> tuple[Parser, Spans]:
        local.check()
        if local.file.size <= record_index.SMALL_FILE_BYTES:
            data = InMemory(local.read(0, local.file.size))
            parser = self._kind.parser(data, local.file.name)
            spans = record_index.gathered(parser.cut(data))
        else:
            parser = self._kind.parser(local, local.file.name)
            spans = RecordIndex(local, files, f"{self._kind.name} {parser.cutting}").get(parser.cut(local))
        if checksum is not None and checksum != index_cache.checksum(spans):
            raise local.file.changed("its records lie elsewhere")
        if len(self._open) >= index_cache.MAX_MAPPED:
            self._open.popitem()
        self._open[number] = parser, spans
        return parser, spans

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        local = LocalFile(self.files[number], self.files)

        def read(offset: int, size: int) -> bytes:
            return local.pread(local.descriptor, min(size, local.file.size - offset), offset)

        try:
            parser, index = self._open.get(number) or self._load(number, local, self.files, self._checksums[number])
            records = Records(read, index[rows], are_consecutive(rows))
            local.check()
        finally:
            local.close()
        return iter(records.elements(parser, local.file))


class StreamedRecords:
    """Each file is a shard."""

    can_be_indexed = False
    """Whether its files are remote and, as far as is known, not compressed."""

    def __init__(self, kind: Format, files: Files) -> None:
        self._kind = kind
        self._files = files
        self.shards = len(files)
        # A missing library, a refused key or a wrong option shows in the first file, and is best raised now.
        with storage.open_file(files[0], files) as stored:
            with contextlib.closing(self._elements(storage.Unannounced(stored))) as elements:
                next(elements, None)
            self.can_be_indexed = files.remote and not cached_records.is_compressed(kind, stored)

    @property
    def files(self) -> Files:
        return self._files

    @property
    def kind(self) -> Format:
        return self._kind

    def path_of(self, shard: int) -> str:
        return self._files[shard].name

    def indexed(self) -> CachedRecords | None:
        try:
            return CachedRecords(self._kind, self._files, may_unpack=False)
        except cached_records.IsCompressed:
            return None

    def unpacked(self) -> CachedRecords:
        return CachedRecords(self._kind, self._files, may_unpack=True)

    def is_cheap_to_index(self) -> bool:
        """Whether the cache would keep what a scan fetches, or the files seem to have been indexed before."""
        if self._files.sizes.sum() <= room.usable_bytes():
            return True
        return all(self._known_index(number) is not None for number in (0, self.shards - 1))

    def _known_index(self, shard: int) -> FileIndex | None:
        with storage.open_file(self._files[shard], self._files) as stored:
            indexer = Indexer(self._kind, self._files, stored)
            return None if indexer.is_compressed or indexer.index.known() is None else indexer.load()

    def expect_shards(self, shards: list[int], open_shards: int) -> None:
        """Notes the files that this machine will read next. They are fetched once an open one nears its end."""
        needed = (len(shards) + open_shards) * min(_FETCHED_START_BYTES, int(self._files.sizes.max()))
        if 2 * needed <= host_cache.shared().limit:
            _next_shards.setdefault(self, collections.deque(maxlen=open_shards or None)).extend(shards)

    def _fetch_next_shards(self) -> None:
        shards = _next_shards.get(self)
        for _ in range(_FETCHED_FOR_EACH_SHARD):
            with contextlib.suppress(DataServiceError, IndexError):
                if shards:
                    byte_ranges.fetch_start(self._files, shards.popleft(), _FETCHED_START_BYTES)

    def read_from(self, shard: int, first: int) -> Generator[Any, None, None] | None:
        """The shard without its first records. None if only reading those could find where they end."""
        index = self._known_index(shard) if self.can_be_indexed else None
        return None if index is None or first > len(index.spans) else self._read_by_index(shard, index, first)

    def _read_by_index(self, shard: int, index: FileIndex, first: int) -> Generator[Any, None, None]:
        spans = index.spans[first:]
        file = self._files[shard]
        group = min(_GROUP, elements_per_read(len(index.spans), file.size))
        with storage.open_file(file, self._files) as stored:
            stored.expect(int(spans[0, 0]) if len(spans) else file.size, file.size)
            for start in range(0, len(spans), group):
                yield from Records(stored.read, spans[start : start + group], adjacent=True).elements(
                    index.parser, file
                )

    def read(self, shard: int) -> Generator[Any, None, None]:
        with storage.open_file(self._files[shard], self._files) as stored:
            yield from self._elements(stored)

    def _elements(self, stored: Stored) -> Generator[Any, None, None]:
        file = stored.file
        reached = 0
        near_end = max(2 * file.size // 3, file.size - 4 * _FETCHED_START_BYTES)
        reach = record_format.MAX_RECORD_BYTES + record_format.BLOCK_BYTES
        data = Window(compression.contents(stored, self._kind.is_plain, self._kind.usual_name), reach)
        try:
            parser = self._kind.parser(data, file.name)
            for spans in filter(len, parser.cut(data)):
                records = Records(data.read, spans, adjacent=True)
                elements = records.elements(parser, file)
                reached = int(spans[-1, 1])
                if data.damage and not records.complete:  # that explains the last record
                    yield from elements[:-1]
                    reached = int(spans[-1, 0])
                    break
                data.release(reached)
                if reached >= near_end:
                    near_end = ENDLESS
                    self._fetch_next_shards()
                yield from elements
            damage = data.damage
        except DataLoss as error:
            damage = error
        if damage is not None:
            yield Failure(DataLoss(f"{file.name}, after offset {reached} of its contents: {damage}"), "")
