"""The page's port gives nothing away without the token, and no caller can tie it up."""

import asyncio
import contextlib
import json
import socket
import urllib.parse

import pytest
from support.page import ask, page_port

from dataservice.dispatcher import web

PATHS = ("/", "/live", "/metrics", "/page.js", "/../monitor.py")


@pytest.fixture
def port(guarded):
    return page_port(guarded.dispatcher)


def sign_in(port, token):
    return ask(port, "/", method="POST", body=urllib.parse.urlencode({"token": token}))


def test_every_path_is_refused_without_the_token(guarded, port):
    cookies = [{"Cookie": f"dataservice-{port}={value}"} for value in ("", "é", guarded.token)]
    for shown in ({}, {"token": ""}, {"token": guarded.token[:-1]}, {"token": "é" * 32}, *cookies):
        for path in (*PATHS, f"/live?token={guarded.token}"):
            for method in ("GET", "HEAD", "POST", "DELETE"):
                refusal = ask(port, path, method=method, **shown)
                assert refusal.status == 401, (method, path, shown)
                assert guarded.dispatcher.address not in refusal.text
                assert guarded.token[:-1] not in refusal.text + str(refusal.headers)
    assert [ask(port, path, guarded.token).status for path in PATHS] == [200, 200, 200, 404, 404]
    assert ask(port, "/live", guarded.token, "DELETE").status == 405


def test_signing_in_gives_a_cookie_that_is_not_the_token(guarded, port):
    refusal = sign_in(port, guarded.token + "x")
    assert (refusal.status, refusal.headers["Set-Cookie"]) == (401, None)
    welcome = sign_in(port, f" {guarded.token}\n")
    cookie, *attributes = welcome.headers["Set-Cookie"].split("; ")
    assert (welcome.status, attributes) == (303, ["HttpOnly", "SameSite=Strict"])
    assert guarded.token not in str(welcome.headers)
    assert json.loads(ask(port, "/live", Cookie=f"other=1; {cookie}").text)["address"] == guarded.dispatcher.address
    assert ask(port, "/live", Cookie=cookie[:-1]).status == 401
    policy = ask(port, "/", Cookie=cookie).headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 4097\r\n\r\n", 413),
        (b"POST / HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n", 411),
        (b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: -1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: ".ljust((16 << 10) + 1, b"x"), 431),
        (b"\x16\x03\x01\x02\x00", 400),
    ],
    ids=["large body", "endless body", "negative size", "large head", "TLS"],
)
def test_a_large_or_broken_request_is_refused_before_the_rest_has_come(guarded, port, start, status):
    with socket.create_connection(("127.0.0.1", port), 60) as connection, connection.makefile("rb") as answer:
        connection.sendall(start)
        assert int(answer.readline().split()[1]) == status
    assert ask(port, "/live", guarded.token).status == 200


@contextlib.asynccontextmanager
async def serving(seconds):
    listener, writers = socket.create_server(("127.0.0.1", 0), backlog=1024), []
    server = asyncio.create_task(web.serve(listener, None, lambda request: web.Response(200), seconds))

    async def connect(data):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(data)
        return reader, writer

    yield connect
    for writer in writers:
        writer.close()
    server.cancel()
    await asyncio.wait([server])
    assert (listener.fileno(), asyncio.all_tasks()) == (-1, {asyncio.current_task()})


def test_a_sender_that_never_finishes_is_cut_off():
    async def check():
        async with serving(0.2) as connect:
            reader, writer = await connect(b"GET /")
            with contextlib.suppress(ConnectionError):
                while not reader.at_eof():
                    writer.write(b"x")
                    await writer.drain()
                    await asyncio.sleep(0.05)
                assert await reader.read() == b""

    asyncio.run(check())


def test_the_oldest_idle_connection_makes_way():
    async def check():
        async with serving(3600) as connect:
            idle = [await connect(b"") for _ in range(web.MAX_CONNECTIONS)]
            reader, _ = await connect(b"GET / HTTP/1.0\r\n\r\n")
            assert (await reader.read()).startswith(b"HTTP/1.1 200")
            assert await idle[0][0].read() == b""
            idle[1][1].write(b"GET / HTTP/1.0\r\n\r\n")
            assert (await idle[1][0].read()).startswith(b"HTTP/1.1 200")

    asyncio.run(check())
