"""The worker's decisions. Its threads call these methods under one lock, and none of them waits."""

import dataclasses
import logging
import secrets
from collections.abc import Callable

from dataservice import last_error
from dataservice._protos import dispatcher_pb2, types_pb2
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse, WorkerStatus
from dataservice.dataset.primitives.addresses import ENDLESS
from dataservice.devices.grants import Assignment
from dataservice.errors import DataServiceError, FailedPrecondition, InvalidArgument, NotFound, Unavailable
from dataservice.wire.messages import address_of, error_of
from dataservice.wire.pace import LINGER_SECONDS
from dataservice.worker import blame, early_reads
from dataservice.worker.delivery import Addressed, Followed, Pull, Pulled
from dataservice.worker.inquiries import Inquiries
from dataservice.worker.pool import Executor, Pool, Process, Run
from dataservice.worker.pools import Granter, Pools
from dataservice.worker.session import Reader, Selection, Session
from dataservice.worker.shared import Cache, Shared
from dataservice.worker.task import Task

_STALE = "what was read ahead for this epoch may have changed since"

logger = logging.getLogger("dataservice.worker")

_KEPT_SPLITS = 4
_IDLE_SESSIONS = 4


class Supervisor:
    def __init__(
        self,
        info: dispatcher_pb2.WorkerInfo,
        clock: Callable[[], float],
        spawn: Callable[[Executor], Process],
        get_split: Callable[[Session, dispatcher_pb2.GetSplitRequest], None],
        cache_bytes: int,
        granter: Granter,
    ) -> None:
        self._info, self._clock, self._get_split = info, clock, get_split
        self.tasks: dict[int, Task] = {}
        self._pools = Pools(info, spawn, clock, granter)
        self._cache, self._draining, self._busy_seconds = Cache(cache_bytes), False, 0.0
        self._inquiries = Inquiries(info.address)

    # Tasks

    def add_task(self, task: Task) -> None:
        task.draining, task.worker_seconds_before = self._draining, self._busy_seconds
        self.tasks[task.id] = task
        self._pools.add(task)

    def delete_task(self, task_id: int) -> None:
        task = self.tasks.get(task_id)
        if task is not None:
            for session in list(task.sessions.values()):
                self._close(session, NotFound(f"task {task_id} has ended"))
            self._pools.remove(self.tasks.pop(task_id))
            task.close()

    def granted(self, pool: Pool, answer: Assignment | DataServiceError) -> None:
        self._pools.granted(pool, answer)
        self._advance(pool)

    def _close(self, session: Session, error: DataServiceError | None = None) -> None:
        if not session.closed:
            session.close(error)
            del session.task.sessions[session.number]
            self._pools.of(session.task)[0].close_shards(session, list(session.streams.values()))

    def _advance(self, *pools: Pool) -> None:
        for pool in pools:
            pool.dispatch()
        for task in pools[0].tasks:
            for session in task.sessions.values():
                if (request := session.next_call()) is not None:
                    self._get_split(session, request)

    # Readers

    def handle(self, reader: Reader, request: GetElementRequest) -> None:
        task, action = self.tasks.get(request.task_id), request.WhichOneof("action")
        if task is None:
            if action not in ("subscribe", "fetch", "read"):
                return
            raise NotFound(f"the worker at {self._info.address} has no task {request.task_id}")
        if action == "fetch":
            self._fetch(reader, request, task)
            return
        if action == "subscribe":
            self._follow(reader, request, task)
        elif action == "read":
            self._read(task, request.read, Pull(reader, request.request_id))
        else:
            self._hear(reader, request, task)
        self._advance(*self._pools.of(task))

    def _follow(self, reader: Reader, request: GetElementRequest, task: Task) -> None:
        follow, address = request.subscribe, address_of(request.subscribe.address)
        number = follow.shared_session or request.session
        if not request.session or address.stage >= len(task.plan.variant(follow.start.changes).stages):
            raise InvalidArgument("a stream is followed under a session above 0, and must be a stage of the dataset")
        if number in task.stale_sessions:
            raise Unavailable(_STALE)
        if number not in task.sessions and follow.shared_session:
            task.sessions[number] = Shared(task, address, follow, self._cache)
        elif number not in task.sessions:
            task.sessions[number] = Followed(task, number, address, follow, reader)
        session = task.sessions[number]
        session.budget, session.inputs_budget = follow.budget_bytes, follow.inputs_budget_bytes
        session.transport = follow.transport or "auto"
        session.was_early |= follow.early
        if not follow.early and not self._end_early_work(session):
            raise Unavailable(_STALE)
        if isinstance(session, Shared) and request.session not in task.followers:
            if not follow.early:
                # Its frames may be made from another worker's early work, which only that worker can check.
                unconfirmed = session.was_early and not session.is_confirmed
                reader.tell(
                    GetElementResponse(task_id=task.id, session=request.session, fresh=True, unconfirmed=unconfirmed)
                )
            session.attach(request.session, reader, follow)

    def _end_early_work(self, session: Session) -> bool:
        """Once a loop has begun its epoch. Closes the session, and returns False, if early work may be stale."""
        session.early = False
        reads = session.early_reads
        session.early_reads = types_pb2.Reads()
        if early_reads.is_unchanged(reads):
            return True
        session.task.stale_sessions.append(session.number)
        self._note_waste(session, reads)
        self._close(session, Unavailable(_STALE))
        return False

    def _note_waste(self, session: Session, reads: types_pb2.Reads) -> None:
        """User code may have cached a changed file, so the executors then load the dataset again.

        That runs `setup` again, which is too costly for work that merely could not be checked.
        """
        session.task.wasted_sessions.add(session.number)
        if early_reads.has_read_changed_file(reads):
            for pool in self._pools.of(session.task):
                pool.unload(session.task)

    def _hear(self, reader: Reader, request: GetElementRequest, task: Task) -> None:
        """From a follower."""
        action, follower = request.WhichOneof("action"), task.followers.get(request.session)
        session = task.sessions.get(request.session) if follower is None else follower.session
        own = follower or (session if isinstance(session, Followed) else None)
        if session is None or own is None:
            return
        if action == "ack_split":
            session.is_confirmed |= not session.early
            own.taken(request.ack_split)
        elif action == "begun":
            if self._end_early_work(session):
                reader.tell(GetElementResponse(task_id=task.id, session=request.session, fresh=True))
        elif action == "awaited":
            self._help(reader, request, session)
        elif action == "passed" and (follower is None or follower.has_seen_all_work()):
            session.overtaken |= session.root.skip_to(request.passed)
            for pool in self._pools.of(task):
                pool.void_overtaken(session)
        elif action == "claims" and follower is not None:
            follower.claim(request.claims.edges)
        elif action in ("close", "switch_session") and follower is not None:
            follower.session.detach(follower, for_good=action == "close")
        if action == "close" and (follower is None or follower.session.spent):
            self._close(session)

    def _help(self, reader: Reader, request: GetElementRequest, session: Session) -> None:
        pools = self._pools.of(session.task)
        pools[0].back_up(session)
        if any(pool.idle_executors() for pool in pools) and not self._draining:
            session.awaited = request.awaited
        for pool in pools if request.awaited.report else ():
            self._inquiries.ask(reader, request, pool, self._clock())

    def _fetch(self, reader: Reader, request: GetElementRequest, task: Task) -> None:
        for part in request.fetch.parts:
            address = address_of(part.address)
            session = task.sessions.get(request.session or ~address.epoch)
            stream = None if session is None else session.streams.get(address)
            held = None if stream is None else stream.held.get(part.first_split)
            if held is None or max(part.elements, default=0) >= held.elements:
                raise Unavailable(f"the worker at {self._info.address} no longer holds split {part.first_split}")
            response = GetElementResponse(task_id=task.id, request_id=request.request_id)
            reader.show(response, held.slot, Selection(part.first_split, list(part.elements), False), whole=True)

    def _read(self, task: Task, read: GetElementRequest.Read, pull: Pull) -> None:
        address = task.plan.address(read.epoch, task.definition.copy)
        if read.HasField("round_index"):
            split, pull.start = _place_in_round(task, read)
            pull.stop, pull.single = pull.start + 1, True
        elif read.HasField("split"):
            split, pull.start, pull.stop = (read.split, read.start, read.stop if read.HasField("stop") else ENDLESS)
        else:
            session = task.sessions.setdefault(~read.epoch, Pulled(task, ~read.epoch, address))
            assert isinstance(session, Pulled)
            session.pull(pull)
            return
        kept = [session for session in task.sessions.values() if isinstance(session, Addressed)]
        found = next((one for one in kept if (one.root.address, one.first_split) == (address, split)), None)
        if found is None:
            for old in [one for one in kept if one.idle][: -_KEPT_SPLITS + 1]:
                self._close(old)
            found = Addressed(task, secrets.randbits(62) + 1, address, split)
            task.sessions[found.number] = found
        found.pull(pull)

    def reader_left(self, reader: Reader) -> None:
        for task in self.tasks.values():
            for session in [session for session in task.sessions.values() if session.reader_left(reader)]:
                self._close(session)

    # The dispatcher

    def leased(
        self,
        session: Session,
        request: dispatcher_pb2.GetSplitRequest,
        answer: dispatcher_pb2.GetSplitResponse | DataServiceError,
    ) -> None:
        if session.closed:
            return
        if isinstance(answer, DataServiceError):
            # A lease may have been lost with the answer, so the reader must open the stream again.
            self._close(session, answer if isinstance(answer, InvalidArgument) else Unavailable(str(answer)))
            return
        if answer.HasField("error"):
            self._close(session, error_of(answer.error))
            return
        pools = self._pools.of(session.task)
        pools[0].close_shards(session, session.accept(request, answer))
        for pool in pools if answer.releases else ():
            pool.void_overtaken(session)
        self._advance(*pools)

    def take_progress(self) -> dispatcher_pb2.WorkerUpdateRequest:
        tasks = [task for task in self.tasks.values() if task.unreported]
        for task in tasks:
            task.progress.worker_seconds = self._busy_seconds - task.worker_seconds_before
        request = dispatcher_pb2.WorkerUpdateRequest(tasks=[task.progress for task in tasks])
        for task in tasks:
            task.unreported = False
            del task.progress.ended[:]
        return request

    def load(self) -> dispatcher_pb2.WorkerLoad:
        gpus = self._pools.gpu_uses()
        return dispatcher_pb2.WorkerLoad(busy_seconds=self._busy_seconds, draining=self._draining, gpus=gpus)

    # Executors

    def ran(self, executor: Executor, count: types_pb2.Count) -> None:
        run = executor.runs.popleft()
        executor.prepared.add((run.session.task.id, run.stream.address.stage))
        executor.began_at = self._clock()
        self._busy_seconds += 0 if executor.pool.gpus else count.seconds
        for account, seconds in count.step_seconds.items():
            run.session.task.progress.step_seconds[account] += seconds
        count.ClearField("step_seconds")
        is_stale = count.HasField("reads") and not self._note_reads(run.session, count)
        if run.void_at is not None or ((is_stale or count.HasField("unfetched")) and run.twin is not None):
            self._give_up(run)
        elif is_stale:
            self._start_again(run)
        elif count.HasField("unfetched"):
            run.slot.unpin()
            if run.stream is run.session.root and run.session.start is None:
                self._close(run.session, error_of(count.unfetched))
            else:
                run.session.unfetched(run.stream, run.work, count)
        else:
            run.session.task.seconds_used += count.seconds - run.expected_seconds
            self._finish(run, count)
        if run.void_at is not None and count.splits:  # the dispatcher should know how slow this worker is
            run.stream.pace.observe(count.splits, count.seconds, count.bytes)
        self._advance(executor.pool)

    def _note_reads(self, session: Session, count: types_pb2.Count) -> bool:
        """For a run that started early. False if the epoch began while it ran, and what it read may have changed."""
        if session.early:
            session.early_reads.MergeFrom(count.reads)
        is_usable = session.early or early_reads.is_unchanged(count.reads)
        if not is_usable and not session.closed:
            self._note_waste(session, count.reads)
        count.ClearField("reads")
        return is_usable

    @staticmethod
    def _start_again(run: Run) -> None:
        del run.stream.running[run.work.first]
        run.stream.enqueue(run.work)
        run.slot.unpin()

    @staticmethod
    def _give_up(run: Run) -> None:
        run.slot.unpin()
        if run.twin is not None:
            run.twin.twin = None

    def _finish(self, run: Run, count: types_pb2.Count) -> None:
        task = run.session.task
        if run.twin is not None:
            run.twin.void_at, run.twin.twin = self._clock(), None
        task.slots.filled(run.slot, count.bytes)
        run.stream.pace.observe(count.splits, count.seconds, count.bytes)
        task.progress.splits_computed += count.splits
        task.progress.elements_computed += count.elements
        task.unreported = True
        if count.shard_ended:
            run.stream.executor = None  # it has closed the shard itself
        run.session.finished(run.stream, run.work, run.slot, count)

    def executor_ended(self, executor: Executor, cause: str) -> None:
        """Its runs start again elsewhere. A split that keeps killing executors becomes an error."""
        runs, process = list(executor.runs), executor.process
        assert process is not None
        executor.runs.clear()
        executor.loaded.clear()
        executor.prepared.clear()
        executor.process = None
        self._pools.release_if_ended(executor.pool)
        for run in runs:
            blamed = run is runs[0] and run.void_at is None and not run.stream.finished
            if blamed:
                report = f"an executor {cause} {blame.place(run, process.breadcrumb)}"
                logger.warning(
                    "%s", last_error.with_last_error(blame.with_stack(report, process.stack()), process.error_text())
                )
                run.work = dataclasses.replace(run.work, crashes=(*run.work.crashes, process.breadcrumb))
                if run.twin is not None:
                    run.twin.work = dataclasses.replace(run.twin.work, crashes=run.work.crashes)
            if run.void_at is not None or run.twin is not None:
                self._give_up(run)
            elif blamed and blame.is_hopeless(run.work.crashes):
                what = f"an executor of the worker at {self._info.address} {cause}"
                self._finish(run, blame.write_crash(run, what, process.stack(), process.error_text()))
            else:
                self._start_again(run)
        self._advance(executor.pool)

    # Leaving

    def drain(self) -> bool:
        """Takes no more leases. Returns whether the others can go on without this worker."""
        self._draining = True
        for task in self.tasks.values():
            task.draining = True
        for pool in self._pools:
            self._advance(pool)
        return all(one.early or one.may_leave for task in self.tasks.values() for one in task.sessions.values())

    def retire(self) -> set[Reader]:
        """Returns the readers that must yet hang up."""
        readers: set[Reader] = set()
        for session in [session for task in self.tasks.values() for session in task.sessions.values()]:
            readers.update(session.audience())
            if session.early or not session.may_leave:
                self._close(session, Unavailable(f"the worker at {self._info.address} is leaving"))
        for reader in readers:
            reader.tell(GetElementResponse(goodbye=True))
        return readers

    # Time

    @property
    def is_at_rest(self) -> bool:
        """Whether nothing is running or waiting to be reported, so that a tick may come late."""
        running = any(executor.runs for pool in self._pools for executor in pool.executors)
        return not (running or self._draining or any(task.unreported for task in self.tasks.values()))

    def tick(self) -> None:
        now = self._clock()
        for task in self.tasks.values():
            task.slots.trim()
            shared = (session for session in task.sessions.values() if isinstance(session, Shared))
            unfollowed = sorted((one for one in shared if not one.followers), key=lambda one: -one.idle_since)
            for rank, session in enumerate(unfollowed):
                if rank >= _IDLE_SESSIONS or now - session.idle_since > LINGER_SECONDS:
                    self._close(session)
        self._inquiries.answer(now)
        self._pools.tick()
        for pool in self._pools:
            for executor in pool.executors:
                if executor.process is not None and executor.runs:
                    crumb = executor.process.breadcrumb
                    if crumb != executor.crumb[0] or executor.crumb[1] < executor.began_at:
                        executor.crumb = crumb, now
                    if pool.is_wasted(executor, now):
                        executor.process.stop()
            self._advance(pool)

    def status(self) -> WorkerStatus:
        status = WorkerStatus(
            address=self._info.address,
            endpoints=self._info.endpoints,
            executors=self._info.executors,
            cached_bytes=self._cache.bytes,
        )
        processes = (executor.process for pool in self._pools for executor in pool.executors)
        status.executor_pids.extend(process.pid for process in processes if process is not None and process.pid)
        for task in self.tasks.values():
            streams = (stream for session in task.sessions.values() for stream in session.streams.values())
            status.tasks.add(
                task_id=task.id,
                job_id=task.definition.job_id,
                splits_computed=task.progress.splits_computed,
                elements_computed=task.progress.elements_computed,
                buffered_bytes=sum(stream.held_bytes for stream in streams),
            )
        return status

    def stop(self) -> None:
        for task_id in list(self.tasks):
            self.delete_task(task_id)
        self._pools.stop()


def _place_in_round(task: Task, read: GetElementRequest.Read) -> tuple[int, int]:
    consumers, stage = task.definition.num_consumers, task.plan.last
    if read.consumer_index >= consumers:
        raise InvalidArgument(
            f"consumer_index is {read.consumer_index}, but the job has num_consumers={consumers or None}"
        )
    if stage.tail:
        raise FailedPrecondition(
            f"a round has no fixed place after {stage.tail[0].label}. Read by split, or add a batch"
        )
    return divmod(read.round_index * consumers + read.consumer_index, stage.split_length)
