"""Real server processes, and waiting on what they do."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import psutil

import dataservice as ds
from dataservice import linux
from support import without_linux


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.01)
    return result


class Gate:
    """Holds up user code in any process until the test opens it."""

    def __init__(self, folder):
        self._open, self._reached = Path(folder) / "open", Path(folder) / "reached"

    def wait(self):
        self._reached.touch()
        wait_until(self._open.exists, 120)

    def wait_for_arrival(self):
        wait_until(self._reached.exists)

    def open(self):
        self._open.touch()


class Tally:
    """Collects lines from any process. Given an epoch, it leaves out what is computed ahead for the next."""

    def __init__(self, folder, epoch=None):
        self._file, self._epoch = Path(folder) / "tally", epoch
        self._file.touch()

    def add(self, value):
        if self._epoch is None or self._epoch == ds.context().epoch:
            with self._file.open("a") as file:
                file.write(f"{value}\n")
        return value

    @property
    def lines(self):
        return self._file.read_text().splitlines()


def free_port(passed=0):
    """Below the range that the kernel hands out, so that no other socket takes it meanwhile."""
    share = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 4
    for port in range(20_000 + 3000 * share + os.getpid() % 50 + passed, 32_000):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("no port is free")


class Servers(contextlib.ExitStack):
    def start(self, role, *flags, prefix=()):
        command = [*prefix, sys.executable, "-m", f"dataservice.{role}", *map(str, flags)]
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd="/"))
        self.callback(process.kill)
        process.ready_line = process.stdout.readline()
        process.address = process.ready_line.split()[-1]
        return process

    def dispatcher(self, *flags, port=0):
        return self.start("dispatcher", "--port", port, *flags)

    def worker(self, dispatcher, executors=1):
        return self.start(
            "worker", "--dispatcher", getattr(dispatcher, "address", dispatcher), "--executors", executors
        )


def statuses(service):
    with ds.DispatcherClient(service.address) as dispatcher:
        addresses = [worker.address for worker in dispatcher.get_workers()]
    found = []
    for address in addresses:
        with ds.WorkerClient(address) as worker:
            found.append(worker.get_status())
    return found


def shared_bytes(pid, name="dataservice-frames"):
    """The memory behind the process's memory files of this name."""
    files = {}
    for link in Path(f"/proc/{pid}/fd").glob("*"):
        with contextlib.suppress(OSError):
            if name in os.readlink(link):
                files[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(files.values())


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def write_script(folder, source, name="train.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*arguments, **options):
    done = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=170, **options
    )
    assert done.returncode == 0, done.stderr
    return done


def customize_servers(folder, source):
    """Runs `source` first in every server and executor that a script in `folder` starts.

    It sees `module`, the one that the process runs, such as "dataservice.executor".
    """
    prelude = "import sys\nmodule = sys.orig_argv[2] if sys.orig_argv[1:2] == ['-m'] else None\n"
    if without_linux.is_on():  # this file hides that one
        prelude = f"import runpy\nrunpy.run_path({without_linux.SITE_FILE!r})\n{prelude}"
    write_script(folder, prelude + textwrap.dedent(source), "sitecustomize.py")


def rank_variables(rank=0, size=2):
    """The environment of a rank of a run on one machine, whose ranks share a cluster."""
    launcher = {"RANK": rank, "WORLD_SIZE": size, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    return os.environ | {name: str(value) for name, value in (launcher | {"MASTER_PORT": os.getpid()}).items()}


@functools.cache
def worker_pid():
    """In an executor. Its ancestors are its template (only on Linux), the starter and the worker."""
    return psutil.Process().parents()[2 if linux.IS_LINUX else 1].pid
