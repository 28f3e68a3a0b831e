"""The state machine that reads one stream. The package's docstring has its theory of operation."""

import collections
import enum
import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from dataservice import random_ids
from dataservice._native.frame import Frame
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.client.read.core import commands
from dataservice.client.read.core.commands import Command, ConnectionKey
from dataservice.client.read.core.frames import ReceivedFrame
from dataservice.client.read.core.job_client import JobClient
from dataservice.client.read.core.pending_call import PendingCall
from dataservice.client.read.core.policy import ReadPolicy
from dataservice.client.read.core.wait_clock import WaitClock
from dataservice.dataset.primitives.inputs import Chunk
from dataservice.dataset.run.feeder import SkipLog
from dataservice.errors import DataLoss, NotFound, Unavailable
from dataservice.wait_reports import WaitReports
from dataservice.wire.messages import address_message, error_of, skips_of

_SHORTEST_BACK_OFF_SECONDS = 0.01
_LONGEST_BACK_OFF_SECONDS = 1.0
_MERGE_SECONDS = 0.2
_UNREACHABLE_SECONDS = 2.0
_AVOIDED_SESSIONS = 4


class State(enum.Enum):
    JOINING = enum.auto()
    """The reader waits for the dispatcher to name a shared session."""
    CONNECTING = enum.auto()
    """The reader waits for a connection to a worker, or for the end of its back-off."""
    READING = enum.auto()
    CLOSED = enum.auto()


class WorkerView(NamedTuple):
    """One task of the job, as this client sees it."""

    task_id: int
    copy: int
    connection: ConnectionKey | None
    unreachable_since: float | None = None


class JobView(NamedTuple):
    workers: Sequence[WorkerView] = ()
    incarnation: int = 0
    """Of the dispatcher that named the tasks."""
    last_loss: str = ""
    """Why the latest connection broke."""


@dataclass(frozen=True)
class ReaderSettings:
    """What the streams of one epoch have in common."""

    client: JobClient
    skips: SkipLog
    transport: str
    budget: int
    """In bytes, for each stream, over all workers. 0: enough to keep the executors busy."""
    one_worker_each: bool
    """In parallel_epochs, a copy is read from the worker that it belongs to."""
    stuck_seconds: float
    """After a wait this long, the workers are asked where their executors are."""
    numa_node: int | None = None


class StreamReader:
    """With `is_early`, the loop is still in the epoch before, until `begin`."""

    def __init__(self, policy: ReadPolicy, settings: ReaderSettings, is_early: bool = False) -> None:
        self.commands: list[Command] = []
        self.state = State.JOINING if policy.is_shared else State.CONNECTING
        self._policy = policy
        self._settings = settings
        self._job = JobView()
        self._ready: collections.deque[Chunk] = collections.deque()
        self._wait = WaitClock(settings.stuck_seconds)

        # The current session
        self._session = 0
        self._incarnation = 0
        self.subscriptions: dict[ConnectionKey, int] = {}
        """The task of each connection."""
        self._may_lack_subscriptions = True
        self._arrived: dict[int, list[ReceivedFrame]] = {}
        """By first split. Two tasks may have computed the same split."""

        # After a loss
        self._back_off = 0.0
        self._connect_at = 0.0
        self._loss_reports = WaitReports()
        self._former_sessions: dict[int, tuple[ConnectionKey, int]] = {}
        """By task, its latest ended session and the connection over which it was told of that."""

        # Shared sessions
        self._joined: pb.JoinSessionResponse | None = None
        self._join_call = self._new_join_call()
        self._avoided: collections.deque[int] = collections.deque(maxlen=_AVOIDED_SESSIONS)
        self._merge_at = 0.0
        self._must_read_alone = False

        # Early work
        self._is_early = is_early
        self._has_used_frames = False
        self.has_lost_early_work = False
        """Whether a session with early work has ended before every worker had confirmed that work."""
        self._asked_to_confirm: set[ConnectionKey] = set()
        """The workers that have not answered `begun` yet."""
        self._confirmed: set[ConnectionKey] = set()
        self._awaits_confirmation = False
        """Whether another client has begun the session early. No frame is then used until all workers confirm it."""

    # Questions

    @property
    def has_ended(self) -> bool:
        return self._policy.has_all and not self._ready

    @property
    def has_failed(self) -> bool:
        return self._policy.has_failed

    @property
    def sees_its_end(self) -> bool:
        """Whether the workers have leased every split."""
        return self._policy.split_count is not None

    @property
    def is_confirming_early_work(self) -> bool:
        return bool(self._asked_to_confirm)

    def is_steady(self, now: float) -> bool:
        """Whether a tick would do nothing, so that only frames need attention."""
        if self.state is not State.READING or self._may_lack_subscriptions or self._policy.is_due(now):
            return False
        return not (self._policy.is_shared and self._is_time_to_merge(now))

    @property
    def has_plain_chunk(self) -> bool:
        """Whether `take` can go on without running user code."""
        if self._ready:
            return True
        first = self._next_first_split()
        return first is not None and not self._arrived[first][0].has_notes

    def is_frame_of_stream(self, response: GetElementResponse, frame: Frame | None) -> bool:
        """If so, the reply goes to `on_frame`, and otherwise to `on_message`."""
        return response.HasField("part") if frame is None else frame.address == self._policy.address

    # Events

    def on_frame(self, connection: ConnectionKey, response: GetElementResponse, frame: Frame | None) -> None:
        received = ReceivedFrame(connection, response, frame)
        self._arrived.setdefault(received.part.first, []).append(received)

    def on_message(
        self, connection: ConnectionKey, response: GetElementResponse, frame: Frame | None, now: float
    ) -> None:
        """Raises an error that a new session would not mend."""
        if frame is not None:
            self._recover(f"a worker sent a frame of {frame.address} for {self._policy.address}", now)
        elif response.HasField("error"):
            error = error_of(response.error)
            if not isinstance(error, (Unavailable, NotFound, DataLoss)):
                raise error
            self._recover(str(error), now)
        elif response.stuck:
            self.commands.append(commands.ReportStuck(response.stuck, response.in_setup))
        elif response.fresh:
            self._confirmed.add(connection)
            self._asked_to_confirm.discard(connection)
            self._awaits_confirmation |= response.unconfirmed
        else:
            self._settings.skips.record(skips_of(response.skips))
            if response.end_of_sequence:
                self._policy.on_end(response.split_count, response.records)

    def on_workers_changed(self, job: JobView, retired: Collection[ConnectionKey], now: float) -> None:
        """After all replies of the connections that are gone. The `retired` ones have said goodbye."""
        self._job = job
        self._may_lack_subscriptions = True
        connected = {worker.connection for worker in job.workers}
        gone = [connection for connection in self.subscriptions if connection not in connected]
        if any(connection not in retired or connection in self._asked_to_confirm for connection in gone):
            self._recover(job.last_loss or "a worker left", now)
            return
        for connection in gone:
            del self.subscriptions[connection]

    def tick(self, now: float) -> None:
        if self.state is State.CLOSED or self._policy.has_failed:
            return
        self._policy.tick(now, self.commands)
        self._send_policy_update()
        if self._policy.is_shared and self._policy.wants_frames:
            self._tend_shared_session(now)
        if self._may_lack_subscriptions and self.state in (State.CONNECTING, State.READING) and now >= self._connect_at:
            self._subscribe()

    def on_waiting(self, now: float) -> None:
        """The loop waits for this stream. The workers are told, so that an idle one can run a late split again."""
        awaited = self._wait.on_waiting(now)
        if awaited is not None:
            awaited.split = self._policy.cursor
            self._tell_all(GetElementRequest(awaited=awaited))

    def begin(self) -> None:
        """The loop has come to this epoch. Asks the workers whether their early work is still valid."""
        self._is_early = False
        self._asked_to_confirm = set(self.subscriptions)
        self._tell_all(GetElementRequest(begun=True))

    def take(self, now: float, only_plain: bool = False) -> Chunk | None:
        """The next chunk, if it is here. With `only_plain`, it stops before a frame whose notes may run user code."""
        while not self._ready and (not only_plain or self.has_plain_chunk) and self._take_frame(now):
            pass
        if not self._ready:
            return None
        self._wait.end()
        return self._ready.popleft()

    def finish(self) -> None:
        """Once `has_ended`."""
        self._policy.finish()

    def close(self) -> None:
        self._end_session(GetElementRequest(close=True))
        self.state = State.CLOSED

    # Frames

    def _next_first_split(self) -> int | None:
        """Where a frame starts that may be taken now."""
        if self._awaits_confirmation:
            if not self._confirmed.issuperset(self.subscriptions):
                return None
            self._awaits_confirmation = False
        cursor = self._policy.cursor
        if cursor in self._arrived:
            return cursor
        if not self._arrived:
            return None
        first = min(self._arrived)
        return first if first < cursor or self._policy.takes_any_order else None

    def _take_frame(self, now: float) -> bool:
        """Returns False if there is none. Where two tasks have computed a split, the first frame wins."""
        first = self._next_first_split()
        if first is None:
            return False
        frame = self._arrived[first].pop(0)
        if not self._arrived[first]:
            del self._arrived[first]
        self.commands.append(frame.ack())
        if frame.part.stop <= self._policy.cursor:
            return True
        self._has_used_frames = True
        self._back_off = 0.0
        self._loss_reports.reset()
        self._ready += self._policy.use(frame, now, self.commands)
        self._send_policy_update()
        if len(self.subscriptions) > 1 and self._wait.may_have_caused_backups(now):
            self._tell_all(GetElementRequest(passed=self._policy.cursor))
        return True

    # Subscribing

    def _tell_all(self, request: GetElementRequest) -> None:
        for connection, task_id in self.subscriptions.items():
            own = GetElementRequest(task_id=task_id, session=self._session)
            own.MergeFrom(request)
            self.commands.append(commands.Send(connection, own))

    def _send_policy_update(self) -> None:
        update = self._policy.take_update()
        if update is not None:
            self._tell_all(update)

    def _wanted_workers(self) -> Sequence[WorkerView]:
        workers = self._job.workers
        if not self._settings.one_worker_each:
            return workers
        subscribed = [worker for worker in workers if worker.connection in self.subscriptions]
        owners = [worker for worker in workers if worker.copy == self._policy.address.copy]
        return subscribed or owners or workers[:1]

    def _subscribe(self) -> None:
        """Subscribes on each connection that lacks it. Under a budget, the others are told their new shares."""
        self._may_lack_subscriptions = False
        workers = self._wanted_workers()
        connected = {worker.connection: worker.task_id for worker in workers if worker.connection is not None}
        if connected.keys() <= self.subscriptions.keys():
            return
        if self.state is State.CONNECTING:
            self.state = State.READING
            self._session = random_ids.new_id()
            self._incarnation = self._job.incarnation
            self.commands.append(commands.Open(self._session))
        subscribe = self._subscription(len(workers))
        for connection, task_id in connected.items():
            self._close_former_session(connection, task_id)
            if self._settings.budget or connection not in self.subscriptions:
                request = GetElementRequest(task_id=task_id, session=self._session, subscribe=subscribe)
                self.commands.append(commands.Send(connection, request))
        self.subscriptions |= connected

    def _subscription(self, worker_count: int) -> GetElementRequest.Subscribe:
        budget = self._settings.budget
        subscribe = GetElementRequest.Subscribe(
            address=address_message(self._policy.address),
            first_split=self._policy.cursor,
            budget_bytes=max(1, budget // worker_count) if budget else 0,
            inputs_budget_bytes=budget,
            transport=self._settings.transport,
            start=self._start() if self._joined is None else self._joined.start,
            early=self._is_early,
            numa_node=self._settings.numa_node,
        )
        if self._joined is not None:
            subscribe.shared_session = self._joined.session
            subscribe.job_client_id = self._settings.client.id
        self._policy.describe(subscribe)
        return subscribe

    def _start(self) -> types_pb2.Start:
        start = self._policy.start()
        start.incarnation = self._incarnation
        return start

    def _close_former_session(self, connection: ConnectionKey, task_id: int) -> None:
        """A worker may not have noticed that a connection has broken, and would keep that session's frames."""
        former_connection, session = self._former_sessions.pop(task_id, (connection, 0))
        if former_connection != connection:
            request = GetElementRequest(task_id=task_id, session=session, close=True)
            self.commands.append(commands.Send(connection, request))

    # Shared sessions

    def _new_join_call(self) -> PendingCall[pb.JoinSessionResponse]:
        return PendingCall(self._settings.client, "JoinSession", pb.JoinSessionResponse)

    def _is_time_to_merge(self, now: float) -> bool:
        return self._join_call.is_under_way or (self._settings.client.may_merge and now > self._merge_at)

    def _tend_shared_session(self, now: float) -> None:
        """After a loss or a late start, clients are in several sessions. They merge as soon as they can."""
        if not self._must_read_alone and self._waits_for_unreachable_worker(now):
            self._must_read_alone = True
            self._recover("another client of the job reads from a worker that this one cannot reach", now)
        if self.state is State.CLOSED or self._policy.has_failed:
            return
        if self.state is not State.JOINING and not self._is_time_to_merge(now):
            return
        self._merge_at = now + _MERGE_SECONDS
        answer = self._join_call.poll(now, self._join_request, self.commands)
        if answer is not None and (self._joined is None or answer.session != self._joined.session):
            self._leave_session()
            self._joined = answer
            self._policy.on_joined(answer)
            self.state = State.CONNECTING

    def _waits_for_unreachable_worker(self, now: float) -> bool:
        if not self.subscriptions or self._wait.seconds(now) <= _UNREACHABLE_SECONDS:
            return False
        times = (worker.unreachable_since for worker in self._job.workers)
        return any(since is not None and now - since > _UNREACHABLE_SECONDS for since in times)

    def _join_request(self) -> pb.JoinSessionRequest:
        return pb.JoinSessionRequest(
            job_client_id=self._settings.client.id,
            address=address_message(self._policy.address),
            split=self._policy.needed,
            start=self._start(),
            current=self._joined.session if self._joined else 0,
            avoid=() if self._joined else self._avoided,
            alone=self._must_read_alone,
            budget_bytes=self._settings.budget,
        )

    # Recovery

    def _recover(self, cause: str, now: float) -> None:
        """The one remedy for any loss."""
        if self._asked_to_confirm:  # all of the epoch's early work is thrown away, and new readers begin it again
            self.close()
            return
        if not self._ready:  # what has come so far covers the time that a new session takes
            while self._take_frame(now):
                pass
        if self._policy.has_failed:
            return
        self._leave_session()
        if self._joined is not None:
            self._avoided.append(self._joined.session)
        self._joined = None
        self._join_call = self._new_join_call()
        self.state = State.JOINING if self._policy.is_shared else State.CONNECTING
        self._connect_at = now + self._back_off
        self._back_off = min(max(2 * self._back_off, _SHORTEST_BACK_OFF_SECONDS), _LONGEST_BACK_OFF_SECONDS)
        level = logging.WARNING if self._loss_reports.is_due(now) else logging.INFO
        self.commands.append(commands.Log(level, f"reading again from split {self._policy.needed}: {cause}"))
        self.commands.append(commands.PollAgain())

    def _leave_session(self) -> None:
        """Ends the session, and prepares the next. A shared session keeps this client's frames, for its return."""
        for connection, task_id in self.subscriptions.items():
            self._former_sessions[task_id] = connection, self._session
        is_shared = self._policy.is_shared
        self._end_session(GetElementRequest(switch_session=True) if is_shared else GetElementRequest(close=True))
        self._may_lack_subscriptions = True
        self._wait.end()
        self._policy.on_session_ended()

    def _end_session(self, last_request: GetElementRequest) -> None:
        if self._asked_to_confirm or (self._is_early and self._has_used_frames):
            self.has_lost_early_work = True
        if self._session:
            self.commands.append(commands.Close(self._session))
        # A shared session remembers how far each client has taken it, so the acks must come first.
        self.commands += map(commands.FlushAcks, self.subscriptions)
        self._tell_all(last_request)
        self._session = 0
        self.subscriptions = {}
        self._arrived.clear()
        self._confirmed.clear()
        self._asked_to_confirm.clear()
        self._awaits_confirmation = False
