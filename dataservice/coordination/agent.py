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
    """One incarnation of one task in a named group. Making it joins the group. Thread-safe.

    `address` is a dispatcher's, or that of `python -m dataservice.coordination`. `timeout` bounds the wait for the
    service to come up, and is the default of every other wait. The group fails if this task is silent for
    `heartbeat_timeout` seconds. A `with` block ends in `shutdown()`, or reports the exception that ended it.

    Once the group has failed, calls raise its GroupError. Once the service is lost, they raise Unavailable.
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
        """Waits until every task has called this, and returns the devices of each."""
        if isinstance(devices, str):
            raise TypeError(f"devices must be a list of strings, such as [{devices!r}]")
        own = pb.GroupTaskDevices(names=[limits.name("a device's name", device) for device in devices])
        request = pb.WaitForAllTasksRequest(devices=limits.devices(own), timeout=self._seconds(timeout))
        return [list(listed.names) for listed in self._membership.call("WaitForAllTasks", request).devices]

    def barrier(self, name: str, *, tasks: Iterable[int] | None = None, timeout: float | None = None) -> None:
        """Waits for all tasks, or for `tasks`. It fails for all of them when the first one's timeout passes."""
        limits.name("a barrier's name", name)
        request = pb.BarrierRequest(name=name, tasks=self._subset(tasks), timeout=self._seconds(timeout))
        self._membership.call("Barrier", request)

    def cancel_barrier(self, name: str, *, tasks: Iterable[int] | None = None) -> None:
        """Takes the place of this task's arrival. The barrier raises Cancelled in the others, now or when they come."""
        limits.name("a barrier's name", name)
        self._membership.call("CancelBarrier", pb.CancelBarrierRequest(name=name, tasks=self._subset(tasks)))

    def insert_key_value(self, key: str, value: str | bytes, *, overwrite: bool = False) -> None:
        """A key is a path, in which repeated, leading and trailing slashes do not count."""
        key = limits.key(key)
        if not isinstance(value, str | bytes):
            raise TypeError(f"the value of key {key!r} must be a string or bytes, not {type(value).__name__}")
        limits.value_size(key, value)
        stored = pb.StoredValue(text=value) if isinstance(value, str) else pb.StoredValue(data=value)
        request = pb.InsertKeyValueRequest(key=key, value=stored, overwrite=bool(overwrite))
        self._membership.call("InsertKeyValue", request)

    def get_key_value(self, key: str, *, timeout: float | None = None) -> Any:
        """Waits until the key exists, and returns the string or the bytes that were inserted."""
        request = pb.GetKeyValueRequest(key=limits.key(key), timeout=self._seconds(timeout))
        value = self._membership.call("GetKeyValue", request).value
        return value.text if value.HasField("text") else value.data

    def delete_key_value(self, key: str) -> None:
        """Deletes the key and every key below it. A key that does not exist is no error."""
        self._membership.call("DeleteKeyValue", pb.DeleteKeyValueRequest(key=limits.key(key)))

    def report_error(self, error: BaseException | str) -> None:
        """Fails the group, unless it has failed already."""
        if isinstance(error, BaseException):
            error = "".join(traceback.format_exception_only(error)).strip()
        request = pb.ReportErrorToServiceRequest(message=valid_text(arguments.text("error", error)))
        with contextlib.suppress(GroupError):
            self._membership.call("ReportErrorToService", request)

    def check(self) -> None:
        """Raises the group's first error, or the loss of the service. It makes no call, so it suits every step."""
        self._membership.check()

    def on_error(self, callback: Callable[[DataServiceError], object]) -> None:
        """Calls `callback` once with what `check` would raise: in the agent's thread, or here if it is known."""
        arguments.function("callback", callback)
        self._membership.on_error(callback)

    def shutdown(self, *, timeout: float | None = None) -> None:
        """Waits until every task has called this, and leaves. The group fails if one has not come in time."""
        self._membership.leave("ShutdownTask", pb.ShutdownTaskRequest(timeout=self._seconds(timeout)))
        self.check()

    def reset(self) -> None:
        """Leaves at once without failing the group, so that a new Agent can take this task's place."""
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
