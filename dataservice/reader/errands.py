"""The calls that a reader makes to the dispatcher, between frames and without waiting."""

import collections
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.errors import Cancelled, DataServiceError, InvalidArgument
from dataservice.reader.links import Bell

if TYPE_CHECKING:
    from dataservice.rpc.channel import Channel


_RETRY_SECONDS = 0.05

Response = TypeVar("Response")


@dataclass
class Member:
    """A client that claims splits. Its copy of the claim table lets a new dispatcher go on."""

    first_epoch: int
    token: int = field(default_factory=lambda: secrets.randbits(62) + 1)
    sequence: int = 0
    epoch: int | None = None
    exhausted: int | None = None
    furthest: int = -1
    """The highest epoch that it has begun."""
    claim_table: pb.ClaimTable = field(default_factory=pb.ClaimTable)
    came_late: bool = False
    """Whether its first epoch had begun before it came."""
    handed_back: dict[int, pb.Unread] = field(default_factory=dict)
    """What the dispatcher has yet to confirm."""

    def hand_back(self, unread: list[pb.Unread]) -> None:
        self.handed_back.update({secrets.randbits(62): one for one in unread})

    def confirm(self, check_in: pb.CheckIn) -> None:
        """The dispatcher has answered a request with this check-in."""
        for number in check_in.handed_back:
            self.handed_back.pop(number, None)

    def check_in(self) -> pb.CheckIn:
        return pb.CheckIn(
            token=self.token,
            sequence=self.sequence,
            epoch=self.epoch,
            first_epoch=self.first_epoch,
            exhausted=self.exhausted,
            claim_table=self.claim_table,
            handed_back=dict(self.handed_back),
        )

    def learn(self, claim_table: pb.ClaimTable) -> None:
        if claim_table.version > self.claim_table.version:
            self.claim_table = claim_table
        if self.epoch is None and self.token in claim_table.members:
            self.came_late = claim_table.members[self.token].epoch in claim_table.next_splits
            self.epoch = claim_table.members[self.token].epoch

    def move_to(self, epoch: int) -> None:
        self.exhausted = None if self.exhausted is None or epoch <= self.exhausted else self.exhausted
        self.epoch, self.sequence = epoch, self.sequence + 1


@dataclass
class JobClient:
    """The job's thread keeps it up to date."""

    channel: "Channel"
    id: int = 0
    may_merge: bool = False
    member: Member | None = None


class Errand(Generic[Response]):
    """One call at a time, which is made again until it is answered."""

    def __init__(self, client: JobClient, name: str, response: type[Response], bell: Bell, timeout: float) -> None:
        self._client, self._name, self._response, self._bell, self._timeout = client, name, response, bell, timeout
        self._answers: collections.deque[Response | DataServiceError] = collections.deque()
        self.under_way = False
        self._retry_at = 0.0

    def poll(self, request: Callable[[], Any]) -> Response | None:
        if self._answers:
            answer, self.under_way = self._answers.popleft(), False
            if isinstance(answer, InvalidArgument):
                raise answer
            if not isinstance(answer, DataServiceError):
                return answer
            self.pause()
        elif not self.under_way and self._client.id and time.monotonic() >= self._retry_at:
            self.under_way = True
            try:
                self._client.channel.begin(self._name, request(), self._response, self._timeout, self._done)
            except Cancelled as error:  # the job has moved or ended, and the reader learns why when it waits
                self._done(error)
        return None

    def pause(self) -> None:
        self._retry_at = time.monotonic() + _RETRY_SECONDS

    def _done(self, answer: Response | DataServiceError) -> None:
        self._answers.append(answer)
        self._bell.ring()
