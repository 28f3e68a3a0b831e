"""Answers the requests of readers."""

from collections.abc import Callable

from dataservice import random_ids
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.errors import FailedPrecondition, InvalidArgument, NotFound, Unavailable
from dataservice.executor.verdict import ReadsVerdict
from dataservice.wire.messages import Selection, address_of
from dataservice.worker.core.frame_groups import FrameCache
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.session import LocalSession
from dataservice.worker.core.shared_session import SharedSession, Subscriber
from dataservice.worker.core.sole_sessions import Pull, PullSession, PushSession, SplitRead
from dataservice.worker.core.stuck_reports import StuckReports
from dataservice.worker.core.task import LocalTask
from dataservice.worker.core.tasks import Tasks

ASK_FOR_FRAMES = ("subscribe", "fetch", "read")

_STALE = "what was read ahead for this epoch may have changed since"
_KEPT_SPLIT_READS = 4


class Requests:
    def __init__(
        self, worker_address: str, tasks: Tasks, cache: FrameCache, stuck: StuckReports, clock: Callable[[], float]
    ) -> None:
        self._worker_address = worker_address
        self._tasks = tasks
        self._cache = cache
        self._stuck = stuck
        self._clock = clock

    def handle(self, reader: Reader, request: GetElementRequest, action: str) -> None:
        """Raises the error that the reader is to get."""
        task = self._tasks.by_id.get(request.task_id)
        if task is None:
            if action in ASK_FOR_FRAMES:
                raise NotFound(f"the worker at {self._worker_address} has no task {request.task_id}")
            return
        if action == "fetch":
            self._fetch(reader, request, task)
            return
        if action == "subscribe":
            self._subscribe(reader, request, task)
        elif action == "read":
            self._read(task, request.read, Pull(reader, request.request_id))
        elif action != "ack_split":
            self._hear_from_subscriber(reader, request, action)
        elif not self._ack(request):
            return
        self._tasks.advance(*self._tasks.pools.of(task))

    def _find(self, request: GetElementRequest) -> tuple[LocalSession | None, Subscriber | None]:
        """The session that the request names, and the subscriber if that session is shared."""
        sessions = self._tasks.sessions.get(request.task_id, {})
        session = sessions.get(request.session)
        if isinstance(session, PushSession):
            return session, None
        for session in sessions.values():
            if isinstance(session, SharedSession) and request.session in session.subscribers:
                return session, session.subscribers[request.session]
        return None, None

    # Early work

    def end_early_work(self, request: GetElementRequest) -> LocalSession | None:
        """If the request says that a loop has begun a session's epoch, ends its early work and returns the session."""
        session = None
        if request.begun:
            session, _ = self._find(request)
        elif request.HasField("subscribe") and not request.subscribe.early:
            sessions = self._tasks.sessions.get(request.task_id, {})
            session = sessions.get(request.subscribe.shared_session or request.session)
        if session is not None:
            session.is_early = False
        return session

    def early_work_checked(self, session: LocalSession, verdict: ReadsVerdict) -> None:
        if session.is_closed or not session.unchecked_reads.ByteSize():  # another client's request was first
            return
        session.unchecked_reads.Clear()
        if verdict is not ReadsVerdict.UNCHANGED:
            self._tasks.note_wasted_early_work(session, verdict)
            self._tasks.close_session(session, Unavailable(_STALE))

    # Subscribers

    def _subscribe(self, reader: Reader, request: GetElementRequest, task: LocalTask) -> None:
        """A subscriber sends its request again when its budget changes."""
        subscribe = request.subscribe
        stages = task.plan.variant(subscribe.start.changes).stages
        if not request.session or subscribe.address.stage >= len(stages):
            raise InvalidArgument("a subscription needs a session above 0, and a stage of the dataset")
        number = subscribe.shared_session or request.session
        if number in task.closed_sessions:
            # The first report may have been lost, and the dispatcher would then send further clients here.
            task.report_end(number, subscribe.address, closed=True)
            raise Unavailable(f"the worker at {self._worker_address} has closed this session")
        sessions = self._tasks.sessions[task.id]
        if number not in sessions and subscribe.shared_session:
            sessions[number] = SharedSession(task, sessions, subscribe, self._cache)
        elif number not in sessions:
            sessions[number] = PushSession(task, sessions, request, reader)
        session = sessions[number]
        session.budget = subscribe.budget_bytes
        session.inputs_budget = subscribe.inputs_budget_bytes
        session.transport = subscribe.transport or "auto"
        session.numa_node = reader.numa_node(subscribe)
        session.was_early |= subscribe.early
        session.is_early &= subscribe.early
        if isinstance(session, SharedSession) and request.session not in session.subscribers:
            if not subscribe.early:
                # Its frames may be made from another worker's early work, which only that worker can check.
                response = _fresh(request)
                response.unconfirmed = session.was_early and not session.is_confirmed
                reader.tell(response)
            session.attach(request.session, reader, subscribe)

    def _hear_from_subscriber(self, reader: Reader, request: GetElementRequest, action: str) -> None:
        session, subscriber = self._find(request)
        if session is None:
            return
        if action == "begun":
            reader.tell(_fresh(request))
        elif action == "awaited":
            self._help_waiting_reader(reader, request, session)
        elif action == "passed":
            self._skip_passed(session, subscriber, request.passed)
        elif subscriber is None:
            if action == "close":
                self._tasks.close_session(session)
        elif action == "claims":
            subscriber.want(request.claims.edges)
        elif action in ("close", "switch_session"):
            subscriber.session.detach(subscriber, for_good=action == "close")
            if action == "close" and subscriber.session.is_spent:
                self._tasks.close_session(session)

    def _ack(self, request: GetElementRequest) -> bool:
        """Returns whether that may let a run start. Among ranks, only the first ack of a frame does."""
        session, subscriber = self._find(request)
        if session is None:
            return False
        if not session.is_early and not session.unchecked_reads.ByteSize():
            session.is_confirmed = True
        before = session.passed, session.root.held_splits, session.floor_is_news
        if subscriber is not None:
            subscriber.ack(request.ack_split)
        elif isinstance(session, PushSession):
            session.ack(request.ack_split)
        return before != (session.passed, session.root.held_splits, session.floor_is_news)

    def _skip_passed(self, session: LocalSession, subscriber: Subscriber | None, passed: int) -> None:
        """Gives up the work on splits that the client has had from another task."""
        if subscriber is not None and not subscriber.has_seen_all_work():
            return
        needed_from = session.root.needed_from
        session.was_overtaken |= session.root.skip_to(passed)
        self._tasks.abandon_overtaken_runs(session)
        if subscriber is not None:  # a later lease may have splits from before its start, which another client needs
            session.root.needed_from = needed_from

    def _help_waiting_reader(self, reader: Reader, request: GetElementRequest, session: LocalSession) -> None:
        pools = self._tasks.pools.of(session.task)
        pools[0].duplicate_late_runs(session)
        session.tick()
        if any(pool.busy_count < len(pool.executors) for pool in pools) and not session.task.is_draining:
            session.awaited = request.awaited
        if request.awaited.report:
            for pool in pools:
                self._stuck.request(reader, request, pool, self._clock())

    # Executors that fetch their inputs

    def _fetch(self, reader: Reader, request: GetElementRequest, task: LocalTask) -> None:
        for part in request.fetch.parts:
            address = address_of(part.address)
            session = self._tasks.sessions[task.id].get(request.session or ~address.epoch)
            stream = None if session is None else session.streams.get(address)
            frame = None if stream is None else stream.held.get(part.first_split)
            if frame is None or max(part.elements, default=0) >= frame.elements:
                raise Unavailable(f"the worker at {self._worker_address} no longer holds split {part.first_split}")
            elements = list(part.elements)
            is_whole = len(elements) == frame.elements and elements == list(range(frame.elements))
            selection = None if is_whole else Selection(part.first_split, elements, with_notes=False)
            reader.show(GetElementResponse(task_id=task.id, request_id=request.request_id), frame.slot, selection)

    # WorkerClient

    def _read(self, task: LocalTask, read: GetElementRequest.Read, pull: Pull) -> None:
        address = task.plan.address(read.epoch, task.definition.copy)
        if read.HasField("round_index"):
            split, pull.start = _place_in_round(task, read)
            pull.stop = pull.start + 1
            pull.is_for_round = True
            self._split_read(task, address, split).pull(pull)
        elif read.HasField("split"):
            pull.start = read.start
            pull.stop = read.stop if read.HasField("stop") else ENDLESS
            self._split_read(task, address, read.split).pull(pull)
        else:
            sessions = self._tasks.sessions[task.id]
            session = sessions.setdefault(~read.epoch, PullSession(task, sessions, ~read.epoch, address))
            assert isinstance(session, PullSession)
            session.pull(pull)

    def _split_read(self, task: LocalTask, address: Address, split: int) -> SplitRead:
        sessions = self._tasks.sessions[task.id]
        kept = [session for session in sessions.values() if isinstance(session, SplitRead)]
        for session in kept:
            if (session.root.address, session.first_split) == (address, split):
                return session
        idle = [session for session in kept if session.is_idle]
        for session in idle[: -_KEPT_SPLIT_READS + 1]:
            self._tasks.close_session(session)
        session = SplitRead(task, sessions, random_ids.new_id(), address, split)
        sessions[session.number] = session
        return session


def _fresh(request: GetElementRequest) -> GetElementResponse:
    return GetElementResponse(task_id=request.task_id, session=request.session, fresh=True)


def _place_in_round(task: LocalTask, read: GetElementRequest.Read) -> tuple[int, int]:
    """The split of the consumer's element, and the element's index in it."""
    consumers = task.definition.num_consumers
    stage = task.plan.last
    if read.consumer_index >= consumers:
        raise InvalidArgument(
            f"consumer_index is {read.consumer_index}, but the job has num_consumers={consumers or None}"
        )
    if stage.tail:
        raise FailedPrecondition(
            f"a round has no fixed place after {stage.tail[0].label}. Read by split, or add a batch"
        )
    return divmod(read.round_index * consumers + read.consumer_index, stage.split_length)
