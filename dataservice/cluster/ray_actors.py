"""The Ray actors of a cluster. Each holds the parent pipe of one server process, which therefore ends with it."""

import contextlib
import dataclasses
import logging
import os
import signal
import threading
import time
import traceback
from typing import Any

from dataservice import last_error
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.cluster import restarts
from dataservice.cluster.autoscaler import Autoscaler, Reading
from dataservice.cluster.local import _launch, _Server, _stop
from dataservice.cluster.ray_resolver import import_ray
from dataservice.cluster.resolver import DISPATCHER, WORKER
from dataservice.errors import DataServiceError, Unavailable
from dataservice.rpc import tokens
from dataservice.rpc.addresses import split_address
from dataservice.rpc.channel import Channel

logger = logging.getLogger("dataservice")

_TICK_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_REPORT_SECONDS = 30.0
_CALL_SECONDS = 10.0


@dataclasses.dataclass(frozen=True)
class Settings:
    fewest: int
    most: int
    executors: int
    window: float
    worker_options: dict[str, Any]
    dispatcher_flags: list[str]


def _start(role: str, token: str, *flags: str) -> _Server:
    host = import_ray().util.get_node_ip_address()
    return _launch([_Server(role, f"--host={host}", *flags)], tokens.Token(token, "the RayCluster"))[0]


class WorkerActor:
    def __init__(self, token: str, dispatcher: str, executors: int) -> None:
        # Ray hides the other GPUs only from an actor that has reserved some. They may be a trainer's.
        gpus = [] if import_ray().get_gpu_ids() else ["--gpus="]
        self._server = _start(WORKER, token, f"--executors={executors}", *gpus)
        self._server.parent_pipe.sendall(f"{dispatcher}\n".encode())

    def join(self) -> str:
        """Returns the worker's address once the dispatcher knows it."""
        return self._server.address()

    def wait(self) -> tuple[int, str]:
        """Returns the worker's status, and words that complete a sentence about its end."""
        return self._server.process.wait(), self._server.describe_end()

    def drain(self) -> None:
        self._server.process.terminate()


@dataclasses.dataclass(eq=False)
class _Member:
    actor: Any
    outcome: Any
    """Of `join`, and then of `wait`."""
    restarts: restarts.Restarts
    """It passes to the member that replaces this one."""
    address: str | None = None
    draining: bool = False


class HeadActor:
    """Runs the dispatcher, and keeps as many workers as the autoscaler wants. It owns them, so they end with it."""

    def __init__(self, token: str, settings: Settings) -> None:
        self._ray = import_ray()
        self._token = token
        self._settings = settings
        self._worker_class = self._ray.remote(WorkerActor)
        self._members: list[_Member] = []
        self._autoscaler = Autoscaler(settings.fewest, settings.most, settings.window, time.monotonic)
        self._retry_at = self._report_at = 0.0
        self._dispatcher_restarts = restarts.Restarts(time.monotonic)
        self._vacancies: list[restarts.Restarts] = []
        """Of the workers that have ended and are yet to be replaced."""
        self._given_up: list[restarts.ServerFailed] = []
        """One for each worker that is no longer replaced."""
        self._failure: restarts.ServerFailed | None = None
        self._elements: dict[int, int] = {}
        """How many the trainers of each job had received at the last look."""
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, name="dataservice-head", daemon=True)

    def start(self) -> str:
        self._dispatcher = _start(DISPATCHER, self._token, *self._settings.dispatcher_flags)
        self._address = self._dispatcher.address()
        tokens.remember(self._address, self._token)
        self._channel = Channel("Dispatcher", self._address, renews=True)
        self._thread.start()
        return self._address

    def describe(self) -> tuple[dict[str, list[str]], str]:
        """The cluster's jobs, and its token."""
        if self._failure is not None:
            raise self._failure
        if not self._thread.is_alive():
            return {}, self._token
        workers = [member.address for member in self._members if member.address and not member.draining]
        return {DISPATCHER: [self._address], WORKER: workers}, self._token

    def stop(self) -> None:
        self._stopped.set()
        self._channel.close()
        self._thread.join()
        for member in self._members:
            self._ray.kill(member.actor)
        _stop([self._dispatcher], os.getpid())

    def _run(self) -> None:
        """This thread is all that replaces servers. If it fails, `describe` raises the cause in the loaders."""
        try:
            while not self._stopped.is_set():
                self._tend()
                self._stopped.wait(_TICK_SECONDS)
        except restarts.ServerFailed as failure:
            self._failure = failure
        except Exception:
            sentence = "the head actor of the cluster on Ray has failed"
            self._failure = restarts.ServerFailed(last_error.with_last_error(sentence, traceback.format_exc()))
        if self._failure is not None:
            logger.error("%s", self._failure)

    def _tend(self) -> None:
        try:
            self._collect()
            self._resize(max(0, self._autoscaler.wanted - len(self._given_up)))
            self._revive_dispatcher()
            self._observe()
        except restarts.ServerFailed:
            raise
        except (DataServiceError, OSError, self._ray.exceptions.RayError) as error:
            if not self._stopped.is_set():
                logger.warning("cannot tend the cluster: %s", error)
            self._stopped.wait(_RETRY_SECONDS)

    def _revive_dispatcher(self) -> None:
        if (status := self._dispatcher.process.poll()) is not None:
            if not self._dispatcher_restarts.note_end(status):
                raise restarts.given_up("the dispatcher on Ray", self._dispatcher.describe_end())
            logger.warning("the dispatcher ended with status %d. Starting it again", status)
            self._dispatcher.parent_pipe.close()
            port = f"--port={split_address(self._address)[1]}"
            self._dispatcher = _start(DISPATCHER, self._token, *self._settings.dispatcher_flags, port)
            with contextlib.suppress(DataServiceError):  # it has ended again, which the next call counts
                self._dispatcher.address()

    def _observe(self) -> None:
        try:
            overview = self._channel.call("GetOverview", pb.GetOverviewRequest(), pb.Overview, _CALL_SECONDS)
        except Unavailable:  # the dispatcher has just ended or started
            return
        if self._given_up and not self._members and not self._vacancies and not overview.workers:
            raise self._given_up[-1]
        self._note_progress(overview)
        if self._settings.fewest < self._settings.most:
            self._inform_autoscaler(overview)

    def _note_progress(self, overview: pb.Overview) -> None:
        before = self._elements
        self._elements = {job.job_id: job.usage.elements for job in overview.jobs}
        if any(count > before.get(job_id, count) for job_id, count in self._elements.items()):
            for counter in (self._dispatcher_restarts, *self._vacancies, *(one.restarts for one in self._members)):
                counter.note_progress()

    def _inform_autoscaler(self, overview: pb.Overview) -> None:
        jobs = {
            job.job_id: (job.usage.waited_seconds, job.usage.running_seconds, job.busy_seconds) for job in overview.jobs
        }
        draining = {member.address: member.draining for member in self._members}
        serving = [worker.info for worker in overview.workers if not draining.get(worker.info.address)]
        foreign = sum(info.address not in draining for info in serving)
        self._autoscaler.observe(Reading(jobs, {info.worker_id: info.executors for info in serving}, foreign))

    def _collect(self) -> None:
        """Notes the workers that have joined, and forgets those that have ended."""
        members = {member.outcome: member for member in self._members}
        if members:
            for outcome in self._ray.wait(list(members), num_returns=len(members), timeout=0)[0]:
                member = members[outcome]
                try:
                    result = self._ray.get(outcome)
                except self._ray.exceptions.RayError as error:
                    # A worker that has joined fails this call only when its actor or its node is killed.
                    status = 1 if member.address is None else -signal.SIGKILL
                    self._replace(member, status, f"failed: {getattr(error, 'cause', None) or error}")
                    continue
                if member.address is None:
                    member.outcome = member.actor.wait.remote()
                    member.address = result
                else:
                    self._replace(member, *result)

    def _forget(self, member: _Member) -> None:
        self._members = [other for other in self._members if other is not member]
        self._ray.kill(member.actor)

    def _replace(self, member: _Member, status: int, description: str) -> None:
        """Leaves a vacancy for `_resize` to fill, unless the worker was told to leave or cannot stay up."""
        self._forget(member)
        if member.draining:
            return
        if not member.restarts.note_end(status):
            self._given_up.append(restarts.given_up("a worker on Ray", description))
            logger.error("%s", self._given_up[-1])
            return
        self._vacancies.append(member.restarts)
        if member.address is None:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            logger.warning("a worker did not start, and is tried again in %g s: it %s", _RETRY_SECONDS, description)
        else:
            logger.warning("the worker at %s is lost, and is replaced: it %s", member.address, description)

    def _resize(self, wanted: int) -> None:
        now = time.monotonic()
        executors = self._settings.executors
        active = sorted((one for one in self._members if not one.draining), key=lambda one: one.address is None)
        for member in active[wanted:]:
            if member.address is None:
                self._forget(member)
            else:
                member.draining = True
                member.actor.drain.remote()
        del self._vacancies[max(0, wanted - len(active)) :]
        for _ in range(wanted - len(active) if now >= self._retry_at else 0):
            options = {"num_cpus": executors, "scheduling_strategy": "SPREAD", **self._settings.worker_options}
            worker_class = self._worker_class.options(**options, max_concurrency=2)  # drain runs beside wait
            actor = worker_class.remote(self._token, self._address, executors)
            counter = self._vacancies.pop() if self._vacancies else restarts.Restarts(time.monotonic)
            self._members.append(_Member(actor, actor.join.remote(), counter))
        starting = sum(member.address is None for member in active[:wanted])
        if starting and now >= self._report_at:
            logger.warning("%d of %d workers have not started. Each needs %d free CPUs", starting, wanted, executors)
        if not starting or now >= self._report_at:
            self._report_at = now + _REPORT_SECONDS
