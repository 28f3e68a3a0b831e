"""One run through an epoch: which of the pieces' elements come next, and how far the loop has got."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dataservice.client.job import Job
from dataservice.client.pieces import ReadOptions, remote_pieces
from dataservice.client.waiter import Waiter
from dataservice.dataset.drive import Pieces, SkipLog
from dataservice.dataset.inline import inline_pieces
from dataservice.dataset.inputs import Piece
from dataservice.dataset.ledger import NOT_DETERMINISTIC, Ledger
from dataservice.dataset.plan import Plan
from dataservice.dataset.resume import Place, place_at, verify
from dataservice.errors import Cancelled, FailedPrecondition
from dataservice.reader.delivery import Receipt
from dataservice.reader.follow import Follower
from dataservice.reader.links import Bell

MAX_UNCONSUMED = 1024

_SETTLE_SECONDS = 0.25
_READIED_BY_LOOP = 8
_MADE_AHEAD = 64  # of each frame. A loop that takes more is quick enough to keep our code in its caches


class Stretch(NamedTuple):
    """Elements that the loop may have now, one for each round."""

    content: Any
    indices: range
    made: list[Any]
    """The first of them, if they were made ahead of the loop, in reverse."""
    receipts: Sequence[Receipt] = ()
    """For the frames that were taken ahead of the loop. Until it comes here, they count against the budget."""


class Epoch:
    """From `origin` on. Without a job, it runs in this process.

    While the loop is busy, the threads that receive frames put them in order, so that it finds its stretches ready.
    Faults, waits and whatever may run user code are left to the loop.
    """

    def __init__(self, plan: Plan, origin: Place, job: Job | None, options: ReadOptions) -> None:
        self._plan, self.origin, self._job, self._options, self._share = plan, origin, job, options, options.share
        self._waiter = Waiter(job, options.timeout) if job else None
        self._ledger = Ledger(plan.variant(origin.changes), plan.address(origin.epoch), origin.position, origin.cursor)
        self.skips = SkipLog()
        self._pieces = self._open(self._ledger, origin.position, options, self.skips)
        self.position, self.counted = origin.position, self._ledger.first_position
        """Of the next round, which the loader moves as it yields, and of the end of the pieces so far."""
        self._taken = origin.position
        """Of the next round to take, which may be ahead of the loop."""
        self._held: collections.deque[tuple[int, Piece]] = collections.deque()
        self._ready: collections.deque[Stretch] = collections.deque()
        self._receipts: list[Receipt] = []
        """For frames that are in no stretch yet."""
        self._bell = self._waiter.bell if self._waiter else Bell()
        self._pulling = threading.Lock()
        self._anticipates = job is not None and not (
            options.claiming or options.parallel or options.ends_in_client(plan)
        )
        self.make_ahead: Callable[[Any, int], Any] | None = None
        """Gives the loop's element from a stretch's content and index, if any thread may do that."""
        self.open, self.finished = True, False
        self._ended = False
        """Whether the last piece has come."""
        self._error: BaseException | None = None
        self._unverified = origin.position > 0
        in_order = job is None or not options.unordered_by or options.ends_in_client(plan)
        self._settle_at = 0.0 if in_order and not plan.indexed else math.inf
        self.before: Epoch | None = None
        """The epoch before it, if that was read to its end."""

    def _open(self, ledger: Ledger, position: int, options: ReadOptions, skips: SkipLog) -> Pieces:
        if self._job is None or self._waiter is None:
            return inline_pieces(ledger.plan, ledger.address, ledger, skips)
        return remote_pieces(self._job, options, ledger, position, skips, self._waiter)

    def is_for(self, job: Job | None, options: ReadOptions) -> bool:
        return (job, options) == (self._job, self._options)

    @property
    def nears_end(self) -> bool:
        """Whether the workers have all of its work."""
        return self._waiter is not None and (self._ended or self._waiter.followers.see_their_ends)

    @property
    def is_under_way(self) -> bool:
        return self._waiter is None or bool(self._waiter.followers.all_open or self._held or self._ended or self._error)

    def open_early(self, seconds: float) -> None:
        """Has the workers compute its start before the loop comes to it, or gets as far as it can in this time."""
        assert self._waiter is not None
        followers, deadline = self._waiter.followers, time.monotonic() + seconds
        followers.early = True
        while not self.is_under_way:
            try:
                self._admit(next(self._pieces, False))
            except Exception as error:
                self._error = error
            if (left := deadline - time.monotonic()) <= 0:
                return
            if not followers.all_open:
                self._waiter.bell.wait(left if followers.running else 0)

    def begin(self) -> None:
        """After `open_early`."""
        assert self._waiter is not None
        self._waiter.followers.begin()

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
        return self._ledger.plan.length if self._ledger.plan.indexed else None

    def count_round(self) -> None:
        """Waits until the next round is counted, or the epoch has ended. An error is kept until the loop is there."""
        while not self._has_round() and not self._ended and self._error is None:
            piece = self._pull()
            if self._waiter is not None and piece is not False:
                self._waiter.reset() if piece else self._waiter.wait(block=piece is None)

    def _has_round(self) -> bool:
        """A round is released only when all of it is counted, so that every rank takes as many steps."""
        mine = self._taken + self._share.index
        while self._held and self._held[0][0] + self._held[0][1].count <= mine:
            self._held.popleft()  # before any wait, or its memory would stay lent
        return self.counted >= self._taken + self._share.consumers

    def take(self, otherwise: Callable[[], Stretch | None]) -> Stretch | None:
        """The next stretch, or None at the end. `otherwise` must lead to `wait`."""
        stretch = self._ready.popleft() if self._ready and not self._bell.rung else otherwise()
        for post, message in stretch.receipts if stretch else ():
            post(message, True)
        return stretch

    def wait(self) -> Stretch | None:
        try:
            with self._pulling:
                self._bell.rung = False
                return self._next_stretch() if self._waiter is None else self._next_from(self._waiter)
        finally:
            if not self.open:
                self.close()

    def _next_from(self, waiter: Waiter) -> Stretch | None:
        stretch: Stretch | None
        if self._ready:
            for follower in waiter.followers.running:
                follower.attend()
            stretch = self._ready.popleft()
        else:
            while self._receipts:
                post, message = self._receipts.pop(0)
                post(message, True)
            stretch = self._next_stretch()
        if self._anticipates and stretch is not None:
            self._bell.deputy = self._anticipate
            if (steady := self._steady_follower()) is None:
                self._bell.rung = True
            elif steady.has_plain_piece:  # such as those that came during the epoch before
                self._make_ready(steady, _READIED_BY_LOOP)
        return stretch

    def wait_next_time(self) -> None:
        """Has `take` call `otherwise`, even for a stretch that is ready."""
        self._bell.rung = True

    def _next_stretch(self) -> Stretch | None:
        self.count_round()
        if self._error is not None:
            raise self._error
        mine = self._taken + self._share.index
        if self.counted < self._taken + self._share.least_round or (
            mine >= self.counted and self._share.remainder == "uneven"
        ):
            return None
        if mine < self.counted:
            return self._cut(())
        self._taken += self._share.consumers
        return Stretch([self._element(mine % self.counted)], range(1), [])

    def _cut(self, receipts: Sequence[Receipt]) -> Stretch:
        consumers, index = self._share.consumers, self._share.index
        mine, (start, piece) = self._taken + index, self._held[0]
        stop = min(start + piece.count, max(self.counted - (consumers - 1 - index), mine + 1))
        indices = range(mine - start, stop - start, consumers)
        self._taken += len(indices) * consumers
        return Stretch(piece.content, indices, [], receipts)

    def _anticipate(self) -> bool:
        """In a thread that has received something. Returns whether the loop need not hear of it."""
        if not self._pulling.acquire(blocking=False):
            return False
        try:
            if not self.open or (follower := self._steady_follower()) is None:
                return False
            all_frames = follower.file_frames()
            self._make_ready(follower, math.inf)
            return all_frames
        finally:
            self._pulling.release()
            if not self.open:
                self.close()

    def _make_ready(self, follower: Follower, most: float) -> None:
        assert self._waiter is not None
        followers = self._waiter.followers
        while self._error is None and len(self._ready) < most:
            if self._has_round():
                self._ready.append(self._made(self._cut(self._receipts)))
                self._receipts = []
            elif follower.has_plain_piece:
                followers.receipts = self._receipts
                self._pull()
                followers.receipts = None
            else:
                return

    def _made(self, stretch: Stretch) -> Stretch:
        """Only a piece's first stretch, since two threads cannot read one frame at once."""
        content, indices, _, receipts = stretch
        if (make := self.make_ahead) is None or indices.start >= self._share.consumers:
            return stretch
        try:
            made = [make(content, index) for index in indices[_MADE_AHEAD - 1 :: -1]]
        except Exception:  # the loop makes them, and gets any error at its place
            self.make_ahead = None
            return stretch
        return Stretch(content if len(indices) > _MADE_AHEAD else None, indices, made, receipts)

    def _steady_follower(self) -> Follower | None:
        assert self._waiter is not None
        if len(running := self._waiter.followers.running) != 1:
            return None
        (follower,) = running
        return follower if follower.is_steady else None

    def abandon(self) -> None:
        """Ends another thread's wait in `take`."""
        self._error = Cancelled("the epoch was left")
        self._bell.ring()

    def _pull(self) -> int | bool | None:
        """Takes a piece, and returns its count. None if none is there yet, and False if none will come."""
        try:
            piece = next(self._pieces, False)
            self._admit(piece)
        except BaseException as error:
            self._error = error
            if not isinstance(error, Exception):
                raise
            return False
        return piece.count if isinstance(piece, Piece) else piece

    def _admit(self, piece: Piece | bool | None) -> None:
        counted = self.counted + (piece.count if isinstance(piece, Piece) else 0)
        if self._unverified and (counted > self.origin.position or piece is False):
            verify(self._ledger, self.origin)
            self._unverified = False
        if isinstance(piece, Piece) and piece.count:
            self._held.append((self.counted, piece))
        self.counted, self._ended = counted, piece is False
        if not self._unverified and time.monotonic() > self._settle_at:
            self._settle_at, position = time.monotonic() + _SETTLE_SECONDS, min(self.position, self.counted)
            self._ledger.settle(position, position - MAX_UNCONSUMED * self._share.consumers)

    def _element(self, position: int) -> Any:
        """For padding, from a reading of its own."""
        plan, alone = self._plan, self._options.alone()
        split = position // plan.last.split_length if plan.indexed else 0
        start = plan.last.start_of(split)
        ledger = Ledger(plan, self._ledger.address, start, [split, start, [], None] if split else None)
        with contextlib.closing(self._open(ledger, start, alone, SkipLog(quiet=True))) as pieces:
            for piece in pieces:
                if piece is not None and position < start + piece.count:
                    return piece.content[position - start]
                start += piece.count if piece else 0
                if self._waiter is not None and piece is None:
                    self._waiter.wait()
        raise FailedPrecondition(
            f"the epoch was shorter when its start was read again for padding. {NOT_DETERMINISTIC}"
        )

    def place(self, unconsumed: int = 0) -> Place:
        """`unconsumed` is at most `rounds`. It never waits, and another thread or a signal handler may call it."""
        position = self.position - unconsumed * self._share.consumers
        if (self.finished and not unconsumed) or (position > self.origin.position and self._is_over_at(position)):
            return Place(self.origin.epoch + 1, after_end=True)
        return self.origin if position == self.origin.position else place_at(self._ledger, position, self.origin)

    def close(self) -> None:
        """Safe in a finalizer. If a thread is pulling pieces, that one closes them when it is done."""
        self.open, self._bell.deputy = False, None
        if not self._pulling.acquire(blocking=False):
            return
        try:
            self._error = None
            self._pieces.close()
            self._held.clear()
            self._ready.clear()
            if self._waiter is not None:
                self._waiter.close()
        finally:
            self._pulling.release()
