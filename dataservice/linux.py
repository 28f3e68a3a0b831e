"""The calls that only Linux has, each with what is done elsewhere."""

import contextlib
import ctypes
import fcntl
import hashlib
import math
import os
import resource
import signal
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from dataservice import cgroups
from dataservice.errors import ResourceExhausted

IS_LINUX = sys.platform == "linux"

# Some builds of Python, such as conda-forge's, lack these names and os.memfd_create. The values are the kernel's.
_MFD_CLOEXEC = 0x1
_MFD_ALLOW_SEALING = 0x2
_F_ADD_SEALS = 1033
_F_SEAL_SHRINK = 0x2
_F_SEAL_GROW = 0x4
_F_SEAL_WRITE = 0x8
_F_OFD_GETLK = 36
_F_OFD_SETLK = 37
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, process id

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MADV_REMOVE = 9
_PR_SET_PDEATHSIG = 1
_MALLOC_OPTIONS = {"MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20), "MALLOC_TRIM_THRESHOLD_": (-1, 128 << 20)}
_UNBOUND = ("", "false", "disabled", "none")
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
"""By these, an OpenMP library pins the thread that loads it to one core."""

_libc = ctypes.CDLL(None, use_errno=True)


def memory_file(name: str) -> int:
    """A file in memory that has no path, can only grow, and is not limited by /dev/shm."""
    if not IS_LINUX:
        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())
    descriptor: int = _libc.memfd_create(os.fsencode(name), _MFD_CLOEXEC | _MFD_ALLOW_SEALING)
    if descriptor < 0:
        number = ctypes.get_errno()
        raise OSError(number, os.strerror(number), name)
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK)
    return descriptor


def freeze(descriptor: int) -> None:
    if IS_LINUX:
        fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_WRITE | _F_SEAL_GROW)


def file_size_limit() -> int:
    """The size in bytes that `ulimit -f` allows a file of this process. It holds for memory files too."""
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)[0]
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def check_file_size(size: int, what: str) -> None:
    """Raises if `ulimit -f` forbids a memory file of this size. `what` names the file's user in the error."""
    limit = file_size_limit()
    if size > limit:
        raise ResourceExhausted(
            f"{what} needs a memory file of {size:,} bytes, and the file size limit (ulimit -f) is {limit:,} bytes. "
            "Raise that limit"
        )


def open_with_lock(descriptor: int, byte: int) -> int:
    """Opens a memory file once more, and locks one byte through the new descriptor.

    The kernel keeps the lock until every copy of that descriptor is closed and every mapping of one is gone, in all
    processes. A copy that is still on its way through a socket counts too. The lock does not hinder reads or writes.
    """
    opened = os.open(path_of(descriptor), os.O_RDWR | os.O_CLOEXEC)
    try:
        fcntl.fcntl(opened, _F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    except OSError:
        os.close(opened)
        raise
    return opened


def is_locked(descriptor: int, byte: int) -> bool:
    """Whether the lock that `open_with_lock` took on this byte still exists."""
    found = fcntl.fcntl(descriptor, _F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


def path_of(descriptor: int) -> str:
    """Where another process of this user and host can open a memory file."""
    return f"/proc/{os.getpid()}/fd/{descriptor}" if IS_LINUX else ""


def open_memory_file(path: str, name: str) -> int | None:
    """Opens another process's memory file, if that is what lies at the path on this host."""
    expected = f"/memfd:{name} (deleted)"
    with contextlib.suppress(OSError):
        if os.readlink(path) == expected:
            descriptor = os.open(path, os.O_RDONLY | os.O_CLOEXEC)
            if os.readlink(path_of(descriptor)) == expected:
                return descriptor
            os.close(descriptor)
    return None


def discard_from_file(descriptor: int, offset: int, size: int) -> None:
    """Gives a region's memory back to the system. It then reads as zeros."""
    if IS_LINUX:
        _libc.fallocate(descriptor, _PUNCH_HOLE, ctypes.c_int64(offset), ctypes.c_int64(size))


def discard_from_mapping(address: int, size: int) -> None:
    if IS_LINUX:
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_REMOVE)


def local_socket_address(name: str) -> str | None:
    """An abstract Unix socket: it leaves no file, and exists only within one network namespace."""
    return f"\0{name}" if IS_LINUX and name else None


def private_socket_address(name: str) -> str:
    """For a socket that only this user's processes need. Both ends must check `is_own_user`."""
    return local_socket_address(name) or os.path.join(tempfile.gettempdir(), name[-40:])


def notice_dead_peer(connection: socket.socket) -> None:
    """Makes a TCP connection fail about 30 s after its other host has vanished."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    if IS_LINUX:
        for option, value in ((socket.TCP_KEEPIDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def die_with_parent() -> None:
    """Even while user code holds the GIL. The parent is the thread that started this process."""
    if IS_LINUX:
        _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def keep_freed_memory() -> None:
    """By default glibc returns each large sample's memory to the system, and the next sample faults it in again."""
    if IS_LINUX and hasattr(_libc, "mallopt"):
        for variable, (option, size) in _MALLOC_OPTIONS.items():
            if variable not in os.environ:
                _libc.mallopt(option, size)


def thread_names() -> list[str]:
    """Of all threads of this process, also those that native code has started."""
    if not IS_LINUX:
        return [thread.name for thread in threading.enumerate()]
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended meanwhile
            names.append((thread / "comm").read_text(errors="replace").strip())
    return names


def machine() -> str:
    """Equal in processes that can reach each other's local sockets. Host names say neither yes nor no."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end of a Unix socket belongs to this process's user."""
    if not IS_LINUX:  # the socket is a file, which has its own permissions
        return True
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, struct.calcsize("iII"))
    return bool(struct.unpack("iII", credentials)[1] == os.geteuid())


def _allowed_cores(with_parent: bool = False) -> set[int]:
    """Where OpenMP may have pinned this thread, its parent still has the cores that the program was given."""
    cores = os.sched_getaffinity(0)
    if with_parent or any(os.environ.get(name, "").lower() not in _UNBOUND for name in BINDING_VARIABLES):
        with contextlib.suppress(OSError):
            cores |= os.sched_getaffinity(os.getppid())
    return cores


@contextlib.contextmanager
def unpinned(with_parent: bool = False) -> Iterator[None]:
    """Processes that this thread starts within it may run on all allowed cores."""
    if not IS_LINUX or (allowed := _allowed_cores(with_parent)) == (own := os.sched_getaffinity(0)):
        yield
        return
    os.sched_setaffinity(0, allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def usable_cores(with_parent: bool = False) -> int:
    """The cores that this process may run on, or also its parent, within its container's CPU quota."""
    if not IS_LINUX:
        return os.cpu_count() or 1
    return math.ceil(min(len(_allowed_cores(with_parent)), cgroups.cpu_quota()))
