"""Runs a plan in the calling process. What it yields defines the sequence."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from dataservice import nest, tensors
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.stage import OpenShard, Outcome, Stage
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.failure import Failure
from dataservice.dataset.primitives.inputs import Chunk, Inputs, SkipCounter
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.run.feeder import Chunks, Feeder, SkipLog, Supply
from dataservice.dataset.state.split_log import Recorder, SplitLog
from dataservice.dataset.state.trace import size_row
from dataservice.dataset.steps.batching import Batch


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.clone(memory_format=sys.modules["torch"].contiguous_format) if tensors.is_plain_tensor(leaf) else leaf


def _as_sent(stage: Stage) -> Callable[[Any], Any]:
    """A worker copies each element out of its stage at once. User code that reuses a buffer must not see a change."""
    if not stage.has_code or (isinstance(stage.last, Batch) and not stage.last.has_code):
        return lambda element: element
    return lambda element: element if type(element) is Failure else nest.map_leaves(_copy_leaf, element)


class ListSink(list[Any]):
    def __init__(self, stage: Stage) -> None:
        self.origins: list[int] = []
        self._as_sent = _as_sent(stage)

    def add(self, element: Any, origin: int) -> None:
        self.append(self._as_sent(element))
        self.origins.append(origin)

    def end_split(self) -> None:
        pass

    def origin(self, index: int) -> int:
        return self.origins[index]


def _never() -> bool:
    return False


def _guard(stage: Stage) -> contextlib.AbstractContextManager[None]:
    return seeding.generators_kept() if stage.seeded else contextlib.nullcontext()


def chunk_of(sink: ListSink, outcome: Outcome) -> Chunk:
    return Chunk(len(sink), sink, outcome.failure, outcome.skips, size_row(sink.origins))


def stage_chunks(stage: Stage, recorder: Recorder, supply: Supply) -> Chunks:
    """Computes a stage split by split, from the streams that `supply` gives."""
    recorded = supply.split_log is not None and supply.split_log.needs_counts(recorder.address)
    with contextlib.closing(Feeder(stage, recorder.address, recorder.start, supply)) as feeder:
        for split in itertools.count(recorder.start.split):
            start = stage.start_of(split)
            end = yield from feeder.wait_for(start, (split + 1) * stage.split_length)
            if end <= start:
                break
            sink = ListSink(stage)
            with _guard(stage):
                outcome = stage.run(range(split, split + 1), end, feeder.scope, sink, _never)
            chunk = chunk_of(sink, outcome)
            if recorded:
                recorder.chunk(chunk)
            yield chunk
    if recorded:
        recorder.end()


def shard_chunks(stage: Stage, recorder: Recorder) -> Chunks:
    with contextlib.closing(OpenShard(stage, recorder.address)) as shard:
        for split in itertools.count(recorder.start.split):
            sink = ListSink(stage)
            with _guard(stage):
                outcome = shard.run(range(split, split + 1), sink, _never)
            chunk = chunk_of(sink, outcome)
            recorder.chunk(chunk)
            yield chunk
            if outcome.shard_ended:
                recorder.end()
                return


def inline_chunks(plan: Plan, address: Address, split_log: SplitLog | None, skips: SkipLog) -> Chunks:
    def chunks(recorder: Recorder) -> Chunks:
        stage = plan.stages[recorder.address.stage]
        return shard_chunks(stage, recorder) if stage.reads_shards else stage_chunks(stage, recorder, supply)

    supply = Supply(chunks, split_log, skips)
    recorder = supply.recorder(address)
    return checked(chunks(recorder), recorder, skips)


def checked(chunks: Chunks, recorder: Recorder, skips: SkipLog) -> Chunks:
    """The last stream's chunks, with their skips counted. Raises a failure after the elements before it."""
    counter = SkipCounter(recorder.address, collections.Counter(recorder.start.skips))
    with contextlib.closing(chunks):
        for chunk in chunks:
            if chunk is not None and chunk.skips:
                skips.record(counter.admit(chunk))
            failure = None if chunk is None else chunk.failure
            yield chunk
            if failure is not None:
                raise failure.exception()
            del chunk  # or its memory would stay lent during the wait for the next


def iterate(plan: Plan, epoch: int) -> Generator[Any, None, None]:
    plan.check_fresh()
    count = 0
    with contextlib.closing(inline_chunks(plan, plan.address(epoch), None, SkipLog())) as chunks:
        for chunk in chunks:
            assert chunk is not None
            count += chunk.count
            yield from chunk.content[: chunk.count]
    plan.check_count(count)


def element_at(plan: Plan, epoch: int, position: int) -> Any:
    """For a plan of one counted stage. Runs the earlier part of the split only if the element depends on it."""
    stage = plan.last
    scope = Scope(plan.address(epoch), Inputs())
    split, offset = divmod(position, stage.split_length)
    with seeding.generators_kept():
        element: Any = stage.prepare()
        if element is None:
            with stage.held.entered(scope.address):
                stage.seed(scope.address, split)
                untouched = seeding.generator_states()
                element = next(stage.head.read(np.array([position], np.int64), scope))
                if stage.find_late_generators() or stage.held or seeding.generator_states() != untouched:
                    stage.seed(scope.address, split)
                    elements = stage.head.read(stage.positions(range(split, split + 1), plan.length or 0), scope)
                    element = next(itertools.islice(elements, offset, None))
    if type(element) is Failure:
        raise element.exception()
    return _as_sent(stage)(element)
