"""The policy of a client that shares a named job with others, first come, first served.

The client claims ranges of splits from the dispatcher, two ahead of its loop. A claim doubles in size while the loop
uses claims up quickly, and halves otherwise. Each request has a sequence number, so a request that is repeated after a
lost answer gets the same range.
"""

import collections
from typing import Protocol

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.client.read.core.commands import Command, PollAgain
from dataservice.client.read.core.frames import ReceivedFrame
from dataservice.client.read.core.job_client import JobClient, Member
from dataservice.client.read.core.pending_call import PendingCall
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.wire.messages import address_message

_QUICK_SECONDS = 0.05
_CLAIMS_AHEAD = 2
_MAX_CLAIM = 4096


class ClaimListener(Protocol):
    """Keeps track of what the client must hand back if it leaves."""

    def asked(self, epoch_key: int, sequence: int, cursor: str) -> None: ...
    def answered(self, claim: pb.Unread | None) -> None: ...
    def gave(self, claim: pb.Unread, splits: range, skipped: int, count: int, failed: bool) -> None: ...
    def ends_at(self, epoch_key: int, split_count: int) -> None: ...


class ClaimPolicy:
    """`epoch_key` names the epoch and its copy in the job's claim table."""

    is_shared = True
    takes_any_order = False
    has_failed = False

    def __init__(
        self,
        address: Address,
        split_count: int | None,
        client: JobClient,
        member: Member,
        epoch_key: int,
        listener: ClaimListener,
    ) -> None:
        self.address = address
        self.split_count = split_count
        self.cursor = self.needed = 0
        self._client = client
        self._member = member
        self._epoch_key = epoch_key
        self._listener = listener
        self._repeats_epoch = epoch_key <= member.furthest
        member.furthest = max(epoch_key, member.furthest)
        self._claims: collections.deque[pb.Unread] = collections.deque()
        self._first_wanted = 0
        """Where the workers are told that the first claim starts."""
        self._claims_have_changed = False
        self._call = PendingCall(client, "ClaimSplits", pb.ClaimSplitsResponse)
        self._sequence = 0
        """The number of the request that has no answer yet, or 0."""
        self._size = 0
        self._claimed_at = 0.0
        self._claimed_to = 0
        self._dispatchers_cursor = ""
        self._has_used_any = False

    @property
    def _end(self) -> int:
        return ENDLESS if self.split_count is None else self.split_count

    @property
    def wants_frames(self) -> bool:
        return bool(self._claims) and self.cursor < self._end

    @property
    def has_all(self) -> bool:
        return self._claimed_to >= self._end and not self.wants_frames and not self._sequence

    # Claiming

    def is_due(self, now: float) -> bool:
        return bool(self._sequence) or (len(self._claims) < _CLAIMS_AHEAD and self._claimed_to < self._end)

    def tick(self, now: float, commands: list[Command]) -> None:
        if not self.is_due(now):
            return
        answer = self._call.poll(now, lambda: self._request(now), commands)
        if answer is None:
            return
        self._member.learn(answer.claim_table)
        if answer.splits:
            self._take_claim(answer)
            commands.append(PollAgain())
        else:  # the members are still coming back after a restart
            self._call.pause(now)

    def _request(self, now: float) -> pb.ClaimSplitsRequest:
        if not self._sequence:
            self._begin_request(now)
        check_in = self._member.check_in()
        check_in.sequence = self._sequence
        check_in.epoch = self._epoch_key
        return pb.ClaimSplitsRequest(
            job_client_id=self._client.id,
            check_in=check_in,
            address=address_message(self.address),
            splits=self._size,
            reading_from=self.cursor if self._claims else None,
            begins=not self._claimed_to,
            again=self._repeats_epoch,
        )

    def _begin_request(self, now: float) -> None:
        self._member.move_to(self._epoch_key)
        self._sequence = self._member.sequence
        if not self._has_used_any:
            self._size = 1
        elif now - self._claimed_at < _QUICK_SECONDS:
            self._size = min(2 * self._size, _MAX_CLAIM)
        else:
            self._size = max(self._size // 2, 1)
        self._claimed_at = now
        self._listener.asked(self._epoch_key, self._sequence, self._dispatchers_cursor)

    def _take_claim(self, answer: pb.ClaimSplitsResponse) -> None:
        self._sequence = 0
        self._claimed_to = answer.first_split + answer.splits
        self._dispatchers_cursor = answer.cursor or self._dispatchers_cursor
        if answer.first_split >= self._end:
            self._listener.answered(None)
            return
        claim = pb.Unread(
            epoch=self._epoch_key,
            first_split=answer.first_split,
            stop_split=self._claimed_to,
            cursor=self._dispatchers_cursor,
        )
        if not self._claims:
            self.cursor = self.needed = self._first_wanted = claim.first_split
        self._claims.append(claim)
        self._claims_have_changed = True
        self._listener.answered(claim)

    # The session

    def start(self) -> types_pb2.Start:
        """It has no counts of its own to find a cursor from."""
        return types_pb2.Start(cursor=self._dispatchers_cursor)

    def _edges(self) -> GetElementRequest.Claims:
        edges = [edge for claim in self._claims for edge in (claim.first_split, claim.stop_split)]
        if edges:
            edges[0] = self._first_wanted
        return GetElementRequest.Claims(edges=edges)

    def describe(self, subscribe: GetElementRequest.Subscribe) -> None:
        subscribe.claims.CopyFrom(self._edges())

    def take_update(self) -> GetElementRequest | None:
        if not self._claims_have_changed:
            return None
        self._claims_have_changed = False
        return GetElementRequest(claims=self._edges())

    def on_joined(self, answer: pb.JoinSessionResponse) -> None:
        self._first_wanted = self.cursor

    def on_end(self, split_count: int, records: bytes) -> None:
        self.split_count = split_count

    def on_session_ended(self) -> None:
        pass

    def use(self, frame: ReceivedFrame, now: float, commands: list[Command]) -> list[Chunk]:
        if not self._claims:
            return []
        claim = self._claims[0]
        part = frame.part.within(self.cursor, claim.stop_split)
        chunk = frame.chunk(part)
        self._listener.gave(claim, range(part.first, part.stop), 0, chunk.count, chunk.failure is not None)
        self._has_used_any = True
        self.cursor = part.stop
        if self.cursor == claim.stop_split:
            self._claims.popleft()
            if self._claims:
                self.cursor = self._first_wanted = self._claims[0].first_split
            self._claims_have_changed = True  # the frames up to the next claim leave the workers' budgets
        self.needed = self.cursor
        self.tick(now, commands)
        return [chunk]

    def finish(self) -> None:
        self._member.exhausted = self._epoch_key
        self._listener.ends_at(self._epoch_key, self._end)
