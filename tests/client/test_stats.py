"""`stats()` measures the work that was planted, and its verdict follows from the figures alone.

The sleeps here are the work, and nothing waits by them. A busy machine only adds to them, so they are lower bounds.
"""

import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import wait_until
from support.proxy import OUTSIDE, Proxy

from dataservice import Dataset, DispatcherClient
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client.read.meter import Interruption
from dataservice.client.stats import Stats
from dataservice.dataset.dataset import plan_of
from dataservice.rpc.addresses import split_address
from dataservice.rpc.channel import Channel


def costing(seconds, name):
    def step(x):
        time.sleep(seconds)
        return x

    step.__qualname__ = name
    return step


def read(loader, batches, step_seconds=0.0):
    """Returns the stats, once the workers have reported what they did for the batches."""
    for _ in itertools.islice(loader, batches):
        time.sleep(step_seconds)
    wait_until(lambda: loader.stats()["step_seconds"])
    return loader.stats()


def test_a_slow_trainers_time_is_not_counted_as_a_wait(cluster):
    with Dataset.range(10**9).map(abs).batch(32).distribute(cluster, transport="tcp") as loader:
        stats = read(loader, 20, step_seconds=0.02)
    assert stats["elements"] == 20
    assert stats["seconds"] * (1 - stats["wait_share"]) >= 19 * 0.02
    assert stats["network_bytes"] == stats["bytes"] >= 20 * 32 * 8


def test_a_slow_steps_time_is_counted_for_that_step(cluster):
    dataset = Dataset.range(8 * 32).map(abs).filter(costing(0.004, "decode")).map(int).batch(32)
    with dataset.distribute(cluster) as loader:
        read(loader, 8)
        wait_until(lambda: loader.stats()["step_seconds"].get("filter(decode)", 0) >= 0.8 * 8 * 32 * 0.004)
        stats = loader.stats()
    assert {"map(abs)", "map(int)"} < stats["step_seconds"].keys()
    assert (stats["workers"], stats["executors"], stats["network_bytes"]) == (1, 2, 0)
    assert loader.stats()["step_seconds"], "the figures outlast the job"


def test_steps_of_one_name_are_counted_apart(cluster):
    dataset = Dataset.range(10**9)
    for name in ("read", "decode", "crop", "decode"):
        dataset = dataset.map(costing(0.001, name))
    with dataset.batch(32).distribute(cluster) as loader:
        assert {"map(decode)", "map(decode) #2"} < read(loader, 2)["step_seconds"].keys()


class SlowLink(Proxy):
    BYTES_PER_SECOND = 4e6

    def _strike(self, outward, size):
        time.sleep(size / self.BYTES_PER_SECOND)


def test_a_slow_links_bytes_are_counted(servers):
    dispatcher = servers.dispatcher()
    servers.start("worker", "--dispatcher", dispatcher.address, "--executors", 1, "--advertise", OUTSIDE)
    with DispatcherClient(dispatcher.address, timeout=60) as client:
        (worker,) = wait_until(client.get_workers)
    dataset = Dataset.range(10**9).map(lambda x: np.full(1024, x)).batch(8)
    link = SlowLink(split_address(worker.endpoints.tcp)[1])
    with contextlib.closing(link), dataset.distribute(dispatcher.address, transport="tcp", compression=None) as loader:
        stats = read(loader, 20)
    assert link.bytes_out >= stats["network_bytes"] == stats["bytes"] >= 20 * 8 * 1024 * 8


def judged(dataset, busy, worker_seconds=0, network_bytes=0, budgeted=False, workers=4, waited=9):
    usage = pb.Usage(waited_seconds=waited, running_seconds=11, elements=99, bytes=10**9, network_bytes=network_bytes)
    work = pb.JobOverview(
        workers=workers, executors=2 * workers, step_seconds=busy, worker_seconds=worker_seconds or sum(busy.values())
    )
    return Stats(plan_of(dataset), usage, 1.0, work, budgeted).as_dict()


@pytest.mark.parametrize(
    ("arguments", "bottleneck", "words"),
    [
        ({"busy": {1: 76, 0: 4}}, "map(abs)", "95% of the workers' time, and the loop waited 80% of the time; 22 wor"),
        ({"busy": {1: 8}, "waited": 1.1}, "trainer", "waited 1% of the time, and 1 worker like these"),
        ({"busy": {1: 40, 0: 40}}, "workers", "all are busy"),
        ({"busy": {1: 8}, "worker_seconds": 80}, "workers", "other jobs take 90%"),
        ({"busy": {1: 8}, "network_bytes": 10**9}, "network", "100.0 MB/s"),
        ({"busy": {1: 8}, "network_bytes": 10**9, "budgeted": True}, "network", "unless prefetch_bytes"),
        ({"busy": {1: 46}, "network_bytes": 10**9}, None, "too early"),
        ({"busy": {1: 80}, "waited": 10.95}, "map(abs)", "of the time."),
        ({"busy": {1: 8}, "budgeted": True}, "prefetch", "prefetch_bytes"),
        ({"busy": {}, "workers": 0}, "workers", "the job has none"),
        ({"busy": {}}, None, "reported nothing yet"),
    ],
)
def test_the_verdict_follows_from_the_figures(arguments, bottleneck, words):
    stats = judged(Dataset.range(9).map(abs), **arguments)
    assert stats["bottleneck"] == bottleneck
    assert words in stats["verdict"]


def test_an_epoch_that_is_over_in_an_instant_gets_no_verdict():
    usage = pb.Usage(waited_seconds=1.0001, running_seconds=1.0002, elements=100)
    work = pb.JobOverview(workers=1, executors=2, step_seconds={0: 0.001}, worker_seconds=0.001)
    stats = Stats(plan_of(Dataset.range(100)), usage, 1.0, work, False).as_dict()
    assert (stats["bottleneck"], stats["workers_needed"]) == (None, None)


def test_the_verdict_leaves_out_an_outage_in_which_the_executors_were_idle():
    before = pb.Usage(waited_seconds=80, running_seconds=90, elements=500)
    usage = pb.Usage(waited_seconds=85, running_seconds=100, elements=999)
    work = pb.JobOverview(workers=1, executors=2, step_seconds={1: 19.4}, worker_seconds=19.4)
    figures = plan_of(Dataset.range(9).map(abs)), usage, 1.0, work, False
    stats = Stats(*figures, Interruption("the outage", before)).as_dict()
    assert "100% of the workers' time, and the loop waited 50% of the time" in stats["verdict"]
    assert stats["verdict"].endswith("This covers the 10 s since the outage.")
    assert (stats["executors_needed"], stats["elements"], stats["seconds"]) == (5, 999, 99)
    assert Stats(*figures, outage="it refuses connections").as_dict()["bottleneck"] == "dispatcher"


def test_a_lone_shard_is_named_rather_than_the_network():
    stats = judged(Dataset.from_shards([9], range).map(abs), {0: 9.5, 3: 1}, network_bytes=10**9)
    assert stats["bottleneck"] == "from_shards(1 shards, range)"


def test_the_dispatcher_hears_how_long_a_loop_waits_while_it_still_does(servers):
    dispatcher = servers.dispatcher()
    channel = Channel("Dispatcher", dispatcher.address)

    def waited():
        (job,) = channel.call("GetOverview", pb.GetOverviewRequest(), pb.Overview, 30).jobs
        return job.usage.waited_seconds > 0 and (job.pipeline, job.length)

    with ThreadPoolExecutor(1) as threads, Dataset.range(9).map(abs).distribute(dispatcher.address) as loader:
        threads.submit(list, loader)
        assert wait_until(waited) == ("range(9) -> map(abs)", 9)
    channel.close()


def test_a_busy_gpu_is_named_with_the_gpu_workers_that_would_suffice():
    stats = judged(Dataset.range(9).map(abs, gpus=1), {0: 1, 2: 9}, worker_seconds=1)
    assert stats["bottleneck"] == "map(abs, gpus=1)"
    assert "5 workers with GPUs would suffice" in stats["verdict"]
