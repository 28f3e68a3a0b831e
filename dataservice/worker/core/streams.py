"""A worker's share of one stream: the splits that it has leased, is computing and holds."""

import bisect
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.wire.messages import address_message
from dataservice.wire.pace import Pace
from dataservice.worker.core.slots import Slot


@dataclass(frozen=True)
class Work:
    """Consecutive splits of a lease."""

    first: int
    stop: int
    end: int
    """The position at which the lease's last split ends."""
    inputs: bytes
    records: bytes = b""
    """They go to the client with the lease's first frame."""
    is_backup: bool = False
    """Whether another task has leased the same splits, and is late."""
    crashes: tuple[int, ...] = ()
    """The current sample of each executor that died with this work. After a crash, its splits run one by one."""

    def __len__(self) -> int:
        return self.stop - self.first

    def part(self, first: int, stop: int) -> "Work":
        if first == self.first and stop == self.stop:
            return self
        records = self.records if first == self.first else b""
        return Work(first, stop, self.end, self.inputs, records, self.is_backup, self.crashes)


class HeldFrame(NamedTuple):
    """The output of one run. It has a pin on its slot."""

    slot: Slot
    splits: int
    elements: int
    has_failed: bool
    has_notes: bool
    sizes: bytes
    records: bytes


class LeasedStream:
    def __init__(self, address: Address, pace: Pace, is_shard: bool, gpus: int) -> None:
        self.address = address
        self.address_message = address_message(address)
        self.pace = pace
        self.gpus = gpus
        self.is_shard = is_shard
        """The splits of a shard run one after another, on the executor that has the shard open."""
        self.executor: int | None = None
        self.queue: list[Work] = []
        self.running: dict[int, int] = {}
        """By first split, the number of splits of each run."""
        self.held: dict[int, HeldFrame] = {}
        """By first split."""
        self.held_bytes = 0
        self.held_splits = 0
        self.needed_from = 0
        self._needed_below = ENDLESS
        self.is_finished = False
        """Whether no split of it is of use any more."""

    @property
    def queued_splits(self) -> int:
        return sum(map(len, self.queue))

    @property
    def running_splits(self) -> int:
        return sum(self.running.values())

    @property
    def ready_splits(self) -> int:
        """Those of the held splits that come before every running one."""
        first_running = min(self.running, default=ENDLESS)
        return sum(frame.splits for first, frame in self.held.items() if first < first_running)

    @property
    def is_empty(self) -> bool:
        return not (self.queue or self.running or self.held)

    def enqueue(self, work: Work) -> None:
        first = max(work.first, self.needed_from)
        stop = min(work.stop, self._needed_below)
        if first < stop and not self.is_finished:
            bisect.insort(self.queue, work.part(first, stop), key=lambda work: work.first)

    def start(self, splits: int) -> Work:
        """Takes at most this many splits from the head of the queue."""
        work = self.queue.pop(0)
        stop = min(work.stop, work.first + (1 if work.crashes else splits))
        self.enqueue(work.part(stop, work.stop))
        self.running[work.first] = stop - work.first
        return work.part(work.first, stop)

    @property
    def is_awaited(self) -> bool:
        """Whether the reader must have the next queued split before any that this worker has begun."""
        work = self.queue[0]
        return work.is_backup or all(work.first < first for first in itertools.chain(self.held, self.running))

    def hold(self, first: int, frame: HeldFrame) -> None:
        self.drop(first)
        self.held[first] = frame
        self.held_bytes += frame.slot.size
        self.held_splits += frame.splits

    def drop(self, first: int) -> None:
        frame = self.held.pop(first, None)
        if frame is not None:
            self.held_bytes -= frame.slot.size
            self.held_splits -= frame.splits
            frame.slot.unpin()

    def drop_below(self, split: int) -> None:
        for first in [first for first, frame in self.held.items() if first + frame.splits <= split]:
            self.drop(first)

    def skip_to(self, split: int) -> bool:
        """Drops the queued splits below this one. Returns whether this task had been the first to lease any."""
        self.needed_from = max(self.needed_from, split)
        passed = [work for work in self.queue if work.first < split]
        del self.queue[: len(passed)]
        for work in passed:
            self.enqueue(work)
        return any(not work.is_backup for work in passed)

    def end_at(self, split: int) -> None:
        """A shard has ended or failed before this split. A lease of earlier splits may still be on its way."""
        self._needed_below = min(self._needed_below, split)
        queued = self.queue
        self.queue = []
        for work in queued:
            self.enqueue(work)

    def finish(self) -> None:
        self.is_finished = True
        self.queue.clear()
