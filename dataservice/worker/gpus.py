"""A worker's GPUs. They are looked for on a thread, since waking the driver can take seconds."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from dataservice import last_error
from dataservice._protos.dispatcher_pb2 import GpuUse
from dataservice.devices.allocator import GpuAllocator
from dataservice.devices.background import BackgroundAllocator
from dataservice.devices.gpu import Gpu
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError


class Gpus:
    """Only `allowed` and `close` wait. Calls take effect in their order."""

    def __init__(self, listing: str | None) -> None:
        self._listing = listing
        self._thread = ThreadPoolExecutor(1, "gpus")
        self._allocator: BackgroundAllocator | None = None
        self._allowed: tuple[Gpu, ...] = ()
        self._closed = False

    def _found(self) -> BackgroundAllocator:
        if self._allocator is None:
            allocator = GpuAllocator(self._listing)
            self._allowed = allocator.allowed()
            self._allocator = BackgroundAllocator(allocator)
        return self._allocator

    def look(self) -> Future[BackgroundAllocator]:
        return self._thread.submit(self._found)

    def allowed(self) -> tuple[Gpu, ...]:
        self.look().result()
        return self._allowed

    def uses(self, granted: set[str]) -> list[GpuUse]:
        """As far as it has looked."""
        return [
            GpuUse(name=gpu.name, uuid=gpu.uuid, model=gpu.model or "", granted=gpu.uuid in granted)
            for gpu in self._allowed
        ]

    def assign(self, owner: str, count: int, answered: Callable[[Assignment | DataServiceError], None]) -> None:
        def ask() -> None:
            try:
                self._found().assign(owner, count, answered)
            except DataServiceError as error:
                answered(error)

        self._submit(ask)

    def mark_stopping(self, owner: str) -> None:
        self._submit(functools.partial(self._tell, "mark_stopping", owner))

    def release(self, owner: str) -> None:
        self._submit(functools.partial(self._tell, "release", owner))

    def _tell(self, what: str, owner: str) -> None:
        if self._allocator is not None:
            getattr(self._allocator, what)(owner)

    def _submit(self, call: Callable[[], None]) -> None:
        if not self._closed:
            self._thread.submit(last_error.failing_on_errors()(call))

    def close(self) -> None:
        self._closed = True
        self._thread.shutdown()
        if self._allocator is not None:
            self._allocator.close()
