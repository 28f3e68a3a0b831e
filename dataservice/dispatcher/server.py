"""Serves the dispatcher's calls over gRPC. One event loop runs them all, so waiting calls cost no thread."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from typing import Any, TypeVar

import grpc

from dataservice._protos import dispatcher_pb2 as pb
from dataservice._protos import types_pb2
from dataservice.coordination.server import CoordinationService
from dataservice.dispatcher.blob_store import BlobStore
from dataservice.dispatcher.core import Dispatcher
from dataservice.dispatcher.journal import Journal
from dataservice.dispatcher.quota import Quota
from dataservice.dispatcher.work_dir import WorkDir
from dataservice.errors import DataServiceError, InvalidArgument, NotFound
from dataservice.rpc.channel import CODES, METADATA, VERSION_KEY
from dataservice.rpc.checksums import serialize, without_checksum
from dataservice.rpc.handshake import ServerAuth
from dataservice.rpc.health import Health
from dataservice.rpc.servers import async_server
from dataservice.wire.blobs import BlobWriter
from dataservice.wire.messages import check_version
from dataservice.wire.text import tame, tame_lines, valid_text

logger = logging.getLogger("dataservice.dispatcher")

_COLLECT_SECONDS = 0.5
_STOP_SECONDS = 0.3
_SHUTDOWN_SECONDS = 10.0
_SERVICE = "dataservice.v1.Dispatcher"
# These wait for the journal themselves, and only when they must. Any other call waits for all of it.
_SELDOM_LASTING = frozenset({"GetSplit", "GetTasks", "JoinSession", "WorkerUpdate", "PutBlob", "GetBlob"})

Response = TypeVar("Response")


class DispatcherServer:
    def __init__(
        self,
        auth: ServerAuth,
        worker_timeout: float,
        client_timeout: float,
        max_blob_bytes: int,
        work_dir: WorkDir | None = None,
    ) -> None:
        state = work_dir.state if work_dir else None
        secrets = work_dir.secrets if work_dir else None
        self._core = Dispatcher(time.monotonic, worker_timeout, client_timeout, state, secrets)
        self._journal = Journal(self._core.state, work_dir.journal if work_dir else None)
        self._blobs = BlobStore(time.monotonic, work_dir.blobs if work_dir else None, max_blob_bytes)
        self._quota = Quota(self._core.state)
        # A call that waits is its caller's sign of life, so it must come back well before the timeout.
        self._longest_wait = min(worker_timeout, client_timeout) / 3
        self._events: dict[Hashable, tuple[asyncio.Event, list[object]]] = {}
        self._latest_request: dict[Hashable, pb.GetSplitRequest] = {}
        self._beginning: set[Hashable] = set()
        """The sessions whose beginning may not be on disk yet."""
        self._stopped = asyncio.Event()
        self._asked_to_end = asyncio.Event()
        self._wound_down = asyncio.Event()
        self._untold: set[int] = set()
        """The job clients that have yet to hear of a shutdown. They would wait for a restart."""
        self.grpc = async_server(auth, Health(["Dispatcher", "Coordination"], self._stopped.is_set))
        self.grpc.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, self._handlers())])
        self._coordination = CoordinationService()
        self.grpc.add_generic_rpc_handlers(self._coordination.handlers)

    @property
    def _stopping(self) -> bool:
        return self._stopped.is_set()

    def forget_workers(self) -> None:
        for worker_id in list(self._core.state.workers):
            self._core.drop_worker(worker_id, "it ended with the former dispatcher")

    def overview(self) -> pb.Overview:
        return self._core.explained_overview()

    async def run(self) -> None:
        """Writes the journal and collects what is unused, until `stop`."""
        await asyncio.gather(self._journal.write_until_closed(), self._collect_until_stopped())

    async def _collect_until_stopped(self) -> None:
        while not self._stopping:
            started = time.monotonic()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._stopped.wait(), _COLLECT_SECONDS)
            # After a pause of our own, signs of life are still waiting to be read.
            if time.monotonic() - started < 2 * _COLLECT_SECONDS and not self._stopping:
                datasets = (dataset.definition for dataset in self._core.state.datasets.values())
                self._blobs.collect(datasets, self._journal.caught_up)
                self._core.collect()
                self._coordination.collect()
                self._wake()

    async def wind_down_when_asked(self) -> None:
        """Apart from the call that asks, so that it goes on if the caller hangs up."""
        await self._asked_to_end.wait()
        logger.info("shutting down")
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        try:
            while True:
                self._untold.update(self._core.state.clients)
                for job_id in list(self._core.state.jobs):
                    self._core.cancel_job(job_id)
                for worker in self._core.get_workers():
                    self._core.drain_worker(worker.address)
                self._wake()
                await asyncio.sleep(_STOP_SECONDS)
                if (
                    not (self._core.state.workers or self._core.state.jobs or self._untold)
                    or time.monotonic() > deadline
                ):
                    return
        finally:
            self._wound_down.set()

    async def stop(self) -> None:
        """Answers the waiting calls first: cancelling them would make gRPC print a complaint in every peer."""
        self._stopped.set()
        self._core.changed.update(self._events)
        self._wake()
        self._coordination.stop()
        await self.grpc.stop(_STOP_SECONDS)
        self._journal.close()
        self._blobs.close()

    def _log_events(self) -> None:
        """Their text comes from users, so none of it may act on a terminal or pass for a line of the log."""
        unlogged = self._core.history.unlogged
        while unlogged:
            event = unlogged.popleft()
            logger.info("%s%s", tame(event.text), tame_lines(f":\n{event.detail}") if event.detail else "")

    def _wake(self) -> None:
        self._log_events()
        while self._core.changed:
            waiting = self._events.pop(self._core.changed.pop(), None)
            if waiting is not None:
                waiting[0].set()

    async def _poll(self, topic: Hashable, seconds: float, attempt: Callable[[bool], Response | None]) -> Response:
        """Calls `attempt(last_try)` whenever the topic changes, until it gives an answer."""
        loop = asyncio.get_running_loop()
        deadline = loop.time() + (min(seconds, self._longest_wait) if seconds > 0 else 0)
        while (response := attempt(self._stopping or loop.time() >= deadline)) is None:
            self._wake()
            event, waiters = self._events.setdefault(topic, (asyncio.Event(), []))
            waiters.append(attempt)
            try:
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(event.wait(), deadline - loop.time())
            finally:
                waiters.remove(attempt)
                if not waiters and not event.is_set():
                    del self._events[topic]
        return response

    async def RegisterDataset(self, request: pb.RegisterDatasetRequest) -> pb.RegisterDatasetResponse:
        self._journal.check_writable()
        self._quota.check_dataset(request.dataset)
        await self._blobs.save([blob.digest for blob in request.dataset.blobs])
        missing = self._blobs.missing(request.dataset)
        if missing:
            return pb.RegisterDatasetResponse(missing_blobs=missing)
        dataset_id = self._core.register_dataset(request)
        self._blobs.claim(request.dataset)
        return pb.RegisterDatasetResponse(dataset_id=dataset_id)

    async def GetDatasetDef(self, request: pb.GetDatasetDefRequest) -> types_pb2.DatasetDef:
        return self._blobs.with_local_paths(self._core.get_dataset_def(request.dataset_id))

    async def GetSecrets(self, request: pb.GetSecretsRequest) -> types_pb2.Secrets:
        return self._core.get_secrets(request.dataset_id)

    async def PutSecrets(self, request: pb.PutSecretsRequest) -> pb.Empty:
        self._core.put_secrets(request.dataset_id, request.secrets)
        return pb.Empty()

    async def PutBlob(self, chunks: AsyncIterator[pb.BlobChunk]) -> pb.Empty:
        if (first := await anext(chunks := aiter(chunks), None)) is None:
            raise InvalidArgument("PutBlob needs at least one chunk")
        with self._blobs.room_for(blob := first.blob):
            writer = BlobWriter(blob)
            writer.write(first.data)
            async for chunk in chunks:
                writer.write(chunk.data)
            self._blobs.add(blob.digest, writer.finish())
        await self._blobs.save([blob.digest])  # here, since this call has no deadline
        return pb.Empty()

    async def GetBlob(self, blob: types_pb2.Blob, context: Any) -> None:
        for data in self._blobs.get(blob.digest).chunks():
            await context.write(pb.BlobChunk(data=data))

    async def GetOrCreateJob(self, request: pb.GetOrCreateJobRequest) -> pb.GetOrCreateJobResponse:
        self._journal.check_writable()  # or each try would leave a job behind
        self._quota.check_job(request)
        return pb.GetOrCreateJobResponse(job_client_id=self._core.get_or_create_job(request))

    async def ReleaseJobClient(self, request: pb.ReleaseJobClientRequest) -> pb.Empty:
        self._untold.discard(request.job_client_id)
        self._core.release_job_client(request.job_client_id, request.usage if request.HasField("usage") else None)
        return pb.Empty()

    async def GetTasks(self, request: pb.GetTasksRequest) -> pb.GetTasksResponse:
        def cancelled() -> pb.GetTasksResponse:
            self._untold.discard(request.job_client_id)
            return pb.GetTasksResponse(cancelled=True)

        def attempt(last_try: bool) -> pb.GetTasksResponse | None:
            if self._core.is_cancelled(request.job_client_id):
                return cancelled()
            response = self._core.get_tasks(request)
            news = response.version != request.known_version or response.may_merge > request.may_merge
            return response if last_try or news or members_left(response) else None

        def members_left(response: pb.GetTasksResponse) -> bool:
            """Their last claims must outlive this process, on the others' claim tables."""
            return any(token not in response.claim_table.members for token in request.check_in.claim_table.members)

        if self._core.is_cancelled(request.job_client_id):
            await self._journal.durable(self._longest_wait)
            return cancelled()
        try:
            self._core.check_in(request)
            response = await self._poll(self._core.job_of(request.job_client_id), request.wait_seconds, attempt)
            if response.version != request.known_version or response.HasField("claim_table"):
                await self._journal.durable(self._longest_wait)
            return response
        except asyncio.CancelledError:
            self._core.client_hung_up(request.job_client_id)
            raise

    async def JoinSession(self, request: pb.JoinSessionRequest) -> pb.JoinSessionResponse:
        return self._core.join_session(request)

    async def ClaimSplits(self, request: pb.ClaimSplitsRequest) -> pb.ClaimSplitsResponse:
        return self._core.claim_splits(request)

    async def GetSplit(self, request: pb.GetSplitRequest) -> pb.GetSplitResponse:
        recorded = self._journal.recorded
        key = self._core.open(request)
        if self._journal.recorded != recorded:
            self._beginning.add(key)
        asker = key, request.task_id
        self._latest_request[asker] = request

        def attempt(last_try: bool) -> pb.GetSplitResponse | None:
            if self._latest_request.get(asker) is not request:
                return pb.GetSplitResponse()
            return self._core.get_split(request, key, last_try)

        try:
            if key in self._beginning:
                await self._journal.durable()
                self._beginning.discard(key)
            return await self._poll(key, request.wait_seconds, attempt)
        finally:
            if self._latest_request.get(asker) is request:
                del self._latest_request[asker]

    async def WorkerHeartbeat(self, request: pb.WorkerHeartbeatRequest) -> pb.WorkerHeartbeatResponse:
        if request.worker.worker_id not in self._core.state.workers:
            self._quota.check_worker(request.worker)
        worker_id = self._core.hear_heartbeat(request)
        current = set(request.current_tasks)

        def attempt(last_try: bool) -> pb.WorkerHeartbeatResponse | None:
            response = self._core.worker_news(worker_id, current)
            told = response.leave and not request.load.draining
            return response if last_try or told or response.new_tasks or response.tasks_to_delete else None

        try:
            return await self._poll(worker_id, request.wait_seconds, attempt)
        except asyncio.CancelledError:
            if not self._stopping:  # else it is we who hung up
                self._core.drop_worker(worker_id)
            raise

    async def WorkerUpdate(self, request: pb.WorkerUpdateRequest) -> pb.Empty:
        self._core.worker_update(request)
        return pb.Empty()

    async def GetOverview(self, request: pb.GetOverviewRequest) -> pb.Overview:
        return self._core.explained_overview() if request.explained else self._core.overview(request.job_client_id)

    async def CancelJob(self, request: pb.CancelJobRequest) -> pb.Empty:
        self._core.cancel_job(request.job_id)
        return pb.Empty()

    async def DrainWorker(self, request: pb.DrainWorkerRequest) -> pb.Empty:
        self._core.drain_worker(request.address)
        return pb.Empty()

    async def Shutdown(self, request: pb.Empty) -> pb.Empty:
        """Answers once the clients have been told and the workers have gone, or their time is up."""
        self._asked_to_end.set()
        await self._wound_down.wait()
        return pb.Empty()

    async def GetWorkers(self, request: pb.Empty) -> pb.GetWorkersResponse:
        return pb.GetWorkersResponse(workers=self._core.get_workers())

    def _handlers(self) -> dict[str, Any]:
        handlers = {}
        for method in pb.DESCRIPTOR.services_by_name["Dispatcher"].methods:
            shapes: dict[str, Any] = {
                "PutBlob": grpc.stream_unary_rpc_method_handler,
                "GetBlob": grpc.unary_stream_rpc_method_handler,
            }
            request = getattr(pb, method.input_type.name, None) or getattr(types_pb2, method.input_type.name)
            handlers[method.name] = shapes.get(method.name, grpc.unary_unary_rpc_method_handler)(
                self._guarded(method.name, request), request.FromString if method.name == "PutBlob" else None, serialize
            )
        return handlers

    async def _answer(self, name: str, *arguments: Any) -> Any:
        """Holds an answer back until the state that it tells of is on disk. An error tells of the state too."""
        lasting = name not in _SELDOM_LASTING
        patience = self._longest_wait if name in ("WorkerHeartbeat", "GetTasks") else None
        try:
            response = await getattr(self, name)(*arguments)
        except (NotFound, InvalidArgument) as error:
            if lasting or isinstance(error, NotFound):
                await self._journal.durable(patience)
            raise
        finally:
            self._wake()
        if lasting:
            await self._journal.durable(patience)
        return response

    def _guarded(self, name: str, kind: Any) -> Callable[[Any, Any], Awaitable[Any]]:
        async def handle(request: Any, context: Any) -> Any:
            try:
                check_version(dict(context.invocation_metadata()).get(VERSION_KEY))
                if isinstance(request, bytes):  # a blob has its own digest
                    request = kind.FromString(without_checksum(request, required=True))
                return await (
                    self._answer(name, request, context) if name == "GetBlob" else self._answer(name, request)
                )
            except DataServiceError as error:
                code = CODES.get(type(error), grpc.StatusCode.INTERNAL)
                message = str(error)
            except grpc.aio.InternalError:  # a send failed, so the caller is gone and cannot be told
                raise
            except Exception as error:
                logger.exception("%s failed", name)
                code = grpc.StatusCode.INTERNAL
                message = f"the dispatcher failed in {name}: {error!r}"
            await context.abort(code, valid_text(message), METADATA)

        return handle
