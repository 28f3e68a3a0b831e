"""One run through an epoch: which of the pieces' elements come next, and how far the loop has got."""

import collections
import contextlib
import math
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from dataservice.client.ranks import Share
from dataservice.client.waiter import Waiter
from dataservice.dataset.drive import Pieces
from dataservice.dataset.inputs import Piece
from dataservice.dataset.ledger import NOT_DETERMINISTIC, Ledger
from dataservice.dataset.resume import Place, place_at, verify
from dataservice.dataset.scope import ENDLESS
from dataservice.errors import DataServiceError, FailedPrecondition

MAX_UNCONSUMED = 1024

_SETTLE_SECONDS = 0.25
_PEEK_SECONDS = 10.0


class Stretch(NamedTuple):
    """Elements that the loop may have now, one for each round."""

    content: Any
    indices: range


class Epoch:
    """Without a `ledger`, the pieces are in no fixed order. `pad(n)` gives the epoch's element n."""

    def __init__(
        self,
        origin: Place,
        ledger: Ledger | None,
        pieces: Pieces,
        share: Share,
        waiter: Waiter | None,
        pad: Callable[[int], Any],
    ) -> None:
        self.origin, self._ledger, self._pieces, self._share = origin, ledger, pieces, share
        self._waiter, self._pad = waiter, pad
        self.position = origin.position
        """Of the next round. The loader moves it as it yields."""
        self.counted = 0 if ledger is None else ledger.first_position
        self._held: collections.deque[tuple[int, Piece]] = collections.deque()
        self.open, self.finished = True, False
        self._ended = False
        """Whether the last piece has come."""
        self._error: BaseException | None = None
        self._unverified = origin.position > 0
        self._settle_at = math.inf if ledger is None or ledger.plan.indexed else 0.0
        self._pulling = threading.Lock()

    @property
    def rounds(self) -> int:
        return (self.position - self.origin.position) // self._share.consumers

    def take(self) -> Stretch | None:
        """A round is released only when all of it is counted, so that every rank takes as many steps."""
        consumers, index = self._share.consumers, self._share.index
        mine = self.position + index
        with self._pulling:
            while True:
                while self._held and self._held[0][0] + self._held[0][1].count <= mine:
                    self._held.popleft()  # before the wait, or its memory would stay lent
                if self.counted >= self.position + consumers or self._ended:
                    break
                if self._error is not None:
                    raise self._error
                self._pull()
        left = self.counted - self.position
        if left < self._share.least_round or (mine >= self.counted and self._share.remainder == "uneven"):
            self.finished = True
            return None
        if mine >= self.counted:
            return Stretch([self._pad(mine % self.counted)], range(1))
        start, piece = self._held[0]
        stop = min(start + piece.count, max(self.counted - (consumers - 1 - index), mine + 1))
        return Stretch(piece.content, range(mine - start, stop - start, consumers))

    def _pull(self) -> None:
        """Takes a piece, or waits a moment for one. An error of the stream is kept until the loop is there."""
        try:
            piece = next(self._pieces, False)
            self._admit(piece)
        except BaseException as error:
            self._error = error
            if isinstance(error, KeyboardInterrupt):
                raise
            return
        if self._waiter is None or piece is False:
            return
        if isinstance(piece, Piece) and piece.count:
            self._waiter.reset()
        else:
            self._waiter.wait(block=piece is None)

    def _admit(self, piece: Piece | bool | None) -> None:
        counted = self.counted + (piece.count if isinstance(piece, Piece) else 0)
        if self._ledger is not None and self._unverified and (counted > self.origin.position or piece is False):
            verify(self._ledger, self.origin)
            self._unverified = False
        if isinstance(piece, Piece) and piece.count:
            self._held.append((self.counted, piece))
        self.counted, self._ended = counted, piece is False
        if self._ledger is not None and not self._unverified and time.monotonic() > self._settle_at:
            self._settle_at, position = time.monotonic() + _SETTLE_SECONDS, min(self.position, self.counted)
            self._ledger.settle(position, position - MAX_UNCONSUMED * self._share.consumers)

    def place(self, unconsumed: int) -> Place:
        """`unconsumed` is at most `rounds`."""
        assert self._ledger is not None
        position = self.position - unconsumed * self._share.consumers
        if (self.finished and not unconsumed) or (
            position > self.origin.position and self._ends_before(position + self._share.least_round)
        ):
            return Place(self.origin.epoch + 1, after_end=True)
        return self.origin if position == self.origin.position else place_at(self._ledger, position, self.origin)

    def _ends_before(self, count: int) -> bool:
        """Where the length is not known, it looks ahead. If that takes long, the resumed run finds out."""
        assert self._ledger is not None
        plan = self._ledger.plan
        if plan.indexed or plan.length == ENDLESS:
            return (plan.length or 0) < count
        if self.open and self._pulling.acquire(blocking=False):  # a signal handler may have interrupted `take`
            try:
                self._peek(count)
            finally:
                self._pulling.release()
                if not self.open:
                    self.close()
        return self._ended and self.counted < count

    def _peek(self, count: int) -> None:
        deadline = time.monotonic() + _PEEK_SECONDS
        with contextlib.suppress(DataServiceError):
            while self.counted < count and not self._ended and self._error is None and time.monotonic() < deadline:
                self._pull()
        if self._waiter is not None:
            self._waiter.reset()

    def close(self) -> None:
        self.open = False
        if not self._pulling.locked():
            self._pieces.close()
            self._held.clear()
            self._error = None


def element_of(pieces: Pieces, position: int, waiter: Waiter | None) -> Any:
    """For `pad`: the pieces start with the epoch, and hold this position."""
    with contextlib.closing(pieces):
        for piece in pieces:
            if piece is not None and position < piece.count:
                return piece.content[position]
            position -= piece.count if piece else 0
            if waiter is not None and piece is None:
                waiter.wait()
    raise FailedPrecondition(f"the epoch was shorter when its start was read again for padding. {NOT_DETERMINISTIC}")
