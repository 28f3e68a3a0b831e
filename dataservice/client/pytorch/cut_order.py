"""Gives a sampler's order whole rounds, so that ranks take equal steps and get every index once.

It only halves batches, and never moves an index to another batch. A batch sampler may have grouped them for a reason.
"""

from typing import Any

from dataservice.client.pytorch.sampler import Order
from dataservice.dataset.plan.last_round import cannot_cut


class CutOrder:
    """Reads like an `Order`. Rounds of `ranks` batches begin at `first_round`, and nothing before that is changed."""

    def __init__(self, order: "Order | CutOrder", ranks: int, first_round: int) -> None:
        self._order = order
        self._ranks = ranks
        self._first_round = first_round
        self.lookahead: int | None = order.lookahead
        self.batched: bool = order.batched
        self.cut_from: int | None = None
        """The position of `_last_batches`. None until the order's end is known."""
        self._last_batches: list[Any] = []
        self._cut_if_ended()

    @property
    def length(self) -> int | None:
        return None if self.cut_from is None else self.cut_from + len(self._last_batches)

    def between(self, start: int, stop: int, kept_from: int | None = None) -> list[Any]:
        kept_from = start if kept_from is None else kept_from
        if self.cut_from is None:
            self._order.between(start, stop + 2 * self._ranks, max(0, kept_from - 2 * self._ranks))
            self._cut_if_ended()
        if self.cut_from is None:
            return self._order.between(start, stop, max(0, kept_from - 2 * self._ranks))
        before = self._order.between(start, min(stop, self.cut_from), kept_from) if start < self.cut_from else []
        return before + self._last_batches[max(0, start - self.cut_from) : max(0, stop - self.cut_from)]

    def _cut_if_ended(self) -> None:
        length = self._order.length
        if length is None:
            return
        in_last_round = max(0, length - self._first_round) % self._ranks
        self.cut_from = length
        if not in_last_round:
            return
        if not self.batched:
            raise cannot_cut(self._ranks, "the sampler's indices are not batched, and do not fill their last round")
        for first in (length - in_last_round, max(self._first_round, length - in_last_round - self._ranks)):
            batches = self._order.between(first, length, kept_from=0)
            count = len(batches) + self._ranks - in_last_round
            if sum(map(len, batches)) >= count:
                self.cut_from = first
                self._last_batches = _halved(batches, count)
                return
        raise cannot_cut(self._ranks, "the sampler's last batches have too few indices to be divided")


def _halved(batches: list[list[Any]], count: int) -> list[list[Any]]:
    """Halves the largest batch until there are `count`."""
    while len(batches) < count:
        at = max(range(len(batches)), key=lambda at: len(batches[at]))
        middle = (len(batches[at]) + 1) // 2
        batches[at : at + 1] = [batches[at][:middle], batches[at][middle:]]
    return batches
