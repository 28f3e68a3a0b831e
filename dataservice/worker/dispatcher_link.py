"""A worker's calls to its dispatcher: heartbeats, leases and progress. It also ticks the core."""

import contextlib
import functools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from dataservice import last_error
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.errors import Cancelled, DataServiceError, DeadlineExceeded, Internal, Unauthenticated, Unavailable
from dataservice.rpc.channel import TRIES, Channel
from dataservice.wait_reports import WaitReports
from dataservice.wire.blobs import BlobFile
from dataservice.worker.core.commands import CallGetSplit
from dataservice.worker.core.task import TaskDescription
from dataservice.worker.gpus import Gpus
from dataservice.worker.outbox import Outbox
from dataservice.worker.shell import CoreShell
from dataservice.worker.task_files import TaskFiles
from dataservice.worker.task_loader import CALL_SECONDS, TaskLoader
from dataservice.worker.thread_group import ThreadGroup

logger = logging.getLogger("dataservice.worker")

_HEARTBEAT_SECONDS = 2.0
_RETRY_SECONDS = 0.1
_GOODBYE_SECONDS = 0.5
_TICK_SECONDS = 0.1
_RESTING_TICK_SECONDS = 1.0


@dataclass(eq=False)
class _GivenTask:
    """A task that the dispatcher has given this worker. It is loading until it has a dataset or a failure."""

    definition: pb.TaskDef
    dataset: tuple[TaskDescription, list[BlobFile]] | None = None
    failure: DataServiceError | None = None

    @property
    def is_loading(self) -> bool:
        return self.dataset is None and self.failure is None


class DispatcherLink:
    """Where a block needs both locks, it takes the core's first."""

    def __init__(self, channel: Channel, info: pb.WorkerInfo, shell: CoreShell, gpus: Gpus) -> None:
        self._channel = channel
        self._info = info
        self._shell = shell
        self._core = shell.core
        self._gpus = gpus
        self._stopped = threading.Event()
        self._has_work = threading.Event()
        self._loader = TaskLoader(channel, self._stopped)
        self._tasks: dict[int, _GivenTask] = {}
        self._tasks_changed = threading.Condition()
        self._calls = Outbox("lease-calls")
        self._threads = ThreadGroup()
        self._timeout = CALL_SECONDS
        self._report_seconds = 1.0
        self._incarnation = 0
        self.told_to_leave = False
        self.refusal: Unauthenticated | None = None
        """Why the heartbeats have ended for good."""

    @property
    def _deadline(self) -> float:
        """For a call that waits at the dispatcher, which it does for a third of the timeout at most."""
        return max(self._timeout, _HEARTBEAT_SECONDS)

    def start(self, on_first_try: Callable[[], None]) -> None:
        self._threads.start("heartbeat", functools.partial(self._beat_until_stopped, on_first_try))
        self._threads.start("tick", self._tick_until_stopped)

    def fall_silent(self) -> None:
        """Reports no more progress."""
        self._stopped.set()

    def report_drained(self) -> None:
        """Before `stop`. Without this, the dispatcher takes the worker for lost."""
        request = pb.WorkerUpdateRequest(drained_worker_id=self._info.worker_id)
        with contextlib.suppress(DataServiceError):
            self._channel.call("WorkerUpdate", request, pb.Empty, _GOODBYE_SECONDS)

    def stop(self) -> None:
        """The dispatcher sees the heartbeat end, and drops the worker at once."""
        self._stopped.set()
        self.note_work()
        self._channel.close()
        with self._tasks_changed:
            self._tasks.clear()
            self._tasks_changed.notify_all()
        self._calls.close()
        self._threads.join()

    def _call_and_forget(self, name: str, request: Any) -> None:
        with contextlib.suppress(Cancelled):
            self._channel.begin(name, request, pb.Empty, CALL_SECONDS, lambda _: None)

    # Heartbeats

    def _beat_until_stopped(self, on_first_try: Callable[[], None]) -> None:
        try:
            self._beat(0, timeout=2.0)
        except Unauthenticated as error:
            self.refusal = error
            return
        except DataServiceError:
            pass
        on_first_try()
        reports = WaitReports()
        while not self._stopped.is_set():
            try:
                self._beat(max(_HEARTBEAT_SECONDS, min(self._timeout / 3, 2 * _HEARTBEAT_SECONDS)))
                reports.reset()
            except Unauthenticated as error:
                self.refusal = error
                return
            except DataServiceError as error:
                if reports.is_due(time.monotonic()) and not self._stopped.is_set():
                    logger.warning("%s. Still trying", error)
                self._stopped.wait(_RETRY_SECONDS)

    def _beat(self, wait: float, timeout: float | None = None) -> None:
        with self._core as supervisor, self._tasks_changed:
            load = supervisor.load()
            load.draining |= self.told_to_leave
            load.gpus.extend(self._gpus.uses(supervisor.granted_gpus()))
            request = pb.WorkerHeartbeatRequest(
                worker=self._info,
                current_tasks=self._tasks,
                wait_seconds=wait,
                load=load,
                crashes=supervisor.unconfirmed_crashes(),
                incarnation=self._incarnation,
            )
        news = self._channel.call("WorkerHeartbeat", request, pb.WorkerHeartbeatResponse, timeout or self._deadline)
        self._timeout = news.timeout_seconds or self._timeout
        self._report_seconds = news.report_seconds or self._report_seconds
        if news.leave:
            self.told_to_leave = True
        with self._core as supervisor, self._tasks_changed:
            if self._stopped.is_set():
                return
            if request.crashes:
                supervisor.confirm_crashes(request.crashes[-1].number)
            has_restarted = self._incarnation != news.incarnation
            self._incarnation = news.incarnation
            tasks_before = list(self._tasks.values())
            for task_id in news.tasks_to_delete:
                self._tasks.pop(task_id, None)
                supervisor.delete_task(task_id)
            new_tasks = [_GivenTask(task) for task in news.new_tasks if task.task_id not in self._tasks]
            self._tasks.update((task.definition.task_id, task) for task in new_tasks)
            self._tasks_changed.notify_all()
        if has_restarted:
            self._help_restarted_dispatcher(tasks_before, set(news.tasks_to_delete))
        for task in new_tasks:
            self._threads.start("load-task", functools.partial(self._load, task))

    def _help_restarted_dispatcher(self, tasks: list[_GivenTask], lost: set[int]) -> None:
        """It has no secrets, and without a journal no datasets. A loader returns secrets too, so one try is enough."""
        for task in {task.definition.dataset_id: task for task in tasks if task.dataset}.values():
            assert task.dataset is not None
            description, blobs = task.dataset
            if description.secrets.id:
                request = pb.PutSecretsRequest(dataset_id=task.definition.dataset_id, secrets=description.secrets)
                self._call_and_forget("PutSecrets", request)
            if task.definition.task_id in lost and task.definition.registered:
                self._threads.start(
                    "restore-dataset", functools.partial(self._loader.register_again, description, blobs)
                )

    # Tasks

    def await_task(self, task_id: int, seconds: float) -> bool:
        """False while its dataset is still being fetched. A reader may know of a task before the worker does."""
        if task_id not in self._tasks:
            try:
                self._beat(0)
            except DataServiceError as error:
                raise Unavailable(str(error)) from None
        with self._tasks_changed:
            task = self._tasks.get(task_id)
            if task is None:
                return True
            is_settled = self._tasks_changed.wait_for(lambda: not (task.is_loading and self._is_given(task)), seconds)
        if task.failure is not None:
            raise type(task.failure)(f"the worker at {self._info.address} could not fetch the dataset: {task.failure}")
        return is_settled

    def _is_given(self, task: _GivenTask) -> bool:
        return self._tasks.get(task.definition.task_id) is task

    def _load(self, task: _GivenTask) -> None:
        failures = 0
        while self._is_given(task):
            try:
                description, files = self._loader.load(task.definition, self._timeout)
            except (Unavailable, DeadlineExceeded):
                self._stopped.wait(_RETRY_SECONDS)
            except (DataServiceError, OSError) as error:
                failures += 1
                if failures == TRIES:
                    self._note_failure(task, error if isinstance(error, DataServiceError) else Internal(repr(error)))
                    return
            else:
                self._add(task, description, files)
                return

    def _note_failure(self, task: _GivenTask, failure: DataServiceError) -> None:
        with self._tasks_changed:
            task.failure = failure
            self._tasks_changed.notify_all()

    def _add(self, task: _GivenTask, description: TaskDescription, files: TaskFiles) -> None:
        file = self._shell.add_files(files)
        with self._core as supervisor, self._tasks_changed:
            if self._is_given(task):
                supervisor.add_task(description, file)
                task.dataset = description, files.blobs
                self._tasks_changed.notify_all()
                return
        self._shell.close_files(file)

    # Leases and progress

    def get_split(self, command: CallGetSplit) -> None:
        def done(answer: pb.GetSplitResponse | DataServiceError) -> None:
            with last_error.failing_on_errors(), self._core as supervisor:
                supervisor.leased(command.call, answer)

        def call() -> None:
            with contextlib.suppress(Cancelled):
                self._channel.begin("GetSplit", command.request, pb.GetSplitResponse, self._deadline, done)

        self._calls.put(call)
        self.note_work()

    def note_work(self) -> None:
        """Ends a rest between ticks."""
        if not self._has_work.is_set():
            self._has_work.set()

    def _tick_until_stopped(self) -> None:
        report_at = 0.0
        is_resting = False
        while not self._stopped.is_set():
            if is_resting:
                self._has_work.wait(_RESTING_TICK_SECONDS)
            else:
                self._stopped.wait(_TICK_SECONDS)
            self._shell.starters.stop_idle()
            self._shell.guard_memory()
            samples = self._shell.current_samples()
            with self._core as supervisor:
                if self._stopped.is_set():
                    return
                supervisor.tick(samples)
                is_resting = not self._has_work.is_set() and supervisor.is_at_rest
                self._has_work.clear()
                if time.monotonic() < report_at and not supervisor.has_ended_sessions_to_report:
                    continue
                request = supervisor.take_progress()
            if request.tasks:
                report_at = time.monotonic() + self._report_seconds
                self._call_and_forget("WorkerUpdate", request)
