"""The interface of a cluster resolver, and the two that ask no scheduler."""

import abc
import itertools

from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import InvalidArgument

DISPATCHER = "dispatcher"
WORKER = "worker"
DISPATCHER_PORT = 5050


class ClusterResolver(abc.ABC):
    """Says where a cluster's tasks are. As a `service`, it stands for task 0 of the job `dispatcher`."""

    _changes = False
    """Whether a task that is missing now may be there later."""
    _gives_protocol = False
    """Whether an address without grpc+tls:// means that there is no TLS. A scheduler cannot know."""

    @abc.abstractmethod
    def cluster_spec(self) -> ClusterSpec:
        """The cluster as it is now. Nothing is cached."""


def spec_of(resolver: ClusterResolver) -> ClusterSpec:
    spec = resolver.cluster_spec()
    if not isinstance(spec, ClusterSpec):
        raise TypeError(f"{type(resolver).__name__}.cluster_spec() returned {type(spec).__name__}, not a ClusterSpec")
    return spec


class SimpleClusterResolver(ClusterResolver):
    """Always gives the same spec."""

    _gives_protocol = True

    def __init__(self, cluster_spec: ClusterSpec) -> None:
        if not isinstance(cluster_spec, ClusterSpec):
            raise TypeError(f"cluster_spec must be a ClusterSpec, not {type(cluster_spec).__name__}")
        self._spec = cluster_spec

    def cluster_spec(self) -> ClusterSpec:
        return self._spec


class UnionClusterResolver(ClusterResolver):
    """Merges what several resolvers give.

    A job that is a list in all of them is concatenated in order. One that is a dict in any is merged by index: gaps
    stay, and an index that two of them have is a KeyError.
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
