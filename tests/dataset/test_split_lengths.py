"""A split is one batch, and a map after `map_split` or buckets has splits of its own."""

import os
import pickle
import random

import numpy as np
import pytest
from support.processes import Tally, wait_until

from dataservice import Dataset
from dataservice.dataset.dataset import plan_of

NUMBERS = Dataset.range(256).map(abs)


@pytest.mark.parametrize(
    ("dataset", "batches"),
    [
        (NUMBERS.batch(2), 1),
        (NUMBERS.batch(2).map(abs).repeat(), 1),
        (NUMBERS.filter(bool).batch(2), 1),
        (NUMBERS.batch(2).with_options(split_size=8), 4),
        (NUMBERS.resplit(8).batch(2), 4),
        (NUMBERS.map(abs, threads=2).batch(2), 16),
        (NUMBERS.batch(2).map_split(list), 16),
    ],
)
def test_the_last_stage_has_so_many_batches_a_split(dataset, batches):
    assert plan_of(dataset).last.split_length == batches


def test_a_snapshot_keeps_its_splits(tmp_path):
    assert plan_of(NUMBERS.batch(2).snapshot(tmp_path)).steps[-1].split_length == 16
    assert plan_of(NUMBERS.snapshot(tmp_path).batch(2)).last.split_length == 16
    assert "stage 2" not in NUMBERS.map_split(list).map(abs).snapshot(tmp_path).explain()


def test_a_rank_computes_only_its_own_samples(tmp_path):
    tally = Tally(tmp_path, epoch=0)
    dataset = Dataset.range(256).shuffle().map(tally.add).batch(2)
    with dataset.distribute(executors=1, num_consumers=8, consumer_index=7) as loader:
        received = np.concatenate(list(loader))
    assert len(received) == len(tally.lines) == 32


def test_the_budget_holds_with_small_batches_of_large_samples(cluster, tmp_path):
    tally = Tally(tmp_path, epoch=0)
    dataset = Dataset.range(256).map(lambda x: np.full(1 << 17, tally.add(x))).batch(2)
    with dataset.distribute(cluster, prefetch_bytes=8 << 20) as loader:
        for step, _ in zip(range(1, 40), loader, strict=False):
            assert len(tally.lines) - 2 * step <= 12


REGROUPED = {
    "map_split": lambda: Dataset.range(32).map_split(reversed_list),
    "buckets": lambda: Dataset.range(64).map(np.arange).bucket_by_length(len, [20, 40], 4).filter(len),
}


def reversed_list(elements):
    return list(elements)[::-1]


@pytest.mark.parametrize("kind", REGROUPED)
def test_a_map_after_one_long_split_runs_on_several_executors(clusters, kind, tmp_path):
    def meet(element):
        (tmp_path / str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(tmp_path)) > 1)
        return element

    received = list(REGROUPED[kind]().map(meet).distribute(clusters(2), timeout=60))
    np.testing.assert_equal(received, list(REGROUPED[kind]()))


def test_a_map_between_two_steps_that_take_whole_splits_stays_in_their_stage():
    dataset = Dataset.range(64).map_split(reversed_list).map(abs).map_split(lambda elements: [sum(elements)])
    assert list(dataset) == [sum(range(32)), sum(range(32, 64))]


def test_a_pickled_dataset_has_the_same_stages_and_draws():
    dataset = REGROUPED["map_split"]().map(draw).batch(3)
    copy = pickle.loads(pickle.dumps(dataset))
    assert copy.explain() == dataset.explain()
    np.testing.assert_equal(list(copy), list(dataset))


def draw(x):
    return x + random.random()
