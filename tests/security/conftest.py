import os
import secrets
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support.processes import Servers

from dataservice.rpc import tokens


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    monkeypatch.setattr(tokens, "_remembered", {})


@pytest.fixture(scope="session")
def guarded(tmp_path_factory):
    """One server of each kind, with a token from a file that was saved on Windows."""
    folder, token = tmp_path_factory.mktemp("guarded"), secrets.token_hex(16)
    (folder / "token").write_text(f"{token}\r\n", encoding="utf-8-sig", newline="")
    flags = "--port", 0, "--token-file", folder / "token"
    with Servers() as servers:
        dispatcher = servers.start("dispatcher", *flags, "--max-blob-bytes", 4 << 20)
        worker = servers.start("worker", *flags, "--dispatcher", dispatcher.address, "--executors", 1)
        coordination = servers.start("coordination", *flags)
        yield SimpleNamespace(token=token, dispatcher=dispatcher, worker=worker, coordination=coordination)


@pytest.fixture
def holder(guarded):
    """The same, for a test that holds the token."""
    tokens.remember(guarded.dispatcher.address, guarded.token)
    return guarded


@pytest.fixture
def last_words():
    """Runs a server that must end by itself, and fail."""

    def run(role, *flags, **variables):
        command = [sys.executable, "-m", f"dataservice.{role}", "--port=0", *map(str, flags)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env={**os.environ, **variables})
        assert (done.returncode > 0, done.stdout, "Traceback" in done.stderr) == (True, "", False), done.stderr
        return done.stderr

    return run
