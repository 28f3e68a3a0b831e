"""The doctor's findings about this machine's cores, limits, cache and GPUs."""

import os
import resource
import sys
from collections.abc import Iterator

from dataservice import cgroups, executor_count, linux, numa
from dataservice.command.doctor.finding import Finding
from dataservice.command.terminal import data_size
from dataservice.devices import inventory
from dataservice.sources.cache import host_cache, location

_FEW_OPEN_FILES = 4096
_SMALL_CACHE_BYTES = 10**9


def cores_and_limits() -> Iterator[Finding]:
    yield _cores()
    yield _load()
    yield Finding("NUMA nodes", str(len(numa.cores_by_node()) or 1))
    yield Finding("memory", data_size(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")))
    yield _memory_limit()
    yield Finding("executors by default", str(executor_count.for_machine(1)))
    yield _open_files()
    yield _file_size()
    yield Finding("processes (ulimit -u)", _count(resource.getrlimit(resource.RLIMIT_NPROC)[0]))


def _count(limit: int) -> str:
    return "no limit" if limit == resource.RLIM_INFINITY else f"{limit:,}"


def _cores() -> Finding:
    usable = linux.usable_cores()
    present = os.cpu_count() or usable
    if usable >= present:
        return Finding("cores", str(usable))
    cause = "container's CPU quota" if cgroups.cpu_quota() <= usable else "process's CPU affinity (taskset or Slurm)"
    advice = f"This {cause} allows {usable} of the {present} cores. Ask for more if the loader is the bottleneck."
    return Finding("cores", f"{usable} of {present}", advice)


def _load() -> Finding:
    load = os.getloadavg()[0]
    is_busy = load > (os.cpu_count() or 1)
    advice = "More processes want to run than the machine has cores, so executors will wait for their turn."
    return Finding("load in the last minute", f"{load:.1f}", advice if is_busy else "")


def _memory_limit() -> Finding:
    limit = cgroups.memory_limit()
    if limit >= 1 << 60:  # version 1 of cgroups writes a huge number for "no limit"
        return Finding("container's memory limit", "none")
    is_low = executor_count.that_fit_in_memory() < linux.usable_cores()
    advice = "The memory limit leaves room for fewer executors than there are cores. Raise it to use every core."
    return Finding("container's memory limit", data_size(limit), advice if is_low else "")


def _open_files() -> Finding:
    """Servers raise their own limit to the hard one."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_low = hard != resource.RLIM_INFINITY and hard < _FEW_OPEN_FILES
    advice = f"A worker with many executors or ranks may run out of open files. Raise `ulimit -Hn` from {hard:,}."
    return Finding("open files (ulimit -n)", f"{_count(soft)}, and at most {_count(hard)}", advice if is_low else "")


def _file_size() -> Finding:
    limit = linux.file_size_limit()
    if limit == sys.maxsize:
        return Finding("file size (ulimit -f)", "no limit")
    advice = "`ulimit -f` also limits the shared memory that carries batches. Set it to unlimited."
    return Finding("file size (ulimit -f)", data_size(limit), advice)


def cache() -> Iterator[Finding]:
    shared = host_cache.shared()
    slow_folder = "The cache is on a network file system. Set DATASERVICE_CACHE to a folder on a local disk."
    yield Finding("folder", shared.folder, slow_folder if location.is_on_network(shared.folder) else "")
    little_room = (
        "The cache has little or no room, so remote data is fetched again in each epoch. "
        "Set DATASERVICE_CACHE to a folder with free space, or raise DATASERVICE_CACHE_BYTES."
    )
    usage = f"{data_size(shared.used_bytes)} of at most {data_size(shared.limit)}"
    yield Finding("in use", usage, little_room if shared.limit < _SMALL_CACHE_BYTES else "")


def gpus() -> Iterator[Finding]:
    found = inventory.discover()
    if not found.present:
        yield Finding("none", found.limit or "the driver lists none")
    for gpu in found.present:
        parts = [gpu.model or "unknown model"]
        if gpu.numa_node is not None:
            parts.append(f"NUMA node {gpu.numa_node}")
        if gpu not in found.allowed:
            parts.append(f"hidden, since {found.limit}")
        yield Finding(gpu.name, ", ".join(parts))
