"""The ways to read a file's bytes that the formats rely on, wherever the file is stored."""

import io
import os
from typing import Protocol

from dataservice.sources.source_file import File


class Bytes(Protocol):
    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` only at the end."""
        ...


class Stored(Bytes, Protocol):
    """An open file of a source."""

    file: File
    chunk_bytes: int

    def expect(self, start: int, stop: int) -> None:
        """Announces that these bytes will be read in order. A remote file then fetches them ahead, and keeps them."""


class InMemory:
    def __init__(self, data: bytes) -> None:
        self._data = data

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class Seekable(io.RawIOBase):
    """A file object, for libraries that want one."""

    def __init__(self, data: Bytes, size: int, position: int = 0) -> None:
        self._data = data
        self._size = size
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._data.read(self._position, self._size if size < 0 else size)
        self._position += len(data)
        return data
