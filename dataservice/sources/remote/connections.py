"""Sends HTTP requests from any thread, on connections that stay open.

It uses `http.client`, which reads a body straight into its result on the calling thread. aiohttp, which fsspec uses,
copies a body several times on one thread for all, and every executor would have to import it.
"""

import base64
import collections
import contextlib
import functools
import http.client
import os
import re
import ssl
import threading
import time
import urllib.parse
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

from dataservice.sources.remote import faults

_MAX_IDLE_CONNECTIONS = 64
_MAX_IDLE_SECONDS = 20.0
"""A router may forget an idle connection without a word, and the next request on it would stall."""

_MAX_REDIRECTS = 10
_MAX_UNWANTED_BODY_BYTES = 64 << 10
_REDIRECTS = (301, 302, 303, 307, 308)
_LOGIN_HEADERS = ("authorization", "cookie", "proxy-authorization")
_SAFE_IN_URL = "%/:=&?~+!$,;'@()*"
_LONE_PERCENT = re.compile("%(?![0-9a-fA-F]{2})")

_Origin: TypeAlias = tuple[str, str]
"""The scheme, and the host with its port."""


class Response(NamedTuple):
    status: int
    headers: Any
    """A mapping that ignores the case of names."""
    body: bytes
    location: str | None
    """The last URL, if the request was redirected."""


class HttpError(Exception):
    def __init__(self, status: int, headers: Any = None) -> None:
        super().__init__(f"{status} {http.client.responses.get(status, '')}".strip())
        self.status = status
        self.headers = headers


def request(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None = None, max_bytes: int | None = None
) -> Response:
    """Follows redirects, and raises HttpError unless the last answer is a success.

    Args:
        max_bytes: No more of the answer's body is read.
    """
    headers = _with_login(url, headers)
    location = None
    cookies: dict[_Origin, dict[str, str]] = collections.defaultdict(dict)
    for _ in range(_MAX_REDIRECTS + 1):
        origin = _origin_of(url)
        cookie_header = {"Cookie": "; ".join(cookies[origin].values())} if cookies[origin] else {}
        status, answered, data = _exchange(method, url, {**cookie_header, **headers}, body, max_bytes)
        if 200 <= status < 300:
            return Response(status, answered, data, location)
        if status not in _REDIRECTS or not answered["Location"]:
            raise HttpError(status, answered)
        for cookie in answered.get_all("Set-Cookie", []):
            cookies[origin][cookie.partition("=")[0]] = cookie.partition(";")[0]
        location = urllib.parse.urljoin(url, answered["Location"])
        headers = _with_login(location, headers_for(location, url, headers))
        url = location
    raise http.client.HTTPException(f"more than {_MAX_REDIRECTS} redirects")


def headers_for(location: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    """The headers that may follow a redirect from `url` to `location`. A login stays with its own server."""
    if _origin_of(location) == _origin_of(url):
        return _with_login(url, headers)
    return {name: value for name, value in headers.items() if name.lower() not in _LOGIN_HEADERS}


def _with_login(url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
    parts = urllib.parse.urlsplit(url)
    if parts.username is None:
        return headers
    login = urllib.parse.unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
    return {**headers, "Authorization": f"Basic {base64.b64encode(login).decode()}"}


def _origin_of(url: str) -> _Origin:
    parts = urllib.parse.urlsplit(url)
    return parts.scheme, parts.netloc.rpartition("@")[2]


@functools.lru_cache(1024)
def _target_of(url: str) -> str:
    """The path and the query, as a request writes them. Escapes stay as they are, since a signature may cover them."""
    parts = urllib.parse.urlsplit(url)
    path = parts.path or "/"
    if "/." in path:
        path = urllib.parse.urljoin("http://host", path).removeprefix("http://host")  # resolves . and ..
    target = f"{path}?{parts.query}" if parts.query else path
    return urllib.parse.quote(_LONE_PERCENT.sub("%25", target), _SAFE_IN_URL)


def _exchange(
    method: str, url: str, headers: Mapping[str, str], body: bytes | None, max_bytes: int | None
) -> tuple[int, http.client.HTTPMessage, bytes]:
    origin = _origin_of(url)
    connection = _pool.take(origin)
    was_open = connection.sock is not None
    try:
        try:
            connection.request(method, _target_of(url), body, headers)
            response = connection.getresponse()
        except (ConnectionError, ssl.SSLEOFError):
            if not was_open:
                raise
            connection.close()  # a server may close an idle connection at any time, which is no fault
            connection.request(method, _target_of(url), body, headers)
            response = connection.getresponse()
        with response:
            data = _read_body(response, max_bytes if response.status < 300 else _MAX_UNWANTED_BODY_BYTES)
            is_reusable = response.isclosed() and not response.will_close
    except BaseException:
        connection.close()
        raise
    if is_reusable:
        _pool.give_back(origin, connection)
    else:
        connection.close()
    return response.status, response.headers, data


def _read_body(response: http.client.HTTPResponse, max_bytes: int | None) -> bytes:
    if max_bytes is None or (response.length is not None and response.length <= max_bytes):
        return response.read()
    data = response.read(max_bytes)
    if len(data) < max_bytes and response.length:
        raise http.client.IncompleteRead(data, response.length)
    return data


class _Pool:
    """The idle connections of this process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: dict[_Origin, list[tuple[float, http.client.HTTPConnection]]] = collections.defaultdict(list)
        self._tls: ssl.SSLContext | None = None

    def take(self, origin: _Origin) -> http.client.HTTPConnection:
        scheme, host = origin
        with self._lock:
            while self._idle[origin]:
                since, connection = self._idle[origin].pop()
                if time.monotonic() - since < _MAX_IDLE_SECONDS:
                    return connection
                connection.close()
            if scheme == "https" and self._tls is None:
                self._tls = ssl.create_default_context()
        if scheme == "https":
            return http.client.HTTPSConnection(host, timeout=faults.STALL_SECONDS, context=self._tls)
        if scheme == "http":
            return http.client.HTTPConnection(host, timeout=faults.STALL_SECONDS)
        raise http.client.InvalidURL(f"a redirect leads to the protocol {scheme!r}")

    def give_back(self, origin: _Origin, connection: http.client.HTTPConnection) -> None:
        with self._lock:
            self._idle[origin].append((time.monotonic(), connection))
            if sum(map(len, self._idle.values())) > _MAX_IDLE_CONNECTIONS:
                oldest = min(filter(None, self._idle.values()), key=lambda idle: idle[0][0])
                oldest.pop(0)[1].close()

    def close(self) -> None:
        """Takes no lock, since it runs after a fork. Closing a copy of a socket does not disturb the parent."""
        for idle in self._idle.values():
            for _, connection in idle:
                with contextlib.suppress(OSError):
                    connection.close()


def _start_anew() -> None:
    global _pool
    _pool.close()
    _pool = _Pool()


_pool = _Pool()
os.register_at_fork(after_in_child=_start_anew)
