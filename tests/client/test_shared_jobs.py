"""Named jobs whose clients share each epoch, and independent trainers that share a dataset's splits."""

import contextlib
import itertools
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from support.equality import assert_same
from support.faults import FaultyCluster
from support.pipelines import pipelines, split_sizes
from support.processes import Tally, run_python, statuses, wait_until

import dataservice as ds
from dataservice import Dataset, errors

pytestmark = pytest.mark.long

names = (f"shared {number}" for number in itertools.count())


@contextlib.contextmanager
def clients(dataset, service, count, **options):
    options = {"job_name": next(names), "timeout": 60} | options
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(dataset.distribute(service, **options)) for _ in range(count)]


def at_random(loaders, rng):
    running = list(map(iter, loaders))
    while running:
        elements = rng.choice(running)
        count = rng.randint(1, 40)
        taken = list(itertools.islice(elements, count))
        yield from taken
        if len(taken) < count:
            running.remove(elements)


@settings(max_examples=settings().max_examples // 3)
@given(
    case=pipelines(),
    split_size=split_sizes,
    count=st.integers(1, 3),
    workers=st.sampled_from([1, 3]),
    rng=st.randoms(use_true_random=True),
)
def test_every_element_of_each_epoch_goes_to_one_client(clusters, case, split_size, count, workers, rng):
    with clients(case.dataset.with_options(split_size=split_size), clusters(workers), count) as loaders:
        for _ in range(2):
            assert sorted(at_random(loaders, rng)) == sorted(case.model)


@pytest.mark.parametrize("journal", [False, True])
def test_every_element_goes_to_one_client_across_worker_and_dispatcher_crashes(journal):
    one_stage = Dataset.range(9000).shuffle()
    stages = (
        Dataset.from_shards(range(9), lambda n: range(1000 * n, 1000 * n + 1000))
        .shuffle(50)
        .filter(lambda x: x + 1)
        .map(abs)
    )
    rng = random.Random(0)
    with FaultyCluster(workers=2, journal=journal) as cluster:
        for dataset in (one_stage, stages):
            with clients(dataset, cluster.address, 3, prefetch_bytes=20_000) as loaders:
                elements, received = at_random(loaders, rng), []
                for fault in (cluster.kill_worker, cluster.kill_dispatcher, cluster.kill_executor):
                    received += itertools.islice(elements, 2000)
                    cluster.mend()
                    fault(rng)
                assert sorted([*received, *elements]) == list(range(9000))


def test_a_newcomer_joins_the_open_epoch_and_never_an_empty_one(cluster):
    dataset = Dataset.range(3000).map(lambda x: (ds.context().epoch, x))
    with clients(dataset, cluster, 1, job_name="open") as (first,):
        assert len(list(iter(first))) == 3000
        running = iter(first)
        received = [next(running)]
        with clients(dataset, cluster, 1, job_name="open") as (second,):
            assert second.epoch == 1
            assert sorted([*received, *second, *running]) == [(1, x) for x in range(3000)]
            with clients(dataset, cluster, 1, job_name="open") as (third,):
                assert list(third) == [(2, x) for x in range(3000)]


def test_a_client_that_the_others_have_left_nothing_says_so(cluster, caplog):
    with clients(Dataset.range(99), cluster, 2) as (quick, slow):
        assert [len(list(loader)) for loader in (quick, quick, quick, slow, slow, slow)] == [99, 99, 99, 0, 0, 0]
        assert "had claimed all of epoch 0" in caplog.text
        slow.set_epoch(7)
        assert len(list(slow)) == 99


def test_a_finished_script_gets_data_again_and_a_lone_client_can_repeat_an_epoch(cluster):
    for _ in range(2):
        with clients(Dataset.range(99).shuffle(), cluster, 1, job_name="rerun") as (loader,):
            assert list(loader) == list(Dataset.range(99).shuffle())
            loader.set_epoch(0)
            assert list(loader) == list(Dataset.range(99).shuffle())


@settings(max_examples=settings().max_examples // 3, phases=[Phase.generate])
@given(
    case=pipelines(),
    split_size=split_sizes,
    leavers=st.lists(st.tuples(st.integers(1, 70), st.sampled_from(["close", "break"])), min_size=1, max_size=3),
    workers=st.sampled_from([1, 3]),
)
def test_what_a_client_leaves_unread_goes_to_the_others(clusters, case, split_size, leavers, workers):
    dataset = case.dataset.with_options(split_size=split_size)
    with clients(dataset, clusters(workers), len(leavers) + 1) as (last, *others):
        received = []
        for loader, (count, how) in zip(others, leavers, strict=True):
            elements = iter(loader)
            received += itertools.islice(elements, count)
            loader.close() if how == "close" else elements.close()
        assert sorted([*received, *last]) == sorted(case.model)


@pytest.mark.parametrize("journal", [False, True])
@pytest.mark.parametrize("mode", ["distributed_epoch", "parallel_epochs"])
def test_what_was_handed_back_outlasts_a_dispatcher_and_can_be_handed_back_again(journal, mode):
    dataset = Dataset.from_shards(range(6), lambda n: range(500 * n, 500 * n + 500)).filter(lambda x: x + 1).map(abs)
    with (
        FaultyCluster(workers=1, journal=journal) as cluster,
        clients(dataset, cluster.address, 3, processing_mode=mode) as (first, second, third),
    ):
        received = list(itertools.islice(first, 1000))
        cluster.kill_dispatcher(random.Random(0))
        cluster.mend()
        received += itertools.islice(second, 1995)
        assert sorted([*received, *third]) == list(range(3000))


def test_a_close_from_another_thread_neither_loses_nor_repeats(cluster):
    def read(loader, received):
        with contextlib.suppress(errors.Cancelled):
            for element in loader:
                received.append(element)

    for trial in range(15):
        with clients(Dataset.range(60_000), cluster, 2) as (closed, last), ThreadPoolExecutor(1) as pool:
            received = []
            reading = pool.submit(read, closed, received)
            wait_until(lambda received=received, trial=trial: len(received) > 100 * trial)
            closed.close()
            reading.result()
            assert sorted([*received, *last]) == list(range(60_000))


def test_a_program_that_ends_in_its_loop_hands_back_what_it_has_not_read(cluster):
    program = f"""if True:
        import dataservice as ds
        elements = iter(ds.Dataset.range(3200).distribute({cluster.address!r}, job_name="early end"))
        print(*[next(elements) for _ in range(50)])"""
    with clients(Dataset.range(3200), cluster, 1, job_name="early end") as (stayed,):
        assert stayed.epoch == 0
        received = map(int, run_python("-c", program).stdout.split())
        assert sorted([*received, *stayed]) == list(range(3200))


def test_the_others_go_on_without_what_a_dead_client_had_claimed(cluster):
    program = f"""if True:
        import dataservice as ds
        elements = iter(ds.Dataset.range(3200).distribute({cluster.address!r}, job_name="mortal"))
        print(next(elements), flush=True)
        input()"""
    with (
        clients(Dataset.range(3200), cluster.address, 1, job_name="mortal") as (survivor,),
        subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as victim,
    ):
        assert victim.stdout.readline() == b"0\n"
        victim.kill()
        received = list(survivor)
        # A claim that the victim had already sent may land after the survivor's first.
        lost = {element // 32 for element in set(range(3200)).difference(received)}
        assert received == [element for element in range(3200) if element // 32 not in lost]
        assert 0 in lost
        assert len(lost) < 50
        assert list(survivor) == list(range(3200))


def test_clients_share_the_copies_of_parallel_epochs(clusters):
    with clients(Dataset.range(200), clusters(2), 2, processing_mode="parallel_epochs") as loaders:
        assert sorted(at_random(loaders, random.Random(0))) == sorted(2 * list(range(200)))


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        (Dataset.range(10).batch(2), {}, r"length of range\(10\) is 10 here, and 9 there"),
        (Dataset.range(9).batch(3), {}, "batch size is 3 here, and 2 there"),
        (Dataset.range(9).batch(2), {"processing_mode": "parallel_epochs"}, "distributed_epoch, not parallel_epochs"),
        (Dataset.range(9).batch(2), {"num_consumers": 2, "consumer_index": 0}, "consumers unset, not 2"),
    ],
)
def test_a_live_name_with_something_else_is_refused_with_what_differs(cluster, dataset, options, message):
    with (
        clients(Dataset.range(9).batch(2), cluster, 1, job_name="taken"),
        pytest.raises(errors.InvalidArgument, match=message),
    ):
        dataset.distribute(cluster, job_name="taken", **options)


@pytest.mark.parametrize("finish", [lambda d: d.batch(8), lambda d: d.filter(len).batch(8)])
def test_trainers_of_one_dataset_share_its_splits_but_not_their_writes(cluster, transport, finish, tmp_path):
    tally = Tally(tmp_path, epoch=0)
    dataset = finish(Dataset.range(800).shuffle().map(lambda x: np.full(999, tally.add(x))))
    dataset_id = ds.register_dataset(cluster, dataset)

    def train(loader):
        firsts = []
        for batch in loader:
            firsts += batch[:, -1].tolist()
            batch[:] = -1
        return firsts

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as threads:
        loaders = [stack.enter_context(ds.from_dataset_id(cluster, dataset_id, transport=transport)) for _ in range(4)]
        assert list(threads.map(train, loaders)) == [list(Dataset.range(800).shuffle())] * 4
    assert len(tally.lines) < 1.5 * 800  # an executor that is late on a busy machine has its splits run again


def test_a_trainer_that_falls_behind_the_cache_has_its_splits_computed_again(servers):
    dispatcher = servers.dispatcher()
    servers.start("worker", "--dispatcher", dispatcher.address, "--executors", 1, "--cache-bytes", 1_000_000)
    dataset = Dataset.range(4000).shuffle().map(lambda x: np.full(999, x)).batch(8)
    dataset_id, expected = ds.register_dataset(dispatcher.address, dataset), list(dataset)
    slow, quick = (ds.from_dataset_id(dispatcher.address, dataset_id, prefetch_bytes=500_000, timeout=60) for _ in "ab")
    batches = iter(slow)
    received = list(itertools.islice(batches, 20))
    assert_same(list(quick), expected)
    assert 0 < statuses(dispatcher)[0].cached_bytes <= 1_000_000
    assert_same([*received, *batches], expected)
    slow.close()
    quick.close()
    wait_until(lambda: not statuses(dispatcher)[0].cached_bytes)
