"""Runs programs where only loopback exists, for libraries that might otherwise call out."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.offline import can_seal, offline_environment, sealed
from support.processes import write_script

_SEALED_SECONDS = 540


def _skip_unless_allowed():
    if not can_seal():
        pytest.skip("making namespaces needs root or user namespaces, util-linux and iproute2")


def run_offline(folder, source):
    _skip_unless_allowed()
    command = [*sealed(), sys.executable, write_script(folder, source)]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=170, cwd=folder, env=offline_environment(folder)
    )
    assert done.returncode == 0, done.stderr


def run_sealed(folder, tests):
    """Runs a file of tests in namespaces of their own, so that they share one scheduler and leave nothing behind."""
    _skip_unless_allowed()
    options = ["-x", "-q", "--tb=short", "-p", "no:cacheprovider", f"--basetemp={folder / 'inside'}"]
    environment = offline_environment(folder, ("PYTEST_", "DATASERVICE_TOKEN"))
    environment |= {"SEALED": "1", "RAY_TMPDIR": "/run", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [*sealed(), sys.executable, "-m", "pytest", "-p", "pytest_timeout", *options, tests]
    done = subprocess.run(
        command,
        capture_output=True,
        text=True,
        timeout=_SEALED_SECONDS,
        cwd=folder,
        env=environment,
        start_new_session=True,  # a signal to a process group would cross the namespace
    )
    assert done.returncode == 0, done.stdout + done.stderr


def check_sealed():
    assert os.environ.get("SEALED"), "these tests run only through run_sealed"
    devices = subprocess.run(["ip", "-brief", "link", "show", "up"], capture_output=True, text=True, check=True).stdout
    assert [line.split()[0] for line in devices.splitlines()] == ["lo"]


def add_hosts(folder, addresses):
    """Gives the sealed loopback device more addresses, each with a name."""
    check_sealed()
    hosts = Path(folder) / "hosts"
    hosts.write_text("".join(f"{ip} {name}\n" for name, ip in {"localhost": "127.0.0.1", **addresses}.items()))
    subprocess.run(["mount", "--bind", hosts, "/etc/hosts"], check=True)
    for ip in addresses.values():
        subprocess.run(["ip", "address", "add", f"{ip}/32", "dev", "lo"], check=True)
