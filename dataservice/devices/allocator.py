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
    """Grants each GPU of this host to at most one owner, among all processes that share a ledger.

    The allocator is thread-safe. Its grants end at `close()`, at the end of a `with` block, or when the process dies.
    A method that needs the ledger raises `Unavailable` if the ledger cannot be used, and then nothing has changed.

    Examples:
        >>> from dataservice.devices import GpuAllocator
        >>> with GpuAllocator() as allocator:  # on a host with four GPUs
        ...     grant = allocator.assign("embedder", 2)
        ...     [gpu.name for gpu in grant.allowed], allocator.free_count()
        (['GPU:0', 'GPU:1'], 2)

    Args:
        gpus: Limits the allocator to some of the GPUs that `CUDA_VISIBLE_DEVICES` allows, as in `[0, 2]` or
            `"0,GPU-1c"`. An index is that of `nvidia-smi`, and a UUID may be shortened. By default there is no limit.
        name: Lets a later allocator of the same name `recover` the grants if this one dies. It has 1 to 100 letters,
            digits, dots, dashes or underscores.
        ledger: The folder in which all allocators of the host store their grants. The default is the value of
            `DATASERVICE_GPU_LEDGER`, or else `/tmp/dataservice-gpus`.

    Raises:
        InvalidArgument: An entry of `gpus` is unknown or hidden by `CUDA_VISIBLE_DEVICES`, or `name` is not valid.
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
        """Grants GPUs to an owner. An owner that asks again gets the same grant.

        The GPUs with the most free memory are granted first. Among GPUs within 256 MiB of each other, the group with
        the closest links wins. The call waits only if the GPUs of stopping owners would make up the number.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator() as allocator:  # on a host with four GPUs
            ...     grant = allocator.assign("embedder", 1)
            >>> len(grant.allowed), len(grant.denied), grant.environment
            (1, 3, {'CUDA_VISIBLE_DEVICES': 'GPU-...'})

        Args:
            owner: Any text of 1 to 256 characters.
            count: The number of GPUs. 0 denies all. A MIG instance is granted only to a request for 1.
            timeout: The most seconds to wait, up to 120.
            cancel: An event that ends the wait when it is set.

        Returns:
            The grant. It has the `allowed` GPUs, the host's other GPUs as `denied`, and the `environment` for a new
            process that should see only the allowed GPUs.

        Raises:
            ResourceExhausted: Too few GPUs are free, even with those of stopping owners.
            DeadlineExceeded: The stopping owners did not release enough GPUs within `timeout`.
            Cancelled: `cancel` was set, or the allocator is closed.
            FailedPrecondition: The owner already holds another number of GPUs, or is stopping.
        """
        request = Request(self, owner, count, timeout)
        cancel = cancel or threading.Event()
        while not cancel.is_set():
            if (assignment := request.attempt()) is not None:
                return assignment
            cancel.wait(POLL_SECONDS)
        raise request.cancelled()

    def mark_stopping(self, owner: str) -> None:
        """Says that an owner is shutting down, so that `assign` waits for its GPUs instead of refusing.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator(gpus=[0]) as allocator:
            ...     grant = allocator.assign("old", 1)
            ...     allocator.mark_stopping("old")
            ...     allocator.assign("new", 1, timeout=0.1)
            Traceback (most recent call last):
            dataservice.errors.DeadlineExceeded: not enough GPUs for 'new': 1 requested, 0 available, ...

        Args:
            owner: The owner. Nothing happens if it has no grant.
        """
        with self._lock:
            if owner in self._record:
                with self._locked():
                    self._commit(self._own().stopping(owner))

    def release(self, owner: str) -> None:
        """Frees the GPUs of one owner.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator(gpus=[0, 1]) as allocator:
            ...     grant = allocator.assign("embedder", 2)
            ...     allocator.release("embedder")
            ...     allocator.free_count()
            2

        Args:
            owner: The owner. Nothing happens if it has no grant.
        """
        with self._lock:
            if owner in self._record:
                with self._locked():
                    self._commit(self._own().releasing(owner))

    def recover(self, owners: Collection[str]) -> dict[str, Assignment]:
        """Takes back all the grants of a dead allocator that had the same name and user.

        Call it before the first `assign`, which replaces the dead allocator's record.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator(name="worker-0") as allocator:
            ...     allocator.recover(["embedder"])  # no earlier allocator has left any grants
            {}

        Args:
            owners: The owners that may still be running. They must include every owner in the record.

        Returns:
            The recovered grants, by owner.

        Raises:
            FailedPrecondition: The record has another owner, or a GPU that is no longer allowed or has been granted
                since. No grant is then recovered.
        """
        if isinstance(owners, str):
            raise TypeError("owners must be a collection of names, not one string")
        with self._lock, self._locked():
            host = self._read()
            left = self._ledger.left_behind()
            self._commit(host.recovering(left, owners))
            return {owner: self._own().assignment(owner) for owner in left}

    def allowed(self) -> tuple[Gpu, ...]:
        """Lists the GPUs that this allocator may grant, whether they are free or not.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator(gpus=[0, 2]) as allocator:
            ...     [gpu.name for gpu in allocator.allowed()]
            ['GPU:0', 'GPU:2']

        Returns:
            The GPUs. Each has a `uuid`, a `name`, an `index` as in `nvidia-smi`, a `minor` as in `/dev/nvidiaN`, a
            `model`, a `numa_node` and a `bus`. What the driver does not tell is None.
        """
        return self._inventory.allowed

    def assigned(self, owner: str | None = None) -> tuple[Gpu, ...]:
        """Lists the GPUs that are granted.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator() as ours, GpuAllocator() as theirs:
            ...     grants = ours.assign("embedder", 1), theirs.assign("decoder", 2)
            ...     len(ours.assigned("embedder")), len(ours.assigned())
            (1, 3)

        Args:
            owner: An owner of this allocator.

        Returns:
            The GPUs of `owner`. Without `owner`, all allowed GPUs that any allocator of the host has granted.
        """
        if owner is not None:
            return self._own().assignment(owner).allowed
        with self._host() as host:
            return host.assigned()

    def free_count(self) -> int:
        """Counts the GPUs that `assign` could grant now.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> with GpuAllocator() as allocator:  # on a host with four GPUs
            ...     allocator.free_count()
            4

        Returns:
            The number of allowed GPUs that no allocator of the host has granted.
        """
        return len(self.allowed()) - len(self.assigned())

    def close(self) -> None:
        """Releases every grant of this allocator, and cancels the requests that are waiting.

        Examples:
            >>> from dataservice.devices import GpuAllocator
            >>> allocator = GpuAllocator(gpus=[0])
            >>> grant = allocator.assign("embedder", 1)
            >>> allocator.close()
            >>> with GpuAllocator(gpus=[0]) as other:
            ...     other.free_count()
            1
        """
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
