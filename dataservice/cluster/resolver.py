"""The interface of a cluster resolver, and the two that ask no scheduler."""

import abc
import itertools

from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import InvalidArgument

DISPATCHER = "dispatcher"
WORKER = "worker"
DISPATCHER_PORT = 5050


class ClusterResolver(abc.ABC):
    """The base class of objects that say where a cluster's tasks are. A subclass defines `cluster_spec`.

    As the `service` of a loader, a resolver stands for task 0 of the job "dispatcher". The loader asks again every 5
    seconds while it can get no elements.

    The program uses TLS if the address begins with "grpc+tls://". A scheduler's addresses cannot say so. The program
    therefore also uses TLS if `DATASERVICE_TLS_CA` is set, except with the simple resolver and the one for Ray.

    Examples:
        >>> from dataservice.cluster import ClusterResolver, ClusterSpec
        >>> class HostsResolver(ClusterResolver):
        ...     def __init__(self, hosts):
        ...         self.hosts = hosts
        ...     def cluster_spec(self):
        ...         return ClusterSpec({"dispatcher": [f"{self.hosts[0]}:5050"]})
        >>> HostsResolver(["head", "node1"]).cluster_spec()
        ClusterSpec({'dispatcher': ['head:5050']})
    """

    _changes = False
    """Whether a task that is missing now may be there later."""
    _gives_protocol = False
    """Whether an address without grpc+tls:// means that there is no TLS. A scheduler cannot know."""

    @abc.abstractmethod
    def cluster_spec(self) -> ClusterSpec:
        """Describes the cluster as it is now. Nothing is cached.

        Examples:
            >>> from dataservice.cluster import ClusterSpec, SimpleClusterResolver
            >>> resolver = SimpleClusterResolver(ClusterSpec({"dispatcher": ["head:5050"]}))
            >>> resolver.cluster_spec().task_address("dispatcher", 0)
            'head:5050'

        Returns:
            The cluster's jobs, and the addresses of their tasks.
        """


def spec_of(resolver: ClusterResolver) -> ClusterSpec:
    spec = resolver.cluster_spec()
    if not isinstance(spec, ClusterSpec):
        raise TypeError(f"{type(resolver).__name__}.cluster_spec() returned {type(spec).__name__}, not a ClusterSpec")
    return spec


class SimpleClusterResolver(ClusterResolver):
    """A resolver that always gives the same spec.

    Examples:
        >>> from dataservice.cluster import ClusterSpec, SimpleClusterResolver
        >>> SimpleClusterResolver(ClusterSpec({"dispatcher": ["head:5050"]})).cluster_spec()
        ClusterSpec({'dispatcher': ['head:5050']})

    Args:
        cluster_spec: The spec to give.

    Raises:
        TypeError: `cluster_spec` is not a `ClusterSpec`.
    """

    _gives_protocol = True

    def __init__(self, cluster_spec: ClusterSpec) -> None:
        if not isinstance(cluster_spec, ClusterSpec):
            raise TypeError(f"cluster_spec must be a ClusterSpec, not {type(cluster_spec).__name__}")
        self._spec = cluster_spec

    def cluster_spec(self) -> ClusterSpec:
        return self._spec


class UnionClusterResolver(ClusterResolver):
    """A resolver that merges the specs of several others.

    A job that is a list in every spec's `as_dict()` is concatenated in order. A job that is a dict in any spec is
    merged by index. Gaps then stay, and `cluster_spec` raises `KeyError` for an index that two specs have.

    Examples:
        >>> from dataservice.cluster import ClusterSpec, SimpleClusterResolver, UnionClusterResolver
        >>> first = SimpleClusterResolver(ClusterSpec({"dispatcher": ["head:5050"], "worker": ["a:5051"]}))
        >>> second = SimpleClusterResolver(ClusterSpec({"worker": ["b:5051"]}))
        >>> UnionClusterResolver(first, second).cluster_spec()
        ClusterSpec({'dispatcher': ['head:5050'], 'worker': ['a:5051', 'b:5051']})

    Args:
        *resolvers: The resolvers to ask, in order.

    Raises:
        InvalidArgument: No resolver is given.
        TypeError: An argument is not a `ClusterResolver`.
    """

    def __init__(self, *resolvers: ClusterResolver) -> None:
        if not resolvers:
            raise InvalidArgument("a union needs at least one resolver")
        for number, resolver in enumerate(resolvers, 1):
            if not isinstance(resolver, ClusterResolver):
                raise TypeError(f"argument {number} must be a ClusterResolver, not {type(resolver).__name__}")
        self._resolvers = resolvers
        self._changes = any(resolver._changes for resolver in resolvers)
        self._gives_protocol = all(resolver._gives_protocol for resolver in resolvers)

    def cluster_spec(self) -> ClusterSpec:
        parts: dict[str, list[list[str] | dict[int, str]]] = {}
        for resolver in self._resolvers:
            for job, tasks in spec_of(resolver).as_dict().items():
                parts.setdefault(job, []).append(tasks)
        return ClusterSpec({job: _merged(job, tasks) for job, tasks in parts.items()})


def _merged(job: str, parts: list[list[str] | dict[int, str]]) -> dict[int, str]:
    lists = [part for part in parts if isinstance(part, list)]
    if len(lists) == len(parts):
        return dict(enumerate(itertools.chain(*lists)))
    merged: dict[int, str] = {}
    for part in parts:
        for index, address in part.items() if isinstance(part, dict) else enumerate(part):
            if index in merged:
                raise KeyError(f"task {index} of the job {job!r} is both {merged[index]} and {address}")
            merged[index] = address
    return merged
