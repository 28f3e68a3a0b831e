"""Runs a script where only loopback exists, for libraries that might otherwise call out."""

import os
import shutil
import subprocess
import sys

import pytest

from support.processes import write_script

_PREFIX = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_OFFLINE = {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}


def run_offline(folder, source):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*_PREFIX, "true"]).returncode:
        pytest.skip("making a network namespace needs root and iproute2")
    kept = {k: v for k, v in os.environ.items() if not (k.startswith(("AWS_", "HF_")) or k.lower().endswith("_proxy"))}
    command = [*_PREFIX, sys.executable, write_script(folder, source)]
    environment = {**kept, **_OFFLINE, "HOME": str(folder)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, cwd=folder, env=environment)
    assert done.returncode == 0, done.stderr
