"""The folder in which a user's processes find each other, on a system without abstract sockets.

Only its user can enter the folder. It holds three kinds of files:

    NAME.sock   a Unix socket. It is in use while a process listens on it
    NAME.lock   an empty file. It is in use while a process holds a shared `flock` on it
    NAME.data   what the holders of NAME.lock share

A file outlives a process that is killed. So the existence of a file means nothing, and any process may remove the files
that are not in use. A lock on the folder keeps a removal apart from the making of a file.
"""

import contextlib
import fcntl
import os
import socket
import stat
import weakref
from collections.abc import Iterator

from dataservice.errors import FailedPrecondition

PARENT = "/tmp"
"""Not TMPDIR, which may differ between processes. It is also too long on macOS, where a socket's path has 103 bytes."""


def _folder() -> str:
    folder = os.path.join(PARENT, f"dataservice-{os.geteuid()}")
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder, 0o700)
    status = os.lstat(folder)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o077:
        raise FailedPrecondition(
            f"dataservice keeps its sockets in {folder}, which must be a folder that only you can use. Remove it"
        )
    return folder


def _path(name: str, suffix: str) -> str:
    return os.path.join(_folder(), name.removeprefix("dataservice-") + suffix)


@contextlib.contextmanager
def locked(wait: bool = True) -> Iterator[None]:
    """Keeps all other threads and processes out. Without `wait`, it raises BlockingIOError if one is inside."""
    descriptor = os.open(_folder(), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing is not enough if another thread has forked meanwhile
        os.close(descriptor)


def socket_path(name: str) -> str:
    return _path(name, ".sock")


def listen(listener: socket.socket, name: str, backlog: int) -> None:
    """Raises OSError with EADDRINUSE if a process listens under this name already."""
    with locked():
        _remove_if_unused(socket_path(name))
        listener.bind(socket_path(name))
        listener.listen(backlog)


class Hold:
    """Keeps a name in use for as long as this object lives, in this process or in a fork of it."""

    def __init__(self, name: str) -> None:
        self.data_path = _path(name, ".data")
        """It is removed after the last holder has gone."""
        path = _path(name, ".lock")
        with locked():
            _remove_if_unused(path)
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        weakref.finalize(self, _release, descriptor, path)


def _release(descriptor: int, path: str) -> None:
    os.close(descriptor)
    # The garbage collector may call this in a thread that has locked the folder.
    with contextlib.suppress(OSError, FailedPrecondition), locked(wait=False):
        _remove_if_unused(path)


def is_held(name: str) -> bool:
    with locked():
        return _is_locked(_path(name, ".lock"))


def remove_unused() -> None:
    with contextlib.suppress(OSError, FailedPrecondition), locked():
        folder = _folder()
        for name in os.listdir(folder):
            _remove_if_unused(os.path.join(folder, name))


def _remove_if_unused(path: str) -> None:
    stem, suffix = os.path.splitext(path)
    is_in_use = _is_listening(path) if suffix == ".sock" else _is_locked(stem + ".lock")
    if not is_in_use:
        for unused in (path,) if suffix == ".sock" else (stem + ".data", stem + ".lock"):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(unused)


def _is_listening(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(path)
        except (ConnectionRefusedError, FileNotFoundError):
            return False
        except BlockingIOError:  # its queue is full
            pass
    return True


def _is_locked(path: str) -> bool:
    try:
        with open(path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            fcntl.flock(file, fcntl.LOCK_UN)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
