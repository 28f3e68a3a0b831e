"""The public client of the coordination service, with one method for each call."""

import contextlib
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from dataservice import arguments
from dataservice._protos import coordination_pb2 as pb
from dataservice.coordination import limits
from dataservice.coordination.failure import GroupError
from dataservice.coordination.membership import Membership
from dataservice.errors import DataServiceError, InvalidArgument
from dataservice.wire.text import valid_text


class Agent:
    """Joins one process of a training job to a named group, as one of the group's numbered tasks.

    The first task to arrive starts the group and sets its size. Groups share nothing, so give each job its own name.
    A group ends with its last task, and its keys and barriers go with it.

    A `with` block ends in `shutdown()`. If an exception ends the block, the agent reports it to the group and leaves.
    An agent is thread-safe, and Ctrl-C interrupts its waits. Once the group has failed, every call raises its
    `GroupError`. Once the service is lost, every call raises `Unavailable`.

    Examples:
        Here, threads stand in for the processes of a job.

        >>> from concurrent.futures import ThreadPoolExecutor
        >>> from dataservice.coordination import Agent
        >>> def train(rank):
        ...     with Agent(cluster.address, "my-job", task=rank, num_tasks=2) as agent:
        ...         if rank == 0:
        ...             agent.insert_key_value("checkpoint", "step-100")
        ...         return agent.get_key_value("checkpoint")
        >>> with ds.LocalCluster(workers=0) as cluster, ThreadPoolExecutor() as pool:
        ...     list(pool.map(train, range(2)))
        ['step-100', 'step-100']

    Args:
        address: The "host:port" of a dispatcher, or of `python -m dataservice.coordination`.
        group: The group's name, of at most 1 KiB.
        task: This process's number in the group, from 0.
        num_tasks: The size of the group, up to 4,096.
        timeout: The most seconds to wait for the service to come up, and the default for every later wait. Any
            timeout must be more than 0, and at most 30 days.
        heartbeat_timeout: The seconds of silence from this task after which the group fails. The task sends three
            heartbeats in that time, so raise it for thousands of tasks.

    Raises:
        Unavailable: The service did not come up within `timeout`.
        FailedPrecondition: A running group of this name already has this task, or has another size.
        GroupError: The group failed before this task came.
        ResourceExhausted: The service already has 1,024 groups.
    """

    def __init__(
        self,
        address: str,
        group: str,
        *,
        task: int,
        num_tasks: int,
        timeout: float = 300.0,
        heartbeat_timeout: float = 10.0,
    ) -> None:
        self._num_tasks = arguments.integer("num_tasks", num_tasks, 1, limits.MAX_TASKS)
        self._timeout = limits.seconds("timeout", timeout)
        registration = pb.RegisterTaskRequest(
            group=limits.name("a group's name", group),
            task=arguments.integer("task", task, 0, self._num_tasks - 1),
            num_tasks=self._num_tasks,
            heartbeat_timeout=limits.seconds("heartbeat_timeout", heartbeat_timeout),
            timeout=self._timeout,
        )
        self._membership = Membership(address, registration)

    def wait_for_all_tasks(self, devices: Iterable[str] = (), *, timeout: float | None = None) -> list[list[str]]:
        """Waits until every task has called this, and exchanges the names of the tasks' devices.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster, Agent(cluster.address, "job", task=0, num_tasks=1) as agent:
            ...     agent.wait_for_all_tasks(["gpu:0", "gpu:1"])
            [['gpu:0', 'gpu:1']]

        Args:
            devices: The names of this task's devices, of at most 8 KiB in all.
            timeout: The most seconds to wait. The default is the agent's.

        Returns:
            Each task's list of names, in the order of the tasks.

        Raises:
            DeadlineExceeded: Some tasks did not come in time. The message names them.
        """
        if isinstance(devices, str):
            raise TypeError(f"devices must be a list of strings, such as [{devices!r}]")
        own = pb.GroupTaskDevices(names=[limits.name("a device's name", device) for device in devices])
        request = pb.WaitForAllTasksRequest(devices=limits.devices(own), timeout=self._seconds(timeout))
        return [list(listed.names) for listed in self._membership.call("WaitForAllTasks", request).devices]

    def barrier(self, name: str, *, tasks: Iterable[int] | None = None, timeout: float | None = None) -> None:
        """Waits until all tasks, or the chosen ones, have reached the barrier of this name.

        A name can be used again. A task's n-th call meets the others' n-th call, also after a call that failed.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster, Agent(cluster.address, "job", task=0, num_tasks=1) as agent:
            ...     agent.barrier("checkpoint saved", timeout=60)

        Args:
            name: The barrier's name, of at most 1 KiB.
            tasks: The tasks that meet here, which include this one. By default it is the whole group.
            timeout: The most seconds to wait. The default is the agent's.

        Raises:
            DeadlineExceeded: The timeout of one waiting task has passed. All the barrier's tasks get this error, which
                names the missing ones. The group goes on.
            Cancelled: A task has called `cancel_barrier`.
            InvalidArgument: `tasks` lacks this task, or differs from what another task has passed.
            ResourceExhausted: The group has 1,024 barriers that some task has yet to reach.
        """
        limits.name("a barrier's name", name)
        request = pb.BarrierRequest(name=name, tasks=self._subset(tasks), timeout=self._seconds(timeout))
        self._membership.call("Barrier", request)

    def cancel_barrier(self, name: str, *, tasks: Iterable[int] | None = None) -> None:
        """Takes the place of this task's call of `barrier`. The other tasks get `Cancelled`, now or when they come.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster:
            ...     first, second = (Agent(cluster.address, "job", task=rank, num_tasks=2) for rank in range(2))
            ...     first.cancel_barrier("evaluate")
            ...     second.barrier("evaluate")
            Traceback (most recent call last):
            dataservice.errors.Cancelled: ...

        Args:
            name: The barrier's name.
            tasks: The tasks that the others pass to `barrier`.

        Raises:
            InvalidArgument: `tasks` lacks this task, or differs from what another task has passed.
        """
        limits.name("a barrier's name", name)
        self._membership.call("CancelBarrier", pb.CancelBarrierRequest(name=name, tasks=self._subset(tasks)))

    def insert_key_value(self, key: str, value: str | bytes, *, overwrite: bool = False) -> None:
        """Stores a value that every task of the group can read.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster, Agent(cluster.address, "job", task=0, num_tasks=1) as agent:
            ...     agent.insert_key_value("best/step", "100")
            ...     agent.insert_key_value("/best//step/", "200", overwrite=True)
            ...     agent.get_key_value("best/step")
            '200'

        Args:
            key: A path of at most 1 KiB. Repeated, leading and trailing slashes do not count.
            value: A string or bytes, of at most 1 MiB.
            overwrite: Whether to replace a value that the key already has.

        Raises:
            FailedPrecondition: The key exists, and `overwrite` is false.
            ResourceExhausted: The value is too large, the group would pass 65,536 keys or 64 MiB, or all groups
                together would pass 2 GiB.
        """
        key = limits.key(key)
        if not isinstance(value, str | bytes):
            raise TypeError(f"the value of key {key!r} must be a string or bytes, not {type(value).__name__}")
        limits.value_size(key, value)
        stored = pb.StoredValue(text=value) if isinstance(value, str) else pb.StoredValue(data=value)
        request = pb.InsertKeyValueRequest(key=key, value=stored, overwrite=bool(overwrite))
        self._membership.call("InsertKeyValue", request)

    def get_key_value(self, key: str, *, timeout: float | None = None) -> Any:
        """Waits until a key exists, and reads its value.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster, Agent(cluster.address, "job", task=0, num_tasks=1) as agent:
            ...     agent.insert_key_value("run/id", b"a7")
            ...     agent.get_key_value("run/id", timeout=60)
            b'a7'

        Args:
            key: The key's path.
            timeout: The most seconds to wait. The default is the agent's.

        Returns:
            The string or the bytes that were inserted.

        Raises:
            DeadlineExceeded: No task has inserted the key in time.
        """
        request = pb.GetKeyValueRequest(key=limits.key(key), timeout=self._seconds(timeout))
        value = self._membership.call("GetKeyValue", request).value
        return value.text if value.HasField("text") else value.data

    def delete_key_value(self, key: str) -> None:
        """Deletes a key and every key below it. A key that does not exist is no error.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster, Agent(cluster.address, "job", task=0, num_tasks=1) as agent:
            ...     agent.insert_key_value("losses/0", "2.5")
            ...     agent.delete_key_value("losses")
            ...     agent.insert_key_value("losses/0", "2.4")  # needs no overwrite

        Args:
            key: The key's path.
        """
        self._membership.call("DeleteKeyValue", pb.DeleteKeyValueRequest(key=limits.key(key)))

    def report_error(self, error: BaseException | str) -> None:
        """Fails the group, unless it has failed already. Every task then gets a `GroupError`.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster:
            ...     first, second = (Agent(cluster.address, "job", task=rank, num_tasks=2) for rank in range(2))
            ...     first.report_error("the loss is NaN")
            ...     second.barrier("next step")
            Traceback (most recent call last):
            dataservice.coordination.failure.GroupError: ...the loss is NaN...

        Args:
            error: An exception or a message.
        """
        if isinstance(error, BaseException):
            error = "".join(traceback.format_exception_only(error)).strip()
        request = pb.ReportErrorToServiceRequest(message=valid_text(arguments.text("error", error)))
        with contextlib.suppress(GroupError):
            self._membership.call("ReportErrorToService", request)

    def check(self) -> None:
        """Raises if the group has failed or the service is lost. It sends nothing, so call it at every step.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster, Agent(cluster.address, "job", task=0, num_tasks=1) as agent:
            ...     for batch in Dataset.range(8).batch(4):
            ...         agent.check()

        Raises:
            GroupError: A task has died or has reported an error.
            Unavailable: The service has stopped, or cannot be reached.
        """
        self._membership.check()

    def on_error(self, callback: Callable[[DataServiceError], object]) -> None:
        """Registers a function to call once when the group fails or the service is lost.

        Use it to end a process that is stuck in a collective operation, and so cannot call `check`.

        Examples:
            >>> import queue
            >>> from dataservice.coordination import Agent
            >>> errors = queue.Queue()
            >>> with ds.LocalCluster(workers=0) as cluster:
            ...     first, second = (Agent(cluster.address, "job", task=rank, num_tasks=2) for rank in range(2))
            ...     first.on_error(errors.put)
            ...     second.report_error("out of memory")
            ...     errors.get(timeout=60).source
            1

        Args:
            callback: Gets the error that `check` would raise. It runs in the agent's thread, or at once in this thread
                if the error is already known.
        """
        arguments.function("callback", callback)
        self._membership.on_error(callback)

    def shutdown(self, *, timeout: float | None = None) -> None:
        """Waits until every task has called this, and leaves the group. A `with` block ends in this.

        A task that exits without `shutdown` or `reset` fails the group.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster:
            ...     agent = Agent(cluster.address, "job", task=0, num_tasks=1)
            ...     agent.shutdown(timeout=60)

        Args:
            timeout: The most seconds to wait. The default is the agent's.

        Raises:
            GroupError: Some tasks did not come in time, which fails the group. Or the group had failed before.
        """
        self._membership.leave("ShutdownTask", pb.ShutdownTaskRequest(timeout=self._seconds(timeout)))
        self.check()

    def reset(self) -> None:
        """Leaves the group at once without failing it, so that a new `Agent` can take this task's place.

        Open barriers that include this task fail.

        Examples:
            >>> from dataservice.coordination import Agent
            >>> with ds.LocalCluster(workers=0) as cluster:
            ...     Agent(cluster.address, "job", task=0, num_tasks=1).reset()
            ...     with Agent(cluster.address, "job", task=0, num_tasks=1) as successor:
            ...         successor.barrier("started")
        """
        self._membership.leave("ResetTask", pb.ResetTaskRequest())

    def __enter__(self) -> "Agent":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if self._membership.has_left:
            return
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.shutdown()
            return
        try:
            with contextlib.suppress(DataServiceError):  # the caller's exception matters more
                self.report_error(error)
                self.reset()
        finally:
            self._membership.close()

    def _seconds(self, timeout: float | None) -> float:
        return self._timeout if timeout is None else limits.seconds("timeout", timeout)

    def _subset(self, tasks: Iterable[int] | None) -> list[int] | None:
        if tasks is None:
            return None
        if not (subset := {arguments.integer("each of tasks", task, 0, self._num_tasks - 1) for task in tasks}):
            raise InvalidArgument("a barrier needs at least one task. Pass tasks=None for the whole group")
        return sorted(subset)
