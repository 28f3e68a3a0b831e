"""Says which members each batch has. That is plain arithmetic, except after a changed resume and in a final cut.

The *final cut* gives ranks equal steps over all samples. It applies where the batches do not fill their last round:

    The last round has a sample for each rank   Its samples are divided evenly among the ranks.
    It has fewer                                Each batch of the round before gives up one sample to it.

No batch is then empty or larger than the batch size. If the samples are too few for both, nothing is cut.
"""

import functools
import itertools
from typing import NamedTuple

from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.steps.index import divide_up


class FinalCut(NamedTuple):
    position: int
    """Of the first batch that is cut anew."""
    edges: list[int]
    """The first member of each such batch, and the end of the last."""


class BatchEdges(NamedTuple):
    """The fields after `size` are what a `Batch` carries in a variant of its plan. States hold the first three."""

    size: int
    position: int = 0
    member: int = 0
    """The batch at `position` starts with this member."""
    shortened: int = 0
    """So many batches just before `position` have given up one member each."""
    ranks: int = 0
    """0: there is no final cut."""
    first_round: int = 0
    """The position of a round's first batch. Nothing before it is cut anew."""

    @property
    def lead(self) -> int:
        return self.member - self.position * self.size

    def uncut_start(self, position: int) -> int:
        return max(0, position * self.size + self.lead + min(max(0, self.position - position), self.shortened))

    def uncut_count(self, length: int) -> int:
        return max(0, divide_up(length - self.lead, self.size))

    def cut(self, length: int) -> FinalCut | None:
        """`length` is the number of members, or ENDLESS while that is not known."""
        return _final_cut(self, length) if self.ranks and length != ENDLESS else None

    def count(self, length: int) -> int:
        cut = self.cut(length)
        return self.uncut_count(length) if cut is None else cut.position + len(cut.edges) - 1

    def start(self, position: int, length: int) -> int:
        cut = self.cut(length)
        if cut is None or position < cut.position:
            return self.uncut_start(position)
        last = len(cut.edges) - 1
        if position - cut.position > last:
            return cut.edges[last] + 1
        return cut.edges[position - cut.position]

    def members(self, position: int, length: int) -> range:
        return range(self.start(position, length), min(self.start(position + 1, length), length))

    def is_regular(self, length: int) -> bool:
        """Whether every batch starts `size` members after the one before."""
        return not self.shortened and self.cut(length) is None

    # While the end of the members is not known

    def _round_start(self, position: int) -> int:
        return position - (position - self.first_round) % self.ranks

    def needed_for(self, count: int) -> int:
        """How many members show that the first `count` batches are whole, and are not cut anew."""
        if not self.ranks or count <= self.first_round or count == ENDLESS:
            return self.uncut_start(count)
        return self.uncut_start(self._round_start(count - 1) + self.ranks) + self.ranks

    def certain_count(self, members: int) -> int:
        """The inverse of `needed_for`."""
        whole = max(0, (members - self.lead) // self.size)
        if not self.ranks or whole <= self.first_round:
            return whole
        return max(self.first_round, self._round_start((members - self.ranks - self.lead) // self.size))

    def earliest_start(self, position: int) -> int:
        """Wherever the members end, the batch starts no earlier."""
        if not self.ranks or position <= self.first_round:
            return self.uncut_start(position)
        return max(0, self.uncut_start(self._round_start(position)) - self.ranks)


@functools.lru_cache(maxsize=16)
def _final_cut(edges: BatchEdges, length: int) -> FinalCut | None:
    ranks = edges.ranks
    count = edges.uncut_count(length)
    in_last_round = (count - edges.first_round) % ranks
    if count <= edges.first_round or not in_last_round:
        return None
    position = count - in_last_round
    members = length - edges.uncut_start(position)
    sizes = []
    if members < ranks:
        if position == edges.first_round or edges.size == 1:
            return None
        position -= ranks
        members += ranks
        sizes = [edges.size - 1] * ranks
    sizes += [divide_up(members - rank, ranks) for rank in range(ranks)]
    return FinalCut(position, list(itertools.accumulate(sizes, initial=edges.uncut_start(position))))
