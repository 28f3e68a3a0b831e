"""The standard gRPC health service.

Its two messages are, on the wire, a StringValue and an Int32Value. Using those spares users the floors that
grpcio-health-checking sets on protobuf and grpcio.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = (Int32Value(value=number) for number in (1, 2, 3))
_UNKNOWN = grpc.StatusCode.NOT_FOUND, "this server has no such service"
_POLL_SECONDS = 0.1


class Health:
    """`services` are names in protos/. Once `leaving()` is true, it stays so, and each Watch ends."""

    def __init__(self, services: Sequence[str], leaving: Callable[[], bool]) -> None:
        self._names = {"", *(f"dataservice.v1.{name}" for name in services)}
        self._leaving = leaving

    def _status(self, request: StringValue) -> Int32Value:
        if request.value not in self._names:
            return _SERVICE_UNKNOWN
        return _NOT_SERVING if self._leaving() else _SERVING

    def threaded_handlers(self) -> Any:
        def check(request: StringValue, context: Any) -> Int32Value:
            if (status := self._status(request)) is _SERVICE_UNKNOWN:
                context.abort(*_UNKNOWN)
            return status

        def watch(request: StringValue, context: Any) -> Iterator[Int32Value]:
            yield (first := self._status(request))
            while context.is_active() and not self._leaving():
                time.sleep(_POLL_SECONDS)
            if (last := self._status(request)) is not first:
                yield last

        return _handlers(check, watch)

    def async_handlers(self) -> Any:
        async def check(request: StringValue, context: Any) -> Int32Value:
            if (status := self._status(request)) is _SERVICE_UNKNOWN:
                await context.abort(*_UNKNOWN)
            return status

        async def watch(request: StringValue, context: Any) -> AsyncIterator[Int32Value]:
            yield (first := self._status(request))
            while not self._leaving():
                await asyncio.sleep(_POLL_SECONDS)
            if (last := self._status(request)) is not first:
                yield last

        return _handlers(check, watch)


def _handlers(check: Any, watch: Any) -> Any:
    codecs = StringValue.FromString, Int32Value.SerializeToString
    methods: dict[str, Any] = {
        "Check": grpc.unary_unary_rpc_method_handler(check, *codecs),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *codecs),
    }
    return grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)
