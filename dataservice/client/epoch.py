"""One run through an epoch: which of the chunks' elements come next, and how far the loop has got.

A *round* is one element for each rank. An epoch pulls chunks from its readers, or from the inline run, and cuts them
into ranges of this rank's elements. Three positions move through the sequence, in this order:

    counted   the end of the chunks that have been pulled
    _taken    the next round that will be cut into a range, which may happen ahead of the loop
    position  the next round that the loop will receive
"""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from dataservice.client.history import Leg
from dataservice.client.job import Job
from dataservice.client.ranks import Share
from dataservice.client.read.epoch_chunks import RemoteEpoch
from dataservice.client.read.options import ReadOptions
from dataservice.client.read.undelivered import UndeliveredClaims
from dataservice.client.waiter import Waiter
from dataservice.dataset.plan import last_round
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks, SkipLog
from dataservice.dataset.run.inline import inline_chunks
from dataservice.dataset.state.resume import Place, place_at, verify
from dataservice.dataset.state.split_log import NOT_DETERMINISTIC, SplitLog
from dataservice.dataset.state.steering import changes_from_start
from dataservice.errors import DataLoss, DataServiceError, FailedPrecondition, UserCodeError

MAX_UNCONSUMED = 1024

_SETTLE_SECONDS = 0.25
_MAX_EMPTY_CHUNKS = 64
_CONFIRM_SECONDS = 2.0  # for the workers to say whether their early work is still valid
_END = Chunk(0, None)


class ReadyRange(NamedTuple):
    """Elements that the loop may have now, one for each round."""

    content: Any
    indices: range
    made: collections.deque[Any]
    """The range's first elements, in order, if they have been made already. The loop removes each as it takes it."""


Take: TypeAlias = Callable[[], ReadyRange | None]
"""Gives the next range, or None at the end."""
Make: TypeAlias = Callable[[Any, int], Any]
"""Gives the loop's element from a range's content and an index."""


class Epoch:
    """From `origin` on. Without a job, it runs in this process."""

    def __init__(self, plan: Plan, origin: Place, job: Job | None, options: ReadOptions) -> None:
        self._plan = plan
        self.plan = plan.variant(self._changes(origin, options.share))
        """As it runs in this epoch."""
        self.origin = origin
        self.options = options
        self._job = job
        self._share = options.share
        self._waiter = Waiter(job, options.timeout) if job else None
        self.readers = self._waiter.readers if self._waiter else None
        self.undelivered: UndeliveredClaims | None = None
        if job is not None and options.claiming:
            self.undelivered = UndeliveredClaims(lambda: self.position)
            job.undelivered.add(self.undelivered)
        self._log = SplitLog(self.plan, self.plan.address(origin.drawn_as), origin.position, origin.cursor)
        self.leg = Leg(origin, self.plan.changes, self._share, self._log)
        self.successor: Place | None = None
        """Where the loop goes on instead, once it has been steered."""
        self.skips = SkipLog()
        self._chunks = self._open(self._log, origin.position, options, self.skips)
        self.counted = self._log.first_position
        self._taken = origin.position
        self.position = origin.position
        self._held: collections.deque[tuple[int, Chunk]] = collections.deque()
        """The chunks that still have elements for this rank, each with its position."""
        self.pull_lock = threading.Lock()
        """Where several threads pull chunks, each holds this meanwhile, and then calls `close_if_asked`."""
        self.open = True
        self.finished = False
        """Whether the loop has received the last element."""
        self.has_failed_batch = False
        """Whether user code has raised for the loop's next element, and the later ones do not depend on it."""
        self._has_last_chunk = False
        self._error: BaseException | None = None
        self._must_verify_origin = origin.position > 0
        is_in_order = job is None or not options.unordered_by or options.ends_in_client(self.plan)
        self._settle_at = 0.0 if is_in_order and not self.plan.indexed else math.inf
        self.before: Epoch | None = None
        """The epoch before it, if that was read to its end."""

    def _changes(self, origin: Place, share: Share) -> str:
        if share.remainder != "cut":
            return origin.changes
        return last_round.with_final_cut(self._plan, origin.changes, share.consumers, origin.position)

    def _open(self, log: SplitLog, position: int, options: ReadOptions, skips: SkipLog) -> Chunks:
        job = self._job
        if job is None or self._waiter is None:
            return inline_chunks(log.plan, log.address, log, skips)
        assert job.plan is not None
        remote = RemoteEpoch(self._waiter.readers, job.client, job.plan, self._waiter.stuck_seconds, self.undelivered)
        return remote.chunks(options, log, position, skips)

    def sibling(self, origin: Place) -> "Epoch":
        """Another epoch of the same job."""
        return Epoch(self._plan, origin, self._job, self.options)

    def is_for(self, job: Job | None, options: ReadOptions) -> bool:
        return job is self._job and options == self.options

    @property
    def reshuffles(self) -> bool:
        return self._plan.reshuffles

    @property
    def number(self) -> int:
        return self.origin.epoch

    # Opening early

    @property
    def nears_end(self) -> bool:
        """Whether the workers have all of its work."""
        return self.readers is not None and (self._has_last_chunk or self.readers.see_their_ends)

    @property
    def is_under_way(self) -> bool:
        if self.readers is None or self.readers.are_subscribed:
            return True
        return bool(self._held) or self._has_last_chunk or self._error is not None

    def open_early(self, seconds: float) -> None:
        """Has the workers compute its start before the loop comes to it, or gets as far as it can in this time."""
        readers = self.readers
        assert readers is not None
        readers.is_early = True
        deadline = time.monotonic() + seconds
        while not self.is_under_way:
            try:
                self._admit(next(self._chunks, _END))
            except Exception as error:
                self._error = error
            left = deadline - time.monotonic()
            if left <= 0:
                return
            if not readers.are_subscribed:
                readers.wakeup.wait(left if readers.drivers else 0)

    def confirm_early_work(self) -> bool:
        """When the loop comes to it. False if the early work may be stale, so that none of it may be used."""
        readers = self.readers
        assert readers is not None
        readers.begin()
        deadline = time.monotonic() + _CONFIRM_SECONDS
        while (is_valid := readers.is_early_work_valid()) is None:
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            readers.wakeup.wait(left)
        return is_valid and self._error is None

    # Cutting ranges

    def next_range(self) -> ReadyRange | None:
        """Waits for it. None at the end of the epoch."""
        self.count_round()
        if self._error is not None:
            self.has_failed_batch = (
                self.plan.indexed and self.plan.last.split_length == 1 and _is_from_user_code(self._error)
            )
            raise self._error
        own_position = self._taken + self._share.index
        if self.counted < self._taken + self._share.least_round:
            return None
        if self._share.remainder == "cut" and not self._has_round():
            raise last_round.cannot_cut(self._share.consumers, "the epoch has fewer samples left than there are ranks")
        if own_position < self.counted:
            return self._cut()
        if self._share.remainder == "uneven":
            return None
        self._taken += self._share.consumers
        return ReadyRange([self._padding(own_position - self.counted)], range(1), collections.deque())

    def counted_range(self) -> ReadyRange | None:
        """The next range, if the chunks so far hold it."""
        return self._cut() if self._error is None and self._has_round() else None

    def range_without_wait(self) -> ReadyRange | None:
        """The next range, if it takes no wait. Only for the loop's thread, since it may run user code."""
        for _ in range(_MAX_EMPTY_CHUNKS):
            ready = self.counted_range()
            if ready is not None or not self.pull_ahead():
                return ready
        return None

    def count_round(self) -> None:
        """Waits until the next round is counted, or the epoch has ended. An error is kept until the loop is there."""
        while not self._has_round() and not self._has_last_chunk and self._error is None:
            self._pull()

    def _has_round(self) -> bool:
        """A round is released only when all of it is counted, so that every rank takes as many steps."""
        own_position = self._taken + self._share.index
        while self._held and self._held[0][0] + self._held[0][1].count <= own_position:
            self._held.popleft()  # before any wait, or its memory would stay lent
        return self.counted >= self._taken + self._share.consumers

    def _cut(self) -> ReadyRange:
        consumers = self._share.consumers
        own_position = self._taken + self._share.index
        start, chunk = self._held[0]
        later_ranks = consumers - 1 - self._share.index
        stop = min(start + chunk.count, max(self.counted - later_ranks, own_position + 1))
        indices = range(own_position - start, stop - start, consumers)
        self._taken += len(indices) * consumers
        return ReadyRange(chunk.content, indices, collections.deque())

    def _padding(self, position: int) -> Any:
        """An element from the start of the epoch, from a reading of its own. A short epoch is used again and again.

        After a resume with a change, it comes from the start of the changed pipeline, so it has the new shape.
        """
        changes = changes_from_start(self.origin.steering, self.origin.changes)
        plan = self._plan.in_sequence(self.plan.sequence).variant(changes)
        if not self.origin.changes:
            position %= self.counted
        elif plan.indexed and plan.length:
            position %= plan.length
        split = position // plan.last.split_length if plan.indexed and plan.length else 0
        start = plan.last.start_of(split)
        log = SplitLog(plan, self._log.address, start, [split, start, [], None] if split else None)
        with contextlib.closing(self._open(log, start, self.options.alone(), SkipLog(quiet=True))) as chunks:
            for chunk in chunks:
                if chunk is None:
                    assert self._waiter is not None
                    self._waiter.wait()
                elif position < start + chunk.count:
                    return chunk.content[position - start]
                else:
                    start += chunk.count
        if not (start and self.origin.changes):
            raise FailedPrecondition(
                f"the epoch was shorter when its start was read again for padding. {NOT_DETERMINISTIC}"
            )
        return self._padding(position % start)

    # Pulling chunks

    @property
    def may_pull_ahead(self) -> bool:
        return self.open

    def pull_ahead(self) -> bool:
        """Returns whether it got anywhere. The end is left for the loop to find, or a state would depend on timing."""
        if self._error is not None or self._has_last_chunk:
            return False
        try:
            chunk = next(self._chunks, None)
            if chunk is not None:
                self._admit(chunk)
        except Exception as error:
            self._error = error
            return False
        return chunk is not None

    def _pull(self) -> None:
        """Takes a chunk, or waits a moment for one."""
        try:
            chunk = next(self._chunks, _END)
            self._admit(chunk)
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
            return
        if self._waiter is None or chunk is _END:
            return
        if chunk is not None and chunk.count:
            self._waiter.reset()
        else:
            self._waiter.wait(block=chunk is None)

    def _admit(self, chunk: Chunk | None) -> None:
        counted = self.counted + (0 if chunk is None else chunk.count)
        if self._must_verify_origin and (counted > self.origin.position or chunk is _END):
            if counted < self.origin.position:
                raise self._log.mismatch("than before the state was saved")
            verify(self._log, self.origin)
            self._must_verify_origin = False
        if chunk is not None and chunk.count:
            self._held.append((self.counted, chunk))
        self.counted = counted
        self._has_last_chunk = chunk is _END
        if not self._must_verify_origin and time.monotonic() > self._settle_at:
            self._settle_at = time.monotonic() + _SETTLE_SECONDS
            position = min(self.position, self.counted)
            if settled := self._log.settle(position, position - MAX_UNCONSUMED * self._share.consumers):
                self.leg.note(*settled)

    # The loop's place

    @property
    def rounds(self) -> int:
        return (self.position - self.origin.position) // self._share.consumers

    @property
    def is_over(self) -> bool:
        """Whether it is known that no rank has another round."""
        return self._is_over_at(self.position)

    def _is_over_at(self, position: int) -> bool:
        length = self.counted if self._has_last_chunk else self._known_length()
        return length is not None and length < position + self._share.least_round

    def _known_length(self) -> int | None:
        return self.plan.length if self.plan.indexed else None

    def place(self, unconsumed: int = 0) -> Place:
        """`unconsumed` is at most `rounds`. It never waits, and another thread or a signal handler may call it."""
        if self.successor is not None:
            return self.successor
        position = self.position - unconsumed * self._share.consumers
        if (self.finished and not unconsumed) or (position > self.origin.position and self._is_over_at(position)):
            return Place(self.origin.epoch + 1, after_end=True)
        return self.origin if position == self.origin.position else place_at(self._log, position, self.origin)

    def place_after_failure(self) -> Place | None:
        """With `has_failed_batch`: the round after the one that has failed. None if that was the last."""
        position = self.position + self._share.consumers
        return None if self._is_over_at(position) else place_at(self._log, position, self.origin)

    # Steering

    def pass_over(self, rounds: int) -> bool:
        """Moves on by that many rounds, of which no element is made. False if the epoch has fewer left."""
        self.position += (rounds - 1) * self._share.consumers
        self._taken = self.position
        if not self.plan.indexed:
            self.count_round()
        if self._error is not None:
            raise self._error
        if self.is_over:
            return False
        self.position += self._share.consumers
        return True

    def find_next_error(self) -> BaseException | None:
        """Waits for the next round. Returns the error that the loop would get there."""
        self.count_round()
        return self._error

    def log_at_position(self) -> SplitLog:
        """The split log, once it holds all that leads to the loop's position."""
        if self._must_verify_origin and not self.plan.indexed:
            error = self.find_next_error()
            # An error in the next round is no obstacle. It may be the reason for steering.
            if error is not None and not (_is_from_user_code(error) or isinstance(error, DataLoss)):
                raise error
        return self._log

    # Closing

    def close(self) -> None:
        """Safe in a finalizer. If a thread is pulling chunks, that thread closes them when it is done."""
        self.open = False
        if not self.pull_lock.acquire(blocking=False):
            return
        try:
            self._error = None
            self._chunks.close()
            self._held.clear()
            if self._waiter is not None:
                self._waiter.close()
            if self._job is not None and self.undelivered is not None:
                self._job.hand_back(self.undelivered)
                self.undelivered = None
        finally:
            self.pull_lock.release()

    def close_if_asked(self) -> None:
        if not self.open:
            self.close()


def _is_from_user_code(error: BaseException) -> bool:
    return isinstance(error, Exception) and (
        isinstance(error, UserCodeError) or not isinstance(error, DataServiceError)
    )
