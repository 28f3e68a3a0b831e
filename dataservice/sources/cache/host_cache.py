"""The cache on local disk that all ranks and executors of a user on one machine share.

An entry is one file, named by the hash of its key. A key names the version of its source, so an entry never changes.
A writer renames a finished draft, and a reader verifies each page that it reads. An entry that is absent, cut short or
damaged is therefore only a miss, and nothing needs to be synced.

The file `usage` counts the bytes in use. A writer adds its bytes before it writes, so a crash leaves the count too
high, never too low. When the count would pass the limit, that writer lists the entries, removes those with the oldest
times, and stores the true count. An entry's time is when it was written, or when a planner last announced it.
"""

import contextlib
import errno
import functools
import hashlib
import os
import re
import stat
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dataservice import atomic_file
from dataservice._native import pages
from dataservice._native.memory import Buffer
from dataservice.dataset.primitives import file_reads
from dataservice.sources.cache import location
from dataservice.sources.cache.locks import Locks
from dataservice.sources.warn_once import warn_once

VERSION = 1
DEFAULT_SHARE = 0.25
"""Of the free space, which includes what the cache itself takes."""
LARGEST_SHARE = 0.9
"""Of the same space, whatever limit is given. Other programs need room on that disk too."""
PATIENCE_SECONDS = 60.0
"""How long a process waits for another's work before it does that work too."""

_KEPT_BY_TRIM = 0.9
_DISK_BLOCK = 4096
_FULL_BELOW_BYTES = 1 << 20
_USAGE_LOCK = 0
_NUMBER = struct.Struct("<q")
_MAGIC = struct.pack("<8sI", b"DSCACHE\0", VERSION)
_OWN_FOLDER = re.compile(r"[0-9a-f]{2}")
_OWN_FILE = re.compile(r"[0-9a-f]{32}(-(?P<reserved>[0-9]+)\.draft)?")
_ABANDONED_SECONDS = 600
_FAILING_SECONDS = 60.0


class Entry(NamedTuple):
    """Where an entry is, whether or not it exists."""

    path: bytes
    prefix: bytes
    lock: int


class Stored(NamedTuple):
    used_ns: int
    size: int
    path: str


class HostCache:
    """Any thread may use it. Where the disk fails, it stores nothing and warns once."""

    def __init__(self, folder: str, limit: int | None) -> None:
        self.folder = folder
        self._folder_bytes = os.fsencode(folder)
        self._given_limit = limit
        self._usage = None if limit == 0 else _open_usage(folder)
        self.locks = _locks_of(self._usage)
        self._failing_until = 0.0

    @property
    def is_failing(self) -> bool:
        """Whether the disk has lately refused a write, so that nobody should count on an entry being stored."""
        return time.monotonic() < self._failing_until

    @property
    def used_bytes(self) -> int:
        stored = b"" if self._usage is None else os.pread(self._usage, _NUMBER.size, 0)
        return max(0, _NUMBER.unpack(stored)[0]) if len(stored) == _NUMBER.size else 0

    @property
    def limit(self) -> int:
        if self._usage is None:
            return 0
        disk = os.fstatvfs(self._usage)
        space = disk.f_bavail * disk.f_frsize + self.used_bytes
        if self._given_limit is None:
            return int(DEFAULT_SHARE * space)
        tells_its_size = disk.f_blocks > 0
        return min(self._given_limit, int(LARGEST_SHARE * space)) if tells_its_size else self._given_limit

    def entry(self, key: str) -> Entry:
        digest = hashlib.sha256(key.encode(errors="surrogatepass")).digest()
        name = digest[:16].hex().encode()
        path = b"%b/%b/%b" % (self._folder_bytes, name[:2], name)
        return Entry(path, (_MAGIC + digest).ljust(pages.PREFIX_BYTES, b"\0"), 1 + int.from_bytes(digest[:7], "big"))

    # Reading

    def read(self, entry: Entry, offset: int, size: int) -> bytes | None:
        """None unless the entry holds all these bytes, undamaged."""
        if self._usage is None:
            return None
        data, total = pages.read(entry.path, entry.prefix, offset, size)
        for watcher in file_reads.active():
            watcher.readable_bytes += total
        return data

    def map(self, entry: Entry) -> memoryview | None:
        """All of the entry, verified, in pages that the machine holds once. Writes to them stay private."""
        descriptor = -1 if self._usage is None else pages.open_to_read(entry.path)
        if descriptor < 0:
            return None
        try:
            whole = memoryview(Buffer.map(descriptor, 0, os.fstat(descriptor).st_size, copy_on_write=True))
        except OSError:
            return None
        finally:
            os.close(descriptor)
        if len(whole) < pages.HEADER_BYTES or whole[: pages.PREFIX_BYTES] != entry.prefix:
            return None
        (size,) = _NUMBER.unpack_from(whole, pages.PREFIX_BYTES)
        if not 0 <= size < len(whole) or pages.contents_offset(size) + size != len(whole):
            return None
        start = len(whole) - size
        return whole[start:] if pages.checksums(whole[start:]) == whole[pages.HEADER_BYTES : start] else None

    def renew(self, entry: Entry) -> bool:
        """Makes the entry the last to be removed. Returns whether it exists."""
        if self._usage is None:
            return False
        now = time.time_ns()  # the kernel's own time for files is too coarse to keep an order
        try:
            os.utime(entry.path, ns=(now, now))
        except OSError:
            return False
        return True

    def get(self, key: str, make: Callable[[], bytes | memoryview]) -> memoryview:
        """The entry, which one thread of the machine makes if it is absent. Its start is aligned to 64 bytes.

        Example:
            decoded = host_cache.shared().get(f"row group 1 {identity} {number}", decode)

        Args:
            key: Names everything that the contents depend on, including the version of their layout.
            make: Returns the contents. If the cache has no room, the caller gets them as they are.
        """
        entry = self.entry(key)
        if self.renew(entry) and (found := self.map(entry)) is not None:
            return found
        with self.locks.holding(entry.lock, PATIENCE_SECONDS):
            if (found := self.map(entry)) is not None:
                return found
            made = memoryview(make()).cast("B")
            found = self.map(entry) if self.store(entry, made) else None
        return made if found is None else found

    def prepare(self, key: str, make: Callable[[], bytes | memoryview]) -> None:
        """Makes the entry for a later `get`, unless it exists or another thread of the machine is making it."""
        entry = self.entry(key)
        with self.locks.holding(entry.lock, 0) as is_held:
            if is_held and not self.renew(entry):
                self.store(entry, memoryview(make()).cast("B"))

    # Writing

    def store(self, entry: Entry, contents: bytes | memoryview) -> bool:
        """Returns whether the entry is now in the cache."""
        try:
            path = os.fsdecode(entry.path)
            size = _on_disk(pages.contents_offset(len(contents)) + len(contents))
            draft = self._reserve(os.path.dirname(path), size)
            if draft is None:
                return False
            with atomic_file.writing(path, mode=0o600, draft=draft) as file:
                file.write(entry.prefix + _NUMBER.pack(len(contents)) + pages.checksums(contents))
                file.write(contents)
        except FileNotFoundError:  # the user is deleting the folder
            return False
        except OSError as error:
            self._failing_until = time.monotonic() + _FAILING_SECONDS
            _warn_unwritable(self.folder, error.strerror)
            return False
        return self.renew(entry)

    def _reserve(self, folder: str, size: int) -> str | None:
        """Counts these bytes, and makes an empty draft whose name tells them to any later count. None without room."""
        limit = self.limit
        if size > limit:
            self._raise_if_full()
            return None
        if not os.path.isdir(folder):
            _make_private(self.folder)  # the user may have deleted it
            os.makedirs(folder, 0o700, exist_ok=True)
        with self.locks.holding(_USAGE_LOCK, PATIENCE_SECONDS) as is_held:
            if not is_held:
                return None
            used = self.used_bytes
            if not used or used + size > limit:  # a count of 0 may be that of a lost file
                used = self._trim(min(int(_KEPT_BY_TRIM * limit), limit - size))
            if used + size > limit:
                return None
            draft = os.path.join(folder, f"{os.urandom(16).hex()}-{size}{atomic_file.DRAFT_SUFFIX}")
            os.close(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600))
            self._set_usage(used + size)
        return draft

    def _raise_if_full(self) -> None:
        if self._usage is not None:
            disk = os.fstatvfs(self._usage)
            if disk.f_blocks and disk.f_bavail * disk.f_frsize < _FULL_BELOW_BYTES:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _set_usage(self, used: int) -> None:
        assert self._usage is not None
        os.pwrite(self._usage, _NUMBER.pack(used), 0)

    def _trim(self, goal: int) -> int:
        """Removes the oldest entries, and the drafts of dead writers. Returns the bytes that are left."""
        stored = sorted(self.stored())
        used = sum(one.size for one in stored)
        abandoned_before = time.time_ns() - _ABANDONED_SECONDS * 10**9
        for one in stored:
            is_draft = one.path.endswith(atomic_file.DRAFT_SUFFIX)
            if one.used_ns < abandoned_before if is_draft else used > goal:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(one.path)
                used -= one.size
        self._set_usage(used)
        return used

    def stored(self) -> Iterator[Stored]:
        """The entries and drafts. Any other file in the folder is left alone."""
        folders = os.listdir(self.folder) if self._usage is not None and os.path.isdir(self.folder) else []
        for folder in filter(_OWN_FOLDER.fullmatch, folders):
            for name in filter(None, map(_OWN_FILE.fullmatch, os.listdir(os.path.join(self.folder, folder)))):
                path = os.path.join(self.folder, folder, name[0])
                reserved = int(name["reserved"] or 0)
                try:
                    status = os.lstat(path)
                except FileNotFoundError:
                    if reserved:  # the draft has just become an entry, which this listing lacks
                        yield Stored(time.time_ns(), reserved, path)
                else:
                    yield Stored(status.st_mtime_ns, reserved or _on_disk(status.st_size), path)

    def clear(self) -> None:
        """Running programs go on, and fetch again what they need."""
        if self._usage is not None:
            with self.locks.holding(_USAGE_LOCK, PATIENCE_SECONDS):
                self._trim(0)


def _on_disk(size: int) -> int:
    return -(-size // _DISK_BLOCK) * _DISK_BLOCK


def _make_private(folder: str) -> None:
    os.makedirs(folder, 0o700, exist_ok=True)
    status = os.stat(folder)
    if status.st_uid != os.geteuid() or os.lstat(folder).st_uid != os.geteuid():
        raise PermissionError(0, "it belongs to another user")
    if stat.S_IMODE(status.st_mode) & 0o077:
        os.chmod(folder, 0o700)


@functools.cache
def _open_usage(folder: str) -> int | None:
    """The descriptor is never closed, since that would free this process's locks. None if the folder is unusable."""
    try:
        _make_private(folder)
        return os.open(os.path.join(folder, "usage"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        _warn_unwritable(folder, error.strerror)
        return None


@functools.cache
def _locks_of(descriptor: int | None) -> Locks:
    locks = Locks(descriptor)
    os.register_at_fork(after_in_child=locks.forget_threads)
    return locks


def _warn_unwritable(folder: str, reason: str | None) -> None:
    warn_once(
        f"the cache cannot be written in {folder} ({reason}), so data is fetched again in each epoch. "
        "Set DATASERVICE_CACHE to another folder"
    )


_SETTINGS = ("DATASERVICE_CACHE", "DATASERVICE_CACHE_BYTES", "XDG_CACHE_HOME", "HOME")
_caches: dict[tuple[str | None, ...], HostCache] = {}
_opening = threading.Lock()


def _forget_opening() -> None:
    global _opening
    _opening = threading.Lock()


os.register_at_fork(after_in_child=_forget_opening)


def shared() -> HostCache:
    """The cache that the environment names."""
    settings = tuple(map(os.environ.get, _SETTINGS))
    if settings not in _caches:
        with _opening:
            limit = location.parse_limit(os.environ.get("DATASERVICE_CACHE_BYTES", ""))
            _caches[settings] = HostCache(location.data_folder(), limit)
    return _caches[settings]
