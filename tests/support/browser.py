"""Drives headless Chromium over its debugging pipe. Start it only where loopback is all there is."""

import base64
import contextlib
import itertools
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path

from support.processes import wait_until

CHROMIUM = shutil.which("chromium")
_FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync
    --disable-component-update --disable-extensions --disable-dev-shm-usage --hide-scrollbars --remote-debugging-pipe"""
_ON_PIPES = 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1'


class Browser:
    """`events` are all that the page has reported."""

    def __init__(self, folder):
        flags = [*_FLAGS.split(), f"--user-data-dir={folder}", *["--no-sandbox"] * (os.geteuid() == 0)]
        command = ["sh", "-c", _ON_PIPES, "sh", CHROMIUM, *flags, "about:blank"]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        self._numbers, self._unread, self._session, self.events = itertools.count(1), b"", {}, []

    def __enter__(self):
        pages = wait_until(
            lambda: [one for one in self.call("Target.getTargets")["targetInfos"] if one["type"] == "page"], 90
        )
        self._session = self.call("Target.attachToTarget", targetId=pages[0]["targetId"], flatten=True)
        for domain in ("Log", "Network", "Runtime"):
            self.call(f"{domain}.enable")
        return self

    def __exit__(self, *_):
        with self._process:
            self._process.stdin.close()  # at which it ends, and removes its temporary files
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(10)
            if self._process.returncode is None:
                os.killpg(self._process.pid, signal.SIGKILL)

    def call(self, method, **parameters):
        """Returns None for a call that failed, as one may while a page gives way to the next."""
        request = {"id": next(self._numbers), "method": method, "params": parameters, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != request["id"]:
            self.events.append(message)
        return message.get("result")

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1()
            assert data, "Chromium has ended"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def evaluate(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return answer and answer["result"].get("value")

    def wait_for(self, expression):
        return wait_until(lambda: self.evaluate(expression), 60)

    def wait_for_text(self, text):
        self.wait_for(f"document.body?.innerText.includes({json.dumps(text)})")

    def sign_in(self, token):
        self.wait_for("document.readyState === 'complete' && !!document.querySelector('#token')")
        self.evaluate(f"document.querySelector('#token').value = {json.dumps(token)}")
        self.evaluate("document.querySelector('button').click()")

    def resize(self, width, height, scheme="light"):
        self.call("Emulation.setDeviceMetricsOverride", width=width, height=height, deviceScaleFactor=1, mobile=False)
        self.call("Emulation.setEmulatedMedia", features=[{"name": "prefers-color-scheme", "value": scheme}])

    def screenshot(self, path):
        Path(path).write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))
