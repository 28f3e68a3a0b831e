"""Kills the largest executor just before the kernel would kill the whole container for its memory.

Kubernetes has the kernel do that on cgroup v2. A sample that takes too much memory would then end the worker, in every
pod in turn, and nobody would learn which sample it was. An executor that is killed counts against its sample.
"""

import contextlib
import mmap
from collections.abc import Iterable
from pathlib import Path

from dataservice import cgroups
from dataservice.worker.executor_process import ExecutorProcess

_RESERVE_BYTES = 512 << 20  # more than a process can fill between two looks


class MemoryGuard:
    def __init__(self, group: Path | None) -> None:
        self._group = group

    def look(self, executors: Iterable[ExecutorProcess]) -> None:
        if self._group is None:
            return
        left, limit = cgroups.memory_left(self._group)
        reserve = min(_RESERVE_BYTES, limit // 8)
        if left >= reserve:
            return
        sizes = {executor: _own_bytes(executor.pid) for executor in executors}
        largest = max(sizes, key=sizes.__getitem__, default=None)
        if largest is not None and sizes[largest] >= reserve:  # a smaller one is not the cause
            held = f"{sizes[largest] >> 20:,} MiB"
            largest.kill(f"was killed when it held {held}, near its container's memory limit of {limit >> 20:,} MiB")


def _own_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        _, resident, shared, *_ = Path(f"/proc/{pid}/statm").read_text().split()
        return (int(resident) - int(shared)) * mmap.PAGESIZE
    return 0
