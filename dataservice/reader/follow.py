"""Reads one stream from all of a job's workers, in the order of its splits.

Splits are pure functions, so there is one remedy for a lost worker, connection, lease or frame: open the stream
again at the lowest split that is missing, with the cursor that says where the earlier stages stand there.
"""

import collections
import itertools
import logging
import secrets
import time
from dataclasses import dataclass, field

from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest
from dataservice.dataset.plan.sampler_order import order_of
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import Chunks, SkipLog
from dataservice.dataset.state.split_log import Mark, Recorder, SplitLog
from dataservice.dataset.state.trace import ROW, counts_of
from dataservice.errors import DataLoss, NotFound, Unavailable
from dataservice.reader.delivery import Delivery, Receipt
from dataservice.reader.links import Bell, Inbox, Links
from dataservice.reader.meter import Meter
from dataservice.rpc.connection import Connection
from dataservice.wait_reports import WaitReports
from dataservice.wire.messages import Part, address_message, cursor_text, error_of, records_of, skips_of
from dataservice.wire.pace import RUNS_PER_EXECUTOR

logger = logging.getLogger("dataservice")

_REOPEN_SECONDS = (0.01, 1.0)
_AWAIT_SECONDS = 0.05
_AWAY_SECONDS = 0.5  # between two polls: the loop was not waiting for this stream
_CONTEST_SECONDS = 1.0
_SETTLE_SECONDS = 0.25


class Followers:
    """Those of one epoch that are running."""

    def __init__(self) -> None:
        self.running: set[Follower] = set()
        self.early = False
        """Whether the loop is still in the epoch before."""
        self.lost_early_session = False
        """Whether a session gave chunks early and has ended since, so that no worker can vouch for them."""
        self.receipts: list[Receipt] | None = None
        """While frames are taken ahead of the loop, their receipts are kept here until it comes to them."""
        self.unflushed: set[Connection] = set()
        self.saw_pickles = False
        """Whether reading an element of any frame so far may run user code."""
        self.bytes = 0

    @property
    def all_open(self) -> bool:
        return bool(self.running) and all(follower.is_open for follower in self.running)

    @property
    def see_their_ends(self) -> bool:
        running = tuple(self.running)  # a receiving thread may be changing it
        return bool(running) and all(follower.sees_its_end for follower in running)

    @property
    def are_steady(self) -> bool:
        return all(follower.is_steady for follower in self.running)

    @property
    def have_plain_chunk(self) -> bool:
        return any(follower.has_plain_chunk for follower in self.running)

    def file_frames(self) -> bool:
        return all(follower.file_frames() for follower in self.running)

    def begin(self) -> None:
        """Asks the workers whether their early work is still valid. No frame may be used before `are_fresh`."""
        self.early = False
        for follower in self.running:
            follower.tell_all(GetElementRequest(begun=True))

    @property
    def are_fresh(self) -> bool | None:
        """None until every worker has answered."""
        answers = [follower.is_fresh for follower in self.running]
        if self.lost_early_session or False in answers:
            return False
        return None if None in answers else True

    def flush(self) -> None:
        """Before a wait, since the workers may need the receipts to go on."""
        while self.unflushed:
            self.unflushed.pop().flush()


@dataclass(frozen=True)
class Reading:
    """What the streams of one epoch share."""

    links: Links
    bell: Bell
    skips: SkipLog
    meter: Meter
    followers: Followers
    budget: int
    """For each stream, over all workers. 0: enough to keep the executors busy."""
    one_worker_each: bool
    """In parallel_epochs, a copy is read from the worker that it belongs to."""
    stuck_seconds: float
    """After a wait this long, the workers are asked where their executors are."""
    stuck: dict[str, bool] = field(default_factory=dict)
    """Their latest answers, each with whether it is about setup()."""

    def splits_ahead(self) -> int:
        executors = [link.task.executors for link in self.links.by_task.values()]
        return 0 if self.budget else RUNS_PER_EXECUTOR * (max if self.one_worker_each else sum)([0, *executors])


class Follower:
    """With `settles`, nobody else moves the split log on."""

    def __init__(
        self, reading: Reading, split_log: SplitLog, recorder: Recorder, ordered: bool = True, settles: bool = False
    ) -> None:
        self._reading, self._links, self._split_log, self._recorder = reading, reading.links, split_log, recorder
        self._address, self._ordered = recorder.address, ordered
        self._staged = bool(split_log.plan.stages[self._address.stage].boundaries)
        self._recorded = split_log.needs_counts(self._address)
        self._settle_at = time.monotonic() if settles and not split_log.plan.indexed else None
        self._cursor = self._needed = recorder.start.split
        """The lowest split that this session has not brought, and the lowest that no session has."""
        self._taken_early: dict[int, bytes] = {}
        """Out of order, each with its row of sizes."""
        self._ordered_below = 0
        self._mark = recorder.start.split, Mark(recorder.start.cursor, {})
        self._unverified = False
        self._split_count: int | None = None
        self._last_records = b""
        self._session = self._incarnation = 0
        self._inbox = Inbox(reading.bell)
        self._followed: dict[Connection, int] = {}
        self._confirmed: set[Connection] = set()
        self._awaits_confirmation = False
        """Whether the session has early work, so that no frame may be taken until all workers have confirmed it."""
        self._unclosed: dict[int, int] = {}
        """By task, a session whose end it may not have heard of."""
        self._arrived: dict[int, list[Delivery]] = {}
        self._unwalked: list[tuple[Part, bytes]] = []
        self._ready: collections.deque[Chunk] = collections.deque()
        self._version: object = None
        self._reopen_at = self._delay = 0.0
        self._reports = WaitReports()
        self._waiting_since = self._polled_at = self._await_at = self._contested_until = 0.0

    @property
    def ended(self) -> bool:
        return self._split_count is not None and self._cursor >= self._split_count and not self._ready

    @property
    def is_open(self) -> bool:
        return bool(self._followed)

    @property
    def is_fresh(self) -> bool | None:
        """Whether every worker has answered `begun` with `fresh`. None while one may still do so."""
        replies = [(connection, reply.response) for connection, reply in list(self._inbox.replies)]
        if any(response.HasField("error") for _, response in replies):
            return False
        silent = self._followed.keys() - {connection for connection, response in replies if response.fresh}
        if any(connection.closed or connection.retired for connection in silent):
            return False
        return None if silent else True

    @property
    def sees_its_end(self) -> bool:
        """Whether the workers have leased every split."""
        return self._split_count is not None

    def chunks(self) -> Chunks:
        self._reading.followers.running.add(self)
        try:
            while not self.ended:
                # In a list, so that this generator does not keep the frame's memory lent while it is suspended.
                taken = [self._poll()]
                if taken[0] is not None or not self.ended:
                    yield taken.pop()
            self._finish()
        finally:
            self._reading.followers.running.discard(self)
            self._close()

    def _poll(self) -> Chunk | None:
        """The next chunk, if it is here."""
        followers = self._reading.followers
        ahead = followers.receipts is not None
        if not ahead:
            self.attend()
        while not self._ready and (not ahead or self.has_plain_chunk) and self._take():
            pass
        if self._ready:
            self._polled_at = 0.0
            return self._ready.popleft()
        if not (followers.early or ahead):
            self._wait()
        return None

    def attend(self) -> None:
        """Deals with all that has happened: replies, faults and changes among the workers."""
        if self._recorder.has_failed:  # nothing after a failure is read, and no cursor lies there
            return
        version = self._links.version
        fault = self._read_inbox()
        if fault is None and version is not self._version and self._lost_task():
            fault = self._links.last_loss or "a worker left"
        if fault is not None:
            self._break(fault)
            if self._recorder.has_failed:
                return
        self._tend()
        if version is not self._version and time.monotonic() >= self._reopen_at and self._follow():
            self._version = version

    @property
    def is_steady(self) -> bool:
        """Whether `attend` has nothing to do but read frames."""
        return self._links.version is self._version and (self._settle_at is None or time.monotonic() < self._settle_at)

    def file_frames(self) -> bool:
        """Reads the inbox as far as it has only frames. Returns whether it is empty."""
        replies = self._inbox.replies
        while replies:
            connection, reply = replies[0]
            if reply.frame is None and not reply.response.HasField("part"):
                return False
            if reply.frame is not None:
                if reply.frame.address != self._address:
                    return False
                followers, size = self._reading.followers, len(reply.frame.data)
                followers.saw_pickles |= not reply.frame.is_plain
                followers.bytes += size
                self._reading.meter.received(size, connection.transport)
            delivery = Delivery(*replies.popleft())
            self._arrived.setdefault(delivery.part.first, []).append(delivery)
        return True

    @property
    def has_plain_chunk(self) -> bool:
        """Whether the next frame is here, and has no errors in its notes: opening those may run user code."""
        if self._ready:
            return True
        first = self._next_first()
        return first is not None and not self._arrived[first][0].notes

    def _tend(self) -> None:
        if self._settle_at is not None and not self._unverified and time.monotonic() > self._settle_at:
            self._settle_at = time.monotonic() + _SETTLE_SECONDS
            if self._needed > self._mark[0]:
                self._split_log.settle_at_split(self._needed)

    def _read_inbox(self) -> str | None:
        while not self.file_frames():
            connection, (response, frame) = self._inbox.replies.popleft()
            if frame is not None:
                return f"a worker sent a frame of {frame.address} for {self._address}"
            if response.HasField("error"):
                error = error_of(response.error)
                if not isinstance(error, (Unavailable, NotFound, DataLoss)):
                    raise error
                return str(error)
            if response.stuck:
                self._reading.stuck[response.stuck] = response.in_setup
            elif response.fresh:
                self._confirmed.add(connection)
                self._awaits_confirmation |= response.unconfirmed
            else:
                self._reading.skips.record(skips_of(response.skips))
                if response.end_of_sequence:
                    self._split_count, self._last_records = response.split_count, response.records
        return None

    # Frames

    def _next_first(self) -> int | None:
        """Where a frame starts that may be taken now."""
        if self._awaits_confirmation:
            if not self._confirmed.issuperset(self._followed):
                return None
            self._awaits_confirmation = False
        if self._cursor in self._arrived:
            return self._cursor
        first = min(self._arrived, default=ENDLESS)
        in_order = self._ordered or self._unverified or self._cursor < self._ordered_below
        return None if first == ENDLESS or (first > self._cursor and in_order) else first

    def _take(self) -> bool:
        """Where two tasks have computed a split, the first frame wins."""
        if (first := self._next_first()) is None:
            return False
        delivery = self._arrived[first].pop(0)
        if not self._arrived[first]:
            del self._arrived[first]
        part, followers = delivery.part, self._reading.followers
        followers.unflushed.add(delivery.connection)
        receipt = delivery.receipt(urgent=bool(self._reading.budget))  # it may be the only room that the worker has
        if followers.receipts is not None:
            followers.receipts.append(receipt)
        else:
            receipt.post(receipt.message, True)
        if part.stop > self._cursor:
            self._delay = 0.0
            self._reports.reset()
            self._use(delivery)
            if self._contested_until and len(self._followed) > 1:
                self._contested_until *= time.monotonic() < self._contested_until
                self.tell_all(GetElementRequest(passed=self._cursor))
        return True

    def _use(self, delivery: Delivery) -> None:
        part, needed = delivery.part, self._needed
        self._unwalked.append((part, delivery.reply.response.records))
        self._walk()
        if part.stop <= needed:
            return
        if not self._ordered:
            self._ready += map(delivery.chunk, self._untaken(part.within(needed, part.stop)))
            return
        chunk = delivery.chunk(part if part.first >= needed else part.within(needed, part.stop))
        self._check_place(delivery, chunk)
        if self._recorded:
            self._recorder.chunk(chunk)
        self._ready.append(chunk)

    def _walk(self) -> None:
        """Moves the cursor over the frames that have been taken, and enters their records in order."""
        self._unwalked.sort()
        while self._unwalked and self._unwalked[0][0].first <= self._cursor:
            part, records = self._unwalked.pop(0)
            self._enter(records)
            self._cursor = max(self._cursor, part.stop)
            if self._cursor > self._needed:
                self._verify()
                if self._recorded and not self._ordered:
                    sizes = part.within(self._needed, part.stop).sizes
                    self._recorder.chunk(Chunk(sum(counts_of(sizes)), None, sizes=sizes))
                self._needed = self._cursor

    def _untaken(self, part: Part) -> list[Part]:
        rows = {part.first + at // ROW: part.sizes[at : at + ROW] for at in range(0, len(part.sizes), ROW)}
        if self._staged and any(self._taken_early.get(split, row) != row for split, row in rows.items()):
            raise self._split_log.mismatch()
        groups = [list(group) for early, group in itertools.groupby(rows, self._taken_early.__contains__) if not early]
        self._taken_early = {split: row for split, row in (self._taken_early | rows).items() if split >= self._needed}
        return [part.within(group[0], group[-1] + 1) for group in groups]

    def _check_place(self, delivery: Delivery, chunk: Chunk) -> None:
        """For a frame whose elements were picked by their positions."""

    def _enter(self, records: bytes) -> None:
        for record in records_of(types_pb2.Records.FromString(records)) if records else ():
            self._split_log.add(record)

    def _verify(self) -> None:
        if self._unverified:
            self._unverified, (split, mark) = False, self._mark
            if not self._split_log.repeats(self._address, split, mark):
                raise self._split_log.mismatch()

    def _finish(self) -> None:
        self._enter(self._last_records)
        self._verify()
        if self._recorded:
            self._recorder.end()

    def _wait(self) -> None:
        """Tells the workers, so that an idle one can run a late split again."""
        now = time.monotonic()
        if now - self._polled_at > _AWAY_SECONDS:
            self._waiting_since, self._await_at = now, now + _AWAIT_SECONDS
        self._polled_at, waited = now, now - self._waiting_since
        if now >= self._await_at:
            self._await_at = now + max(_AWAIT_SECONDS, min(waited, 4 * self._reading.stuck_seconds) / 8)
            self._contested_until = now + _CONTEST_SECONDS
            report = waited >= self._reading.stuck_seconds
            self.tell_all(
                GetElementRequest(awaited=types_pb2.Awaited(split=self._cursor, seconds=waited, report=report))
            )

    # Sessions

    def tell_all(self, request: GetElementRequest) -> None:
        for connection, task_id in self._followed.items():
            own = GetElementRequest(task_id=task_id, session=self._session)
            own.MergeFrom(request)
            connection.send(own)

    def _say_last(self, request: GetElementRequest) -> None:
        """A shared session remembers how far each client has taken it, so the receipts must come first."""
        for connection in self._followed:
            connection.flush()
        self.tell_all(request)

    def _connections(self) -> tuple[dict[Connection, int], int]:
        """To the tasks that are to be followed, and how many such there are."""
        links = list(self._links.by_task.values())
        if self._reading.one_worker_each:
            own = [link for link in links if link.task.copy == self._address.copy]
            links = [link for link in links if link.connection in self._followed] or own or links[:1]
        return {connection: link.task.task_id for link in links if (connection := link.connection)}, len(links)

    def _lost_task(self) -> bool:
        gone = self._followed.keys() - self._connections()[0].keys()
        for connection in [connection for connection in gone if connection.retired]:
            del self._followed[connection]
        return not all(connection.retired for connection in gone)

    def _request(self) -> GetElementRequest.Subscribe | None:
        """None while it cannot be followed yet."""
        return GetElementRequest.Subscribe(first_split=self._cursor, start=self._start())

    def _start(self) -> types_pb2.Start:
        plan = self._split_log.plan
        cursor, changes = "" if plan.indexed else cursor_text(self._mark[1].cursor), plan.changes
        return types_pb2.Start(cursor=cursor, changes=changes, incarnation=self._incarnation, order=order_of(plan))

    def _follow(self) -> bool:
        connections, count = self._connections()
        if not connections.keys() - self._followed.keys():
            return True
        if not self._session:
            self._incarnation = self._links.incarnation
        if (follow := self._request()) is None:
            return False
        if not self._session:
            self._session = secrets.randbits(62) + 1
            self._links.inboxes[self._session] = self._inbox
        budget = self._reading.budget
        follow.address.CopyFrom(address_message(self._address))
        follow.budget_bytes, follow.inputs_budget_bytes = budget and max(1, budget // count), budget
        follow.transport, follow.early = self._links.transport, self._reading.followers.early
        for connection, task_id in connections.items():
            if task_id in self._unclosed:
                connection.send(GetElementRequest(task_id=task_id, session=self._unclosed.pop(task_id), close=True))
            if budget or connection not in self._followed:
                connection.send(GetElementRequest(task_id=task_id, session=self._session, subscribe=follow))
        self._followed |= connections
        return True

    def _break(self, cause: str) -> None:
        if not self._ready:  # what has come so far covers the time that a new session takes
            while self._take():
                pass
        if self._recorder.has_failed:
            return
        self._leave()
        now = time.monotonic()
        self._reopen_at = now + self._delay
        self._delay = min(max(2 * self._delay, _REOPEN_SECONDS[0]), _REOPEN_SECONDS[1])
        level = logging.WARNING if self._reports.is_due(now) else logging.INFO
        logger.log(level, "reading again from split %d: %s", self._needed, cause)
        self._reading.bell.ring()

    def _leave(self) -> None:
        """Ends the session, and prepares the next."""
        self._unclosed = {task_id: self._session for connection, task_id in self._followed.items() if connection.closed}
        self._close()
        self._cursor, self._version, self._polled_at = self._needed, None, 0.0
        self._ordered_below = max(self._taken_early, default=-1) + 1
        if self._split_count is not None and self._needed < self._split_count:
            self._split_count = None  # unused splits may come out otherwise
        if self._needed > self._mark[0] and not self._split_log.plan.indexed:
            self._mark, self._unverified = (self._needed, self._split_log.at_split(self._address, self._needed)), True
            self._split_log.expect_repeats()

    def _close(self) -> None:
        if self._reading.followers.early and (self._ready or self._needed > self._recorder.start.split):
            self._reading.followers.lost_early_session = True
        self._links.inboxes.pop(self._session, None)
        self._inbox = Inbox(self._reading.bell)
        self._arrived.clear()
        self._confirmed.clear()
        self._awaits_confirmation = False
        self._unwalked.clear()
        self._say_last(GetElementRequest(close=True))
        self._session, self._followed = 0, {}
