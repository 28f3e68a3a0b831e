"""A worker's dealings with its dispatcher: heartbeats, the datasets of new tasks, leases and progress."""

import contextlib
import logging
import random
import threading
import time
import weakref
from collections.abc import Callable

from dataservice import last_error
from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.errors import Cancelled, DataServiceError, DeadlineExceeded, Internal, Unauthenticated, Unavailable
from dataservice.rpc.channel import TRIES, Channel
from dataservice.rpc.handshake import ClientAuth
from dataservice.rpc.registration import fetch_secrets, register
from dataservice.wait_reports import WaitReports
from dataservice.wire.blobs import BlobFile, BlobWriter, StoredBlob
from dataservice.wire.definition import PackedDataset
from dataservice.worker.outbox import Outbox
from dataservice.worker.session import Session
from dataservice.worker.supervisor import Supervisor
from dataservice.worker.task import Task

logger = logging.getLogger("dataservice.worker")

_HEARTBEAT_SECONDS = 2.0
_CALL_SECONDS = 20.0
_RETRY_SECONDS = 0.1
_RESTORE_SECONDS = 0.5
_RESTORE_TRIES = 20
_TICK_SECONDS = 0.1
_RESTING_TICK_SECONDS = 1.0


class Control:
    def __init__(
        self,
        dispatcher: str,
        client_auth: ClientAuth,
        info: pb.WorkerInfo,
        lock: threading.Lock,
        on_deleted: Callable[[int], None],
    ) -> None:
        self._channel, self._info, self._lock, self._on_deleted = (
            Channel("Dispatcher", dispatcher, renews=True, client_auth=client_auth),
            info,
            lock,
            on_deleted,
        )
        self._loaded = threading.Condition(lock)
        self._tasks: dict[int, DataServiceError | None] = {}
        """Every task that the dispatcher gave us, with the reason if its dataset could not be fetched."""
        self._blobs: weakref.WeakValueDictionary[str, BlobFile] = weakref.WeakValueDictionary()
        self._downloading = threading.Lock()
        self._calls, self._stopped = Outbox("lease-calls"), threading.Event()
        self._stirred = threading.Event()
        self._threads: list[threading.Thread] = []
        self._timeout, self._incarnation, self._report_seconds = _CALL_SECONDS, 0, 1.0
        self.told_to_leave = False
        self.refusal: Unauthenticated | None = None
        """Why the heartbeats have ended for good."""

    @property
    def _deadline(self) -> float:
        """For a call that waits at the dispatcher, which it does for a third of the timeout at most."""
        return max(self._timeout, _HEARTBEAT_SECONDS)

    def start(self, supervisor: Supervisor, on_first_try: Callable[[], None]) -> None:
        self._supervisor = supervisor
        self._threads = [
            threading.Thread(target=self._beat_forever, args=(on_first_try,), name="heartbeat", daemon=True),
            threading.Thread(target=self._tick_forever, name="tick", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def fall_silent(self) -> None:
        """Reports no more progress."""
        self._stopped.set()

    def stop(self) -> None:
        """The dispatcher sees the heartbeat end, and drops the worker at once."""
        self._stopped.set()
        self.stir()
        self._channel.close()
        with self._lock:
            self._tasks.clear()
            self._loaded.notify_all()
        self._calls.close()
        for thread in self._threads:
            thread.join()

    # Heartbeats

    def _beat_forever(self, on_first_try: Callable[[], None]) -> None:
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
        with self._lock:
            request = pb.WorkerHeartbeatRequest(worker=self._info, current_tasks=self._tasks, wait_seconds=wait)
            request.load.CopyFrom(self._supervisor.load())
            request.load.draining |= self.told_to_leave
        news = self._channel.call("WorkerHeartbeat", request, pb.WorkerHeartbeatResponse, timeout or self._deadline)
        with self._lock:
            self._timeout = news.timeout_seconds or self._timeout
            self._report_seconds = news.report_seconds or self._report_seconds
            self.told_to_leave |= news.leave
            if self._incarnation != news.incarnation:
                self._incarnation = news.incarnation
                self._restore([self._supervisor.tasks.get(task_id) for task_id in news.tasks_to_delete])
                self._return_secrets()
            for task_id in news.tasks_to_delete:
                self._tasks.pop(task_id, None)
                self._supervisor.delete_task(task_id)
                self._on_deleted(task_id)
            for task in news.new_tasks:
                if task.task_id not in self._tasks and not self._stopped.is_set():
                    self._tasks[task.task_id] = None
                    threading.Thread(target=self._load, args=(task,), name="load-task", daemon=True).start()
            self._loaded.notify_all()

    def await_task(self, task_id: int, seconds: float) -> bool:
        """Returns False while its dataset is still being fetched. A reader may know of a task before we do."""
        if task_id not in self._tasks:
            try:
                self._beat(0)
            except DataServiceError as error:
                raise Unavailable(str(error)) from None

        def settled() -> bool:
            return task_id in self._supervisor.tasks or self._tasks.get(task_id, True) is not None

        with self._lock:
            done = self._loaded.wait_for(settled, seconds)
            if (fault := self._tasks.get(task_id)) is not None:
                raise type(fault)(f"the worker at {self._info.address} could not fetch the dataset: {fault}")
            return done

    # Datasets

    def _load(self, definition: pb.TaskDef) -> None:
        failures = 0
        while definition.task_id in self._tasks:
            failure: DataServiceError | None = None
            try:
                request = pb.GetDatasetDefRequest(dataset_id=definition.dataset_id)
                dataset = self._channel.call("GetDatasetDef", request, types_pb2.DatasetDef, _CALL_SECONDS)
                secrets = fetch_secrets(self._channel, definition.dataset_id, dataset, _CALL_SECONDS)
                task = Task(
                    definition, dataset, list(map(self._blob, dataset.blobs)), self._info.executors, time.monotonic
                )
                task.secrets = secrets
            except (Unavailable, DeadlineExceeded):
                self._stopped.wait(_RETRY_SECONDS)
                continue
            except (DataServiceError, OSError) as error:
                failure = error if isinstance(error, DataServiceError) else Internal(repr(error))
                if (failures := failures + 1) < TRIES:
                    continue
            with self._lock:
                if definition.task_id in self._tasks and definition.task_id not in self._supervisor.tasks:
                    self._tasks[definition.task_id] = failure
                    if failure is None:
                        task.timeout_seconds = self._timeout
                        self._supervisor.add_task(task)
                elif failure is None:
                    task.close()
                self._loaded.notify_all()
            return

    def _return_secrets(self) -> None:
        """After a restart, the dispatcher has none. A loader returns them too, so a failed call is not repeated."""
        tasks = self._supervisor.tasks.values()
        held = {task.definition.dataset_id: task.secrets for task in tasks if task.secrets.id}

        def call() -> None:
            for dataset_id, secrets in held.items():
                request = pb.PutSecretsRequest(dataset_id=dataset_id, secrets=secrets)
                with contextlib.suppress(Cancelled):
                    self._channel.begin("PutSecrets", request, pb.Empty, _CALL_SECONDS, lambda _: None)

        self._calls.put(call)

    def _restore(self, lost: list[Task | None]) -> None:
        """After a restart without a journal, since clients that read by id cannot register their datasets again."""

        def restore(packed: PackedDataset) -> None:
            for _ in range(_RESTORE_TRIES):
                if self._stopped.wait(random.random() * _RESTORE_SECONDS):  # so that one worker does it for all
                    return
                with contextlib.suppress(DataServiceError):
                    register(self._channel, packed, False, _CALL_SECONDS)
                    return

        for task in {task.definition.dataset_id: task for task in lost if task and task.definition.registered}.values():
            definition = types_pb2.DatasetDef()
            definition.CopyFrom(task.dataset)
            for blob in definition.blobs:
                blob.ClearField("local_path")
            sources = {
                blob.digest: StoredBlob(file, blob.size)
                for blob, file in zip(definition.blobs, task.blobs, strict=True)
            }
            packed = PackedDataset(definition, sources, task.secrets)
            threading.Thread(target=restore, args=(packed,), name="restore-dataset", daemon=True).start()

    def _blob(self, blob: types_pb2.Blob) -> BlobFile:
        file = self._blobs.get(blob.digest) or BlobFile.of_neighbour(blob)
        if file is None:
            with self._downloading:
                file = self._blobs[blob.digest] = self._blobs.get(blob.digest) or self._download(blob)
        return file

    def _download(self, blob: types_pb2.Blob) -> BlobFile:
        writer = BlobWriter(blob)
        with self._channel.translating():
            for chunk in self._channel.stream("GetBlob", blob, pb.BlobChunk):
                writer.write(chunk.data)
        return writer.finish()

    # Leases and progress

    def get_split(self, session: Session, request: pb.GetSplitRequest) -> None:
        def done(answer: pb.GetSplitResponse | DataServiceError) -> None:
            with last_error.failing_on_errors(), self._lock:
                self._supervisor.leased(session, request, answer)

        def call() -> None:
            with contextlib.suppress(Cancelled):
                self._channel.begin("GetSplit", request, pb.GetSplitResponse, self._deadline, done)

        self._calls.put(call)
        self.stir()

    def stir(self) -> None:
        """Ends a rest between ticks, since there is work again."""
        if not self._stirred.is_set():
            self._stirred.set()

    def _tick_forever(self) -> None:
        report_at, resting = 0.0, False
        while not self._stopped.is_set():
            self._stirred.wait(_RESTING_TICK_SECONDS) if resting else self._stopped.wait(_TICK_SECONDS)
            with self._lock:
                if self._stopped.is_set():
                    return
                self._supervisor.tick()
                resting = not self._stirred.is_set() and self._supervisor.is_at_rest
                self._stirred.clear()
                tasks = self._supervisor.tasks.values()
                if time.monotonic() < report_at and not any(task.progress.ended for task in tasks):
                    continue
                request = self._supervisor.take_progress()
            if request.tasks:
                report_at = time.monotonic() + self._report_seconds
                with contextlib.suppress(Cancelled):
                    self._channel.begin("WorkerUpdate", request, pb.Empty, _CALL_SECONDS, lambda _: None)
