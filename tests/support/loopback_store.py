"""An HTTP store on loopback, which records its requests and can behave as many real servers do.

Example:
    with LoopbackStore() as store:
        url = store.put("a.txt", b"text")
        store.faults = [503]
        assert list(ds.Dataset.from_text(url)) == ["text"]
"""

import contextlib
import email.utils
import gzip
import hashlib
import http.server
import itertools
import ssl
import threading
import urllib.parse
from typing import NamedTuple

HANG_UP = "hang up"
STALL = "stall"
CUT_SHORT = "cut short"
STALL_IN_BODY = "stall in the body"


class Request(NamedTuple):
    method: str
    path: str
    """Without the first slash, and unquoted."""
    query: dict
    headers: object
    body: bytes
    target: str
    """The path and the query, as they were sent."""
    client_port: int


class Reply(NamedTuple):
    status: int
    headers: dict | None = None
    body: bytes = b""


class LoopbackStore:
    """Change the attributes at any time. For another protocol, override `reply`.

    Attributes:
        requests: Every request so far.
        faults: The next GETs meet these in turn: a status, a Reply, or one of this module's constants.
        takes_ranges: Whether Range is honoured. If-Match never is.
        validators: The headers that name an object's version.
        compresses: "if accepted" or "always" sends gzip, as a web server's middleware does.
        intercept: A function that is given each request first. It may return a Reply.
    """

    def __init__(self, certificate=None):
        self.objects = {}
        self.requests = []
        self.faults = []
        self.takes_ranges = True
        self.validators = ("ETag", "Last-Modified")
        self.compresses = None
        self.intercept = lambda request: None
        self.closing = threading.Event()
        self._times = {}
        self._clock = itertools.count(1_700_000_000)
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.store = self
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.01])
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate)
            self._server.socket = context.wrap_socket(self._server.socket, server_side=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()

    def put(self, path, data):
        """Returns the object's URL."""
        self.objects[path] = data
        self._times[path] = next(self._clock)
        return f"{self.url}/{urllib.parse.quote(path)}"

    def etag(self, path):
        return f'"{hashlib.sha256(self.objects[path]).hexdigest()[:32]}"'

    def last_modified(self, path):
        return email.utils.formatdate(self._times[path], usegmt=True)

    def take_requests(self):
        """The requests since the last call."""
        requests = self.requests
        self.requests = []
        return requests

    def reply(self, request):
        if request.method == "PUT":
            self.put(request.path, request.body)
            return Reply(201)
        if request.path in self.objects:
            return self.reply_with_object(request.path, request.headers["Range"], request.headers["Accept-Encoding"])
        return self._index_page(request.path)

    def reply_with_object(self, path, wanted_range, accepted_encodings=None):
        data = self.objects[path]
        known = {"ETag": self.etag(path), "Last-Modified": self.last_modified(path)}
        headers = {name: known[name] for name in self.validators}
        status = 200
        if wanted_range and self.takes_ranges:
            first, last = map(int, wanted_range.removeprefix("bytes=").split("-"))
            if first >= len(data):
                return Reply(416)
            headers["Content-Range"] = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            status = 206
            data = data[first : last + 1]
        if self.compresses == "always" or (self.compresses and "gzip" in (accepted_encodings or "")):
            headers["Content-Encoding"] = "gzip"
            data = gzip.compress(data)
        return Reply(status, headers, data)

    def _index_page(self, path):
        """Like Apache's, it has links that sort the page, and one to the folder above."""
        folder = f"{path.rstrip('/')}/".lstrip("/")
        below = [name.removeprefix(folder).partition("/") for name in self.objects if name.startswith(folder)]
        if not below:
            return Reply(404)
        if path != folder:
            return Reply(301, {"Location": urllib.parse.quote(f"/{folder}")})
        links = [
            "?C=N;O=D",
            "#top",
            "../",
            "/",
            *sorted({urllib.parse.quote(name + slash) for name, slash, _ in below}),
        ]
        page = "<!DOCTYPE html>\n" + "".join(f'<a href="{link}">a link</a>\n' for link in links)
        return Reply(200, {"Content-Type": "text/html; charset=utf-8"}, page.encode())


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        store = self.server.store
        if store.closing.is_set():  # a later store may have got the same port
            self.close_connection = True
            return
        parts = urllib.parse.urlsplit(self.path)
        request = Request(
            self.command,
            urllib.parse.unquote(parts.path).removeprefix("/"),
            dict(urllib.parse.parse_qsl(parts.query)),
            self.headers,
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
            self.path,
            self.client_address[1],
        )
        store.requests.append(request)
        fault = store.faults.pop(0) if store.faults and self.command == "GET" else None
        if isinstance(fault, (int, Reply)):
            self._send(Reply(fault) if isinstance(fault, int) else fault)
        elif fault not in (HANG_UP, STALL):
            self._send(store.intercept(request) or store.reply(request), is_cut_short=fault is not None)
        if fault in (STALL, STALL_IN_BODY):
            store.closing.wait()
        if isinstance(fault, str):
            self.close_connection = True

    do_HEAD = do_POST = do_PUT = do_GET

    def _send(self, reply, is_cut_short=False):
        self.send_response(reply.status)
        for name, value in {"Content-Length": len(reply.body), **(reply.headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(reply.body[: len(reply.body) // 2] if is_cut_short else reply.body)

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, *arguments):
        pass
