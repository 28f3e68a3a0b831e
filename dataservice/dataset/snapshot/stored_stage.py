"""Runs a stage that comes before a snapshot.

The last such stage stores its elements. Earlier ones store only their source indices and skips, and from then on
give placeholders, which keep all counts and cursors as they were and cost next to nothing. A split that is missing
while its inputs are placeholders has those computed again on the spot.
"""

import base64
import contextlib
import copy
import functools
import itertools
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dataservice import pickling
from dataservice.dataset.plan.stage import OpenShard, Outcome, Sink, Stage
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.inputs import BEGINNING, Chunk, Skip
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run.feeder import Chunks, Feeder, SkipLog, Supply
from dataservice.dataset.run.inline import ListSink
from dataservice.dataset.snapshot.indexed import compute
from dataservice.dataset.snapshot.split_file import SplitFile, SplitWriter
from dataservice.dataset.snapshot.store import ELEMENTS, Store, waits
from dataservice.dataset.state.split_log import NOT_DETERMINISTIC
from dataservice.dataset.state.trace import size_row
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dataset.steps.step import Need, Step
from dataservice.errors import DataLoss, FailedPrecondition
from dataservice.redaction import redact_bytes

_PLACEHOLDER = b"\xd5\x1f\x9e\x07stored\x83\xe2\x4b\xc6\x00\x71"
_KEPT_READINGS = 64


class _Split(NamedTuple):
    origins: list[int]
    elements: Sequence[Any]
    skips: Sequence[Skip] = ()
    failure: Failure | None = None


def as_drawn(address: Address) -> Address:
    """The address within a stage. See `staged.py`."""
    return address._replace(stage=address.copy, copy=0) if address.copy else address


def _has_placeholders(need: Need) -> bool:
    step, positions, scope = need
    if isinstance(step, Boundary):
        return any(type(element) is bytes and element == _PLACEHOLDER for element in step.read(positions, scope))
    return any(map(_has_placeholders, step.needs(positions, scope)))


class StoredStage(Stage):
    def __init__(
        self,
        stages: list[Stage],
        last: Step,
        split_size: int | None,
        ordinal: int,
        store: Store,
        keeps_elements: bool = False,
        only_fills: bool = False,
    ) -> None:
        self._plain = Stage(len(stages), last, split_size)
        self._plain.seed_number = last.seed_number(ordinal)
        if self._plain.reads_shards:
            last = copy.copy(last)
            vars(last).update(records=self._records, tolerant=True)
        super().__init__(len(stages), last, split_size)
        self._stages = stages
        self._ordinal = ordinal
        self._store = store
        self._keeps_elements = keeps_elements
        self._only_fills = only_fills
        self._readings: dict[Address, tuple[int, Feeder | OpenShard]] = {}

    def prepare(self) -> None:
        """`setup` runs only once there is something to compute."""

    def run(self, splits: range, end: int, scope: Scope, sink: Sink, enough: Callable[[], bool]) -> Outcome:
        outcome = Outcome()
        for split in splits:
            done = self._obtain(scope.address, split, functools.partial(self._run, scope, split, end))
            outcome.skips += [skip._replace(offset=skip.offset + len(sink), split=split) for skip in done.skips]
            outcome.failure = done.failure
            outcome.splits += 1
            for origin, element in zip(done.origins, done.elements, strict=True):
                try:
                    sink.add(None if self._only_fills else element, origin)
                except Exception as error:
                    outcome.failure = Failure(error.with_traceback(None), f"after {self.last.label}")
                    break
            sink.end_split()
            if outcome.failure is not None or enough():
                break
        return outcome

    def _records(self, shard: int) -> Iterator[Any]:
        address = seeding.current_address()
        with contextlib.closing(OpenShard(self._plain, as_drawn(address))) as opened:
            for split in itertools.count():
                done = self._obtain(address, split, functools.partial(_read_shard, opened, split))
                yield from done.elements
                if done.failure is not None:
                    done.failure.final = True
                    yield done.failure
                if done.failure is not None or len(done.origins) < self.split_length:
                    return

    # The files

    def _stream(self, address: Address) -> str:
        counts = f"counts/{self._ordinal}-{address.shard}-{address.seed:x}-{address.pass_key:x}"
        return ELEMENTS if self._keeps_elements else counts

    def _obtain(self, address: Address, split: int, run: Callable[[Sink], Outcome]) -> _Split:
        try:
            for waited in waits():
                if (done := self._load(address, split)) is not None:
                    break
                if not self._keeps_elements:  # waiting for another's counts would not give the elements
                    return self._count(address, split, run)
                with self._store.claim(ELEMENTS, split, waited) as mine:
                    if mine:
                        return self._load(address, split) or self._keep(address, split, run)
        except Exception as error:
            return _Split([], [], failure=Failure(error, "in a snapshot", final=True))
        assert done is not None
        return done

    def _count(self, address: Address, split: int, run: Callable[[Sink], Outcome]) -> _Split:
        done = self._listed(run)
        writer = SplitWriter(self._store.leaves)
        if done.failure is None:
            writer.origins = done.origins
            self._commit(address, split, writer, done.skips)
        return done

    def _keep(self, address: Address, split: int, run: Callable[[Sink], Outcome]) -> _Split:
        """The elements come from the file's bytes the first time too."""
        with contextlib.closing(SplitWriter(self._store.leaves)) as writer, self._store.recording():
            outcome = run(writer)
        if outcome.failure is None:
            self._commit(address, split, writer, outcome.skips)
            if (done := self._load(address, split)) is not None:
                return done
        data = memoryview(b"".join(writer.chunks("")))
        file = SplitFile(lambda size, offset: data[offset : offset + size], len(data), "", "", self._store.leaves)
        return _Split(writer.origins, list(file), outcome.skips, outcome.failure)

    def _listed(self, run: Callable[[Sink], Outcome]) -> _Split:
        sink = ListSink(self._plain)
        with self._store.recording():
            outcome = run(sink)
        return _Split(sink.origins, sink, outcome.skips, outcome.failure)

    def _commit(self, address: Address, split: int, writer: SplitWriter, skips: Sequence[Skip]) -> None:
        noted = [
            [offset, self.skipping.index(step), limit, summary, failure and _text_of(failure)]
            for offset, step, limit, summary, failure, *_ in skips
        ]
        stream = self._stream(address)
        self._store.commit(stream, split, self._store.encode(stream, split, writer, noted))

    def _load(self, address: Address, split: int, elements: bool = True, repair: bool = True) -> _Split | None:
        try:
            with self._store.open(self._stream(address), split) as file:
                if file is None:
                    return None
                if self._only_fills:
                    file.verify()
                origins = file.origins()
                real = elements and self._keeps_elements and not self._only_fills
                skips = [
                    Skip(
                        offset, self.skipping[step], limit, summary, failure and self._failure(failure, summary), split
                    )
                    for offset, step, limit, summary, failure in file.skips
                ]
                return _Split(origins, list(file) if real else [_PLACEHOLDER] * len(origins), skips)
        except DataLoss as damage:
            if not repair:
                raise
            self._store.discard(self._stream(address), split, damage)
            return None

    def _failure(self, text: str, summary: str) -> Any:
        """What is raised if this skip turns out to be one too many."""
        if self._store.leaves.allow_pickle:
            with contextlib.suppress(AttributeError, ImportError, pickle.UnpicklingError):
                return pickling.loads_stored(base64.b64decode(text))
        return Failure(FailedPrecondition(summary), "after the errors that ignore_errors may skip")

    # Computing a split

    def _run(self, scope: Scope, split: int, end: int, sink: Sink) -> Outcome:
        if _has_placeholders(Need(self.head, self.positions(range(split, split + 1), end), scope)):
            return self._run_alone(scope.address, split, sink)
        return compute(self._plain, split, end, Scope(as_drawn(scope.address), scope.inputs), sink)

    def _run_alone(self, address: Address, split: int, sink: Sink) -> Outcome:
        """With no help from the plan's other stages. A reading is kept, since missing splits come in rows."""
        reached, reading = self._readings.pop(address, (0, None))
        if reading is not None and split < reached:
            reading.close()
            reading = None
        if self.reads_shards:
            reading = reading or OpenShard(self._plain, as_drawn(address))
        reading = reading or self._feeder(address, None)
        if isinstance(reading, OpenShard):
            outcome = _read_shard(reading, split, sink)
        else:
            waiting = reading.wait_for(self.start_of(split), self.start_of(split + 1))
            end = _result_of(waiting)
            for chunk in [chunk for stream in reading.streams.values() for chunk in stream.chunks]:
                chunk.content.load()  # in order, whichever order they are read in
            outcome = compute(self._plain, split, end, Scope(as_drawn(address), reading), sink)
        self._readings[address] = split + 1, reading
        if len(self._readings) > _KEPT_READINGS:
            self._readings.pop(next(iter(self._readings)))[1].close()
        return outcome

    def _feeder(self, address: Address, missing: list[str] | None) -> Feeder:
        def chunks(recorder: Any) -> Chunks:
            stage = self._stages[recorder.address.stage]
            assert isinstance(stage, StoredStage)
            return stage.counts(recorder.address, missing)

        return Feeder(self, address, BEGINNING, Supply(chunks, None, SkipLog(quiet=True)))

    def counts(self, address: Address, missing: list[str] | None) -> Chunks:
        """The stream, from what is stored. A chunk's elements are found only once they are loaded.

        Given `missing`, it lists there a split that is not stored, and waits: its reader may not need that split.
        """
        with contextlib.closing(self._feeder(address, missing)) as feeder:
            for split in itertools.count():
                start = self.start_of(split)
                if not self.reads_shards and (yield from feeder.wait_for(start, self.start_of(split + 1))) <= start:
                    return
                done = self._load(address, split, elements=False, repair=missing is None)
                if done is None and missing is not None:
                    missing.append(self._store.path(self._stream(address), split))
                    yield from itertools.repeat(None)
                done = done or self._real(address, split)
                content = _Content(done.origins, functools.partial(self._again, address, split, done.origins))
                yield Chunk(len(done.origins), content, done.failure, done.skips, size_row(done.origins))
                if done.failure is not None or (self.reads_shards and len(done.origins) < self.split_length):
                    return

    def _real(self, address: Address, split: int) -> _Split:
        run = functools.partial(self._run_alone, address, split)
        return self._obtain(address, split, run) if self._keeps_elements else self._listed(run)

    def repaired(self, address: Address, split: int) -> tuple[list[int], Sequence[Any]]:
        """The source indices and elements of a split that was missing or damaged."""
        done = self._real(address, split)
        if done.failure is not None:
            raise done.failure.exception()
        return done.origins, done.elements

    def _again(self, address: Address, split: int, origins: list[int]) -> Sequence[Any]:
        done = self._real(address, split)
        if done.origins == origins:
            return done.elements
        if done.failure is not None:
            raise done.failure.exception()
        raise FailedPrecondition(
            f"split {split} of {self.last.label} gave other samples than when {self._store.folder} was begun. "
            f"Delete that folder, or give another version=. {NOT_DETERMINISTIC}"
        )


class _Content:
    def __init__(self, origins: list[int], find: Callable[[], Sequence[Any]]) -> None:
        self.origin = origins.__getitem__
        self.load = functools.cache(find)

    def __getitem__(self, index: int) -> Any:
        return self.load()[index]


def _read_shard(shard: OpenShard, split: int, sink: Sink) -> Outcome:
    with seeding.generators_kept():
        return shard.run(range(split, split + 1), sink, bool)


def _text_of(failure: Failure) -> str:
    return base64.b64encode(redact_bytes(pickling.dumps(failure))).decode()


def _result_of(generator: Any) -> int:
    while True:
        try:
            next(generator)
        except StopIteration as stop:
            return int(stop.value)
