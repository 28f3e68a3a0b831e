"""Gives a forked process its own position in each file that it has inherited for reading.

Forks share the position of an open file, so one's `seek` or `read` would move the other's.
"""

import contextlib
import fcntl
import os
import stat

from dataservice import linux


def open_descriptors() -> set[int]:
    return {file.descriptor for file in linux.open_files()}


def positions() -> dict[int, int]:
    """By descriptor, the position in each regular file that is open for reading alone."""
    found = {}
    for descriptor in open_descriptors():
        with contextlib.suppress(OSError):  # another thread has closed it
            is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            if is_read_only and stat.S_ISREG(os.fstat(descriptor).st_mode):
                found[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return found


def reopen(positions: dict[int, int]) -> None:
    """In the child, with the positions from before the fork."""
    for descriptor, position in positions.items():
        with contextlib.suppress(OSError):  # it has been closed since, or cannot be opened a second time
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL) & ~os.O_NOFOLLOW
            reopened = linux.open_again(descriptor, flags)
            try:
                os.lseek(reopened, position, os.SEEK_SET)
                os.dup2(reopened, descriptor, inheritable=os.get_inheritable(descriptor))
            finally:
                os.close(reopened)
