"""Divides the host cache among the sources that a process reads.

A source that needs less than an equal part gets all that it needs. The others share the rest equally.
"""

import time
import weakref

from dataservice.sources.cache import host_cache

_USABLE_SHARE = 0.85
"""Of the cache's limit. The cache removes a tenth of its entries at a time."""
_MANY_SOURCES = 100
_KEPT_SECONDS = 1.0
"""Among many sources, the parts are worked out only this often."""

_needs: "weakref.WeakKeyDictionary[object, int]" = weakref.WeakKeyDictionary()
_largest_part = 0
_expiry = 0.0


def usable_bytes() -> int:
    return int(_USABLE_SHARE * host_cache.shared().limit)


def room_for(owner: object, needed: int) -> int:
    """How many bytes of the cache this source may fill. It counts for as long as `owner` lives."""
    global _largest_part, _expiry
    _needs[owner] = needed
    if len(_needs) < _MANY_SOURCES or time.monotonic() >= _expiry:
        _largest_part = largest_part(usable_bytes(), list(_needs.values()))
        _expiry = time.monotonic() + _KEPT_SECONDS
    return min(needed, _largest_part)


def largest_part(total: int, needs: list[int]) -> int:
    left = total
    for served, need in enumerate(sorted(needs)):
        part = left // (len(needs) - served)
        if need > part:
            return part
        left -= need
    return total
