"""Keeps the offsets of a file's records on disk. Whatever is wrong with an entry, it counts as absent."""

import contextlib
import hashlib
import os
import re
import struct
import time
import zlib
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from dataservice import atomic_file
from dataservice._native.memory import Buffer
from dataservice.sources.cache import location
from dataservice.sources.storage import LocalFile, StoredFile
from dataservice.sources.warn_once import warn_once

VERSION = 1
MAX_BYTES = 4 << 30
MAX_MAPPED = 16_384
"""How many indexes a reader keeps open. Each is a mapping, of which a process may have about 65,000."""
SPARED_SECONDS = 24 * 3600
"""Or a dataset whose indexes pass the bound would evict them itself, and each executor would scan its files again."""

Spans: TypeAlias = NDArray[np.int64]
"""A row for each record: its start, its stop, and its line in a text."""

_MAGIC = b"DSINDEX\0"
_HEADER = struct.Struct("<8sII5q")  # magic, version, checksum, count, and the four numbers of the stamp
_ROW = np.dtype(("<i8", 3))
_OWN_NAME = re.compile(r"[0-9a-f]{32}(\.draft)?")
_DISK_BLOCK = 4096

_stored_since_trim: dict[str, int] = {}


def folder() -> str:
    return os.path.join(location.root(), "index")


def checksum(spans: Spans) -> int:
    return zlib.crc32(np.ascontiguousarray(spans, "<i8").data)


def stamp_of(stored: StoredFile) -> tuple[int, int, int, int]:
    """Changes whenever the file is written to."""
    if not isinstance(stored, LocalFile):
        return stored.file.size, stored.file.version, 0, 0
    status = os.fstat(stored.descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, stored.file.ends


class Entry:
    """The index of one file under one way of cutting it."""

    def __init__(self, stored: StoredFile, cutting: str, identity: str = "") -> None:
        """`identity` names the version of a remote file more exactly than its name does."""
        place = (identity or stored.file.name) if stored.file.remote else os.path.realpath(stored.file.path)
        key = os.fsencode(f"{VERSION}\0{cutting}\0{place}")
        self._path = os.path.join(folder(), hashlib.sha256(key).hexdigest()[:32])
        self._stamp = stamp_of(stored)

    def load(self) -> Spans | None:
        """Mapped, so that a host holds it once."""
        with contextlib.suppress(OSError, struct.error), open(self._path, "rb") as file:
            magic, version, expected, count, *stamp = _HEADER.unpack(file.read(_HEADER.size))
            size = _HEADER.size + count * _ROW.itemsize
            if (magic, version, *stamp, size) == (_MAGIC, VERSION, *self._stamp, os.fstat(file.fileno()).st_size):
                memory = memoryview(Buffer.map(file.fileno(), 0, size, copy_on_write=True))
                spans = np.frombuffer(memory, "<i8", offset=_HEADER.size).reshape(count, 3)
                if checksum(spans) == expected:
                    with contextlib.suppress(OSError):  # a cache may be read-only
                        os.utime(file.fileno())
                    return spans
        return None

    def store(self, spans: Spans) -> None:
        directory = os.path.dirname(self._path)
        try:
            os.makedirs(directory, exist_ok=True)
            with atomic_file.writing(self._path, mode=0o600) as file:
                file.write(_HEADER.pack(_MAGIC, VERSION, checksum(spans), len(spans), *self._stamp))
                file.write(np.ascontiguousarray(spans, "<i8").data)
        except OSError as error:
            _warn_unwritable(directory, error.strerror)
            return
        # Listing the folder for each of 100,000 files would take longer than indexing them.
        stored = _stored_since_trim.get(directory, MAX_BYTES) + spans.nbytes + _DISK_BLOCK
        due = stored >= MAX_BYTES // 16
        _stored_since_trim[directory] = 0 if due else stored
        if due:
            _trim(directory)


def _trim(directory: str) -> None:
    """Removes the least recently used entries. A process that has one mapped keeps it."""
    entries = []
    with contextlib.suppress(OSError), os.scandir(directory) as found:
        for entry in found:
            with contextlib.suppress(OSError):  # other processes trim too
                if _OWN_NAME.fullmatch(entry.name):
                    status = entry.stat(follow_symlinks=False)
                    entries.append((status.st_mtime, max(status.st_size, _DISK_BLOCK), entry.path))
    excess = sum(size for _, size, _ in entries) - MAX_BYTES
    spared_from = time.time() - SPARED_SECONDS
    for used_at, size, path in sorted(entries):
        if excess <= 0 or used_at >= spared_from:
            return
        with contextlib.suppress(OSError):
            os.unlink(path)
        excess -= size


def _warn_unwritable(directory: str, reason: str | None) -> None:
    warn_once(
        f"indexes cannot be kept in {directory} ({reason}), so each process builds its own. "
        "Set DATASERVICE_CACHE to another folder"
    )
