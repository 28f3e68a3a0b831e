"""Reads the splits that other clients of a named job have handed back, once no unclaimed ones are left."""

import contextlib
from collections.abc import Generator

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.read.core.commands import Call, Command
from dataservice.client.read.core.job_client import JobClient, Member
from dataservice.client.read.core.pending_call import PendingCall
from dataservice.client.read.core.reader import ReaderSettings
from dataservice.client.read.core.sequence_policies import SolePolicy
from dataservice.client.read.driver import EpochReaders
from dataservice.client.read.undelivered import UndeliveredClaims
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks
from dataservice.dataset.state.split_log import SplitLog
from dataservice.dataset.state.trace import ROW, counts_of
from dataservice.wire.messages import Shifted, cursor_of


def claim(
    readers: EpochReaders, client: JobClient, member: Member, claims: UndeliveredClaims, epoch_key: int
) -> Generator[None, None, pb.Unread | None]:
    """Claims one range that was handed back in any copy of that epoch. Yields while it waits for the answer."""
    member.move_to(epoch_key)
    sequence = member.sequence
    claims.asked(epoch_key, sequence, "")
    call = PendingCall(client, "ClaimSplits", pb.ClaimSplitsResponse)

    def request() -> pb.ClaimSplitsRequest:
        check_in = member.check_in()
        check_in.sequence = sequence
        check_in.epoch = epoch_key
        return pb.ClaimSplitsRequest(job_client_id=client.id, check_in=check_in, takes_handed_back=True)

    while True:
        commands: list[Command] = []
        answer = call.poll(readers.clock(), request, commands)
        for command in commands:
            assert isinstance(command, Call)
            readers.links.call(command, readers.wakeup)
        if answer is not None and answer.splits:
            break
        if answer is not None:  # the members are still coming back after a restart
            call.pause(readers.clock())
        yield None
    member.learn(answer.claim_table)
    unread = answer.handed_back if answer.HasField("handed_back") else None
    claims.answered(unread)
    return unread


def read(
    readers: EpochReaders,
    settings: ReaderSettings,
    plan: Plan,
    address: Address,
    unread: pb.Unread,
    claims: UndeliveredClaims,
) -> Chunks:
    """In a session of its own, since the shared one has passed these splits."""
    stage = plan.last
    cursor = cursor_of(unread.cursor)
    if not stage.boundaries:  # any split can be read by itself
        cursor = [unread.first_split, stage.start_of(unread.first_split), [0] * len(stage.skipping), None]
    split_log = SplitLog(plan, address, cursor=cursor)
    recorder = split_log.recorder(address)
    split = recorder.start.split
    to_skip = unread.skipped
    with contextlib.closing(readers.read(SolePolicy(split_log, recorder, settles=True), settings)) as chunks:
        for chunk in chunks:
            if chunk is None:
                yield None
                continue
            held = range(split, split + len(chunk.sizes) // ROW)
            wanted = range(max(held.start, unread.first_split), min(held.stop, unread.stop_split))
            split = held.stop
            own = _part(chunk, held, wanted, to_skip)
            if own.count or own.failure is not None:
                claims.gave(unread, wanted, to_skip, own.count, own.failure is not None)
            to_skip = max(0, to_skip - sum(counts_of(own.sizes)))
            yield own
            if split >= unread.stop_split or chunk.failure is not None:
                return
            del chunk, own  # or the frame's memory would stay lent during the wait for the next


def _part(chunk: Chunk, held: range, wanted: range, to_skip: int) -> Chunk:
    """The `wanted` splits of a chunk that has the splits `held`, without their first `to_skip` elements."""
    failure = chunk.failure if held.stop <= wanted.stop else None
    if not wanted:
        return Chunk(0, None, failure)
    counts = counts_of(chunk.sizes)
    stop = sum(counts[: wanted.stop - held.start])
    start = min(stop, sum(counts[: wanted.start - held.start]) + to_skip)
    skips = [
        skip._replace(offset=skip.offset - start)
        for skip in chunk.skips
        if skip.split in wanted and skip.offset >= start
    ]
    sizes = chunk.sizes[(wanted.start - held.start) * ROW : (wanted.stop - held.start) * ROW]
    return Chunk(stop - start, Shifted(chunk.content, start), failure, skips, sizes)
