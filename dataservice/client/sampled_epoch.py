"""An epoch in a sampler's order. Each part of the order is read as a stream of its own."""

import contextlib
from dataclasses import replace
from typing import Any

from dataservice.client.epoch import Epoch
from dataservice.client.job import Job
from dataservice.client.pieces import ReadOptions
from dataservice.client.ranks import Share
from dataservice.client.sampler import Order, checksum
from dataservice.dataset import sampled
from dataservice.dataset.drive import Pieces, SkipLog
from dataservice.dataset.inputs import Piece
from dataservice.dataset.ledger import Ledger
from dataservice.dataset.plan import Plan
from dataservice.dataset.resume import Place
from dataservice.dataset.turns import Turns, spread
from dataservice.wire.pace import RUNS_PER_EXECUTOR

_PART_INDICES = 1 << 16
_PART_BATCHES = (16, 2048)


class SampledEpoch(Epoch):
    def __init__(
        self, plan: Plan, origin: Place, job: Job | None, options: ReadOptions, order: Order, memo: dict[str, Any]
    ) -> None:
        self._order, self.memo = order, memo
        self._first = order.between(0, options.share.consumers)
        """For padding."""
        order.between(origin.position, origin.position + options.share.consumers)
        super().__init__(plan, origin, job, options)

    @property
    def reshuffles(self) -> bool:
        return True

    def _known_length(self) -> int | None:
        return self._order.length

    def _open(self, ledger: Ledger, position: int, options: ReadOptions, skips: SkipLog) -> Pieces:
        if options is self._options:
            return self._parts(position, skips)
        return self._part(position, self._first[position : position + 1], options, skips)

    def _parts(self, start: int, skips: SkipLog) -> Pieces:
        """The next part is begun while the last splits of this one are computed."""
        pieces, stop = self._next_part(start, skips)
        upcoming = None
        try:
            while stop > start:
                for piece in pieces:
                    start += piece.count if piece else 0
                    if upcoming is None and self._is_time_for_next_part(stop - start):
                        upcoming = self._next_part(stop, skips)
                    yield piece
                    del piece
                (pieces, stop), upcoming = upcoming or self._next_part(stop, skips), None
        finally:
            pieces.close()
            if upcoming is not None:
                upcoming[0].close()

    def _is_time_for_next_part(self, left: int) -> bool:
        """The sampler is the user's code, so only the loop may ask it."""
        if self._job is None or self.waiter is None or self.waiter.followers.receipts is not None:
            return False
        executors = sum(link.task.executors for link in self._job.links.by_task.values())
        return left <= RUNS_PER_EXECUTOR * executors * self._share.consumers

    @property
    def may_pull_ahead(self) -> bool:
        """The end of a part leads to the sampler."""
        running = self.waiter.followers.running if self.waiter else ()
        return self.open and len(running) == 1 and not self.nears_end

    def _next_part(self, start: int, skips: SkipLog) -> tuple[Pieces, int]:
        size = len(self._first[0]) if self._first and isinstance(self._first[0], list) else 1
        rounds = min(max(_PART_INDICES // max(size, 1), _PART_BATCHES[0]), _PART_BATCHES[1])
        batches = self._order.between(start, start + rounds * self._share.consumers)
        return self._part(start, batches, self._options, skips), start + len(batches)

    def _part(self, start: int, batches: list[object], options: ReadOptions, skips: SkipLog) -> Pieces:
        turns = Turns(start, options.share.consumers, options.share.index, 1)
        own = batches[turns.lead :: turns.consumers]
        order = [sampled.entry(turns.position(turn), checksum(batch), batch) for turn, batch in enumerate(own)]
        pieces = _nothing()
        if order:
            ledger = Ledger(sampled.with_order(self._plan, order), self._plan.address(self.origin.epoch))
            pieces = super()._open(ledger, 0, replace(options, share=Share()), skips)
        if order and self._job is not None:
            pieces = _begun(pieces)
            next(pieces)
        return spread(pieces, turns, start, start + len(batches))


def _nothing() -> Pieces:
    yield from ()


def _begun(pieces: Pieces) -> Pieces:
    """Its first `next()` sets the workers going, and gives nothing."""
    with contextlib.closing(pieces):
        first: list[Piece | None] = [next(pieces, None)]
        yield None
        yield first.pop()
        yield from pieces
