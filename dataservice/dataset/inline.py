"""Runs a plan in the calling process. What it yields defines the sequence."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from dataservice import nest, tensors
from dataservice.dataset import seeding
from dataservice.dataset.batching import Batch
from dataservice.dataset.drive import Feeder, Pieces, SkipLog
from dataservice.dataset.failure import Failure
from dataservice.dataset.inputs import Inputs, Piece, SkipCounter
from dataservice.dataset.plan import Plan
from dataservice.dataset.scope import Address, Scope
from dataservice.dataset.stage import OpenShard, Outcome, Stage


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, np.ndarray):
        return leaf.copy()
    return leaf.clone(memory_format=sys.modules["torch"].contiguous_format) if tensors.is_plain_tensor(leaf) else leaf


def _as_sent(stage: Stage) -> Callable[[Any], Any]:
    """A worker copies each element out of its stage at once. User code that reuses a buffer must not see a change."""
    if not stage.has_code or (isinstance(stage.last, Batch) and not stage.last.has_code):
        return lambda element: element
    return lambda element: element if type(element) is Failure else nest.map_leaves(_copy_leaf, element)


class _ListSink(list[Any]):
    def __init__(self, stage: Stage) -> None:
        self._origins: list[int] = []
        self._as_sent = _as_sent(stage)

    def add(self, element: Any, origin: int) -> None:
        self.append(self._as_sent(element))
        self._origins.append(origin)

    def end_split(self) -> None:
        pass

    def origin(self, index: int) -> int:
        return self._origins[index]


def _never() -> bool:
    return False


def _guard(stage: Stage) -> contextlib.AbstractContextManager[None]:
    return seeding.generators_kept() if stage.has_code else contextlib.nullcontext()


def _piece(sink: _ListSink, outcome: Outcome) -> Piece:
    return Piece(len(sink), sink, outcome.failure, outcome.skips)


def stage_pieces(
    stage: Stage, address: Address, supply: Callable[[Address], Pieces], skips: SkipLog, splits_ahead: Callable[[], int]
) -> Pieces:
    """Computes a stage split by split, from the streams that `supply` gives."""
    with contextlib.closing(Feeder(stage, address, supply, skips, splits_ahead)) as feeder:
        for split in itertools.count():
            start = split * stage.split_length
            end = yield from feeder.wait_for(start, start + stage.split_length)
            if end <= start:
                return
            sink = _ListSink(stage)
            with _guard(stage):
                outcome = stage.run(range(split, split + 1), end, feeder.scope, sink, _never)
            yield _piece(sink, outcome)


def _shard_pieces(stage: Stage, address: Address) -> Pieces:
    with contextlib.closing(OpenShard(stage, address)) as shard:
        for split in itertools.count():
            sink = _ListSink(stage)
            with _guard(stage):
                outcome = shard.run(range(split, split + 1), sink, _never)
            yield _piece(sink, outcome)
            if outcome.shard_ended:
                return


def inline_pieces(plan: Plan, address: Address, skips: SkipLog) -> Pieces:
    stage = plan.stages[address.stage]
    if stage.reads_shards:
        return _shard_pieces(stage, address)
    return stage_pieces(stage, address, lambda source: inline_pieces(plan, source, skips), skips, lambda: 0)


def checked(pieces: Pieces, address: Address, skips: SkipLog) -> Pieces:
    """The last stream's pieces, with their skips counted. Raises a failure after the elements before it."""
    counter = SkipCounter(address)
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
    address, skips = plan.address(epoch), SkipLog()
    with contextlib.closing(checked(inline_pieces(plan, address, skips), address, skips)) as pieces:
        for piece in pieces:
            assert piece is not None
            yield from piece.content[: piece.count]


def element_at(plan: Plan, epoch: int, position: int) -> Any:
    """For a plan of one counted stage. Runs the earlier part of the split only if the element depends on it."""
    stage, scope = plan.last, Scope(plan.address(epoch), Inputs())
    split, offset = divmod(position, stage.split_length)
    with seeding.generators_kept():
        element: Any = stage.prepare()
        if element is None:
            with seeding.entered(scope.address):
                seeding.seed_split(scope.address, split)
                untouched = seeding.generator_states()
                element = next(stage.head.read(np.array([position], np.int64), scope))
                if seeding.generator_states() != untouched:
                    seeding.seed_split(scope.address, split)
                    elements = stage.head.read(stage.positions(range(split, split + 1), plan.length or 0), scope)
                    element = next(itertools.islice(elements, offset, None))
    if type(element) is Failure:
        raise element.exception()
    return _as_sent(stage)(element)
