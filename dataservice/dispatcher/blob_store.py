"""The blobs of the registered datasets: in memory, with a copy in the work directory if there is one."""

import asyncio
import contextlib
import os
import resource
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from dataservice import linux
from dataservice._protos import types_pb2
from dataservice.dispatcher import disk
from dataservice.dispatcher.blob_folder import BlobFolder
from dataservice.errors import NotFound, ResourceExhausted
from dataservice.wire.blobs import BlobFile

MAX_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * 3 // 4
MAX_BLOBS = 65_536

_UNCLAIMED_SECONDS = 600.0  # for the rest of a dataset's blobs to arrive


class BlobStore:
    def __init__(
        self, clock: Callable[[], float], folder: BlobFolder | None = None, max_bytes: int = MAX_BYTES
    ) -> None:
        self._clock = clock
        self._folder = folder
        self._max_bytes = max_bytes
        self._files: dict[str, BlobFile] = {}
        if folder is not None:
            self._files = folder.loaded
            folder.loaded = {}
        self._sizes = {digest: os.fstat(file.descriptor).st_size for digest, file in self._files.items()}
        self._arriving: list[int] = []
        self._unclaimed: dict[str, float] = {}
        self._saved = set(self._files)
        self._journaled = set(self._files)
        """Those that a restart from the journal might need."""
        self._saving: dict[str, asyncio.Future[None]] = {}
        self._disk = ThreadPoolExecutor(1, "blobs")  # one thread, so that a removal never overtakes a save

    @contextlib.contextmanager
    def room_for(self, blob: types_pb2.Blob) -> Iterator[None]:
        """Holds the announced size during an upload, so that one which cannot fit is refused before it begins."""
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]  # each blob takes one, and so do connections
        most = MAX_BLOBS if descriptors == resource.RLIM_INFINITY else min(MAX_BLOBS, descriptors // 2)
        if len(self._files) + len(self._arriving) >= most:
            raise ResourceExhausted(f"the dispatcher keeps at most {most:,} arrays of datasets. Use fewer, larger ones")
        if (held := sum(self._sizes.values()) + sum(self._arriving)) + blob.size > self._max_bytes:
            raise ResourceExhausted(
                f"the dispatcher has no room for an array of {blob.size:,} bytes: it holds {held:,}, and "
                f"--max-blob-bytes is {self._max_bytes:,}. Read the data from files, or pass a read-only np.memmap"
            )
        self._arriving.append(blob.size)
        try:
            yield
        finally:
            self._arriving.remove(blob.size)

    def add(self, digest: str, file: BlobFile) -> None:
        self._files.setdefault(digest, file)
        self._sizes[digest] = os.fstat(file.descriptor).st_size
        self._unclaimed[digest] = self._clock() + _UNCLAIMED_SECONDS

    async def save(self, digests: list[str]) -> None:
        """Puts those of the blobs that it has on disk. One that does not fit stays in memory for the next try."""
        if self._folder is None:
            return
        for digest in digests:
            if digest in self._files and digest not in self._saved:
                if digest not in self._saving:
                    self._saving[digest] = asyncio.ensure_future(self._save(self._folder, digest))
                await asyncio.shield(self._saving[digest])  # a caller that gives up will be back

    async def _save(self, folder: BlobFolder, digest: str) -> None:
        try:
            await asyncio.wrap_future(self._disk.submit(folder.save, digest, self.get(digest)))
            self._saved.add(digest)
        except OSError as error:
            raise disk.unwritable(folder.path.parent, error) from None
        finally:
            del self._saving[digest]
            self._unclaimed[digest] = self._clock() + _UNCLAIMED_SECONDS

    def get(self, digest: str) -> BlobFile:
        if digest not in self._files:
            raise NotFound(f"the dispatcher has no blob {digest!r}")
        return self._files[digest]

    def missing(self, dataset: types_pb2.DatasetDef) -> list[str]:
        kept = self._files if self._folder is None else self._saved
        return list({blob.digest for blob in dataset.blobs if blob.digest not in kept})

    def claim(self, dataset: types_pb2.DatasetDef) -> None:
        for blob in dataset.blobs:
            self._unclaimed.pop(blob.digest, None)
            self._journaled.add(blob.digest)

    def with_local_paths(self, dataset: types_pb2.DatasetDef) -> types_pb2.DatasetDef:
        located = types_pb2.DatasetDef()
        located.CopyFrom(dataset)
        for blob in located.blobs:
            blob.local_path = linux.path_of(self.get(blob.digest).descriptor)
        return located

    def collect(self, datasets: Iterable[types_pb2.DatasetDef], journal_caught_up: bool) -> None:
        """The blobs of a dropped dataset stay until its drop is on disk."""
        now = self._clock()
        self._unclaimed = {digest: until for digest, until in self._unclaimed.items() if until > now}
        if journal_caught_up:
            self._journaled = {blob.digest for dataset in datasets for blob in dataset.blobs}
        for digest in self._files.keys() - self._journaled - self._unclaimed.keys() - self._saving.keys():
            del self._files[digest], self._sizes[digest]
            self._saved.discard(digest)
            if self._folder is not None:
                self._disk.submit(self._folder.remove, digest)  # if that fails, the next start removes it

    def close(self) -> None:
        self._disk.shutdown()
