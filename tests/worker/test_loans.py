"""No slot is freed or used again while a reader may still read it, and its memory is given back in the end."""

import collections
import contextlib
import itertools
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from support.processes import shared_bytes, statuses, wait_until, write_script

import dataservice as ds
from dataservice import Dataset
from dataservice._protos.worker_pb2 import GetElementRequest, GetElementResponse
from dataservice.errors import Cancelled
from dataservice.rpc import connection
from dataservice.worker.core.commands import SendFrame
from dataservice.worker.core.readers import Reader
from dataservice.worker.core.slots import SlotTable

pytestmark = pytest.mark.linux

MEGABYTE = 1 << 20
NUMBERED = Dataset.range(10**6).map(lambda i: np.full(MEGABYTE // 8, i + 1)).with_options(split_size=2)


class PausedCopy:
    """Holds up the first copy out of a lent frame, as if its rank had been stopped in the middle of it."""

    def __init__(self, monkeypatch):
        self._picked = connection.picked
        self._first = threading.Lock()
        self._reached = threading.Event()
        self.may_go_on = threading.Event()
        monkeypatch.setattr(connection, "picked", self._pause_and_pick)

    def _pause_and_pick(self, frame, part, allocate):
        if self._first.acquire(blocking=False):
            self.lent = frame.data
            self.original = bytes(frame.data)
            self._reached.set()
            self.may_go_on.wait()
            del self.lent
        return self._picked(frame, part, allocate)

    def wait(self):
        assert self._reached.wait(60)

    def is_intact(self):
        return bytes(self.lent) == self.original


@pytest.fixture
def service(servers):
    dispatcher = servers.dispatcher()
    dispatcher.worker = servers.worker(dispatcher)
    return dispatcher


@pytest.mark.parametrize("event", ["task deleted", "worker stopped", "connection lost"])
def test_a_frame_stays_whole_while_a_rank_copies_from_it(service, monkeypatch, event):
    paused = PausedCopy(monkeypatch)
    with contextlib.ExitStack() as stack:
        share = {"job_name": "j", "num_consumers": 2, "timeout": 60}
        slow, fast = (
            stack.enter_context(NUMBERED.distribute(service.address, consumer_index=rank, **share)) for rank in (0, 1)
        )
        stack.callback(paused.may_go_on.set)
        waiting = threading.Thread(target=take_one, args=(slow,))
        waiting.start()
        paused.wait()
        elements = iter(fast)
        next(elements)
        if event == "worker stopped":
            service.worker.send_signal(signal.SIGINT)
            service.worker.wait()
        elif event == "task deleted":
            slow.close()
            fast.close()
            wait_until(lambda: not statuses(service)[0].tasks)
        else:
            slow.close()
            assert [element[0] for element in itertools.islice(elements, 40)] == list(range(4, 84, 2))
        assert paused.is_intact()
    waiting.join()
    if event != "worker stopped":
        wait_until(lambda: not shared_bytes(service.worker.pid))


def take_one(loader):
    with contextlib.suppress(Cancelled):
        next(iter(loader))


def test_the_batches_of_a_killed_reader_are_freed_while_its_job_goes_on(service, tmp_path):
    script = """
        import itertools, sys
        import dataservice as ds

        loader = ds.from_dataset_id(sys.argv[1], sys.argv[2], job_name="j")
        elements = iter(loader)
        kept = list(itertools.islice(elements, 120))
        print("kept", flush=True)
        input()
    """
    dataset_id = ds.register_dataset(service.address, NUMBERED)
    command = [sys.executable, write_script(tmp_path, script), service.address, dataset_id]
    with ds.from_dataset_id(service.address, dataset_id, job_name="j"):
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
            reader.stdout.readline()
            assert shared_bytes(service.worker.pid) >= 80 * MEGABYTE
            reader.kill()
        wait_until(lambda: shared_bytes(service.worker.pid) < 50 * MEGABYTE)
        assert statuses(service)[0].tasks


def test_a_slot_that_another_reader_has_borrowed_is_handed_over_as_a_copy():
    """Its owner could write to it, or free it."""
    queue = collections.deque()
    table = SlotTable(0, sys.maxsize, lambda: 0.0, queue)
    slot = table.take(0, 0)
    table.filled(slot, 9999)
    borrower, owner = (Reader(number, True, "", queue) for number in range(2))
    for reader in borrower, owner:
        reader.offer_file(1, table)
        reader.file_shared(queue.pop(), succeeded=True)
    borrower.show(GetElementResponse(task_id=1), slot, None)
    assert queue.pop().response.read_only
    owner.hand_over(GetElementResponse(task_id=1), slot)
    assert isinstance(queue.pop(), SendFrame)
    borrower.take_back(1, slot.address.number)
    slot.unpin_for_reader()
    owner.hand_over(GetElementResponse(task_id=1), slot)
    lent = queue.pop().response
    assert (lent.slot_bytes, lent.read_only) == (9999, False)


def test_a_first_fetch_is_lent_and_a_slot_that_its_owner_has_damaged_costs_only_a_connection(service):
    with NUMBERED.distribute(service.address) as loader, contextlib.ExitStack() as stack:
        (task,) = wait_until(loader._job.links.tasks)
        owner, neighbour, remote = (connection.connect(task.endpoints, name, None) for name in ("shm", "shm", "tcp"))
        for one in owner, neighbour, remote:
            stack.callback(one.finish)
        owner.send(GetElementRequest(task_id=task.task_id, session=5, subscribe={"budget_bytes": 1}))
        frame = owner.receive().frame
        part = {"first_split": frame.first_split, "elements": [0]}
        fetch = GetElementRequest(task_id=task.task_id, session=5, fetch={"parts": [part]})
        neighbour.send(fetch)
        assert neighbour.receive().response.slot_bytes
        frame.data[:8] = bytes(8)
        remote.send(fetch)
        with pytest.raises(ds.errors.Unavailable):
            remote.receive()
        assert next(iter(loader))[0] == 1
        assert service.worker.poll() is None


def test_a_forked_child_keeps_the_batches_that_its_parent_lets_go_of(cluster, tmp_path):
    script = """
        import itertools, os, sys
        import numpy as np
        import dataservice as ds

        dataset = ds.Dataset.range(10**6).map(lambda i: np.full(2**17, i + 1)).with_options(split_size=1)
        elements = iter(dataset.distribute(sys.argv[1], prefetch_bytes=4 << 20))
        kept = list(itertools.islice(elements, 60))
        wait, go_on = os.pipe()
        if not (child := os.fork()):
            os.read(wait, 1)
            os._exit(0 if all((element == i + 1).all() for i, element in enumerate(kept)) else 1)
        del kept
        for _ in itertools.islice(elements, 100):
            pass
        os.write(go_on, b"x")
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        input()
    """
    command = [sys.executable, write_script(tmp_path, script), cluster.address]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as parent:
        assert parent.stdout.readline() == "0\n"
        wait_until(lambda: shared_bytes(parent.pid) < 30 * MEGABYTE)
        parent.communicate("\n")
    assert parent.returncode == 0
