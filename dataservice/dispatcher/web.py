"""Serves HTTP on the dispatcher's event loop: one request a connection, with limits on size, number and time."""

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import Callable
from http import HTTPStatus
from typing import NamedTuple

import h11

from dataservice.rpc import tls
from dataservice.rpc.limits import HANDSHAKE_SECONDS, MAX_METADATA_BYTES

logger = logging.getLogger("dataservice.dispatcher")

MAX_CONNECTIONS = 128
MAX_BODY_BYTES = 4096  # a form that holds the longest token

_READ_BYTES = 1024
_RETRY_SECONDS = 0.1
_ALWAYS = (
    ("Connection", "close"),
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Referrer-Policy", "no-referrer"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
)


class Request(NamedTuple):
    method: str
    path: str
    headers: dict[str, str]
    """By names in lower case."""
    body: bytes


class Response(NamedTuple):
    status: int
    body: bytes = b""
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()


def tls_context() -> ssl.SSLContext:
    """From the files that the gRPC server has checked and uses."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(os.environ[tls.CERT], os.environ[tls.KEY], password="")
    if os.environ.get(tls.MUTUAL) == "1":
        context.load_verify_locations(os.environ[tls.CA])
        context.verify_mode = ssl.CERT_REQUIRED
    return context


async def serve(
    listener: socket.socket,
    context: ssl.SSLContext | None,
    answer: Callable[[Request], Response],
    seconds: float = HANDSHAKE_SECONDS,
) -> None:
    """Until it is cancelled. Each connection has `seconds` in all, and the oldest makes way for a new one."""
    loop = asyncio.get_running_loop()
    connections: dict[asyncio.Task[None], None] = {}

    def begin(connection: socket.socket) -> None:
        task = loop.create_task(_converse(connection, context, answer))
        connections[task] = None
        timer = loop.call_later(seconds, task.cancel)

        def end(_: object) -> None:
            timer.cancel()
            connections.pop(task)
            connection.close()

        task.add_done_callback(end)

    listener.setblocking(False)
    try:
        while True:
            try:
                begin((await loop.sock_accept(listener))[0])
            except OSError:  # such as too many open files
                await asyncio.sleep(_RETRY_SECONDS)
            await asyncio.sleep(0)  # or a flood would keep the dispatcher's calls waiting
            if len(connections) > MAX_CONNECTIONS:
                (oldest := next(iter(connections))).cancel()
                await asyncio.wait([oldest])
    finally:
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)
        listener.close()


async def _converse(
    connection: socket.socket, context: ssl.SSLContext | None, answer: Callable[[Request], Response]
) -> None:
    loop = asyncio.get_running_loop()
    reader = asyncio.StreamReader(_READ_BYTES)
    protocol = asyncio.StreamReaderProtocol(reader)
    http = h11.Connection(h11.SERVER, MAX_METADATA_BYTES)
    with contextlib.suppress(OSError):
        transport, _ = await loop.connect_accepted_socket(lambda: protocol, connection, ssl=context)
        writer = asyncio.StreamWriter(transport, protocol, reader, loop)
        wants_body = True
        try:
            try:
                request = await _read(http, reader)
                response = answer(request)
                wants_body = request.method != "HEAD"
            except h11.RemoteProtocolError as error:  # its text may quote the token
                response = Response(error.error_status_hint)
            except OSError:
                raise
            except Exception:
                logger.exception("the page failed")
                response = Response(HTTPStatus.INTERNAL_SERVER_ERROR)
            writer.write(_encode(http, response, wants_body))
            writer.close()
            await writer.wait_closed()
        finally:
            if connection.fileno() >= 0:
                transport.abort()


async def _read(http: h11.Connection, reader: asyncio.StreamReader) -> Request:
    async def next_event() -> object:
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await reader.read(_READ_BYTES))
        return event

    if not isinstance(head := await next_event(), h11.Request):
        raise ConnectionResetError
    headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
    body = b""
    if "transfer-encoding" in headers:
        raise h11.RemoteProtocolError("the body's size is not given", HTTPStatus.LENGTH_REQUIRED)
    if int(headers.get("content-length", "0")[:20]) > MAX_BODY_BYTES:
        raise h11.RemoteProtocolError("the body is too large", HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    while isinstance(part := await next_event(), h11.Data):
        body += part.data
    return Request(head.method.decode(), head.target.decode("latin-1").partition("?")[0], headers, body)


def _encode(http: h11.Connection, response: Response, wants_body: bool) -> bytes:
    reason = HTTPStatus(response.status).phrase
    body = response.body or f"{reason}\n".encode()
    headers = [*_ALWAYS, *response.headers, ("Content-Type", response.content_type), ("Content-Length", str(len(body)))]
    return http.send(h11.Response(status_code=response.status, reason=reason, headers=headers)) + body * wants_body
