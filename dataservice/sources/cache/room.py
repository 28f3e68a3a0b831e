"""Divides the host cache among the sources that a process reads.

A source that needs less than an equal part gets all that it needs. The others share the rest equally.
"""

import time
import weakref
from typing import NamedTuple

from dataservice.sources.cache import host_cache

_USABLE_SHARE = 0.85
"""Of the cache's limit. The cache removes a tenth of its entries at a time."""
_MANY_SOURCES = 100
_KEPT_SECONDS = 1.0
"""Among many sources, the parts are worked out only this often."""


class Need(NamedTuple):
    """Equal needs count once, since sources that are built from the same files use the same entries."""

    files_digest: str
    size: int


_needs: "weakref.WeakKeyDictionary[object, Need]" = weakref.WeakKeyDictionary()
_largest_part = 0
_expiry = 0.0


def usable_bytes() -> int:
    cache = host_cache.shared()
    return 0 if cache.is_failing else int(_USABLE_SHARE * cache.limit)


def room_for(owner: object, need: Need) -> int:
    """How many bytes of the cache this source may fill. It counts for as long as `owner` lives."""
    global _largest_part, _expiry
    _needs[owner] = need
    if len(_needs) < _MANY_SOURCES or time.monotonic() >= _expiry:
        owners = [reference() for reference in _needs.keyrefs()]  # a copy, since another thread may add a source
        distinct = {_needs[one] for one in owners if one is not None}
        _largest_part = largest_part(usable_bytes(), [one.size for one in distinct])
        _expiry = time.monotonic() + _KEPT_SECONDS
    return min(need.size, _largest_part)


def largest_part(total: int, needs: list[int]) -> int:
    left = total
    for served, need in enumerate(sorted(needs)):
        part = left // (len(needs) - served)
        if need > part:
            return part
        left -= need
    return total
