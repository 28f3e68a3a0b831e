"""RankSlice a job's streams into the chunks of one epoch, in each way of reading them."""

from dataclasses import dataclass, replace

from dataservice.client.job import Job
from dataservice.client.ranks import Share
from dataservice.client.waiter import Waiter
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.run.feeder import Chunks, SkipLog, Supply
from dataservice.dataset.run.inline import checked, stage_chunks
from dataservice.dataset.run.rank_slice import RankSlice, sliced_plan, spread
from dataservice.dataset.state.split_log import Recorder, SplitLog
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
    """Whether other clients may follow the same session."""
    claiming: bool = False
    local_ranks: range | None = None
    """The consumers whose elements the job is to compute, if it can leave out the others'."""

    def alone(self) -> "ReadOptions":
        """For a short reading of the whole sequence."""
        return replace(self, share=Share(), shared=False, prefetch_bytes=1, local_ranks=None)

    def ends_in_client(self, plan: Plan) -> bool:
        return plan.ends_in_client and not (self.shared or self.parallel)

    @property
    def unordered_by(self) -> str | None:
        """The option by which there is no one sequence."""
        if self.claiming:
            return "job_name without num_consumers"
        return "parallel_epochs" if self.parallel else None if self.ordered else "ordered=False"


def remote_chunks(
    job: Job, options: ReadOptions, split_log: SplitLog, position: int, skips: SkipLog, waiter: Waiter
) -> Chunks:
    """From the start of the position's split on."""
    plan, share = split_log.plan, options.share
    if options.local_ranks is not None:
        assert job.plan is not None
        rank_slice = RankSlice(position, share.consumers, options.local_ranks.start, len(options.local_ranks))
        among = replace(options, share=Share(rank_slice.width, share.index - rank_slice.lead), local_ranks=None)
        own = remote_chunks(
            job, among, SplitLog(sliced_plan(rank_slice, plan, job.plan), split_log.address), 0, skips, waiter
        )
        return spread(own, rank_slice, split_log.first_position, plan.length or 0)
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
        return _claimed(job, job.client.member, waiter.holding, reading, split_log, options.parallel)
    if options.parallel:
        return _copies(reading, split_log, options.ordered)
    recorder = split_log.recorder(split_log.address)
    if options.shared:
        phase = (position + share.index) % share.consumers
        chunks = SharingFollower(reading, split_log, recorder, job.client, share.consumers, phase).chunks()
    elif in_client:  # its steps give other elements if theirs come in another order

        def follow(source: Recorder) -> Chunks:
            return Follower(reading, split_log, source).chunks()

        chunks = stage_chunks(plan.last, recorder, Supply(follow, split_log, skips, reading.splits_ahead))
    else:
        chunks = Follower(reading, split_log, recorder, options.ordered, settles=not options.ordered).chunks()
    return checked(chunks, recorder, skips)


def _log_of_copy(split_log: SplitLog, copy: int) -> SplitLog:
    return SplitLog(split_log.plan, split_log.address._replace(copy=copy))


def _copies(reading: Reading, split_log: SplitLog, ordered: bool) -> Chunks:
    """One copy of the epoch for each worker that the job has while it lasts, taken from in turn."""
    begun: set[int] = set()
    running: list[Chunks] = []
    try:
        while True:
            for copy in sorted({link.task.copy for link in reading.links.by_task.values()} - begun):
                begun.add(copy)
                own = _log_of_copy(split_log, copy)
                recorder = own.recorder(own.address)
                running.append(
                    checked(Follower(reading, own, recorder, ordered, True).chunks(), recorder, reading.skips)
                )
            if begun and not running:
                return
            stalled = True
            for chunks in list(running):
                try:
                    chunk = next(chunks)
                except StopIteration:
                    running.remove(chunks)
                    stalled = False
                    continue
                if chunk is not None:
                    stalled = False
                    yield chunk
            if stalled:
                yield None
    finally:
        for chunks in running:
            chunks.close()


def _claimed(
    job: Job, member: Member, holding: Holding, reading: Reading, split_log: SplitLog, parallel: bool
) -> Chunks:
    """The clients go through the copies of an epoch one after another, and then through what was handed back."""
    epoch = split_log.address.epoch
    copy = member.epoch % (1 << COPY_BITS) if member.epoch and member.epoch >> COPY_BITS == epoch else 0
    try:
        while True:
            while parallel and not reading.links.by_task:
                yield None
            copies = {link.task.copy for link in reading.links.by_task.values()} if parallel else {0}
            begun = {turn % (1 << COPY_BITS) for turn in member.claim_table.next_splits if turn >> COPY_BITS == epoch}
            if not (left := [one for one in copies | begun if one >= copy]):
                break
            copy = min(left)
            own = _log_of_copy(split_log, copy)
            follower = ClaimingFollower(reading, own, job.client, member, epoch << COPY_BITS | copy, holding)
            yield from checked(follower.chunks(), own.recorder(own.address), reading.skips)
            copy += 1
        last_turn = epoch << COPY_BITS | max(0, copy - 1)
        while unread := (yield from handed_back.take_one(reading, job.client, member, holding, last_turn)):
            own = _log_of_copy(split_log, unread.epoch % (1 << COPY_BITS))
            chunks = handed_back.chunks_of(reading, own.plan, own.address, unread, holding)
            yield from checked(chunks, own.recorder(own.address), reading.skips)
    finally:
        member.move_to(epoch + 1 << COPY_BITS)
