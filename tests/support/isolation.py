"""Runs programs where only loopback exists, for libraries that might otherwise call out."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.processes import write_script

_PREFIX = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
_OFFLINE = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray probes for its own address
    "RAY_USAGE_STATS_ENABLED": "0",
}
_FOREIGN = ("AWS_", "HF_", "KUBE", "RAY_", "SLURM_")


def _skip_unless_allowed(prefix):
    if not (shutil.which("unshare") and shutil.which("ip")) or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("making a network namespace needs root and iproute2")


def _environment(home):
    # Without this file, Ray's head asks the metadata addresses of the clouds which one it is on.
    (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {k: v for k, v in os.environ.items() if not (k.startswith(_FOREIGN) or k.lower().endswith("_proxy"))}
    return {**kept, **_OFFLINE, "HOME": str(home)}


def run_offline(folder, source):
    _skip_unless_allowed(_PREFIX)
    command = [*_PREFIX, sys.executable, write_script(folder, source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=170, cwd=folder, env=_environment(folder))
    assert done.returncode == 0, done.stderr
