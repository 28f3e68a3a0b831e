"""Receives one reader's requests, whichever transport they come by, and delivers them to the core."""

import logging
import threading
from collections.abc import Callable

from google.protobuf.message import DecodeError

from dataservice._native.link import Link
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.errors import DataServiceError, Unavailable
from dataservice.executor import early_reads
from dataservice.rpc.limits import HANDSHAKE_SECONDS
from dataservice.wire.compression import Compressor
from dataservice.wire.messages import check_version, error_message
from dataservice.worker.core.requests import ASK_FOR_FRAMES
from dataservice.worker.core.supervisor import Supervisor
from dataservice.worker.frame_sender import FrameSender, ServedLink
from dataservice.worker.shell import CoreShell

logger = logging.getLogger("dataservice.worker")

_ALIVE_SECONDS = 0.5


class ReaderConnection:
    """`serve` runs in a thread of its own. `await_task` waits at most some seconds until a task has its dataset."""

    def __init__(
        self,
        link: ServedLink,
        shares_memory: bool,
        same_host: bool,
        shell: CoreShell,
        await_task: Callable[[int, float], bool],
    ) -> None:
        self.number = shell.new_number()
        self._link = link
        self._shares_memory = shares_memory
        self._same_host = same_host
        self._shell = shell
        self._core = shell.core
        self._await_task = await_task

    def serve(self, refusal: DataServiceError | None) -> None:
        """With a `refusal`, that is the answer to the reader's hello."""
        try:
            compression = self._greet(refusal)
            if compression is not None:
                self._serve_requests(compression)
        except Unavailable:
            pass
        except (DataServiceError, DecodeError) as error:
            logger.warning("dropped a connection: %s", error)
        finally:
            self.close()

    def close(self) -> None:
        self._link.close()

    def _receive(self) -> GetElementRequest:
        return GetElementRequest.FromString(self._link.receive()[0])

    def _receive_after_acks(self) -> GetElementRequest:
        """An ack is mostly followed by more, which the poller delivers."""
        if not (self._shares_memory and isinstance(self._link, Link)):
            return self._receive()
        return GetElementRequest.FromString(self._shell.poller.receive(self._link, self._deliver_ack))

    def _deliver_ack(self, supervisor: Supervisor, head: bytes) -> bool:
        try:
            request = GetElementRequest.FromString(head)
        except DecodeError:
            return False
        if request.WhichOneof("action") not in ("ack_split", None):
            return False
        supervisor.handle(self.number, request)
        return True

    def _greet(self, refusal: DataServiceError | None) -> str | None:
        """Returns the compression that the reader asks for, or None if the reader is refused."""
        deadline = threading.Timer(HANDSHAKE_SECONDS, self.close)
        deadline.daemon = True
        deadline.start()
        try:
            hello = self._receive().hello
        finally:
            deadline.cancel()
            deadline.join()
        try:
            check_version(hello.version)
        except DataServiceError as error:
            refusal = error
        response = GetElementResponse(error=None if refusal is None else error_message(refusal))
        self._link.send(response.SerializeToString())
        return hello.compression if refusal is None else None

    def _compressor(self, compression: str) -> Compressor | None:
        is_wanted = compression == "lz4" or (compression and not self._same_host)
        return Compressor(always=compression == "lz4") if is_wanted and not self._shares_memory else None

    def _serve_requests(self, compression: str) -> None:
        sender = FrameSender(self._link, self._shares_memory, self._compressor(compression))
        self._shell.add_sender(self.number, sender)
        with self._core as supervisor:
            supervisor.reader_joined(self.number, self._shares_memory, compression)
        try:
            action = None
            while True:
                request = self._receive_after_acks() if action == "ack_split" else self._receive()
                action = request.WhichOneof("action")
                if action in ("subscribe", "read") and not self._has_task(request):
                    continue
                if action in ASK_FOR_FRAMES and self._shares_memory:
                    with self._core as supervisor:
                        supervisor.offer_file(self.number, request.task_id)
                self._deliver(request)
        finally:
            self.close()
            with self._core as supervisor:
                supervisor.reader_left(self.number)
            sender.join()

    def _has_task(self, request: GetElementRequest) -> bool:
        """Waits for the request's task, whose dataset may take minutes to fetch. False if the reader was refused."""
        try:
            while not self._await_task(request.task_id, _ALIVE_SECONDS):
                with self._core as supervisor:
                    supervisor.show_life(self.number)
        except DataServiceError as error:
            with self._core as supervisor:
                supervisor.handle(self.number, GetElementRequest(returned=request.returned))
                supervisor.refuse(self.number, request, error)
            return False
        return True

    def _deliver(self, request: GetElementRequest) -> None:
        while True:
            with self._core as supervisor:
                unchecked = supervisor.reads_to_check(request)
                if unchecked is None:
                    supervisor.handle(self.number, request)
                    return
            session, reads = unchecked
            verdict = early_reads.check(reads)
            with self._core as supervisor:
                supervisor.early_work_checked(session, verdict)
