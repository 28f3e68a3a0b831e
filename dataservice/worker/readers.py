"""Serves one reader's connection, whichever transport it came by."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from google.protobuf.message import DecodeError

from dataservice._native.frame import Frame
from dataservice._native.link import Link
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.errors import DataServiceError, InvalidArgument, Unavailable
from dataservice.rpc.limits import HANDSHAKE_SECONDS
from dataservice.wire.buffers import BufferPool
from dataservice.wire.compression import Compressor
from dataservice.wire.messages import check_version, error_message, picked
from dataservice.worker.outbox import Outbox
from dataservice.worker.session import Selection
from dataservice.worker.slots import Slot, SlotFile
from dataservice.worker.supervisor import Supervisor

logger = logging.getLogger("dataservice.worker")

_ALIVE_SECONDS = 0.5


class ServedLink(Protocol):
    @property
    def unsent(self) -> int: ...
    def receive(self) -> tuple[bytes, memoryview | None]: ...
    def send(self, head: bytes, payload: memoryview | None = None) -> None: ...
    def send_descriptor(self, descriptor: int) -> None: ...
    def close(self) -> None: ...


@dataclass
class _Loans:
    """What one reader has borrowed of one task's file."""

    file: SlotFile
    borrower: int
    slots: dict[int, list[Slot]] = field(default_factory=dict)
    """By number, with one entry for each loan."""


class ReaderConnection:
    """`serve` runs in a thread of its own. The supervisor calls the other methods under its lock."""

    def __init__(self, link: ServedLink, shares_memory: bool, same_host: bool, lock: threading.Lock) -> None:
        self._link, self._shares_memory, self._same_host, self._lock = link, shares_memory, same_host, lock
        self.compression = ""
        self._compressor: Compressor | None = None
        self._sent_at: float | None = None
        self._outbox, self._pool = Outbox("reader-frames"), BufferPool()
        self._packed: Outbox | None = None
        self._link_is_free = threading.Event()
        self._link_is_free.set()
        self._loans: dict[int, _Loans] = {}
        """By task. A task is here once its file was sent."""

    def serve(
        self, supervisor: Supervisor, await_task: Callable[[int, float], bool], refusal: DataServiceError | None
    ) -> None:
        """With a `refusal`, that is the answer to the reader's hello."""
        try:
            if self._greet(refusal):
                while True:
                    self._handle(self._receive(), supervisor, await_task)
        except Unavailable:
            pass
        except (DataServiceError, DecodeError) as error:
            logger.warning("dropped a connection: %s", error)
        finally:
            self._link.close()
            with self._lock:
                supervisor.reader_left(self)
                for task_id in list(self._loans):
                    self._strand(task_id)
            self._outbox.close()
            if self._packed is not None:
                self._packed.close()

    def close(self) -> None:
        self._link.close()

    def _receive(self) -> GetElementRequest:
        return GetElementRequest.FromString(self._link.receive()[0])

    def _greet(self, refusal: DataServiceError | None) -> bool:
        deadline = threading.Timer(HANDSHAKE_SECONDS, self._link.close)
        deadline.daemon = True
        deadline.start()
        try:
            hello = self._receive().hello
        finally:
            deadline.cancel()
        response = GetElementResponse(error=None if refusal is None else error_message(refusal))
        try:
            check_version(hello.version)
        except DataServiceError as error:
            response.error.CopyFrom(error_message(error))
        self.compression = hello.compression
        if not self._shares_memory and (hello.compression == "lz4" or (hello.compression and not self._same_host)):
            self._compressor = Compressor(always=hello.compression == "lz4")
        self._link.send(response.SerializeToString())
        return not response.HasField("error")

    def _handle(
        self, request: GetElementRequest, supervisor: Supervisor, await_task: Callable[[int, float], bool]
    ) -> None:
        action = request.WhichOneof("action")
        try:
            with self._lock:
                for returned in request.returned:
                    self._take_back(returned.task_id, returned.slot)
            if action == "hello":
                raise InvalidArgument("a connection has only one hello")
            while action in ("subscribe", "read") and not await_task(request.task_id, _ALIVE_SECONDS):
                self._show_life()  # a large dataset may take minutes to fetch
            if action == "ping":
                self._show_life()
            elif action is not None:
                with self._lock:
                    supervisor.handle(self, request)
        except DataServiceError as error:
            answer = GetElementResponse(task_id=request.task_id, session=request.session, request_id=request.request_id)
            answer.error.CopyFrom(error_message(error))
            with self._lock:
                self.tell(answer)

    def _show_life(self) -> None:
        with self._lock:
            self.tell(GetElementResponse())

    # Loans of shared memory

    def _lend(self, response: GetElementResponse, slot: Slot, owned: bool) -> bool:
        """Returns False if the slot cannot be lent to this reader. The caller then sends a copy."""
        if not self._shares_memory or slot.number in slot.file.own_files:
            return False
        if owned and slot.reader_pins:  # an owner may write to the slot or free it, and another is still reading it
            return False
        loans = self._loans.get(response.task_id)
        descriptor = None
        if loans is None:
            try:
                borrower, descriptor = slot.file.open_for_borrower()
            except OSError:  # too many files are open, or /proc is not mounted
                return False
            loans = self._loans[response.task_id] = _Loans(slot.file, borrower)
        slot.pin_for_reader()
        loans.slots.setdefault(slot.number, []).append(slot)
        response.slot, response.slot_bytes, response.read_only = slot.number, slot.size, not owned
        if descriptor is None:
            self.tell(response)
        else:
            response.file_follows = True
            self._send_with(slot, lambda: self._send_file(response, descriptor))
        return True

    def _send_file(self, response: GetElementResponse, descriptor: int) -> None:
        try:
            self._send(response)
            self._link.send_descriptor(descriptor)
        finally:
            os.close(descriptor)

    def _take_back(self, task_id: int, number: int) -> None:
        loans = self._loans.get(task_id)
        if loans is None or number not in loans.slots:
            return
        slot = loans.slots[number].pop()
        if not loans.slots[number]:
            del loans.slots[number]
        slot.unpin_for_reader()

    def _strand(self, task_id: int) -> None:
        loans = self._loans.pop(task_id)
        loans.file.strand(loans.borrower, [slot for same_number in loans.slots.values() for slot in same_number])

    def task_ended(self, task_id: int) -> None:
        if task_id in self._loans:
            self._strand(task_id)
            self.tell(GetElementResponse(task_id=task_id, task_ended=True))

    # Sending

    def tell(self, response: GetElementResponse) -> None:
        local = self._link if self._shares_memory and isinstance(self._link, Link) else None
        if local is not None and self._outbox.idle and local.send_at_once(response.SerializeToString()):
            return

        def send() -> None:
            with contextlib.suppress(Unavailable):
                self._send(response)

        self._outbox.put(send)

    def hand_over(self, response: GetElementResponse, slot: Slot) -> None:
        """The reader gets the whole frame for its own."""
        if not self._lend(response, slot, owned=True):
            frame = slot.file.frame(slot)
            self._send_with(slot, lambda: self._send(response, frame))

    def show(self, response: GetElementResponse, slot: Slot, selection: Selection, whole: bool) -> None:
        """The reader gets a copy of some elements, or with `whole` may be shown the frame to pick them itself."""
        if whole and self._lend(response, slot, owned=False):
            return
        frame, (split, elements, with_notes) = slot.file.frame(slot), selection
        if whole and elements == list(range(len(frame))):
            self._send_with(slot, lambda: self._send(response, frame))
        else:
            notes = frame.notes if with_notes else b""
            self._send_with(
                slot, lambda: self._send(response, frame.select(split, elements, notes, self._pool.allocate))
            )

    def share(self, response: GetElementResponse, slot: Slot, noted: bool) -> None:
        """The reader gets a copy of the elements that the response's part picks. On this host, it makes that."""
        if not (response.part.picked or noted):
            self.tell(response)
        elif not self._lend(response, slot, owned=False):
            frame = slot.file.frame(slot)
            self._send_with(slot, lambda: self._send(response, picked(frame, response.part, self._pool.allocate)))

    def _send_with(self, slot: Slot, send: Callable[[], object]) -> None:
        def send_and_unpin() -> None:
            try:
                send()
            except (DataServiceError, MemoryError) as error:  # a reader may have asked for too large a selection
                if not isinstance(error, Unavailable):
                    logger.exception("could not send a frame")
                self._link.close()
            with self._lock:
                slot.unpin_for_reader()

        slot.pin_for_reader()
        self._outbox.put(send_and_unpin)

    def _send(self, response: GetElementResponse, frame: Frame | None = None) -> None:
        """A compressed frame has memory of its own, so it can leave while the next is compressed."""
        packed = frame
        if frame is not None and self._compressor is not None:
            packed = self._compressor.pack(frame, self._pool.allocate, self._link.unsent)
        self._link_is_free.wait()
        if packed is frame:
            self._transmit(response, frame)
            return

        def transmit() -> None:
            try:
                self._transmit(response, packed)
            except DataServiceError:
                self._link.close()
            finally:
                self._link_is_free.set()

        self._link_is_free.clear()
        self._packed = self._packed or Outbox("reader-packed")
        self._packed.put(transmit)

    def _transmit(self, response: GetElementResponse, frame: Frame | None) -> None:
        if frame is None or self._compressor is None:
            self._link.send(response.SerializeToString(), None if frame is None else frame.data)
            return
        # The kernel's buffer makes a send look quick. If it has not run empty, the link has been busy since the last.
        started = self._sent_at if self._sent_at is not None and self._link.unsent else time.perf_counter()
        self._link.send(response.SerializeToString(), frame.data)
        self._sent_at = time.perf_counter()
        self._compressor.observe_send(len(frame.data), self._sent_at - started)
