"""Turns the `service` argument into a dispatcher's address, and something that looks after its servers."""

import functools
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from dataservice.client.read.meter import Meter
from dataservice.cluster import restarts
from dataservice.cluster.embedded import embedded_cluster, node_cluster
from dataservice.cluster.local import LocalCluster, check_open, check_running
from dataservice.cluster.resolver import ClusterResolver
from dataservice.errors import DataServiceError
from dataservice.integrations.world import World
from dataservice.rpc.addresses import split_address
from dataservice.rpc.tokens import Token

Service: TypeAlias = str | LocalCluster | ClusterResolver

_RESOLVE_AGAIN_SECONDS = 5.0


class Trouble(NamedTuple):
    """Since when, and why, no element can come."""

    since: float
    cause: str
    is_of_worker: bool = False
    """Whether the dispatcher answers, and names a worker that does not."""


class ServiceAddress(NamedTuple):
    address: str
    tend: Callable[[], object] | None = None
    """Is called while there is trouble, and may raise, or return a new address. It keeps a LocalCluster alive."""
    replacement: "Callable[[Trouble], ServiceAddress | None] | None" = None
    """Is called while there is trouble, and may give another service to go on with."""
    token: Token | None = None
    """If it is given, the dataset's secrets travel sealed with it."""


def check_service(service: Service) -> None:
    """It asks nobody."""
    if isinstance(service, LocalCluster):
        check_open(service)
    elif isinstance(service, str):
        split_address(service)
    elif not isinstance(service, ClusterResolver):
        kinds = 'an address such as "localhost:5050", a LocalCluster or a ClusterResolver'
        raise TypeError(f"a service is {kinds}, not {service!r:.200}")


def address_of_service(service: Service, timeout: float | None) -> ServiceAddress:
    check_service(service)
    if isinstance(service, str):
        service = restarts.owners.get(service, service)
    if isinstance(service, LocalCluster):
        return ServiceAddress(service.address, functools.partial(check_running, service))
    return _resolved(service, timeout) if isinstance(service, ClusterResolver) else ServiceAddress(service)


def _resolved(resolver: ClusterResolver, timeout: float | None) -> ServiceAddress:
    """A scheduler may start the dispatcher again elsewhere."""
    from dataservice.cluster.resolve import await_dispatcher, dispatcher_address  # loads every resolver

    address = await_dispatcher(resolver, timeout)
    asked_at = time.monotonic()

    def ask_again() -> str | None:
        nonlocal asked_at
        if time.monotonic() - asked_at > _RESOLVE_AGAIN_SECONDS:
            asked_at = time.monotonic()
            try:
                return dispatcher_address(resolver)
            except restarts.ServerFailed:
                raise
            except DataServiceError:
                return None
        return None

    return ServiceAddress(address, ask_again)


def is_remote(service: Service | None) -> bool:
    """Whether its workers were started by someone else."""
    return service is not None and not isinstance(service, LocalCluster)


def shares_machine(world: World) -> bool:
    return world.size > 1 and bool(world.run)


def address_on_demand(world: World, executors: int | None, meter: Meter, is_for_forks: bool) -> ServiceAddress:
    """With `is_for_forks`, the executors will be forks of this program, so the cluster is this rank's own."""
    if shares_machine(world) and not is_for_forks:
        shared = node_cluster(world.run, executors, len(world.neighbours))
        return ServiceAddress(shared.ensure(), tending(meter, shared.note_progress, shared.ensure))
    cluster = embedded_cluster(executors, is_for_forks)
    return ServiceAddress(cluster.address, tending(meter, cluster.note_progress, cluster.revive))


def tending(meter: Meter, note_progress: Callable[[], None], revive: Callable[[], object]) -> Callable[[], object]:
    """A server that is killed is restarted any number of times, as long as the loop gets elements in between."""
    elements_before = meter.usage().elements

    def tend() -> object:
        nonlocal elements_before
        elements = meter.usage().elements
        if elements != elements_before:
            elements_before = elements
            note_progress()
        return revive()

    return tend
