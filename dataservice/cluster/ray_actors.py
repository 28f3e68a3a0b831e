"""The Ray actors of a cluster. Each holds the lifeline of one server process, which therefore ends with it."""

import dataclasses
import logging
import os
import threading
import time
from typing import Any

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.cluster.autoscaler import Autoscaler, Reading
from dataservice.cluster.local import _launch, _Server, _stop
from dataservice.cluster.ray_resolver import import_ray
from dataservice.cluster.resolver import DISPATCHER, WORKER
from dataservice.errors import DataServiceError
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
        self._server = _start(WORKER, token, f"--executors={executors}")
        self._server.lifeline.sendall(f"{dispatcher}\n".encode())

    def join(self) -> str:
        """Returns the worker's address once the dispatcher knows it."""
        return self._server.address()

    def wait(self) -> int:
        return self._server.process.wait()

    def drain(self) -> None:
        self._server.process.terminate()


@dataclasses.dataclass(eq=False)
class _Member:
    actor: Any
    outcome: Any
    """Of `join`, and then of `wait`."""
    address: str | None = None
    draining: bool = False


class HeadActor:
    """Runs the dispatcher, and keeps as many workers as the autoscaler wants. It owns them, so they end with it."""

    def __init__(self, token: str, settings: Settings) -> None:
        self._ray, self._token, self._settings = import_ray(), token, settings
        self._worker_class = self._ray.remote(WorkerActor)
        self._members: list[_Member] = []
        self._autoscaler = Autoscaler(settings.fewest, settings.most, settings.window, time.monotonic)
        self._retry_at = self._report_at = 0.0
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
        while not self._stopped.is_set():
            try:
                self._collect()
                self._resize(self._autoscaler.wanted)
                self._revive_dispatcher()
                self._observe()
            except Exception as error:  # this thread is all that replaces workers
                if not self._stopped.is_set():
                    logger.warning(
                        "cannot tend the cluster: %s", error, exc_info=not isinstance(error, DataServiceError)
                    )
                self._stopped.wait(_RETRY_SECONDS)
            self._stopped.wait(_TICK_SECONDS)

    def _revive_dispatcher(self) -> None:
        if (status := self._dispatcher.process.poll()) is not None:
            logger.warning("the dispatcher ended with status %d. Starting it again", status)
            self._dispatcher.lifeline.close()
            port = f"--port={split_address(self._address)[1]}"
            self._dispatcher = _start(DISPATCHER, self._token, *self._settings.dispatcher_flags, port)
            self._dispatcher.address()

    def _observe(self) -> None:
        if self._settings.fewest == self._settings.most:
            return
        overview = self._channel.call("GetOverview", pb.GetOverviewRequest(), pb.Overview, _CALL_SECONDS, wait=True)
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
        for outcome in self._ray.wait(list(members), num_returns=len(members), timeout=0)[0] if members else ():
            member = members[outcome]
            try:
                result = self._ray.get(outcome)
            except self._ray.exceptions.RayError as error:
                self._forget(member, str(error))
                continue
            if member.address is None:
                member.address, member.outcome = result, member.actor.wait.remote()
            else:
                self._forget(member, f"it ended with status {result}")

    def _forget(self, member: _Member, reason: str | None = None) -> None:
        self._members = [other for other in self._members if other is not member]
        self._ray.kill(member.actor)
        if reason is None or member.draining:
            return
        if member.address is None:
            self._retry_at = time.monotonic() + _RETRY_SECONDS
            logger.warning("a worker did not start, and is tried again in %g s: %s", _RETRY_SECONDS, reason)
        else:
            logger.warning("the worker at %s is lost, and is replaced: %s", member.address, reason)

    def _resize(self, wanted: int) -> None:
        now, executors = time.monotonic(), self._settings.executors
        active = sorted((one for one in self._members if not one.draining), key=lambda one: one.address is None)
        for member in active[wanted:]:
            if member.address is None:
                self._forget(member)
            else:
                member.draining = True
                member.actor.drain.remote()
        for _ in range(wanted - len(active) if now >= self._retry_at else 0):
            options = {"num_cpus": executors, "scheduling_strategy": "SPREAD", **self._settings.worker_options}
            worker_class = self._worker_class.options(**options, max_concurrency=2)  # drain runs beside wait
            actor = worker_class.remote(self._token, self._address, executors)
            self._members.append(_Member(actor, actor.join.remote()))
        starting = sum(member.address is None for member in active[:wanted])
        if starting and now >= self._report_at:
            logger.warning("%d of %d workers have not started. Each needs %d free CPUs", starting, wanted, executors)
        if not starting or now >= self._report_at:
            self._report_at = now + _REPORT_SECONDS
