"""Reads the splits that other clients of a named job have handed back, once no unclaimed ones are left."""

import contextlib
from collections.abc import Generator

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks
from dataservice.dataset.state.split_log import SplitLog
from dataservice.dataset.state.trace import ROW, counts_of
from dataservice.reader.delivery import Shifted
from dataservice.reader.errands import Errand, JobClient, Member
from dataservice.reader.follow import Follower, Reading
from dataservice.reader.holding import Holding
from dataservice.wire.messages import cursor_of


def take_one(
    reading: Reading, client: JobClient, member: Member, holding: Holding, turn: int
) -> Generator[None, None, pb.Unread | None]:
    """Claims one range that was handed back in the epoch of `turn`. Yields while it waits for the answer."""
    member.move_to(turn)
    request = pb.ClaimSplitsRequest(takes_handed_back=True)
    sequence = member.sequence
    holding.asked(turn, sequence, "")
    errand = Errand(client, "ClaimSplits", pb.ClaimSplitsResponse, reading.bell, reading.links.timeout)

    def current_request() -> pb.ClaimSplitsRequest:
        request.job_client_id = client.id
        request.check_in.CopyFrom(member.check_in())
        request.check_in.sequence = sequence
        request.check_in.epoch = turn
        return request

    while (answer := errand.poll(current_request)) is None or not answer.splits:
        if answer is not None:
            errand.pause()
        yield None
    member.learn(answer.claim_table)
    unread = answer.handed_back if answer.HasField("handed_back") else None
    holding.answered(unread)
    return unread


def chunks_of(reading: Reading, plan: Plan, address: Address, unread: pb.Unread, holding: Holding) -> Chunks:
    """From a reading of its own, since the shared one has passed these splits."""
    stage = plan.last
    cursor = cursor_of(unread.cursor)
    if not stage.boundaries:  # any split can be read by itself
        cursor = [unread.first_split, stage.start_of(unread.first_split), [0] * len(stage.skipping), None]
    split_log = SplitLog(plan, address, cursor=cursor)
    recorder = split_log.recorder(address)
    split = recorder.start.split
    to_skip = unread.skipped
    with contextlib.closing(Follower(reading, split_log, recorder, settles=True).chunks()) as chunks:
        for chunk in chunks:
            if chunk is None:
                yield None
                continue
            held = range(split, split + len(chunk.sizes) // ROW)
            wanted = range(max(held.start, unread.first_split), min(held.stop, unread.stop_split))
            split = held.stop
            own = _part(chunk, held, wanted, to_skip)
            if own.count or own.failure is not None:
                holding.gave(unread, wanted, to_skip, own.count, own.failure is not None)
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
