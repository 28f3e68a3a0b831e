"""The cluster that loaders share when they are given no service."""

import os
import threading
import weakref

from dataservice import executor_count, linux
from dataservice.cluster.local import EmbeddedCluster
from dataservice.cluster.node import NodeCluster

_KEPT_FOR_FORKS = 2


class _Embedded:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.by_executors: weakref.WeakValueDictionary[tuple[int, bool], EmbeddedCluster] = (
            weakref.WeakValueDictionary()
        )
        self.latest: dict[EmbeddedCluster, None] = {}
        """These stay for the next loaders. The others last while a loader uses them."""
        self.of_ranks: dict[tuple[str, int | None], NodeCluster] = {}


_by_process: dict[int, _Embedded] = {}


def embedded_cluster(executors: int | None, is_for_forks: bool) -> EmbeddedCluster:
    """A cluster that has been given up is replaced, so that a later loader gets a new try."""
    state = _by_process.setdefault(os.getpid(), _Embedded())
    count = executors or executor_count.for_machine(ranks=1)
    with state.lock, linux.unpinned():
        cluster = state.by_executors.get((count, is_for_forks))
        if cluster is None or cluster.failure is not None:
            cluster = state.by_executors[count, is_for_forks] = EmbeddedCluster(count, is_for_forks)
        cluster.revive()
        # A fork's job lasts one epoch, and training and validation may have different numbers of executors.
        kept = [other for other in state.latest if other is not cluster and other.is_for_forks]
        state.latest = dict.fromkeys([*kept[-_KEPT_FOR_FORKS:], cluster])
        return cluster


def node_cluster(run: str, executors: int | None, ranks: int) -> NodeCluster:
    state = _by_process.setdefault(os.getpid(), _Embedded())
    with state.lock:
        cluster = state.of_ranks.get((run, executors))
        if cluster is None or cluster.failure is not None:
            cluster = state.of_ranks[run, executors] = NodeCluster(run, executors, ranks)
        return cluster
