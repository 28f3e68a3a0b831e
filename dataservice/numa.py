"""Finds the NUMA nodes of this machine, and the node that a rank is on."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

SYSFS = Path("/sys")


@functools.cache
def cores_by_node() -> dict[int, frozenset[int]]:
    """Empty on a machine with one node."""
    nodes = {}
    for folder in (SYSFS / "devices/system/node").glob("node[0-9]*"):
        with contextlib.suppress(OSError):
            spans = [span.partition("-") for span in (folder / "cpulist").read_text().strip().split(",") if span]
            cores = frozenset(core for low, _, high in spans for core in range(int(low), int(high or low) + 1))
            if cores:
                nodes[int(folder.name.removeprefix("node"))] = cores
    return nodes if len(nodes) > 1 else {}


def usable_cores_by_node() -> dict[int, frozenset[int]]:
    """Only the cores that this process may run on."""
    if sys.platform != "linux":
        return {}
    usable = {node: cores & os.sched_getaffinity(0) for node, cores in cores_by_node().items()}
    return {node: cores for node, cores in usable.items() if cores}


def node_of_rank() -> int | None:
    """The node that this process is bound to, or else that of its GPU. It initialises nothing."""
    if not cores_by_node():
        return None
    usable = usable_cores_by_node()
    if len(usable) == 1:
        return next(iter(usable))
    cuda: Any = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized():
        return None
    nodes = [_node_of_gpu(cuda.get_device_properties(index)) for index in range(cuda.device_count())]
    # If the GPUs of several ranks all sit on some of the nodes, their executors would leave the other nodes idle.
    are_spread = len(nodes) == 1 or usable.keys() <= set(nodes)
    node: int | None = nodes[cuda.current_device()]
    return node if are_spread and node in usable else None


def _node_of_gpu(properties: Any) -> int | None:
    with contextlib.suppress(AttributeError, OSError):  # an older torch does not give the address
        address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
        return int((SYSFS / "bus/pci/devices" / address / "numa_node").read_text())
    return None


def keep_to_node(node: int) -> None:
    """Binds the calling thread and those that it starts. The pages that they touch first then lie on that node."""
    if sys.platform == "linux" and (cores := usable_cores_by_node().get(node)):
        os.sched_setaffinity(0, cores)
