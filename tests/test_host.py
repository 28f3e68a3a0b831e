"""How much of a host the workers take: cores, memory and NUMA nodes."""

import os
import sys
import types

import pytest

from dataservice import cgroups, executor_count, linux, numa
from dataservice.worker.memory_guard import MemoryGuard

GIB = 1 << 30


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("cores", "ranks", "memory", "machine", "rank"),
    [(96, 8, None, 88, 11), (16, 1, None, 15, 15), (16, 8, None, 16, 2), (2, 1, None, 2, 2), (96, 8, 8 * GIB, 16, 2)],
)
def test_the_default_leaves_ranks_a_core_and_keeps_to_the_memory(monkeypatch, cores, ranks, memory, machine, rank):
    monkeypatch.setattr(linux, "usable_cores", lambda with_parent=False: cores)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: memory or float("inf"))
    assert (executor_count.for_machine(ranks), executor_count.for_one_rank(ranks)) == (machine, rank)


def test_a_rank_that_is_bound_to_its_share_does_not_divide_it_again(monkeypatch):
    monkeypatch.setattr(linux, "usable_cores", lambda with_parent=False: 96 if with_parent else 12)
    monkeypatch.setattr(cgroups, "memory_limit", lambda: float("inf"))
    assert executor_count.for_one_rank(8) == 11


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}, GIB),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": 2 * GIB}, 2 * GIB),
        ("0::/", {"memory.max": "max"}, float("inf")),
    ],
)
def test_the_memory_limit_is_the_lowest_of_all_groups(tmp_path, groups, files, limit):
    write_files(tmp_path, {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": files[name] for name in files})
    assert cgroups.memory_limit(tmp_path) == limit


class Process:
    def __init__(self, pid):
        self.pid, self.cause = pid, None

    def kill(self, cause):
        self.cause = cause


@pytest.mark.parametrize(
    ("dies_whole", "used", "cached", "is_killed"),
    [(1, 62, 0, True), (1, 62, 30, False), (1, 40, 0, False), (0, 62, 0, False)],
)
@pytest.mark.linux
def test_the_largest_executor_is_killed_before_its_container_is(tmp_path, dies_whole, used, cached, is_killed):
    group = {
        "memory.oom.group": dies_whole,
        "memory.max": 64 << 20,
        "memory.current": used << 20,
        "memory.stat": f"file {cached << 20}\nshmem 0",
    }
    write_files(tmp_path, {"proc/self/cgroup": "0::/"} | {f"sys/fs/cgroup/{name}": group[name] for name in group})
    ended, large = Process(0), Process(os.getpid())
    MemoryGuard(cgroups.group_that_dies_whole(tmp_path)).look([ended, large])
    assert ended.cause is None
    assert ("memory limit of 64 MiB" in (large.cause or "")) == is_killed


@pytest.fixture
def two_nodes(tmp_path, monkeypatch):
    nodes = {"node0/cpulist": "0-3,8-11", "node1/cpulist": "4-7,12-15", "node2/cpulist": ""}
    write_files(tmp_path / "devices/system/node", nodes)
    write_files(tmp_path / "bus/pci/devices", {"0000:1a:00.0/numa_node": 0, "0000:9b:00.0/numa_node": 1})
    monkeypatch.setattr(numa, "SYSFS", tmp_path)
    numa.cores_by_node.cache_clear()
    yield
    numa.cores_by_node.cache_clear()


@pytest.mark.usefixtures("two_nodes")
@pytest.mark.parametrize(
    ("cores", "buses", "node"),
    [
        ({4, 12}, [], 1),
        (range(16), [], None),
        (range(16), [0x1A, 0x9B], 1),
        (range(16), [0x9B], 1),
        (range(16), [0x9B] * 2, None),
    ],
)
@pytest.mark.linux
def test_a_ranks_node_is_that_of_its_cores_or_of_its_gpu(monkeypatch, cores, buses, node):
    cuda = types.SimpleNamespace(
        is_initialized=lambda: bool(buses),
        device_count=lambda: len(buses),
        current_device=lambda: len(buses) - 1,
        get_device_properties=lambda at: types.SimpleNamespace(pci_domain_id=0, pci_bus_id=buses[at], pci_device_id=0),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cores))
    assert numa.node_of_rank() == node
