"""Turns the `service` argument into a dispatcher's address, and something that looks after its servers."""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dataservice import linux
from dataservice.cluster.embedded import embedded_cluster, node_cluster
from dataservice.cluster.local import LocalCluster, check_open, check_running, revive
from dataservice.integrations.world import World
from dataservice.rpc.addresses import split_address

Service: TypeAlias = str | LocalCluster


class Site(NamedTuple):
    address: str
    tend: Callable[[], object] | None = None
    """Is called while there is trouble, and may raise, or return a new address. It keeps a LocalCluster alive."""


def site_of(service: Service) -> Site:
    if isinstance(service, LocalCluster):
        check_open(service)
        return Site(service.address, functools.partial(check_running, service))
    split_address(service)
    return Site(service)


def is_remote(service: Service | None) -> bool:
    """Whether its workers were started by someone else."""
    return service is not None and not isinstance(service, LocalCluster)


def shares_machine(world: World) -> bool:
    return linux.IS_LINUX and world.size > 1 and bool(world.run)


def site_on_demand(world: World, executors: int | None) -> Site:
    if shares_machine(world):
        shared = node_cluster(world.run, executors)
        return Site(shared.ensure(), shared.ensure)
    cluster = embedded_cluster(executors)
    return Site(cluster.address, functools.partial(revive, cluster))
