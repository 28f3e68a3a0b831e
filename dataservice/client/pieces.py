"""Turns a job's streams into the pieces of one epoch, in each way of reading them."""

from dataclasses import dataclass, replace

from dataservice.client.job import Job
from dataservice.client.ranks import Share
from dataservice.client.waiter import Waiter
from dataservice.dataset.drive import Pieces, SkipLog, Supply
from dataservice.dataset.inline import checked, stage_pieces
from dataservice.dataset.ledger import Ledger, Recorder
from dataservice.dataset.plan import Plan
from dataservice.dataset.turns import Turns, spread, taking
from dataservice.reader import handed_back
from dataservice.reader.errands import Member
from dataservice.reader.follow import Follower, Reading
from dataservice.reader.holding import Holding
from dataservice.reader.shared import ClaimingFollower, SharingFollower
from dataservice.rpc.modes import COPY_BITS


@dataclass(frozen=True)
class ReadOptions:
    parallel: bool
    ordered: bool
    prefetch_bytes: int | None
    timeout: float | None
    share: Share
    shared: bool = False
    """Whether other clients may follow the same opening."""
    claiming: bool = False
    turns: range | None = None
    """The consumers whose elements the job is to compute, if it can leave out the others'."""

    def alone(self) -> "ReadOptions":
        """For a short reading of the whole sequence."""
        return replace(self, share=Share(), shared=False, prefetch_bytes=1, turns=None)

    def ends_in_client(self, plan: Plan) -> bool:
        return plan.ends_in_client and not (self.shared or self.parallel)

    @property
    def unordered_by(self) -> str | None:
        """The option by which there is no one sequence."""
        if self.claiming:
            return "job_name without num_consumers"
        return "parallel_epochs" if self.parallel else None if self.ordered else "ordered=False"


def remote_pieces(
    job: Job, options: ReadOptions, ledger: Ledger, position: int, skips: SkipLog, waiter: Waiter
) -> Pieces:
    """From the start of the position's split on."""
    plan, share = ledger.plan, options.share
    if options.turns is not None:
        assert job.plan is not None
        turns = Turns(position, share.consumers, options.turns.start, len(options.turns))
        among = replace(options, share=Share(turns.width, share.index - turns.lead), turns=None)
        own = remote_pieces(job, among, Ledger(taking(turns, plan, job.plan), ledger.address), 0, skips, waiter)
        return spread(own, turns, ledger.first_position, plan.length or 0)
    in_client = options.ends_in_client(plan)
    own_workers = options.parallel and not options.claiming
    parts = (len(plan.stages) - in_client) * (max(1, len(job.links.by_task)) if own_workers else 1)
    budget = 0 if options.prefetch_bytes is None else max(1, options.prefetch_bytes // parts)
    reading = Reading(
        job.links,
        waiter.bell,
        skips,
        job.meter,
        waiter.followers,
        budget,
        own_workers,
        waiter.stuck_seconds,
        waiter.stuck,
    )
    if job.client.member is not None:
        assert waiter.holding is not None
        return _claimed(job, job.client.member, waiter.holding, reading, ledger, options.parallel)
    if options.parallel:
        return _copies(reading, ledger, options.ordered)
    recorder = ledger.recorder(ledger.address)
    if options.shared:
        phase = (position + share.index) % share.consumers
        pieces = SharingFollower(reading, ledger, recorder, job.client, share.consumers, phase).pieces()
    elif in_client:  # its steps give other elements if theirs come in another order

        def follow(source: Recorder) -> Pieces:
            return Follower(reading, ledger, source).pieces()

        pieces = stage_pieces(plan.last, recorder, Supply(follow, ledger, skips, reading.splits_ahead))
    else:
        pieces = Follower(reading, ledger, recorder, options.ordered, settles=not options.ordered).pieces()
    return checked(pieces, recorder, skips)


def _ledger_of_copy(ledger: Ledger, copy: int) -> Ledger:
    return Ledger(ledger.plan, ledger.address._replace(copy=copy))


def _copies(reading: Reading, ledger: Ledger, ordered: bool) -> Pieces:
    """One copy of the epoch for each worker that the job has while it lasts, taken from in turn."""
    begun: set[int] = set()
    running: list[Pieces] = []
    try:
        while True:
            for copy in sorted({link.task.copy for link in reading.links.by_task.values()} - begun):
                begun.add(copy)
                own = _ledger_of_copy(ledger, copy)
                recorder = own.recorder(own.address)
                running.append(
                    checked(Follower(reading, own, recorder, ordered, True).pieces(), recorder, reading.skips)
                )
            if begun and not running:
                return
            stalled = True
            for pieces in list(running):
                try:
                    piece = next(pieces)
                except StopIteration:
                    running.remove(pieces)
                    stalled = False
                    continue
                if piece is not None:
                    stalled = False
                    yield piece
            if stalled:
                yield None
    finally:
        for pieces in running:
            pieces.close()


def _claimed(job: Job, member: Member, holding: Holding, reading: Reading, ledger: Ledger, parallel: bool) -> Pieces:
    """The clients go through the copies of an epoch one after another, and then through what was handed back."""
    epoch = ledger.address.epoch
    copy = member.epoch % (1 << COPY_BITS) if member.epoch and member.epoch >> COPY_BITS == epoch else 0
    try:
        while True:
            while parallel and not reading.links.by_task:
                yield None
            copies = {link.task.copy for link in reading.links.by_task.values()} if parallel else {0}
            begun = {turn % (1 << COPY_BITS) for turn in member.board.next_splits if turn >> COPY_BITS == epoch}
            if not (left := [one for one in copies | begun if one >= copy]):
                break
            copy = min(left)
            own = _ledger_of_copy(ledger, copy)
            follower = ClaimingFollower(reading, own, job.client, member, epoch << COPY_BITS | copy, holding)
            yield from checked(follower.pieces(), own.recorder(own.address), reading.skips)
            copy += 1
        last_turn = epoch << COPY_BITS | max(0, copy - 1)
        while unread := (yield from handed_back.take_one(reading, job.client, member, holding, last_turn)):
            own = _ledger_of_copy(ledger, unread.epoch % (1 << COPY_BITS))
            pieces = handed_back.pieces_of(reading, own.plan, own.address, unread, holding)
            yield from checked(pieces, own.recorder(own.address), reading.skips)
    finally:
        member.move_to(epoch + 1 << COPY_BITS)
