"""One run through an epoch: which of the chunks' elements come next, and how far the loop has got."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from dataservice.client.chunks import ReadOptions, remote_chunks
from dataservice.client.job import Job
from dataservice.client.waiter import Waiter
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks, SkipLog
from dataservice.dataset.run.inline import inline_chunks
from dataservice.dataset.state.resume import Place, place_at, verify
from dataservice.dataset.state.split_log import NOT_DETERMINISTIC, SplitLog
from dataservice.errors import FailedPrecondition
from dataservice.reader.holding import Holding

MAX_UNCONSUMED = 1024

_SETTLE_SECONDS = 0.25
_MAX_EMPTY_CHUNKS = 64
_FRESH_SECONDS = 2.0  # for the workers to say whether their early work is still valid


class Stretch(NamedTuple):
    """Elements that the loop may have now, one for each round."""

    content: Any
    indices: range
    made: list[Any]
    """The first of them, if they were made ahead of the loop, in reverse."""


Take: TypeAlias = Callable[[], Stretch | None]
"""Gives the next stretch, or None at the end."""
Make: TypeAlias = Callable[[Any, int], Any]
"""Gives the loop's element from a stretch's content and an index."""


class Epoch:
    """From `origin` on. Without a job, it runs in this process."""

    def __init__(self, plan: Plan, origin: Place, job: Job | None, options: ReadOptions) -> None:
        self._plan, self.origin, self._job, self._options, self._share = plan, origin, job, options, options.share
        self.waiter = Waiter(job, options.timeout) if job else None
        if job is not None and self.waiter is not None and options.claiming:
            self.waiter.holding = Holding(lambda: self.position)
            job.holdings.add(self.waiter.holding)
        self.plan = plan.variant(origin.changes)
        """As it runs in this epoch."""
        self._split_log = SplitLog(self.plan, self.plan.address(origin.epoch), origin.position, origin.cursor)
        self.skips = SkipLog()
        self._chunks = self._open(self._split_log, origin.position, options, self.skips)
        self.position, self.counted = origin.position, self._split_log.first_position
        """Of the next round, which the loader moves as it yields, and of the end of the chunks so far."""
        self._taken = origin.position
        """Of the next round to take, which may be ahead of the loop."""
        self._held: collections.deque[tuple[int, Chunk]] = collections.deque()
        self.turn = threading.Lock()
        """Where several threads pull its chunks, each holds this meanwhile, and then calls `end_turn`."""
        self.open, self.finished = True, False
        self._ended = False
        """Whether the last chunk has come."""
        self._error: BaseException | None = None
        self._unverified = origin.position > 0
        in_order = job is None or not options.unordered_by or options.ends_in_client(self.plan)
        self._settle_at = 0.0 if in_order and not self.plan.indexed else math.inf
        self.before: Epoch | None = None
        """The epoch before it, if that was read to its end."""

    def _open(self, split_log: SplitLog, position: int, options: ReadOptions, skips: SkipLog) -> Chunks:
        if self._job is None or self.waiter is None:
            return inline_chunks(split_log.plan, split_log.address, split_log, skips)
        return remote_chunks(self._job, options, split_log, position, skips, self.waiter)

    def is_for(self, job: Job | None, options: ReadOptions) -> bool:
        return (job, options) == (self._job, self._options)

    @property
    def nears_end(self) -> bool:
        """Whether the workers have all of its work."""
        return self.waiter is not None and (self._ended or self.waiter.followers.see_their_ends)

    @property
    def is_under_way(self) -> bool:
        return self.waiter is None or bool(self.waiter.followers.all_open or self._held or self._ended or self._error)

    def open_early(self, seconds: float) -> None:
        """Has the workers compute its start before the loop comes to it, or gets as far as it can in this time."""
        assert self.waiter is not None
        followers, deadline = self.waiter.followers, time.monotonic() + seconds
        followers.early = True
        while not self.is_under_way:
            try:
                self._admit(next(self._chunks, False))
            except Exception as error:
                self._error = error
            if (left := deadline - time.monotonic()) <= 0:
                return
            if not followers.all_open:
                self.waiter.bell.wait(left if followers.running else 0)

    def begin(self) -> bool:
        """After `open_early`. False if the work that was done early may be stale, so that none of it may be used."""
        assert self.waiter is not None
        followers = self.waiter.followers
        followers.begin()
        deadline = time.monotonic() + _FRESH_SECONDS
        while (are_fresh := followers.are_fresh) is None and (left := deadline - time.monotonic()) > 0:
            self.waiter.bell.wait(left)
        return bool(are_fresh) and self._error is None

    @property
    def reshuffles(self) -> bool:
        return self._plan.reshuffles

    @property
    def number(self) -> int:
        return self.origin.epoch

    @property
    def rounds(self) -> int:
        return (self.position - self.origin.position) // self._share.consumers

    @property
    def is_over(self) -> bool:
        """Whether it is known that no rank has another round."""
        return self._is_over_at(self.position)

    def _is_over_at(self, position: int) -> bool:
        length = self.counted if self._ended else self._known_length()
        return length is not None and length < position + self._share.least_round

    def _known_length(self) -> int | None:
        return self._split_log.plan.length if self._split_log.plan.indexed else None

    def count_round(self) -> None:
        """Waits until the next round is counted, or the epoch has ended. An error is kept until the loop is there."""
        while not self._has_round() and not self._ended and self._error is None:
            self._pull()

    def _has_round(self) -> bool:
        """A round is released only when all of it is counted, so that every rank takes as many steps."""
        mine = self._taken + self._share.index
        while self._held and self._held[0][0] + self._held[0][1].count <= mine:
            self._held.popleft()  # before any wait, or its memory would stay lent
        return self.counted >= self._taken + self._share.consumers

    def next_stretch(self) -> Stretch | None:
        self.count_round()
        if self._error is not None:
            raise self._error
        mine = self._taken + self._share.index
        if self.counted < self._taken + self._share.least_round or (
            mine >= self.counted and self._share.remainder == "uneven"
        ):
            return None
        if mine < self.counted:
            return self._cut()
        self._taken += self._share.consumers
        return Stretch([self._padding(mine - self.counted)], range(1), [])

    def _cut(self) -> Stretch:
        consumers, index = self._share.consumers, self._share.index
        mine, (start, chunk) = self._taken + index, self._held[0]
        stop = min(start + chunk.count, max(self.counted - (consumers - 1 - index), mine + 1))
        indices = range(mine - start, stop - start, consumers)
        self._taken += len(indices) * consumers
        return Stretch(chunk.content, indices, [])

    def counted_stretch(self) -> Stretch | None:
        """The next one, if the chunks so far hold it."""
        return self._cut() if self._error is None and self._has_round() else None

    def ready_stretch(self) -> Stretch | None:
        """The next one, if it takes no wait. Only for the loop's thread, since it may run user code."""
        for _ in range(_MAX_EMPTY_CHUNKS):
            stretch = self.counted_stretch()
            if stretch is not None or not self.pull_ahead():
                return stretch
        return None

    @property
    def may_pull_ahead(self) -> bool:
        return self.open

    def pull_ahead(self) -> bool:
        """Returns whether it got anywhere. The end is left for the loop to find, or a state would depend on timing."""
        if self._error is not None or self._ended:
            return False
        try:
            if (chunk := next(self._chunks, None)) is not None:
                self._admit(chunk)
        except Exception as error:
            self._error = error
            return False
        return chunk is not None

    def end_turn(self) -> None:
        if not self.open:
            self.close()

    def _pull(self) -> None:
        """Takes a chunk, or waits a moment for one."""
        try:
            chunk = next(self._chunks, False)
            self._admit(chunk)
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
            return
        if self.waiter is None or chunk is False:
            return
        if isinstance(chunk, Chunk) and chunk.count:
            self.waiter.reset()
        else:
            self.waiter.wait(block=chunk is None)

    def _admit(self, chunk: Chunk | bool | None) -> None:
        counted = self.counted + (chunk.count if isinstance(chunk, Chunk) else 0)
        if self._unverified and (counted > self.origin.position or chunk is False):
            verify(self._split_log, self.origin)
            self._unverified = False
        if isinstance(chunk, Chunk) and chunk.count:
            self._held.append((self.counted, chunk))
        self.counted, self._ended = counted, chunk is False
        if not self._unverified and time.monotonic() > self._settle_at:
            self._settle_at, position = time.monotonic() + _SETTLE_SECONDS, min(self.position, self.counted)
            self._split_log.settle(position, position - MAX_UNCONSUMED * self._share.consumers)

    def _padding(self, position: int) -> Any:
        """An element from the start of the epoch, from a reading of its own. A short epoch is used again and again.

        After a resume with a change, it comes from the start of the changed pipeline, so it has the new shape.
        """
        plan = self._plan.in_sequence(self.plan.sequence)
        if not self.origin.changes:
            position %= self.counted
        elif plan.indexed and plan.length:
            position %= plan.length
        split = position // plan.last.split_length if plan.indexed and plan.length else 0
        start = plan.last.start_of(split)
        split_log = SplitLog(plan, self._split_log.address, start, [split, start, [], None] if split else None)
        with contextlib.closing(self._open(split_log, start, self._options.alone(), SkipLog(quiet=True))) as chunks:
            for chunk in chunks:
                if chunk is not None and position < start + chunk.count:
                    return chunk.content[position - start]
                start += chunk.count if chunk else 0
                if self.waiter is not None and chunk is None:
                    self.waiter.wait()
        if not (start and self.origin.changes):
            raise FailedPrecondition(
                f"the epoch was shorter when its start was read again for padding. {NOT_DETERMINISTIC}"
            )
        return self._padding(position % start)

    def place(self, unconsumed: int = 0) -> Place:
        """`unconsumed` is at most `rounds`. It never waits, and another thread or a signal handler may call it."""
        position = self.position - unconsumed * self._share.consumers
        if (self.finished and not unconsumed) or (position > self.origin.position and self._is_over_at(position)):
            return Place(self.origin.epoch + 1, after_end=True)
        return self.origin if position == self.origin.position else place_at(self._split_log, position, self.origin)

    def close(self) -> None:
        """Safe in a finalizer. If a thread is pulling chunks, that one closes them when it is done."""
        self.open = False
        if not self.turn.acquire(blocking=False):
            return
        try:
            self._error = None
            self._chunks.close()
            self._held.clear()
            if self.waiter is not None:
                self.waiter.close()
            if self._job is not None and self.waiter is not None and self.waiter.holding is not None:
                self._job.hand_back(self.waiter.holding)
                self.waiter.holding = None
        finally:
            self.turn.release()
