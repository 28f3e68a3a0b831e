"""`map(gpus=...)` on real workers, whose pynvml reads a stand-in for the driver."""

import itertools
import os
import random
import signal
import subprocess
import sys

import pytest
from support import nvml
from support.equality import assert_same
from support.nvml import GIB, Card, uuid_of
from support.processes import Tally, wait_until

from dataservice import Dataset, errors
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.devices import DeviceResolver, GpuAllocator
from dataservice.rpc.channel import Channel

pytestmark = pytest.mark.long


@pytest.fixture
def host(tmp_path_factory):
    with nvml.stand_in(tmp_path_factory) as host:
        host.has(Card(free=3 * GIB), Card(), Card(free=70 * GIB))  # a trainer is on the first
        yield host


def sees(*earlier):
    return *earlier, os.environ.get("CUDA_VISIBLE_DEVICES")


def free_count():
    with GpuAllocator() as allocator:
        return allocator.free_count()


def test_a_gpu_step_is_a_stage_of_its_own_and_changes_no_element():
    dataset = Dataset.range(99).map(abs).batch(4).map(sum, gpus=2).map(int)
    assert list(dataset) == [sum(range(99)[at : at + 4]) for at in range(0, 99, 4)]
    assert len(dataset) == 25
    assert "stage 1, on workers, with 2 GPUs each: splits of 32 samples\n  stage 0 -> map(sum, gpus=2)\n" in (
        dataset.explain()
    )


def test_only_the_gpu_stage_sees_a_gpu_and_jobs_share_the_grant_until_the_last_ends(host, servers, tmp_path):
    dispatcher, loads = servers.dispatcher(), Tally(tmp_path)
    worker = servers.worker(dispatcher, executors=2)
    dataset = (
        Dataset.range(300)
        .map(lambda _: sees())
        .map(lambda earlier, model: (model, *sees(*earlier)), setup=lambda: loads.add(os.getpid()), gpus=1)
        .map(lambda earlier: sees(*earlier))
    )
    channel = Channel("Dispatcher", dispatcher.address)
    with dataset.distribute(dispatcher.address) as train, dataset.take(9).distribute(dispatcher.address) as validation:
        ((executor, *seen),) = {*train, *train}
        ((other_executor, *other_seen),) = set(validation)
        assert seen == other_seen == ["", uuid_of(1), ""]
        assert loads.lines == [str(executor), str(other_executor)]
        assert free_count() == 2

        def shown():
            gpus = channel.call("GetOverview", pb.GetOverviewRequest(), pb.Overview, 30).workers[0].load.gpus
            return [gpu.granted for gpu in gpus] == [False, True, False]

        wait_until(shown)
        elements = iter(train)
        next(elements)
        os.kill(executor, signal.SIGKILL)
        assert [element[1:] for element in elements] == [("", uuid_of(1), "")] * 299
    channel.close()
    wait_until(lambda: free_count() == 3)
    assert DeviceResolver({"worker": worker.address}).locality("GPU:2", "worker").uuid == uuid_of(2)


def test_cpu_workers_feed_gpu_workers_which_never_share_a_gpu_and_may_die(host, servers):
    dispatcher = servers.dispatcher()
    flags = ["--dispatcher", dispatcher.address, "--executors", 1, "--gpus"]
    _, *on_gpus = (servers.start("worker", *flags, gpus) for gpus in ("", "1,2", "1,2"))
    samples = Dataset.from_shards(range(6), lambda n: range(500 * n)).shuffle(40).filter(lambda x: x % 3).batch(8)
    dataset = samples.map(lambda batch: batch * random.random(), gpus=1)
    with dataset.distribute(dispatcher.address, prefetch_bytes=20_000, timeout=120) as loader:
        batches = iter(loader)
        received = list(itertools.islice(batches, 100))
        wait_until(lambda: free_count() == 1)
        on_gpus[0].kill()
        assert_same([*received, *batches], list(dataset))
    with samples.map(lambda _: sees(), gpus=2).distribute(dispatcher.address, timeout=120) as loader:
        assert {frozenset(seen.split(",")) for (seen,) in loader} == {frozenset({uuid_of(1), uuid_of(2)})}
    with pytest.raises(errors.ResourceExhausted, match=r"no worker can run map\(abs, gpus=3\).*3 requested, \d avail"):
        list(samples.map(abs, gpus=3).distribute(dispatcher.address, timeout=120))


def test_a_worker_refuses_a_gpu_that_its_host_lacks(host):
    command = [sys.executable, "-m", "dataservice.worker", "--gpus", "7"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1
    assert done.stderr.startswith("dataservice worker: ")
    assert "7" in done.stderr


def test_a_step_keeps_its_gpu_before_a_snapshot_and_after_an_edit_but_has_none_within_another(
    host, servers, tmp_path, monkeypatch
):
    dispatcher = servers.dispatcher()
    servers.start("worker", "--dispatcher", dispatcher.address, "--executors", 1, "--gpus", 1)
    monkeypatch.syspath_prepend(tmp_path)
    dataset = Dataset.range(3).map(lambda _: sees(), gpus=1)
    with dataset.snapshot(tmp_path / "kept").distribute(dispatcher.address, timeout=120) as first:
        assert list(first) == [(uuid_of(1),)] * 3
        (tmp_path / "edited.py").touch()
        with dataset.distribute(dispatcher.address, timeout=120) as second:
            assert list(second) == [(uuid_of(1),)] * 3
            with pytest.raises(errors.FailedPrecondition, match="gets no GPU"):
                list(Dataset.range(1).flat_map(lambda _: dataset).distribute(dispatcher.address, timeout=120))
    wait_until(lambda: free_count() == 3)
