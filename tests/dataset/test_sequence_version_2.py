"""Pins what sequence version 2 adds to version 1. Users' runs depend on these values: never edit one."""

import json
import random
from pathlib import Path

import numpy as np
import pytest

from dataservice import Dataset


def test_local_files_are_mixed_in_the_released_order(tmp_path):
    for number in range(20):
        (tmp_path / f"{number:02}.jsonl").write_text(f"{10 * number}\n{10 * number + 1}\n")
    assert list(Dataset.from_jsonl(tmp_path).shuffle(4).skip(14).take(8)) == [110, 0, 171, 61, 191, 121, 71, 151]


def test_calls_under_threads_have_the_released_draws():
    draws = Dataset.range(3).map(lambda _: (random.getrandbits(16), np.random.randint(1000)), threads=2)
    assert list(draws) == [(6278, 634), (65490, 679), (28965, 64)]


def draw(_):
    return random.getrandbits(8)


DRAWING = {
    "small batches": Dataset.range(40).map(draw).batch(2, collate=list),
    "after map_split": Dataset.range(40).map_split(list).map(draw).batch(2, collate=list),
    "after buckets": Dataset.range(40).bucket_by_length(abs, [20], 2, collate=list).map(draw),
}
STORED = json.loads(Path(__file__).with_name("split_states_version_1.json").read_text())


@pytest.mark.parametrize(
    ("name", "fourth"), [("small batches", [222, 250]), ("after map_split", [35, 116]), ("after buckets", 97)]
)
def test_shorter_splits_have_the_released_draws(name, fourth):
    assert list(DRAWING[name])[3] == fourth


@pytest.mark.parametrize("executors", [0, 1])
@pytest.mark.parametrize("name", DRAWING)
def test_a_state_of_version_1_finishes_its_epoch_with_the_longer_splits(name, executors):
    with DRAWING[name].distribute(executors=executors) as loader:
        loader.load_state_dict(STORED[name]["state"])
        assert list(loader) == STORED[name]["rest"]
        assert list(loader) == list(DRAWING[name].with_options(epoch=1))
