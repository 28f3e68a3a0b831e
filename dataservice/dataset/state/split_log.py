"""Keeps the recent counts of every stream of an epoch, from which any recent position gets its cursor."""

import collections
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import Address, Passes
from dataservice.dataset.primitives.inputs import BEGINNING, Chunk, Start
from dataservice.dataset.state.cursor import Span, Starts, Unreachable, Walk, starts_of
from dataservice.dataset.state.trace import ROW, Record, Trace
from dataservice.errors import FailedPrecondition

NOT_DETERMINISTIC = (
    "Going on would repeat or lose samples. User code must keep and drop the same samples on every run: "
    "retry a flaky read inside the function rather than skip it with ignore_errors"
)


class Mark(NamedTuple):
    cursor: Any
    checks: dict[str, int]
    """Splits that were used in part must come out the same again, and then so does this."""


class _Base(NamedTuple):
    position: int
    starts: Starts
    finished_shards: list[Address]
    passes: list[tuple[Address, Passes]]


class SplitLog:
    """For the stream at `address`, from the position that `cursor` leads to. Thread-safe."""

    def __init__(self, plan: Plan, address: Address, position: int = 0, cursor: Any = None) -> None:
        self.plan = plan
        self.address = address
        self._first = starts_of(plan, address, cursor)
        if cursor is None and (floor := plan.stages[address.stage].floor):
            # The epoch was resumed with a change within its first split, which starts there now.
            self._first[address] = Start(0, floor)
        self.first_position = self._first.get(address, BEGINNING).position
        """That of the split from which it is read."""
        self._bases = collections.deque([_Base(position, self._first, [], [])])
        self._traces: dict[Address, Trace] = {}
        self._sources: dict[Address | None, set[Address]] = collections.defaultdict(set)
        self._differing: tuple[Address, int] | None = None
        self._lock = threading.RLock()

    def recorder(self, address: Address, reader: Address | None = None, passes: Passes = ()) -> "Recorder":
        return Recorder(self.add, address, reader, passes, self._first.get(address, BEGINNING))

    def add(self, record: Record) -> None:
        with self._lock:
            trace = self._traces.get(record.address)
            if trace is None:
                trace = self._traces[record.address] = Trace(record)
                self._sources[record.reader].add(record.address)
            if (split := trace.add(record)) is not None and self._differing is None:
                self._differing = record.address, split

    def needs_counts(self, address: Address) -> bool:
        """Positions in the last stage are arithmetic if it keeps its count."""
        return address != self.address or bool(self.plan.stages[address.stage].tail)

    def records(self) -> list[Record]:
        with self._lock:
            return [trace.record() for trace in self._traces.values()]

    def _walk_to(self, address: Address, split: int) -> tuple[Any, Walk]:
        position = self.plan.stages[address.stage].start_of(split)
        with self._walking(None) as walk:
            return walk.split(address, split, Span(position, position)), walk

    def at_split(self, address: Address, split: int) -> Mark:
        """For any stream, all of whose splits below this one have been recorded since the latest base."""
        cursor, walk = self._walk_to(address, split)
        return Mark(cursor, walk.checks)

    def repeats(self, address: Address, split: int, mark: Mark) -> bool:
        """Whether the records since then lead to the same place."""
        cursor, walk = self._walk_to(address, split)
        return cursor == mark.cursor and walk.agrees(mark.checks)

    def at(self, position: int, exactly: bool = False) -> tuple[Any, Walk]:
        """The cursor from the start of the position's split, or `exactly` from there if the stage keeps its count."""
        stage = self.plan.stages[self.address.stage]
        with self._walking(position) as walk:
            if stage.tail:
                return walk.position(self.address, Span(position, position)), walk
            split = position // stage.split_length
            low = position if exactly else stage.start_of(split)
            return walk.split(self.address, split, Span(low, low)), walk

    def mark_at(self, position: int) -> Mark | None:
        """What a resume at the position needs. None if that is too long ago."""
        with self._lock:
            if position < self._bases[0].position:
                return None
            return Mark(self.at(position)[0], self.at(position, exactly=True)[1].checks)

    @contextmanager
    def _walking(self, position: int | None) -> Iterator[Walk]:
        with self._lock:
            base = next(base for base in reversed(self._bases) if position is None or base.position <= position)
            try:
                yield Walk(self.plan, base.starts, self._traces)
            except (Unreachable, IndexError):
                raise self.mismatch() from None

    def expect_repeats(self) -> None:
        """Forgets the differences so far, which were in splits that nobody had used."""
        self._differing = None

    def mismatch(self, when: str = "when it was computed again") -> FailedPrecondition:
        what = "a split that had been used in part"
        if self._differing is not None:
            address, split = self._differing
            stage = self.plan.stages[address.stage]
            what = f"split {split} of stage {address.stage} (which ends in {stage.last.label})"
            if stage.reads_shards:
                what += f", in shard {address.shard},"
        return FailedPrecondition(f"{what} gave other samples {when}. {NOT_DETERMINISTIC}")

    def settle(self, position: int, keep_from: int) -> tuple[int, Any] | None:
        """Later cursors are found from this position. None will be asked for below `keep_from`.

        Returns the position and its cursor, if the position is new.
        """
        if position <= self._bases[-1].position:
            return None
        cursor, walk = self.at(position)
        self._settle(position, cursor, walk, keep_from)
        return position, cursor

    def settle_at_split(self, split: int) -> Any:
        """The same for a split log that is asked only by split. Returns the cursor."""
        position = self.plan.stages[self.address.stage].start_of(split)
        cursor, walk = self._walk_to(self.address, split)
        self._settle(position, cursor, walk, position)
        return cursor

    def _settle(self, position: int, cursor: Any, walk: Walk, keep_from: int) -> None:
        with self._lock:
            starts = starts_of(self.plan, self.address, cursor)
            self._bases.append(_Base(position, starts, walk.finished_shards, walk.passes))
            while len(self._bases) > 1 and self._bases[1].position <= keep_from:
                self._bases.popleft()
                self._forget_below(self._bases[0])

    def _forget_below(self, base: _Base) -> None:
        for address, start in base.starts.items():
            if address in self._traces:
                self._traces[address].forget_below(start.split)
        for address in base.finished_shards:
            self._forget(address)
        for reader, passes in base.passes:
            for source in list(self._sources.get(reader, ())):
                own = self._traces[source].passes[: len(passes)]
                if own[:-1] == passes[:-1] and own < passes:
                    self._forget(source)

    def _forget(self, address: Address) -> None:
        for source in self._sources.pop(address, ()):
            self._forget(source)
        trace = self._traces.pop(address, None)
        if trace is not None and trace.reader in self._sources:
            self._sources[trace.reader].discard(address)


class Recorder:
    """Makes the records of one stream from its chunks, in order."""

    def __init__(
        self, enter: Callable[[Record], object], address: Address, reader: Address | None, passes: Passes, start: Start
    ) -> None:
        self._enter = enter
        self.address = address
        self.start = start
        self._latest = Record(address, reader, passes, start.split, start.position)
        self._split = start.split
        self.position = start.position

    def chunk(self, chunk: Chunk) -> None:
        """Before a limit of skips cuts it short."""
        if self._latest.failed:
            return
        skips = [(skip.split, skip.step) for skip in chunk.skips]
        failed = chunk.failure is not None
        self._latest = Record(*self._latest[:3], self._split, self.position, chunk.sizes, skips, False, failed)
        self._split += len(chunk.sizes) // ROW
        self.position += chunk.count
        self._enter(self._latest)

    def cut_in(self, split: int) -> None:
        """Which later splits shared a chunk with that one depends on timing."""
        sizes = self._latest.sizes[: (split + 1 - self._latest.first_split) * ROW]
        self._latest = self._latest._replace(sizes=sizes, failed=True)
        self._enter(self._latest)

    @property
    def has_failed(self) -> bool:
        return self._latest.failed

    def end(self) -> None:
        if not self._latest.failed:
            self._enter(Record(*self._latest[:3], self._split, self.position, ended=True))
