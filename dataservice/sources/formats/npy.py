"""NumPy's .npy and .npz files. Nothing in them is ever unpickled.

A member of a .npz has one checksum, over all its bytes. So a member is read whole and verified before any of its rows
is delivered. The index cache remembers a sound file, so a host does that once for each version of the file.
"""

import contextlib
import io
import math
import struct
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from dataservice._native import routing
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.steps import files as steps
from dataservice.dataset.steps.files import Paths, StorageOptions
from dataservice.dataset.steps.step import Step
from dataservice.errors import DataLoss, DataServiceError, InvalidArgument
from dataservice.sources import compression, index_cache, record_format, storage
from dataservice.sources.cache.byte_ranges import ByteRanges
from dataservice.sources.files import Files, distinct_names, listing
from dataservice.sources.former_listing import ListedAs
from dataservice.sources.paths import list_files
from dataservice.sources.positions import CountedFiles, are_consecutive, elements_per_read
from dataservice.sources.seekable import Seekable
from dataservice.sources.source_file import File, in_threads

_NAME = "from_npy"
_NPY = b"\x93NUMPY"
_ZIP = b"PK"
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a ZIP member: the lengths of the two fields that follow it
_DIRECTORY_ENTRY = b"PK\x01\x02"
_ENCRYPTED = 1  # among a ZIP member's flags
_MAX_SIZE = 1 << 56  # a larger count or offset would overflow
# The header is Python's syntax. Its parser raises the last two at deep nesting.
_HEADER_DAMAGE = (IndexError, OverflowError, SyntaxError, TypeError, tokenize.TokenError, MemoryError, RecursionError)
_DAMAGE = (ValueError, zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, OverflowError)
_VERIFY_BYTES = 8 << 20
_HEADER_READ_BYTES = 4096
_NO_SPANS = np.zeros((0, 3), np.int64)

_damage_found: dict[tuple[Any, ...], str | None] = {}
"""What this process knows of each indexed .npz: by its identity, its stamp and the arrays that are read."""


class Array(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran_order: bool
    offset: int | None
    """Of its data in the file. None if it is compressed."""

    @property
    def row_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape[1:])

    def rows_in(self, data: bytes, count: int) -> NDArray[Any]:
        return np.ndarray((count, *self.shape[1:]), self.dtype, data, order="F" if self.fortran_order else "C")


Arrays: TypeAlias = dict[str | None, Array]
"""By name. The one array of a .npy file has none."""


def source(paths: Paths, columns: Iterable[str] | None, storage_options: StorageOptions) -> Step:
    names = distinct_names("columns", columns)
    listed = list_files(paths, r"\.np[yz](\.|$)", storage_options)
    files, direct = storage.probe(listed, storage_options, _is_plain)
    layouts = in_threads(lambda number: _layout(files, number, names), range(len(files)))
    counts = [next(iter(arrays.values())).shape[0] for arrays in layouts]
    digest = listing(list(files), names)
    files.listed_as = ListedAs(names)
    is_plain = all(array.offset is not None for arrays in layouts for array in arrays.values())
    if direct and is_plain:
        in_threads(lambda number: _require_sound(files, number, layouts[number]), range(len(files)))
        return steps.indexed(_NAME, IndexedArrays(files, counts, layouts, names), len(files), digest)
    reader = StreamedArrays(files, names, layouts if is_plain else None)
    return steps.streamed(_NAME, reader, len(files), digest, sum(counts))


def _is_plain(head: bytes) -> bool:
    return head.startswith((_NPY, _ZIP))


class _Forward(io.RawIOBase):
    """A file object over a stream, which forgets what has been read."""

    def __init__(self, window: storage.Window) -> None:
        self._window = window
        self._position = 0

    def read(self, size: int = -1) -> bytes:
        data = self._window.read(self._position, size)
        self._position += len(data)
        self._window.release(self._position)
        return data

    def tell(self) -> int:
        return self._position


@contextlib.contextmanager
def _opened(
    files: Files, number: int, columns: list[str] | None, verify: bool = False
) -> Iterator[tuple[Arrays, list[Any]]]:
    """The arrays' headers, and a file object at the data of each. With `verify`, a damaged .npz raises at once."""
    file = files[number]
    with storage.open_file(file, files) as stored, contextlib.ExitStack() as stack:
        plain = _is_plain(stored.read(0, _HEADER_READ_BYTES))
        # Whoever wants only the headers must not make a remote file fetch its data ahead.
        small_reads = (stored.read(offset, _HEADER_READ_BYTES) for offset in range(0, file.size, _HEADER_READ_BYTES))
        window = storage.Window(small_reads if plain and not verify else compression.contents(stored, _is_plain), 0)
        head = window.read(0, len(_NPY))
        if not head.startswith(_ZIP):
            stream: Any = _Forward(window)
            yield {None: read_header(stream, file.name, 0 if plain else None, file.size if plain else None)}, [stream]
            return
        whole = Seekable(stored, file.size) if plain else io.BytesIO(b"".join(compression.contents(stored, _is_plain)))
        archive = stack.enter_context(zipfile.ZipFile(whole))
        members = _chosen_members(archive, file, columns)
        if verify:
            _verify_once(stored, archive, list(members.values()))
        arrays: Arrays = {}
        streams = []
        for name, member in members.items():
            start = None
            size = member.file_size
            with _naming(member):
                stream = stack.enter_context(archive.open(member))
                if plain and member.compress_type == zipfile.ZIP_STORED:
                    lengths = _LOCAL_HEADER.unpack(stored.read(member.header_offset, _LOCAL_HEADER.size))
                    start = member.header_offset + _LOCAL_HEADER.size + sum(lengths)
                    size = min(size, file.size - start)
                try:
                    array = read_header(stream, f"{name!r} in {file.name}", start, size)
                except InvalidArgument:
                    _verify(archive, member)  # a damaged header may ask for anything
                    raise
                if stream.tell() + array.shape[0] * array.row_bytes != member.file_size:
                    _verify(archive, member)  # a damaged shape may hide some rows, or all of them
            arrays[name] = array
            streams.append(stream)
        yield arrays, streams


@contextlib.contextmanager
def _naming(member: zipfile.ZipInfo) -> Iterator[None]:
    """Adds the member's name to any damage."""
    try:
        yield
    except Exception as error:
        if not _is_damage(error):
            raise
        raise DataLoss(f"its member {member.filename!r} is damaged: {error}") from None


def _chosen_members(archive: zipfile.ZipFile, file: File, columns: list[str] | None) -> dict[str, zipfile.ZipInfo]:
    """By the array's name. The archive's directory has no checksum, and damage to it must not make an array vanish."""
    members = {one.filename[:-4]: one for one in archive.infolist() if one.filename.endswith(".npy")}
    for member in archive.infolist():
        with _naming(member):
            if not 0 <= member.header_offset < _MAX_SIZE:
                raise ValueError("it lies outside the file")
            if _DIRECTORY_ENTRY in member.comment:
                raise ValueError("its entry in the directory reaches over the next one")
            is_passed_over = members.get(member.filename[:-4]) is not member
            if is_passed_over and not member.flag_bits & _ENCRYPTED:
                archive.open(member).close()  # compares the two copies of its name
    _check_columns(file, columns, list(members))
    chosen = {name: members[name] for name in columns or members}
    for name, member in chosen.items():
        if member.flag_bits & _ENCRYPTED:
            raise InvalidArgument(f"{name!r} in {file.name} is encrypted. Save it without a password")
    return chosen


def _verify(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
    """zipfile compares the checksum when it reaches the member's end."""
    with archive.open(member) as stream:
        while stream.read(_VERIFY_BYTES):
            pass


def _verify_once(stored: storage.StoredFile, archive: zipfile.ZipFile, members: list[zipfile.ZipInfo]) -> None:
    checksums = [(member.filename, member.CRC) for member in members]
    entry = index_cache.Entry(stored, f"{_NAME} verified {checksums!a}")
    if entry.load() is None:
        for member in members:
            with _naming(member):
                _verify(archive, member)
        entry.store(_NO_SPANS)


def _damage_of(stored: storage.StoredFile, files: Files, number: int, arrays: Arrays) -> str | None:
    """Why the rows of an indexed file cannot be trusted. After the first call, this costs one `fstat`."""
    names = [name for name in arrays if name is not None]
    if not names:  # a .npy file has no checksum
        return None
    key = files.identity(stored.file), index_cache.stamp_of(stored), *names
    if key not in _damage_found:
        try:
            with _opened(files, number, names, verify=True):
                _damage_found[key] = None
        except Exception as error:
            if not _is_damage(error):
                raise
            _damage_found[key] = f"{stored.file.name} cannot be read, because {error}"
    return _damage_found[key]


def _require_sound(files: Files, number: int, arrays: Arrays) -> None:
    with contextlib.closing(storage.LocalFile(files[number], files)) as local:
        damage = _damage_of(local, files, number, arrays)
    if damage is not None:
        raise DataLoss(f"{damage}. Restore the file, or leave it out")


def read_header(stream: IO[bytes], name: str, start: int | None, size: int | None) -> Array:
    """`start` is the stream's offset in its file, and `size` is its size. Damage raises ValueError."""
    major, _ = npy_format.read_magic(stream)
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    try:
        shape, fortran_order, dtype = read(stream)
    except _HEADER_DAMAGE as error:
        raise ValueError(f"its header cannot be parsed: {error!r:.200}") from None
    if major == 3 and dtype.names:  # the same as version 2, but in UTF-8
        dtype.names = tuple(field.encode("latin-1").decode() for field in dtype.names)
    if dtype.hasobject:
        raise InvalidArgument(f"{name} holds pickled objects, which are never loaded. Save numbers or strings")
    if not shape:
        raise InvalidArgument(f"{name} is a single value, and has no rows. In a .npz, leave it out with columns=")
    array = Array(dtype, shape, fortran_order, None if start is None else start + stream.tell())
    if array.row_bytes > record_format.MAX_RECORD_BYTES:
        raise InvalidArgument(f"{name} has rows of more than {record_format.MAX_RECORD_BYTES:,} bytes")
    needed = stream.tell() + shape[0] * array.row_bytes
    if min(shape) < 0 or max(*shape, needed) >= _MAX_SIZE or bool in map(type, shape) or dtype.subdtype:
        raise ValueError(f"no array has the shape {shape!r:.200} and the dtype {dtype!r:.200}")
    if size is not None and size < needed:
        raise ValueError(f"its shape {shape} needs {needed:,} bytes, and it ends at offset {size}")
    rows_of(array.rows_in(b"", 0))  # NumPy has limits of its own, as on the number of axes
    return array


def _check_columns(file: File, columns: list[str] | None, names: list[str]) -> None:
    for name in columns or ():
        if name not in names:
            advice = f"Choose columns= from {names!r:.1000}" if names else "Leave columns= out"
            raise InvalidArgument(f"{file.name} has no array or field named {name!r}. {advice}")


def _is_damage(error: Exception) -> bool:
    if isinstance(error, DataServiceError):
        return isinstance(error, DataLoss)
    # A Python may lack lzma, and bz2 has no error class of its own.
    of_lzma = isinstance(error, getattr(sys.modules.get("lzma"), "LZMAError", ()))
    return isinstance(error, _DAMAGE) or of_lzma or error.args == ("Invalid data stream",)


def _layout(files: Files, number: int, columns: list[str] | None) -> Arrays:
    file = files[number]
    if not file.size:
        raise DataLoss(f"{file.name} is empty, and so lacks NumPy's header. Write it again, or leave it out")
    try:
        with _opened(files, number, columns) as (arrays, _):
            lengths = {name: array.shape[0] for name, array in arrays.items()}
    except Exception as error:
        if not _is_damage(error):
            raise
        raise DataLoss(f"{file.name} is truncated, damaged or not a NumPy file ({error})") from None
    if None in arrays:
        _check_columns(file, columns, list(arrays[None].dtype.names or ()))
    if not lengths:
        raise InvalidArgument(f"{file.name} holds no arrays")
    if len(set(lengths.values())) > 1:
        raise InvalidArgument(f"the arrays of {file.name} differ in length: {lengths}. Choose some with columns=")
    return arrays


def rows_of(block: NDArray[Any], fields: Iterable[str] | None = None) -> Iterator[Any]:
    """The rows of a copy in native byte order. Those of a structured array are dicts."""
    if block.dtype.names is not None:
        names = list(fields or block.dtype.names)
        return _dicts(names, [block[name] for name in names])
    native = block.astype(block.dtype.newbyteorder("="), "C")
    if native.dtype.kind == "U" and native.nbytes and np.frombuffer(native, np.uint32).max() > sys.maxunicode:
        raise ValueError("a string is not Unicode")
    return iter(native)


def _dicts(names: Iterable[Any], blocks: list[NDArray[Any]]) -> Iterator[Any]:
    return (dict(zip(names, row, strict=True)) for row in zip(*map(rows_of, blocks), strict=True))


def _elements(arrays: Arrays, blocks: list[NDArray[Any]], columns: list[str] | None) -> Iterator[Any]:
    return rows_of(blocks[0], columns) if None in arrays else _dicts(arrays, blocks)


class IndexedArrays(CountedFiles):
    def __init__(self, files: Files, counts: list[int], layouts: list[Arrays], columns: list[str] | None) -> None:
        super().__init__(files, counts)
        self._layouts = layouts
        self._columns = columns

    def byte_ranges(self, positions: Positions) -> Iterator[ByteRanges]:
        numbers, rows, _ = routing.find(self.edges, positions)
        for number, places in routing.groups(numbers):
            for array in self._layouts[number].values():
                assert array.offset is not None
                starts = array.offset + rows[places] * array.row_bytes
                yield ByteRanges(number, starts, starts + array.row_bytes)

    def shard_ranges(self, shard: int) -> list[ByteRanges]:
        arrays = self._layouts[shard].values()
        starts = np.array([array.offset for array in arrays], np.int64)
        sizes = np.array([array.shape[0] * array.row_bytes for array in arrays], np.int64)
        return [ByteRanges(shard, starts, starts + sizes)]

    def read_file(self, number: int, rows: Positions) -> Iterator[Any]:
        with storage.open_file(self.files[number], self.files) as stored:
            # Another host's copy may be damaged, or the file may have become so since the dataset was built.
            damage = _damage_of(stored, self.files, number, self._layouts[number])
            if damage is not None:
                return (Failure(DataLoss(damage), "") for _ in rows)
            try:
                blocks = [_take(stored, array, rows) for array in self._layouts[number].values()]
            finally:  # a file that has shrunk makes the read fail
                if isinstance(stored, storage.LocalFile):
                    stored.check()
        try:
            return _elements(self._layouts[number], blocks, self._columns)
        except ValueError as error:
            if len(rows) == 1:
                return iter([Failure(DataLoss(f"{self.files[number].name}, row {rows[0]}: {error}"), "")])
        return (element for at in range(len(rows)) for element in self.read_file(number, rows[at : at + 1]))


def _take(stored: storage.StoredFile, array: Array, rows: Positions) -> NDArray[Any]:
    assert array.offset is not None
    size = array.row_bytes
    if array.fortran_order and size:  # a row is spread over the whole file
        assert isinstance(stored, storage.LocalFile)
        with open(stored.descriptor, "rb", closefd=False) as file:
            return np.asarray(np.memmap(file, array.dtype, "r", array.offset, array.shape, "F")[rows])
    if are_consecutive(rows):
        data = stored.read(array.offset + size * int(rows[0]), size * len(rows))
    elif isinstance(stored, storage.LocalFile):  # the caller checks the file once for all rows
        data = b"".join([stored.pread(stored.descriptor, size, array.offset + size * row) for row in rows.tolist()])
    else:
        data = b"".join([stored.read(array.offset + size * row, size) for row in rows.tolist()])
    return array.rows_in(data, len(rows))


class StreamedArrays:
    """Each file is a shard."""

    _layouts: list[Arrays] | None = None
    """None if any array is compressed."""

    def __init__(self, files: Files, columns: list[str] | None, layouts: list[Arrays] | None) -> None:
        self._files = files
        self._columns = columns
        self._layouts = layouts
        self.shards = len(files)

    @property
    def can_be_indexed(self) -> bool:
        """Whether each row of each array is one range of bytes."""
        if self._layouts is None:
            return False
        return not any(array.fortran_order for arrays in self._layouts for array in arrays.values())

    def indexed(self) -> IndexedArrays | None:
        if self._layouts is None or not self.can_be_indexed:
            return None
        counts = [next(iter(arrays.values())).shape[0] for arrays in self._layouts]
        return IndexedArrays(self._files, counts, self._layouts, self._columns)

    @property
    def files(self) -> Files:
        return self._files

    def path_of(self, shard: int) -> str:
        return self._files[shard].name

    def read(self, shard: int) -> Generator[Any, None, None]:
        row = 0
        try:
            with _opened(self._files, shard, self._columns, verify=True) as (arrays, streams):
                count = next(iter(arrays.values())).shape[0]
                step = elements_per_read(1, sum(array.row_bytes for array in arrays.values()))
                readers = [_blocks(*pair, step) for pair in zip(arrays.values(), streams, strict=True)]
                while row < count:
                    yield from _elements(arrays, list(map(next, readers)), self._columns)
                    row = min(row + step, count)
                for stream in streams:
                    stream.read(1)  # a stream's checksum is at its end
        except Exception as error:
            if not _is_damage(error):
                raise
            yield Failure(DataLoss(f"{self.path_of(shard)}, from row {row} on: it is unreadable ({error})"), "")


def _blocks(array: Array, stream: IO[bytes], step: int) -> Iterator[NDArray[Any]]:
    def take(count: int) -> NDArray[Any]:
        data = stream.read(count * array.row_bytes)
        if len(data) < count * array.row_bytes:
            raise DataLoss("the data ends early, so the file is truncated or damaged")
        return array.rows_in(data, count)

    whole = take(array.shape[0]) if array.fortran_order else None
    for start in range(0, array.shape[0], step):
        yield take(min(step, array.shape[0] - start)) if whole is None else whole[start : start + step]
