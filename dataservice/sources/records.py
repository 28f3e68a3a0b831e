"""Reads files that are a series of records, by an index or as a stream."""

import contextlib
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss
from dataservice.sources import compression, index_cache, record_format, storage
from dataservice.sources.files import Files, listing
from dataservice.sources.index_cache import Spans
from dataservice.sources.paths import list_files
from dataservice.sources.positions import CountedFiles, are_consecutive
from dataservice.sources.record_format import Format, Parser, Records
from dataservice.sources.source_file import in_threads
from dataservice.sources.storage import LocalFile, Window

_MAX_OPEN_INDEXES = 16_384  # each is a mapping, of which a process may have about 65,000


def source(kind: Format, paths: Paths, storage_options: StorageOptions) -> Step:
    listed = list_files(paths, kind.usual_name, storage_options)
    files, direct = storage.probe(listed, storage_options, kind.is_plain)
    digest = listing(list(files), kind.listed_options())
    reading = kind.inspect(files)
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
            records = Records(read, index[rows], are_consecutive(rows))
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
            reach = record_format.MAX_RECORD_BYTES + record_format.BLOCK_BYTES
            data = Window(compression.contents(stored, self._kind.is_plain), reach)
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
                    yield from elements
                damage = data.damage
            except DataLoss as error:
                damage = error
        if damage is not None:
            yield Failure(DataLoss(f"{file.name}, after offset {reached} of its contents: {damage}"), "")
