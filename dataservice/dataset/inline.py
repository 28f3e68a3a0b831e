"""Runs a plan in the calling process. What it yields defines the sequence."""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from dataservice import nest, tensors
from dataservice.dataset import seeding
from dataservice.dataset.batching import Batch
from dataservice.dataset.drive import Feeder, Pieces, SkipLog, Supply
from dataservice.dataset.failure import Failure
from dataservice.dataset.inputs import Inputs, Piece, SkipCounter
from dataservice.dataset.ledger import Ledger, Recorder
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import Address, Scope
from dataservice.dataset.stage import OpenShard, Outcome, Stage
from dataservice.dataset.trace import size_row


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


def piece_of(sink: ListSink, outcome: Outcome) -> Piece:
    return Piece(len(sink), sink, outcome.failure, outcome.skips, size_row(sink.origins))


def stage_pieces(stage: Stage, recorder: Recorder, supply: Supply) -> Pieces:
    """Computes a stage split by split, from the streams that `supply` gives."""
    recorded = supply.ledger is not None and supply.ledger.needs_counts(recorder.address)
    with contextlib.closing(Feeder(stage, recorder.address, recorder.start, supply)) as feeder:
        for split in itertools.count(recorder.start.split):
            start = stage.start_of(split)
            end = yield from feeder.wait_for(start, (split + 1) * stage.split_length)
            if end <= start:
                break
            sink = ListSink(stage)
            with _guard(stage):
                outcome = stage.run(range(split, split + 1), end, feeder.scope, sink, _never)
            piece = piece_of(sink, outcome)
            if recorded:
                recorder.piece(piece)
            yield piece
    if recorded:
        recorder.end()


def shard_pieces(stage: Stage, recorder: Recorder) -> Pieces:
    with contextlib.closing(OpenShard(stage, recorder.address)) as shard:
        for split in itertools.count(recorder.start.split):
            sink = ListSink(stage)
            with _guard(stage):
                outcome = shard.run(range(split, split + 1), sink, _never)
            piece = piece_of(sink, outcome)
            recorder.piece(piece)
            yield piece
            if outcome.shard_ended:
                recorder.end()
                return


def inline_pieces(plan: Plan, address: Address, ledger: Ledger | None, skips: SkipLog) -> Pieces:
    def pieces(recorder: Recorder) -> Pieces:
        stage = plan.stages[recorder.address.stage]
        return shard_pieces(stage, recorder) if stage.reads_shards else stage_pieces(stage, recorder, supply)

    supply = Supply(pieces, ledger, skips)
    recorder = supply.recorder(address)
    return checked(pieces(recorder), recorder, skips)


def checked(pieces: Pieces, recorder: Recorder, skips: SkipLog) -> Pieces:
    """The last stream's pieces, with their skips counted. Raises a failure after the elements before it."""
    counter = SkipCounter(recorder.address, collections.Counter(recorder.start.skips))
    with contextlib.closing(pieces):
        for piece in pieces:
            if piece is not None and piece.skips:
                skips.record(counter.admit(piece))
            failure = None if piece is None else piece.failure
            yield piece
            if failure is not None:
                raise failure.exception()
            del piece  # or its memory would stay lent during the wait for the next


def iterate(plan: Plan, epoch: int) -> Generator[Any, None, None]:
    plan.check_fresh()
    count = 0
    with contextlib.closing(inline_pieces(plan, plan.address(epoch), None, SkipLog())) as pieces:
        for piece in pieces:
            assert piece is not None
            count += piece.count
            yield from piece.content[: piece.count]
    plan.check_count(count)


def element_at(plan: Plan, epoch: int, position: int) -> Any:
    """For a plan of one counted stage. Runs the earlier part of the split only if the element depends on it."""
    stage, scope = plan.last, Scope(plan.address(epoch), Inputs())
    split, offset = divmod(position, stage.split_length)
    with seeding.generators_kept():
        element: Any = stage.prepare()
        if element is None:
            with seeding.entered(scope.address):
                stage.seed(scope.address, split)
                untouched = seeding.generator_states()
                element = next(stage.head.read(np.array([position], np.int64), scope))
                if seeding.generator_states() != untouched:
                    stage.seed(scope.address, split)
                    elements = stage.head.read(stage.positions(range(split, split + 1), plan.length or 0), scope)
                    element = next(itertools.islice(elements, offset, None))
    if type(element) is Failure:
        raise element.exception()
    return _as_sent(stage)(element)
