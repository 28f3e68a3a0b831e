"""The cluster that loaders share when they are given no service."""

import os
import threading
import weakref

from dataservice import linux
from dataservice.cluster.local import EmbeddedCluster, LocalCluster, revive
from dataservice.cluster.node import NodeCluster


class _Embedded:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_executors: weakref.WeakValueDictionary[int, LocalCluster] = weakref.WeakValueDictionary()
        self.latest: LocalCluster | None = None
        """Stays for the next loader. The others last while a loader uses them."""
        self.of_ranks: dict[tuple[str, int | None], NodeCluster] = {}


_by_process: dict[int, _Embedded] = {}


def embedded_cluster(executors: int | None) -> LocalCluster:
    state, count = _by_process.setdefault(os.getpid(), _Embedded()), executors or linux.usable_cores()
    with state.lock, linux.unpinned():
        cluster = state.by_executors.get(count)
        if cluster is None:
            cluster = state.by_executors[count] = EmbeddedCluster(count)
        revive(cluster)
        state.latest = cluster
        return cluster


def node_cluster(run: str, executors: int | None) -> NodeCluster:
    state = _by_process.setdefault(os.getpid(), _Embedded())
    with state.lock:
        if (run, executors) not in state.of_ranks:
            state.of_ranks[run, executors] = NodeCluster(run, executors)
        return state.of_ranks[run, executors]
