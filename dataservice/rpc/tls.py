"""The certificate files of a process, checked before gRPC gets them, since its own errors name no file."""

import contextlib
import os
import ssl
from pathlib import Path
from typing import Any

import grpc

from dataservice.errors import InvalidArgument
from dataservice.rpc.addresses import TLS_CA_VARIABLE

CA = TLS_CA_VARIABLE
CERT, KEY, MUTUAL = (f"DATASERVICE_TLS_{name}" for name in ("CERT", "KEY", "MUTUAL"))

_OUT_OF_DATE = 9, 10  # OpenSSL's codes for too early and too late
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
    key = _read(KEY)
    chain = _read(CERT)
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
    identity = _identity()
    authorities = _authorities()
    mutual = switch == "1"
    if mutual and not (identity and authorities):
        raise InvalidArgument(f"mutual TLS needs {_setting(CA if identity else CERT)}")
    return identity and grpc.ssl_server_credentials([identity], authorities if mutual else None, mutual)


def names_host(host: str) -> bool:
    """Whether this process's certificate is good for that host. It raises for one that is out of date."""
    try:
        _show_to_self(host)
    except ssl.SSLCertVerificationError as error:
        if error.verify_code in _OUT_OF_DATE:
            raise InvalidArgument(f"{os.environ[CERT]!r}: the {error.verify_message}") from None
        if "mismatch" in error.verify_message:
            with contextlib.suppress(ssl.SSLError):  # gRPC also takes an IP address that is written as a name
                return ("DNS", host) in _show_to_self(None).get("subjectAltName", ())
    except (ssl.SSLError, ValueError):  # whatever else OpenSSL dislikes is for the clients to judge
        pass
    return True


def _show_to_self(host: str | None) -> dict[str, Any]:
    """A handshake in memory, which is the standard library's only way to check a certificate."""
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    asking = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(os.environ[CERT], os.environ[KEY], password="")
    asking.load_verify_locations(os.environ[CERT])
    asking.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
    asking.check_hostname = host is not None
    up = ssl.MemoryBIO()
    down = ssl.MemoryBIO()
    client = asking.wrap_bio(down, up, server_hostname=host)
    server = serving.wrap_bio(up, down, server_side=True)
    for side in (client, server) * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
    return client.getpeercert() or {}
