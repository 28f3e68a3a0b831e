"""A gRPC channel that connects once, carries the protocol's version, and raises our errors."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from dataservice import arguments, errors
from dataservice.rpc import seal
from dataservice.rpc.addresses import PROTOCOLS, join_address, split_address
from dataservice.wire.messages import PROTOCOL_VERSION

VERSION_KEY = "dataservice-version"
MAX_MESSAGE_BYTES = 256 << 20
TRIES = 3
"""Damage on the way can pass for any error, so a running job believes one only after this many in a row."""

CODES: dict[type[errors.DataServiceError], grpc.StatusCode] = {
    errors.Cancelled: grpc.StatusCode.CANCELLED,
    errors.DataLoss: grpc.StatusCode.DATA_LOSS,
    errors.DeadlineExceeded: grpc.StatusCode.DEADLINE_EXCEEDED,
    errors.FailedPrecondition: grpc.StatusCode.FAILED_PRECONDITION,
    errors.InvalidArgument: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.ResourceExhausted: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
}
_KINDS = {code: kind for kind, code in CODES.items()}

_FORMER_SECONDS = 10.0
_GARBLED = {
    grpc.StatusCode.DATA_LOSS,
    grpc.StatusCode.DEADLINE_EXCEEDED,
    grpc.StatusCode.FAILED_PRECONDITION,
    grpc.StatusCode.INTERNAL,
    grpc.StatusCode.RESOURCE_EXHAUSTED,
    grpc.StatusCode.UNIMPLEMENTED,
    grpc.StatusCode.UNKNOWN,
}

_SHARED_OPTIONS = [
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
]
SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),  # or two servers share a port in silence
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
]
_CHANNEL_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]
METADATA = ((VERSION_KEY, str(PROTOCOL_VERSION)),)

Response = TypeVar("Response")


class Channel:
    """Thread-safe. `service` is its name in protos/, and `noun` its name in errors if that is another.

    With `renews`, it connects anew after a call that timed out or came back garbled, as on a stalled or damaged link.
    """

    def __init__(
        self, service: str, address: str, protocol: str = "grpc", *, noun: str | None = None, renews: bool = False
    ) -> None:
        arguments.one_of("protocol", protocol, PROTOCOLS)
        self.address = join_address(*split_address(address))
        self._service, self._lock = service, threading.RLock()
        self._noun = noun or service.lower()
        self._channel: grpc.Channel | None = None
        self._methods: dict[str, Any] = {}
        self._closed, self._renews = False, renews
        self._suspect: grpc.Channel | None = None
        self._former: grpc.Channel | None = None
        """It stays open for the calls that are still under way."""
        self._former_until = 0.0

    def _method(self, shape: str, name: str, response: Any) -> Any:
        with self._lock:
            if self._closed:
                raise self._cancelled()
            renew = self._channel is not None and self._channel is self._suspect
            if self._former is not None and (renew or time.monotonic() > self._former_until):
                # Closing waits for its callbacks, which may want this lock.
                threading.Thread(target=self._former.close, name="dataservice-close", daemon=True).start()
                self._former = None
            if renew:
                self._former_until = time.monotonic() + _FORMER_SECONDS
                self._former, self._channel, self._suspect, self._methods = self._channel, None, None, {}
            if self._channel is None:
                self._channel = grpc.insecure_channel(self.address, _CHANNEL_OPTIONS)
            if name not in self._methods:
                path = f"/dataservice.v1.{self._service}/{name}"
                parse = None if shape.endswith("unary") else response.FromString  # gRPC would log a traceback
                self._methods[name] = getattr(self._channel, shape)(path, _serialize, parse)
            return self._methods[name]

    def call(
        self, name: str, request: Any, response: type[Response], timeout: float | None, wait: bool = False
    ) -> Response:
        """With `wait`, it waits for the server to come up. An iterator is sent as a stream."""
        shape = "stream_unary" if isinstance(request, Iterator) else "unary_unary"
        with self.translating():
            method = self._method(shape, name, response)
            data = method(request, timeout=timeout, metadata=METADATA, wait_for_ready=wait)
        answer: Response = self._parse(data, response)
        return answer

    def _parse(self, data: bytes | None, response: Any) -> Any:
        """Damage to gRPC's own framing can leave a call with a good status and no message."""
        with contextlib.suppress(DecodeError, errors.DataLoss):
            if data is not None:
                return response.FromString(seal.unsealed(data, required=self._service == "Dispatcher"))
        self._suspect = self._channel if self._renews else None
        raise errors.DataLoss(f"an answer of the {self._noun} at {self.address} arrived damaged")

    def begin(
        self,
        name: str,
        request: Any,
        response: type[Response],
        timeout: float,
        done: Callable[[Response | errors.DataServiceError], None],
    ) -> Any:
        """Starts a call, which the returned object can `cancel()`. `done` may run in any thread, this one too."""

        def finish(call: Any) -> None:
            try:
                with self.translating(channel):
                    result = self._parse(call.result(), response)
            except errors.DataServiceError as error:
                result = error
            done(result)

        with self.translating():
            call = self._method("unary_unary", name, response).future(request, timeout=timeout, metadata=METADATA)
        channel = self._channel
        call.add_done_callback(finish)
        return call

    def stream(self, name: str, request: Any, response: type) -> Any:
        """An iterator of responses with `cancel()`. Read it within `translating()`."""
        shape = "stream_stream" if isinstance(request, Iterator) else "unary_stream"
        with self.translating():
            return self._method(shape, name, response)(request, metadata=METADATA)

    @contextlib.contextmanager
    def translating(self, channel: grpc.Channel | None = None) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            if self._renews and error.code() in _GARBLED:
                self._suspect = channel or self._channel
            raise self._translate(error) from None
        except grpc.FutureCancelledError:
            raise self._cancelled() from None
        except ValueError:  # what gRPC raises on a closed channel
            if self._closed:
                raise self._cancelled() from None
            if self._former_until:
                raise errors.Unavailable(f"the connection to the {self._noun} at {self.address} was renewed") from None
            raise

    def _translate(self, error: Any) -> errors.DataServiceError:
        code, peer = error.code(), f"the {self._noun} at {self.address}"
        if self._closed:
            return self._cancelled()
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            own = any(
                key == VERSION_KEY for key, _ in error.trailing_metadata() or ()
            )  # the server's words, not gRPC's
            return errors.Unavailable(error.details() if own else f"cannot reach {peer}: {error.details()}")
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineExceeded(f"{peer} did not answer in time")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return errors.FailedPrecondition(f"the server at {self.address} is not a {self._noun}")
        return _KINDS.get(code, errors.Internal)(error.details())

    def _cancelled(self) -> errors.Cancelled:
        return errors.Cancelled(f"the client of the {self._noun} at {self.address} was cancelled")

    def close(self) -> None:
        """Ends every call with Cancelled, and fails all later ones."""
        with self._lock:
            self._closed, channels = True, [self._channel, self._former]
            self._channel = self._former = self._suspect = None
            self._methods.clear()
        for channel in filter(None, channels):
            channel.close()


def _serialize(message: Any) -> bytes:
    return message if isinstance(message, bytes) else seal.serialize(message)
