"""Tells where a named device of any task sits, and asks each remote task only once."""

import contextlib
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from dataservice import arguments
from dataservice._protos.devices_pb2 import DevicesStatus, GetDevicesRequest
from dataservice.devices.inventory import Listing, discover
from dataservice.devices.service import status_of
from dataservice.errors import Cancelled, DataServiceError, NotFound
from dataservice.rpc.channel import Channel

_NAMES_IN_ERRORS = 16


@dataclass(frozen=True)
class Link:
    device: str
    kind: str


@dataclass(frozen=True)
class Locality:
    """What the driver does not tell is None."""

    device: str
    uuid: str | None
    host: str
    numa_node: int | None
    bus: str | None
    links: tuple[Link, ...]
    """To the task's other GPUs, the closest first."""


class DeviceResolver:
    """Tells where a device of any task sits: on which host and NUMA node, and how it is linked to the task's GPUs.

    The resolver is thread-safe. It asks a remote task once for all its devices, and caches the answer. A call that
    fails is not cached.

    Examples:
        >>> from dataservice.devices import DeviceResolver
        >>> resolver = DeviceResolver({"worker/1": "node1:5051"}, own_task="worker/0")
        >>> resolver.locality("GPU:0", "worker/0").numa_node
        0

    Args:
        tasks: The address of a worker for each task's name. It is read whenever a task is not in the cache, so you
            may change it later.
        own_task: The name of this process, whose devices are looked up locally.
        gpus: Limits the local GPUs, as it does for a `GpuAllocator`.
        timeout: The most seconds to wait for a remote task, or None for no limit.
    """

    def __init__(
        self,
        tasks: Mapping[str, str] | None = None,
        own_task: str = "",
        *,
        gpus: Listing | None = None,
        timeout: float | None = 10.0,
    ) -> None:
        if tasks is not None and not isinstance(tasks, Mapping):
            raise TypeError(f"tasks must map task names to addresses, not be a {type(tasks).__name__}")
        self._tasks = {} if tasks is None else tasks
        self._own_task = arguments.text("own_task", own_task)
        self._timeout = arguments.seconds("timeout", timeout)
        self._local = _localities(status_of(discover(gpus).allowed))
        self._lock = threading.Lock()
        self._remote: dict[str, Future[list[Locality]]] = {}

    def locality(self, device: str, task: str = "") -> Locality:
        """Looks up one device.

        Examples:
            >>> from dataservice.devices import DeviceResolver
            >>> DeviceResolver().locality("GPU:0").links[0]
            Link(device='GPU:1', kind='switch')

        Args:
            device: "CPU:0", a GPU such as "GPU:3", a MIG instance such as "GPU:3/1", or a UUID.
            task: The name of the task that has the device. By default it is this process.

        Returns:
            An object with `device`, `uuid`, `host`, `numa_node`, `bus` and `links`. What the driver does not tell is
            None. Each link has the `device` at its other end and a `kind`, and the closest links come first.

            From close to far, the kinds are "nvlink", "board" (one board), "switch" (one PCIe switch), "switches",
            "host-bridge", "numa-node" (several host bridges), "system" (between NUMA nodes) and "unknown".

        Raises:
            NotFound: The task or the device is unknown.
            Unavailable: The task's worker cannot be reached.
            DeadlineExceeded: The task's worker did not answer within the resolver's `timeout`.
        """
        wanted = arguments.text("device", device).strip().lower()
        is_local = arguments.text("task", task) in ("", self._own_task)
        known = self._local if is_local else self._devices_of(task)
        for locality in known:
            if wanted in (name.lower() for name in (locality.device, locality.uuid) if name):
                return locality
        whose = "this task" if is_local else f"the task {task!r}"
        raise NotFound(f"{whose} has no device {device!r}. It has {_some([one.device for one in known])}")

    def localities(self, devices: Iterable[tuple[str, str]]) -> list[Locality]:
        """Looks up several devices. It stops at the first error, and then asks no later task.

        Examples:
            >>> from dataservice.devices import DeviceResolver
            >>> resolver = DeviceResolver(own_task="worker/0")
            >>> [found.device for found in resolver.localities([("CPU:0", ""), ("GPU:1", "worker/0")])]
            ['CPU:0', 'GPU:1']

        Args:
            devices: Pairs of (device, task), as `locality` takes them.

        Returns:
            What `locality` returns for each pair, in order.

        Raises:
            NotFound: A task or a device is unknown.
        """
        found = []
        for pair in devices:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"devices must hold (device, task) pairs, not {pair!r}")
            found.append(self.locality(*pair))
        return found

    def clear_task(self, task: str) -> None:
        """Forgets the cached devices of one task, and an answer that is still on its way. Call it after a restart.

        Examples:
            >>> from dataservice.devices import DeviceResolver
            >>> tasks = {"worker/1": "node1:5051"}
            >>> resolver = DeviceResolver(tasks)
            >>> tasks["worker/1"] = "node2:5051"  # the task has restarted on another host
            >>> resolver.clear_task("worker/1")

        Args:
            task: The task's name.
        """
        with self._lock:
            self._remote.pop(task, None)

    def _devices_of(self, task: str) -> list[Locality]:
        fresh: Future[list[Locality]] = Future()
        with self._lock:
            answer = self._remote.setdefault(task, fresh)
        if answer is fresh:
            try:
                fresh.set_result(self._ask(task))
            except BaseException as error:
                with self._lock:
                    if self._remote.get(task) is fresh:
                        del self._remote[task]
                interrupted = Cancelled(f"the call to the task {task!r} was interrupted")
                fresh.set_exception(error if isinstance(error, Exception) else interrupted)
                raise
        return answer.result()

    def _ask(self, task: str) -> list[Locality]:
        if (address := self._tasks.get(task)) is None:
            raise NotFound(f"there is no task {task!r}. The known tasks are: {_some(list(self._tasks))}")
        try:
            with contextlib.closing(Channel("Devices", address, noun="device service")) as channel:
                return _localities(channel.call("GetStatus", GetDevicesRequest(), DevicesStatus, self._timeout))
        except DataServiceError as error:
            raise type(error)(f"cannot list the devices of the task {task!r}: {error}") from None


def _localities(status: DevicesStatus) -> list[Locality]:
    return [
        Locality(
            device.name,
            device.uuid or None,
            status.host,
            device.numa_node if device.HasField("numa_node") else None,
            device.bus or None,
            tuple(Link(link.device, link.kind) for link in device.links),
        )
        for device in status.devices
    ]


def _some(names: list[str]) -> str:
    shown = ", ".join(map(repr, names[:_NAMES_IN_ERRORS])) or "none"
    more = len(names) - _NAMES_IN_ERRORS
    return f"{shown} and {more} more" if more > 0 else shown
