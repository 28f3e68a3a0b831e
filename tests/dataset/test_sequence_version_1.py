"""Pins the splits, the hash, the permutation and the mix. Users' runs depend on these values: never edit one."""

import random

import numpy as np
import pytest

from dataservice import Dataset

GOLDEN = {
    "shuffle": (Dataset.range(10).shuffle(), [1, 5, 3, 0, 7, 6, 8, 2, 9, 4]),
    "huge shuffle": (
        Dataset.range(10**12).shuffle().take(3).with_options(seed=7, epoch=2),
        [175443263137, 931307908028, 751542193070],
    ),
    "windows and passes": (Dataset.range(6).shuffle(3, seed=2).repeat(2), [1, 0, 2, 5, 3, 4, 2, 1, 0, 5, 4, 3]),
    "element generators": (
        Dataset.range(3).random_map(lambda _, rng: int(rng.bit_generator.random_raw() >> 48)),
        [49070, 8376, 20013],
    ),
    "global generators": (
        Dataset.range(70).map(lambda _: (random.getrandbits(16), np.random.randint(1000))).filter(bool).shard(32, 0),
        [(25049, 359), (12583, 759), (3418, 822)],
    ),
    "splits of whole batches": (Dataset.range(100).batch(5).map_split(lambda batches: [len(list(batches))]), [7, 7, 6]),
    "long splits": (Dataset.range(9000).bucket_by_length(abs, [], 10_000, collate=len), [4096, 4096, 808]),
    "mix": (
        Dataset.mix([Dataset.from_sequence(letter * 6) for letter in "abc"], [0.5, 0.3, 0.2]),
        ["a", "b", "a", "c", "a", "b", "a", "b", "a", "c", "a", "b"],
    ),
    "shard order": (
        Dataset.from_shards(range(20), lambda shard: [shard]).shuffle(1).take(8),
        [19, 12, 6, 17, 7, 5, 15, 16],
    ),
}


@pytest.mark.parametrize("name", GOLDEN)
def test_the_sequence_is_the_released_one(name):
    dataset, expected = GOLDEN[name]
    assert list(dataset) == expected
