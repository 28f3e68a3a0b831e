"""A worker's share of one stream: the splits that it has leased, is computing and holds."""

import bisect
from dataclasses import dataclass
from typing import NamedTuple

from dataservice.dataset.primitives.addresses import Address
from dataservice.wire.messages import address_message
from dataservice.wire.pace import Pace
from dataservice.worker.slots import Slot


@dataclass(frozen=True)
class Work:
    """Consecutive splits of a lease."""

    first: int
    stop: int
    end: int
    inputs: bytes
    records: bytes = b""
    """They go to the client with the lease's first frame."""
    backup: bool = False
    crashes: tuple[int, ...] = ()
    """The breadcrumb of each executor that died with it. After one, its splits run one by one."""

    def __len__(self) -> int:
        return self.stop - self.first

    def part(self, first: int, stop: int) -> "Work":
        records = self.records if first == self.first else b""
        return Work(first, stop, self.end, self.inputs, records, self.backup, self.crashes)


class Held(NamedTuple):
    slot: Slot
    splits: int
    elements: int
    failed: bool
    noted: bool
    sizes: bytes
    records: bytes


class LeasedStream:
    def __init__(self, address: Address, pace: Pace, sequential: bool, gpus: int) -> None:
        self.address, self.pace, self.gpus = address, pace, gpus
        self.address_message = address_message(address)
        self.sequential = sequential
        """A shard: its splits run one after another, on the executor that has it open."""
        self.executor: int | None = None
        self.queue: list[Work] = []
        self.running: dict[int, int] = {}
        self.held: dict[int, Held] = {}
        """Both by first split."""
        self.held_bytes = self.held_splits = 0
        self.needed_from = 0
        self.finished = False
        """No further split of it is of use."""

    @property
    def queued(self) -> int:
        return sum(map(len, self.queue))

    def enqueue(self, work: Work) -> None:
        work = work.part(min(max(work.first, self.needed_from), work.stop), work.stop)
        if work and not self.finished:
            bisect.insort(self.queue, work, key=lambda work: work.first)

    def start(self, splits: int) -> Work:
        work = self.queue.pop(0)
        stop = min(work.stop, work.first + (1 if work.crashes else splits))
        self.enqueue(work.part(stop, work.stop))
        self.running[work.first] = stop - work.first
        return work.part(work.first, stop)

    @property
    def awaited(self) -> bool:
        """Whether the reader must have the next queued split before any that this worker has begun."""
        work = self.queue[0]
        return work.backup or work.first < min((*self.held, *self.running), default=work.stop)

    def hold(self, first: int, held: Held) -> None:
        self.drop(first)
        self.held[first] = held
        self.held_bytes += held.slot.size
        self.held_splits += held.splits

    def drop(self, first: int) -> None:
        held = self.held.pop(first, None)
        if held is not None:
            self.held_bytes -= held.slot.size
            self.held_splits -= held.splits
            held.slot.unpin()

    def drop_below(self, split: int) -> None:
        for first in [first for first, held in self.held.items() if first + held.splits <= split]:
            self.drop(first)

    def skip_to(self, split: int) -> bool:
        """Drops the queued splits below this one. Returns whether any that it was the first to lease was overtaken."""
        self.needed_from = max(self.needed_from, split)
        passed = [work for work in self.queue if work.first < split]
        del self.queue[: len(passed)]
        for work in passed:
            self.enqueue(work)
        return any(not work.backup for work in passed)

    def finish(self) -> None:
        self.finished = True
        self.queue.clear()
