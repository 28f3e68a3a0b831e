"""Reads the next shards on threads, in an inline run that goes through them in order. Workers need none of it."""

import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from dataservice import linux
from dataservice.dataset.primitives import executor_hook

_MAX_THREADS = 4


class ShardsAhead:
    def __init__(self, shards: int) -> None:
        self._shards = shards
        self._next = 0
        self._process = os.getpid()
        self._depth = min(linux.usable_cores(), _MAX_THREADS)
        self._threads = ThreadPoolExecutor(self._depth, "dataservice-read")
        self._begun: dict[int, Future[list[Any] | None]] = {}

    def __reduce__(self) -> Any:
        return ShardsAhead, (self._shards,)

    def take(self, shard: int, read: Callable[[int], list[Any] | None]) -> list[Any] | None:
        """None if the caller must read it after all, which also repeats any error in its proper place."""
        if executor_hook.installed().is_executor or self._process != os.getpid() or self._depth < 2:
            return None
        begun = self._begun
        own = self._begun.pop(shard, None)
        wanted = range(shard + 1, min(shard + 1 + self._depth, self._shards)) if shard in (0, self._next) else ()
        self._next = shard + 1
        self._begun = {one: begun.pop(one) if one in begun else self._threads.submit(read, one) for one in wanted}
        for unwanted in list(begun.values()):
            unwanted.cancel()
        return None if own is None or own.cancelled() or own.exception() else own.result()
