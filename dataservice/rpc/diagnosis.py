"""Says why gRPC could not connect, and tells a wrong TLS set-up from a server that is down."""

import contextlib
import enum
import os
import re
import socket
import ssl
import time

from dataservice.errors import DataServiceError, Unauthenticated, Unavailable
from dataservice.rpc.addresses import split_address, uses_tls
from dataservice.rpc.tls import CA, CERT, KEY

_WRONG_HOST = ("Hostname Verification Check failed", "is not in peer certificate")
_HANG_UPS = ("Socket closed", "Connection reset", "Broken pipe", "Stream removed", "ALERT", "Handshake read failed")
_PREAMBLE = re.compile(r"^failed to connect.*?last error: \w+: (ipv[46]:\S+: )?(Failed to connect to remote host: )?")
_PROBE_SECONDS = 1.0
_PROBE_EVERY_SECONDS = 1.0


class _Handshake(enum.Enum):
    UNANSWERED = enum.auto()
    NOT_TLS = enum.auto()
    BROKEN_OFF = enum.auto()
    """The server began the handshake, and then hung up."""
    DONE = enum.auto()


class Diagnosis:
    """For one server. `peer` is its name in errors."""

    def __init__(self, address: str, peer: str) -> None:
        self._place = split_address(address)
        self._secure = uses_tls(address)
        self._peer = peer
        self._probe_at = 0.0
        self._found = _Handshake.UNANSWERED

    def explain(self, details: str) -> DataServiceError:
        """Unauthenticated, if trying again cannot help. It may take a second."""
        peer = self._peer
        reason = _PREAMBLE.sub("", details)
        if self._secure and (fault := self._certificate_fault(reason)):
            return Unauthenticated(f"the certificate of {peer} is not accepted: {fault}")
        hung_up = "failed to connect" in details and any(sign in reason for sign in _HANG_UPS)
        found = self._probe() if hung_up else _Handshake.UNANSWERED
        if self._secure and (found is _Handshake.NOT_TLS or "WRONG_VERSION_NUMBER" in reason):
            return Unauthenticated(f"{peer} does not speak TLS. Start it with --tls-cert and --tls-key, or use no TLS")
        if self._secure and found is _Handshake.BROKEN_OFF:
            held = f"does not accept {os.environ[CERT]!r}" if os.environ.get(CERT) else "this process has none"
            return Unauthenticated(
                f"{peer} demands a certificate, and {held}. {CERT} and {KEY} must name one that is in date, good for "
                "a client, and signed by an authority in that server's --tls-ca"
            )
        if not self._secure and found in (_Handshake.DONE, _Handshake.BROKEN_OFF):
            return Unauthenticated(
                f"{peer} speaks only TLS. Begin its address with grpc+tls://, and name its authority's file in {CA}"
            )
        if "http1.x server" in reason:
            reason = "that port serves web pages. A dispatcher's own is 5050 by default, and its page's 5080"
        return Unavailable(f"cannot reach {peer}: {reason}")

    def _certificate_fault(self, reason: str) -> str | None:
        if any(sign in reason for sign in _WRONG_HOST):
            return f"it does not name the host {self._place[0]}"
        if "CERTIFICATE_VERIFY_FAILED" not in reason:
            return None
        cause = reason.partition("CERTIFICATE_VERIFY_FAILED")[2].removesuffix(": OK").strip(":. ") or "it is not valid"
        trusted = f"{CA} names {os.environ[CA]!r}" if os.environ.get(CA) else f"{CA} is not set"
        return f"{cause}. It must be in date, and signed by an authority that this process trusts. {trusted}"

    def _probe(self) -> _Handshake:
        """A server that dislikes us only hangs up, as one does that is going down. But that one does so only once."""
        if time.monotonic() >= self._probe_at:
            deadline = time.monotonic() + _PROBE_SECONDS
            self._probe_at = deadline + _PROBE_EVERY_SECONDS
            self._found = _Handshake.UNANSWERED
            found = self._shake_hands(deadline)
            if found is not _Handshake.BROKEN_OFF or self._shake_hands(deadline) is found:
                self._found = found
        return self._found

    def _shake_hands(self, deadline: float) -> _Handshake:
        """It sends nothing after the handshake, so it need not know who answers."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
        context.set_alpn_protocols(["h2"])
        if self._secure:
            # From 1.3 on, a refusal comes after the handshake, and looks like a proxy whose server is down.
            context.maximum_version = ssl.TLSVersion.TLSv1_2
            with contextlib.suppress(KeyError, OSError):
                context.load_cert_chain(os.environ[CERT], os.environ[KEY], password="")
        timeout = max(deadline - time.monotonic(), 1e-3)
        try:
            with (
                socket.create_connection(self._place, timeout) as connection,
                context.wrap_socket(connection, do_handshake_on_connect=False) as session,
            ):
                return _outcome_of_handshake(session)
        except OSError:
            return _Handshake.UNANSWERED


def _outcome_of_handshake(session: ssl.SSLSocket) -> _Handshake:
    try:
        session.do_handshake()
    except TimeoutError:
        return _Handshake.UNANSWERED
    except OSError as error:
        server_has_answered = session.selected_alpn_protocol() is not None
        if server_has_answered:
            return _Handshake.BROKEN_OFF
        return _Handshake.NOT_TLS if "WRONG_VERSION_NUMBER" in str(error) else _Handshake.UNANSWERED
    return _Handshake.DONE
