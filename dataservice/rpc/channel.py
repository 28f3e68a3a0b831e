"""A gRPC channel that connects once, shows the token and the protocol's version, and raises our errors."""

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import grpc
from google.protobuf.message import DecodeError

from dataservice import arguments, errors
from dataservice.rpc import checksums, forks, limits, tls
from dataservice.rpc.addresses import PROTOCOLS, join_address, split_address, uses_tls
from dataservice.rpc.diagnosis import Diagnosis
from dataservice.rpc.handshake import (
    CHALLENGE_KEY,
    NONCE_KEY,
    PROOF_KEY,
    SIGNATURE_KEY,
    ClientAuth,
    Credentials,
    new_nonce,
    same,
)
from dataservice.wire.messages import PROTOCOL_VERSION

VERSION_KEY = "dataservice-version"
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
_STREAM_GREETING_SECONDS = 4.0
_GREETING = "Greet"
"""No service has this call. The refusal of it carries the server's challenge."""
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
    ("grpc.max_send_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.max_receive_message_length", limits.MAX_MESSAGE_BYTES),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_time_ms", 20_000),
    ("grpc.keepalive_timeout_ms", 20_000),
]
SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.so_reuseport", 0),  # or two servers share a port in silence
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.absolute_max_metadata_size", limits.MAX_METADATA_BYTES),
    ("grpc.max_allowed_incoming_connections", limits.MAX_GRPC_CONNECTIONS),
    ("grpc.server_handshake_timeout_ms", int(1000 * limits.HANDSHAKE_SECONDS)),
    # By default it starts to cancel calls when 1,000 are queued, as when a new job wakes every worker.
    ("grpc.server.max_pending_requests", limits.MAX_GRPC_CONNECTIONS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * limits.MAX_GRPC_CONNECTIONS),
    ("grpc.max_connection_idle_ms", int(1000 * limits.IDLE_SECONDS)),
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


class _CredentialsRefused(errors.Unavailable):
    """The call did not run. The server has most likely restarted, so a new handshake will mend it."""


class _Pending:
    """A call that was begun, in whichever of its steps it is."""

    def __init__(self) -> None:
        self._cancelled = False
        self._step: Any = None

    def follow(self, step: Any, then: Callable[[Any], None]) -> None:
        self._step = step
        if self._cancelled:
            step.cancel()
        step.add_done_callback(then)

    def cancel(self) -> None:
        self._cancelled = True
        if self._step is not None:
            self._step.cancel()


class Channel:
    """Thread-safe. `service` is its name in protos/, and `noun` its name in errors if that is another.

    With `renews`, it connects anew after a call that timed out or came back garbled, as on a stalled or damaged link.
    With `advertised`, the server must be the one that goes by that address.
    """

    def __init__(
        self,
        service: str,
        address: str,
        protocol: str = "grpc",
        *,
        noun: str | None = None,
        renews: bool = False,
        client_auth: ClientAuth | None = None,
        advertised: str | None = None,
    ) -> None:
        arguments.one_of("protocol", protocol, PROTOCOLS)
        place = split_address(address)
        secure = protocol == "grpc+tls" or uses_tls(address)
        self.address = join_address(*place, secure)
        self._target = join_address(*place)
        self._tls_credentials = tls.client_credentials() if secure else None
        self._service = service
        self._lock = threading.RLock()
        self._noun = noun or service.lower()
        self._diagnosis = Diagnosis(self.address, f"the {self._noun} at {self.address}")
        self._channel: grpc.Channel | None = None
        self._methods: dict[str, Any] = {}
        self._closed = False
        self._renews = renews
        self._suspect: grpc.Channel | None = None
        self._former: grpc.Channel | None = None
        """It stays open for the calls that are still under way."""
        self._former_until = 0.0
        self._path = f"/dataservice.v1.{service}"
        self._client_auth = client_auth or ClientAuth()
        self._advertised = advertised
        self._credentials: Credentials | None = None

    def _method(self, shape: str, name: str, response: Any) -> Any:
        if not forks.may_call():
            raise errors.FailedPrecondition(forks.INHERITED)
        forks.note_use()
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
                self._former = self._channel
                self._channel = None
                self._suspect = None
                self._methods = {}
            if self._channel is None:
                self._channel = self._connect()
            if name not in self._methods:
                path = f"{self._path}/{name}"
                # gRPC would log a traceback for a damaged answer, so a single one is parsed later.
                parse = None if shape.endswith("unary") or not response else response.FromString
                self._methods[name] = getattr(self._channel, shape)(path, _serialize, parse)
            return self._methods[name]

    def _connect(self) -> grpc.Channel:
        if self._tls_credentials is None:
            return grpc.insecure_channel(self._target, _CHANNEL_OPTIONS)
        return grpc.secure_channel(self._target, self._tls_credentials, _CHANNEL_OPTIONS)

    def call(
        self, name: str, request: Any, response: type[Response], timeout: float | None, wait: bool = False
    ) -> Response:
        """With `wait`, it waits for the server to come up. An iterator is sent as a stream."""
        left = _countdown(timeout)

        def attempt(shape: str, credentials: Credentials) -> Response:
            with self.translating():
                method = self._method(shape, name, response)
                data, call = method.with_call(
                    request, timeout=left(), metadata=_metadata(credentials), wait_for_ready=wait
                )
            answer: Response = self._parse(data, call, credentials, response)
            return answer

        streamed = isinstance(request, Iterator)  # which cannot be sent twice
        if not streamed and (known := self._credentials) is not None:
            with contextlib.suppress(_CredentialsRefused):
                return attempt("unary_unary", known)
        try:
            return attempt("stream_unary" if streamed else "unary_unary", self._greet(left(), wait))
        except _CredentialsRefused:
            self._distrust()  # damage to gRPC's table of headers lasts as long as the connection
            raise

    def begin(
        self,
        name: str,
        request: Any,
        response: type[Response],
        timeout: float,
        done: Callable[[Response | errors.DataServiceError], None],
    ) -> Any:
        """Starts a call, which the returned object can `cancel()`. `done` may run in any thread, this one too."""
        pending = _Pending()
        left = _countdown(timeout)
        known = self._credentials

        def start(method: str, data: bytes, credentials: Credentials, then: Callable[[Any], Response | None]) -> None:
            with self.translating():
                send = self._method("unary_unary", method, response)
                call = send.future(data, timeout=left(), metadata=_metadata(credentials))
            pending.follow(call, functools.partial(settle, then, self._channel))

        def settle(then: Callable[[Any], Response | None], channel: grpc.Channel | None, call: Any) -> None:
            """`then` gives the answer, or starts the next step."""
            result: Response | errors.DataServiceError | None
            try:
                with self.translating(channel):
                    result = then(call)
            except errors.DataServiceError as error:
                result = error
            if result is not None:
                done(result)

        def greet() -> None:
            nonce = new_nonce()
            start(_GREETING, b"", Credentials(nonce), lambda call: ask(self._greeted(call.exception(), nonce)))

        def ask(credentials: Credentials) -> None:
            start(name, data, credentials, functools.partial(finish, credentials))

        def finish(credentials: Credentials, call: Any) -> Any:
            if call.code() == grpc.StatusCode.UNAUTHENTICATED:
                if credentials is known:
                    return greet()
                self._distrust()
            return self._parse(call.result(), call, credentials, response)

        data = _serialize(request)  # now, since the caller may change it
        if known is None:
            greet()
        else:
            ask(known)
        return pending

    def stream(self, name: str, request: Any, response: type | None) -> Any:
        """An iterator of responses, or of their bytes, with `cancel()`. Read it within `translating()`."""
        shape = "stream_stream" if isinstance(request, Iterator) else "unary_stream"
        credentials = self._greet(_STREAM_GREETING_SECONDS)
        with self.translating():
            return self._method(shape, name, response)(request, metadata=_metadata(credentials))

    def _greet(self, timeout: float | None, wait: bool = False) -> Credentials:
        nonce = new_nonce()
        refusal = None
        left = _countdown(timeout)
        if wait:  # gRPC would wait out a wrong TLS set-up too
            with contextlib.suppress(errors.Unavailable):
                return self._greet(timeout)
        with self.translating():
            try:
                method = self._method("unary_unary", _GREETING, None)
                method(b"", timeout=left(), metadata=_metadata(Credentials(nonce)), wait_for_ready=wait)
            except grpc.RpcError as error:
                refusal = error
            return self._greeted(refusal, nonce)

    def _greeted(self, refusal: Any, nonce: str) -> Credentials:
        if refusal is not None and refusal.code() != grpc.StatusCode.UNAUTHENTICATED:
            raise refusal
        challenge = "" if refusal is None else _trailer(refusal, CHALLENGE_KEY)
        try:
            credentials = self._client_auth.answer(
                challenge, self._path, nonce, self._noun, self.address, self._advertised
            )
        except errors.DataLoss:
            self._distrust()
            raise
        self._credentials = credentials
        return credentials

    def _parse(self, data: bytes | None, call: Any, credentials: Credentials, response: Any) -> Any:
        """Damage to gRPC's own framing can leave a call with a good status and no message.

        An answer without its signature is damaged too, or comes from a stranger who has taken the server's port.
        """
        with contextlib.suppress(DecodeError, errors.DataLoss):
            if data is not None and same(credentials.signature, _trailer(call, SIGNATURE_KEY)):
                return response.FromString(checksums.without_checksum(data, required=self._service == "Dispatcher"))
        self._distrust()
        raise errors.DataLoss(f"an answer of the {self._noun} at {self.address} arrived damaged")

    def _distrust(self) -> None:
        self._credentials = None
        self._suspect = self._channel if self._renews else None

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
        code = error.code()
        peer = f"the {self._noun} at {self.address}"
        if self._closed:
            return self._cancelled()
        if code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
            if _trailer(error, VERSION_KEY):  # the server's words, not gRPC's
                return errors.Unavailable(error.details())
            self._credentials = None  # whoever answers next must show the token before it is sent a request
            return self._diagnosis.explain(error.details() or "")
        if code == grpc.StatusCode.UNAUTHENTICATED:  # another token would have shown in the handshake
            self._credentials = None
            return _CredentialsRefused(f"{peer} has restarted, or a call to it arrived damaged")
        if code == grpc.StatusCode.DEADLINE_EXCEEDED:
            return errors.DeadlineExceeded(f"{peer} did not answer in time")
        if code == grpc.StatusCode.UNIMPLEMENTED:
            return errors.FailedPrecondition(f"the server at {self.address} is not a {self._noun} of this release")
        return _KINDS.get(code, errors.Internal)(error.details())

    def _cancelled(self) -> errors.Cancelled:
        return errors.Cancelled(f"the client of the {self._noun} at {self.address} was cancelled")

    def close(self) -> None:
        """Ends every call with Cancelled, and fails all later ones."""
        with self._lock:
            self._closed = True
            channels = [self._channel, self._former]
            self._channel = self._former = self._suspect = None
            self._methods.clear()
        for channel in filter(None, channels):
            channel.close()


def _metadata(credentials: Credentials) -> tuple[tuple[str, str], ...]:
    return (
        (*METADATA, (NONCE_KEY, credentials.nonce), (PROOF_KEY, credentials.proof)) if credentials.nonce else METADATA
    )


def _trailer(call: Any, name: str) -> str:
    return next((value for key, value in call.trailing_metadata() or () if key == name), "")


def _countdown(timeout: float | None) -> Callable[[], float | None]:
    began = time.monotonic()
    return lambda: None if timeout is None else timeout - (time.monotonic() - began)


def _serialize(message: Any) -> bytes:
    return message if isinstance(message, bytes) else checksums.serialize(message)
