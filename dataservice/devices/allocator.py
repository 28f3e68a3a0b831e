"""Grants GPUs: takes each decision under the ledger's lock, and stores it before it takes effect."""

import contextlib
import os
import threading
import time
from collections.abc import Collection, Iterator

from dataservice import arguments
from dataservice.devices import nvml
from dataservice.devices.gpu import Gpu
from dataservice.devices.grants import Assignment, Grants, Record, choose
from dataservice.devices.inventory import Listing, discover
from dataservice.devices.ledger import Ledger
from dataservice.errors import Cancelled, DeadlineExceeded, InvalidArgument

MAX_WAIT_SECONDS = 120.0
MAX_OWNER_LENGTH = 256
POLL_SECONDS = 0.05


class GpuAllocator:
    """Grants each GPU of this host to at most one owner, among all processes that share the ledger. Thread-safe.

    `gpus` limits it to some indices or UUIDs. With a `name`, a later allocator can `recover` its grants if it dies.
    """

    def __init__(
        self, gpus: Listing | None = None, *, name: str | None = None, ledger: str | os.PathLike[str] | None = None
    ) -> None:
        self._ledger = Ledger(ledger, name)
        self._inventory = discover(gpus)
        self._lock = threading.RLock()
        self._record: Record = {}
        self._closed = False

    def assign(
        self, owner: str, count: int, *, timeout: float = MAX_WAIT_SECONDS, cancel: threading.Event | None = None
    ) -> Assignment:
        """Waits only if the GPUs of owners that are shutting down would make up the number."""
        request = Request(self, owner, count, timeout)
        cancel = cancel or threading.Event()
        while not cancel.is_set():
            if (assignment := request.attempt()) is not None:
                return assignment
            cancel.wait(POLL_SECONDS)
        raise request.cancelled()

    def mark_stopping(self, owner: str) -> None:
        """Says that the owner will soon be released, so that its GPUs are worth waiting for."""
        with self._lock:
            if owner in self._record:
                with self._locked():
                    self._commit(self._own().stopping(owner))

    def release(self, owner: str) -> None:
        """Does nothing for an owner without a grant."""
        with self._lock:
            if owner in self._record:
                with self._locked():
                    self._commit(self._own().releasing(owner))

    def recover(self, owners: Collection[str]) -> dict[str, Assignment]:
        """Takes back all the grants of a dead allocator of this name, or none. Call it before the first `assign`."""
        if isinstance(owners, str):
            raise TypeError("owners must be a collection of names, not one string")
        with self._lock, self._locked():
            host = self._read()
            left = self._ledger.left_behind()
            self._commit(host.recovering(left, owners))
            return {owner: self._own().assignment(owner) for owner in left}

    def allowed(self) -> tuple[Gpu, ...]:
        """The GPUs that this allocator may grant."""
        return self._inventory.allowed

    def assigned(self, owner: str | None = None) -> tuple[Gpu, ...]:
        """The GPUs of one owner, or else all allowed GPUs that are granted, by any allocator of the host."""
        if owner is not None:
            return self._own().assignment(owner).allowed
        with self._host() as host:
            return host.assigned()

    def free_count(self) -> int:
        return len(self.allowed()) - len(self.assigned())

    def close(self) -> None:
        """Releases every grant, and cancels the requests that wait."""
        with self._lock:
            self._closed = True
            self._record = {}
            self._ledger.close()

    def __enter__(self) -> "GpuAllocator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _try_assign(self, owner: str, count: int) -> Assignment | None:
        memory = None
        while True:
            with self._lock:
                self._check_open()
                if self._own().is_met(owner, count):
                    return self._own().assignment(owner)
                with self._host() as host:
                    if (free := host.candidates(owner, count)) is None:
                        return None
                    if memory is not None or len(free) == count:
                        self._commit(host.granting(owner, choose(free, count, memory or {})))
                        return self._own().assignment(owner)
            memory = nvml.free_memory()  # outside the locks, since waking the driver can take seconds

    def _own(self) -> Grants:
        return Grants(self._inventory, self._record)

    def _check_open(self) -> None:
        if self._closed:
            raise Cancelled("the GPU allocator is closed")

    def _locked(self) -> contextlib.AbstractContextManager[None]:
        self._check_open()
        return self._ledger.locked()

    def _read(self) -> Grants:
        others = self._ledger.others()
        if self._record and not self._ledger.is_stored():  # something has cleaned the folder
            self._ledger.store(self._record)
        return Grants(self._inventory, self._record, others)

    @contextlib.contextmanager
    def _host(self) -> Iterator[Grants]:
        if not self._inventory.allowed:  # a host without GPUs needs no ledger
            yield self._own()
            return
        with self._lock, self._locked():
            yield self._read()

    def _commit(self, record: Record) -> None:
        self._ledger.store(record)
        self._record = record


class Request:
    """One call of `assign`, for whoever does its waiting."""

    def __init__(self, allocator: GpuAllocator, owner: str, count: int, timeout: float) -> None:
        if not 0 < len(arguments.text("owner", owner)) <= MAX_OWNER_LENGTH:
            raise InvalidArgument(f"owner must have 1 to {MAX_OWNER_LENGTH} characters, not {len(owner)}")
        if not 0 <= arguments.real("timeout", timeout) <= MAX_WAIT_SECONDS:
            raise InvalidArgument(f"timeout must be from 0 to {MAX_WAIT_SECONDS:g} seconds, not {timeout}")
        self.owner = owner
        self._count = arguments.integer("count", count)
        self._allocator = allocator
        self._timeout = float(timeout)
        self._deadline = time.monotonic() + timeout

    def attempt(self) -> Assignment | None:
        """None means: ask again."""
        assignment = self._allocator._try_assign(self.owner, self._count)
        if assignment is None and time.monotonic() >= self._deadline:
            raise DeadlineExceeded(
                f"not enough GPUs for {self.owner!r}: {self._count} requested, {self._allocator.free_count()} "
                f"available, and the owners that are shutting down released too few within {self._timeout:g} s"
            )
        return assignment

    def cancelled(self) -> Cancelled:
        return Cancelled(f"the request of {self.owner!r} for GPUs was cancelled")
