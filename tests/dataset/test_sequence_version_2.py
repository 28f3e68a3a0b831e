"""Pins what sequence version 2 adds to version 1. Users' runs depend on these values: never edit one."""

import random

import numpy as np

from dataservice import Dataset


def test_local_files_are_mixed_in_the_released_order(tmp_path):
    for number in range(20):
        (tmp_path / f"{number:02}.jsonl").write_text(f"{10 * number}\n{10 * number + 1}\n")
    assert list(Dataset.from_jsonl(tmp_path).shuffle(4).skip(14).take(8)) == [110, 0, 171, 61, 191, 121, 71, 151]


def test_calls_under_threads_have_the_released_draws():
    draws = Dataset.range(3).map(lambda _: (random.getrandbits(16), np.random.randint(1000)), threads=2)
    assert list(draws) == [(6278, 634), (65490, 679), (28965, 64)]
