"""Reads and writes "host:port", which may follow a protocol, as in "grpc+tls://host:port"."""

from dataservice.errors import InvalidArgument

TLS_CA_VARIABLE = "DATASERVICE_TLS_CA"
PROTOCOLS = ("grpc", "grpc+tls")

_TLS = "grpc+tls://"


def split_address(address: str) -> tuple[str, int]:
    if not isinstance(address, str):
        raise TypeError(f'an address is a string such as "localhost:5050", not {type(address).__name__}')
    host, _, port = address.strip().removeprefix(_TLS if uses_tls(address) else "grpc://").rpartition(":")
    if not host or "/" in host or not (port.isascii() and port.isdigit() and 0 < int(port[:6]) < 65536):
        raise InvalidArgument(f'{address!r} is not an address of the form "host:port", such as "localhost:5050"')
    return host.strip("[]"), int(port)


def uses_tls(address: str) -> bool:
    return address.strip().startswith(_TLS)


def join_address(host: str, port: int, tls: bool = False) -> str:
    return _TLS * tls + (f"[{host}]:{port}" if ":" in host else f"{host}:{port}")
