"""The blobs of the registered datasets."""

from collections.abc import Callable, Iterable

from dataservice import linux
from dataservice._protos import types_pb2
from dataservice.errors import NotFound
from dataservice.wire.blobs import BlobFile

_UNCLAIMED_SECONDS = 600.0  # for the rest of a dataset's blobs to arrive


class BlobStore:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._files: dict[str, BlobFile] = {}
        self._unclaimed: dict[str, float] = {}

    def add(self, digest: str, file: BlobFile) -> None:
        self._files.setdefault(digest, file)
        self._unclaimed[digest] = self._clock() + _UNCLAIMED_SECONDS

    def get(self, digest: str) -> BlobFile:
        if digest not in self._files:
            raise NotFound(f"the dispatcher has no blob {digest!r}")
        return self._files[digest]

    def missing(self, dataset: types_pb2.DatasetDef) -> list[str]:
        return list({blob.digest for blob in dataset.blobs} - self._files.keys())

    def claim(self, dataset: types_pb2.DatasetDef) -> None:
        for blob in dataset.blobs:
            self._unclaimed.pop(blob.digest, None)

    def with_local_paths(self, dataset: types_pb2.DatasetDef) -> types_pb2.DatasetDef:
        located = types_pb2.DatasetDef()
        located.CopyFrom(dataset)
        for blob in located.blobs:
            blob.local_path = linux.path_of(self.get(blob.digest).descriptor)
        return located

    def collect(self, datasets: Iterable[types_pb2.DatasetDef]) -> None:
        now = self._clock()
        self._unclaimed = {digest: until for digest, until in self._unclaimed.items() if until > now}
        used = {blob.digest for dataset in datasets for blob in dataset.blobs}
        for digest in self._files.keys() - used - self._unclaimed.keys():
            del self._files[digest]
