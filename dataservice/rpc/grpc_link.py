"""Both ends of a GetElement stream over gRPC, with the methods of a native Link.

Chunks of data are written and read here, in protobuf's format. The library would copy each twice more at either end.
"""

import queue
import struct
import threading
from collections.abc import Callable, Iterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from dataservice._native.link import crc32c
from dataservice._native.memory import MAX_FRAME_BYTES
from dataservice._protos.worker_pb2 import GetElementChunk
from dataservice.errors import Cancelled, DataLoss, DataServiceError, InvalidArgument, Unauthenticated, Unavailable
from dataservice.rpc.channel import Channel
from dataservice.rpc.checksums import with_checksum, without_checksum

_CHUNK_BYTES = 1 << 20
_DATA_KEY = GetElementChunk.DATA_FIELD_NUMBER << 3 | 2  # a length and bytes follow
_CHECKSUM_KEY = GetElementChunk.CHECKSUM_FIELD_NUMBER << 3 | 5  # four bytes follow
_ENDING = struct.Struct("<BI")


def _data_prefix(size: int) -> bytes:
    prefix = bytearray([_DATA_KEY])
    while size >= 0x80:
        prefix.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*prefix, size])


def data_chunk(data: memoryview) -> bytes:
    return b"".join((_data_prefix(len(data)), data, _ENDING.pack(_CHECKSUM_KEY, crc32c(data))))


def data_of(chunk: bytes) -> memoryview | bytes:
    """Checked, and never empty. A chunk that is laid out otherwise than by `data_chunk` is left to protobuf."""
    for start in range(2, 6):  # the prefix's length depends on the size that it holds
        size = len(chunk) - start - _ENDING.size
        if size > 0 and chunk[:start] == _data_prefix(size) and chunk[start + size] == _CHECKSUM_KEY:
            return _verified(memoryview(chunk)[start : start + size], _ENDING.unpack_from(chunk, start + size)[1])
    message = _parsed(chunk)
    if not message.data:
        raise DataLoss("a message arrived damaged")
    return _verified(message.data, message.checksum)


def _parsed(chunk: bytes) -> GetElementChunk:
    try:
        return GetElementChunk.FromString(chunk)
    except DecodeError:
        raise DataLoss("a message arrived damaged") from None


def _verified(data: memoryview | bytes, checksum: int) -> memoryview | bytes:
    if crc32c(data) != checksum:
        raise DataLoss("a message arrived damaged")
    return data


class ClientLink:
    def __init__(self, address: str, advertised: str) -> None:
        self._channel = Channel("Worker", address, advertised=advertised)
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        try:
            self._chunks = self._channel.stream("GetElement", iter(self._requests.get, None), None)
        except DataServiceError as error:
            self.close()
            if isinstance(error, Unauthenticated | InvalidArgument):
                raise
            raise Unavailable(str(error)) from None  # damage on the way can pass for any status
        self.progress = 0

    def send(self, head: bytes) -> None:
        self._requests.put(with_checksum(head))

    def post(self, part: bytes, is_action: bool = False) -> bool:
        self.send(part)
        return True

    def flush(self) -> None:
        """gRPC's own thread does the sending."""

    def receive(self, allocate: Callable[[int], Any]) -> tuple[bytes, memoryview | None]:
        first = _parsed(self._next_chunk())
        _verified(first.response, first.checksum)
        if first.data:
            raise DataLoss("a message arrived damaged")
        if not first.payload_bytes:
            return first.response, None
        if first.payload_bytes > MAX_FRAME_BYTES:
            raise DataLoss("a message announces a frame that is larger than allowed")
        payload = memoryview(allocate(first.payload_bytes))
        filled = 0
        while filled < len(payload):
            data = data_of(self._next_chunk())
            if len(data) > len(payload) - filled:
                raise DataLoss("the chunks of a frame do not add up to its size")
            payload[filled : filled + len(data)] = data
            filled += len(data)
        return first.response, payload

    def _next_chunk(self) -> bytes:
        try:
            with self._channel.translating():
                chunk: bytes = next(self._chunks)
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


class ServerLink:
    """gRPC's thread iterates over `chunks()`, while others send and receive."""

    unsent = 0  # gRPC does not tell

    def __init__(self, requests: Iterator[bytes]) -> None:
        self._requests = requests
        self._changed = threading.Condition()
        self._message: tuple[bytes, memoryview] | None = None
        self._closed = False

    def receive(self) -> tuple[bytes, None]:
        try:
            return without_checksum(next(self._requests)), None
        except (StopIteration, grpc.RpcError):
            raise Unavailable("the connection closed") from None

    def send(self, head: bytes, payload: memoryview | None = None) -> None:
        """Returns once gRPC's thread has no more use for the payload."""
        with self._changed:
            self._changed.wait_for(lambda: self._message is None or self._closed)
            if not self._closed:
                self._message = head, memoryview(b"") if payload is None else payload
                self._changed.notify_all()
                self._changed.wait_for(lambda: not payload or self._message is None or self._closed)
            if self._closed:
                raise Unavailable("the connection closed")

    def chunks(self) -> Iterator[bytes]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._message is not None or self._closed)
            if self._message is None:
                return
            head, payload = self._message
            first = GetElementChunk(response=head, payload_bytes=len(payload), checksum=crc32c(head))
            chunk = first.SerializeToString()
            for start in range(0, len(payload), _CHUNK_BYTES):
                yield chunk
                chunk = data_chunk(payload[start : start + _CHUNK_BYTES])
                if self._closed:  # `send` has returned, so the payload's memory may hold another frame by now
                    return
            del payload
            with self._changed:
                self._message = None
                self._changed.notify_all()
            yield chunk

    def send_descriptor(self, descriptor: int) -> None:
        raise Unavailable("gRPC cannot pass shared memory")

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
