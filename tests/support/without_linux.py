"""`pytest --without-linux` makes the product take its macOS path, in the tests and in every Python that they start.

* The product sees `sys.platform == "darwin"`. Other packages see the true platform, since they are built for it.
* The names that macOS lacks are removed from `os`, `socket` and other modules, and `multiprocessing` spawns.
* The few macOS calls that the product makes are imitated: F_GETPATH, TCP_KEEPALIVE and `sysctlbyname`.
* The product's use of /proc, /sys, an abstract socket or a Linux call raises `UseOfLinux`. The use is also written to a
  file, which fails the test even if the error is caught. Tests and libraries may use all of these.

The kernel is still Linux, and `selectors` still uses epoll in place of kqueue. So this does not replace a run on macOS.
"""

import builtins
import ctypes
import errno
import fcntl
import importlib.machinery
import mmap
import multiprocessing.context
import os
import resource
import select
import selectors  # noqa: F401  # it must take epoll before that name is removed
import signal
import socket
import subprocess
import sys
import tempfile
import time

SITE_FILE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "without_linux_site", "sitecustomize.py")

_FOLDER_VARIABLE = "TESTS_WITHOUT_LINUX"
_MISSING_NAMES = {
    os: (
        *("memfd_create", "MFD_", "O_PATH", "O_TMPFILE", "O_NOATIME", "waitid", "P_PIDFD", "pidfd_open", "pipe2"),
        *("sched_getaffinity", "sched_setaffinity", "fdatasync", "posix_fallocate", "posix_fadvise", "POSIX_FADV_"),
        *("sched_getscheduler", "sched_setscheduler", "SCHED_BATCH"),
        *("eventfd", "splice", "copy_file_range", "RWF_", "getxattr", "setxattr", "listxattr", "getrandom"),
    ),
    socket: (
        *("SO_PEERCRED", "SO_PASSCRED", "SCM_CREDENTIALS", "MSG_NOSIGNAL", "MSG_CMSG_CLOEXEC", "MSG_MORE"),
        *("SOCK_CLOEXEC", "SOCK_NONBLOCK", "TCP_KEEPIDLE", "TCP_CORK", "TCP_QUICKACK", "TCP_USER_TIMEOUT"),
    ),
    select: ("epoll",),
    resource: ("RUSAGE_THREAD", "prlimit"),
    mmap: ("MAP_POPULATE", "MADV_REMOVE", "MADV_HUGEPAGE", "MADV_DONTFORK"),
    fcntl: ("F_OFD_", "F_ADD_SEALS", "F_GET_SEALS", "F_SEAL_", "F_SETPIPE_SZ", "F_GETPIPE_SZ"),
    signal: ("SIGRTMIN", "SIGRTMAX", "sigtimedwait", "sigwaitinfo", "pidfd_send_signal"),
    time: ("CLOCK_BOOTTIME", "pthread_getcpuclockid"),
}
_LINUX_FCNTL_COMMANDS = (36, 37, 38, 1031, 1032, 1033, 1034)  # locks of open files, sizes of pipes, and seals
_F_GETPATH = 50
_SOCKET_PATH_BYTES = 103
_OPTIONAL_READERS = ("dataservice.cgroups", "dataservice.numa")
"""They find no limits and no nodes where their files are missing."""

_is_on = False
_folder = ""
_readlink = os.readlink
_fcntl = fcntl.fcntl


class UseOfLinux(Exception):
    """It is no OSError, which the product might take for a missing file."""


def is_on():
    return _is_on


def variables(folder):
    """For the environment of a Python that is to run without Linux. `folder` has a short path."""
    return {_FOLDER_VARIABLE: str(folder), "PYTHONPATH": _with_site(os.environ.get("PYTHONPATH", ""))}


def _with_site(path):
    entries = [*filter(None, path.split(os.pathsep)), os.path.dirname(SITE_FILE)]
    return os.pathsep.join(dict.fromkeys(entries))


def take_uses():
    """What the guard has caught in any process since the last call."""
    with open(os.path.join(_folder, "uses"), "a+") as file:
        file.seek(0)
        uses = file.read().splitlines()
        file.truncate(0)
    return uses


def install():
    global _is_on, _folder
    if _is_on:
        return
    assert "dataservice.linux" not in sys.modules, "the product has chosen its platform already"
    _is_on = True
    _folder = os.environ[_FOLDER_VARIABLE]
    _imitate_macos()
    for module, prefixes in _MISSING_NAMES.items():
        for name in [name for name in vars(module) if name.startswith(prefixes)]:
            delattr(module, name)
    for name in ("stat", "lstat", "readlink"):  # these raise no audit event
        _guard_path_of(name)
    sys.addaudithook(_audit)
    sys.meta_path.insert(0, _Finder)
    _pass_on_to_children()


# What the product sees


class _Sys:
    platform = "darwin"

    def __getattr__(self, name):
        return getattr(sys, name)

    def __setattr__(self, name, value):
        setattr(sys, name, value)


def _import(name, *arguments, **options):
    return _Sys() if name == "sys" else builtins.__import__(name, *arguments, **options)


class _Loader(importlib.machinery.SourceFileLoader):
    def exec_module(self, module):
        if b"sys.platform" in self.get_data(self.path):
            module.__builtins__ = vars(builtins) | {"__import__": _import}
        super().exec_module(module)
        if module.__name__ == "dataservice.run_folder":
            module.PARENT = _folder


class _Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name.startswith("dataservice.") else None
        if spec is not None and type(spec.loader) is importlib.machinery.SourceFileLoader:
            spec.loader = _Loader(name, spec.origin)
        return spec


def _imitate_macos():
    socket.TCP_KEEPALIVE = socket.TCP_KEEPIDLE
    fcntl.F_GETPATH = _F_GETPATH
    fcntl.fcntl = _fcntl_with_path
    ctypes.CDLL.sysctlbyname = staticmethod(_sysctlbyname)
    tempfile._O_TMPFILE_WORKS = False
    default = multiprocessing.context._default_context
    default._default_context = multiprocessing.get_context("spawn")
    multiprocessing.get_all_start_methods = default.get_all_start_methods = lambda: ["spawn", "fork", "forkserver"]


def _fcntl_with_path(descriptor, command, argument=0):
    if command != _F_GETPATH:
        return _fcntl(descriptor, command, argument)
    path = _readlink(b"/proc/self/fd/%d" % descriptor)
    if not path.startswith(b"/"):
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))
    return path.removesuffix(b" (deleted)").ljust(len(argument), b"\0")


def _sysctlbyname(name, value, *_):
    assert name == b"kern.bootsessionuuid"
    with open("/proc/sys/kernel/random/boot_id", "rb") as boot:
        value.value = boot.read().strip() + b" %d" % os.stat("/proc/self/ns/net").st_ino
    return 0


def _pass_on_to_children():
    """Also to those that a test gives a PYTHONPATH or an environment of their own."""
    start = subprocess.Popen.__init__

    def start_without_linux(self, *arguments, env=None, **options):
        given = os.environ if env is None else env
        env = {_FOLDER_VARIABLE: _folder, **given, "PYTHONPATH": _with_site(given.get("PYTHONPATH", ""))}
        start(self, *arguments, env=env, **options)

    subprocess.Popen.__init__ = start_without_linux


# The guard


def _caller():
    """The module that has made the call, directly or through the standard library."""
    frame = sys._getframe()
    while frame is not None:
        spec = frame.f_globals.get("__spec__")
        module = spec.name if spec is not None else frame.f_globals.get("__name__", "")
        if frame.f_code is _sysctlbyname.__code__:
            return __name__
        if module != __name__ and module.partition(".")[0] not in sys.stdlib_module_names:
            return module
        frame = frame.f_back
    return ""


def _refuse(what):
    module = _caller()
    if module in _OPTIONAL_READERS and what.startswith(("/proc", "/sys")):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), what)
    if module.startswith("dataservice."):
        with open(os.path.join(_folder, "uses"), "a") as file:
            file.write(f"{module} uses {what}\n")
        raise UseOfLinux(f"{module} uses {what}")


def _check_path(path):
    if isinstance(path, (str, bytes, os.PathLike)):
        text = os.fsdecode(path)
        if f"{text}/".startswith(("/proc/", "/sys/", "/dev/shm/")) or text.startswith("/dev/fd/"):
            _refuse(text)


def _guard_path_of(name):
    function = getattr(os, name)

    def guarded(path, *arguments, **options):
        _check_path(path)
        return function(path, *arguments, **options)

    guarded.__name__ = guarded.__qualname__ = name
    guarded.__module__ = "os"
    for supporting in (os.supports_fd, os.supports_dir_fd, os.supports_follow_symlinks):
        if function in supporting:
            supporting.add(guarded)
    setattr(os, name, guarded)


def _audit(event, arguments):
    if event in ("open", "os.listdir", "os.scandir"):
        _check_path(arguments[0])
    elif event in ("socket.bind", "socket.connect", "socket.sendto") and isinstance(arguments[1], (str, bytes)):
        address = os.fsencode(arguments[1])
        if address.startswith(b"\0"):
            _refuse("an abstract socket")
        elif len(address) > _SOCKET_PATH_BYTES:
            _refuse("a socket's path that is too long")
    elif event == "socket.__new__" and arguments[2] == socket.SOCK_SEQPACKET:
        _refuse("SOCK_SEQPACKET")
    elif event == "ctypes.dlsym" and arguments[0]._name is None:
        _refuse(str(arguments[1]))
    elif event == "fcntl.fcntl" and arguments[1] in _LINUX_FCNTL_COMMANDS:
        _refuse(f"fcntl command {arguments[1]}")
