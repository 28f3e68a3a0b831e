"""Reads one stream from all of a job's workers, in the order of its splits.

Splits are pure functions, so there is one remedy for a lost worker, connection, lease or frame: open the stream
again at the lowest split that is missing.
"""

import logging
import secrets
import time
from dataclasses import dataclass

from dataservice._native.frame import Frame
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.drive import Pieces, SkipLog
from dataservice.dataset.inputs import Piece
from dataservice.dataset.scope import Address
from dataservice.errors import DataLoss, NotFound, Unavailable
from dataservice.reader.links import Bell, Inbox, Links
from dataservice.rpc.connection import Connection
from dataservice.wire.messages import address_message, error_of, frame_piece, skips_of
from dataservice.wire.pace import RUNS_PER_EXECUTOR

logger = logging.getLogger("dataservice")

_REOPEN_SECONDS = (0.01, 1.0)
_REPORT_SECONDS = (5.0, 60.0)


@dataclass(frozen=True)
class Reading:
    """What the streams of one epoch share."""

    links: Links
    bell: Bell
    skips: SkipLog
    budget: int
    """For each stream, over all workers. 0: enough to keep the executors busy."""
    one_worker_each: bool
    """In parallel_epochs, a copy is read from the worker that it belongs to."""

    def splits_ahead(self) -> int:
        executors = [link.task.executors for link in self.links.by_task.values()]
        return 0 if self.budget else RUNS_PER_EXECUTOR * (max if self.one_worker_each else sum)([0, *executors])


class _Follower:
    def __init__(self, reading: Reading, address: Address, ordered: bool) -> None:
        self._reading, self._links, self._address, self._ordered = reading, reading.links, address, ordered
        self._cursor = 0
        self._taken_early: set[int] = set()
        self._split_count: int | None = None
        self._opening = 0
        self._inbox = Inbox(reading.bell)
        self._followed: dict[Connection, int] = {}
        self._frames: dict[int, tuple[Connection, Frame]] = {}
        self._version: object = None
        self._reopen_at = self._delay = 0.0
        self._report_at: float | None = None

    @property
    def ended(self) -> bool:
        return self._split_count is not None and self._cursor >= self._split_count

    def poll(self) -> Piece | None:
        """The next piece, if it is here."""
        fault = self._read_inbox()
        if self._frames and (self._cursor in self._frames or not self._ordered):
            piece = self._take(self._cursor if self._ordered else min(self._frames))
        else:
            piece = None
        if fault is not None:
            self._break(fault)
        if self._version is not self._links.version and time.monotonic() >= self._reopen_at:
            self._follow()
        return piece

    def _read_inbox(self) -> str | None:
        while self._inbox.replies:
            connection, (response, frame) = self._inbox.replies.popleft()
            if frame is not None:
                if frame.address != self._address:
                    return f"a worker sent a frame of {frame.address} for {self._address}"
                self._frames[frame.first_split] = connection, frame
            elif response.HasField("error"):
                error = error_of(response.error)
                if not isinstance(error, (Unavailable, NotFound, DataLoss)):
                    raise error
                return str(error)
            else:
                self._reading.skips.record(skips_of(response.skips))
                self._split_count = response.split_count if response.end_of_sequence else self._split_count
        return None

    def _take(self, first: int) -> Piece:
        connection, frame = self._frames.pop(first)
        connection.send(GetElementRequest(task_id=self._followed[connection], opening=self._opening, taken_split=first))
        self._delay, self._report_at = 0.0, None
        if self._ordered:
            self._cursor += frame.split_count
            return frame_piece(frame)
        # After a new opening, a frame may hold splits that were taken before.
        splits = [split for split in range(first, first + frame.split_count) if split >= self._cursor]
        splits = [split for split in splits if split not in self._taken_early]
        self._taken_early.update(splits)
        while self._cursor in self._taken_early:
            self._taken_early.remove(self._cursor)
            self._cursor += 1
        if len(splits) < frame.split_count:
            elements = [index for split in splits for index in range(*frame.bounds(split))]
            frame = frame.select(first, elements, frame.notes, bytearray)
        return frame_piece(frame)

    def _follow(self) -> None:
        self._version = self._links.version
        links = list(self._links.by_task.values())
        if self._reading.one_worker_each:
            own = [link for link in links if link.task.copy == self._address.copy]
            links = own or [link for link in links if link.connection in self._followed] or links[:1]
        connections = {connection: link.task.task_id for link in links if (connection := link.connection)}
        if self._followed.keys() - connections.keys():
            self._break(self._links.last_loss or "a worker left")
            return
        if not connections.keys() - self._followed.keys():
            return
        if not self._opening:
            self._opening = secrets.randbits(62) + 1
            self._links.inboxes[self._opening] = self._inbox
        budget = self._reading.budget
        follow = GetElementRequest.Follow(
            address=address_message(self._address),
            first_split=self._cursor,
            budget_bytes=budget and max(1, budget // len(links)),
            inputs_budget_bytes=budget,
            transport=self._links.transport,
        )
        for connection, task_id in connections.items():
            if budget or connection not in self._followed:
                connection.send(GetElementRequest(task_id=task_id, opening=self._opening, follow=follow))
        self._followed = connections

    def _break(self, cause: str) -> None:
        self.close()
        now = time.monotonic()
        self._reopen_at, self._version = now + self._delay, None
        self._delay = min(max(2 * self._delay, _REOPEN_SECONDS[0]), _REOPEN_SECONDS[1])
        self._report_at = now + _REPORT_SECONDS[0] if self._report_at is None else self._report_at
        repeated = now >= self._report_at
        logger.log(
            logging.WARNING if repeated else logging.INFO, "reading again from split %d: %s", self._cursor, cause
        )
        if repeated:
            self._report_at = now + _REPORT_SECONDS[1]
        self._reading.bell.ring()

    def close(self) -> None:
        self._links.inboxes.pop(self._opening, None)
        self._inbox = Inbox(self._reading.bell)
        self._frames.clear()
        for connection, task_id in self._followed.items():
            connection.send(GetElementRequest(task_id=task_id, opening=self._opening, close=True))
        self._opening, self._followed = 0, {}


def follow(reading: Reading, address: Address, ordered: bool = True) -> Pieces:
    follower = _Follower(reading, address, ordered)
    try:
        while not follower.ended:
            # In a list, so that this generator does not keep the frame's memory lent while it is suspended.
            taken = [follower.poll()]
            if taken[0] is not None or not follower.ended:
                yield taken.pop()
    finally:
        follower.close()
