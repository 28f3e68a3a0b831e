"""The memory of one `cache()`, which all processes of a user on a host share.

It is a memory file without a path, so the kernel frees it when the last process that uses it ends, however that ends.

*Finding it.* Each process that has the file open listens on one of the cache's numbered abstract sockets, and never
accepts. A newcomer connects only to learn that process's id, and opens the file through /proc. If nobody listens, the
newcomer makes the file. On macOS, the file has a path in the run folder, and is removed after its last user has gone.

*Its layout* is a hash table to which records are only added, until the budget is spent:

    header    the budget
    buckets   for each, the offset of its latest record, or 0
    records   the offset of the bucket's record before it, the value's size, the key, the value

A writer holds a lock, and names a record in its bucket only once the record is whole. So readers need no lock, and a
writer may die at any point. The layout's version is part of the names of the file and the sockets.
"""

import contextlib
import fcntl
import os
import socket
import struct
import threading
import time
import weakref
from typing import NamedTuple

from dataservice import cgroups, linux, run_folder

KEY_BYTES = 16

_VERSION = 1
_WORD = struct.Struct("<Q")
_RECORD = struct.Struct(f"<QQ{KEY_BYTES}s")
_BUDGET_PER_BUCKET = 512
_MOST_BUCKETS = 1 << 21
_LARGEST_VALUE = (1 << 31) - (1 << 16)  # what one system call reads or writes
_DEFAULT_SHARE = 4
_SOCKETS = 256
_TRIES = 200
_PAUSE_SECONDS = 0.001
_REST_SECONDS = 5.0


class Entry(NamedTuple):
    offset: int
    size: int


class CacheMemory:
    """Use `memory_named`. The file is opened on first use."""

    def __init__(self, name: str, max_bytes: int | None) -> None:
        self._name = f"dataservice-cache-{_VERSION}-{name}"
        self._max_bytes = max_bytes
        self._process = 0
        self._file = -1
        self._hold: run_folder.Hold | None = None
        self._buckets = 0
        self._budget = 0
        self._writing = threading.Lock()
        self._rests_until = 0.0
        self.is_full = False

    def find(self, key: bytes) -> Entry | None:
        self._open()
        offset = self._latest(key)
        while offset:
            header = os.pread(self._file, _RECORD.size, offset)
            if len(header) < _RECORD.size:  # the bucket was read while it was being written
                return None
            earlier, size, found = _RECORD.unpack(header)
            if found == key:
                return Entry(offset + _RECORD.size, size)
            offset = earlier if earlier < offset else 0
        return None

    def load(self, entry: Entry) -> bytes:
        return os.pread(self._file, entry.size, entry.offset)

    def add(self, key: bytes, value: bytes) -> None:
        """Does nothing if the key is there, or the value does not fit."""
        self._open()
        if len(value) > min(_LARGEST_VALUE, self._budget - self._records_start - _RECORD.size):
            return
        with self._writing:
            if not self._lock():
                return
            try:
                self._append(key, value)
            except OSError:  # the host has no memory left
                self.is_full = True
            finally:
                fcntl.lockf(self._file, fcntl.LOCK_UN)

    def _append(self, key: bytes, value: bytes) -> None:
        if self.find(key) is not None:
            return
        offset = os.fstat(self._file).st_size
        size = _RECORD.size + len(value)
        if offset + size > min(self._budget, linux.file_size_limit()):
            self.is_full = True
        elif os.pwritev(self._file, [_RECORD.pack(self._latest(key), len(value), key), value], offset) == size:
            os.pwrite(self._file, _WORD.pack(offset), self._bucket(key))

    def _lock(self) -> bool:
        """Gives up soon, since the holder may be a process that has been stopped."""
        if time.monotonic() < self._rests_until:
            return False
        for _ in range(_TRIES):
            with contextlib.suppress(BlockingIOError, PermissionError):
                fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return True
            time.sleep(_PAUSE_SECONDS)
        self._rests_until = time.monotonic() + _REST_SECONDS
        return False

    @property
    def _records_start(self) -> int:
        return _WORD.size * (1 + self._buckets)

    def _bucket(self, key: bytes) -> int:
        return _WORD.size * (1 + int.from_bytes(key[:8], "little") % self._buckets)

    def _latest(self, key: bytes) -> int:
        return self._word_at(self._bucket(key))

    def _word_at(self, offset: int) -> int:
        return int.from_bytes(os.pread(self._file, _WORD.size, offset), "little")

    # Finding the file

    def _open(self) -> None:
        if self._process == os.getpid():
            return
        with _opening:
            if self._file < 0:
                self._file = self._join_or_create() if linux.IS_LINUX else self._open_in_run_folder()
                weakref.finalize(self, os.close, self._file)
                self._budget = self._word_at(0)
                self._buckets = _buckets_for(self._budget)
            elif self._process != os.getpid():  # a forked child, which may outlive its parent
                self._writing = threading.Lock()
                self._listen_on_any()
            self._process = os.getpid()

    def _join_or_create(self) -> int:
        for _ in range(_TRIES):
            unused = []
            for number in range(_SOCKETS):
                process = self._listener(number)
                if process is None:
                    unused.append(number)
                elif (file := self._file_of(process)) is not None:
                    self._listen_on_any()
                    return file
            file = self._create()
            if not unused or self._listen(unused[0]):
                return file
            os.close(file)  # another newcomer was quicker
            time.sleep(_PAUSE_SECONDS)
        return self._create()

    def _open_in_run_folder(self) -> int:
        self._hold = run_folder.Hold(self._name)
        with run_folder.locked():
            file = os.open(self._hold.data_path, os.O_RDWR | os.O_CREAT, 0o600)
            if not os.pread(file, _WORD.size, 0).strip(b"\0"):
                self._lay_out(file)
        return file

    def _create(self) -> int:
        file = linux.memory_file(self._name)
        self._lay_out(file)
        return file

    def _lay_out(self, file: int) -> None:
        budget = self._max_bytes or _host_bytes() // _DEFAULT_SHARE
        budget = min(budget, linux.file_size_limit())
        os.ftruncate(file, _WORD.size * (1 + _buckets_for(budget)))
        os.pwrite(file, _WORD.pack(budget), 0)

    def _listener(self, number: int) -> int | None:
        """The id of the process that listens on that socket. 0 if that is of no use, and None if nobody listens."""
        with socket.socket(socket.AF_UNIX) as connection:
            connection.setblocking(False)
            try:
                connection.connect(f"\0{self._name}-{number}")
            except ConnectionRefusedError:
                return None
            except OSError:
                return 0
            process, user = linux.peer_of(connection)
        return process if user == os.geteuid() else 0

    def _file_of(self, process: int) -> int | None:
        with contextlib.suppress(OSError):  # it has ended
            for number in os.listdir(f"/proc/{process}/fd"):
                readable = linux.open_memory_file(f"/proc/{process}/fd/{number}", self._name)
                if readable is None:
                    continue
                try:
                    if os.pread(readable, _WORD.size, 0).strip(b"\0"):
                        return os.open(linux.path_of(readable), os.O_RDWR | os.O_CLOEXEC)
                finally:
                    os.close(readable)
        return None

    def _listen_on_any(self) -> None:
        for number in range(_SOCKETS if linux.IS_LINUX else 0):
            if self._listen(number):
                return

    def _listen(self, number: int) -> bool:
        listener = socket.socket(socket.AF_UNIX)
        try:
            listener.bind(f"\0{self._name}-{number}")
            listener.listen(socket.SOMAXCONN)
        except OSError:
            listener.close()
            return False
        weakref.finalize(self, listener.close)
        return True


def _host_bytes() -> int:
    return int(min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), cgroups.memory_limit()))


def _buckets_for(budget: int) -> int:
    return max(1, min(budget // _BUDGET_PER_BUCKET, _MOST_BUCKETS))


_opening = threading.RLock()
_memories: "weakref.WeakValueDictionary[str, CacheMemory]" = weakref.WeakValueDictionary()


def _reset_after_fork() -> None:
    global _opening
    _opening = threading.RLock()


os.register_at_fork(after_in_child=_reset_after_fork)


def memory_named(name: str, max_bytes: int | None) -> CacheMemory:
    """This process's one object for that cache. The process lets go of the memory when the object dies."""
    with _opening:
        return _memories.setdefault(name, CacheMemory(name, max_bytes))
