"""Brings the error that ends a server or an executor to the process that started it.

The parent starts the process with a memory file as its standard error. That file therefore holds the message of a
process that fails before any code of ours runs, as in an import. Once `run` is reached, the process goes back to its
parent's standard error. From then on it writes only a fatal error to the file.
"""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from dataservice import linux

BUG_STATUS = 70  # EX_SOFTWARE

_STDERR_VARIABLE = "DATASERVICE_STDERR_DESCRIPTOR"
_STDERR = 2
_KEPT_BYTES = 4000
_LEAST_FILE_BYTES = 16 << 10  # below this, not even an error fits into a file or a frame

_file: int | None = None
"""In a started process, the descriptor of the file that its parent reads."""


# In the parent


class ErrorFile:
    """For one process. Both share the file's offset, which marks the end of the text."""

    def __init__(self) -> None:
        linux.check_file_size(_LEAST_FILE_BYTES, "each process of dataservice")
        self.descriptor = linux.memory_file("dataservice-last-error")
        weakref.finalize(self, os.close, self.descriptor).atexit = False

    def start(
        self, command: Sequence[str], descriptors: Sequence[int], variables: Mapping[str, str], cwd: str | None = None
    ) -> "subprocess.Popen[bytes]":
        """Starts a process that will call `run`. It gets a session of its own, so that Ctrl-C does not reach it."""
        stderr = os.dup(_STDERR)
        try:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stderr=self.descriptor,
                pass_fds=[*descriptors, stderr],
                cwd=cwd,
                env={**variables, _STDERR_VARIABLE: str(stderr)},
                start_new_session=True,
            )
        finally:
            os.close(stderr)

    def text(self) -> str:
        """The end of what the process has written."""
        end = os.lseek(self.descriptor, 0, os.SEEK_CUR)
        start = max(0, end - _KEPT_BYTES)
        return os.pread(self.descriptor, end - start, start).decode(errors="replace").strip()


def describe_status(status: int) -> str:
    """Completes a sentence about a process, given its `Popen.returncode`."""
    if status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name} (out of memory?)" if -status == signal.SIGKILL else f"was killed by {name}"


def with_last_error(sentence: str, text: str) -> str:
    return f"{sentence}. Its last error:\n{text}" if text else sentence


# In the started process


def run(main: Callable[[], None]) -> None:
    """Runs the main function of a server or an executor, also of one that was started by hand."""
    _restore_stderr()
    try:
        main()
    except SystemExit as end:
        if isinstance(end.code, str):
            _record(end.code)
        raise
    except Exception as error:
        fail(error)


def use_file(descriptor: int) -> None:
    """For a forked process, which has been sent the descriptor of an `ErrorFile` of its own."""
    global _file
    _file = descriptor


def _restore_stderr() -> None:
    global _file
    inherited = os.environ.pop(_STDERR_VARIABLE, None)
    if inherited is None:
        return
    _file = os.dup(_STDERR)
    os.dup2(int(inherited), _STDERR)
    os.close(int(inherited))
    printed = os.pread(_file, os.lseek(_file, 0, os.SEEK_CUR), 0)
    os.lseek(_file, 0, os.SEEK_SET)
    if printed:  # such as a warning from an import
        _print(printed.decode(errors="replace"))
    faulthandler.enable(_file, all_threads=False)


def fail(error: BaseException) -> NoReturn:
    """Ends the process at once, from any thread. A server that had lost a thread would leave its clients waiting."""
    try:
        text = "".join(traceback.format_exception(error))
        _record(text)
        _print(f"dataservice failed in the thread {threading.current_thread().name!r}:\n{text}")
    finally:
        os._exit(BUG_STATUS)


def fail_on_thread_errors() -> None:
    """From now on, an exception that ends any thread ends the process too."""
    threading.excepthook = lambda crash: fail(crash.exc_value or crash.exc_type())


@contextlib.contextmanager
def failing_on_errors() -> Iterator[None]:
    """For code in a thread of gRPC or of a thread pool. Those would swallow its exception."""
    try:
        yield
    except Exception as error:
        fail(error)


def _record(text: str) -> None:
    if _file is not None:
        with contextlib.suppress(OSError):
            os.write(_file, text.encode(errors="backslashreplace")[-_KEPT_BYTES:])


def _print(text: str) -> None:
    with contextlib.suppress(OSError, ValueError):  # standard error may be broken or closed
        print(text, end="", file=sys.stderr, flush=True)
