"""Notes which files user code reads, through Python's audit hook, so that work can be checked for staleness later."""

import contextlib
import os
import stat
import sys
import threading
import urllib.parse
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from dataservice import linux

SQLITE_LOG = "-wal"

_LISTING_EVENTS = frozenset({"os.listdir", "os.scandir"})
_FILE_EVENTS = _LISTING_EVENTS | {"open", "sqlite3.connect"}
_PROCESS_EVENTS = frozenset({"subprocess.Popen", "os.system", "os.fork", "os.posix_spawn", "socket.connect"})
_EVENTS = _FILE_EVENTS | _PROCESS_EVENTS | {"mmap.__new__"}

_active: tuple["FileReads", ...] = ()
_changing = threading.Lock()
_is_hooked = False


class Stamp(NamedTuple):
    """What shows that a file or a folder has changed, without reading it."""

    size: int
    modified_ns: int
    changed_ns: int
    inode: int


def stamp_of(path: str | int) -> Stamp | None:
    """None unless it is a regular file or a folder."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return None
    return Stamp(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


class FileReads:
    """Subclasses hear of what any thread of this process does while `watching`. Their methods must open no file."""

    reruns_setup = False
    """Whether `setup` must run under its watch, even if another pipeline in this process has run it."""

    readable_bytes = 0
    """The most that the latest watch can have read from the files that it is known to have had open."""
    has_unseen_reads = False
    """Whether the latest watch read more than that, as native code does when it opens a file by itself."""

    def on_read(self, path: str, stamp: Stamp | None, caller: FrameType) -> None:
        """Before a file is opened for reading, or a folder is listed."""

    def on_write(self, path: str) -> None:
        """Before a file is opened to be written."""

    def on_map(self, descriptor: int) -> None:
        """Before a file is mapped into memory."""

    def on_leaving_process(self) -> None:
        """Before another process is started, or a connection is made."""

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        global _active, _is_hooked
        self.readable_bytes = 0
        before = linux.bytes_read()
        with _changing:
            if not _is_hooked:  # a hook cannot be removed
                sys.addaudithook(_hook)
                _is_hooked = True
            _active = (*_active, self)
        try:
            yield
        finally:
            with _changing:
                index = _active.index(self)
                _active = _active[:index] + _active[index + 1 :]
            after = linux.bytes_read()
            self.has_unseen_reads = before is None or after is None or after[0] - before[1] > self.readable_bytes


def active() -> tuple[FileReads, ...]:
    return _active


counted_paths: set[str] = set()
"""The files that a source has open. It reads them with `counted_pread`, so their whole size need not be allowed for."""


def counted_pread(descriptor: int, size: int, offset: int) -> bytes:
    data = os.pread(descriptor, size, offset)
    for watcher in _active:
        watcher.readable_bytes += len(data)
    return data


def _hook(event: str, arguments: tuple[Any, ...]) -> None:
    if not _active or event not in _EVENTS:
        return
    if event in _PROCESS_EVENTS:
        for watcher in _active:
            watcher.on_leaving_process()
        return
    if event == "mmap.__new__":
        for watcher in _active:
            watcher.on_map(arguments[0])
        return
    target = "." if arguments[0] is None else arguments[0]
    if not isinstance(target, (str, bytes, os.PathLike)):  # a descriptor
        return
    path = os.fsdecode(target)
    if event == "open" and _replaces_or_extends(arguments[2]):
        for watcher in _active:
            watcher.on_write(path)
        return
    for read in _database_files(path) if event == "sqlite3.connect" else [path]:
        stamp = stamp_of(read)
        for watcher in _active:
            if stamp is not None and event not in _LISTING_EVENTS and read not in counted_paths:
                watcher.readable_bytes += stamp.size
            watcher.on_read(read, stamp, sys._getframe(1))


def _database_files(name: str) -> list[str]:
    """A change to an SQLite database may lie in its write-ahead log alone."""
    path = urllib.parse.unquote(urllib.parse.urlsplit(name).path) if name.startswith("file:") else name
    return [path, path + SQLITE_LOG]


def _replaces_or_extends(flags: int) -> bool:
    """A file that is opened for update, as "r+" and `np.memmap` do, counts as read."""
    return bool(flags & (os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND))
