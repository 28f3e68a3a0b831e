"""Reads the rows of arrays that a library stores in compressed chunks, as HDF5, Zarr and ArrayRecord do.

A library decodes a whole chunk to give one row. So the rows that share chunks form a *block*, which is decoded once
into the host cache, and rows are read from there. Each array has blocks of its own, and the shards that
`shuffle(shards=n)` permutes are the blocks of the largest array. A local array whose rows can be read singly, because
it has no chunks or one row in each, is read straight from the library.

A block of fixed-size rows holds their bytes. Any other holds an int64 offset for each row and for the end, and then
the rows' bytes.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.errors import DataLoss, DataServiceError, InvalidArgument
from dataservice.sources import record_format
from dataservice.sources.decoded import Decoded
from dataservice.sources.files import Files
from dataservice.sources.formats import npy
from dataservice.sources.parts import ShardedParts
from dataservice.sources.positions import are_consecutive, elements_per_read

GUESSED_VALUE_BYTES = 256
"""Of a string or a ragged row, whose size is unknown until it is read."""

_UNCHUNKED_BLOCK_BYTES = 4 << 20
_SMALL_CHUNK_BYTES = 1 << 20
_MANY_CHUNKS = 1024
_ENTRY_BYTES = 4096
_DENSE_BYTES_PER_ROW = 8192  # reading a row by itself costs as much as reading this much more


class Column(NamedTuple):
    """An array whose first axis holds the rows."""

    name: str | None
    """None if its rows are the elements themselves, and not values in a dict."""
    kind: Literal["fixed", "str", "bytes", "ragged"]
    dtype: np.dtype[Any]
    """Of a ragged array: that of the items in each row."""
    shape: tuple[int, ...]
    chunk_rows: int
    """1 if it has no chunks."""
    value_bytes: int = GUESSED_VALUE_BYTES

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:]) if self.kind == "fixed" else self.value_bytes

    @property
    def block_rows(self) -> int:
        """One chunk's. Where that would give very many small blocks, several chunks'."""
        chunk_bytes = max(1, self.chunk_rows * self.row_bytes)
        if self.chunk_rows == 1:
            return max(1, _UNCHUNKED_BLOCK_BYTES // chunk_bytes)
        chunks = self.shape[0] // self.chunk_rows
        return self.chunk_rows * max(1, min(_SMALL_CHUNK_BYTES // chunk_bytes, chunks // _MANY_CHUNKS))


def check_names(place: str, wanted: Sequence[str] | None, present: Sequence[str]) -> None:
    if not present:
        raise InvalidArgument(f"{place} holds no array that has rows")
    for name in wanted or ():
        if name.strip("/") not in present:
            raise InvalidArgument(f"{place} has no array named {name!r}. Choose columns= from {present!r:.1000}")


def check_columns(place: str, columns: Sequence[Column]) -> None:
    lengths = {column.name: column.shape[0] for column in columns}
    if len(set(lengths.values())) > 1:
        raise InvalidArgument(f"the arrays of {place} differ in length: {lengths!r:.1000}. Choose some with columns=")
    for column in columns:
        subject = subject_of(column.name, place)
        if column.kind != "fixed" and len(column.shape) > 1:
            raise InvalidArgument(f"{subject} has several values of varying size in a row. Leave it out with columns=")
        decoded_bytes = min(column.chunk_rows, column.shape[0]) * column.row_bytes
        if decoded_bytes > record_format.MAX_RECORD_BYTES:
            raise InvalidArgument(
                f"reading one row of {subject} decodes {decoded_bytes:,} bytes, and the limit is "
                f"{record_format.MAX_RECORD_BYTES:,}. Save it in chunks of fewer rows than {column.chunk_rows:,}"
            )


def subject_of(name: str | None, place: str) -> str:
    return place if name is None else f"{name!r} in {place}"


@contextlib.contextmanager
def as_damage(message: str) -> Iterator[None]:
    """Libraries and their codecs report damage with many types. A fault of the machine or the store is not damage."""
    try:
        yield
    except (DataServiceError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise DataLoss(f"{message} ({type(error).__name__}: {error!s:.300})") from None


def listed_layout(tables: Sequence[Sequence[Column]]) -> list[Any]:
    """For a listing's digest."""
    return [[(one.name, one.kind, str(one.dtype), one.shape, one.chunk_rows) for one in table] for table in tables]


class ChunkedRows(ShardedParts):
    """`tables` has the columns of each part. A subclass gives the library's side, in the next four methods."""

    def __init__(self, files: Files, tables: list[list[Column]]) -> None:
        self._tables = tables
        largest = [max(table, key=lambda column: column.row_bytes) for table in tables]
        super().__init__(files, [one.shape[0] for one in largest], [one.block_rows for one in largest])
        total_bytes = sum(column.shape[0] * column.row_bytes for table in tables for column in table)
        self._group = elements_per_read(self.size, total_bytes)
        self._cached_row_bytes = [
            sum(column.row_bytes for column in table if self._is_cached(part, column))
            for part, table in enumerate(tables)
        ]

    def decode(self, part: int, column: Column, runs: list[range]) -> list[Any]:
        """For each run of rows, an array, or a sequence of values unless the column is "fixed". Any thread calls it."""
        raise NotImplementedError

    def identity(self, part: int, column: Column, rows: range) -> str:
        """Names the versions of the files that hold these rows."""
        raise NotImplementedError

    def check(self, part: int, column: Column, rows: range) -> None:
        """Raises if a local file that holds these rows has changed."""
        raise NotImplementedError

    def is_remote(self, part: int) -> bool:
        raise NotImplementedError

    # Blocks

    def _is_cached(self, part: int, column: Column) -> bool:
        return column.chunk_rows > 1 or self.is_remote(part)

    def prepared_bytes(self, shard: int) -> int:
        part, rows = self.rows_of_shard(shard)
        size = len(rows) * self._cached_row_bytes[part]
        return size + _ENTRY_BYTES if size else 0

    def prepare_shard(self, shard: int) -> None:
        part, rows = self.rows_of_shard(shard)
        for column in self._tables[part]:
            if self._is_cached(part, column):
                for number in range(rows.start // column.block_rows, -(-rows.stop // column.block_rows)):
                    self._block(part, column, _rows_of_block(column, number)).prepare()

    def _block(self, part: int, column: Column, rows: range) -> Decoded:
        key = f"{type(self).__name__} 1 {column.name!r} {rows.start} {rows.stop} {self.identity(part, column, rows)}"
        return Decoded(key, functools.partial(self._make_block, part, column, rows))

    def _make_block(self, part: int, column: Column, rows: range) -> bytes:
        with self._naming_damage(part, column, rows.start, rows.stop - 1):
            (values,) = self.decode(part, column, [rows])
            if column.kind == "fixed":
                return np.asarray(values, column.dtype).tobytes()
            encoded = [_to_bytes(column, value) for value in values]
        offsets = np.cumsum([8 * (len(encoded) + 1), *map(len, encoded)], dtype=np.int64)
        return b"".join([offsets.tobytes(), *encoded])

    def _naming_damage(self, part: int, column: Column, first: int, last: int) -> Any:
        place = f"row {first}" if first == last else f"rows {first} to {last}"
        return as_damage(f"{subject_of(column.name, self.name_of(part))} is damaged in {place}")

    # Rows

    def read_rows(self, part: int, rows: Positions) -> Iterator[Any]:
        table = self._tables[part]
        try:
            values = [self._values(part, column, rows) for column in table]
        except DataLoss as error:
            if len(rows) == 1:
                return iter([Failure(error, "")])
            return (element for at in range(len(rows)) for element in self.read_rows(part, rows[at : at + 1]))
        names = [column.name for column in table]
        if names == [None]:
            return iter(values[0])
        return (dict(zip(names, row, strict=True)) for row in zip(*values, strict=True))

    def _values(self, part: int, column: Column, rows: Positions) -> list[Any]:
        if not self._is_cached(part, column):
            return self._values_from_library(part, column, rows)
        values: list[Any] = [None] * len(rows)
        for number, places in routing.groups(rows // column.block_rows):
            block_rows = _rows_of_block(column, number)
            self.check(part, column, block_rows)
            block = self._block(part, column, block_rows)
            take = _take_fixed if column.kind == "fixed" else _take_varying
            with self._naming_damage(part, column, block_rows.start, block_rows.stop - 1):
                taken = take(block, column, rows[places] - block_rows.start)
            for place, value in zip(np.arange(len(rows))[places].tolist(), taken, strict=True):
                values[place] = value
        return values

    def _values_from_library(self, part: int, column: Column, rows: Positions) -> list[Any]:
        numbers = rows.tolist()
        if are_consecutive(rows):
            runs = [range(numbers[0], numbers[-1] + 1)]
        else:
            runs = [range(row, row + 1) for row in numbers]
        with self._naming_damage(part, column, min(numbers), max(numbers)):
            decoded = self.decode(part, column, runs)
            if column.kind == "fixed":
                return [row for array in decoded for row in npy.rows_of(array)]
            return [_from_bytes(column, _to_bytes(column, value)) for values in decoded for value in values]


def _rows_of_block(column: Column, number: int) -> range:
    step = column.block_rows
    return range(number * step, min((number + 1) * step, column.shape[0]))


def _take_fixed(block: Decoded, column: Column, rows: Positions) -> list[Any]:
    size = column.row_bytes
    first = int(rows.min())
    span = int(rows.max()) + 1 - first
    if (span - len(rows)) * size <= len(rows) * _DENSE_BYTES_PER_ROW:
        return list(npy.rows_of(_array(column, block.read(first * size, span * size), span)[rows - first]))
    data = b"".join([block.read(row * size, size) for row in rows.tolist()])
    return list(npy.rows_of(_array(column, data, len(rows))))


def _array(column: Column, data: bytes, count: int) -> NDArray[Any]:
    return np.ndarray((count, *column.shape[1:]), column.dtype, data)


def _take_varying(block: Decoded, column: Column, rows: Positions) -> list[Any]:
    if not are_consecutive(rows):
        return [_take_varying(block, column, rows[at : at + 1])[0] for at in range(len(rows))]
    offsets = np.frombuffer(block.read(8 * int(rows[0]), 8 * (len(rows) + 1)), np.int64)
    data = block.read(int(offsets[0]), int(offsets[-1] - offsets[0]))
    edges = (offsets - offsets[0]).tolist()
    return [_from_bytes(column, data[start:stop]) for start, stop in itertools.pairwise(edges)]


def _to_bytes(column: Column, value: Any) -> bytes:
    if column.kind == "ragged":
        return np.asarray(value, column.dtype).tobytes()
    return value.encode() if isinstance(value, str) else bytes(memoryview(value))


def _from_bytes(column: Column, data: bytes) -> Any:
    if column.kind == "ragged":
        return np.frombuffer(data, column.dtype).astype(column.dtype.newbyteorder("="))
    return data.decode() if column.kind == "str" else data
