"""The dispatcher's decisions: one method for each call, with a clock and no I/O.

Theory of operation
-------------------

*Lasting* state is what a restart must not lose: datasets, jobs, tasks, clients and claims. It changes only through
`State.apply`, which the journal records (`state.py`). *Soft* state is rebuilt from later calls: deadlines, speeds, and
each job's sessions with their leases (`running.py`). `session.py` explains how splits are leased. The `history` of
events and ended jobs is only for people to read, and no decision depends on it.

No method waits. A call that has nothing to say yet gets None, and the server keeps it. A method that may have news for
such calls adds their job, worker or session to `changed`, and the server then tries them again.
"""

import collections
import functools
import hashlib
import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar

from dataservice import random_ids
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice._protos.journal_pb2 import Update
from dataservice.dataset.plan.plan import Plan
from dataservice.dataset.plan.signature import difference, signature_of
from dataservice.dispatcher.claims import GATHER_SECONDS, Claims
from dataservice.dispatcher.outcome import Departures
from dataservice.dispatcher.running import Running, SessionKey
from dataservice.dispatcher.service_history import ServiceHistory, name_job
from dataservice.dispatcher.state import State, key_of
from dataservice.dispatcher.task_statistics import TaskStatistics
from dataservice.errors import InvalidArgument, NotFound, Unavailable
from dataservice.rpc.modes import ProcessingMode
from dataservice.wire.messages import address_message, address_of
from dataservice.wire.text import counted

WORKER_TIMEOUT = 10.0
CLIENT_TIMEOUT = 60.0

_HUNG_UP_GRACE = 2.0
_UNUSED_DATASET_SECONDS = 60.0
_LISTED_STUCK = 50  # executors, in an overview
_REPORTS_PER_SECOND = 100  # of all workers together

Key = TypeVar("Key")
Value = TypeVar("Value")


def _find(table: dict[Key, Value], key: Key, kind: str) -> Value:
    if key not in table:
        raise NotFound(f"the dispatcher has no {kind} {key!r}")
    return table[key]


class Dispatcher:
    """`state` is what an earlier process left."""

    def __init__(
        self,
        clock: Callable[[], float],
        worker_timeout: float = WORKER_TIMEOUT,
        client_timeout: float = CLIENT_TIMEOUT,
        state: State | None = None,
        dataset_secrets: dict[str, types_pb2.Secrets] | None = None,
    ) -> None:
        self._clock = clock
        self._worker_timeout = worker_timeout
        self._client_timeout = client_timeout
        self.state = state or State()
        self._incarnation = random_ids.new_id()
        self._claims_open_at = clock() + (GATHER_SECONDS if state is None else 0)
        self._secrets = dataset_secrets or {}
        """By dataset id. They are not part of `state`, so they never reach the journal."""
        self._clients_back_by = clock() + client_timeout
        self.changed: set[Hashable] = set()
        """The job ids, worker ids and sessions whose waiting calls may now have an answer."""
        self._running: dict[int, Running] = {}
        self._deadlines: dict[str, dict[Hashable, float]] = collections.defaultdict(dict)
        self._worker_at: dict[str, int] = {}
        self.loads: dict[int, pb.WorkerLoad] = {}
        self._leaving: set[int] = set()
        self.history = ServiceHistory(clock)
        self._started_at = clock()
        self._has_noted_restart = False
        self._drained: set[int] = set()
        """The workers that have said so, and are about to hang up."""
        self._crashes_heard: dict[int, int] = {}
        """By worker, the number of its latest crash."""
        self._rebuild_soft_state()
        if self.state.datasets or self.state.workers:
            restored = f"{counted(len(self.state.jobs), 'job')} and {counted(len(self.state.workers), 'worker')}"
            self._note_restart(f"with {restored} from its work directory")

    def _note_restart(self, how: str) -> None:
        if not self._has_noted_restart:
            self._has_noted_restart = True
            age = self._clock() - self._started_at
            self.history.add_event("dispatcher_restarted", f"the dispatcher restarted, {how}", age_seconds=age)

    def _rebuild_soft_state(self) -> None:
        """Everyone gets a whole timeout in which to come back."""
        state = self.state
        now = self._clock()
        for job_id in state.jobs:
            self._run(job_id)
        self._worker_at.update({worker.info.address: worker_id for worker_id, worker in state.workers.items()})
        self._deadlines["worker"] = dict.fromkeys(state.workers, now + self._worker_timeout)
        self._deadlines["client"] = dict.fromkeys(state.clients, now + self._client_timeout)
        self._deadlines["dataset"] = dict.fromkeys(state.datasets, now + _UNUSED_DATASET_SECONDS)

    def _run(self, job_id: int) -> None:
        def store(claim_table: pb.ClaimTable) -> None:
            self.state.apply(Update(set_claim_table=Update.SetClaimTable(job_id=job_id, claim_table=claim_table)))

        job = self.state.jobs[job_id]
        plan = Plan.from_outline(self.get_dataset_def(job.request.dataset_id).outline)
        workers = {task_id: self.state.workers[task.worker_id].info for task_id, task in job.tasks.items()}
        claims = Claims(job.claim_table, store, self._clock, self._claims_open_at, self._worker_timeout)
        self._running[job_id] = Running(
            job_id, job, TaskStatistics(plan, self._clock, workers), claims, self.changed.add
        )

    # Datasets

    def register_dataset(self, request: pb.RegisterDatasetRequest) -> str:
        Plan.from_outline(request.dataset.outline)
        dataset_id = hashlib.sha256(request.dataset.SerializeToString(deterministic=True)).hexdigest()[:20]
        known = self.state.datasets.get(dataset_id)
        if known is None or (known.transient and not request.transient):
            added = Update.AddDataset(dataset_id=dataset_id, dataset=request.dataset, transient=request.transient)
            self.state.apply(Update(add_dataset=added))
        if request.secrets.id:
            self.put_secrets(dataset_id, request.secrets)
        self._deadlines["dataset"][dataset_id] = self._clock() + _UNUSED_DATASET_SECONDS
        return dataset_id

    def get_dataset_def(self, dataset_id: str) -> types_pb2.DatasetDef:
        return _find(self.state.datasets, dataset_id, "dataset").definition

    def put_secrets(self, dataset_id: str, given: types_pb2.Secrets) -> None:
        if given.id != self.get_dataset_def(dataset_id).secrets_id:
            raise InvalidArgument(f"these secrets do not belong to the dataset {dataset_id!r}")
        self._secrets[dataset_id] = given

    def get_secrets(self, dataset_id: str) -> types_pb2.Secrets:
        """Raises if a restart has lost them, unless the dataset can run without them."""
        definition = self.get_dataset_def(dataset_id)
        if dataset_id in self._secrets:
            return self._secrets[dataset_id]
        if not definition.secrets_id or definition.HasField("variable_checksums"):
            return types_pb2.Secrets()
        lost = (
            f"the dispatcher has restarted, and has lost the secrets of the dataset {dataset_id!r}. It keeps "
            "storage_options, URL signatures and environment variables only in memory."
        )
        advice = "Register the dataset again, and use the id that register_dataset returns"
        if self.state.datasets[dataset_id].jobs and self._clock() < self._clients_back_by:
            raise Unavailable(f"{lost} A loader or worker from before the restart may still return them. {advice}")
        raise NotFound(f"{lost} {advice}")

    def _drop_dataset_if_unused(self, dataset_id: str) -> None:
        dataset = self.state.datasets.get(dataset_id)
        if any(dataset_id in running.datasets_by_machine.values() for running in self._running.values()):
            return
        if dataset is not None and dataset.transient and not dataset.jobs:
            self.state.apply(Update(drop_dataset=dataset_id))
            self._secrets.pop(dataset_id, None)

    # Jobs

    def get_or_create_job(self, request: pb.GetOrCreateJobRequest) -> int:
        ProcessingMode.parse(request.processing_mode)
        outline = self.get_dataset_def(request.dataset_id).outline
        self.get_secrets(request.dataset_id)  # raises if no worker could run the job
        job_id = self.state.jobs_by_key.get(key_of(request)) if request.HasField("job_key") else None
        if job_id is None:
            job_id = random_ids.new_id()
            self.state.apply(Update(add_job=Update.AddJob(job_id=job_id, request=request)))
            self._run(job_id)
            for worker_id in self.state.workers:
                self._add_task(job_id, worker_id)
        else:
            _check_same(self.state.jobs[job_id].request, self._running[job_id].statistics.plan, request, outline)
        if request.own_machine:
            self._add_machine(job_id, request.own_machine, request.dataset_id)
        self._running[job_id].departures = Departures()
        client_id = random_ids.new_id()
        self.state.apply(Update(add_client=Update.AddClient(job_client_id=client_id, job_id=job_id)))
        self._deadlines["client"][client_id] = self._clock() + self._client_timeout
        return client_id

    def _add_machine(self, job_id: int, machine: str, dataset_id: str) -> None:
        datasets = self._running[job_id].datasets_by_machine
        if machine not in datasets and self.state.jobs[job_id].request.own_machine:
            datasets[machine] = dataset_id
            for worker_id, worker in self.state.workers.items():
                if worker.info.machine == machine:
                    self._add_task(job_id, worker_id)

    def _add_task(self, job_id: int, worker_id: int) -> None:
        task_id = random_ids.new_id()
        job = self.state.jobs[job_id]
        machine = self.state.workers[worker_id].info.machine
        if job.request.only_machine not in ("", machine):
            return
        if job.request.own_machine and machine not in self._running[job_id].datasets_by_machine:
            return
        # A worker that replaces another takes over its copy.
        taken = (
            {task.copy for task in job.tasks.values()}
            if job.request.processing_mode == types_pb2.PARALLEL_EPOCHS
            else ()
        )
        copy = next(copy for copy in itertools.count() if copy not in taken)
        added = Update.AddTask(task_id=task_id, job_id=job_id, worker_id=worker_id, copy=copy)
        self.state.apply(Update(add_task=added))
        self._running[job_id].statistics.workers[task_id] = self.state.workers[worker_id].info
        self.changed.update((job_id, worker_id))

    def release_job_client(self, client_id: int, usage: pb.Usage | None = None, fell_silent: bool = False) -> None:
        """`usage` is the client's last report."""
        job_id = self.job_of(client_id)
        job = self.state.jobs[job_id]
        running = self._running[job_id]
        if usage is not None:
            running.accounts.usage[client_id] = usage
        running.drop_client(client_id, fell_silent)
        self.state.apply(Update(drop_client=client_id))
        self.changed.add(job_id)
        self._deadlines["client"].pop(client_id, None)
        if not job.clients:
            self.changed.update(task.worker_id for task in job.tasks.values())
            del self._running[job_id]
            last = running.overview(job_id, by_step=False)
            self.history.add_job(last, *running.departures.outcome(last.usage.epoch_finished))
            self.changed.update(running.sessions)
            self.state.apply(Update(drop_job=job_id))
            for dataset_id in {job.request.dataset_id, *running.datasets_by_machine.values()}:
                self._drop_dataset_if_unused(dataset_id)

    def cancel_job(self, job_id: int) -> None:
        """Its clients are told, or they would take the loss for a restart and make the job again."""
        clients = list(_find(self.state.jobs, job_id, "job").clients)
        self.state.apply(Update(note_cancelled=Update.NoteCancelled(job_client_ids=clients)))
        self._running[job_id].departures.is_cancelled = True
        for client_id in clients:
            self.release_job_client(client_id)

    def is_cancelled(self, client_id: int) -> bool:
        return client_id in self.state.cancelled

    def job_of(self, client_id: int) -> int:
        return _find(self.state.clients, client_id, "job client")

    def check_in(self, request: pb.GetTasksRequest) -> None:
        running = self._running[self.job_of(request.job_client_id)]
        if request.HasField("usage"):
            running.accounts.usage[request.job_client_id] = request.usage
            running.machines[request.job_client_id] = request.machine
        if request.HasField("consumer"):
            running.consumers[request.job_client_id] = request.consumer, self._clock()
        if request.HasField("check_in"):
            running.claims.check_in(request.job_client_id, request.check_in)

    def get_tasks(self, request: pb.GetTasksRequest) -> pb.GetTasksResponse:
        job_id = self.job_of(request.job_client_id)
        job = self.state.jobs[job_id]
        running = self._running[job_id]
        self._deadlines["client"][request.job_client_id] = self._clock() + self._client_timeout
        parallel = job.request.processing_mode == types_pb2.PARALLEL_EPOCHS
        copies = {task.copy for task in job.tasks.values()} if parallel and job.tasks else {0}
        finished = all((request.epoch, copy) in running.finished for copy in copies)
        response = pb.GetTasksResponse(
            job_id=job_id,
            version=job.version,
            job_finished=finished,
            incarnation=self._incarnation,
            timeout_seconds=self._worker_timeout,
            consumers=running.reports(request.consumer),
            claim_table=job.claim_table if request.HasField("check_in") else None,
            may_merge=running.sharing.may_merge(request.job_client_id),
        )
        if job.version != request.known_version:
            for task_id, task in job.tasks.items():
                worker = self.state.workers[task.worker_id].info
                progress = running.accounts.progress.get(task_id, pb.TaskProgress())
                response.tasks.add(
                    task_id=task_id,
                    job_id=job_id,
                    worker_address=worker.address,
                    endpoints=worker.endpoints,
                    copy=task.copy,
                    executors=worker.executors,
                    splits_computed=progress.splits_computed,
                    elements_computed=progress.elements_computed,
                )
        return response

    def client_hung_up(self, client_id: int) -> None:
        if client_id in self.state.clients:
            self._deadlines["client"][client_id] = self._clock() + min(_HUNG_UP_GRACE, self._client_timeout)

    # Reading

    def join_session(self, request: pb.JoinSessionRequest) -> pb.JoinSessionResponse:
        request.start.incarnation = self._incarnation
        request.start.shared = True
        job_id = self.job_of(request.job_client_id)
        self.changed.add(job_id)
        return self._running[job_id].join(request)

    def claim_splits(self, request: pb.ClaimSplitsRequest) -> pb.ClaimSplitsResponse:
        running = self._running[self.job_of(request.job_client_id)]
        epoch = request.check_in.epoch
        if request.takes_handed_back:
            running.claims.check_in(request.job_client_id, request.check_in)
            unread = running.claims.claim_handed_back(request) if running.claims.is_open else None
            return pb.ClaimSplitsResponse(
                splits=int(running.claims.is_open), claim_table=running.claims.claim_table, handed_back=unread
            )
        first_split, splits = running.claims.claim(request) or (0, 0)
        response = pb.ClaimSplitsResponse(
            first_split=first_split, splits=splits, claim_table=running.claims.claim_table
        )
        lowest = running.claims.lowest_wanted(epoch)
        if splits:
            for session in running.sharing.of_stream(address_of(request.address)).values():
                session.raise_floor(lowest)
                response.cursor = session.cursor if session.cursor_split <= lowest else response.cursor
        return response

    def open(self, request: pb.GetSplitRequest) -> SessionKey:
        """Finds or starts the request's session, and takes its news."""
        running = self._running_of(request)
        plan = running.statistics.plan
        address = address_of(request.address) if request.HasField("address") else plan.address(request.epoch)
        key = request.session or request.job_id, address
        if key not in running.sessions:
            running.check_readable(address, request.start.changes)
        if request.start.incarnation not in (0, self._incarnation):
            raise Unavailable("the dispatcher has restarted")
        if running.begin(key, request) and not request.session:
            begun = Update.BeginStream(job_id=request.job_id, address=address_message(address))
            self.state.apply(Update(begin_stream=begun))
        self.changed.add(key)
        running.session(key).hear(request)
        return key

    def get_split(self, request: pb.GetSplitRequest, key: SessionKey, last_try: bool) -> pb.GetSplitResponse | None:
        return self._running_of(request).offer(request, key, last_try)

    def _running_of(self, request: pb.GetSplitRequest) -> Running:
        job = _find(self.state.jobs, request.job_id, "job")
        if request.task_id:
            _find(job.tasks, request.task_id, "task")
        return self._running[request.job_id]

    # Workers

    def register_worker(self, info: pb.WorkerInfo) -> int:
        """Takes a sign of life. A worker that gives no id is known by its address."""
        if not info.address or not info.executors:
            raise InvalidArgument("a worker needs an address and at least one executor")
        known = self._worker_at.get(info.address)
        info.worker_id = info.worker_id or known or random_ids.new_id()
        if info.worker_id not in self.state.workers:
            if known is not None:
                self.drop_worker(known, "another worker has taken its address")
            self.state.apply(Update(add_worker=info))
            self._worker_at[info.address] = info.worker_id
            executors = counted(info.executors, "executor")
            self.history.add_event("worker_joined", f"worker {info.address} joined, with {executors}")
            for job_id in self.state.jobs:
                self._add_task(job_id, info.worker_id)
        self._deadlines["worker"][info.worker_id] = self._clock() + self._worker_timeout
        return info.worker_id

    def hear_heartbeat(self, request: pb.WorkerHeartbeatRequest) -> int:
        """Registers the worker, and takes what it says of itself. Returns its id."""
        if request.incarnation not in (0, self._incarnation):
            self._note_restart("without its former jobs. Loaders that are still running start theirs again")
        worker_id = self.register_worker(request.worker)
        executor = f"an executor of worker {request.worker.address}"
        were_stuck = {(stuck.job_id, stuck.place) for stuck in self.loads.get(worker_id, pb.WorkerLoad()).stuck}
        self.loads[worker_id] = request.load
        for stuck in request.load.stuck:
            if (stuck.job_id, stuck.place) not in were_stuck:
                were_stuck.add((stuck.job_id, stuck.place))
                text = f"{executor} is stuck or slow {stuck.place}, in {self._name_job(stuck.job_id)}"
                self.history.add_event("executor_stuck", text, stuck.stack, stuck.seconds)
        for crash in request.crashes:
            if crash.number > self._crashes_heard.get(worker_id, 0):
                self._crashes_heard[worker_id] = crash.number
                text = f"{executor} {crash.cause}, in {self._name_job(crash.job_id)}"
                self.history.add_event("executor_crashed", text, crash.detail, crash.age_seconds)
        return worker_id

    def _name_job(self, job_id: int) -> str:
        job = self.state.jobs.get(job_id)
        if job is None:
            return name_job(job_id, self.history.name_of_ended(job_id))
        return name_job(job_id, "" if job.request.job_key.of_dataset else job.request.job_key.name)

    def worker_news(self, worker_id: int, current_tasks: set[int]) -> pb.WorkerHeartbeatResponse:
        worker = _find(self.state.workers, worker_id, "worker")
        tasks = worker.tasks
        response = pb.WorkerHeartbeatResponse(
            tasks_to_delete=current_tasks - tasks.keys(),
            leave=worker_id in self._leaving,
            report_seconds=max(1.0, len(self.state.workers) / _REPORTS_PER_SECOND),
            timeout_seconds=self._worker_timeout,
            incarnation=self._incarnation,
        )
        for task_id in tasks.keys() - current_tasks:
            task = tasks[task_id]
            job = self.state.jobs[task.job_id].request
            response.new_tasks.add(
                task_id=task_id,
                job_id=task.job_id,
                dataset_id=self._running[task.job_id].datasets_by_machine.get(worker.info.machine, job.dataset_id),
                copy=task.copy,
                num_consumers=job.num_consumers,
                registered=not self.state.datasets[job.dataset_id].transient,
            )
        return response

    def worker_update(self, request: pb.WorkerUpdateRequest) -> None:
        """Takes the progress of the tasks that it knows, before it reports one that it does not."""
        if request.drained_worker_id in self.state.workers:
            self._drained.add(request.drained_worker_id)
        for progress in request.tasks:
            if progress.task_id in self.state.tasks:
                job_id = self.state.tasks[progress.task_id].job_id
                self._running[job_id].accounts.hear_task(progress)
                for ended in progress.ended:
                    key = ended.session or job_id, address_of(ended.address)
                    self._running[job_id].end(progress.task_id, key, ended.closed)
        for progress in request.tasks:
            _find(self.state.tasks, progress.task_id, "task")

    def get_workers(self) -> list[pb.WorkerInfo]:
        return [worker.info for worker in self.state.workers.values()]

    def overview(self, client_id: int = 0) -> pb.Overview:
        if client_id:
            job_id = self.job_of(client_id)
            return pb.Overview(jobs=[self._running[job_id].overview(job_id, by_step=True)])
        overview = pb.Overview(jobs=[one.overview(job_id, by_step=False) for job_id, one in self._running.items()])
        self._add_workers(overview, listed_stuck=0)
        return overview

    def explained_overview(self) -> pb.Overview:
        """The overview for people: with each job's diagnosis, the stuck executors and the history."""
        longest_stuck: dict[int, tuple[str, pb.StuckExecutor]] = {}
        for worker_id, load in self.loads.items():
            for stuck in load.stuck:
                if stuck.job_id not in longest_stuck or stuck.seconds > longest_stuck[stuck.job_id][1].seconds:
                    longest_stuck[stuck.job_id] = self.state.workers[worker_id].info.address, stuck
        jobs = [running.explained(job_id, longest_stuck.get(job_id)) for job_id, running in self._running.items()]
        overview = pb.Overview(jobs=jobs)
        self._add_workers(overview, _LISTED_STUCK)
        self.history.add_to(overview)
        return overview

    def _add_workers(self, overview: pb.Overview, listed_stuck: int) -> None:
        for worker_id, worker in self.state.workers.items():
            added = overview.workers.add(info=worker.info, load=self.loads.get(worker_id), tasks=len(worker.tasks))
            if added.load.stuck:
                del added.load.stuck[listed_stuck:]
                listed_stuck -= len(added.load.stuck)

    def drain_worker(self, address: str) -> None:
        self._leaving.add(worker_id := _find(self._worker_at, address, "worker at"))
        self.changed.add(worker_id)

    def drop_worker(self, worker_id: int, cause: str = "its connection closed") -> None:
        """`cause` says how it was lost, unless it has drained."""
        worker = self.state.workers.get(worker_id)
        if worker is None:
            return
        if worker_id in self._drained:
            self.history.add_event("worker_drained", f"worker {worker.info.address} drained and left")
        else:
            self.history.add_event("worker_lost", f"worker {worker.info.address} was lost: {cause}")
        self._drained.discard(worker_id)
        self._crashes_heard.pop(worker_id, None)
        for task_id, task in worker.tasks.items():
            self._running[task.job_id].drop_task(task_id)
            self.changed.add(task.job_id)
        del self._worker_at[worker.info.address]
        self.loads.pop(worker_id, None)
        self._leaving.discard(worker_id)
        self._deadlines["worker"].pop(worker_id, None)
        self.state.apply(Update(drop_worker=worker_id))

    def collect(self) -> None:
        """Drops the workers, job clients and unused datasets whose time is up."""
        now = self._clock()
        drops: dict[str, Callable[..., None]] = {
            "worker": functools.partial(self.drop_worker, cause=f"it fell silent for {self._worker_timeout:g} s"),
            "client": functools.partial(self.release_job_client, fell_silent=True),
            "dataset": self._drop_dataset_if_unused,
        }
        for kind, deadlines in self._deadlines.items():
            for name in [name for name, deadline in deadlines.items() if deadline <= now]:
                del deadlines[name]
                drops[kind](name)
        for running in self._running.values():
            running.collect()


def _check_same(live: pb.GetOrCreateJobRequest, plan: Plan, asked: pb.GetOrCreateJobRequest, outline: str) -> None:
    """Each process pickles a pipeline in its own way, so their ids say nothing."""
    job = f"the job {live.job_key.name!r}"
    advice = "Use another job_name, or wait until its clients have left"
    if live.dataset_id != asked.dataset_id:
        differs = difference(signature_of(plan), Plan.from_outline(outline), strict=True)
        if differs is not None:
            raise InvalidArgument(
                f"{job} is running with dataset {live.dataset_id}, another pipeline: {differs}. {advice}"
            )
    for what, theirs, ours in (
        ("processing mode", ProcessingMode.parse(live.processing_mode), ProcessingMode.parse(asked.processing_mode)),
        ("number of consumers", live.num_consumers or "unset", asked.num_consumers or "unset"),
        ("target_workers", *(f"local to {one.only_machine}" if one.only_machine else "any" for one in (live, asked))),
        ("remainder", live.remainder or asked.remainder, asked.remainder or live.remainder),
    ):
        if theirs != ours:
            raise InvalidArgument(f"{job} is running with {what} {theirs}, not {ours}. {advice}")
