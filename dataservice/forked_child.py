"""Ends a child process that user code has forked, when the child comes back from that code.

The child is a copy of an executor or of the training program. If it went on, it would compute the same split as its
parent, move the offsets of the files that they share, and run the training loop a second time.
"""

import contextlib
import os
import sys
import traceback
from typing import NoReturn


def end(error: BaseException | None) -> NoReturn:
    """Exits as a Python program would after `error`, or with status 0 if the user's code returned.

    The `atexit` handlers belong to the parent, so they do not run.
    """
    status = 1
    try:
        status = _report(error)
        if error is not None:
            traceback.clear_frames(error.__traceback__)  # closes the files that the child has left open
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # it may be None, broken or closed
                stream.flush()
    finally:
        os._exit(status)


def _report(error: BaseException | None) -> int:
    """Prints what Python prints for an uncaught `error`, and returns the exit status."""
    if error is None:
        return 0
    if not isinstance(error, SystemExit):
        traceback.print_exception(error)
        return 1
    if error.code is None:
        return 0
    if isinstance(error.code, int):
        return error.code & 0xFF
    print(error.code, file=sys.stderr)
    return 1
