"""Keeps a loader's job alive on the dispatcher, and its connections in step with the job's tasks."""

import contextlib
import dataclasses
import logging
import math
import os
import queue
import threading
import time
from typing import Any

from dataservice import linux
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.client.ranks import RankWatch
from dataservice.client.read.core.job_client import JobClient, Member
from dataservice.client.read.links import Links
from dataservice.client.read.meter import Meter, describe_error
from dataservice.client.read.undelivered import UndeliveredClaims
from dataservice.client.services import ServiceAddress, Trouble
from dataservice.dataset.plan.plan import Plan
from dataservice.errors import (
    Cancelled,
    DataLoss,
    DataServiceError,
    DeadlineExceeded,
    FailedPrecondition,
    Internal,
    NotFound,
    Unavailable,
)
from dataservice.rpc import sealing
from dataservice.rpc.channel import TRIES, Channel
from dataservice.rpc.modes import COPY_BITS, is_claimed
from dataservice.rpc.registration import fetch_secrets, register
from dataservice.wait_reports import WaitReports, time_stood_still
from dataservice.wire.bottleneck import work_since
from dataservice.wire.definition import PackedDataset
from dataservice.wire.secret_parts import without_secrets
from dataservice.wire.text import shortened

logger = logging.getLogger("dataservice")

LAST_REPORT_SECONDS = 0.15
"""Within this time, workers report an epoch that has ended."""

_FIRST_TRY_SECONDS = 2.0
_POLL_SECONDS = 1.0
_PAUSED_POLL_SECONDS = 3.0
_CALL_SECONDS = 5.0
_RETRY_SECONDS = 0.1
_CLOSE_SECONDS = 0.3
_HAND_BACK_SECONDS = 5.0
_RESTORE_SECONDS = 60.0  # for a worker, or the user, to register a lost dataset again
_SHORTEST_OUTAGE_SECONDS = 1.0
_SUSPENDED_CPU_SHARE = 0.1  # a program that has used more of a processor was running, with the GIL held
_MAX_ERROR_TEXT = 2000

_OUTAGE = "the dispatcher's outage"
_SUSPENSION = "the program was suspended"


class Job:
    """`dataset` is the id of a registered one, or a packed one to register, with its plan."""

    def __init__(
        self,
        service_address: ServiceAddress,
        dataset: str | PackedDataset,
        plan: Plan | None,
        creation: pb.GetOrCreateJobRequest,
        transport: str,
        compression: str | None,
        ranks: RankWatch | None,
        meter: Meter,
    ) -> None:
        self.links = Links(Channel("Dispatcher", service_address.address, renews=True), transport, compression)
        self.client = JobClient()
        self.plan = plan
        self.ranks = ranks
        self.meter = meter
        self.process = os.getpid()
        self._dataset = dataset
        self._creation = creation
        self._service = service_address
        self._machine = linux.machine()
        self._work_before = self._work = pb.JobOverview()
        self._lost_at: float | None = None
        """Since when a dispatcher that once had the job has not known it."""
        self._secrets = dataset.secrets if isinstance(dataset, PackedDataset) else None
        """Kept for a dispatcher that restarts. Those of a registered dataset are None until they are fetched."""
        self._secrets_sent_to = 0
        """The incarnation of the dispatcher that is known to have them."""
        self.undelivered: set[UndeliveredClaims] = set()
        """Those of the open epochs, where the client claims splits."""
        self._version = 0
        self._progress: tuple[int, float] | None = None
        """What was last reported. A loop that neither takes nor waits has paused."""
        self._unreachable: Trouble | None = None
        self._staffed_at = time.monotonic()
        self._events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._closing = False
        self._must_hurry = threading.Event()
        self._failures = 0
        self._is_cancelled = False
        self._running_since = -math.inf
        """When this thread could last run again, after the program was suspended. No earlier trouble counts."""
        self._suspended_seconds = 0.0
        """For how long the program was suspended, until the dispatcher has answered again."""
        self._interruption = ""
        """What has spoiled the measurements, until frames come again."""
        self._bytes_at_return: int | None = None
        """What the loop had received when the dispatcher answered again."""
        self._last_usage: pb.Usage | None = None
        """The loop's when it left this job. It may go on in another."""
        self._last_error = ""
        """The error that it left with. It may hold secrets."""
        self._error_texts = "", ""
        """The latest error, and its form without secrets."""
        self._thread = threading.Thread(target=self._run, name="dataservice-job", daemon=True)

    @property
    def _channel(self) -> Channel:
        return self.links.dispatcher

    def start(self, timeout: float | None) -> None:
        """Creates the job now if the dispatcher is up, so that a wrong request fails here. Else it keeps trying."""
        began = time.monotonic()
        try:
            self._create(min(timeout or _FIRST_TRY_SECONDS, _FIRST_TRY_SECONDS))
        except (Unavailable, DeadlineExceeded, DataLoss, Internal) as error:
            self._unreachable = Trouble(began, str(error))
        except BaseException:
            self._channel.close()
            raise
        self._thread.start()

    @property
    def trouble(self) -> Trouble | None:
        trouble = self._find_trouble()
        return trouble and trouble._replace(since=max(trouble.since, self._running_since))

    def _find_trouble(self) -> Trouble | None:
        if self._unreachable is not None:
            return self._unreachable
        if not self.links.by_task:
            address = self._channel.address
            advice = f"Start one: python -m dataservice.worker --dispatcher {address}"
            where = ' on this machine, as target_workers="local" demands' if self._creation.only_machine else ""
            return Trouble(self._staffed_at, f"the dispatcher at {address} has no workers{where}. {advice}")
        troubles = [trouble for link in self.links.by_task.values() if (trouble := link.trouble)]
        return Trouble(troubles[0][0], str(troubles[0][1]), is_of_worker=True) if troubles else None

    def _create(self, timeout: float) -> None:
        dataset_id = self._dataset if isinstance(self._dataset, str) else self._register(self._dataset, timeout)
        try:
            if self.plan is None or self._secrets is None:
                request = pb.GetDatasetDefRequest(dataset_id=dataset_id)
                definition = self._channel.call("GetDatasetDef", request, types_pb2.DatasetDef, timeout)
                self.plan = Plan.from_outline(definition.outline)
                self._secrets = fetch_secrets(self._channel, dataset_id, definition, timeout)
            self._creation.dataset_id = dataset_id
            if isinstance(self._dataset, str):
                self._send_secrets(timeout)
            client_id = self._channel.call(
                "GetOrCreateJob", self._creation, pb.GetOrCreateJobResponse, timeout
            ).job_client_id
        except NotFound as error:
            if isinstance(self._dataset, PackedDataset):  # it went with another loader's job
                raise Unavailable(str(error)) from None
            if self._lost_at is None:
                raise
            text = f"{error}, since it has restarted without --work-dir. Register the dataset again"
            raise (Unavailable if time.monotonic() - self._lost_at < _RESTORE_SECONDS else NotFound)(text) from None
        self.client.id = client_id
        self._version = 0
        self._staffed_at = time.monotonic()
        if self._creation.HasField("job_key"):
            self._work_before = self._overview(timeout) or self._work_before
        if is_claimed(self._creation) and self.client.member is None:
            self.client.member = Member((self.plan.options.epoch or 0) << COPY_BITS)
        self._hear(self._channel.call("GetTasks", self._request(0), pb.GetTasksResponse, timeout))

    def _register(self, dataset: PackedDataset, timeout: float) -> str:
        sealed = dataclasses.replace(dataset, secrets=self._as_sent(dataset.secrets))
        return register(self._channel, sealed, True, timeout)

    def _as_sent(self, secrets: types_pb2.Secrets) -> types_pb2.Secrets:
        return secrets if self._service.token is None else sealing.sealed_secrets(secrets, self._service.token)

    def _send_secrets(self, timeout: float) -> None:
        if self._secrets is not None and self._secrets.id:
            request = pb.PutSecretsRequest(dataset_id=self._creation.dataset_id, secrets=self._as_sent(self._secrets))
            self._channel.call("PutSecrets", request, pb.Empty, timeout)

    def _overview(self, timeout: float) -> pb.JobOverview | None:
        request = pb.GetOverviewRequest(job_client_id=self.client.id)
        with contextlib.suppress(DataServiceError):
            return self._channel.call("GetOverview", request, pb.Overview, timeout).jobs[0] if self.client.id else None
        return None

    def work(self) -> pb.JobOverview:
        """What the workers have done since this client joined or was interrupted, as far as it has heard."""
        if not self.has_ended and (latest := self._overview(_CLOSE_SECONDS)) is not None:
            self._work = work_since(self._work_before, latest)
        return self._work

    def _run(self) -> None:
        reports = None
        reports_began = 0.0
        try:
            while not self._closing:
                self._step()
                self.links.close_silent_connections()
                trouble = self.trouble
                now = time.monotonic()
                if trouble is None or (not self._closing and self._has_found_other_service(trouble)):
                    reports = None
                    continue
                began, cause, _ = trouble
                if reports is None or reports_began < self._running_since:
                    reports = WaitReports(began)
                    reports_began = began
                if reports.is_due(now):
                    logger.warning("waiting for %.0f s: %s", now - began, cause)
        except Exception as error:
            if self._last_usage is None:
                self._last_usage = self.meter.usage()
                self._last_error = describe_error(error)
            self.links.fail(error if isinstance(error, DataServiceError) else Internal(repr(error)))
        finally:
            self._finish()

    def _has_found_other_service(self, trouble: Trouble) -> bool:
        if self._service.tend is not None:
            self._move_to(self._service.tend())
        other = self._service.replacement(trouble) if self._service.replacement else None
        if other is None:
            return False
        self._service = other
        self._move_to(other.address)
        self.links.update([])
        self._unreachable = None
        return True

    def _move_to(self, address: object) -> None:
        if isinstance(address, str) and address != self._channel.address:
            self._channel.close()
            self.links.dispatcher = Channel("Dispatcher", address, renews=True)
            self.client.id = 0

    def _step(self) -> None:
        began = time.monotonic()
        incarnation = self.links.incarnation
        try:
            if not self.client.id:
                self._create(_CALL_SECONDS)
            self._poll()
            if self.client.id and not self._closing and self._secrets_sent_to != self.links.incarnation:
                self._send_secrets(_CALL_SECONDS)
                self._secrets_sent_to = self.links.incarnation
            if incarnation not in (0, self.links.incarnation):
                self._interrupt(_OUTAGE)
            if self.client.id and not self._closing:
                self._measure_again()
            self._unreachable = None
            self._failures = 0
        except DataServiceError as error:
            if self._running_since > began and isinstance(error, (Unavailable, DeadlineExceeded)):
                return  # the call ran out of time while this program stood still
            if not isinstance(error, (Unavailable, DeadlineExceeded)):
                self._failures += 1
            if self._failures >= TRIES or self._closing:
                raise
            self._unreachable = Trouble(self._unreachable.since if self._unreachable else began, str(error))
            if time.monotonic() - max(self._unreachable.since, self._running_since) > _SHORTEST_OUTAGE_SECONDS:
                self.meter.outage = str(error)
                if incarnation:  # else the loop has yet to start
                    self._interrupt(_OUTAGE)
            with contextlib.suppress(queue.Empty):
                self._next_event(_RETRY_SECONDS)

    def _interrupt(self, name: str) -> None:
        self._interruption = name
        self._bytes_at_return = None

    def _measure_again(self) -> None:
        """The executors were idle in an interruption, whatever the pipeline costs, and may have had to start again.

        So the measurements begin again when the dispatcher answers, and once more when frames have come.
        """
        is_due = self._interruption and self._bytes_at_return != self.meter.bytes
        if is_due and (overview := self._overview(_CALL_SECONDS)) is not None:
            self._work_before = overview
            self._work = work_since(overview, overview)
            self.meter.note_interruption(self._interruption)
            if self._bytes_at_return is None:
                self._bytes_at_return = self.meter.bytes
            else:
                self._interrupt("")
        self.meter.outage = ""
        self._suspended_seconds = 0.0

    def _next_event(self, seconds: float) -> Any:
        """Raises queue.Empty after `seconds`. It notices if the program has stood still meanwhile."""
        began = time.monotonic()
        cpu_before = time.process_time()
        try:
            return self._events.get(timeout=seconds)
        finally:
            slept = time.monotonic() - began
            if time_stood_still(seconds, slept):
                self._running_since = time.monotonic()
                if time.process_time() - cpu_before < _SUSPENDED_CPU_SHARE * slept:
                    self._suspended_seconds = slept
                    self._interrupt(_SUSPENSION)
                    self.meter.note_interruption(_SUSPENSION)  # the loop may ask before the dispatcher has answered

    def _await_event(self) -> Any:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._next_event(_POLL_SECONDS)

    def _usage(self) -> pb.Usage:
        usage = self._last_usage or self.meter.usage()
        error = self.meter.error if self._last_usage is None else self._last_error
        if error != self._error_texts[0]:
            safe = without_secrets(error, self._secrets or types_pb2.Secrets())
            self._error_texts = error, shortened(safe, _MAX_ERROR_TEXT)
        usage.error = self._error_texts[1]
        return usage

    def _request(self, wait: float) -> pb.GetTasksRequest:
        return pb.GetTasksRequest(
            job_client_id=self.client.id,
            known_version=self._version,
            wait_seconds=wait,
            may_merge=self.client.may_merge,
            usage=self._usage(),
            machine=self._machine,
            consumer=self.ranks.consumer if self.ranks else None,
            check_in=self.client.member.check_in() if self.client.member else None,
        )

    def _poll(self) -> None:
        deadline = min(_CALL_SECONDS, max(self.links.timeout, 2 * _POLL_SECONDS))
        request = self._request(_POLL_SECONDS)
        progress = request.usage.elements, request.usage.waited_seconds
        if progress == self._progress and not (self.ranks or self.client.member or self.trouble):
            request.wait_seconds = _PAUSED_POLL_SECONDS
        self._progress = progress
        self._channel.begin("GetTasks", request, pb.GetTasksResponse, deadline, self._events.put)
        while isinstance(answer := self._await_event(), threading.Event):
            self._send_handed_back()
            answer.set()
        if self.links.by_task:
            self._staffed_at = time.monotonic()
        if isinstance(answer, NotFound):  # the dispatcher has restarted, or this process was paused for long
            self._lost_at = time.monotonic()
            self.client.id = 0
            self._interrupt(_SUSPENSION if self._suspended_seconds else _OUTAGE)
            if self._suspended_seconds:
                logger.warning(
                    "this program was suspended for %.0f s, and its job has ended meanwhile. Starting it again",
                    self._suspended_seconds,
                )
        elif isinstance(answer, DataServiceError):
            self._version = 0  # so that a dispatcher that is back answers at once
            raise answer
        elif answer is not None:
            if self.client.member is not None:
                self.client.member.confirm(request.check_in)
            self._hear(answer)

    def hand_back(self, claims: UndeliveredClaims) -> None:
        """Gives the other clients what this one has claimed and not delivered. Safe in a finalizer.

        It returns once the dispatcher knows. While that is out of reach, the job's thread keeps trying.
        """
        member = self.client.member
        if member is None or os.getpid() != self.process:
            return
        member.hand_back(claims.release())
        self.undelivered.discard(claims)
        can_wait = not self._closing and self._unreachable is None and threading.current_thread() is not self._thread
        if member.handed_back and can_wait:
            self._events.put(sent := threading.Event())
            sent.wait(_HAND_BACK_SECONDS)

    def _send_handed_back(self) -> None:
        member = self.client.member
        if member is not None and member.handed_back and self.client.id:
            request = self._request(0)
            with contextlib.suppress(DataServiceError):
                member.learn(
                    self._channel.call("GetTasks", request, pb.GetTasksResponse, _HAND_BACK_SECONDS).claim_table
                )
                member.confirm(request.check_in)

    def _hand_back_all(self, member: Member) -> None:
        for claims in list(self.undelivered):
            member.hand_back(claims.release(self._cancellation) if self._is_cancelled else claims.release())
        if member.handed_back and not self.client.id and not self._is_cancelled:
            with contextlib.suppress(DataServiceError):  # the dispatcher has restarted, and may be back by now
                self._create(_CLOSE_SECONDS)
        self._send_handed_back()
        if member.handed_back and not self._is_cancelled:
            logger.error(
                "the dispatcher at %s cannot be reached, so the job's other clients do not get the splits that this "
                "one had claimed and not read",
                self._channel.address,
            )

    @property
    def _cancellation(self) -> str:
        return f"the job was cancelled on the dispatcher at {self._channel.address}"

    def _hear(self, answer: pb.GetTasksResponse) -> None:
        if answer.cancelled:
            self._closing = True
            self.client.id = 0
            self._is_cancelled = True
            raise Cancelled(self._cancellation)
        self.links.timeout = answer.timeout_seconds
        self.client.may_merge = answer.may_merge
        self.links.note_incarnation(answer.incarnation)
        if self.client.member is not None:
            self.client.member.learn(answer.claim_table)
        if self.ranks is not None:
            try:
                self.ranks.observe(answer.consumers)
            except FailedPrecondition:
                self._closing = True  # so that it is not taken for a passing fault
                raise
        if answer.version != self._version:
            self._version = answer.version
            self.links.update(list(answer.tasks))

    def _finish(self) -> None:
        if self.client.member is not None:
            self._hand_back_all(self.client.member)
        self.links.close(_CLOSE_SECONDS)
        if self.client.id:
            if self._unreachable is None and self.meter.bytes:
                self._must_hurry.wait(LAST_REPORT_SECONDS)
                self.work()  # for stats() after close()
            with contextlib.suppress(DataServiceError):
                request = pb.ReleaseJobClientRequest(job_client_id=self.client.id, usage=self._usage())
                self._channel.call("ReleaseJobClient", request, pb.Empty, _CLOSE_SECONDS)
        self._channel.close()
        self._dataset = ""
        self._service = ServiceAddress(self._service.address)

    @property
    def has_ended(self) -> bool:
        return self._closing and not self._thread.is_alive()

    def close(self, awaits_last_report: bool = False) -> None:
        """Safe in a finalizer. The job's thread does the work."""
        if self._last_usage is None:
            self._last_error = self.meter.error
            self._last_usage = self.meter.usage()
        self._closing = True
        if not awaits_last_report:
            self._must_hurry.set()
        self.links.fail(Cancelled("the loader was closed"))
        self._events.put(None)

    def join(self) -> None:
        """A finalizer may run in one of the job's own threads, which must not wait for themselves."""
        caller = threading.current_thread()
        if self._thread.is_alive() and caller is not self._thread and not self.links.is_receiving_thread(caller):
            member = self.client.member
            hands_back = self.undelivered or (member is not None and member.handed_back)
            self._thread.join(2 * _CLOSE_SECONDS + (_HAND_BACK_SECONDS if hands_back else 0))
            if self._thread.is_alive():  # in a call to a dispatcher that does not answer
                self._channel.close()
