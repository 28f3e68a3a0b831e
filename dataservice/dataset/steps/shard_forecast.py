"""Tells which shards of a stream this machine is about to open, so that their first bytes can be fetched ahead.

The order of the shards is known, but not which machine will get each. An executor can tell from its own shards: where
one machine reads them all, they lie about as far apart in the order as that machine has executors. Where they lie
further apart, other machines have a share, and nothing is fetched ahead.
"""

from collections.abc import Callable

from dataservice.dataset.primitives import executor_hook
from dataservice.dataset.primitives.addresses import Address

_TOLERANCE = 1.4
_EXTRA_SHARDS = 4


class ShardForecast:
    def __init__(self, order_of: Callable[[Address], list[int]], width: int) -> None:
        self._order_of = order_of
        self._width = width
        self._pass: Address | None = None
        self._order: list[int] = []
        self._places: dict[int, int] = {}
        self._opened: set[int] = set()
        self._span = range(0)
        self._foretold = 0

    def after(self, opened: Address) -> tuple[list[int], int]:
        """The shards that have not been foretold yet, and about how many more the machine holds at once."""
        if opened._replace(shard=0) != self._pass:
            self._begin(opened._replace(shard=0))
        place = self._places[opened.shard]
        self._span = range(min(self._span.start, place) if self._opened else place, max(self._span.stop, place + 1))
        self._opened.add(place)
        position = executor_hook.installed().position
        executors = position.executors if position else 1
        gaps = len(self._opened) - 1
        is_alone = position is None or (gaps > 0 and len(self._span) - 1 <= _TOLERANCE * executors * gaps)
        if not is_alone:
            return [], 0
        ahead = max(self._width, executors) + _EXTRA_SHARDS
        start = max(self._foretold, place + 1)
        self._foretold = max(start, place + 1 + ahead)
        return self._order[start : self._foretold], 2 * ahead

    def _begin(self, address: Address) -> None:
        self._pass = address
        self._order = self._order_of(address)
        self._places = {shard: place for place, shard in enumerate(self._order)}
        self._opened = set()
        self._span = range(0)
        self._foretold = 0
