"""Opens Parquet files for pyarrow, whether they are local, remote, or compressed as a whole."""

import base64
import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from dataservice.errors import DataLoss
from dataservice.sources import compression, extras, storage
from dataservice.sources.cache import host_cache
from dataservice.sources.cache.blocks import RemoteBlocks
from dataservice.sources.cache.fetch_threads import Task
from dataservice.sources.files import Files
from dataservice.sources.lazy_attribute import lazy_attribute
from dataservice.sources.seekable import Seekable
from dataservice.sources.tables import arrow_types, fastparquet_times, parquet_ranges
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.parquet_ranges import Span
from dataservice.sources.tables.table_reader import is_damage

pq = extras.require("pyarrow.parquet", "from_parquet")

UNBUFFERED_BYTES = 32 << 20
"""Up to this size a row group's pages are read in one go, which saves a copy."""

_BUFFER_BYTES = 8 << 20
_TAIL_BYTES = 64 << 10  # most footers fit, and so take one request
_KEPT_FOOTERS = 64
_MAGIC = b"PAR1"


def is_plain(head: bytes) -> bool:
    return head.startswith(_MAGIC)


def count_leaves(kind: Any) -> int:
    """How many Parquet columns store a column of this Arrow type."""
    kind = arrow_types.storage_of(kind)
    return sum(count_leaves(kind.field(number).type) for number in range(kind.num_fields)) if kind.num_fields else 1


class _NoBytes:
    was_asked = False

    def read(self, offset: int, size: int) -> bytes:
        self.was_asked = True
        return b""


class Footer:
    """What the end of a file says.

    Args:
        tail: The file's last bytes, which include the footer.
        is_wrapped: Whether the file is compressed as a whole.
        widens_int96: Whether INT96 times are read in microseconds. Nanoseconds reach only from 1678 to 2262.
    """

    def __init__(self, tail: bytes, is_wrapped: bool, widens_int96: bool) -> None:
        self.tail = tail
        self.is_wrapped = is_wrapped
        opened = pq.ParquetFile(pa.BufferReader(tail))
        self.metadata = opened.metadata
        stored = self.metadata.schema
        self.physical_types = [stored.column(leaf).physical_type for leaf in range(len(stored))]
        has_int96 = "INT96" in self.physical_types
        self.int96_unit = "us" if has_int96 and widens_int96 and not self._was_written_in_nanoseconds() else None
        self.true_units: dict[str, str] = {}
        """If not empty, `reader` gives INT96 times that `fastparquet_times` must restore."""
        self.schema = (self.reader(pa.BufferReader(tail), 0) if self.int96_unit else opened).schema_arrow
        if self.int96_unit:
            self.true_units = fastparquet_times.true_units(self.metadata)
        self.pieces: dict[bool, list[Span]] = {}
        """Of a remote file: those of the columns that a filter tests, and those of the others."""

    def _was_written_in_nanoseconds(self) -> bool:
        """Only Arrow's own writer says so."""
        described = (self.metadata.metadata or {}).get(b"ARROW:schema")
        if described is None:
            return False
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(described)))
        units = {unit for unit in ("s", "ms", "us", "ns") for kind in schema.types if f"timestamp[{unit}" in str(kind)}
        return units == {"ns"}

    def reader(self, data: Any, buffer_size: int) -> Any:
        return pq.ParquetFile(
            data,
            metadata=self.metadata,
            buffer_size=buffer_size,
            pre_buffer=False,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=None if self.true_units else self.int96_unit,
        )

    @lazy_attribute
    def leaves(self) -> dict[str, range]:
        """The numbers of each column's Parquet columns."""
        found = {}
        first = 0
        for field in self.schema:
            found[field.name] = range(first, first + count_leaves(field.type))
            first = found[field.name].stop
        return found

    def check_chunks(self, names: list[str]) -> None:
        """Raises if the description of one of these columns is damaged, in any row group.

        Asked for such a description directly, pyarrow aborts the process. It raises only when it plans a read. So it
        is made to plan one, which is stopped at the first byte.
        """
        data = _NoBytes()
        reader = pq.ParquetFile(Seekable(data, 2**62), metadata=self.metadata, pre_buffer=True)
        try:
            next(reader.iter_batches(1, columns=names, use_threads=False), None)
        except Exception:
            if not data.was_asked:
                raise

    def spans(self, group: int, names: Collection[str]) -> list[Span]:
        about = self.metadata.row_group(group)
        return [parquet_ranges.span_of(about.column(leaf)) for name in names for leaf in self.leaves.get(name, ())]


class ParquetFiles:
    """Any thread may use it. It travels without the footers and bytes that it has read."""

    def __init__(self, files: Files, widens_int96: bool = True) -> None:
        self.files = files
        self._widens_int96 = widens_int96
        self._footers: dict[int, Footer] = {}
        self._whole: tuple[int, bytes] | None = None
        """The last file that had to be read as a whole, by its number."""
        self._tested: list[str] = []
        self._others: list[str] = []
        self._stored_bytes = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_footers": {}, "_whole": None}

    def choose(self, tested: list[str], others: list[str], stored_bytes: int) -> None:
        """Names the columns that will be read, and their size. A filter's are also read by themselves."""
        self._tested = tested
        self._others = others
        self._stored_bytes = stored_bytes

    @property
    def fits_cache(self) -> bool:
        """Whether the cache has ample room for the chosen columns as they are stored, beside their decoded rows."""
        return 16 * self._stored_bytes < host_cache.shared().limit

    # Footers

    def footer(self, number: int) -> Footer:
        if (footer := self._footers.get(number)) is not None:
            return footer
        file = self.files[number]
        if not file.size:
            raise DataLoss(f"{file.name} is empty, and so lacks Parquet's footer. Write it again, or leave it out")
        try:
            with storage.open_file(file, self.files) as stored:
                footer = self._read_footer(number, stored)
        except Exception as error:
            if not is_damage(error):
                raise
            raise DataLoss(f"{file.name} is truncated, damaged or not a Parquet file ({error})") from None
        if len(self._footers) >= _KEPT_FOOTERS:
            self._footers = {}
        self._footers[number] = footer
        return footer

    def _read_footer(self, number: int, stored: storage.StoredFile) -> Footer:
        size = stored.file.size
        if not isinstance(stored, storage.LocalFile):
            stored.ignore_plan()
        tail = stored.read(max(0, size - _TAIL_BYTES), _TAIL_BYTES) if stored.file.remote else b""
        end = tail[-8:] or stored.read(max(0, size - 8), 8)
        is_wrapped = not end.endswith(_MAGIC) and compression.recognise(stored.read(0, compression.HEAD_BYTES))
        if is_wrapped:
            whole = self._contents(number, stored)
            return Footer(whole[-_footer_bytes(whole[-8:]) :], True, self._widens_int96)
        if stored.file.remote and _is_too_large_to_keep(RemoteBlocks(stored.file, self.files)):
            self._contents(number, stored)
        needed = min(_footer_bytes(end), size)
        if needed > len(tail):
            tail = stored.read(size - needed, needed - len(tail)) + tail
        return Footer(tail, False, self._widens_int96)

    def _contents(self, number: int, stored: storage.StoredFile) -> bytes:
        whole = self._whole
        if whole is None or whole[0] != number:
            if stored.file.remote and is_plain(stored.read(0, len(_MAGIC))):
                whole = number, stored.read(0, stored.file.size)
            else:
                whole = number, b"".join(compression.contents(stored, is_plain))
            self._whole = whole
        return whole[1]

    # Row groups

    @contextlib.contextmanager
    def open(
        self, number: int, group: int, names: Collection[str], keeps_bytes: bool
    ) -> Iterator[tuple[Any, storage.LocalFile | None]]:
        """A pyarrow reader for these columns of a row group. Also the file to check, if pyarrow reads it directly.

        Args:
            number: The file's.
            group: The row group's number within the file.
            names: The columns.
            keeps_bytes: Whether remote bytes should stay in the cache even if it has little room.
        """
        footer = self.footer(number)
        file = self.files[number]
        is_small = footer.metadata.row_group(group).total_byte_size <= UNBUFFERED_BYTES
        buffer_size = 0 if is_small else _BUFFER_BYTES
        with storage.open_file(file, self.files) as stored:
            if isinstance(stored, storage.LocalFile):
                stored.check()
            if footer.is_wrapped or (file.remote and _is_too_large_to_keep(RemoteBlocks(file, self.files))):
                yield footer.reader(pa.BufferReader(self._contents(number, stored)), buffer_size), None
            elif isinstance(stored, storage.LocalFile):
                with pa.OSFile(file.path) as data:
                    yield footer.reader(data, buffer_size), stored
            else:
                tasks = self.begin_fetching(number, group, names, keeps_bytes or self.fits_cache, is_urgent=True)
                parts = {piece[0]: task.result() for piece, task in tasks.items()}
                parts[file.size - len(footer.tail)] = memoryview(footer.tail)
                fetched = parquet_ranges.FetchedBytes(parts, stored)
                yield footer.reader(Seekable(fetched, file.size), buffer_size), None

    def begin_fetching(
        self, number: int, group: int, names: Collection[str], is_kept: bool, is_urgent: bool
    ) -> dict[Span, Task[memoryview]]:
        """The requests for these columns of a row group. There are none for a file that is read as a whole."""
        file = self.files[number]
        if not file.remote:
            return {}
        footer = self.footer(number)
        remote = RemoteBlocks(file, self.files)
        if footer.is_wrapped or parquet_ranges.is_fetched_whole(remote):
            return {}
        end = file.size - len(footer.tail)
        wanted = []
        for is_tested, columns in ((True, self._tested), (False, self._others or names)):
            spans = footer.spans(group, [name for name in columns if name in names])
            if self._others and self.fits_cache:  # a piece may then reach into other row groups
                pieces = _pieces_of_file(footer, columns, end, is_tested)
            else:
                pieces = parquet_ranges.cut_into_pieces(footer.spans(group, columns), end)
            wanted += parquet_ranges.covering(pieces, spans)
        return {piece: parquet_ranges.begin(remote, piece, is_kept, is_urgent) for piece in dict.fromkeys(wanted)}


def _pieces_of_file(footer: Footer, columns: Collection[str], end: int, is_tested: bool) -> Sequence[Span]:
    if is_tested not in footer.pieces:
        groups = range(footer.metadata.num_row_groups)
        spans = (span for group in groups for span in footer.spans(group, columns))
        footer.pieces[is_tested] = parquet_ranges.cut_into_pieces(spans, end)
    return footer.pieces[is_tested]


def _footer_bytes(end: bytes) -> int:
    """Given a file's last 8 bytes. It counts the magic at the start too, as pyarrow wants room for that."""
    return int.from_bytes(end[:4], "little") + 12 if end.endswith(_MAGIC) else 12


def _is_too_large_to_keep(remote: RemoteBlocks) -> bool:
    """Whether each read would fetch the whole file again."""
    return remote.remote.takes_ranges is False and 2 * remote.file.size > remote.cache.limit
