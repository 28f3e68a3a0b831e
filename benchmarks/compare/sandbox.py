"""Starts each run in a fresh process that reaches only loopback, and leaves nothing of it behind."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.compare.entrants import ENTRANTS
from benchmarks.offline import can_seal, offline_environment, sealed

_ROOT = Path(__file__).resolve().parents[2]
_SETTINGS = {
    "RAY_TMPDIR": "/dev/shm",  # short enough for its sockets, and private to the run
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "TOKENIZERS_PARALLELISM": "false",  # every loader already has a process on each core
}
_DROPPED = ("DATASERVICE_", "PYTHONDONTWRITEBYTECODE", "XDG_")
_START_SECONDS = 90


def _environment(home: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(_ROOT), os.environ.get("PYTHONPATH")]))
    return offline_environment(home, _DROPPED) | _SETTINGS | {"PYTHONPATH": path}


def run_trial(workload: str, loader: str, folder: str, seconds: float, step_seconds: float | None) -> dict[str, Any]:
    """The run's figures, or why it is `missing` or has `failed`."""
    if ENTRANTS[loader].needs_isolation and not can_seal():
        return {"missing": "needs a network namespace: root or user namespaces, util-linux and iproute2"}
    request = {
        "workload": workload,
        "loader": loader,
        "folder": folder,
        "seconds": seconds,
        "step_seconds": step_seconds,
    }
    patience = _START_SECONDS + 10 * seconds
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, Path(home, "log").open("w+") as log:
        answer = Path(home, "outcome.json")
        command = [sys.executable, "-m", f"{__package__}.trial", json.dumps(request), str(answer)]
        process = subprocess.Popen(
            [*(sealed("/dev/shm") if can_seal() else []), *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home,
            env=_environment(home),
            start_new_session=True,
        )
        try:
            outcome = {"failed": f"exited with status {process.wait(patience)}"}
        except subprocess.TimeoutExpired:
            outcome = {"failed": f"did not finish in {patience:.0f} s"}
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        if answer.exists():
            outcome = json.loads(answer.read_text())
        if "failed" in outcome:
            print(Path(log.name).read_text(errors="replace")[-4000:], file=sys.stderr)
        return outcome
