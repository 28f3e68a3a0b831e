"""A small shared file in which an executor leaves the sample that it is at, and on request or at a crash its stack.

Writing to it takes neither the GIL nor a working interpreter.
"""

import contextlib
import faulthandler
import mmap
import os
import signal
import struct
import weakref

from dataservice import linux
from dataservice.dataset.primitives import executor_hook

STACK_SIGNAL = getattr(signal, "SIGRTMAX", signal.SIGUSR2)

_CELL = struct.Struct("q")
_MAX_READ = 1 << 20
_MAX_LINES = 40
_PACKAGE_FOLDER = os.path.dirname(os.path.dirname(__file__))
_OUTERMOST_FILE = f'  File "{os.path.dirname(__file__)}{os.sep}serve.py"'
_OWN_CODE = (f'File "{_PACKAGE_FOLDER}{os.sep}', 'File "<frozen runpy>', "/threading.py", "/multiprocessing/process.py")


def install(descriptor: int) -> None:
    """Makes this process, an executor or a template, write to the record."""
    faulthandler.enable(descriptor)
    faulthandler.register(STACK_SIGNAL, descriptor)
    hook = executor_hook.ExecutorHook(memoryview(mmap.mmap(descriptor, _CELL.size)).cast("q"))
    executor_hook.install(hook)
    os.register_at_fork(after_in_child=hook.stop_sharing)


class CrashRecord:
    """The worker's end. Both share the file's offset, at which stacks are written. Any thread may use it."""

    def __init__(self) -> None:
        self.descriptor = linux.memory_file("dataservice-crash-record")
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        os.write(self.descriptor, _CELL.pack(executor_hook.STARTING))
        self.pid = 0
        """Of the process that writes it, for as long as that runs."""

    @property
    def current_sample(self) -> int:
        return int(_CELL.unpack(os.pread(self.descriptor, _CELL.size, 0))[0])

    def request_stack(self) -> None:
        """`stack()` has it a moment later."""
        pid = self.pid
        if pid and self.current_sample != executor_hook.STARTING:  # while it is starting, the signal would kill it
            os.lseek(self.descriptor, _CELL.size, os.SEEK_SET)
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, STACK_SIGNAL)

    def take_stack(self) -> str:
        """The requested stack, only once. Else it would pass for that of a later death which leaves none."""
        stack = self.stack()
        if stack:
            os.lseek(self.descriptor, _CELL.size, os.SEEK_SET)
        return stack

    def stack(self) -> str:
        """The lines of user code, innermost first, for each thread that has any."""
        size = min(os.lseek(self.descriptor, 0, os.SEEK_CUR) - _CELL.size, _MAX_READ)
        threads = os.pread(self.descriptor, size, _CELL.size).decode(errors="replace").split("\n\n")
        # Below an executor's own frames lie those of the program that its template was forked from.
        threads = [thread.partition(_OUTERMOST_FILE)[0] for thread in threads]
        stacks = dict.fromkeys("\n".join(filter(_is_users, thread.splitlines())) for thread in threads)
        return "\n".join("\n\n".join(filter(None, stacks)).splitlines()[:_MAX_LINES])


def _is_users(line: str) -> bool:
    return line.startswith("  File") and not any(own in line for own in _OWN_CODE)
