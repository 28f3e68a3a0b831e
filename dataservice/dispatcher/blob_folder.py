"""The copies of the blobs in a work directory, each named by its hash. Every method waits for the disk."""

import os
import re
from pathlib import Path

from dataservice import atomic_file
from dataservice._protos import types_pb2
from dataservice.dispatcher import disk
from dataservice.dispatcher.journal_format import ADVICE
from dataservice.errors import DataLoss
from dataservice.wire.blobs import BlobFile, BlobWriter

_OURS = re.compile(f"[0-9a-f]{{64}}({re.escape(atomic_file.DRAFT_SUFFIX)})?")
_CHUNK_BYTES = 1 << 20


class BlobFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.loaded: dict[str, BlobFile] = {}
        """What `read` found, until the store takes it."""

    def read(self, digests: set[str]) -> None:
        """Copies the blobs into memory files, which the workers of this host can map. Changes nothing on disk."""
        for digest in digests:
            path = self.path / digest
            try:
                with path.open("rb") as file:
                    writer = BlobWriter(types_pb2.Blob(digest=digest, size=os.fstat(file.fileno()).st_size))
                    while data := file.read(_CHUNK_BYTES):
                        writer.write(data)
                self.loaded[digest] = writer.finish()
            except FileNotFoundError:
                raise DataLoss(f"the blob {path} of a registered dataset is missing. {ADVICE}") from None
            except DataLoss:
                raise DataLoss(f"the blob {path} is damaged: it does not match its hash. {ADVICE}") from None

    def recover(self) -> None:
        """Removes the blobs that `read` was not asked for."""
        disk.make_directory(self.path)
        for name in os.listdir(self.path):
            if _OURS.fullmatch(name) and name not in self.loaded:
                self.remove(name)

    def save(self, digest: str, file: BlobFile) -> None:
        disk.replace(self.path / digest, file.chunks(), os.fstat(file.descriptor).st_size)
        disk.sync(self.path)

    def remove(self, digest: str) -> None:
        (self.path / digest).unlink(missing_ok=True)
