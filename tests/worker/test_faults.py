"""Each fault by itself, with what is promised under it. benchmarks/chaos.py mixes them."""

import ctypes
import itertools
import logging
import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.equality import assert_same
from support.faults import FaultyCluster
from support.processes import Gate, Tally, free_port, run_python, statuses, wait_until, worker_pid

import dataservice as ds
from dataservice import Dataset, errors

pytestmark = pytest.mark.long

ONE_STAGE = Dataset.range(4000).shuffle().random_map(lambda x, rng: rng.random(50) + x).batch(8)
SHARDS = Dataset.from_shards(range(12), lambda n: np.random.random((400, 50)), interleave=3)
STAGES = SHARDS.shuffle(99).filter(any).batch(8).map(np.sort)
both = pytest.mark.parametrize("dataset", [ONE_STAGE, STAGES], ids=["one stage", "three stages"])


@pytest.fixture(scope="module")
def started():
    with FaultyCluster(workers=2, journal=True) as cluster:
        yield cluster


@pytest.fixture
def faulty(started):
    started.mend()
    wait_until(lambda: len(ds.DispatcherClient(started.address).get_workers()) == 2)
    return started


@pytest.fixture
def recoveries(caplog):
    caplog.set_level(logging.INFO, "dataservice")
    return lambda: [record.getMessage() for record in caplog.records if "reading again" in record.getMessage()]


def read(dataset, service, **options):
    return dataset.distribute(service.address, **{"prefetch_bytes": 100_000, "timeout": 60} | options)


def first_time(path):
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def test_a_short_chaos_run_finds_no_difference():
    script = Path(__file__).parent.parent.parent / "benchmarks" / "chaos.py"
    assert "24 faults, 0 differences" in run_python(script, "--faults", 24, "--campaigns", 3).stdout


@pytest.mark.parametrize("fault", ["cut", "stall", "flip"])
@pytest.mark.parametrize("port", ["tcp", "grpc"])
def test_a_frame_that_is_cut_stalled_or_damaged_is_read_again(fault, port, recoveries):
    with FaultyCluster(workers=1, timeout=1) as cluster, read(STAGES, cluster, transport=port) as loader:
        batches = iter(loader)
        received = list(itertools.islice(batches, 100))
        struck = cluster.workers[0].proxies[port == "tcp"].arm(fault, least=2000)
        assert_same([*received, *batches], list(STAGES))
    assert struck.is_set()
    assert recoveries()


def test_a_flipped_bit_in_a_call_to_the_dispatcher_changes_nothing(faulty):
    rng, expected = random.Random(0), list(STAGES)
    with read(STAGES, faulty) as loader:
        for number, batch in enumerate(loader):
            assert_same(batch, expected[number])
            if number % 60 == 0:
                faulty.dispatcher.proxies[0].arm("flip", rng.uniform(0.4, 1), rng.random() < 0.5, least=120)
    assert number == len(expected) - 1


@both
@pytest.mark.parametrize("fault", ["kill_every_worker", "kill_dispatcher", "freeze_worker"])
def test_the_sequence_survives_a_fault_while_the_loop_is_paused(faulty, dataset, fault):
    with read(dataset, faulty) as loader:
        batches = iter(loader)
        received = list(itertools.islice(batches, 100))
        getattr(faulty, fault)(random.Random(0))
        faulty.mend()
        assert_same([*received, *batches], list(dataset))


def test_a_reader_by_id_goes_on_after_a_restart_without_a_journal(servers):
    port = free_port()
    dispatcher = servers.dispatcher(port=port)
    servers.worker(dispatcher)
    dataset_id = ds.register_dataset(dispatcher.address, ONE_STAGE)
    batches = iter(ds.from_dataset_id(dispatcher.address, dataset_id, prefetch_bytes=50_000, timeout=60))
    received = list(itertools.islice(batches, 100))
    dispatcher.kill()
    dispatcher.wait()
    servers.dispatcher(port=port)
    assert_same([*received, *batches], list(ONE_STAGE))


def test_recovery_runs_earlier_stages_from_where_the_reader_stands(faulty, tmp_path):
    tally = Tally(tmp_path, epoch=0)
    dataset = Dataset.range(6000).map(tally.add).filter(lambda x: x % 3).shuffle(50).map(abs)
    with read(dataset, faulty, prefetch_bytes=5000) as loader:
        elements = iter(loader)
        received = list(itertools.islice(elements, 3000))
        for worker in faulty.workers:
            worker.stop()
        before = len(tally.lines)
        faulty.mend()
        received += elements
    assert min(map(int, tally.lines[before:])) > 4000
    assert received == list(dataset)


@pytest.mark.parametrize("finish", [lambda d: d.shuffle(500).map(abs), lambda d: d.resplit(7).map(abs).shuffle(500)])
def test_a_flaky_read_replaces_an_unused_split_and_raises_for_a_used_one(faulty, finish, tmp_path):
    flaky = tmp_path / "flaky"

    def load(x):
        if str(x) == flaky.read_text():
            raise OSError
        return x

    def after_a_crash(failing):
        flaky.write_text("")
        with read(finish(Dataset.range(4000).map(load).ignore_errors()), faulty, prefetch_bytes=1) as loader:
            elements = iter(loader)
            received = list(itertools.islice(elements, 100))
            flaky.write_text(str(failing))
            faulty.kill_every_worker(None)
            return sorted([*received, *elements])

    assert after_a_crash(2000) == [x for x in range(4000) if x != 2000]
    with pytest.raises(errors.FailedPrecondition, match=r"split 15 of stage 0 \(which ends in ignore_errors.*other"):
        after_a_crash(490)


@pytest.mark.parametrize("workers", [1, 2], ids=["on its worker", "on another"])
@pytest.mark.parametrize("stage", ["last", "earlier", "shard"])
def test_a_straggling_split_is_run_again_and_the_first_result_wins(servers, workers, stage, tmp_path, recoveries):
    if (workers, stage) == (1, "shard"):
        pytest.skip("a shard moves only between workers")
    dispatcher, gate = servers.dispatcher(), Gate(tmp_path)
    for _ in range(workers):
        servers.worker(dispatcher, executors=3 - workers)

    def load(x):
        if x == 1500 and first_time(tmp_path / "once"):
            gate.wait()
        return x

    source = Dataset.range(3000).map(load)
    if stage == "shard":
        source = Dataset.from_shards([range(1000), range(1000, 3000)], lambda shard: map(load, shard))
    with read(source if stage == "last" else source.resplit(9).map(abs), dispatcher, timeout=30) as loader:
        assert list(loader) == list(range(3000))
    assert (tmp_path / "reached").exists()
    assert not recoveries()


@pytest.mark.parametrize("finish", [lambda d: d, lambda d: d.filter(bool).resplit(4).map(tuple)])
def test_a_worker_that_is_20_times_slower_is_soon_left_out(servers, finish, tmp_path):
    dispatcher, tally = servers.dispatcher(), Tally(tmp_path)
    slow, _ = (servers.worker(dispatcher).pid for _ in range(2))

    def load(x):
        time.sleep(0.1 if tally.add(worker_pid()) == slow else 0.005)
        return x, worker_pid()

    with finish(Dataset.range(800).map(load)).with_options(split_size=4).distribute(dispatcher.address) as loader:
        numbers, workers = zip(*loader, strict=True)
    assert numbers == tuple(range(800))
    assert workers.count(slow) < 25  # each of its elements that the loop waits for costs as much as 20 others


@both
@pytest.mark.parametrize("options", [{}, {"num_consumers": 1, "consumer_index": 0, "job_name": "rank"}])
def test_sigterm_drains_a_worker_and_the_reader_never_reads_again(faulty, dataset, options, recoveries, transport):
    expected, leaving = list(dataset), faulty.workers[0].process
    with read(dataset.repeat(), faulty, transport=transport, **options) as loader:
        batches = iter(loader)
        received = list(itertools.islice(batches, 100))
        leaving.terminate()
        while leaving.poll() is None:
            received.append(next(batches))
        received += itertools.islice(batches, 100)
    assert leaving.returncode == 0
    assert_same(received[: len(expected)], expected[: len(received)])
    assert_same(received[-1], dataset.repeat().skip(len(received) - 1).take(1).__iter__().__next__())
    assert not recoveries()


def segfault():
    ctypes.string_at(0)


class InBulk(list):
    def __getitems__(self, indices):
        return [segfault() if index == 70 else index for index in indices]


@pytest.mark.parametrize(
    ("build", "sample"),
    [
        (lambda bad: Dataset.range(99).shuffle().map(bad, threads=4).batch(8), "70"),
        (lambda bad: Dataset.range(99).filter(bool).shuffle(9).map(bad), "70"),
        (lambda bad: Dataset.from_shards([range(9), range(50, 99)], lambda s: map(bad, s)), "20 of shard 1"),
        (lambda bad: Dataset.from_sequence(InBulk(range(99))), "70"),
    ],
    ids=["threads", "later stage", "shard", "in bulk"],
)
def test_a_sample_that_segfaults_is_named_with_the_signal_and_its_stack(cluster, build, sample):
    with pytest.raises(errors.UserCodeError, match=rf"SIGSEGV, \d times \(at sample {sample}\)") as raised:
        list(build(lambda x: segfault() if x == 70 else x).distribute(cluster, timeout=60))
    assert "in segfault" in str(raised.value.__cause__)
    assert list(Dataset.range(3).distribute(cluster)) == [0, 1, 2]


def test_a_sample_that_kills_its_executor_once_is_retried(cluster, tmp_path):
    dataset = Dataset.range(999).map(lambda x: segfault() if x % 400 == 7 and first_time(tmp_path / str(x)) else x)
    assert list(dataset.distribute(cluster, timeout=60)) == list(range(999))


def test_a_setup_that_kills_its_executor_is_named(cluster):
    with pytest.raises(errors.UserCodeError, match="ran setup"):
        list(Dataset.range(9).map(max, setup=lambda: os.kill(os.getpid(), signal.SIGKILL)).distribute(cluster))


def hold_the_gil():
    sum(range(10**14))


def wait_for_ever():
    time.sleep(10**6)


@pytest.mark.parametrize(("hang", "threads"), [(hold_the_gil, 1), (wait_for_ever, 1), (wait_for_ever, 4)])
def test_a_sample_that_never_returns_is_logged_with_its_stack_and_raises_at_the_timeout(
    hang, threads, caplog, tmp_path
):
    def load(x):
        return (tmp_path / "hung").touch() or hang() if x == 45 else x

    dataset = Dataset.range(99).shuffle().map(load, threads=threads).filter(bool).batch(99, collate=len)
    with ds.LocalCluster(executors=1) as cluster, ThreadPoolExecutor(1) as thread:
        with Dataset.range(1).map(lambda _: hang.__name__).distribute(cluster) as first:  # so that it has started
            assert list(first)
        with dataset.distribute(cluster, timeout=4) as loader:
            error = thread.submit(list, loader).exception()
        assert type(error) is errors.DeadlineExceeded
        for text in (str(error), caplog.text):
            assert "s at sample 45. Its stack" in text
            assert f"in {hang.__name__}" in text
        wait_until(lambda: not statuses(cluster)[0].tasks)
        assert list(Dataset.range(3).distribute(cluster, timeout=60)) == [0, 1, 2]


def test_a_setup_that_never_returns_is_named_at_the_timeout_but_draws_no_warning(caplog):
    with ds.LocalCluster(executors=1) as cluster:
        assert list(Dataset.range(1).map(lambda _: wait_for_ever.__name__).distribute(cluster))
        with pytest.raises(errors.DeadlineExceeded, match=r"(?s)ran setup\(\).*in wait_for_ever"):
            list(Dataset.range(9).map(max, setup=wait_for_ever).distribute(cluster, timeout=4))
    assert "stuck" not in caplog.text


def test_a_worker_that_replaces_another_adds_no_copy_to_parallel_epochs(faulty):
    with read(Dataset.range(9000), faulty, processing_mode="parallel_epochs", prefetch_bytes=9999) as loader:
        elements = iter(loader)
        received = list(itertools.islice(elements, 3000))
        faulty.workers[0].stop()
        wait_until(lambda: len(ds.DispatcherClient(faulty.address).get_workers()) == 1)
        faulty.mend()
        assert sorted([*received, *elements]) == sorted(2 * list(range(9000)))


def test_a_cheap_last_stage_does_not_wait_to_gather_a_long_run(cluster, tmp_path):
    gate = Gate(tmp_path)

    def load(x):
        time.sleep(0.001)
        return x < 1000 or not ds.context().epoch or gate.wait()

    with Dataset.range(2000).filter(load).batch(4).map(len).distribute(cluster, timeout=30) as loader:
        list(loader)  # from then on, the last stage is known to be quick
        assert len(list(itertools.islice(loader, 100))) == 100
        gate.open()
