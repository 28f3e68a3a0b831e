"""Reads the bytes of a listed file, and raises if it is no longer the file that was listed."""

import contextlib
import os
import socket
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from dataservice.dataset.primitives import file_reads
from dataservice.errors import DataLoss, FailedPrecondition
from dataservice.sources import compression
from dataservice.sources.cache.cached_file import CachedFile
from dataservice.sources.files import Files
from dataservice.sources.paths import inode_of
from dataservice.sources.progress import Progress
from dataservice.sources.seekable import Bytes as Bytes
from dataservice.sources.source_file import File, in_threads

_END_BYTES = 4096
_LONG_START_BYTES = 2 << 20


class LocalFile:
    chunk_bytes = 1 << 20

    def __init__(self, file: File, files: Files) -> None:
        self.file = file
        self._files = files
        self.pread = file_reads.counted_pread if file_reads.active() else os.pread
        file_reads.counted_paths.add(file.path)
        try:
            self.descriptor = os.open(file.path, os.O_RDONLY)
        except FileNotFoundError:
            raise FailedPrecondition(
                f"{file.path} does not exist on {socket.gethostname()}. It was there when the dataset was built on "
                f"{files.host}, and every worker needs it at that path"
            ) from None

    def read(self, offset: int, size: int) -> bytes:
        data = file_reads.counted_pread(self.descriptor, max(0, min(size, self.file.size - offset)), offset)
        self.check()
        return data

    def expect(self, start: int, stop: int) -> None:
        """The kernel reads ahead by itself."""

    def check(self) -> None:
        """Vouches for what has been read so far."""
        file = self.file
        status = os.fstat(self.descriptor)
        if status.st_size != file.size:
            raise file.changed(f"it had {file.size:,} bytes, and now has {status.st_size:,}")
        if status.st_mtime_ns == file.version:
            return
        # Another host may have a copy of its own, with a time of its own.
        is_copy = inode_of(status) != file.inode and socket.gethostname() != self._files.host
        if is_copy and file.path not in self._files.copies:
            if file.ends and file.ends != self.ends():
                raise file.changed(f"the copy on {socket.gethostname()} has other contents")
            self._files.copies[file.path] = status.st_mtime_ns
        if not is_copy or self._files.copies[file.path] != status.st_mtime_ns:
            raise file.changed("it has been written to")

    def ends(self) -> int:
        offsets = (0, max(0, self.file.size - _END_BYTES))
        return zlib.crc32(b"".join(self.pread(self.descriptor, _END_BYTES, offset) for offset in offsets)) + 1

    def close(self) -> None:
        file_reads.counted_paths.discard(self.file.path)
        os.close(self.descriptor)


StoredFile = LocalFile | CachedFile


def open_file(file: File, files: Files) -> "contextlib.closing[StoredFile]":
    return contextlib.closing(CachedFile(file, files) if file.remote else LocalFile(file, files))


class Unannounced:
    """An open file of which only the start will be read. The first `ahead` bytes of it are fetched ahead.

    A reader that goes on far beyond them, as for a large first record, gets as much fetched ahead as it has read.
    """

    def __init__(self, stored: StoredFile, ahead: int = 0) -> None:
        self.file = stored.file
        self.chunk_bytes = 256 << 10
        self._stored = stored
        self._reached = 0
        self._announced = max(ahead, _LONG_START_BYTES)
        if ahead:
            stored.expect(0, ahead)

    def read(self, offset: int, size: int) -> bytes:
        if offset == self._reached:
            self._reached += size
            if offset >= self._announced:
                self._announced = 2 * offset
                self._stored.expect(offset, self._announced)
        return self._stored.read(offset, size)

    def expect(self, start: int, stop: int) -> None:
        pass


def probe(listed: list[File], storage_options: Any, is_plain: Callable[[bytes], bool]) -> tuple[Files, bool]:
    """The files, and whether they are all local and not compressed."""
    files = Files(listed, storage_options)

    def look(file: File) -> tuple[File, bool]:
        if file.remote:
            return file, False
        with contextlib.closing(LocalFile(file, files)) as local:
            head = local.read(0, compression.HEAD_BYTES)
            return file._replace(ends=local.ends()), is_plain(head) or compression.recognise(head) is None

    with Progress("looking at", "files", len(listed)) as progress:
        looks = in_threads(look, listed, progress)
    return Files([file for file, _ in looks], storage_options), all(direct for _, direct in looks)


class Window:
    """Reads by offset from a stream of chunks, of which it keeps at most `reach` bytes behind a read.

    If the stream is damaged, all that came before can be read, and a read that starts after that raises.
    """

    def __init__(self, chunks: Iterator[bytes], reach: int) -> None:
        self._chunks = chunks
        self._reach = reach
        self._buffer = bytearray()
        self._start = 0
        self._floor = 0
        self.damage: DataLoss | None = None

    def read(self, offset: int, size: int) -> bytes:
        if offset < self._start:
            raise DataLoss(f"a damaged stretch is longer than {self._reach:,} bytes")
        self.release(offset - self._reach)
        while self._start + len(self._buffer) < offset + size and self._extend():
            self.release(self._floor)
        data = bytes(memoryview(self._buffer)[offset - self._start : offset - self._start + size])
        if size and not data and self.damage:
            raise self.damage
        return data

    def _extend(self) -> bool:
        try:
            chunk = next(self._chunks, None)
        except DataLoss as error:
            self.damage = error
            chunk = None
        self._buffer += chunk or b""
        return chunk is not None

    def release(self, offset: int) -> None:
        """Promises that nothing before it will be read again."""
        self._floor = max(self._floor, offset)
        passed = min(self._floor - self._start, len(self._buffer))
        del self._buffer[:passed]
        self._start += passed
