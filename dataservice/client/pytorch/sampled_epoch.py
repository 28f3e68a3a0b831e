"""An epoch in a sampler's order. Each part of the order is read as a stream of its own."""

import contextlib
from dataclasses import replace
from typing import Any

from dataservice.client.epoch import Epoch
from dataservice.client.job import Job
from dataservice.client.pytorch.cut_order import CutOrder
from dataservice.client.pytorch.sampler import Order, checksum
from dataservice.client.ranks import Share
from dataservice.client.read.options import ReadOptions
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.sampler_order import with_order
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks, SkipLog
from dataservice.dataset.run.rank_slice import RankSlice, spread
from dataservice.dataset.state.resume import Place
from dataservice.dataset.state.split_log import SplitLog
from dataservice.dataset.steps import sampled
from dataservice.wire.pace import RUNS_PER_EXECUTOR

_PART_INDICES = 1 << 16
_PART_BATCHES = (16, 2048)


class SampledEpoch(Epoch):
    def __init__(
        self,
        plan: Plan,
        origin: Place,
        job: Job | None,
        options: ReadOptions,
        order: Order | CutOrder,
        memo: dict[str, Any],
        first: list[Any] | None = None,
    ) -> None:
        self._first = order.between(0, options.share.consumers) if first is None else first
        """For padding."""
        self._memo = memo
        self._cuts: list[tuple[int, CutOrder]] = []
        """Each final cut, with its number of ranks. All but the last were made before a resume."""
        if first is None:
            own_cut = [(options.share.consumers, origin.position)] if options.share.remainder == "cut" else []
            for ranks, first_round in [*memo.get("cuts", ()), *own_cut]:
                order = CutOrder(order, ranks, first_round)
                self._cuts.append((ranks, order))
        self._order = order
        order.between(origin.position, origin.position + options.share.consumers)
        super().__init__(plan, origin, job, options)

    def sibling(self, origin: Place) -> "SampledEpoch":
        """For a later place in the same epoch."""
        sibling = SampledEpoch(self._plan, origin, self._job, self.options, self._order, self._memo, self._first)
        sibling._cuts = self._cuts
        return sibling

    def memo_at(self, position: int) -> dict[str, Any]:
        """For a state. It names the final cuts that have changed a batch before that position."""
        cuts = [
            [ranks, order.cut_from]
            for ranks, order in self._cuts
            if order.cut_from is not None and order.cut_from < position
        ]
        return self._memo | {"cuts": cuts} if cuts else self._memo

    def _changes(self, origin: Place, share: Share) -> str:
        return origin.changes

    @property
    def reshuffles(self) -> bool:
        return True

    def _known_length(self) -> int | None:
        return self._order.length

    def _open(self, split_log: SplitLog, position: int, options: ReadOptions, skips: SkipLog) -> Chunks:
        if options is self.options:
            return self._parts(position, skips)
        return self._part(position, self._first[position : position + 1], options, skips)

    def _parts(self, start: int, skips: SkipLog) -> Chunks:
        """The next part is begun while the last splits of this one are computed."""
        chunks, stop = self._next_part(start, skips)
        upcoming = None
        try:
            while stop > start:
                for chunk in chunks:
                    start += chunk.count if chunk else 0
                    if upcoming is None and self._is_time_for_next_part(stop - start):
                        upcoming = self._next_part(stop, skips)
                    yield chunk
                    del chunk
                chunks, stop = upcoming or self._next_part(stop, skips)
                upcoming = None
        finally:
            chunks.close()
            if upcoming is not None:
                upcoming[0].close()

    def _is_time_for_next_part(self, left: int) -> bool:
        """The sampler is the user's code, so only the loop may ask it."""
        if self.readers is None or self.readers.is_running_ahead:
            return False
        executors = sum(task.executors for task in self.readers.links.tasks())
        return left <= RUNS_PER_EXECUTOR * executors * self._share.consumers

    @property
    def may_pull_ahead(self) -> bool:
        """The end of a part leads to the sampler."""
        has_one_reader = self.readers is not None and len(self.readers.drivers) == 1
        return self.open and has_one_reader and not self.nears_end

    def _next_part(self, start: int, skips: SkipLog) -> tuple[Chunks, int]:
        size = len(self._first[0]) if self._first and isinstance(self._first[0], list) else 1
        rounds = self._order.lookahead or min(max(_PART_INDICES // max(size, 1), _PART_BATCHES[0]), _PART_BATCHES[1])
        batches = self._order.between(start, start + rounds * self._share.consumers, kept_from=self.position)
        return self._part(start, batches, self.options, skips), start + len(batches)

    def _part(self, start: int, batches: list[object], options: ReadOptions, skips: SkipLog) -> Chunks:
        rank_slice = RankSlice(start, options.share.consumers, options.share.index, 1)
        own = batches[rank_slice.lead :: rank_slice.consumers]
        order = [sampled.entry(rank_slice.position(index), checksum(batch), batch) for index, batch in enumerate(own)]
        chunks = _nothing()
        if order:
            split_log = SplitLog(
                with_order(self._plan, order, start // options.share.consumers),
                self._plan.address(self.origin.drawn_as),
            )
            chunks = super()._open(split_log, 0, replace(options, share=Share()), skips)
        if order and self._job is not None:
            chunks = _begun(chunks)
            next(chunks)
        return spread(chunks, rank_slice, start, start + len(batches))


def _nothing() -> Chunks:
    yield from ()


def _begun(chunks: Chunks) -> Chunks:
    """Its first `next()` sets the workers going, and gives nothing."""
    with contextlib.closing(chunks):
        first: list[Chunk | None] = [next(chunks, None)]
        yield None
        yield first.pop()
        yield from chunks
