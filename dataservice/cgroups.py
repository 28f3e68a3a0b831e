"""Reads the limits of this process's control groups and of those above them, in version 1 or 2."""

import contextlib
import math
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")


def _folders(controller: str, root: Path) -> Iterator[Path]:
    """A container may have its own group mounted as the top one, under a path that names the host's."""
    lines = []
    with contextlib.suppress(OSError, ValueError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if not controllers or controller in controllers.split(","):
            for level in (Path(group), *Path(group).parents):
                yield root / "sys/fs/cgroup" / (controller if controllers else "") / level.relative_to("/")


def _numbers(folder: Path, *names: str) -> list[int]:
    """Empty if there is no such file, or it says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for name in names for word in (folder / name).read_text().split()]
    return []


def cpu_quota(root: Path = ROOT) -> float:
    """In cores."""
    quotas = (
        _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for folder in _folders("cpu", root)
    )
    return min((pair[0] / pair[1] for pair in quotas if pair and pair[0] > 0), default=math.inf)


def memory_limit(root: Path = ROOT) -> float:
    """In bytes."""
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = (limit for folder in _folders("memory", root) for name in names for limit in _numbers(folder, name))
    return min(limits, default=math.inf)


def group_that_dies_whole(root: Path = ROOT) -> Path | None:
    """The group with a memory limit, if the kernel kills all its processes when one of them passes that."""
    for folder in _folders("memory", root):
        if _numbers(folder, "memory.oom.group") == [1] and _numbers(folder, "memory.max"):
            return folder
    return None


def memory_left(folder: Path) -> tuple[int, int]:
    """How many bytes a group of version 2 may still take, and its limit. The kernel can drop the cache of files."""
    limit, used = _numbers(folder, "memory.max", "memory.current")
    counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
    droppable = int(counts["file"]) - int(counts["shmem"]) + int(counts.get("slab_reclaimable", 0))
    return limit - used + droppable, limit
