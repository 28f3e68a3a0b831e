"""`shuffle(shards=n)`: permutes the shards, and then all records within each n of them."""

import functools
from dataclasses import dataclass

import numpy as np

from dataservice._native import routing
from dataservice._native.keys import derive, permute
from dataservice.dataset.primitives import seeding
from dataservice.dataset.primitives.addresses import Positions
from dataservice.dataset.primitives.scope import Scope
from dataservice.dataset.steps.files import ReadIndexedFiles, ShardWindow
from dataservice.dataset.steps.index import Shuffle, order_key

_KEPT_ORDERS = 4  # an epoch, the next one, and the passes of a `repeat` around them
_ANNOUNCED_SHARDS = 64


class WindowOrder:
    """One order of the records. A *window* is the positions that hold the records of `width` shards."""

    def __init__(self, edges: Positions, width: int, key: int) -> None:
        count = len(edges) - 1
        self._key = key
        self._width = width
        self._shards = permute(np.arange(count, dtype=np.int64), count, count, key)
        self._source_starts = edges[self._shards]
        self._shard_edges = np.concatenate([[0], np.cumsum(np.diff(edges)[self._shards])])
        self._window_edges = np.append(self._shard_edges[:-1:width], self._shard_edges[-1])

    def locate(self, positions: Positions) -> Positions:
        mixed = np.empty_like(positions)
        for window, places in routing.groups(self._window_of(positions)):
            start, stop = self._window_edges[window : window + 2].tolist()
            length = stop - start
            mixed[places] = start + permute(positions[places] - start, length, length, derive(self._key, window))
        shards = self._shard_edges.searchsorted(mixed, "right") - 1
        located: Positions = self._source_starts[shards] + mixed - self._shard_edges[shards]
        return located

    def _window_of(self, positions: Positions) -> Positions:
        return self._window_edges.searchsorted(positions, "right") - 1

    def window_at(self, positions: Positions) -> ShardWindow:
        """The window of the first of these positions."""
        window = int(self._window_of(positions[:1])[0])
        start, stop = self._window_edges[window : window + 2].tolist()
        after = (window + 1) * self._width
        return ShardWindow(
            shards=self._shards[after - self._width : after].tolist(),
            following=self._shards[after : after + max(self._width, _ANNOUNCED_SHARDS)].tolist(),
            is_past_middle=2 * int(positions[-1]) >= start + stop,
            positions=functools.partial(self.locate, positions),
        )


@dataclass(eq=False, kw_only=True, repr=False)
class ShuffleShards(Shuffle):
    """`code` is the edges of the shards, as positions of its input. It has no `window`."""

    shards: int

    def __post_init__(self) -> None:
        super().__post_init__()
        self._orders = functools.lru_cache(_KEPT_ORDERS)(functools.partial(WindowOrder, self.code, self.shards))

    @property
    def label(self) -> str:
        return f"shuffle(shards={self.shards})"

    def _order(self, scope: Scope) -> WindowOrder:
        return self._orders(order_key(seeding.SHUFFLE, self.rank, self.seed, self.reshuffle, scope.address))

    def locate(self, positions: Positions, scope: Scope) -> Positions:
        return self._order(scope).locate(positions)

    def expect(self, positions: Positions, scope: Scope, is_due: bool) -> None:
        source = self.input
        while source.elementwise:
            source = source.input
        if is_due and len(positions) and isinstance(source, ReadIndexedFiles) and source.fetches_ahead:
            source.code.expect_shards(self._order(scope).window_at(positions))
