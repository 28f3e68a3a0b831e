"""Round robin."""

import contextlib
import itertools
import logging
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.equality import fingerprint, outcome
from support.faults import FaultyCluster
from support.pipelines import pipelines, split_sizes
from support.processes import Tally, shared_bytes, statuses, wait_until

import dataservice as ds
from dataservice import Dataset, errors, wait_reports
from dataservice._protos import dispatcher_pb2 as pb
from dataservice.client import ranks as ranks_module

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore:remainder")]

names = (f"job {number}" for number in itertools.count())
endings = st.sampled_from([lambda d: d, lambda d: d.batch(3), lambda d: d.filter(lambda x: x % 5)])


@contextlib.contextmanager
def ranks(dataset, service, count, indices=None, **options):
    options = {"job_name": next(names), "num_consumers": count, "remainder": "uneven", "timeout": 60} | options
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(dataset.distribute(service, consumer_index=index, **options))
            for index in indices or range(count)
        ]


def in_turn(loaders, rounds=None):
    missing = object()
    for elements in itertools.islice(itertools.zip_longest(*loaders, fillvalue=missing), rounds):
        yield from (element for element in elements if element is not missing)


@pytest.mark.parametrize("workers", [1, 2, 3])
@settings(max_examples=settings().max_examples // 4)
@given(
    case=pipelines(modelled=False),
    split_size=split_sizes,
    ending=endings,
    counts=st.lists(st.sampled_from([1, 2, 5]), min_size=2, max_size=2),
    options=st.fixed_dictionaries(
        {"prefetch_bytes": st.sampled_from([None, 1, 3000]), "transport": st.sampled_from(["auto", "tcp"])}
    ),
    data=st.data(),
)
def test_the_ranks_in_turn_equal_the_inline_run_also_across_a_resume_on_other_ranks(
    clusters, workers, case, split_size, ending, counts, options, data
):
    dataset = ending(case.dataset).with_options(split_size=split_size)
    elements, *error = outcome(dataset)
    rounds = data.draw(st.integers(0, max(0, len(elements) - 1) // counts[0]))
    with ranks(dataset, clusters(workers), counts[0], **options) as loaders:
        iterators = list(map(iter, loaders))
        received = list(map(fingerprint, in_turn(iterators, rounds)))
        states = [loader.state_dict() for loader in loaders]
    assert states == states[:1] * counts[0]
    with ranks(dataset, clusters(workers), counts[1], **options) as loaders:
        for loader in loaders:
            loader.load_state_dict(states[0])
        rest, *raised = outcome(in_turn(loaders))
    whole_rounds = len(elements) - (len(elements) - len(received)) % counts[1] * bool(error[0])
    assert (received + rest, raised) == (elements[:whole_rounds], error)


@pytest.fixture(scope="module")
def faulty():
    with FaultyCluster(workers=3) as cluster:
        yield cluster


@settings(max_examples=settings().max_examples // 12)
@given(case=pipelines(modelled=False), ending=endings, count=st.sampled_from([1, 2, 5]), seed=st.integers(0, 99))
def test_the_ranks_in_turn_equal_the_inline_run_while_workers_are_killed(faulty, case, ending, count, seed):
    dataset = ending(case.dataset.ignore_errors().concatenate(Dataset.range(600))).with_options(split_size=4)
    expected, rng = outcome(dataset)[0], random.Random(seed)
    expected = expected[: len(expected) // count * count]
    faulty.mend()
    with ranks(dataset, faulty.address, count, prefetch_bytes=3000) as loaders:
        elements, received = map(fingerprint, in_turn(loaders)), []
        for _ in range(2):
            received += itertools.islice(elements, len(expected) // 3)
            faulty.kill_worker(rng)
        assert received + list(itertools.islice(elements, len(expected) - len(received))) == expected


UNEQUAL = {
    "range": Dataset.range(103),
    "filter": Dataset.range(300).filter(lambda x: x % 7 < 2),
    "flat_map": Dataset.range(50).flat_map(lambda x: [x] * (x % 4)),
    "pack": Dataset.range(1, 99).map(lambda x: [x] * (x % 9)).pack(10).map(lambda row: row["tokens"].tolist()),
    "tiny": Dataset.range(1, 3).filter(bool),
    "empty": Dataset.range(9).filter(lambda x: False),
}


@pytest.mark.parametrize("name", UNEQUAL)
@pytest.mark.parametrize("inline", [False, True])
def test_the_remainder_is_dropped_padded_or_uneven(name, inline, clusters):
    elements, place = list(UNEQUAL[name]), {"service": None, "executors": 0} if inline else {"service": clusters(2)}
    for remainder, count in (
        ("drop", len(elements) // 5 * 5),
        ("pad", -(-len(elements) // 5) * 5),
        ("uneven", len(elements)),
    ):
        expected = list(itertools.islice(itertools.cycle(elements), count))
        with ranks(UNEQUAL[name], count=5, remainder=remainder, **place) as loaders, ThreadPoolExecutor(5) as threads:
            shares = list(threads.map(lambda loader: list(iter(loader)), loaders))
            assert shares == [expected[index::5] for index in range(5)]
            assert name != "range" or list(map(len, loaders)) == list(map(len, shares))
            assert {loader.state_dict()["epoch"] for loader in loaders} == {1}


@pytest.mark.filterwarnings("error")
def test_dropping_from_unshuffled_data_warns():
    options = {"executors": 0, "num_consumers": 4, "consumer_index": 1}
    assert len(list(Dataset.range(11).shuffle().distribute(**options))) == 2
    with pytest.warns(UserWarning, match="the same last 3 of every epoch"):
        list(Dataset.range(11).distribute(remainder="drop", **options))


def computed(service):
    return sum(task.elements_computed for status in statuses(service) for task in status.tasks)


@pytest.mark.parametrize("finish", [lambda d: d.batch(4), lambda d: d.filter(len), lambda d: d.filter(len).batch(4)])
def test_each_element_is_computed_once_and_sent_only_to_its_consumer(faulty, finish, tmp_path, caplog):
    caplog.set_level(logging.INFO, "dataservice")
    tally = Tally(tmp_path, epoch=0)
    faulty.mend()
    dataset = finish(Dataset.range(1200).map(lambda x: np.full(1 if ds.context().epoch else 5000, tally.add(x))))
    before = sum(worker.proxies[1].bytes_out for worker in faulty.workers)
    with ranks(dataset, faulty.address, 3, transport="tcp", compression=None) as loaders:
        assert np.hstack([batch[..., 0] for batch in in_turn(loaders)]).tolist() == list(range(1200))
    sent = sum(worker.proxies[1].bytes_out for worker in faulty.workers) - before
    assert "reading again" not in caplog.text
    assert len(tally.lines) < 1.5 * 1200  # a worker that is late on a busy machine has its splits run again
    assert 1200 * 40_000 < sent < (len(dataset._plan.stages) + 0.5) * 1200 * 40_000  # a later stage fetches them too


def test_replicas_of_a_rank_get_the_same_batches_as_copies_of_their_own(cluster, transport):
    dataset = Dataset.range(40).map(lambda x: np.full(9999, x)).batch(2)
    with ranks(dataset, cluster, 2, [0, 0, 1], transport=transport) as loaders:
        for step, (first, replica, other) in enumerate(zip(*loaders, strict=True)):
            first[:] = -1
            assert (replica[0, 0], other[0, 0]) == (4 * step, 4 * step + 2)


@pytest.mark.parametrize("finish", [lambda d: d, lambda d: d.filter(len).shuffle(9, reshuffle=True).map(np.copy)])
@pytest.mark.linux
def test_ranks_that_start_late_run_ahead_stop_or_restart_keep_their_shares_in_bounded_memory(servers, finish):
    dispatcher = servers.dispatcher()
    worker = servers.start("worker", "--dispatcher", dispatcher.address, "--executors", 1, "--cache-bytes", 2_000_000)
    dataset = finish(Dataset.range(500).shuffle().repeat().map(lambda x: np.full(2000, x))).with_options(split_size=8)
    expected = [int(x[0]) for x in itertools.islice(dataset, 9000)]
    options = {"job_name": "drift", "prefetch_bytes": 1_000_000}

    def take(elements, count):
        return [int(x[0]) for x in itertools.islice(elements, count)]

    with ranks(dataset, dispatcher.address, 3, **options) as loaders:
        ahead, late, stopping = map(iter, loaders)
        assert take(stopping, 100) == expected[2::3][:100]
        state = loaders[2].state_dict()
        assert take(ahead, 2000) == expected[0::3][:2000]
        assert statuses(dispatcher)[0].cached_bytes <= 2_000_000
        assert shared_bytes(worker.pid) < 20_000_000  # of the 96 MB that the leader has passed
        loaders[2].close()
        assert take(late, 2000) == expected[1::3][:2000]
        with ranks(dataset, dispatcher.address, 3, [2], **options) as (restarted,):
            restarted.load_state_dict(state)
            again = iter(restarted)
            assert take(again, 1900) == expected[2::3][100:2000]
            assert take(in_turn([ahead, late, again]), 3000) == expected[6000:]

            def share_their_work_again():
                before = computed(dispatcher)
                take(in_turn([ahead, late, again]), 900)
                return computed(dispatcher) - before < 1.4 * 900 * len(dataset._plan.stages)

            wait_until(share_their_work_again, 60)
    assert psutil.pid_exists(worker.pid)


def test_a_rank_that_recomputes_other_samples_than_the_others_used_raises(servers, tmp_path):
    dispatcher, flaky = servers.dispatcher(), tmp_path / "flaky"
    servers.start("worker", "--dispatcher", dispatcher.address, "--executors", 1, "--cache-bytes", 0)
    dataset = Dataset.range(9000).filter(lambda x: x != 50 or not flaky.exists())
    with ranks(dataset, dispatcher.address, 2, prefetch_bytes=2000) as (leader, late):
        assert list(leader) == list(range(0, 9000, 2))
        flaky.touch()
        with pytest.raises(errors.FailedPrecondition, match="split 1 of epoch 0 gave this client other samples"):
            list(late)


def test_a_missing_rank_and_ranks_in_different_epochs_are_named(cluster, caplog, monkeypatch):
    monkeypatch.setattr(wait_reports, "FIRST_SECONDS", 0.5)
    with ranks(Dataset.range(99), cluster, 4, [0, 1, 3], job_name="peek") as loaders:
        loaders[0].set_epoch(1)
        running = list(map(iter, loaders))
        list(map(next, running))
        wait_until(lambda: "in the job 'peek', rank 2 of 4 is missing" in caplog.text)
        wait_until(lambda: "different epochs (ranks 1, 3 in epoch 0, rank 0 in epoch 1)" in caplog.text)


def test_ranks_that_a_peek_has_put_in_different_epochs_raise(cluster, monkeypatch):
    monkeypatch.setattr(wait_reports, "FIRST_SECONDS", 0.5)
    with ranks(Dataset.range(99).repeat(), cluster, 2) as loaders:
        next(iter(loaders[0]))
        running = list(map(iter, loaders))
        with pytest.raises(errors.FailedPrecondition, match=r"different epochs.*set_epoch on every rank"):
            wait_until(lambda: not list(map(next, running * 20_000)))


@pytest.mark.parametrize("lead", [0, 1])
def test_in_short_epochs_only_a_rank_that_is_really_ahead_draws_a_warning(caplog, lead):
    now = 0.0
    watch = ranks_module.RankWatch("job", ranks_module.Share(2), lambda: now)
    for epoch in range(99):
        watch.begin(epoch)
        now += 0.15
        stale = pb.Consumer(index=1, epoch=max(0, epoch - 3) + lead, reading=True, age_seconds=0.9)
        watch.observe([watch.consumer, stale])
        now += 0.15
        watch.end(epoch)
    assert ("different epochs" in caplog.text) == bool(lead)


@pytest.mark.parametrize("finish", [lambda d: d, lambda d: d.filter(len)])
def test_a_rank_that_restarts_in_lockstep_soon_shares_the_work_again(clusters, finish, tmp_path):
    tally = Tally(tmp_path, epoch=0)
    dataset = finish(Dataset.range(1200).shuffle().map(lambda x: np.full(9999, tally.add(x)))).batch(8)
    options = {"job_name": next(names), "prefetch_bytes": 20_000_000}
    with ranks(dataset, clusters(2), 3, **options) as loaders:
        iterators = list(map(iter, loaders))
        received = list(in_turn(iterators, 10))
        state = loaders[1].state_dict()
        loaders[1].close()
        with ranks(dataset, clusters(2), 3, [1], **options) as (restarted,):
            restarted.load_state_dict(state)
            received += in_turn([iterators[0], restarted, iterators[2]])
    assert np.concatenate(received)[:, 0].tolist() == list(Dataset.range(1200).shuffle())
    assert len(tally.lines) < 2 * 1200


def test_ranks_with_different_remainders_are_refused(cluster):
    with (
        ranks(Dataset.range(9), cluster, 2, [0], job_name="rest"),
        pytest.raises(errors.InvalidArgument, match="uneven, not auto"),
    ):
        Dataset.range(9).distribute(cluster, job_name="rest", num_consumers=2, consumer_index=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_consumers": 2}, "go together"),
        ({"num_consumers": 2, "consumer_index": 2}, "consumer_index must be at most 1"),
        ({"num_consumers": 2, "consumer_index": 0, "service": "localhost:1"}, "needs a job_name"),
        ({"num_consumers": 2, "consumer_index": 0, "ordered": False}, "ordered=False"),
        ({"remainder": "keep"}, "'drop', 'pad', 'uneven'"),
        ({"job_name": ""}, "printable characters"),
    ],
)
def test_wrong_options_are_refused_at_once(options, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        Dataset.range(3).distribute(**options)


def test_ranks_without_a_service_or_a_name_each_get_their_share(cluster):
    dataset_id = ds.register_dataset(cluster, Dataset.range(9).filter(bool).batch(3, collate=list))
    assert list(ds.from_dataset_id(cluster, dataset_id, num_consumers=2, consumer_index=1)) == [[4, 5, 6], [8]]
