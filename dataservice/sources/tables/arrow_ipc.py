"""Arrow's own files, in the file format (Feather) or the stream format (as Hugging Face saves them).

Each file is scanned once on a machine: that counts and validates its rows, and groups its record batches into shards.
A local file that needs no decoding is then mapped as it is. Any other shard is decoded into the host cache.
"""

import contextlib
import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, InvalidArgument
from dataservice.sources import extras, storage
from dataservice.sources.cache import host_cache
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.paths import list_files
from dataservice.sources.progress import Progress
from dataservice.sources.seekable import Seekable
from dataservice.sources.source_file import in_threads
from dataservice.sources.tables import arrow_types, table_layout
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.fill_null import Fills
from dataservice.sources.tables.table_layout import Layout, Survey
from dataservice.sources.tables.table_reader import is_damage, validate
from dataservice.sources.tables.table_shards import Decoded, ShardedTable

SHARD_BYTES = 64 << 20

_NAME = "from_arrow"
_USUAL_NAME = r"^(?!cache-[0-9a-f]{16}).*\.(arrow|arrows|feather|ipc)$"  # Hugging Face's `map` leaves cache-*.arrow
_FILE_MAGIC = b"ARROW1"
_STREAM_MAGIC = b"\xff\xff\xff\xff"
_FIRST_FEATHER_MAGIC = b"FEA1"
_ENCODINGS = ("dictionary<", "_view", "run_end_encoded<")


def source(paths: Paths, columns: Iterable[str] | None, fill_null: Any, options: StorageOptions) -> Step:
    names = distinct_names("columns", columns)
    extras.require("pyarrow", _NAME)
    listed = list_files(paths, _USUAL_NAME, options)
    files = storage.probe(listed, options, lambda head: True)[0]
    reader = ArrowFiles(files, names, fill_null)
    return steps.indexed(_NAME, reader, len(files), listing(list(files), names, reader.layout.fills.description))


@dataclasses.dataclass
class _Run:
    """Consecutive record batches of a file, which form a shard."""

    first: int
    start: int
    """Where they begin in the file. In the file format, `start` and `stop` are only close."""
    stop: int = 0
    batches: int = 0
    rows: int = 0
    decoded_bytes: int = 0
    is_mapped: bool = True
    """Whether its rows can be taken from a mapping of the file."""
    damage: str = ""
    """What ends it. That takes the place of one more row."""


class _Scan(NamedTuple):
    schema: Any
    """As it is stored."""
    runs: list[_Run]
    survey: Survey


class _OpenFile:
    def __init__(self, stored: storage.StoredFile, stack: contextlib.ExitStack) -> None:
        file = stored.file
        self.stored = stored
        head = stored.read(0, len(_FILE_MAGIC))
        if head.startswith(_FIRST_FEATHER_MAGIC):
            raise InvalidArgument(f"{file.name} is in version 1 of Feather, which is not Arrow. Write it in version 2")
        self.is_stream = head != _FILE_MAGIC
        self.mapping = range(0)
        """Its addresses in memory."""
        if file.remote:
            self.data = pa.PythonFile(Seekable(stored, file.size), "r")
        else:
            whole = stack.enter_context(pa.memory_map(file.path)).read_buffer()
            self.mapping = range(whole.address, whole.address + whole.size)
            self.data = pa.BufferReader(whole)
        options = pa.ipc.IpcReadOptions(use_threads=False)
        try:
            if self.is_stream and not head.startswith(_STREAM_MAGIC):
                raise DataLoss("it does not begin as one does")
            self.reader = (pa.ipc.open_stream if self.is_stream else pa.ipc.open_file)(self.data, options=options)
            self.schema = self.reader.schema
        except Exception as error:
            if not is_damage(error):
                raise
            raise DataLoss(f"{file.name} is truncated, damaged or not an Arrow file ({error})") from None

    def batch(self, number: int) -> Any:
        """None after the last. A stream gives its next one."""
        if not self.is_stream:
            return self.reader.get_batch(number) if number < self.reader.num_record_batches else None
        try:
            return self.reader.read_next_batch()
        except StopIteration:
            return None


@contextlib.contextmanager
def _open(files: Files, number: int, start: int, stop: int) -> Iterator[_OpenFile]:
    with storage.open_file(files[number], files) as stored, contextlib.ExitStack() as stack:
        stored.expect(start, stop)
        yield _OpenFile(stored, stack)
        if isinstance(stored, storage.LocalFile):
            stored.check()


def _has_encoding(schema: Any, encodings: Iterable[str]) -> bool:
    text = " ".join(str(arrow_types.storage_of(kind)) for kind in schema.types)
    return any(encoding in text for encoding in encodings)


def _scan_file(opened: _OpenFile, columns: list[str] | None) -> _Scan:
    name = opened.stored.file.name
    plain = table_layout.plain_schema(opened.schema, columns, name)
    needs_decoding = _has_encoding(pa.schema(map(opened.schema.field, plain.names)), _ENCODINGS)
    # A dictionary may grow anywhere in a stream, so such a stream can be read only from its start.
    is_divisible = not (opened.is_stream and _has_encoding(opened.schema, _ENCODINGS[:1]))
    survey = Survey()
    runs = [_Run(0, opened.data.tell() if opened.is_stream else 0)]
    for number in itertools.count():
        run = runs[-1]
        try:
            if (batch := opened.batch(number)) is None:
                break
            batch = batch.select(plain.names)
            validate(batch)
            converted = table_layout.converted(batch, plain, name) if len(plain) else batch
        except Exception as error:
            if not is_damage(error):
                raise
            near = f" after offset {run.stop or run.start}" if opened.is_stream else ""
            run.damage = f"record batch {number}{near}: it is damaged or cut short ({error})"
            if opened.is_stream:
                break
        else:
            survey.look_at_batch(converted)
            run.batches += 1
            run.rows += len(batch)
            run.decoded_bytes += converted.nbytes
            run.is_mapped &= bool(opened.mapping) and not needs_decoding and _lies_in(batch, opened.mapping)
            run.stop = opened.data.tell()
        if run.damage or (is_divisible and run.decoded_bytes >= SHARD_BYTES):
            runs.append(_Run(number + 1, run.stop or run.start))
    return _Scan(opened.schema, [run for run in runs if run.rows or run.damage], survey)


def _lies_in(batch: Any, mapping: range) -> bool:
    """Buffers that had to be decompressed do not."""
    buffers = (buffer for array in batch.columns for buffer in array.buffers())
    return all(buffer.address in mapping for buffer in buffers if buffer is not None and buffer.size)


def _scan(files: Files, number: int, columns: list[str] | None) -> _Scan:
    """The result is kept in the host cache, as a line of JSON and then the schema."""
    file = files[number]
    if not file.size:
        raise DataLoss(f"{file.name} is empty, and so lacks Arrow's schema. Write it again, or leave it out")

    def scanned() -> bytes:
        with _open(files, number, 0, file.size) as opened:
            schema, runs, survey = _scan_file(opened, columns)
        facts = [list(map(dataclasses.astuple, runs)), sorted(survey.nulls), sorted(survey.lengths.items())]
        return b"%b\n%b" % (json.dumps(facts).encode(), schema.serialize().to_pybytes())

    stored = host_cache.shared().get(f"arrow scan 1 {SHARD_BYTES} {columns!r} {files.identity(file)}", scanned)
    text, _, schema = bytes(stored).partition(b"\n")
    runs, nulls, lengths = json.loads(text)
    survey = Survey(set(map(tuple, nulls)), {tuple(path): length for path, length in lengths})
    return _Scan(pa.ipc.read_schema(pa.py_buffer(schema)), list(itertools.starmap(_Run, runs)), survey)


class ArrowFiles(ShardedTable):
    def __init__(self, files: Files, columns: list[str] | None, fill_null: Any) -> None:
        with Progress("indexing", "files", len(files)) as progress:
            scans = in_threads(lambda number: _scan(files, number, columns), range(len(files)), progress)
        names = [file.name for file in files]
        plain = {
            name: table_layout.plain_schema(scan.schema, columns, name) for name, scan in zip(names, scans, strict=True)
        }
        all_names = list(dict.fromkeys(name for scan in scans for name in scan.schema.names))
        schema = table_layout.chosen_schema(table_layout.common_schema(plain), columns, all_names, names[0])
        survey = Survey()
        for name, scan in zip(names, scans, strict=True):
            survey.add(scan.survey)
            if scan.runs:
                survey.note_absent(plain[name], schema)
        self._runs = [run for scan in scans for run in scan.runs]
        self._is_mapped = all(run.is_mapped for run in self._runs) and _have_same_columns(scans, schema.names)
        """All shards or none, since the rows of one batch are joined before they are converted."""
        shards = [
            (number, run.rows + bool(run.damage), run.decoded_bytes + 1)
            for number, scan in enumerate(scans)
            for run in scan.runs
        ]
        super().__init__(_NAME, Layout(schema, survey, Fills(fill_null, schema)), files, shards)

    def key_of(self, shard: int) -> str:
        return f"{self._runs[shard].first} {self._runs[shard].batches}"

    def _stored(self, shard: int) -> Decoded:
        """The shard's record batches, with the chosen columns as the file has them."""
        run = self._runs[shard]
        number = self.file_of(shard)
        name = self.files[number].name
        pieces: list[Any] = []
        with _open(self.files, number, run.start, run.stop) as opened:
            names = [column for column in self.layout.schema.names if column in opened.schema.names]
            if opened.is_stream:
                opened.data.seek(run.start)
            for index in range(run.first, run.first + run.batches):
                try:
                    batch = opened.batch(index)
                    if batch is None:
                        raise DataLoss("the file ends before it")
                    batch = batch.select(names)
                    if self._is_mapped:  # the scan has read all of it
                        batch.validate()
                    else:
                        validate(batch)
                except Exception as error:
                    if not is_damage(error):
                        raise
                    return Decoded(pieces, f"{name}, record batch {index}: it is damaged ({error})")
                if len(batch):
                    pieces.append(batch)
        return Decoded(pieces, run.damage and f"{name}, {run.damage}")

    def decode(self, shard: int) -> Decoded:
        stored = self._stored(shard)
        name = self.files[self.file_of(shard)].name
        return Decoded([table_layout.converted(one, self.layout.schema, name) for one in stored.pieces], stored.damage)

    def load(self, shard: int) -> Decoded:
        return self._stored(shard) if self._is_mapped else super().load(shard)

    def prepared_bytes(self, shard: int) -> int:
        return 0 if self._is_mapped else super().prepared_bytes(shard)

    def in_layout(self, batch: Any) -> Any:
        if self._is_mapped:
            return table_layout.converted(batch, self.layout.schema, "a file")
        return super().in_layout(batch)


def _have_same_columns(scans: list[_Scan], names: list[str]) -> bool:
    first, *others = (pa.schema([field for field in scan.schema if field.name in names]) for scan in scans)
    return all(first.equals(other) for other in others)
