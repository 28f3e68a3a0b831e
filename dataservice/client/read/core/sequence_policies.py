"""The policies that go through every split of a stream: for a sole reader, and for a rank in a round robin.

Both enter each frame's records in the split log. After a loss, the log gives the cursor from which the earlier stages
start again. Those stages then compute some splits a second time. The first new frame must lead to the same cursor,
or user code is not deterministic and the policy raises.
"""

import itertools

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.client.read.core.commands import Command
from dataservice.client.read.core.frames import ReceivedFrame
from dataservice.dataset.plan.sampler_order import order_of
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.state.split_log import Mark, Recorder, SplitLog
from dataservice.dataset.state.trace import ROW, counts_of
from dataservice.wire.messages import Part, cursor_text, records_of

_SETTLE_SECONDS = 0.25


class _SequencePolicy:
    """Gives the splits in order."""

    is_shared = False
    wants_frames = True

    def __init__(self, log: SplitLog, recorder: Recorder) -> None:
        self._log = log
        self._recorder = recorder
        self.address = recorder.address
        self.cursor = self.needed = recorder.start.split
        self.split_count: int | None = None
        self._needs_counts = log.needs_counts(self.address)
        self._last_records = b""
        self._mark_split = recorder.start.split
        self._mark = Mark(recorder.start.cursor, {})
        """Where the earlier stages stand at `_mark_split`, at which the current session began."""
        self._must_verify = False
        """Whether the session's first frame has yet to be compared with the mark."""

    @property
    def takes_any_order(self) -> bool:
        return False

    @property
    def has_failed(self) -> bool:
        return self._recorder.has_failed

    @property
    def has_all(self) -> bool:
        return self.split_count is not None and self.cursor >= self.split_count

    def is_due(self, now: float) -> bool:
        return False

    def tick(self, now: float, commands: list[Command]) -> None:
        pass

    def start(self) -> types_pb2.Start:
        plan = self._log.plan
        cursor = "" if plan.indexed else cursor_text(self._mark.cursor)
        return types_pb2.Start(cursor=cursor, changes=plan.changes, order=order_of(plan))

    def describe(self, subscribe: GetElementRequest.Subscribe) -> None:
        pass

    def take_update(self) -> GetElementRequest | None:
        return None

    def on_joined(self, answer: pb.JoinSessionResponse) -> None:
        self.cursor = min(self.needed, answer.first_split)
        for record in records_of(answer.records):
            self._log.add(record)

    def on_end(self, split_count: int, records: bytes) -> None:
        self.split_count = split_count
        self._last_records = records

    def on_session_ended(self) -> None:
        self.cursor = self.needed
        if self.split_count is not None and self.needed < self.split_count:
            self.split_count = None  # unused splits may come out otherwise
        if self.needed > self._mark_split and not self._log.plan.indexed:
            self._mark = self._log.at_split(self.address, self.needed)
            self._mark_split = self.needed
            self._must_verify = True
            self._log.expect_repeats()

    def use(self, frame: ReceivedFrame, now: float, commands: list[Command]) -> list[Chunk]:
        part = frame.part
        new_part = self._advance_over(part, frame.response.records)
        if new_part is None:
            return []
        chunk = frame.chunk(new_part)
        self._check_position(frame, chunk)
        if self._needs_counts:
            self._recorder.chunk(chunk)
        return [chunk]

    def _advance_over(self, part: Part, records: bytes) -> Part | None:
        """For a frame that starts at or before the cursor. Returns the part of it that no session had brought."""
        self._enter(records)
        self.cursor = max(self.cursor, part.stop)
        if self.cursor <= self.needed:
            return None
        self._verify()
        new_part = part if part.first >= self.needed else part.within(self.needed, part.stop)
        self.needed = self.cursor
        return new_part

    def _check_position(self, frame: ReceivedFrame, chunk: Chunk) -> None:
        pass

    def _enter(self, records: bytes) -> None:
        if records:
            for record in records_of(types_pb2.Records.FromString(records)):
                self._log.add(record)

    def _verify(self) -> None:
        if self._must_verify:
            self._must_verify = False
            if not self._log.repeats(self.address, self._mark_split, self._mark):
                raise self._log.mismatch()

    def finish(self) -> None:
        self._enter(self._last_records)
        self._verify()
        if self._needs_counts:
            self._recorder.end()


class SolePolicy(_SequencePolicy):
    """For a client that has a session to itself.

    Args:
        log: The epoch's split log.
        recorder: Enters this stream's chunks in that log.
        ordered: If False, a frame is used as soon as it arrives.
        settles: Whether this policy lets the log forget the past. Otherwise the loop does, from its own position.
    """

    def __init__(self, log: SplitLog, recorder: Recorder, ordered: bool = True, settles: bool = False) -> None:
        super().__init__(log, recorder)
        self._is_ordered = ordered
        self._has_earlier_stages = bool(log.plan.stages[self.address.stage].boundaries)
        self._settle_at = 0.0 if settles and not log.plan.indexed else None
        self._past_cursor: list[tuple[Part, bytes]] = []
        """The frames that this session has brought out of order, each with its records."""
        self._used_early: dict[int, bytes] = {}
        """The splits that any session has brought out of order, each with its row of sizes."""
        self._ordered_below = 0
        """A new session goes in order until it has passed the splits that the former one brought."""

    @property
    def takes_any_order(self) -> bool:
        return not self._is_ordered and not self._must_verify and self.cursor >= self._ordered_below

    def is_due(self, now: float) -> bool:
        return self._settle_at is not None and now >= self._settle_at

    def tick(self, now: float, commands: list[Command]) -> None:
        if self.is_due(now) and not self._must_verify:
            self._settle_at = now + _SETTLE_SECONDS
            if self.needed > self._mark_split:
                self._log.settle_at_split(self.needed)

    def on_session_ended(self) -> None:
        self._past_cursor.clear()
        self._ordered_below = max(self._used_early, default=-1) + 1
        super().on_session_ended()

    def use(self, frame: ReceivedFrame, now: float, commands: list[Command]) -> list[Chunk]:
        if self._is_ordered:
            return super().use(frame, now, commands)
        needed_before = self.needed
        self._past_cursor.append((frame.part, frame.response.records))
        self._catch_up()
        if frame.part.stop <= needed_before:
            return []
        return [frame.chunk(part) for part in self._unused_parts(frame.part.within(needed_before, frame.part.stop))]

    def _catch_up(self) -> None:
        """Moves the cursor over the frames that now follow it without a gap, and enters their counts in order."""
        self._past_cursor.sort()
        while self._past_cursor and self._past_cursor[0][0].first <= self.cursor:
            new_part = self._advance_over(*self._past_cursor.pop(0))
            if new_part is not None and self._needs_counts:
                self._recorder.chunk(Chunk(sum(counts_of(new_part.sizes)), None, sizes=new_part.sizes))

    def _unused_parts(self, part: Part) -> list[Part]:
        rows = {part.first + at // ROW: part.sizes[at : at + ROW] for at in range(0, len(part.sizes), ROW)}
        has_changed = any(self._used_early.get(split, row) != row for split, row in rows.items())
        if has_changed and self._has_earlier_stages:
            raise self._log.mismatch()
        groups = itertools.groupby(rows, self._used_early.__contains__)
        unused = [list(splits) for was_used, splits in groups if not was_used]
        self._used_early = {split: row for split, row in (self._used_early | rows).items() if split >= self.needed}
        return [part.within(splits[0], splits[-1] + 1) for splits in unused]


class RoundRobinPolicy(_SequencePolicy):
    """The client is sent the positions that leave `phase` when divided by `stride`, and the counts of all others."""

    is_shared = True

    def __init__(self, log: SplitLog, recorder: Recorder, stride: int, phase: int, rank: int = 0) -> None:
        super().__init__(log, recorder)
        self._stride = stride
        self._phase = phase
        self._rank = rank

    def describe(self, subscribe: GetElementRequest.Subscribe) -> None:
        subscribe.stride = self._stride
        subscribe.phase = self._phase
        subscribe.round_phase = (self._phase - self._rank) % self._stride

    def _check_position(self, frame: ReceivedFrame, chunk: Chunk) -> None:
        """The worker has picked the elements by their positions, so this client must have counted the same."""
        sent = frame.response.part
        if self._needs_counts and sent.HasField("start"):
            workers_end = sent.start + sum(counts_of(sent.sizes))
            if workers_end != self._recorder.position + chunk.count:
                raise self._log.mismatch("for this client than for another of the job")
