"""What a client knows of its place in a job. The job's thread keeps it up to date."""

from dataclasses import dataclass, field

from dataservice import random_ids
from dataservice._protos import dispatcher_pb2 as pb


@dataclass
class Member:
    """A client that claims splits. Its copy of the claim table lets a new dispatcher go on.

    The table's epochs are *epoch keys*: the epoch shifted left by `COPY_BITS`, plus the copy.
    """

    first_epoch: int
    token: int = field(default_factory=random_ids.new_id)
    sequence: int = 0
    """The number of its latest request."""
    epoch: int | None = None
    exhausted: int | None = None
    """An epoch that it has found to have no more splits."""
    furthest: int = -1
    """The highest epoch that it has begun."""
    claim_table: pb.ClaimTable = field(default_factory=pb.ClaimTable)
    came_late: bool = False
    """Whether its first epoch had begun before it came."""
    handed_back: dict[int, pb.Unread] = field(default_factory=dict)
    """What the dispatcher has yet to confirm."""

    def hand_back(self, unread: list[pb.Unread]) -> None:
        self.handed_back.update({random_ids.new_id(): one for one in unread})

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

    def learn(self, table: pb.ClaimTable) -> None:
        if table.version > self.claim_table.version:
            self.claim_table = table
        if self.epoch is None and self.token in table.members:
            self.came_late = table.members[self.token].epoch in table.next_splits
            self.epoch = table.members[self.token].epoch

    def move_to(self, epoch: int) -> None:
        """Before each new request."""
        if self.exhausted is not None and epoch <= self.exhausted:
            self.exhausted = None
        self.epoch = epoch
        self.sequence += 1


@dataclass
class JobClient:
    id: int = 0
    """0 while the dispatcher does not know this client."""
    may_merge: bool = False
    """Whether the stream that it reads has another session too."""
    member: Member | None = None
