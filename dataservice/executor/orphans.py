"""Ends a process when its parent dies, however that dies, and even while user code holds the GIL."""

import os

from dataservice import linux


def die_with(parent: int) -> None:
    """`parent` is the id of the process that started this one. On Linux, the starting thread must outlive this one."""
    if linux.IS_LINUX:
        linux.die_with_parent()
    else:
        from dataservice._native import watchdog

        watchdog.start(parent)
    if os.getppid() != parent:
        os._exit(1)
