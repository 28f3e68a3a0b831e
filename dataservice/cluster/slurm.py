"""Reads a Slurm allocation from the environment."""

import collections
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from dataservice import arguments
from dataservice.cluster.hostlist import expand_counts, expand_hosts
from dataservice.cluster.launchers import variable
from dataservice.cluster.resolver import DISPATCHER, ClusterResolver
from dataservice.cluster.spec import ClusterSpec
from dataservice.errors import InvalidArgument
from dataservice.rpc.addresses import join_address

MAX_TASKS = 1 << 20
_PORTS = range(20_000, 30_000)  # below those that Linux hands out

Value = TypeVar("Value")


class SlurmClusterResolver(ClusterResolver):
    """A resolver for a dispatcher on the first node of a Slurm allocation.

    In a heterogeneous job, the node and the job id are those of group 0. Node names must resolve to addresses. For a
    worker or a command, write `--dispatcher slurm` or `--dispatcher slurm://PORT`.

    `cluster_spec` raises `FailedPrecondition` outside an allocation. It raises `InvalidArgument` if `jobs` asks for
    more tasks than there are, or if a host list has more than 65,536 hosts or a name of more than 253 characters.

    Examples:
        >>> import os
        >>> from dataservice.cluster import SlurmClusterResolver
        >>> os.environ.update(SLURM_JOB_ID="41234", SLURM_JOB_NODELIST="n[08-09]", SLURM_TASKS_PER_NODE="2,1")
        >>> SlurmClusterResolver().cluster_spec()
        ClusterSpec({'dispatcher': ['n08:21234']})
        >>> SlurmClusterResolver({"trainer": 1, "worker": 2}).cluster_spec().as_dict()["worker"]
        ['n08:8889', 'n09:8888']

    Args:
        jobs: A number of tasks for each name. The allocation's tasks are assigned to these names in order, node by
            node and group by group. This is a layout for your own servers, which each task can work out alone.
        port: The dispatcher's port. The default is 20000 plus the job id modulo 10000, so that jobs can share a node.
        task_port: The port of each node's first task in `jobs`. The node's further tasks get the next ports.

    Raises:
        InvalidArgument: `jobs` has the name "dispatcher", which takes no task.
    """

    def __init__(
        self, jobs: Mapping[str, int] | None = None, *, port: int | None = None, task_port: int = 8888
    ) -> None:
        if not isinstance(jobs, Mapping | None):
            raise TypeError(f"jobs must be a dict from names to numbers of tasks, not {type(jobs).__name__}")
        self._jobs = {
            arguments.text("a job's name", name): arguments.integer(f"the size of the job {name!r}", size, 0, MAX_TASKS)
            for name, size in (jobs or {}).items()
        }
        if DISPATCHER in self._jobs:
            raise InvalidArgument(f"leave {DISPATCHER!r} out of jobs: it is on the first node, and takes no task")
        self._port = arguments.optional_integer("port", port, 1, 65535)
        self._task_port = arguments.integer("task_port", task_port, 1, 65535)

    def cluster_spec(self) -> ClusterSpec:
        groups = _groups()
        host = _read("SLURM_JOB_NODELIST" + groups[0], _some_hosts)[0]
        port = self._port or _PORTS[_read("SLURM_JOB_ID" + groups[0], int) % len(_PORTS)]
        cluster = {DISPATCHER: [join_address(host, port)]}
        tasks = self._tasks(groups)
        for name, size in self._jobs.items():
            cluster[name] = list(itertools.islice(tasks, size))
            if len(cluster[name]) < size:
                found = sum(map(len, cluster.values())) - 1
                raise InvalidArgument(f"jobs asks for {sum(self._jobs.values())} tasks, and Slurm gave {found}")
        return ClusterSpec(cluster)

    def _tasks(self, groups: list[str]) -> Iterator[str]:
        used: collections.Counter[str] = collections.Counter()
        for group in groups:
            hosts = _read("SLURM_JOB_NODELIST" + group, _some_hosts)
            counts = _read("SLURM_TASKS_PER_NODE" + group, expand_counts)
            if len(hosts) != len(counts):
                raise InvalidArgument(
                    f"SLURM_JOB_NODELIST{group} has {len(hosts)} nodes, and SLURM_TASKS_PER_NODE{group} "
                    f"{len(counts)}. Use jobs in the batch script, or in a step that runs on all nodes"
                )
            for host, count in zip(hosts, counts, strict=True):
                for _ in range(count):
                    port = arguments.integer(f"the port of a task on {host}", self._task_port + used[host], 1, 65535)
                    used[host] += 1
                    yield join_address(host, port)


def _groups() -> list[str]:
    """The endings of the variables' names: a heterogeneous job has one set for each group."""
    endings = (f"_HET_GROUP_{number}" for number in itertools.count())
    return list(itertools.takewhile(lambda ending: "SLURM_JOB_NODELIST" + ending in os.environ, endings)) or [""]


def _some_hosts(text: str) -> list[str]:
    if not (hosts := expand_hosts(text)):
        raise InvalidArgument(f"the host list {text!r:.200} names no host")
    return hosts


def _read(name: str, parse: Callable[[str], Value]) -> Value:
    text = variable(name, "Start this program with sbatch, salloc or srun")
    try:
        return parse(text)
    except ValueError as error:
        raise InvalidArgument(f"in {name}, {error}") from None
