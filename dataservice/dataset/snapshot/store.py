"""The folder of one snapshot, which any number of processes read and fill at once."""

import contextlib
import errno
import fcntl
import functools
import json
import logging
import os
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dataservice import atomic_file
from dataservice._native.memory import Buffer
from dataservice.dataset.snapshot import dependencies
from dataservice.dataset.snapshot.leaves import Leaves
from dataservice.dataset.snapshot.split_file import FORMAT, SplitFile, SplitWriter, newer_format
from dataservice.errors import DataLoss, DataServiceError, FailedPrecondition, ResourceExhausted

logger = logging.getLogger("dataservice")

MANIFEST = "snapshot.json"
ELEMENTS = "elements"
"""The stream that holds the snapshot's elements."""

PATIENCE_SECONDS = 30.0

_SPLITS_IN_FOLDER = 4096
_CLAIM = ".claim"
_TEMPORARY = (atomic_file.DRAFT_SUFFIX, _CLAIM)
_ABANDONED_SECONDS = 3600
_LARGEST_READ = 1 << 30  # macOS refuses a read of 2 GiB


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def with_checksum(content: dict[str, Any]) -> bytes:
    content = {"format": FORMAT, **content}
    return json.dumps({**content, "crc": _checksum(content)}, indent=1).encode()


def read_checked(path: str) -> dict[str, Any]:
    with open(path, "rb") as file:
        text = file.read()
    try:
        content: dict[str, Any] = json.loads(text)
        if content["format"] > FORMAT:
            raise newer_format(path, content["format"])
        if content.pop("crc") == _checksum(content):
            return content
    except (LookupError, RecursionError, TypeError, ValueError):
        pass
    raise DataLoss(f"{path} is damaged. Run the pipeline that wrote it again")


def _read_at(descriptor: int, size: int, offset: int) -> memoryview:
    data = memoryview(Buffer.allocate(size))
    done = 0
    while done < size and (count := os.preadv(descriptor, [data[done : done + _LARGEST_READ]], offset + done)):
        done += count
    return data[:done]


class Store:
    """Travels to the executors as a step's code. `folder` is the key's own."""

    def __init__(self, folder: str, key: str, leaves: Leaves) -> None:
        self.folder = folder
        self.key = key
        self.leaves = leaves
        self.manifest = b""
        self.declared = np.empty(0, np.uint8)
        """The declared record of its dependencies, if the folder had none. As an array, a host holds it once."""
        self.data_folders: list[str] = []
        self._recorder: dependencies.Recorder | None = None
        self._described = False
        self._longest_claim = 0.0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_recorder": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A dataset that is stored in a journal may lack the newer attributes."""
        vars(self).update(vars(Store("", "", state["leaves"])) | state)

    def recording(self) -> contextlib.AbstractContextManager[None]:
        """Notes the files that user code reads meanwhile. The next commit stores the notes."""
        self._recorder = self._recorder or dependencies.Recorder(self.folder, self.data_folders)
        return self._recorder.watching()

    def _name(self, stream: str, split: int) -> str:
        return f"{self.key}/{stream}/{split}"

    def path(self, stream: str, split: int) -> str:
        return f"{self.folder}/{stream}/{split // _SPLITS_IN_FOLDER}/{split}.split"

    def progress(self) -> int:
        """A number that changes whenever a split of elements is stored."""
        with contextlib.suppress(OSError), os.scandir(os.path.join(self.folder, ELEMENTS)) as folders:
            return max((folder.stat().st_mtime_ns for folder in folders), default=0)
        return 0

    def has(self, stream: str, split: int) -> bool:
        return os.path.exists(self.path(stream, split))

    @contextlib.contextmanager
    def open(self, stream: str, split: int) -> Iterator[SplitFile | None]:
        """None if it is not stored."""
        path = self.path(stream, split)
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except (FileNotFoundError, NotADirectoryError):
            descriptor = -1
        if descriptor < 0:
            yield None
            return
        try:
            if self.manifest and not self._described:
                with contextlib.suppress(OSError):  # a read-only folder still serves
                    self.describe()
                self._described = True
            read = functools.partial(_read_at, descriptor)
            size = os.fstat(descriptor).st_size
            yield SplitFile(read, size, path, self._name(stream, split), self.leaves)
        finally:
            os.close(descriptor)

    def encode(self, stream: str, split: int, writer: SplitWriter, skips: Sequence[Any] = ()) -> list[bytes]:
        return writer.chunks(self._name(stream, split), skips)

    def commit(self, stream: str, split: int, chunks: list[bytes], replace: bool = False) -> None:
        """Unless `replace`, the first writer wins, so that nobody sees a split change."""
        try:
            self.describe()
            if self._recorder is not None:
                self._recorder.flush()
            _write(self.path(stream, split), chunks, replace)
        except OSError as error:
            raise self._unwritable(error) from None

    def describe(self) -> None:
        path = os.path.join(self.folder, MANIFEST)
        if not (self._described and os.path.exists(path)):
            declared = os.path.join(self.folder, dependencies.FOLDER, dependencies.DECLARED)
            if len(self.declared) and not os.path.exists(declared):
                _write(declared, [self.declared.tobytes()], replace=False)
            try:
                read_checked(path)
            except (OSError, DataLoss):
                _write(path, [self.manifest], replace=True)
            self._described = True

    def note(self, name: str, content: dict[str, Any]) -> None:
        """Keeps what can be found out again, if the folder allows."""
        with contextlib.suppress(OSError):
            _write(os.path.join(self.folder, name), [with_checksum(content)], replace=True)

    def discard(self, stream: str, split: int, damage: DataLoss) -> None:
        try:
            os.unlink(self.path(stream, split))
        except FileNotFoundError:
            pass
        except OSError as error:
            raise DataLoss(f"{damage}. It cannot be replaced: {error.strerror}") from None
        logger.warning("%s. It is computed again", damage)

    def _unwritable(self, error: OSError) -> DataServiceError:
        if error.errno == errno.EFBIG:
            return ResourceExhausted(
                f"the snapshot cannot be written to {self.folder}: {error.strerror}. "
                "Raise the file size limit (ulimit -f), or use smaller splits (with_options(split_size=...))"
            )
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return (ResourceExhausted if full else FailedPrecondition)(
            f"the snapshot cannot be written to {self.folder}: {error.strerror}. "
            f"{'Make room there' if full else 'Make that folder writable'} and run again, which keeps what is "
            "stored, or give another path"
        )

    @contextlib.contextmanager
    def claim(self, stream: str, split: int, waited: float) -> Iterator[bool]:
        """Whether to compute it now. A claim only saves work. It dies with its process, and in time is ignored."""
        path = self.path(stream, split) + _CLAIM
        descriptor = -1
        taken = False
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            taken = True
        except OSError:
            pass  # this file system has no locks, or the commit will say what is wrong
        mine = not taken or waited > max(PATIENCE_SECONDS, 4 * self._longest_claim)
        began = time.monotonic()
        try:
            yield mine
        finally:
            self._longest_claim = max(self._longest_claim, time.monotonic() - began)
            if mine:
                with contextlib.suppress(OSError):
                    os.unlink(path)
            if descriptor >= 0:
                os.close(descriptor)

    def sweep(self) -> None:
        """Removes what killed writers left."""
        for folder, _, names in os.walk(self.folder):
            for path in (os.path.join(folder, name) for name in names if name.endswith(_TEMPORARY)):
                with contextlib.suppress(OSError):
                    if time.time() - os.stat(path).st_mtime > _ABANDONED_SECONDS:
                        os.unlink(path)


def waits() -> Iterator[float]:
    """Yields the seconds waited so far, with a pause between one and the next."""
    began = time.monotonic()
    while True:
        yield (waited := time.monotonic() - began)
        time.sleep(min(0.002 + waited / 16, 0.1))


def _write(path: str, chunks: list[bytes], replace: bool) -> None:
    """Not synced, which would hold up every split. What a power cut tears fails its checksum."""
    os.makedirs(os.path.dirname(path), exist_ok=True)
    with atomic_file.writing(path, overwrite=replace) as file:
        file.writelines(chunks)
