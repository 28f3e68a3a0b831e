"""The jobs of a cluster, and the address of each of their tasks."""

from collections.abc import Mapping, Sequence
from typing import Any

from dataservice import arguments
from dataservice._protos.cluster_pb2 import ClusterDef
from dataservice.errors import InvalidArgument, NotFound

_MAX_INDEX = 2**31 - 1


def _tasks(job: str, given: Any) -> dict[int, str]:
    if not isinstance(given, list | tuple | Mapping):
        raise TypeError(f"the tasks of the job {job!r} must be a list or a dict, not {type(given).__name__}")
    tasks = {}
    for key, address in given.items() if isinstance(given, Mapping) else enumerate(given):
        index = arguments.integer(f"a task index of the job {job!r}", key, 0, _MAX_INDEX)
        tasks[index] = arguments.text(f"the address of task {index} of the job {job!r}", address)
    return dict(sorted(tasks.items()))


class ClusterSpec:
    """An immutable description of a cluster: its jobs, and the address of each of their tasks.

    Here a job is a role such as "dispatcher" or "worker", and a task is one process with that role.

    Examples:
        >>> from dataservice.cluster import ClusterSpec
        >>> spec = ClusterSpec({"dispatcher": ["head:5050"], "worker": {3: "d:5051"}})
        >>> spec.jobs
        ['dispatcher', 'worker']

    Args:
        cluster: A dict from each job's name to a list of addresses, or to a dict from task indices to addresses.
            Another spec or a `ClusterDef` also works.

    Raises:
        TypeError: `cluster` or a part of it has the wrong type.
        InvalidArgument: A task index is negative, or a `ClusterDef` has two jobs with one name.
    """

    def __init__(self, cluster: "Mapping[str, Sequence[str] | Mapping[int, str]] | ClusterSpec | ClusterDef") -> None:
        jobs: Mapping[str, Any]
        if isinstance(cluster, ClusterSpec):
            jobs = cluster._jobs
        elif isinstance(cluster, ClusterDef):
            jobs = {}
            for job in cluster.job:
                if job.name in jobs:
                    raise InvalidArgument(f"the ClusterDef has two jobs named {job.name!r}")
                jobs[job.name] = dict(job.tasks)
        elif isinstance(cluster, Mapping):
            jobs = cluster
        else:
            raise TypeError(f"cluster must be a dict, a ClusterSpec or a ClusterDef, not {type(cluster).__name__}")
        self._jobs: dict[str, dict[int, str]] = {
            arguments.text("a job's name", name): _tasks(name, tasks) for name, tasks in jobs.items()
        }

    @property
    def jobs(self) -> list[str]:
        """The names of the jobs."""
        return list(self._jobs)

    def num_tasks(self, job_name: str) -> int:
        """Counts the tasks of a job.

        Examples:
            >>> from dataservice.cluster import ClusterSpec
            >>> ClusterSpec({"worker": ["a:5051", "b:5051"]}).num_tasks("worker")
            2

        Args:
            job_name: The job's name.

        Returns:
            The number of tasks. Gaps between their indices do not count.

        Raises:
            NotFound: The cluster has no such job.
        """
        return len(self._job(job_name))

    def task_indices(self, job_name: str) -> list[int]:
        """Lists the indices of a job's tasks.

        Examples:
            >>> from dataservice.cluster import ClusterSpec
            >>> ClusterSpec({"worker": {3: "d:5051", 0: "a:5051"}}).task_indices("worker")
            [0, 3]

        Args:
            job_name: The job's name.

        Returns:
            The indices, in rising order.

        Raises:
            NotFound: The cluster has no such job.
        """
        return list(self._job(job_name))

    def task_address(self, job_name: str, task_index: int) -> str:
        """Looks up the address of one task.

        Examples:
            >>> from dataservice.cluster import ClusterSpec
            >>> ClusterSpec({"worker": ["a:5051", "b:5051"]}).task_address("worker", 1)
            'b:5051'

        Args:
            job_name: The job's name.
            task_index: The task's index in that job.

        Returns:
            The task's "host:port".

        Raises:
            NotFound: The cluster has no such job or task.
        """
        tasks = self._job(job_name)
        if arguments.integer("task_index", task_index) not in tasks:
            raise NotFound(f"the job {job_name!r} has no task {task_index}")
        return tasks[task_index]

    def as_dict(self) -> dict[str, list[str] | dict[int, str]]:
        """Converts the spec to a dict, which the constructor takes again.

        Examples:
            >>> from dataservice.cluster import ClusterSpec
            >>> ClusterSpec({"dispatcher": {0: "head:5050"}, "worker": {3: "d:5051"}}).as_dict()
            {'dispatcher': ['head:5050'], 'worker': {3: 'd:5051'}}

        Returns:
            The tasks of each job. They are a list if their indices run from 0 without a gap, and otherwise a dict.
        """
        return {
            name: list(tasks.values()) if max(tasks, default=-1) + 1 == len(tasks) else dict(tasks)
            for name, tasks in self._jobs.items()
        }

    def as_cluster_def(self) -> ClusterDef:
        """Converts the spec to a protocol buffer, which the constructor takes again.

        Examples:
            >>> from dataservice.cluster import ClusterSpec
            >>> spec = ClusterSpec({"worker": ["a:5051"], "dispatcher": ["head:5050"]})
            >>> [job.name for job in spec.as_cluster_def().job]
            ['dispatcher', 'worker']

        Returns:
            The message `ClusterDef` of `protos/cluster.proto`, with the jobs sorted by name.
        """
        definition = ClusterDef()
        for name, tasks in sorted(self._jobs.items()):
            definition.job.add(name=name, tasks=tasks)
        return definition

    def _job(self, name: str) -> dict[int, str]:
        if arguments.text("job_name", name) not in self._jobs:
            raise NotFound(f"the cluster has no job {name!r}. Its jobs are {self.jobs}")
        return self._jobs[name]

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def __eq__(self, other: object) -> bool:
        return self._jobs == other._jobs if isinstance(other, ClusterSpec) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset((name, *tasks.items()) for name, tasks in self._jobs.items()))

    def __repr__(self) -> str:
        return f"ClusterSpec({self.as_dict()!r})"
