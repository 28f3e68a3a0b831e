"""The cluster that loaders share when they are given no service."""

import os
import threading
import weakref

from dataservice import linux
from dataservice.cluster.local import LocalCluster, revive


class _Embedded:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_executors: weakref.WeakValueDictionary[int, LocalCluster] = weakref.WeakValueDictionary()
        self.latest: LocalCluster | None = None
        """Stays for the next loader. The others last while a loader uses them."""


_by_process: dict[int, _Embedded] = {}


def embedded_cluster(executors: int | None) -> LocalCluster:
    state, count = _by_process.setdefault(os.getpid(), _Embedded()), executors or linux.usable_cores()
    with state.lock:
        cluster = state.by_executors.get(count)
        if cluster is None:
            cluster = state.by_executors[count] = LocalCluster(1, count)
        revive(cluster)
        state.latest = cluster
        return cluster
