"""A template that is a fork of the training program, as each worker of PyTorch's DataLoader is."""

import contextlib
import gc
import os
import signal
import socket
import sys
import threading
import warnings
import weakref
from typing import NoReturn

from dataservice import last_error, linux, pickling
from dataservice.dataset.plan.plan import Plan
from dataservice.errors import FailedPrecondition, ResourceExhausted
from dataservice.executor import fork_server, open_files
from dataservice.executor.serve import flush_output, serve_as_template

_FORK_ATTEMPTS = 3
_START_SECONDS = 60.0

_lifelines: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_lifelines() -> None:
    for lifeline in list(_lifelines):
        lifeline.close()


# A forked child must not keep the templates alive.
os.register_at_fork(after_in_child=_close_lifelines)


class ProgramTemplate:
    """Forks the program as it is now. The fork ends when this object is closed or dropped, or the program ends.

    An object of one of `classes`, or of a class of the main script, comes back from an executor with that very class.
    """

    def __init__(self, plan: Plan, classes: list[type]) -> None:
        self.plan = plan
        script = vars(sys.modules["__main__"]).values()
        classes = [*classes, *(value for value in script if issubclass(type(value), type))]
        for kind in classes:
            pickling.token_of(kind)
        self.name, listener = fork_server.listen()
        ours, theirs = socket.socketpair()
        _lifelines.add(ours)
        self.close = weakref.finalize(self, ours.close)
        positions = open_files.positions()
        flush_output()
        with listener, theirs:
            pid = _fork_until_one_lives()
            if pid == 0:
                pickling.send_only_tokens(classes)
                _become_template(listener, theirs.detach(), plan, positions)
        threading.Thread(target=_reap, args=(pid,), name="dataservice-template", daemon=True).start()

    @property
    def is_closed(self) -> bool:
        return not self.close.alive


def _fork_until_one_lives() -> int:
    """Returns as `os.fork` does. A fork can crash at once, if it caught another thread inside a native library."""
    ending = "ended"
    for _ in range(_FORK_ATTEMPTS):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            pid = _fork()
            if pid == 0:
                with contextlib.suppress(OSError):
                    theirs.sendall(b"!")
                return pid
            theirs.close()
            ours.settimeout(_START_SECONDS)
            with contextlib.suppress(TimeoutError):
                if ours.recv(1):
                    return pid
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # the program has waited for it
            os.kill(pid, signal.SIGKILL)
            ending = last_error.describe_status(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    raise FailedPrecondition(
        f"the program was forked for a DataLoader {_FORK_ATTEMPTS} times, and each fork {ending} before it could "
        'start. Pass multiprocessing_context="spawn"'
    )


def _fork() -> int:
    """The child freezes what it inherits. A collection there would run the finalizers of the program's garbage."""
    was_collecting = gc.isenabled()
    gc.disable()
    pid = -1
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of any fork beside threads
            pid = os.fork()
    except OSError as error:
        raise ResourceExhausted(
            f'the program could not be forked for a DataLoader ({error}). Pass multiprocessing_context="spawn"'
        ) from error
    finally:
        if pid == 0:
            gc.freeze()
        if was_collecting:
            gc.enable()
    return pid


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):  # the program has waited for it
        os.waitpid(pid, 0)


def _become_template(listener: socket.socket, lifeline: int, plan: Plan, positions: dict[int, int]) -> NoReturn:
    try:
        os.setsid()  # so that Ctrl-C does not reach it
        _drop_stop_handlers()
        open_files.reopen(positions)
        linux.keep_freed_memory()
        sys.modules["torch"].set_num_threads(1)  # the threads of its pool were not forked
        serve_as_template(listener, lifeline, plan)
    except BaseException as error:
        last_error.fail(error)


def _drop_stop_handlers() -> None:
    """A scheduler sends these to every process of a job. Only the program may save a checkpoint or stop for them."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        if callable(signal.getsignal(number)):
            signal.signal(number, lambda *_: None)
