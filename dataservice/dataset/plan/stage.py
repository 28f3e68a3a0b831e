"""Computes the splits of one stage. The inline run and the executors both do it here."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from dataservice._native.loops import Along, pour
from dataservice._native.routing import consecutive
from dataservice.dataset.plan.caching import attach_caches
from dataservice.dataset.plan.held_generators import HeldGenerators
from dataservice.dataset.primitives import executor_hook, seeding
from dataservice.dataset.primitives.addresses import ENDLESS, Address, Positions
from dataservice.dataset.primitives.failure import USER_ERRORS, Failure, name_samples, record_origin
from dataservice.dataset.primitives.inputs import Skip
from dataservice.dataset.primitives.observer import Items
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.batching import Batch
from dataservice.dataset.steps.boundary import Boundary, own_steps
from dataservice.dataset.steps.files import ReadIndexedFiles
from dataservice.dataset.steps.gpu import GpuMap
from dataservice.dataset.steps.grouping import sorted_together
from dataservice.dataset.steps.index import divide_up
from dataservice.dataset.steps.mapping import IgnoreErrors, Map
from dataservice.dataset.steps.shards import ReadShards
from dataservice.dataset.steps.step import Step
from dataservice.errors import FailedPrecondition, ResourceExhausted

# Part of the sequence.
SPLIT_SIZE = 32
LONG_SPLIT_SIZE = 4096

MAX_SPLIT_ELEMENTS = 1 << 24

_RUNS_ANNOUNCED = 8


class Sink(Protocol):
    def add(self, element: Any, origin: int) -> None: ...
    def end_split(self) -> None: ...
    def __len__(self) -> int: ...


@dataclass
class Outcome:
    splits: int = 0
    failure: Failure | None = None
    skips: list[Skip] = field(default_factory=list)
    shard_ended: bool = False


class Stage:
    """Counted steps up to `head`, whose positions are cut into splits, and then the steps of `tail`."""

    def __init__(self, number: int, last: Step, split_size: int | None) -> None:
        self.number = number
        self.last = last
        self.steps = list(own_steps(last))
        self.boundaries = [step for step in self.steps if isinstance(step, Boundary)]
        self.tail = [step for step in self.steps if not step.counted]
        self.reads_shards = isinstance(last, ReadShards)
        self.head = self.tail[0].input if self.tail and not self.reads_shards else last
        self.has_code = any(step.has_code for step in self.steps)
        self.seeded = any(step.may_draw or isinstance(step, Map) for step in self.steps)
        self.has_setup = any(isinstance(step, Map) and step.has_setup for step in self.steps)
        self.gpus = max((step.gpus for step in self.steps if isinstance(step, GpuMap)), default=0)
        self._reads_ahead = any(step.reads_ahead and step.counted for step in self.steps)
        threaded = any(isinstance(step, Map) and step.is_threaded and step.counted for step in self.steps)
        self.overlaps = threaded and not self._reads_ahead
        """Whether a split's calls start while the last ones of the split before are still waiting."""
        self._limits = {step.number: step.limit for step in self.tail if isinstance(step, IgnoreErrors)}
        self.skipping = list(self._limits)
        resplits = [step.split_size for step in self.boundaries if step.split_size is not None]
        usual = LONG_SPLIT_SIZE if any(step.wants_long_splits for step in self.tail) else SPLIT_SIZE
        samples = sorted_together(self.tail) or min(resplits, default=split_size or usual)
        self.split_length = divide_up(samples, self.head.weight)
        """How many positions of `head` make a split."""
        has_given_size = split_size is not None or bool(resplits)
        gives_batches = not self.tail and any(isinstance(step, Batch) for step in self.steps)
        self.may_split_by_batch = gives_batches and not (has_given_size or any(s.works_by_split for s in self.steps))
        """Whether a split is one batch, if this is the last stage."""
        self.is_before_spread = False
        self.seed_number = number
        self.floor = 0
        """Both differ only after a resume with a change: the number that it had, and its first position since."""
        self.renumbered: dict[int, int] = {}
        """In a variant with more steps than the job's plan: the accounts of its time there, by those here."""
        self.splits_before = sum(step.splits_before for step in self.steps)
        # What reads a shard may divide the data by its own generators, so those are left alone.
        holders = () if self.reads_shards else (step for step in self.steps if not step.known_by_arguments)
        self.held = HeldGenerators({f"step {step.number}": step.code for step in holders if step.code is not None})
        self._may_make_generators = self.seeded and not self.reads_shards
        self._announced: tuple[Address | None, int] = (None, 0)
        _mark_writers(last)
        attach_caches(self.steps)

    @property
    def split_count(self) -> int | None:
        is_known = self.head.indexed and self.head.length != ENDLESS
        return divide_up(self.head.length or 0, self.split_length) if is_known else None

    def start_of(self, split: int) -> int:
        return max(split * self.split_length, self.floor)

    def seed(self, address: Address, split: int) -> None:
        """From a `floor` on, splits may have numbers that earlier ones had, and must not have their seeds."""
        seeding.seed_split((self.seed_number, address.shard + self.floor, *address[2:]), split)

    def positions(self, splits: range, end: int) -> Positions:
        """The positions of these splits, given that `head` has none from `end` on."""
        return consecutive(self.start_of(splits.start), min(splits.stop * self.split_length, end))

    def prepare(self) -> Failure | None:
        self.held.find()
        for step in self.steps:
            try:
                step.prepare()
            except USER_ERRORS as error:
                return Failure(error, f"in the setup of {step.label}")
        return None

    def run(self, splits: range, end: int, scope: Scope, sink: Sink, enough: Callable[[], bool]) -> Outcome:
        """Computes consecutive splits, up to the first that fails or after which there is `enough`."""
        items = self._first_items if self._may_make_generators else self._items
        return self.write(items(splits, end, scope), splits, scope.address, sink, enough)

    def find_late_generators(self) -> bool:
        """After an element has been made. Returns whether that made a generator, and so must be done again."""
        if not self._may_make_generators:
            return False
        self._may_make_generators = False
        maps = (step for step in self.steps if isinstance(step, Map) and step.has_setup)
        return self.held.add_late({f"setup {step.number}": step.made_by_setup for step in maps})

    def _first_items(self, splits: range, end: int, scope: Scope) -> Iterator[Items]:
        """`_items`, for this stage's first run in a process."""
        outputs = self._items(splits, end, scope)

        def first_split() -> Items:
            nonlocal outputs
            items = iter(next(outputs))
            taken = list(itertools.islice(items, 1))
            if self.find_late_generators():
                self.seed(scope.address, splits.start)
                outputs = self._items(splits, end, scope)
                items = next(outputs)
            elif taken:
                yield taken.pop()
            yield from items

        yield first_split()
        yield from outputs

    def _items(self, splits: range, end: int, scope: Scope) -> Iterator[Items]:
        """Each split's elements with their source indices. Nothing runs until they are taken."""
        positions = self.positions(splits, end)
        first = self.start_of(splits.start)
        if self._file_sources and any(source.fetches_ahead for source in self._file_sources):
            self._announce(positions, scope)
        origins = self.head.origins(positions, scope).tolist()
        # One read for all splits saves their arithmetic, unless user code would run under the wrong seed.
        shared = None if self._reads_ahead else self.head.read(positions, scope)
        start = stop = 0
        for split in splits:
            start = stop
            stop = min((split + 1) * self.split_length - first, len(positions))
            elements = self.head.read(positions[start:stop], scope) if shared is None else shared
            if not self.tail:
                yield zip(origins[start:stop], elements, strict=False)
                continue
            given = zip(range(first + start, first + stop), elements, strict=False)
            items: Items = given
            for step in self.tail:
                items = step.transform(items, scope)
            yield ((origins[position - first], element) for position, element in items)
            collections.deque(given, maxlen=0)  # map_split may leave some, and the next split starts after them

    @functools.cached_property
    def _file_sources(self) -> list[ReadIndexedFiles]:
        """Those that may fetch ahead."""
        return [step for step in self.steps if isinstance(step, ReadIndexedFiles) and step.may_fetch_ahead]

    def _announce(self, positions: Positions, scope: Scope) -> None:
        """Tells the sources of this run's positions, and of those of the next few runs."""
        self.head.expect(positions, scope, is_due=True)
        if not (self.head.indexed and len(positions)):
            return
        start = int(positions[-1]) + 1
        stop = min(start + _RUNS_ANNOUNCED * len(positions), self.head.length or 0)
        address, announced = self._announced
        if address == scope.address and start < announced <= stop:
            start = announced
        self._announced = (scope.address, stop)
        if start < stop:
            self.head.expect(consecutive(start, stop), scope, is_due=False)

    def write(
        self, outputs: Iterable[Items], splits: range, address: Address, sink: Sink, enough: Callable[[], bool]
    ) -> Outcome:
        outcome = Outcome(failure=self.prepare())
        if outcome.failure is not None:
            sink.end_split()
            outcome.splits = 1
            return outcome
        with self.held.entered(address):
            for split, items in zip(splits, outputs, strict=False):
                if self.seeded:
                    self.seed(address, split)
                outcome.failure = self._write_split(split, items, sink, outcome.skips)
                sink.end_split()
                outcome.splits += 1
                if outcome.failure is not None or enough():
                    break
        return outcome

    def _write_split(self, split: int, items: Items, sink: Sink, skips: list[Skip]) -> Failure | None:
        room = MAX_SPLIT_ELEMENTS
        while True:
            room, origin, cause = pour(items, sink.add, room, Failure)
            if cause is None:
                break
            if type(cause) is not Failure:
                return self._unsendable(cause, origin)
            if cause.skipped_by is not None:
                skips.append(self._skip(cause, cause.skipped_by, len(sink))._replace(split=split))
            elif cause.final or not self.last.tolerant:
                return cause
            else:
                try:
                    sink.add(cause, origin)
                except Exception as error:
                    return self._unsendable(error, origin)
        if not room:
            for origin, _ in items:
                too_many = ResourceExhausted(
                    f"one split gave more than {MAX_SPLIT_ELEMENTS:,} elements. Use with_options(split_size=...) "
                    "for smaller splits, or Dataset.from_shards for a long or endless generator"
                )
                return Failure(too_many, f"in {self.last.label}, at {name_samples([origin])}")
        return None

    def _unsendable(self, error: Exception, origin: int) -> Failure:
        place = f"after {self.last.label}, at {name_samples([origin])}"
        if self.is_before_spread:
            place += ". The map that follows runs in other executors, so do its work on such objects in this step"
        return Failure(error.with_traceback(None), place)

    def _skip(self, failure: Failure, step: int, offset: int) -> Skip:
        limit = self._limits[step]
        if limit is None:
            return Skip(offset, step, limit, failure.summary, None)
        place = f"{failure.place}, after the {limit} errors that ignore_errors may skip"
        return Skip(offset, step, limit, failure.summary, Failure(failure.error, place, failure.remote_traceback))


class BoundaryWithOwnStage(Boundary):
    """A boundary whose stage before it is not an ordinary `Stage`."""

    def own_stage(self, earlier: list[Stage]) -> Stage:
        """Makes that stage. `earlier` are the plan's stages so far."""
        raise NotImplementedError


class OpenShard:
    """One shard of a stage that reads shards, kept open from one split to the next."""

    def __init__(self, stage: Stage, address: Address) -> None:
        assert isinstance(stage.last, ReadShards)
        self._stage = stage
        self._source = stage.last
        self._address = address
        self._records: Any = None
        self._taken = 0

    def run(self, splits: range, sink: Sink, enough: Callable[[], bool]) -> Outcome:
        length = self._stage.split_length
        failure = self._seek(splits.start)
        if failure is not None:
            sink.end_split()
            return Outcome(1, failure)
        blocks: list[Along] = []

        def block(split: int) -> Items:
            first = record_origin(self._address.shard, split * length)
            origins = range(first, first - length, -1)
            blocks.append(Along(executor_hook.installed().current_sample, origins, self._records))
            return zip(origins, blocks[-1], strict=False)

        def ended() -> bool:
            return blocks[-1].taken < length

        try:
            outcome = self._stage.write(map(block, splits), splits, self._address, sink, lambda: ended() or enough())
        finally:
            self._taken += sum(one.taken for one in blocks)
        outcome.shard_ended = outcome.failure is None and bool(blocks) and ended()
        return outcome

    def _seek(self, split: int) -> Failure | None:
        """Reads up to the split, under the seeds that its earlier records had the first time."""
        length = self._stage.split_length
        if self._records is None or self._taken > split * length:
            self.close()
            self._source.note_opening(self._address)
            rest = self._source.records_from(self._address.shard, split * length) if split else None
            self._records = rest or self._source.records(self._address.shard)
            self._taken = split * length if rest else 0
        with seeding.entered(self._address):
            for earlier in range(self._taken // length, split):
                if self._stage.seeded:
                    self._stage.seed(self._address, earlier)
                executor_hook.installed().note_sample(record_origin(self._address.shard, self._taken))
                self._taken += sum(1 for _ in itertools.islice(self._records, length))
                if self._taken < (earlier + 1) * length:
                    error = FailedPrecondition(f"it had at least {split * length} records, and now has {self._taken}")
                    return Failure(error, f"when shard {self._address.shard} of {self._source.label} was read again")
        return None

    def close(self) -> None:
        if self._records is not None:
            self._records.close()
            self._records = None


def _mark_writers(step: Step) -> None:
    step.writes_output = True
    if step.passes_elements:
        for source in step.inputs:
            _mark_writers(source)
