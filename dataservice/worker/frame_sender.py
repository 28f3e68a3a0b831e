"""Sends messages and frames on one reader's connection, in order, and without holding up its caller."""

import contextlib
import logging
import os
import threading
import time
from collections.abc import Callable
from typing import Protocol

from dataservice._native.frame import Frame
from dataservice._native.link import Link
from dataservice._protos.worker_pb2 import GetElementResponse
from dataservice.errors import DataServiceError, Unavailable
from dataservice.wire.buffers import BufferPool
from dataservice.wire.compression import Compressor
from dataservice.wire.messages import selected
from dataservice.worker.core.commands import SendFrame
from dataservice.worker.outbox import Outbox

logger = logging.getLogger("dataservice.worker")


class ServedLink(Protocol):
    @property
    def unsent(self) -> int: ...
    def receive(self) -> tuple[bytes, memoryview | None]: ...
    def send(self, head: bytes, payload: memoryview | None = None) -> None: ...
    def send_descriptor(self, descriptor: int) -> None: ...
    def close(self) -> None: ...


class FrameSender:
    """One thread at a time calls it. Its first thread selects and sends, and a second sends compressed frames."""

    def __init__(self, link: ServedLink, shares_memory: bool, compressor: Compressor | None) -> None:
        self._link = link
        self._local_link = link if shares_memory and isinstance(link, Link) else None
        self._compressor = compressor
        self._pool = BufferPool()
        self._outbox = Outbox("reader-frames")
        self._packed_outbox: Outbox | None = None
        self._link_is_free = threading.Event()
        self._link_is_free.set()
        self._sent_at: float | None = None

    def send(self, response: GetElementResponse) -> None:
        local = self._local_link
        if local is not None and self._outbox.is_idle and local.send_at_once(response.SerializeToString()):
            return

        def send() -> None:
            with contextlib.suppress(Unavailable):
                self._pack_and_send(response)

        self._outbox.put(send)

    def send_file(self, task_id: int, descriptor: int) -> None:
        """Closes the descriptor."""

        def send() -> None:
            try:
                self._pack_and_send(GetElementResponse(task_id=task_id, file_follows=True))
                self._link.send_descriptor(descriptor)
            except DataServiceError:
                self._link.close()
            finally:
                os.close(descriptor)

        self._outbox.put(send)

    def send_frame(self, command: SendFrame, data: memoryview, done: Callable[[], None]) -> None:
        """Calls `done` when it has no more use for the frame's memory."""

        def send() -> None:
            try:
                frame = selected(Frame(data), command.response, command.selection, self._pool.allocate)
                self._pack_and_send(command.response, frame)
            # The selection may be too large, or a reader that was lent the slot as its own may have damaged it.
            except (DataServiceError, MemoryError) as error:
                if not isinstance(error, Unavailable):
                    logger.exception("could not send a frame")
                self._link.close()
            done()

        self._outbox.put(send)

    def stop(self) -> None:
        """After the last call that sends."""
        self._outbox.stop()

    def join(self) -> None:
        self._outbox.join()
        if self._packed_outbox is not None:
            self._packed_outbox.close()

    def _pack_and_send(self, response: GetElementResponse, frame: Frame | None = None) -> None:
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
        self._packed_outbox = self._packed_outbox or Outbox("reader-packed")
        self._packed_outbox.put(transmit)

    def _transmit(self, response: GetElementResponse, frame: Frame | None) -> None:
        if frame is None or self._compressor is None:
            self._link.send(response.SerializeToString(), None if frame is None else frame.data)
            return
        # The kernel's buffer makes a send look quick. If it has not run empty, the link has been busy since the last.
        started = self._sent_at if self._sent_at is not None and self._link.unsent else time.perf_counter()
        self._link.send(response.SerializeToString(), frame.data)
        self._sent_at = time.perf_counter()
        self._compressor.observe_send(len(frame.data), self._sent_at - started)
