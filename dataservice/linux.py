"""The calls that only Linux has, each with what is done on macOS.

No other module names a Linux interface without asking `IS_LINUX` first. `pytest --without-linux` checks that.
Functions here test `sys.platform` where the type checker must know the platform too.
"""

import contextlib
import ctypes
import fcntl
import hashlib
import math
import os
import resource
import signal
import socket
import stat
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dataservice import cgroups, run_folder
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
_CREDENTIALS = struct.Struct("iII")  # struct ucred: process, user, group

_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MADV_REMOVE = 9
_PR_SET_PDEATHSIG = 1
_MALLOC_OPTIONS = {"MALLOC_MMAP_THRESHOLD_": (-3, 32 << 20), "MALLOC_TRIM_THRESHOLD_": (-1, 128 << 20)}
_UNBOUND = ("", "false", "disabled", "none")
BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")
"""By these, an OpenMP library pins the thread that loads it to one core."""

_DARWIN_PATH_BYTES = 1024  # MAXPATHLEN
_DARWIN_OPEN_FILES = 10_240  # OPEN_MAX

if sys.platform == "linux":
    NO_SIGPIPE = socket.MSG_NOSIGNAL
    OPEN_FOLDER = os.O_PATH
    USAGE_OF_THREAD = resource.RUSAGE_THREAD
    _KEEPALIVE_IDLE = socket.TCP_KEEPIDLE
else:
    NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # without it, Python's ignoring of SIGPIPE has to do
    OPEN_FOLDER = os.O_RDONLY
    USAGE_OF_THREAD = resource.RUSAGE_SELF
    _KEEPALIVE_IDLE = socket.TCP_KEEPALIVE

_libc = ctypes.CDLL(None, use_errno=True)


def fast_paths() -> dict[str, bool]:
    """For each way of saving time or memory that needs Linux, whether this machine has it."""
    has_proc = IS_LINUX and os.path.isdir("/proc/self/fd")
    return {
        "batches are read from shared memory": has_proc,
        "executors are forks that share one copy of the dataset": IS_LINUX,
        "cache() and a worker's batches lie in memory, not in temporary files": IS_LINUX,
        "the next epoch is begun ahead of time": bytes_read() is not None,
    }


# Memory files


def memory_file(name: str) -> int:
    """A file in memory that has no path, can only grow, and is not limited by /dev/shm. On macOS, a temporary file."""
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
    if not IS_LINUX:
        return None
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


# This process's open files


class OpenFile(NamedTuple):
    descriptor: int
    target: str
    """As /proc gives it: a real path, which may end in " (deleted)", or a text such as "socket:[12]"."""
    is_readable: bool


def open_files() -> Iterator[OpenFile]:
    """Every descriptor after the standard streams."""
    for descriptor in map(int, os.listdir("/proc/self/fd" if IS_LINUX else "/dev/fd")):
        if descriptor > 2:
            with contextlib.suppress(OSError):  # it was closed meanwhile
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                is_readable = flags & os.O_ACCMODE != os.O_WRONLY and not (IS_LINUX and flags & OPEN_FOLDER)
                yield OpenFile(descriptor, target_of(descriptor), is_readable)


def target_of(descriptor: int) -> str:
    """What a descriptor is open on, as `OpenFile.target`."""
    if sys.platform == "linux":
        return os.readlink(f"/proc/self/fd/{descriptor}")
    status = os.fstat(descriptor)
    if stat.S_ISSOCK(status.st_mode):
        return f"socket:[{descriptor} {status.st_ino}]"
    try:
        path = os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(_DARWIN_PATH_BYTES)).partition(b"\0")[0])
    except OSError:  # such as a pipe
        return f"unnamed:[{descriptor}]"
    return path if status.st_nlink else f"{path} (deleted)"


def open_again(descriptor: int, flags: int) -> int:
    """Opens a descriptor's regular file for reading, with a position of its own."""
    if IS_LINUX:
        return os.open(f"/proc/self/fd/{descriptor}", flags)
    # Opening /dev/fd/N would only duplicate the descriptor.
    status = os.fstat(descriptor)
    path = target_of(descriptor)
    with contextlib.suppress(OSError):
        if os.path.samestat(os.stat(path), status):
            return os.open(path, flags)
    with tempfile.NamedTemporaryFile() as copy:  # the file has been deleted or replaced
        while block := os.pread(descriptor, 1 << 20, copy.tell()):
            copy.write(block)
        copy.flush()
        return os.open(copy.name, flags)


def bytes_read() -> tuple[int, int] | None:
    """What this process had read from files and pipes before this call, and after it. None if the system cannot say."""
    if not IS_LINUX:
        return None
    try:
        with open("/proc/self/io", "rb", buffering=0) as file:
            text = file.read(4096)
    except OSError:
        return None
    count = int(text.split()[1])
    return count, count + len(text)


def memory_maps() -> bytes:
    """A line for each mapping of this process, which ends in the file's path. Empty on macOS."""
    return Path("/proc/self/maps").read_bytes() if IS_LINUX else b""


def file_systems() -> dict[str, str]:
    """The type of each mounted file system, by its folder. Empty on macOS."""
    if not IS_LINUX:
        return {}
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        return {fields[1]: fields[2] for fields in map(str.split, mounts)}


def allow_many_open_files() -> None:
    """macOS starts with a soft limit of 256 and no hard limit, but may refuse a soft limit above OPEN_MAX."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    except (OSError, ValueError):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, _DARWIN_OPEN_FILES), hard))


# Sockets


def local_socket_address(name: str) -> str | None:
    """An abstract Unix socket: it leaves no file, and exists only within one network namespace."""
    return f"\0{name}" if IS_LINUX and name else None


def private_socket_address(name: str) -> str:
    """For a socket that only this user's processes need. Both ends must check `is_own_user`."""
    return local_socket_address(name) or run_folder.socket_path(name)


def listen_privately(listener: socket.socket, name: str, backlog: int) -> None:
    """At `private_socket_address(name)`. Raises OSError with EADDRINUSE if a process listens there already."""
    if IS_LINUX:
        listener.bind(private_socket_address(name))
        listener.listen(backlog)
    else:
        run_folder.listen(listener, name, backlog)


def hold_name(name: str) -> object:
    """Makes `is_name_held` true on this machine, for as long as the returned object and its process live."""
    if not IS_LINUX:
        return run_folder.Hold(name)
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(OSError):  # a process that this one forked holds the name already
        holder.bind(f"\0{name}")
    return holder


def is_name_held(name: str) -> bool:
    if not IS_LINUX:
        return run_folder.is_held(name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return probe.connect_ex(f"\0{name}") == 0


def clean_up_after_processes() -> None:
    """Removes the sockets and shared files of processes that have ended. On Linux, the kernel has done that."""
    if not IS_LINUX:
        run_folder.remove_unused()


def notice_dead_peer(connection: socket.socket) -> None:
    """Makes a TCP connection fail about 30 s after its other host has vanished."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((_KEEPALIVE_IDLE, 10), (socket.TCP_KEEPINTVL, 5), (socket.TCP_KEEPCNT, 4)):
        connection.setsockopt(socket.IPPROTO_TCP, option, value)


def is_own_user(connection: socket.socket) -> bool:
    """Whether the other end of a private socket belongs to this process's user."""
    if not IS_LINUX:  # no other user can enter the socket's folder
        return True
    return peer_of(connection)[1] == os.geteuid()


def peer_of(connection: socket.socket) -> tuple[int, int]:
    """The process and the user at the other end of a Unix socket. Only on Linux."""
    if sys.platform != "linux":
        raise NotImplementedError("SO_PEERCRED needs Linux")
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    process, user, _ = _CREDENTIALS.unpack(credentials)
    return process, user


# Processes and the machine


def die_with_parent() -> None:
    """Only on Linux. `executor/orphans.py` works everywhere."""
    _libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def reap_with_group(pid: int, wait: bool) -> int | None:
    """If this child has ended, kills what is left of its process group, and returns its status as `Popen` has it."""
    flags = 0 if wait else os.WNOHANG
    if sys.platform == "linux":
        if not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT | flags):
            return None
        kill_group(pid)  # the child is not reaped yet, so the group is still its own
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    ended, status = os.waitpid(pid, flags)
    if not ended:
        return None
    kill_group(pid)  # while the group has a member, no new process gets its id
    return os.waitstatus_to_exitcode(status)


def kill_group(leader: int) -> None:
    """The group may be gone, or not made yet. macOS refuses the signal if all its members are zombies."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, signal.SIGKILL)


def keep_freed_memory() -> None:
    """By default glibc returns each large sample's memory to the system, and the next sample faults it in again."""
    if IS_LINUX and hasattr(_libc, "mallopt"):
        for variable, (option, size) in _MALLOC_OPTIONS.items():
            if variable not in os.environ:
                _libc.mallopt(option, size)


def thread_names() -> list[str]:
    """Of all threads of this process, also those that native code has started. Only on Linux."""
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended meanwhile
            names.append((thread / "comm").read_text(errors="replace").strip())
    return names


def machine() -> str:
    """Equal in processes that can reach each other's local sockets. Host names say neither yes nor no."""
    identity = socket.gethostname()
    with contextlib.suppress(OSError):
        identity = _boot_identity()
    return hashlib.sha256(identity.encode()).hexdigest()[:16]


def _boot_identity() -> str:
    """A laptop's host name changes with its network."""
    if IS_LINUX:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/net")
    value = ctypes.create_string_buffer(64)
    size = ctypes.c_size_t(len(value))
    if _libc.sysctlbyname(b"kern.bootsessionuuid", value, ctypes.byref(size), None, ctypes.c_size_t(0)):
        raise OSError(ctypes.get_errno(), "kern.bootsessionuuid cannot be read")
    return value.value.decode()


def _allowed_cores(with_parent: bool = False) -> set[int]:
    """Where OpenMP may have pinned this thread, its parent still has the cores that the program was given."""
    if sys.platform != "linux":
        return set(range(os.cpu_count() or 1))
    cores = os.sched_getaffinity(0)
    if with_parent or any(os.environ.get(name, "").lower() not in _UNBOUND for name in BINDING_VARIABLES):
        with contextlib.suppress(OSError):
            cores |= os.sched_getaffinity(os.getppid())
    return cores


@contextlib.contextmanager
def unpinned(with_parent: bool = False) -> Iterator[None]:
    """Processes that this thread starts within it may run on all allowed cores."""
    if sys.platform != "linux":
        yield
        return
    allowed = _allowed_cores(with_parent)
    own = os.sched_getaffinity(0)
    if allowed == own:
        yield
        return
    os.sched_setaffinity(0, allowed)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


def schedule_as_batch() -> None:
    """Gives the calling thread the policy SCHED_BATCH, if it has the default policy. New threads inherit the policy.

    A thread with that policy does not preempt another thread when it wakes. Its share of the CPU does not change.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # a sandbox may refuse it
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def usable_cores(with_parent: bool = False) -> int:
    """The cores that this process may run on, or also its parent, within its container's CPU quota."""
    return math.ceil(min(len(_allowed_cores(with_parent)), cgroups.cpu_quota()))
