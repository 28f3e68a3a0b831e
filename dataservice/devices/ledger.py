"""Stores the grants of all of a host's allocators in one folder, which any user may share.

Each allocator writes only a file of its own, and holds a `flock` on it. The kernel drops that lock when the process
dies, so a file without one grants nothing. A lock on the folder makes reading all files and writing one a single step.
"""

import contextlib
import fcntl
import json
import os
import re
import secrets
import stat
import time
from collections.abc import Iterator
from pathlib import Path

from dataservice import arguments, atomic_file
from dataservice.devices.grants import Grant, Record
from dataservice.errors import DataLoss, FailedPrecondition, InvalidArgument, Unavailable

VERSION = 1
FOLDER_VARIABLE = "DATASERVICE_GPU_LEDGER"
DEFAULT_FOLDER = Path("/tmp/dataservice-gpus")  # not under TMPDIR, which differs between users and jobs
MAX_RECORD_BYTES = 1 << 20
LOCK_SECONDS = 10.0

_RECORD = ".grants"
_NAMED = "named-"


def encode(record: Record) -> bytes:
    grants = {owner: {"gpus": grant.uuids, "stopping": grant.stopping} for owner, grant in record.items()}
    return json.dumps({"version": VERSION, "grants": grants}).encode() + b"\n"


def decode(data: bytes, path: Path) -> Record:
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError, RecursionError):
        content = json.loads(data)
        if content["version"] > VERSION:
            raise FailedPrecondition(
                f"the GPU ledger's file {str(path)!r} has version {content['version']}, and this release reads up to "
                f"{VERSION}. Upgrade dataservice"
            )
        grants = content["grants"]
        if len(data) <= MAX_RECORD_BYTES and all(map(_is_grant, grants.values())):
            return {owner: Grant(tuple(grant["gpus"]), grant["stopping"]) for owner, grant in grants.items()}
    raise DataLoss(f"the GPU ledger's file {str(path)!r} is damaged. Stop the worker that wrote it, and delete it")


def _is_grant(grant: dict[str, object]) -> bool:
    uuids = grant["gpus"]
    named = isinstance(uuids, list) and bool(uuids) and all(isinstance(uuid, str) for uuid in uuids)
    return named and isinstance(grant["stopping"], bool)


class Ledger:
    """Not thread-safe. It touches the disk only within `locked()`, and in `close()`."""

    def __init__(self, folder: str | os.PathLike[str] | None = None, name: str | None = None) -> None:
        chosen = folder or os.environ.get(FOLDER_VARIABLE)
        self._path = Path(chosen).resolve() if chosen else DEFAULT_FOLDER
        if name is not None and not re.fullmatch(r"[\w.-]{1,100}", arguments.text("name", name), re.ASCII):
            raise InvalidArgument(f"name must be 1 to 100 letters, digits, dots, dashes or underscores, not {name!r}")
        stem = f"{os.getpid()}-{secrets.token_hex(8)}" if name is None else f"{_NAMED}{os.geteuid()}-{name}"
        self._name = name
        self._file = stem + _RECORD
        self._folder = -1
        self._held: int | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            with contextlib.ExitStack() as stack:
                self._folder = self._open_folder(stack)
                deadline = time.monotonic() + LOCK_SECONDS
                while not _try_lock(self._folder, fcntl.LOCK_EX):
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"another process has kept it locked for {LOCK_SECONDS:g} s")
                    time.sleep(0.002)
                stack.callback(fcntl.flock, self._folder, fcntl.LOCK_UN)  # a child forked meanwhile would keep it
                yield
        except OSError as error:
            raise Unavailable(
                f"cannot use the GPU ledger in {self._path}: {error.strerror or error}. "
                f"Mend that, or set {FOLDER_VARIABLE} to another folder for all workers of this host"
            ) from error

    def _open_folder(self, stack: contextlib.ExitStack) -> int:
        ours = self._path == DEFAULT_FOLDER  # also if its maker was killed before it could share it
        with contextlib.suppress(FileExistsError):
            self._path.mkdir(parents=True)
            ours = True
        folder = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        stack.callback(os.close, folder)
        if ours and os.fstat(folder).st_uid == os.geteuid():
            os.fchmod(folder, 0o1777)
        return folder

    def others(self) -> list[Grant]:
        """The grants of the other living allocators. Clears away what dead ones left, unless it can be recovered."""
        grants: list[Grant] = []
        for file in os.listdir(self._folder):
            if not file.endswith((_RECORD, atomic_file.DRAFT_SUFFIX)) or (file == self._file and self.is_stored()):
                continue
            data, alive = self._read(file)
            if alive and file == self._file:
                raise FailedPrecondition(f"another GPU allocator of this host is running under the name {self._name!r}")
            if alive and file.endswith(_RECORD):
                grants += decode(data, self._path / file).values()
            elif not (file.startswith(_NAMED) and file.endswith(_RECORD)):
                self._remove(file)
        return grants

    def left_behind(self) -> Record:
        """What the last allocator of this name held when it died."""
        data = b"" if self._held is not None else self._read(self._file)[0]
        return decode(data, self._path / self._file) if data else {}

    def _read(self, file: str) -> tuple[bytes, bool]:
        """Its content, and whether its writer lives."""
        try:
            if not stat.S_ISREG(os.lstat(file, dir_fd=self._folder).st_mode):
                return b"", False
            descriptor = os.open(file, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=self._folder)
        except (FileNotFoundError, PermissionError):  # a record is readable by all before it gets its name
            return b"", False
        with open(descriptor, "rb") as stream:
            return stream.read(MAX_RECORD_BYTES + 1), not _try_lock(descriptor, fcntl.LOCK_SH)

    def is_stored(self) -> bool:
        """Whether this allocator has a file, and nobody has deleted it."""
        with contextlib.suppress(FileNotFoundError):
            found = os.lstat(self._file, dir_fd=self._folder)
            return self._held is not None and os.path.samestat(os.fstat(self._held), found)
        return False

    def store(self, record: Record) -> None:
        """Replaces this allocator's file, or raises and leaves it as it was."""
        if not record:  # needs no room on the disk
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self._file, dir_fd=self._folder)
            self._hold(None)
            return
        with contextlib.ExitStack() as on_failure:
            with atomic_file.writing(self._file, mode=0o600, sync=True, folder=self._folder) as file:
                locked = os.dup(file.fileno())  # keeps the lock after the file is closed
                on_failure.callback(os.close, locked)
                fcntl.flock(locked, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.fchmod(locked, 0o644)  # whatever the umask
                file.write(encode(record))
            on_failure.pop_all()
        self._hold(locked)

    def _remove(self, file: str) -> None:
        with contextlib.suppress(OSError):  # another user's
            os.unlink(file, dir_fd=self._folder)

    def _hold(self, descriptor: int | None) -> None:
        former = self._held
        self._held = descriptor
        if former is not None:
            os.close(former)

    def close(self) -> None:
        """Frees every grant. It cannot fail, since dropping the lock is enough."""
        if self._held is not None:
            with contextlib.suppress(OSError):
                if os.path.samestat(os.fstat(self._held), os.lstat(self._path / self._file)):
                    os.unlink(self._path / self._file)
            self._hold(None)


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
