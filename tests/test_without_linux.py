"""The path for macOS, and the option --without-linux that runs it here. Each test starts a Python without Linux."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from support import without_linux
from support.processes import is_gone, run_python, wait_until, write_script

from dataservice import linux


@pytest.fixture
def state():
    with tempfile.TemporaryDirectory(prefix="ds-", dir="/tmp") as folder:
        yield Path(folder)


@pytest.fixture
def run(tmp_path, state):
    def run(source):
        done = run_python(write_script(tmp_path, source), env=os.environ | without_linux.variables(state), cwd=tmp_path)
        return done.stdout.splitlines()

    return run


def left_in_run_folder(state):
    return sorted(path.name for path in state.glob("dataservice-*/*"))


def test_the_guard_catches_each_kind_of_use_by_the_product_also_in_a_child_process(run, state, tmp_path):
    uses = """
        import contextlib, ctypes, fcntl, os, pathlib, socket, sys

        os.listdir("/proc/self/fd")  # a test may
        calls = [
            "pathlib.Path('/proc/self/maps').read_text()",
            "os.readlink('/proc/self/fd/1')",
            "os.path.exists('/sys/devices')",
            "open('/dev/fd/1')",
            "ctypes.CDLL(None).memfd_create",
            "ctypes.CDLL(None).prctl",
            "socket.socket(socket.AF_UNIX).bind(chr(0) + f'dataservice-test-{os.getpid()}')",
            "socket.socket(socket.AF_UNIX).bind('x' * 104)",
            "socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)",
            "fcntl.fcntl(1, 1034)",
        ]
        for call in calls:
            with contextlib.suppress(Exception):
                eval(call, vars() | {"__name__": "dataservice.guilty"})
        assert not hasattr(os, "waitid") and not hasattr(socket, "SO_PEERCRED")
        from dataservice import linux
        assert (linux.IS_LINUX, sys.platform) == (False, "linux")
    """
    write_script(tmp_path, uses, "uses.py")
    run("import subprocess, sys; subprocess.run([sys.executable, 'uses.py'], env={}, check=True)")
    caught = [line.removeprefix("dataservice.guilty uses ") for line in (state / "uses").read_text().splitlines()]
    assert caught == [
        *("/proc/self/maps", "/proc/self/fd/1", "/sys/devices", "/dev/fd/1", "memfd_create", "prctl"),
        *("an abstract socket", "a socket's path that is too long", "SOCK_SEQPACKET", "fcntl command 1034"),
    ]


def test_windows_gets_one_clear_error_at_import():
    program = "import sys; sys.platform = 'win32'; import dataservice"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.splitlines()[-1].startswith("ImportError: dataservice runs on Linux and macOS")


def test_a_pipeline_runs_in_new_interpreters_shares_its_cache_and_leaves_no_file(run, state):
    source = """
        import os, sys
        import dataservice as ds
        from dataservice import linux

        def make(number):
            with open("made", "a") as made:
                made.write(f"{number}\\n")
            return number, "--forked" in sys.orig_argv, "DATASERVICE_HANDED_TOKEN" in os.environ

        dataset = ds.Dataset.range(200).map(make).cache().shuffle().with_options(split_size=10)
        with dataset.distribute(executors=2, timeout=100) as loader:
            for _ in range(3):
                assert sorted(loader) == [(number, True, False) for number in range(200)]
        print(len(open("made").readlines()) < 220, any(linux.fast_paths().values()))
        try:
            list(dataset.distribute(executors=2, transport="shm", timeout=100))
        except ds.errors.FailedPrecondition as error:
            print(error)
    """
    assert run(source) == ["True False", 'transport="shm" needs Linux. Use transport="auto"']
    wait_until(lambda: not left_in_run_folder(state))
    assert not (state / "uses").exists()


@pytest.mark.parametrize("victim", ["program", "starter"])
def test_an_executor_that_holds_the_gil_does_not_outlive_a_kill(tmp_path, state, victim):
    source = """
        import ctypes, os
        import dataservice as ds

        def hang(number):
            print(os.getpid(), flush=True)
            ctypes.PyDLL(None).sleep(1000)

        list(ds.Dataset.range(1).map(hang).distribute(executors=1))
    """
    command = [sys.executable, write_script(tmp_path, source)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | without_linux.variables(state)) as program:
        try:
            executor = psutil.Process(int(program.stdout.readline()))
            os.kill(program.pid if victim == "program" else executor.ppid(), signal.SIGKILL)
            wait_until(lambda: is_gone(executor))
        finally:
            program.kill()
    wait_until(lambda: not left_in_run_folder(state))


def test_a_fork_reads_from_its_own_position_also_in_a_file_that_was_deleted_or_replaced(run):
    source = """
        import os, pathlib
        from dataservice.executor import open_files

        files = []
        for name in ("kept", "deleted", "replaced"):
            pathlib.Path(name).write_text(name)
            files.append(open(name, "rb", buffering=0))
            files[-1].read(1)
        os.unlink("deleted")
        os.unlink("replaced")
        pathlib.Path("replaced").write_text("another text")
        positions = open_files.positions()
        if child := os.fork():
            os.waitpid(child, 0)
        else:
            open_files.reopen(positions)
        print(*(file.read().decode() for file in files))
    """
    assert run(source) == ["ept eleted eplaced"] * 2


def test_names_that_a_killed_process_has_left_count_for_nothing_and_live_ones_are_kept(run, state):
    source = """
        import errno, os, signal, socket
        from dataservice import linux, run_folder

        def take():
            listener = socket.socket(socket.AF_UNIX)
            linux.listen_privately(listener, "name", 8)
            return listener, run_folder.Hold("name")

        if not (child := os.fork()):
            listener, hold = take()
            open(hold.data_path, "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        os.waitpid(child, 0)
        print(linux.is_name_held("name"))
        listener, hold = take()
        linux.clean_up_after_processes()
        print(linux.is_name_held("name"), os.path.exists(hold.data_path))
        try:
            take()
        except OSError as error:
            print(errno.errorcode[error.errno])
    """
    assert run(source) == ["False", "True False", "EADDRINUSE"]


@pytest.mark.parametrize("kind", ["open to others", "link"])
def test_a_run_folder_that_is_not_private_is_refused(run, state, tmp_path, kind):
    folder = state / f"dataservice-{os.geteuid()}"
    if kind == "link":
        folder.symlink_to(tmp_path)
    else:
        folder.mkdir()
        folder.chmod(0o755)
    source = """
        import dataservice as ds

        try:
            list(ds.Dataset.range(3).map(abs).cache())
        except ds.errors.DataServiceError as error:
            print(error)
    """
    assert "must be a folder that only you can use" in run(source)[0]


def test_a_server_gets_more_than_256_open_files_where_the_hard_limit_is_refused(monkeypatch):

    limits = [(256, resource.RLIM_INFINITY)]

    def set_limit(_, limit):
        if limit[0] == resource.RLIM_INFINITY:
            raise ValueError("current limit exceeds maximum limit")
        limits.append(limit)

    monkeypatch.setattr(resource, "getrlimit", lambda _: limits[-1])
    monkeypatch.setattr(resource, "setrlimit", set_limit)
    linux.allow_many_open_files()
    assert limits[-1] == (10_240, resource.RLIM_INFINITY)


def test_a_data_loader_forks_the_program_only_if_it_is_told_to(run):
    pytest.importorskip("torch")
    source = """
        import json
        import dataservice as ds

        class Inherits:
            def __len__(self):
                return 1

            def __getitem__(self, index):
                return "only_in_the_" + "program" in dir(json)

        json.only_in_the_program = True
        for context in (None, "fork"):
            print(*ds.DataLoader(Inherits(), None, num_workers=1, multiprocessing_context=context))
    """
    assert run(source) == ["False", "True"]


def test_no_epoch_is_begun_early_so_a_rewritten_file_is_read_anew_and_nothing_runs_twice(run):
    source = """
        from pathlib import Path
        import dataservice as ds

        def read(number):
            with open("calls", "a") as calls:
                calls.write(f"{ds.context().epoch}\\n")
            return Path("value").read_text()

        with ds.Dataset.range(50).map(read).distribute(executors=1, timeout=100) as loader:
            for value in "abc":
                Path("value").write_text(value)
                print(*set(loader))
        print(len(Path("calls").read_text().split()))
    """
    assert run(source) == ["a", "b", "c", "150"]


def test_a_snapshot_does_not_depend_on_the_files_that_stand_in_for_linux(run):
    source = """
        from pathlib import Path
        import dataservice as ds

        list(ds.Dataset.range(9).map(abs).cache().snapshot("first").map(str).cache().snapshot("second"))
        for record in Path().glob("*/*/dependencies/*"):
            print(record.read_text())
    """
    lines = run(source)
    assert lines
    assert not [line for line in lines if "/dev/fd" in line or "/dataservice-" in line]
