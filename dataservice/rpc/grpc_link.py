"""Both ends of a GetElement stream over gRPC, with the methods of a native Link."""

import queue
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from dataservice._native.link import crc32c
from dataservice._native.memory import MAX_FRAME_BYTES
from dataservice._protos.worker_pb2 import GetElementChunk
from dataservice.errors import Cancelled, DataLoss, DataServiceError, InvalidArgument, Unauthenticated, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.seal import sealed, unsealed

_CHUNK_BYTES = 1 << 20


class ClientLink:
    def __init__(self, address: str, advertised: str) -> None:
        self._channel = Channel("Worker", address, advertised=advertised)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        try:
            self._chunks = self._channel.stream("GetElement", iter(self._requests.get, None), GetElementChunk)
        except DataServiceError as error:
            self.close()
            if isinstance(error, Unauthenticated | InvalidArgument):
                raise
            raise Unavailable(str(error)) from None  # damage on the way can pass for any status
        self.progress = 0

    def send(self, head: bytes) -> None:
        self._requests.put(sealed(head))

    def receive(self, allocate: Callable[[int], Any]) -> tuple[bytes, memoryview | None]:
        first = self._next()
        if not first.payload_bytes:
            return first.response, None
        if first.payload_bytes > MAX_FRAME_BYTES:
            raise DataLoss("a message announces a frame that is larger than allowed")
        payload, filled = memoryview(allocate(first.payload_bytes)), 0
        while filled < len(payload):
            data = self._next_data()
            if not 0 < len(data) <= len(payload) - filled:
                raise DataLoss("the chunks of a frame do not add up to its size")
            payload[filled : filled + len(data)] = data
            filled += len(data)
        return first.response, payload

    def _next(self) -> GetElementChunk:
        chunk = self._next_chunk()
        _verify(chunk.response, chunk.checksum)
        if chunk.data:
            raise DataLoss("a message arrived damaged")
        return chunk

    def _next_data(self) -> bytes:
        chunk = self._next_chunk()
        data = chunk.data  # each access makes a copy
        _verify(data, chunk.checksum)
        return data

    def _next_chunk(self) -> GetElementChunk:
        try:
            with self._channel.translating():
                chunk: GetElementChunk = next(self._chunks)
        except (StopIteration, Cancelled):
            raise Unavailable("the connection closed") from None
        except DataServiceError as error:  # damage on the way can pass for any status
            raise Unavailable(str(error)) from None
        self.progress += 1
        return chunk

    def receive_descriptor(self) -> int:
        raise DataLoss("a worker offered shared memory over gRPC")

    def close(self) -> None:
        self._requests.put(None)
        self._channel.close()


def _verify(data: bytes, checksum: int) -> None:
    if crc32c(data) != checksum:
        raise DataLoss("a message arrived damaged")


class ServerLink:
    """gRPC's thread iterates over `chunks()`, while others send and receive."""

    def __init__(self, requests: Iterator[bytes]) -> None:
        self._requests = requests
        self._changed = threading.Condition()
        self._chunk: GetElementChunk | None = None
        self._closed = False

    def receive(self) -> tuple[bytes, None]:
        try:
            return unsealed(next(self._requests)), None
        except (StopIteration, grpc.RpcError):
            raise Unavailable("the connection closed") from None

    def send(self, head: bytes, payload: memoryview | None = None) -> None:
        size = 0 if payload is None else len(payload)
        self._offer(GetElementChunk(response=head, payload_bytes=size, checksum=crc32c(head)))
        for start in range(0, size, _CHUNK_BYTES):
            assert payload is not None
            data = bytes(payload[start : start + _CHUNK_BYTES])
            self._offer(GetElementChunk(data=data, checksum=crc32c(data)))

    def _offer(self, chunk: GetElementChunk) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._chunk is None or self._closed)
            if self._closed:
                raise Unavailable("the connection closed")
            self._chunk = chunk
            self._changed.notify_all()

    def chunks(self) -> Iterator[GetElementChunk]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._chunk is not None or self._closed)
                chunk, self._chunk = self._chunk, None
                self._changed.notify_all()
            if chunk is None:
                return
            yield chunk

    def send_descriptor(self, descriptor: int) -> None:
        raise Unavailable("gRPC cannot pass shared memory")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
