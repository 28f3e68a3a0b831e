"""The cluster that loaders share when they are given no service."""

import os
import threading
import weakref

from dataservice import linux
from dataservice.cluster.local import EmbeddedCluster
from dataservice.cluster.node import NodeCluster


class _Embedded:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_executors: weakref.WeakValueDictionary[int, EmbeddedCluster] = weakref.WeakValueDictionary()
        self.latest: EmbeddedCluster | None = None
        """Stays for the next loader. The others last while a loader uses them."""
        self.of_ranks: dict[tuple[str, int | None], NodeCluster] = {}


_by_process: dict[int, _Embedded] = {}


def embedded_cluster(executors: int | None) -> EmbeddedCluster:
    """A cluster that has been given up is replaced, so that a later loader gets a new try."""
    state = _by_process.setdefault(os.getpid(), _Embedded())
    count = executors or linux.usable_cores()
    with state.lock, linux.unpinned():
        cluster = state.by_executors.get(count)
        if cluster is None or cluster.failure is not None:
            cluster = state.by_executors[count] = EmbeddedCluster(count)
        cluster.revive()
        state.latest = cluster
        return cluster


def node_cluster(run: str, executors: int | None) -> NodeCluster:
    state = _by_process.setdefault(os.getpid(), _Embedded())
    with state.lock:
        cluster = state.of_ranks.get((run, executors))
        if cluster is None or cluster.failure is not None:
            cluster = state.of_ranks[run, executors] = NodeCluster(run, executors)
        return cluster
