"""The certificate files of a process, checked before gRPC gets them, since its own errors name no file."""

import os
import ssl
from pathlib import Path

import grpc

from dataservice.errors import DataServiceError, InvalidArgument, Unauthenticated, Unavailable

CA, CERT, KEY, MUTUAL = (f"DATASERVICE_TLS_{name}" for name in ("CA", "CERT", "KEY", "MUTUAL"))

_REJECTIONS = ("CERTIFICATE_VERIFY_FAILED", "Hostname Verification Check failed", "is not in peer certificate")
_HANG_UPS = ("Socket closed", "Connection reset", "Broken pipe", "Stream removed", "ALERT")
_MAX_FILE_BYTES = 4 << 20


def _read(variable: str) -> bytes | None:
    if not (path := os.environ.get(variable)):
        return None
    try:
        with Path(path).open("rb") as file:
            return file.read(_MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf")
    except OSError as error:
        shown = "its value, which must be a path" if "-----" in path or "\n" in path else repr(path)
        raise InvalidArgument(f"{_setting(variable)}: cannot read {shown}: {error.strerror}") from None


def _setting(variable: str) -> str:
    return f"--tls-{variable.rpartition('_')[2].lower()} or {variable}"


def _authorities() -> bytes | None:
    if (data := _read(CA)) is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(os.environ[CA])
        except ssl.SSLError:
            raise InvalidArgument(f"{_setting(CA)}: {os.environ[CA]!r} holds no certificate in PEM form") from None
    return data


def _identity() -> tuple[bytes, bytes] | None:
    """The key, and the chain of certificates."""
    key, chain = _read(KEY), _read(CERT)
    if key is None and chain is None:
        return None
    if key is None or chain is None:
        raise InvalidArgument(f"a certificate and its key go together: give {_setting(KEY if key is None else CERT)}")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(os.environ[CERT], os.environ[KEY], password="")
    except ssl.SSLError:
        raise InvalidArgument(
            f"{os.environ[CERT]!r} and {os.environ[KEY]!r} must be a certificate and its own key, "
            "in PEM form and without a password"
        ) from None
    return key, chain


def client_credentials() -> grpc.ChannelCredentials:
    return grpc.ssl_channel_credentials(_authorities(), *_identity() or ())


def server_credentials() -> grpc.ServerCredentials | None:
    """None, if this process has no certificate."""
    if (switch := os.environ.get(MUTUAL, "")) not in ("", "0", "1"):
        raise InvalidArgument(f"{MUTUAL} must be 1 or 0, not {switch!r}")
    identity, authorities, mutual = _identity(), _authorities(), switch == "1"
    if mutual and not (identity and authorities):
        raise InvalidArgument(f"mutual TLS needs {_setting(CA if identity else CERT)}")
    return identity and grpc.ssl_server_credentials([identity], authorities if mutual else None, mutual)


def explain(peer: str, details: str, secure: bool) -> DataServiceError:
    """Why gRPC could not connect. A server that dislikes us only hangs up, as one does that is going down."""
    if secure and any(sign in details for sign in _REJECTIONS):
        return Unauthenticated(
            f"the certificate of {peer} is not accepted. It must name that host, be in date, and be signed by an "
            f"authority in the file named by {CA} ({details})"
        )
    if secure and "WRONG_VERSION_NUMBER" in details:
        return Unauthenticated(f"{peer} does not speak TLS. Start it with --tls-cert and --tls-key")
    advice = ""
    if "failed to connect" in details and any(sign in details for sign in _HANG_UPS):
        mutual = f"If it uses mutual TLS, {CERT} and {KEY} must name a certificate that it accepts"
        advice = f". {mutual if secure else 'If it uses TLS, begin its address with grpc+tls://'}"
    return Unavailable(f"cannot reach {peer}: {details}{advice}")
