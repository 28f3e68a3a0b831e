"""A web server on loopback that serves a folder as an object store does, and notes what it has sent."""

import contextlib
import http.server
import re
import threading
from pathlib import Path


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        name = self.path.partition("?")[0].lstrip("/")
        path = self.server.folder / name
        if not path.is_file():
            self._answer(404, b"", {})
            return
        data = path.read_bytes()
        headers = {"ETag": f'"{hash(data)}"'} if self.server.tells_versions else {}
        asked = self.server.takes_ranges and re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (int(asked[1]), min(int(asked[2] or len(data)) + 1, len(data))) if asked else (0, len(data))
        if asked:
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        if self.command == "GET":
            self.server.sent.append((name, start, stop))
        self._answer(206 if asked else 200, data[start:stop], headers)

    do_HEAD = do_GET

    def _answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments):
        pass


class CountingStore(http.server.ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False
    takes_ranges = True
    tells_versions = True

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = Path(folder)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent = []
        """The name, start and stop of each answer."""
        self._thread = threading.Thread(target=self.serve_forever, args=[0.01])
        self._thread.start()

    def take_bytes_sent(self):
        sent, self.sent = self.sent, []
        return sum(stop - start for _, start, stop in sent)

    def __exit__(self, *arguments):
        self.shutdown()
        self._thread.join()
        super().__exit__(*arguments)
