"""The encoded audio or video that a call was given, as bytes or as a path."""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from dataservice.errors import DataLoss, InvalidArgument

MediaInput: TypeAlias = bytes | bytearray | memoryview | str | os.PathLike[str]


class MediaFile(NamedTuple):
    name: str
    """For messages."""
    size: int
    read: Callable[[int, int], bytes]
    """Takes an offset and a size. Gives fewer bytes only at the end."""

    def damaged(self, how: str) -> DataLoss:
        return DataLoss(f"{self.name} is damaged: {how}")

    def truncated(self, how: str) -> DataLoss:
        return DataLoss(f"{self.name} is truncated: {how}")


def bytes_or_path(data: MediaInput) -> bytes | str:
    """Checks the argument. A path is that of a regular file, so reading it cannot block for ever."""
    if isinstance(data, bytes | bytearray | memoryview):
        return bytes(data)
    if not isinstance(data, str | os.PathLike):
        raise TypeError(f"data must be encoded bytes or a path, not {type(data).__name__}")
    path = os.fsdecode(data)
    if "://" in path and not os.path.exists(path):
        raise InvalidArgument('data must be bytes or a local path. Read URLs with Dataset.from_files, and pass "data"')
    if not stat.S_ISREG(os.stat(path).st_mode):
        raise InvalidArgument(f"{path} is not a regular file")
    return path


def in_memory(data: bytes) -> MediaFile:
    return MediaFile(f"the file of {len(data):,} bytes", len(data), lambda offset, size: data[offset : offset + size])


@contextlib.contextmanager
def opened(source: bytes | str) -> Iterator[MediaFile]:
    if isinstance(source, bytes):
        yield in_memory(source)
        return
    with open(source, "rb", buffering=0) as file:
        descriptor = file.fileno()
        yield MediaFile(source, os.fstat(descriptor).st_size, lambda offset, size: os.pread(descriptor, size, offset))
