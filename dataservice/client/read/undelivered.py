"""Knows which of the splits that a client of a named job has claimed have not reached its loop."""

import collections
import threading
from collections.abc import Callable
from typing import NamedTuple

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.errors import Cancelled


class _Given(NamedTuple):
    """One chunk that was passed on towards the loop."""

    start: int
    """How many elements were passed on before it."""
    elements: int
    claim: pb.Unread
    first_split: int
    skipped: int
    """How many elements from the start of `first_split` come before it."""
    stop_split: int
    failed: bool


class UndeliveredClaims:
    """For one epoch of one client. `delivered` gives the number of elements that the loop has received.

    The reader tells it of each claim and each chunk, in the order of reading. Any thread may call `release`.
    """

    def __init__(self, delivered: Callable[[], int]) -> None:
        self._delivered = delivered
        self._claims: collections.deque[pb.Unread] = collections.deque()
        self._given: collections.deque[_Given] = collections.deque()
        self._count = 0
        self._request: pb.Unread | None = None
        self._split_counts: dict[int, int] = {}
        self.is_released = False
        self._reason = ""
        self._released_at = 0
        """How many elements had been delivered then."""
        self._lock = threading.Lock()

    def asked(self, epoch_key: int, sequence: int, cursor: str) -> None:
        """A request is under way. The dispatcher may grant it although its answer never comes."""
        with self._lock:
            if self.is_released:
                raise Cancelled(self._reason)
            self._request = pb.Unread(epoch=epoch_key, of_request=sequence, cursor=cursor)

    def check_delivery(self) -> None:
        """Once `is_released`, for an element that the loop has just counted. Raises if it was handed back."""
        with self._lock:
            if self._delivered() > self._released_at:
                raise Cancelled(self._reason)

    def answered(self, claim: pb.Unread | None) -> None:
        with self._lock:
            self._request = None
            if claim is not None:
                self._claims.append(claim)

    def ends_at(self, epoch_key: int, split_count: int) -> None:
        self._split_counts[epoch_key] = split_count

    def gave(self, claim: pb.Unread, splits: range, skipped: int, count: int, failed: bool) -> None:
        with self._lock:
            self._given.append(_Given(self._count, count, claim, splits.start, skipped, splits.stop, failed))
            self._count += count
            self._forget_delivered(self._delivered())

    def _forget_delivered(self, delivered: int) -> None:
        while len(self._given) > 1 and self._given[1].start <= delivered:
            self._given.popleft()
        while self._given and self._given[0].start <= delivered and self._claims[0] is not self._given[0].claim:
            self._claims.popleft()

    def release(self, reason: str = "the loader was closed") -> list[pb.Unread]:
        """All that the loop has not received. Later calls give nothing. A loop that reads on is told the `reason`."""
        with self._lock:
            if self.is_released:
                return []
            self._reason = reason
            self.is_released = True
            self._released_at = self._delivered()
            self._forget_delivered(self._released_at)
            unread = [pb.Unread.FromString(claim.SerializeToString()) for claim in self._claims]
            if self._given:
                self._cut_delivered(unread[0], self._given[0])
            unread = [
                one
                for one in unread
                if one.first_split < min(one.stop_split, self._split_counts.get(one.epoch, ENDLESS))
            ]
            return unread if self._request is None else [*unread, self._request]

    def _cut_delivered(self, unread: pb.Unread, current: _Given) -> None:
        received = self._released_at - current.start
        if received >= current.elements and not current.failed:
            unread.first_split = current.stop_split
            unread.skipped = 0
        else:
            unread.first_split = current.first_split
            unread.skipped = current.skipped + received
