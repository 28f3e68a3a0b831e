"""A job's soft state, which its readers and workers can rebuild."""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.primitives.addresses import ENDLESS, Address
from dataservice.dataset.steps.boundary import Boundary
from dataservice.dispatcher.accounts import Accounts
from dataservice.dispatcher.claims import Claims
from dataservice.dispatcher.diagnosis import Diagnosis
from dataservice.dispatcher.outcome import Departures
from dataservice.dispatcher.session import Session
from dataservice.dispatcher.sharing import SharedSession, Sharing
from dataservice.dispatcher.state import JobRecord
from dataservice.dispatcher.task_statistics import TaskStatistics
from dataservice.errors import InvalidArgument, Unavailable
from dataservice.rpc.modes import is_claimed
from dataservice.wire.messages import address_of
from dataservice.wire.text import shortened

_REMEMBERED = 1024
_REMEMBERED_EPOCHS = 4
_WATCHING_RANKS = 16
_LISTED_STEPS = 12
_MAX_PIPELINE_TEXT = 1000
_GATHER_SECONDS = 5.0  # for which a dataset's first trainer leaves its splits in the cache for others

Key = TypeVar("Key")
SessionKey = tuple[int, Address]


def _remember(recent: dict[Key, None], key: Key) -> None:
    recent[key] = None
    if len(recent) > _REMEMBERED:
        del recent[next(iter(recent))]


def _shortened(plan: Plan) -> str:
    labels = [step.label for step in plan.steps[-_LISTED_STEPS:] if not isinstance(step, Boundary)]
    if len(plan.steps) > _LISTED_STEPS:
        labels.insert(0, "...")
    return shortened(" -> ".join(labels), _MAX_PIPELINE_TEXT)


class Running:
    """`changed` is told of each session whose waiting calls may now have an answer."""

    def __init__(
        self,
        job_id: int,
        job: JobRecord,
        statistics: TaskStatistics,
        claims: Claims,
        changed: Callable[[Hashable], None],
    ) -> None:
        self._job = job
        self.statistics = statistics
        self.claims = claims
        self._changed = changed
        self.sharing = Sharing(statistics, job.request.num_consumers > 1, lambda *key: self.close(key))
        self.sessions: dict[SessionKey, Session] = {}
        self._closed: dict[SessionKey, None] = dict.fromkeys((job_id, address) for address in job.begun)
        self.finished: dict[tuple[int, int], None] = {}
        """(epoch, copy)"""
        self.accounts = Accounts(is_claimed(job.request), restored_tasks=job.tasks)
        self.departures = Departures()
        self._diagnosis = Diagnosis(statistics.plan)
        self._copies: dict[int, set[int]] = {}
        """By recent epoch, the copies that have been read."""
        self.machines: dict[int, str] = {}
        """By job client."""
        self.datasets_by_machine: dict[str, str] = {}
        """If its clients have named their `own_machine`: the dataset that each machine runs."""
        self.consumers: dict[int, tuple[pb.Consumer, float]] = {}
        """By job client, its latest report and when that came."""
        self._gather_until = statistics.clock() + _GATHER_SECONDS

    def reports(self, asker: pb.Consumer) -> Iterator[pb.Consumer]:
        """A few ranks are enough to watch the others."""
        watches = asker.reading and not asker.index % (len(self.consumers) // _WATCHING_RANKS + 1)
        if watches:
            for consumer, at in self.consumers.values():
                consumer.age_seconds = self.statistics.clock() - at
                yield consumer

    def overview(self, job_id: int, by_step: bool) -> pb.JobOverview:
        request = self._job.request
        plan = self.statistics.plan
        workers = self.statistics.workers
        overview = self.accounts.sums(by_step)
        overview.MergeFrom(
            pb.JobOverview(
                job_id=job_id,
                name="" if request.job_key.of_dataset else request.job_key.name,
                dataset_id=request.dataset_id,
                pipeline=_shortened(plan),
                length=self._epoch_length(overview.usage),
                clients=len(self._job.clients),
                num_consumers=request.num_consumers,
                workers=len(workers),
                executors=sum(worker.executors for worker in workers.values()),
            )
        )
        if overview.HasField("length"):  # the ranks' last round may be padded
            overview.usage.position = min(overview.usage.position, overview.length)
        return overview

    def _epoch_length(self, usage: pb.Usage) -> int | None:
        """In `parallel_epochs`, each worker that joins an epoch adds a copy to it."""
        length = self.statistics.plan.length
        if length is None or length == ENDLESS:
            return None
        if self._job.request.processing_mode != types_pb2.PARALLEL_EPOCHS:
            return length
        if usage.epoch_finished:
            return usage.position
        copies = len(self._copies.get(usage.epoch, ())) or len(self.statistics.workers) or 1
        return min(max(copies * length, usage.position), ENDLESS)

    def _note_copy(self, address: Address) -> None:
        self._copies.setdefault(address.epoch, set()).add(address.copy)
        if len(self._copies) > _REMEMBERED_EPOCHS:
            del self._copies[next(iter(self._copies))]

    def explained(self, job_id: int, stuck: tuple[str, pb.StuckExecutor] | None = None) -> pb.JobOverview:
        """The overview with a diagnosis. `stuck` is the job's executor that is stuck longest, with its worker."""
        overview = self.overview(job_id, by_step=True)
        overview.diagnosis.CopyFrom(self._diagnosis.of(overview, self.statistics.clock(), self.accounts.reporters))
        if stuck is not None and self._diagnosis.is_waiting(overview):
            address, executor = stuck
            overview.diagnosis.bottleneck = "stuck"
            overview.diagnosis.verdict = (
                f"A sample is stuck or slow: an executor of the worker at {address} has spent "
                f"{executor.seconds:,.0f} s {executor.place}."
            )
        overview.ClearField("step_seconds")
        return overview

    def _readers(self, session: Session) -> int:
        """Those that have left count too, since the worker still remembers them."""
        job = self._job
        if not job.request.HasField("job_key") or not isinstance(session, SharedSession):
            return 1
        more_to_come = job.request.job_key.of_dataset and self.statistics.clock() < self._gather_until
        return max(len(job.clients) + more_to_come, job.request.num_consumers) + len(session.ever_members - job.clients)

    def check_readable(self, address: Address, changes: str) -> None:
        stages = self.statistics.plan.variant(changes).stages
        if address.stage >= len(stages) or stages[address.stage].reads_shards:
            raise InvalidArgument(f"stage {address.stage} of this dataset cannot be read")

    def begin(self, key: SessionKey, request: pb.GetSplitRequest) -> bool:
        """Starts the session if it is new, and returns whether it was."""
        if key in self.sessions or key in self._closed or request.start.shared:
            return False
        self._note_copy(key[1])
        together = self._job.request.processing_mode == types_pb2.DISTRIBUTED_EPOCH
        start = request.start if request.HasField("start") else None
        self.sessions[key] = Session(
            self.statistics, key[1], request.first_split, request.budget_bytes, together, start
        )
        return True

    def session(self, key: SessionKey) -> Session:
        if key not in self.sessions:
            raise Unavailable(
                "the stream was closed, since its reader left, one of its workers was lost, or the dispatcher restarted"
            )
        return self.sessions[key]

    def join(self, request: pb.JoinSessionRequest) -> pb.JoinSessionResponse:
        address = address_of(request.address)
        self.check_readable(address, request.start.changes)
        self._note_copy(address)
        response = self.sharing.join(request, is_claimed(self._job.request))
        if response.session in self.sharing.sessions:
            self.sessions[response.session, address] = self.sharing.sessions[response.session]
        self.sharing.collect()
        return response

    def offer(self, request: pb.GetSplitRequest, key: SessionKey, last_try: bool) -> pb.GetSplitResponse | None:
        """None while there is nothing new to tell."""
        session = self.session(key)
        response = session.offer(request)
        released = request.draining and request.task_id in session.releases
        news = response.leases or response.end_of_splits or response.placements or response.HasField("error")
        if not (news or last_try or released or (response.complete and request.knows_end)):
            return None
        session.add_releases(request.task_id, response)
        response.readers = self._readers(session)
        return response

    def end(self, task_id: int, key: SessionKey, closed: bool) -> None:
        session = self.sessions.get(key)
        if closed:
            self.close(key)
        elif session is not None:
            session.drained.add(task_id)
            if session.drained.issuperset(session.root.outstanding):
                _remember(self.finished, (key[1].epoch, key[1].copy))

    def close(self, key: SessionKey) -> None:
        self.sessions.pop(key, None)
        self.sharing.sessions.pop(key[0], None)
        _remember(self._closed, key)
        self._changed(key)

    def drop_task(self, task_id: int) -> None:
        self.accounts.drop_task(task_id)
        for key, session in list(self.sessions.items()):
            if session.lose(task_id):
                self.close(key)
            self._changed(key)
        self.statistics.remove(task_id)

    def drop_client(self, client_id: int, fell_silent: bool) -> None:
        self.departures.add(self.accounts.usage.get(client_id, pb.Usage()), fell_silent)
        self.consumers.pop(client_id, None)
        self.machines.pop(client_id, None)
        self.accounts.drop_client(client_id)
        self.sharing.leave(client_id)
        self.claims.drop(client_id)

    def collect(self) -> None:
        self.sharing.collect()
        self.claims.collect()
        self._weigh_locality()
        self._take_sample()

    def _take_sample(self) -> None:
        now = self.statistics.clock()
        reporters = self.accounts.reporters
        if self._diagnosis.wants_sample(now, reporters):
            sums = self.accounts.sums(by_step=True)
            sums.clients = len(self._job.clients)
            self._diagnosis.add_sample(now, reporters, sums)

    def _weigh_locality(self) -> None:
        statistics = self.statistics
        machines = set(self.machines.values())
        statistics.far = {task_id for task_id, worker in statistics.workers.items() if worker.machine not in machines}
        near = statistics.workers.keys() - statistics.far - statistics.draining
        divisible = self._job.request.processing_mode == types_pb2.DISTRIBUTED_EPOCH and len(machines) == 1
        executors = (
            sum(statistics.workers[task_id].executors for task_id in near) if statistics.far and divisible else 0
        )
        sums = self.accounts.sums(by_step=False) if executors else pb.JobOverview()
        statistics.preference.observe(sums, len(self.machines), executors)
