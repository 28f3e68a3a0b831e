"""Decides who gets which GPU. It does no I/O, and returns a new record for the caller to store."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from dataservice.devices.gpu import Gpu
from dataservice.devices.inventory import Inventory
from dataservice.errors import FailedPrecondition, ResourceExhausted

SAME_MEMORY_BYTES = 256 << 20
"""Idle GPUs differ a little in free memory, which should not outweigh how close they are."""
_MAX_GROUPS = 20_000  # every choice among 16 GPUs


@dataclass(frozen=True)
class Grant:
    uuids: tuple[str, ...]
    stopping: bool = False


Record = Mapping[str, Grant]
"""One allocator's grants, by owner."""


@dataclass(frozen=True)
class Assignment:
    """What `GpuAllocator.assign` returns.

    Attributes:
        allowed: The GPUs that were granted.
        denied: Every other GPU of the host.
    """

    allowed: tuple[Gpu, ...]
    denied: tuple[Gpu, ...]
    """Every other GPU of the host."""

    @property
    def environment(self) -> dict[str, str]:
        """For a new process that should see only the allowed GPUs."""
        return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in self.allowed)}


@dataclass(frozen=True)
class Grants:
    """The host at one moment, as one allocator sees it."""

    inventory: Inventory
    own: Record
    others: Sequence[Grant] = ()

    def _taken(self, for_good: bool = False) -> set[str]:
        grants = (*self.own.values(), *self.others)
        return {uuid for grant in grants if not (for_good and grant.stopping) for uuid in grant.uuids}

    def assigned(self) -> tuple[Gpu, ...]:
        taken = self._taken()
        return tuple(gpu for gpu in self.inventory.allowed if gpu.uuid in taken)

    def assignment(self, owner: str) -> Assignment:
        uuids = self.own[owner].uuids if owner in self.own else ()
        by_uuid = {gpu.uuid: gpu for gpu in self.inventory.present}
        denied = tuple(gpu for gpu in self.inventory.present if gpu.uuid not in uuids)
        return Assignment(tuple(by_uuid[uuid] for uuid in uuids), denied)

    def is_met(self, owner: str, count: int) -> bool:
        """Whether the owner already has what it asks for."""
        grant = self.own.get(owner)
        if grant is None:
            return count == 0
        if grant.stopping:
            raise FailedPrecondition(f"{owner!r} asks for GPUs while it is shutting down. Release its grant first")
        if len(grant.uuids) != count:
            raise FailedPrecondition(
                f"{owner!r} asks for {_gpus(count)}, but holds {len(grant.uuids)}. Release its grant first"
            )
        return True

    def candidates(self, owner: str, count: int) -> list[Gpu] | None:
        """The free GPUs, if they are enough. None if they will be once the owners that are shutting down have gone."""
        # Most drivers show a process only one MIG instance.
        usable = [gpu for gpu in self.inventory.allowed if count == 1 or gpu.instance is None]
        taken = self._taken()
        kept = self._taken(for_good=True)
        free = [gpu for gpu in usable if gpu.uuid not in taken]
        if len(free) >= count:
            return free
        if sum(gpu.uuid not in kept for gpu in usable) >= count:
            return None
        reasons = [
            f"{len(usable) - len(free)} granted to other owners" if len(usable) > len(free) else "",
            "MIG instances are granted only singly" if len(usable) < len(self.inventory.allowed) else "",
            self.inventory.limit,
        ]
        summary = f"not enough GPUs for {owner!r}: {count} requested, {len(free)} available"
        raise ResourceExhausted("; ".join([summary, *filter(None, reasons)]))

    def granting(self, owner: str, gpus: Sequence[Gpu]) -> Record:
        return {**self.own, owner: Grant(tuple(gpu.uuid for gpu in gpus))}

    def stopping(self, owner: str) -> Record:
        return {name: replace(grant, stopping=True) if name == owner else grant for name, grant in self.own.items()}

    def releasing(self, owner: str) -> Record:
        return {name: grant for name, grant in self.own.items() if name != owner}

    def recovering(self, record: Record, owners: Collection[str]) -> Record:
        allowed = {gpu.uuid for gpu in self.inventory.allowed}
        taken = self._taken()
        for owner, grant in record.items():
            if owner not in owners:
                raise FailedPrecondition(f"no grant was recovered: the owner {owner!r} is not known")
            for uuid in grant.uuids:
                if uuid not in allowed or uuid in taken:
                    fault = "already assigned" if uuid in allowed else "not allowed"
                    raise FailedPrecondition(f"no grant was recovered: {uuid!r}, which {owner!r} held, is {fault}")
                taken.add(uuid)
        return {**self.own, **record}


def choose(free: Sequence[Gpu], count: int, memory: Mapping[str, int]) -> list[Gpu]:
    """Those with the most free memory. Among near equals, the group whose members are closest to each other."""

    def room(gpu: Gpu) -> int:
        return memory.get(gpu.uuid, 0)

    ranked = sorted(free, key=room, reverse=True)
    last = room(ranked[count - 1])
    certain = [gpu for gpu in ranked if room(gpu) > last + SAME_MEMORY_BYTES]
    equals = [gpu for gpu in ranked if abs(room(gpu) - last) <= SAME_MEMORY_BYTES]
    groups = itertools.islice(itertools.combinations(equals, count - len(certain)), _MAX_GROUPS)
    best = min(([*certain, *group] for group in groups), key=_spread)
    return [gpu for gpu in free if gpu in best]


def _spread(group: Sequence[Gpu]) -> int:
    return sum(one.distance_to(other) for one, other in itertools.combinations(group, 2))


def _gpus(count: int) -> str:
    return "1 GPU" if count == 1 else f"{count} GPUs"
