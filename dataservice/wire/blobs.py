"""Holds a blob in a memory file, which the processes of one host share."""

import hashlib
import os
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from dataservice import linux
from dataservice._protos import types_pb2
from dataservice.errors import DataLoss

_CHUNK_BYTES = 1 << 20


class BlobFile:
    """Closes its descriptor when the last reference to it dies."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def of_neighbour(cls, blob: types_pb2.Blob) -> "BlobFile | None":
        """The dispatcher's own file, if it is on this host."""
        descriptor = linux.open_memory_file(blob.local_path, _name(blob))
        return None if descriptor is None else cls(descriptor)

    def chunks(self) -> Iterator[bytes]:
        offset = 0
        while data := os.pread(self.descriptor, _CHUNK_BYTES, offset):
            yield data
            offset += len(data)


class StoredBlob(NamedTuple):
    """A blob to be uploaded from its file."""

    file: BlobFile
    size: int

    def chunks(self) -> Iterator[bytes]:
        return self.file.chunks()


class BlobWriter:
    def __init__(self, blob: types_pb2.Blob) -> None:
        linux.check_file_size(blob.size, "an array of the dataset, or its pickled code,")
        self._blob = blob
        self._size = 0
        self._digest = hashlib.sha256()
        self._file = BlobFile(linux.memory_file(_name(blob)))

    def write(self, data: bytes) -> None:
        self._size += len(data)
        if self._size > self._blob.size:
            raise DataLoss(f"a blob is longer than the {self._blob.size} bytes that were announced")
        self._digest.update(data)
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._file.descriptor, rest) :]

    def finish(self) -> BlobFile:
        if (self._size, self._digest.hexdigest()) != (self._blob.size, self._blob.digest):
            raise DataLoss("an array of the dataset changed between distribute() and its upload, or arrived damaged")
        linux.freeze(self._file.descriptor)
        return self._file


def _name(blob: types_pb2.Blob) -> str:
    return f"dataservice-blob-{blob.digest[:64]}"
