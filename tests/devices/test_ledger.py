import contextlib
import fcntl
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support.nvml import Card, uuid_of

from dataservice import errors
from dataservice.devices import ledger

VERSION_1 = (
    b'{"version": 1, "grants": {"train": {"gpus": ["@0", "@2"], "stopping": false}, '
    b'"caf\\u00e9": {"gpus": ["@1"], "stopping": true}}}\n'
)
for number in range(3):
    VERSION_1 = VERSION_1.replace(b"@%d" % number, uuid_of(number).encode())

WORKER = """
import os, resource, sys
from dataservice import errors
from dataservice.devices import GpuAllocator

allocator = GpuAllocator(name=sys.argv[1] or None)

def contend(folder, rounds):
    while rounds:
        try:
            gpu, = allocator.assign("turn", 1).allowed
        except errors.ResourceExhausted:
            continue
        os.mkdir(f"{folder}/{gpu.uuid}")  # fails if another process has the GPU too
        allocator.free_count()
        os.rmdir(f"{folder}/{gpu.uuid}")
        allocator.release("turn")
        rounds -= 1

for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except errors.DataServiceError as error:
        print(repr(error), flush=True)
"""


class Worker(subprocess.Popen):
    def send(self, expression):
        print(expression, file=self.stdin, flush=True)

    def ask(self, expression):
        self.send(expression)
        return self.stdout.readline().strip()


@pytest.fixture
def workers(host):
    """Processes that find the stand-in as they would the driver's library."""
    with contextlib.ExitStack() as stack:

        def start(name=""):
            command = [sys.executable, "-c", WORKER, name]
            worker = stack.enter_context(Worker(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            stack.callback(worker.kill)
            return worker

        yield start


def leave(host, data, file=None):
    host.ledger.mkdir(exist_ok=True)
    path = host.ledger / (file or f"named-{os.geteuid()}-w.grants")
    path.write_bytes(data)
    return path


@contextlib.contextmanager
def locking(path):
    descriptor = os.open(path, os.O_RDONLY)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    yield
    os.close(descriptor)


def test_processes_that_contend_never_hold_the_same_gpu(host, workers, tmp_path):
    host.has(Card(), Card())
    started = [workers() for _ in range(3)]
    assert [worker.ask("len(allocator.allowed())") for worker in started] == ["2"] * 3
    for worker in started:
        worker.send(f"contend({str(tmp_path)!r}, 25)")
    assert [worker.stdout.readline() for worker in started] == ["None\n"] * 3
    assert not os.listdir(host.ledger)


def test_a_killed_workers_grants_are_free_and_its_successor_recovers_them(host, workers, allocators):
    host.has(Card(), Card(), Card())
    worker, other = workers("w"), allocators()
    assert worker.ask("[len(allocator.assign(owner, 1).allowed) for owner in 'ab']") == "[1, 1]"
    with pytest.raises(errors.ResourceExhausted, match="2 requested, 1 available"):
        other.assign("c", 2)
    assert worker.ask("allocator.mark_stopping('a')") == "None"
    with pytest.raises(errors.DeadlineExceeded):
        other.assign("c", 2, timeout=0)
    with pytest.raises(errors.FailedPrecondition, match="running under the name 'w'"):
        allocators(name="w").recover(["a", "b"])
    worker.kill()
    worker.wait()
    assert other.free_count() == 3
    recovered = allocators(name="w").recover(["a", "b", "idle"])
    assert {owner: grant.allowed[0].index for owner, grant in recovered.items()} == {"a": 0, "b": 1}
    assert other.free_count() == 1


def test_a_grant_that_cannot_be_stored_is_rolled_back(host, workers, allocators):
    host.has(Card(), Card())
    worker = workers()
    worker.ask("allocator.assign('a', 1), resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))")
    assert "Unavailable('cannot use the GPU ledger" in worker.ask("allocator.assign('b', 1)")
    assert len(os.listdir(host.ledger)) == 1
    assert worker.ask("allocator.assigned('b'), allocator.free_count()") == "((), 1)"
    assert allocators().free_count() == 1
    assert worker.ask("allocator.release('a'), allocator.free_count()") == "(None, 2)"


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")
def test_workers_of_two_users_share_the_ledger(host, workers, allocators, monkeypatch):
    host.has(Card(), Card())
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        monkeypatch.setenv(ledger.FOLDER_VARIABLE, f"{folder}/ledger")
        worker, own = workers(), allocators()
        own.assign("a", 1)
        worker.ask("os.umask(0o077), os.setuid(65534)")
        assert worker.ask("allocator.assign('b', 1).allowed[0].index") == "1"
        assert own.free_count() == 0
        assert {path.stat().st_mode & 0o777 for path in Path(folder, "ledger").iterdir()} == {0o644}


def test_version_1_is_read_and_written(host, allocators):
    host.has(Card(), Card(), Card(), Card())
    path = leave(host, VERSION_1)
    with locking(path):
        assert [gpu.index for gpu in allocators().assigned()] == [0, 1, 2]
        with pytest.raises(errors.DeadlineExceeded):
            allocators().assign("new", 2, timeout=0)
    before, successor = path.stat().st_ino, allocators(name="w")
    assert [gpu.index for gpu in successor.recover({"train", "café"})["train"].allowed] == [0, 2]
    assert path.stat().st_ino != before
    assert path.read_bytes() == VERSION_1


@pytest.mark.parametrize(
    ("owner", "index", "fault"),
    [
        ("stranger", 1, "'stranger' is not known"),
        ("b", 3, "not allowed"),
        ("b", 9, "not allowed"),
        ("b", 2, "already assigned"),
        ("b", 0, "already assigned"),
    ],
)
def test_recovery_applies_nothing_of_a_record_with_one_fault(host, allocators, owner, index, fault):
    host.has(Card(), Card(), Card(), Card())
    grants = {name: {"gpus": [uuid_of(gpu)], "stopping": False} for name, gpu in [("a", 0), (owner, index)]}
    data = json.dumps({"version": 1, "grants": grants}).encode()
    path = leave(host, data)
    allocators([2]).assign("other", 1)
    successor = allocators([0, 1, 2], name="w")
    with pytest.raises(errors.FailedPrecondition, match=fault):
        successor.recover(["a", "b"])
    assert (successor.assigned("a"), successor.free_count(), path.read_bytes()) == ((), 2, data)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (VERSION_1[:40], "damaged"),
        (b"[]", "damaged"),
        (b"[" * 100_000, "damaged"),
        (VERSION_1.replace(b"true", b"1"), "damaged"),
        (VERSION_1 + b" " * ledger.MAX_RECORD_BYTES, "damaged"),
        (b'{"version": 2}', "version 2.*Upgrade"),
    ],
    ids=range(6),
)
def test_an_unreadable_file_stops_grants_only_while_its_writer_lives(host, allocators, data, message):
    host.has(Card())
    path, allocator = leave(host, data, "1-x.grants"), allocators()
    with locking(path), pytest.raises(errors.DataServiceError, match=f"1-x.grants.*{message}"):
        allocator.assign("a", 1)
    assert allocator.assign("a", 1).allowed
    assert not path.exists()


def test_stray_files_do_no_harm_and_a_deleted_record_comes_back(host, allocators):
    host.has(Card())
    leave(host, b"{", "torn.draft")
    notes = leave(host, b"kept", "notes.txt")
    os.mkfifo(host.ledger / "pipe.grants")
    (host.ledger / "link.grants").symlink_to(notes)
    allocator = allocators()
    allocator.assign("a", 1)
    (record,) = set(host.ledger.iterdir()) - {notes}
    record.unlink()
    assert (allocator.free_count(), allocators().free_count(), notes.read_bytes()) == (0, 0, b"kept")


def test_a_ledger_that_stays_locked_is_an_error(host, allocators, monkeypatch):
    host.has(Card())
    host.ledger.mkdir()
    monkeypatch.setattr(ledger, "LOCK_SECONDS", 0.01)
    with locking(host.ledger), pytest.raises(errors.Unavailable, match="kept it locked"):
        allocators().assign("a", 1)
