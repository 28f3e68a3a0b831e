"""Starts and finds the processes of a cluster. The names in `__all__` are public.

A resolver asks a scheduler where the dispatcher is, and can be passed as the `service` of a loader. Only `RayCluster`
starts processes. See docs/operations/schedulers.md.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dataservice._protos.cluster_pb2 import ClusterDef
    from dataservice.cluster.kubernetes import KubernetesClusterResolver
    from dataservice.cluster.launchers import TFConfigClusterResolver, TorchrunClusterResolver
    from dataservice.cluster.ray_cluster import RayCluster
    from dataservice.cluster.ray_resolver import RayClusterResolver
    from dataservice.cluster.resolver import ClusterResolver, SimpleClusterResolver, UnionClusterResolver
    from dataservice.cluster.slurm import SlurmClusterResolver
    from dataservice.cluster.spec import ClusterSpec

__all__ = [
    "ClusterDef",
    "ClusterResolver",
    "ClusterSpec",
    "KubernetesClusterResolver",
    "RayCluster",
    "RayClusterResolver",
    "SimpleClusterResolver",
    "SlurmClusterResolver",
    "TFConfigClusterResolver",
    "TorchrunClusterResolver",
    "UnionClusterResolver",
]

# Imported on first use, since every server loads this package.
_MODULES = {
    "ClusterDef": "_protos.cluster_pb2",
    "ClusterResolver": "cluster.resolver",
    "ClusterSpec": "cluster.spec",
    "KubernetesClusterResolver": "cluster.kubernetes",
    "RayCluster": "cluster.ray_cluster",
    "RayClusterResolver": "cluster.ray_resolver",
    "SimpleClusterResolver": "cluster.resolver",
    "SlurmClusterResolver": "cluster.slurm",
    "TFConfigClusterResolver": "cluster.launchers",
    "TorchrunClusterResolver": "cluster.launchers",
    "UnionClusterResolver": "cluster.resolver",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'dataservice.cluster' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"dataservice.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
