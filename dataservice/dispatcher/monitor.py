"""The dispatcher's live page and metrics: who may see them, and what each path holds."""

import asyncio
import base64
import functools
import hashlib
import json
import secrets
import socket
import time
import urllib.parse
from collections.abc import Callable
from http import HTTPStatus
from importlib import resources

from dataservice._protos import dispatcher_pb2 as pb
from dataservice.dispatcher import web
from dataservice.dispatcher.activity import HISTORY_SECONDS, Activity
from dataservice.dispatcher.web import Request, Response
from dataservice.rpc.handshake import ServerAuth, same

MAX_JOBS = 200
MAX_WORKERS = 500
"""How many jobs and workers the page lists."""

_SAMPLE_SECONDS = 1.0
_COST = 0.02  # the share of the event loop's time that sampling may take
_RESTARTED = "The dispatcher has restarted since you signed in, and a restart ends every sign-in."
_CHALLENGE = ("WWW-Authenticate", 'Bearer realm="dataservice"')


@functools.cache
def _document(name: str, status: int, notice: str = "") -> Response:
    """With the style and the script inside it, which are all that its policy allows."""
    folder = resources.files("dataservice.dispatcher") / "page"
    html = (folder / name).read_text("utf-8").replace("<!-- notice -->", notice)
    policy = ["default-src 'none'", "connect-src 'self'", "form-action 'self'", "img-src data:", "base-uri 'none'"]
    policy += ["frame-ancestors 'none'", "require-trusted-types-for 'script'"]
    for tag, file in (("style", "page.css"), ("script", "page.js")):
        text = (folder / file).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{text}</{tag}>")
        policy.append(f"{tag}-src 'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'")
    headers = ("Content-Security-Policy", "; ".join(policy)), _CHALLENGE
    return Response(status, html.encode(), "text/html; charset=utf-8", headers)


def _cookies(request: Request) -> list[str]:
    return [cookie.strip() for cookie in request.headers.get("cookie", "").split(";")]


class Monitor:
    def __init__(
        self, auth: ServerAuth, overview: Callable[[], pb.Overview], listener: socket.socket, secure: bool
    ) -> None:
        self._auth = auth
        self._overview = overview
        self._listener = listener
        self._context = web.tls_context() if secure else None
        self._activity = Activity()
        # A browser sends a host's cookies to all its ports. So this is not the token, and opens only this page.
        self._cookie_prefix = f"dataservice-{listener.getsockname()[1]}="
        self._cookie = self._cookie_prefix + secrets.token_urlsafe(32)

    async def run(self) -> None:
        """Until it is cancelled."""
        await asyncio.gather(self._sample(), web.serve(self._listener, self._context, self._answer))

    async def _sample(self) -> None:
        while True:
            began = time.thread_time()
            self._activity.observe(self._overview(), time.monotonic())
            await asyncio.sleep(max(_SAMPLE_SECONDS, (time.thread_time() - began) / _COST))

    def _answer(self, request: Request) -> Response:
        if (request.method, request.path) == ("POST", "/"):
            return self._sign_in(request)
        if not self._admits(request):
            if request.path == "/":
                was_signed_in = any(cookie.startswith(self._cookie_prefix) for cookie in _cookies(request))
                return _document("login.html", HTTPStatus.UNAUTHORIZED, _RESTARTED if was_signed_in else "")
            return Response(HTTPStatus.UNAUTHORIZED, b"the token is missing or wrong\n", headers=(_CHALLENGE,))
        if request.method not in ("GET", "HEAD"):
            return Response(HTTPStatus.METHOD_NOT_ALLOWED, headers=(("Allow", "GET, HEAD"),))
        if request.path == "/":
            return _document("index.html", HTTPStatus.OK)
        if request.path == "/live":
            return Response(HTTPStatus.OK, self._live(), "application/json")
        if request.path == "/metrics":
            from dataservice.dispatcher import metrics  # slow to import, and often never needed

            return Response(HTTPStatus.OK, metrics.exposition(self._activity), metrics.CONTENT_TYPE)
        return Response(HTTPStatus.NOT_FOUND)

    def _admits(self, request: Request) -> bool:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        signed_in = any(same(self._cookie, cookie) for cookie in _cookies(request))
        return self._auth.admits(token.strip() if scheme.lower() == "bearer" else "") or signed_in

    def _sign_in(self, request: Request) -> Response:
        form = dict(urllib.parse.parse_qsl(request.body.decode("latin-1")))
        if not self._auth.admits(form.get("token", "").strip()):
            return _document("login.html", HTTPStatus.UNAUTHORIZED, "That is not this service's token.")
        cookie = f"{self._cookie}; HttpOnly; SameSite=Strict"
        if self._context is not None:
            cookie += "; Secure"
        return Response(HTTPStatus.SEE_OTHER, headers=(("Location", "./"), ("Set-Cookie", cookie)))

    def _live(self) -> bytes:
        activity = self._activity
        now = self._activity.history[-1].time
        recent = (point for point in activity.history if now - point.time <= HISTORY_SECONDS)
        live = {
            "address": self._auth.advertised,
            "summary": activity.summary,
            "jobs": activity.jobs[:MAX_JOBS],
            "workers": activity.workers[:MAX_WORKERS],
            "stuck": activity.stuck,
            "ended_jobs": activity.ended_jobs,
            "events": activity.events,
            "history": [[value and round(value, 3) for value in (now - point.time, *point[1:])] for point in recent],
        }
        return json.dumps(live, separators=(",", ":")).encode()
