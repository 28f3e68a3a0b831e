"""The sessions that several clients of a job subscribe to: which one a client joins, and when one ends."""

from collections.abc import Callable
from dataclasses import dataclass, field

from dataservice import random_ids
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.primitives.addresses import Address
from dataservice.dataset.state.split_log import NOT_DETERMINISTIC, SplitLog
from dataservice.dataset.state.trace import Record, Trace
from dataservice.dispatcher.session import Session
from dataservice.dispatcher.task_statistics import TaskStatistics
from dataservice.errors import FailedPrecondition
from dataservice.wire.messages import address_of, cursor_of, cursor_text, records_message
from dataservice.wire.pace import LINGER_SECONDS

_AHEAD_SPLITS = 32  # for each client: how far past a session's leases it may join
_IDLE_SESSIONS = 4
_SETTLE_SECONDS = 0.25
_COMPARED_SPLITS = 1 << 14
_COMPARED_STREAMS = 16


@dataclass
class _Delivered:
    """What any session of a stream has given. Another must give the same, where a client has used it."""

    trace: Trace | None = None
    used_below: int = 0


class SharedSession(Session):
    def __init__(
        self,
        statistics: TaskStatistics,
        address: Address,
        first_split: int,
        request: pb.JoinSessionRequest,
        delivered: _Delivered,
        in_rounds: bool,
    ) -> None:
        self.start = request.start
        self._delivered = delivered
        self.private = request.alone
        self.members: set[int] = set()
        self.ever_members: set[int] = set()
        """The job clients that have ever been members."""
        self.idle_since = 0.0
        self._settled_at = statistics.clock()
        self._split_log: SplitLog | None = None
        super().__init__(statistics, address, first_split, request.budget_bytes, True, request.start)
        first_split = self.floor = self.root.next_split
        self.placed = in_rounds and not self.plan.indexed
        if self.root.stage.boundaries:
            self._split_log = SplitLog(
                self.plan, address, self.root.stage.start_of(first_split), cursor_of(self.start.cursor)
            )
        self.cursor = self.start.cursor
        self.cursor_split = first_split

    def record(self, record: Record) -> None:
        super().record(record)
        if self._split_log is not None:
            self._split_log.add(record)
        if record.reader is None:
            self._compare(record)

    def _compare(self, record: Record) -> None:
        trace = self._delivered.trace = self._delivered.trace or Trace(record)
        known = min(trace.stop, self._delivered.used_below)
        if (split := trace.add(record)) is not None and split < known:
            self.error = FailedPrecondition(
                f"split {split} of epoch {record.address.epoch} gave this client other samples than it gave "
                f"another client of the job. {NOT_DETERMINISTIC}"
            )
        if trace.stop - trace.first > 2 * _COMPARED_SPLITS:
            trace.forget_below(trace.stop - _COMPARED_SPLITS)

    def hear(self, request: pb.GetSplitRequest) -> None:
        super().hear(request)
        self._delivered.used_below = max(self._delivered.used_below, request.passed)
        self.raise_floor(request.floor)

    def raise_floor(self, split: int) -> None:
        """Nobody joins below it any more, so the counts before it can go."""
        self.floor = max(self.floor, split)
        now = self.clock()
        split = min(self.floor, self.root.counted)
        if self._split_log is not None and split > self.cursor_split and now - self._settled_at > _SETTLE_SECONDS:
            self.cursor = cursor_text(self._split_log.settle_at_split(split))
            self.cursor_split = split
            self._settled_at = now

    def lose(self, task_id: int) -> bool:
        needed = super().lose(task_id)
        self.floor = max(self.floor, self.lost_below)
        return needed

    def records(self) -> types_pb2.Records:
        records = [] if self._split_log is None else self._split_log.records()
        return records_message(record for record in records if record.reader is not None)


def _are_neighbours(one: Address, other: Address) -> bool:
    return abs(one.epoch - other.epoch) == 1


@dataclass
class Sharing:
    """For one job."""

    statistics: TaskStatistics
    in_rounds: bool
    close: Callable[[int, Address], None]
    sessions: dict[int, SharedSession] = field(default_factory=dict)
    _joined: dict[int, dict[Address, int]] = field(default_factory=dict)
    """The latest sessions of each job client: of the epoch that it is in, and of the next."""
    _delivered: dict[tuple[Address, str], _Delivered] = field(default_factory=dict)

    def of_stream(self, address: Address, changes: str = "") -> dict[int, SharedSession]:
        return {
            number: session
            for number, session in self.sessions.items()
            if (session.root.address, session.start.changes) == (address, changes) and not session.private
        }

    def may_merge(self, client_id: int) -> bool:
        joined = (self.sessions.get(number) for number in self._joined.get(client_id, {}).values())
        shared = (own for own in joined if own is not None and not own.private)
        return any(len(self.of_stream(own.root.address, own.start.changes)) > 1 for own in shared)

    def join(self, request: pb.JoinSessionRequest, claiming: bool) -> pb.JoinSessionResponse:
        number = None if request.alone else self._find(request, claiming)
        if number is None and request.current:
            return pb.JoinSessionResponse(session=request.current)
        number = number or self._make(request)
        address = address_of(request.address)
        joined = self._joined.setdefault(request.job_client_id, {})
        for other in [other for other in joined if other == address or not _are_neighbours(other, address)]:
            former = joined.pop(other)
            self._leave(request.job_client_id, former, for_good=former in {request.current, *request.avoid})
        session = self.sessions[number]
        session.members.add(request.job_client_id)
        session.ever_members.add(request.job_client_id)
        joined[address] = number
        records = None if claiming else session.records()
        return pb.JoinSessionResponse(
            session=number, first_split=session.root.next_split, start=session.start, records=records
        )

    def _find(self, request: pb.JoinSessionRequest, claiming: bool) -> int | None:
        """The one that is furthest. A client leaves its own only for one that has as many members, or is ahead."""
        own = self.sessions.get(request.current)
        found = []
        for number, other in self.of_stream(address_of(request.address), request.start.changes).items():
            near = claiming or request.split <= other.root.next_split + _AHEAD_SPLITS * len(other.members)
            if other is own or number in request.avoid or request.split < other.floor or not near or other.error:
                continue
            idle_and_ahead = not other.members and own is not None and other.root.next_split > own.root.next_split
            if own is None or len(other.members) >= len(own.members) or idle_and_ahead:
                found.append((other.root.next_split, number))
        return max(found)[1] if found else None

    def _make(self, request: pb.JoinSessionRequest) -> int:
        address = address_of(request.address)
        number = random_ids.new_id()
        key = address, request.start.changes
        self._delivered[key] = self._delivered.pop(key, _Delivered())
        if len(self._delivered) > _COMPARED_STREAMS:
            del self._delivered[next(iter(self._delivered))]
        staged = self.statistics.plan.variant(request.start.changes).stages[address.stage].boundaries
        first = 0 if staged else request.split  # a cursor, if there is one, says otherwise
        self.sessions[number] = SharedSession(
            self.statistics, address, first, request, self._delivered[key], self.in_rounds
        )
        return number

    def leave(self, client_id: int) -> None:
        for number in self._joined.pop(client_id, {}).values():
            self._leave(client_id, number, for_good=False)

    def _leave(self, client_id: int, number: int, for_good: bool) -> None:
        """A session without members stays for a while, for clients that are late."""
        if (session := self.sessions.get(number)) is not None:
            session.members.discard(client_id)
            session.idle_since = self.statistics.clock()
            if for_good and not session.members:
                self.close(number, session.root.address)

    def collect(self) -> None:
        idle = sorted((session.idle_since, number) for number, session in self.sessions.items() if not session.members)
        for rank, (since, number) in enumerate(idle):
            if rank < len(idle) - _IDLE_SESSIONS or self.statistics.clock() - since > LINGER_SECONDS:
                self.close(number, self.sessions[number].root.address)
