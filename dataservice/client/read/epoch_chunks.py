"""Turns a job's streams into the chunks of one epoch: chooses the policies, and combines their readers."""

import functools
from dataclasses import dataclass, replace

from dataservice import numa
from dataservice.client.ranks import Share
from dataservice.client.read import handed_back
from dataservice.client.read.core.claim_policy import ClaimPolicy
from dataservice.client.read.core.job_client import JobClient, Member
from dataservice.client.read.core.reader import ReaderSettings
from dataservice.client.read.core.sequence_policies import RoundRobinPolicy, SolePolicy
from dataservice.client.read.driver import EpochReaders
from dataservice.client.read.options import ReadOptions
from dataservice.client.read.undelivered import UndeliveredClaims
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.run.feeder import Chunks, SkipLog, Supply
from dataservice.dataset.run.inline import checked, stage_chunks
from dataservice.dataset.run.rank_slice import RankSlice, sliced_plan, spread
from dataservice.dataset.state.split_log import Recorder, SplitLog
from dataservice.rpc.modes import COPY_BITS
from dataservice.wire.pace import RUNS_PER_EXECUTOR

_COPY_MASK = (1 << COPY_BITS) - 1


@dataclass(frozen=True)
class RemoteEpoch:
    """Where an epoch's chunks come from. `undelivered` is given if the client claims splits."""

    readers: EpochReaders
    client: JobClient
    job_plan: Plan
    stuck_seconds: float
    undelivered: UndeliveredClaims | None

    def chunks(self, options: ReadOptions, log: SplitLog, position: int, skips: SkipLog) -> Chunks:
        """From the start of the position's split on."""
        if options.local_ranks is not None and log.plan.indexed:  # it is not, once records are excluded
            return self._rank_slice(options, options.local_ranks, log, position, skips)
        settings = self._settings(options, log.plan, skips)
        if self.client.member is not None:
            return self._claimed(self.client.member, settings, log, options.parallel)
        if options.parallel:
            return self._copies(settings, log, options.ordered)
        recorder = log.recorder(log.address)
        if options.shared:
            stride = options.share.consumers
            phase = (position + options.share.index) % stride
            chunks = self.readers.read(RoundRobinPolicy(log, recorder, stride, phase, options.share.index), settings)
        elif options.ends_in_client(log.plan):
            chunks = self._stage_in_client(settings, log, recorder)
        else:
            policy = SolePolicy(log, recorder, options.ordered, settles=not options.ordered)
            chunks = self.readers.read(policy, settings)
        return checked(chunks, recorder, skips)

    def _settings(self, options: ReadOptions, plan: Plan, skips: SkipLog) -> ReaderSettings:
        """`prefetch_bytes` is divided among the stages on workers, and among the copies."""
        links = self.readers.links
        one_worker_each = options.parallel and not options.claiming
        stages = len(plan.stages) - 1 if options.ends_in_client(plan) else len(plan.stages)
        copies = max(1, len(links.tasks())) if one_worker_each else 1
        budget = 0 if options.prefetch_bytes is None else max(1, options.prefetch_bytes // (stages * copies))
        return ReaderSettings(
            self.client, skips, links.transport, budget, one_worker_each, self.stuck_seconds, numa.node_of_rank()
        )

    def _rank_slice(self, options: ReadOptions, ranks: range, log: SplitLog, position: int, skips: SkipLog) -> Chunks:
        """The job computes only this machine's elements, and its ranks share those as a round robin of their own."""
        rank_slice = RankSlice(position, options.share.consumers, ranks.start, len(ranks))
        local_share = Share(len(ranks), options.share.index - ranks.start)
        local_log = SplitLog(sliced_plan(rank_slice, log.plan, self.job_plan), log.address)
        local_chunks = self.chunks(replace(options, share=local_share, local_ranks=None), local_log, 0, skips)
        return spread(local_chunks, rank_slice, log.first_position, log.plan.length or 0)

    def _stage_in_client(self, settings: ReaderSettings, log: SplitLog, recorder: Recorder) -> Chunks:
        def read_input(source: Recorder) -> Chunks:
            # Always in order, since the stage's steps give other elements if theirs come in another order.
            return self.readers.read(SolePolicy(log, source), settings)

        supply = Supply(read_input, log, settings.skips, functools.partial(self._splits_ahead, settings))
        return stage_chunks(log.plan.last, recorder, supply)

    def _splits_ahead(self, settings: ReaderSettings) -> int:
        if settings.budget:
            return 0
        return RUNS_PER_EXECUTOR * sum(task.executors for task in self.readers.links.tasks())

    def _copies_of_workers(self) -> set[int]:
        return {task.copy for task in self.readers.links.tasks()}

    def _copies(self, settings: ReaderSettings, log: SplitLog, ordered: bool) -> Chunks:
        """One copy of the epoch for each worker that the job has while it lasts, taken from in turn."""
        begun: set[int] = set()
        running: list[Chunks] = []
        try:
            while True:
                for copy in sorted(self._copies_of_workers() - begun):
                    begun.add(copy)
                    own_log = _log_of_copy(log, copy)
                    recorder = own_log.recorder(own_log.address)
                    policy = SolePolicy(own_log, recorder, ordered, settles=True)
                    running.append(checked(self.readers.read(policy, settings), recorder, settings.skips))
                if begun and not running:
                    return
                must_wait = True
                for chunks in list(running):
                    try:
                        chunk = next(chunks)
                    except StopIteration:
                        running.remove(chunks)
                        must_wait = False
                        continue
                    if chunk is not None:
                        must_wait = False
                        yield chunk
                if must_wait:
                    yield None
        finally:
            for chunks in running:
                chunks.close()

    def _claimed(self, member: Member, settings: ReaderSettings, log: SplitLog, parallel: bool) -> Chunks:
        """The clients go through the copies of an epoch one after another, and then through what was handed back."""
        undelivered = self.undelivered
        assert undelivered is not None
        epoch = log.address.epoch
        first_key = epoch << COPY_BITS
        is_in_epoch = member.epoch is not None and member.epoch >> COPY_BITS == epoch
        copy = (member.epoch or 0) & _COPY_MASK if is_in_epoch else 0
        try:
            while True:
                while parallel and not self.readers.links.tasks():
                    yield None
                copies = self._copies_of_workers() if parallel else {0}
                copies |= {key & _COPY_MASK for key in member.claim_table.next_splits if key >> COPY_BITS == epoch}
                remaining = [other for other in copies if other >= copy]
                if not remaining:
                    break
                copy = min(remaining)
                own_log = _log_of_copy(log, copy)
                split_count = log.plan.last.split_count
                policy = ClaimPolicy(own_log.address, split_count, self.client, member, first_key | copy, undelivered)
                yield from _checked(self.readers.read(policy, settings), own_log, settings.skips)
                copy += 1
            last_key = first_key | max(0, copy - 1)
            while unread := (yield from handed_back.claim(self.readers, self.client, member, undelivered, last_key)):
                own_log = _log_of_copy(log, unread.epoch & _COPY_MASK)
                chunks = handed_back.read(self.readers, settings, own_log.plan, own_log.address, unread, undelivered)
                yield from _checked(chunks, own_log, settings.skips)
        finally:
            member.move_to((epoch + 1) << COPY_BITS)


def _log_of_copy(log: SplitLog, copy: int) -> SplitLog:
    return SplitLog(log.plan, log.address._replace(copy=copy))


def _checked(chunks: Chunks, log: SplitLog, skips: SkipLog) -> Chunks:
    return checked(chunks, log.recorder(log.address), skips)
