"""The base of the indexed readers whose shards are Arrow record batches, which a machine decodes once.

A decoded shard is an entry of the host cache, in Arrow's stream format and with its lists packed. Each process maps
the entries that it reads.
A damaged shard is never stored: each process keeps the rows before the damage in its own memory.
"""

import atexit
import collections
import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from dataservice import linux
from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.steps.files import ShardWindow
from dataservice.sources import storage
from dataservice.sources.cache import host_cache
from dataservice.sources.cache.planner import Planned
from dataservice.sources.files import Files
from dataservice.sources.tables import packed_lists, table_reader
from dataservice.sources.tables.arrow_types import pa
from dataservice.sources.tables.table_layout import Layout
from dataservice.sources.tables.table_reader import Fetched, TableReader

_MAX_OPEN_SHARDS = 16_384  # each is a mapping, of which a process may have about 65,000
_MAX_UNCACHED_BYTES = 1 << 30
_MAX_DECODERS = 8


class Decoded(NamedTuple):
    pieces: list[Any]
    """Record batches of one schema, none of them empty."""
    damage: str = ""
    """Why the shard's later rows are missing."""
    mapped_bytes: int = 0
    """What it takes of the host cache."""
    own_bytes: int = 0
    """What it takes of the process's own memory."""


class _DamagedError(Exception):
    """Carries a shard past the cache."""

    def __init__(self, decoded: Decoded) -> None:
        self.decoded = decoded


class _Decoders:
    """Bounds the threads that decode ahead, since each holds a shard in memory."""

    def __init__(self) -> None:
        self.reset()
        os.register_at_fork(after_in_child=self.reset)
        atexit.register(self._stop)

    def reset(self) -> None:
        self._count = min(linux.usable_cores(), _MAX_DECODERS)
        self._is_stopping = False
        self._slots = threading.Semaphore(self._count)

    @contextlib.contextmanager
    def slot(self) -> Iterator[bool]:
        """Gives False once the program is ending."""
        with self._slots:
            yield not self._is_stopping

    def _stop(self) -> None:
        """A thread that is within pyarrow when Python ends would abort the process."""
        self._is_stopping = True
        for _ in range(self._count):
            self._slots.acquire(timeout=10)


_decoders = _Decoders()


class _OpenShards:
    """The shards that a process holds, of which it drops the oldest. It travels empty."""

    def __init__(self) -> None:
        self.shards: collections.OrderedDict[int, tuple[Decoded, Positions]] = collections.OrderedDict()
        self.windows: tuple[list[int], list[int]] = ([], [])
        """The former and the current shards of a `shuffle(shards=n)`."""
        self._mapped_bytes = 0
        self._own_bytes = 0

    def __reduce__(self) -> Any:
        return _OpenShards, ()

    def add(self, shard: int, decoded: Decoded) -> tuple[Decoded, Positions]:
        """Returns the shard, and the first row of each piece."""
        self._mapped_bytes += decoded.mapped_bytes
        self._own_bytes += decoded.own_bytes
        limit = host_cache.shared().limit
        while (oldest := next(iter(self.shards), None)) is not None:
            has_room = self._mapped_bytes <= limit and self._own_bytes <= _MAX_UNCACHED_BYTES
            if has_room and len(self.shards) < _MAX_OPEN_SHARDS:
                break
            self.drop(oldest)
        opened = self.shards[shard] = decoded, np.cumsum([0, *map(len, decoded.pieces)], dtype=np.int64)
        return opened

    def drop(self, shard: int) -> None:
        if (opened := self.shards.pop(shard, None)) is not None:
            self._mapped_bytes -= opened[0].mapped_bytes
            self._own_bytes -= opened[0].own_bytes


class ShardedTable(TableReader, Planned):
    """An IndexedReader of rows. A subclass overrides `key_of` and `decode`.

    Args:
        name: The source's method, for messages.
        layout: The columns and their forms.
        files: The source's files.
        shards: For each shard: its file's number, its rows, and about its bytes once it is decoded.
    """

    def __init__(self, name: str, layout: Layout, files: Files, shards: Sequence[Sequence[int]] | Positions) -> None:
        self._file_numbers, counts, self._shard_bytes = np.array(shards, np.int64).reshape(-1, 3).T.copy()
        self.files = files
        self.edges = np.cumsum([0, *counts.tolist()], dtype=np.int64)
        self.size = int(self.edges[-1])
        self._open = _OpenShards()
        super().__init__(name, layout, self.size, int(self._shard_bytes.sum()))

    def key_of(self, shard: int) -> str:
        """Names all that decides the shard's rows, besides its file and the layout's schema."""
        raise NotImplementedError

    def decode(self, shard: int) -> Decoded:
        """In the layout's schema. Any thread may call it."""
        raise NotImplementedError

    def download(self, shard: int) -> None:
        """Brings the remote bytes that `decode` will read into the cache. More threads may do this than may decode."""

    @property
    def table(self) -> "ShardedTable":
        return self

    def file_of(self, shard: int) -> int:
        return int(self._file_numbers[shard])

    def path_of(self, position: int) -> str:
        shard = int(self.edges.searchsorted(position, "right")) - 1
        return self.files[self.file_of(shard)].name

    # Reading

    def fetch(self, rows: Positions) -> Fetched:
        order = np.argsort(rows)
        shards, within, _ = routing.find(self.edges, rows[order])
        starts = np.flatnonzero(np.diff(shards, prepend=-1))
        self.check_files(shards[starts])
        gatherer = table_reader.Gatherer(within)
        damage: dict[int, str] = {}
        stops = [*starts[1:].tolist(), len(rows)]
        for shard, start, stop in zip(shards[starts].tolist(), starts.tolist(), stops, strict=True):
            decoded, edges = self._opened(shard)
            sound_stop = stop
            if decoded.damage:
                sound_stop = start + int(within[start:stop].searchsorted(edges[-1]))
                damage |= dict.fromkeys(order[sound_stop:stop].tolist(), decoded.damage)
            gatherer.add(decoded.pieces, edges, start, sound_stop)
        is_sound = ~np.isin(order, list(damage)) if damage else slice(None)
        batch = gatherer.in_order(order[is_sound], self.layout.schema)
        return Fetched(None if batch is None else self.in_layout(batch), damage)

    def count_due(self, rows: Positions) -> int:
        """Under `shuffle(shards=n)`, later windows must wait for the planner, which makes room for them."""
        window = self._open.windows[1]
        if not window or not len(rows):
            return len(rows)
        is_in_window = np.isin(routing.find(self.edges, rows)[0], window)
        return int(is_in_window.argmin()) or len(rows)

    def in_layout(self, batch: Any) -> Any:
        """Gives rows from the pieces of `load` the layout's schema."""
        return packed_lists.unpack(batch, self.layout.schema)

    def shard(self, shard: int) -> Decoded:
        """Its memory cannot be written."""
        return self._opened(shard)[0]

    def check_files(self, shards: Positions) -> None:
        """Raises if a local file has changed, although its former rows are still in the cache."""
        for number in np.unique(self._file_numbers[shards]).tolist():
            file = self.files[number]
            if file.remote:
                continue
            with contextlib.suppress(OSError):
                status = os.stat(file.path)
                if (status.st_size, status.st_mtime_ns) == (file.size, file.version):
                    continue
            with contextlib.closing(storage.LocalFile(file, self.files)) as local:
                local.check()

    def _opened(self, shard: int) -> tuple[Decoded, Positions]:
        return self._open.shards.get(shard) or self._open.add(shard, self.load(shard))

    # The cache

    def load(self, shard: int) -> Decoded:
        cache = host_cache.shared()
        memory_holds_more = self.lacks_room and cache.limit < _MAX_UNCACHED_BYTES
        try:
            if memory_holds_more:
                stored = self._serialized(shard)
            else:
                stored = cache.get(self._key(shard), lambda: self._serialized(shard))
        except _DamagedError as damaged:
            return damaged.decoded
        pieces = list(pa.ipc.open_stream(pa.py_buffer(stored.toreadonly())))
        if isinstance(stored.obj, pa.Buffer):  # the cache had no room
            return Decoded(pieces, own_bytes=len(stored))
        return Decoded(pieces, mapped_bytes=len(stored))

    def _key(self, shard: int) -> str:
        file = self.files[self.file_of(shard)]
        schema = self.layout.schema.serialize().hex().decode()
        return f"table shard 1 {self.name} {self.key_of(shard)} {schema} {self.files.identity(file)}"

    def _serialized(self, shard: int) -> memoryview:
        decoded = self.decode(shard)
        if not decoded.pieces:
            raise _DamagedError(decoded)
        stored = _in_stream_format(packed_lists.pack(table_reader.joined(decoded.pieces)))
        if decoded.damage:
            pieces = list(pa.ipc.open_stream(pa.py_buffer(stored.toreadonly())))
            raise _DamagedError(Decoded(pieces, decoded.damage, own_bytes=len(stored)))
        return stored

    def prepared_bytes(self, shard: int) -> int:
        return int(self._shard_bytes[shard])

    def prepare_shard(self, shard: int) -> None:
        cache = host_cache.shared()
        with _decoders.slot() as may_run:
            if not may_run or self.prepared_bytes(shard) > cache.limit or shard in self._open.shards:
                return
            key = self._key(shard)
        if cache.renew(cache.entry(key)):
            return
        self.download(shard)
        with _decoders.slot() as may_run, contextlib.suppress(_DamagedError):
            if may_run:
                cache.prepare(key, lambda: self._serialized(shard))

    def expect_shards(self, window: ShardWindow) -> None:
        self.drop_past_windows(window)
        super().expect_shards(window)

    def drop_past_windows(self, window: ShardWindow) -> None:
        """A mapping keeps its entry on the disk, even when the cache has removed it. So past windows are let go."""
        former, current = self._open.windows
        if window.shards not in (former, current):
            self._open.windows = (current, window.shards)
            if 2 * int(self._shard_bytes.sum()) > host_cache.shared().limit:
                for shard in set(self._open.shards) - {*current, *window.shards}:
                    self._open.drop(shard)


def _in_stream_format(batch: Any) -> memoryview:
    """It is measured first, since a buffer that grows would be copied several times."""

    def write(sink: Any) -> None:
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)

    write(counter := pa.MockOutputStream())
    stored = pa.allocate_buffer(counter.size())
    write(pa.FixedSizeBufferWriter(stored))
    return memoryview(stored)
