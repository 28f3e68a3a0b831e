"""Shares each epoch's splits among the clients of a named job, first come, first served."""

from collections.abc import Callable

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.rpc.modes import COPY_BITS

GATHER_SECONDS = 2.0
"""After a start without a journal: time for the clients of an earlier process to come back with their claim tables."""

_KEPT_EPOCHS = 256
_MAX_CLAIM = 1 << 20


class Claims:
    """Works on a copy of the job's claim table, and hands each new version to `store`."""

    def __init__(
        self,
        claim_table: pb.ClaimTable,
        store: Callable[[pb.ClaimTable], None],
        clock: Callable[[], float],
        opens_at: float,
        patience: float,
    ) -> None:
        self.claim_table = pb.ClaimTable()
        self.claim_table.CopyFrom(claim_table)
        self._store = store
        self._clock = clock
        self._opens_at = opens_at
        self._patience = patience
        self._absent = {
            token: clock() + patience for token, member in claim_table.members.items() if not member.job_client_id
        }
        """By token, until when each member of an earlier process is awaited. It may hold a later claim table."""
        self._adopted = claim_table.version
        self._reading_from: dict[int, int] = {}

    def check_in(self, client_id: int, check_in: pb.CheckIn) -> None:
        before = self.claim_table.SerializeToString(deterministic=True)
        self._check_in(client_id, check_in)
        if self.claim_table.SerializeToString(deterministic=True) != before:
            self._commit()

    def _check_in(self, client_id: int, check_in: pb.CheckIn) -> pb.ClaimTable.Member:
        members = self.claim_table.members
        if check_in.token not in members or members[check_in.token].job_client_id != client_id:
            if check_in.token not in members and 0 < check_in.claim_table.version <= self._adopted:
                # It was given up for lost, and the epochs that the others have finished since are forgotten.
                lowest = min([*self.claim_table.next_splits, *(member.epoch for member in members.values())], default=0)
                self.claim_table.forgotten_below = max(self.claim_table.forgotten_below, lowest)
            self._adopt(check_in.claim_table)
            if check_in.token not in members:
                epochs = (member.epoch for member in members.values())
                members[check_in.token].epoch = max(epochs, default=check_in.first_epoch)
            members[check_in.token].job_client_id = client_id
            self._absent.pop(check_in.token, None)
        member = members[check_in.token]
        if check_in.HasField("epoch") and check_in.sequence > member.sequence:
            member.epoch = check_in.epoch
            if check_in.HasField("exhausted") and check_in.exhausted in self.claim_table.next_splits:
                self.claim_table.next_splits[check_in.exhausted] = ENDLESS
        for number, unread in check_in.handed_back.items():
            if number not in self.claim_table.handed_back:
                self._take_back(check_in.token, number, unread)
        return member

    def _take_back(self, token: int, number: int, unread: pb.Unread) -> None:
        member = self.claim_table.members[token]
        if unread.of_request:
            granted = self._taken_by(token, unread.of_request)
            if granted is None and member.sequence == unread.of_request:
                stop = member.first_split + member.splits
                granted = pb.Unread(
                    epoch=unread.epoch, first_split=member.first_split, stop_split=stop, cursor=unread.cursor
                )
            if member.sequence < unread.of_request:  # if that request is still on its way, it gets nothing
                member.sequence = unread.of_request
                member.first_split = ENDLESS
            if granted is None:
                return
            unread = granted
        if unread.epoch in self.claim_table.next_splits and unread.first_split < ENDLESS:
            own = self.claim_table.handed_back[number]
            own.CopyFrom(unread)
            own.ClearField("taker")
            own.ClearField("taker_sequence")

    def _taken_by(self, token: int, sequence: int) -> pb.Unread | None:
        ranges = self.claim_table.handed_back.values()
        return next((one for one in ranges if (one.taker, one.taker_sequence) == (token, sequence)), None)

    def _adopt(self, theirs: pb.ClaimTable) -> None:
        """Claims only ever move on, so claim tables merge by taking the furthest of everything."""
        claim_table = self.claim_table
        for epoch, split in theirs.next_splits.items():
            claim_table.next_splits[epoch] = max(claim_table.next_splits[epoch], split)
        claim_table.forgotten_below = max(claim_table.forgotten_below, theirs.forgotten_below)
        for number, unread in theirs.handed_back.items():
            if not claim_table.handed_back[number].taker:
                claim_table.handed_back[number].CopyFrom(unread)
        if theirs.version <= self._adopted:
            return
        self._adopted = theirs.version
        claim_table.version = max(claim_table.version, theirs.version)
        for token in self._absent.keys() - theirs.members.keys():
            del self._absent[token], claim_table.members[token]
        for token, member in theirs.members.items():
            if token not in claim_table.members:
                self._absent[token] = self._clock() + self._patience
            own = claim_table.members[token]
            if member.sequence >= own.sequence:
                own.epoch = member.epoch
                own.sequence = member.sequence
                own.first_split = member.first_split
                own.splits = member.splits

    @property
    def is_open(self) -> bool:
        """False while an earlier process's claims may be unknown."""
        return not self._absent and self._clock() >= self._opens_at

    def claim_handed_back(self, request: pb.ClaimSplitsRequest) -> pb.Unread | None:
        """Once the claim table is open. A repeated request gets the same range."""
        token = request.check_in.token
        sequence = request.check_in.sequence
        taken = self._taken_by(token, sequence)
        if taken is not None or sequence <= self.claim_table.members[token].sequence:
            return taken
        epoch = request.check_in.epoch >> COPY_BITS
        free = [
            one for one in self.claim_table.handed_back.values() if not one.taker and one.epoch >> COPY_BITS == epoch
        ]
        if not free:
            return None
        taken = min(free, key=lambda one: (one.epoch, one.first_split))
        taken.taker = token
        taken.taker_sequence = sequence
        self._commit()
        return taken

    def claim(self, request: pb.ClaimSplitsRequest) -> tuple[int, int] | None:
        """The first split and the count. None while an earlier process's claims may be unknown."""
        self.check_in(request.job_client_id, request.check_in)
        token = request.check_in.token
        epoch = request.check_in.epoch
        member = self.claim_table.members[token]
        if not self.is_open:
            return None
        if request.check_in.sequence > member.sequence:
            if request.begins:
                self._forget_epochs(token if request.again else None)
            over = epoch < self.claim_table.forgotten_below
            member.sequence = request.check_in.sequence
            member.splits = max(1, min(request.splits, _MAX_CLAIM))
            member.first_split = ENDLESS if over else self.claim_table.next_splits[epoch]
            if not over:
                self.claim_table.next_splits[epoch] = min(member.first_split + member.splits, ENDLESS)
            self._commit()
        self._adopted = self.claim_table.version
        self._reading_from[token] = request.reading_from if request.HasField("reading_from") else member.first_split
        return member.first_split, member.splits

    def lowest_wanted(self, epoch: int) -> int:
        """No member needs a split below this, as far as its claims have said."""
        members = self.claim_table.members.items()
        reading = (token for token, member in members if member.epoch == epoch and member.splits)
        return min((self._reading_from.get(token, 0) for token in reading), default=0)

    def _forget_epochs(self, repeater: int | None) -> None:
        """Those that every member has left behind, not counting one that `set_epoch` has taken back."""
        claim_table = self.claim_table
        lowest = min(
            (member.epoch for token, member in claim_table.members.items() if token != repeater), default=ENDLESS
        )
        for epoch in [epoch for epoch in claim_table.next_splits if epoch < lowest]:
            del claim_table.next_splits[epoch]
        if lowest >= claim_table.forgotten_below:
            claim_table.forgotten_below = 0
        for epoch in sorted(claim_table.next_splits)[:-_KEPT_EPOCHS]:
            del claim_table.next_splits[epoch]
            claim_table.forgotten_below = epoch + 1
        for number in [
            number for number, one in claim_table.handed_back.items() if one.epoch not in claim_table.next_splits
        ]:
            del claim_table.handed_back[number]

    def drop(self, client_id: int) -> None:
        self._remove([token for token, member in self.claim_table.members.items() if member.job_client_id == client_id])

    def collect(self) -> None:
        self._remove([token for token, until in self._absent.items() if until <= self._clock()])

    def _remove(self, tokens: list[int]) -> None:
        for token in tokens:
            del self.claim_table.members[token]
            self._absent.pop(token, None)
            self._reading_from.pop(token, None)
        if tokens:
            self._commit()

    def _commit(self) -> None:
        self.claim_table.version += 1
        self._store(self.claim_table)
