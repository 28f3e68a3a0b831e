"""Makes gRPC servers that check the token before they read a request, whatever calls are added to them."""

import logging
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc

from dataservice.rpc.channel import METADATA, SERVER_OPTIONS
from dataservice.rpc.handshake import CHALLENGE_KEY, NONCE_KEY, PROOF_KEY, SIGNATURE_KEY, ServerAuth, new_nonce
from dataservice.rpc.health import Health

_REFUSAL = grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong"


class _Verdict(NamedTuple):
    admitted: bool
    trailers: tuple[tuple[str, str], ...] = ()


class _Judge:
    def __init__(self, auth: ServerAuth) -> None:
        self._auth = auth
        self._nonce = new_nonce()  # so a proof is worth nothing once this process has ended

    def _judge(self, details: Any) -> _Verdict:
        metadata = dict(details.invocation_metadata or ())
        service = details.method.rpartition("/")[0]
        if NONCE_KEY not in metadata:
            scheme, _, token = metadata.get("authorization", "").partition(" ")
            return _Verdict(self._auth.admits(token if scheme.lower() == "bearer" else ""))
        exchange = service, metadata[NONCE_KEY], self._nonce
        if (signature := self._auth.signature(*exchange, metadata.get(PROOF_KEY, ""))) is not None:
            return _Verdict(True, ((SIGNATURE_KEY, signature),))
        return _Verdict(False, (*METADATA, (CHALLENGE_KEY, self._auth.challenge(*exchange))))


def _with_behaviour(handler: Any, wrap: Callable[[Any], Any]) -> Any:
    """Wraps a call that has one answer. A stream follows a handshake of its own, and needs no signature."""
    if handler is None or handler.response_streaming:
        return handler
    make: Any = (
        grpc.stream_unary_rpc_method_handler if handler.request_streaming else grpc.unary_unary_rpc_method_handler
    )
    behaviour = wrap(handler.unary_unary or handler.stream_unary)
    return make(behaviour, handler.request_deserializer, handler.response_serializer)


class _ThreadedGuard(_Judge, grpc.ServerInterceptor):
    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        admitted, trailers = self._judge(handler_call_details)

        def refuse(requests: Any, context: Any) -> Any:
            context.set_trailing_metadata(trailers)
            context.abort(*_REFUSAL)

        def with_signature(behaviour: Any) -> Any:
            def answer(request: Any, context: Any) -> Any:
                context.set_trailing_metadata(trailers)
                return behaviour(request, context)

            return answer

        if not admitted:
            return grpc.stream_unary_rpc_method_handler(refuse)  # gRPC reads a stream only when it is asked to
        return _with_behaviour(continuation(handler_call_details), with_signature)


class _AsyncGuard(_Judge, grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        admitted, trailers = self._judge(handler_call_details)

        async def refuse(requests: Any, context: Any) -> Any:
            await context.abort(*_REFUSAL, trailers)

        def with_signature(behaviour: Any) -> Any:
            async def answer(request: Any, context: Any) -> Any:
                context.set_trailing_metadata(trailers)
                return await behaviour(request, context)

            return answer

        if not admitted:
            return grpc.stream_unary_rpc_method_handler(refuse)
        return _with_behaviour(await continuation(handler_call_details), with_signature)


def threaded_server(auth: ServerAuth, health: Health, max_calls: int) -> grpc.Server:
    threads = ThreadPoolExecutor(max_calls, "grpc")
    handlers = [health.threaded_handlers()]
    return grpc.server(threads, handlers, [_ThreadedGuard(auth)], SERVER_OPTIONS, maximum_concurrent_rpcs=max_calls)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """A send fails when its caller has hung up. gRPC logs an ExecuteBatchError if it sees that before the hang-up."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))


def async_server(auth: ServerAuth, health: Health) -> grpc.aio.Server:
    """Its handlers must be coroutines."""
    logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
    return grpc.aio.server(handlers=[health.async_handlers()], interceptors=[_AsyncGuard(auth)], options=SERVER_OPTIONS)
