"""States of sequence version 1 whose pipelines have another order today, or are refused.

orders_version_1.json was written by the first release. It holds each state, and what that release gave after it.
"""

import contextlib
import itertools
import json
import random
from pathlib import Path

import pytest
from support.counting_store import CountingStore

from dataservice import Dataset, from_dataset_id, register_dataset

STORED = Path(__file__).with_name("orders_version_1.json")
_stores = contextlib.ExitStack()


def odd(x):
    return x % 2


def read(shard):
    return range(100 * shard, 100 * shard + 7 * shard)


def files(folder):
    for number in range(5):
        (folder / f"{number}.jsonl").write_text("".join(f"{100 * number + n}\n" for n in range(30)))
    return Dataset.from_jsonl(folder / "*.jsonl")


def remote_files(folder):
    files(folder)
    return Dataset.from_jsonl(f"{_stores.enter_context(CountingStore(folder)).url}/{{0..4}}.jsonl")


@pytest.fixture(autouse=True)
def _close_stores():
    with _stores:
        yield


def drawn(x):
    return x + random.randrange(9)


def stream():
    return Dataset.from_shards(range(7), read)


def noisy(x, rng):
    return x + int(rng.integers(9))


REORDERED = {
    "files": lambda folder: files(folder).random_map(noisy).shuffle(20),
    "filtered files": lambda folder: files(folder).filter(odd).shuffle(20),
    "mix": lambda folder: Dataset.mix({"a": files(folder).shuffle(9), "b": stream()}, stop="all"),
    "indexed snapshot": lambda folder: files(folder).map(abs).snapshot(folder / "s").shuffle(20),
    "staged snapshot": lambda folder: stream().filter(odd).resplit(8).snapshot(folder / "s").map(abs).shuffle(20),
    "snapshot of a shuffle": lambda folder: files(folder).shuffle(20).snapshot(folder / "s"),
    "remote files": lambda folder: remote_files(folder).map(drawn).shuffle(20),
    "whole shuffle of remote files": lambda folder: remote_files(folder).map(abs).shuffle(),
}
EDITED = {
    "stream": lambda folder: stream().filter(odd).shuffle(10_000),
    "mapped stream": lambda folder: stream().shuffle(10_000).map(abs),
    "divided": lambda folder: files(folder).shuffle(reshuffle=False).skip(20).shuffle(),
    "divided stream": lambda folder: stream().shuffle(9, reshuffle=False).skip(20),
}


def batches(dataset, size=4):
    return dataset.batch(size, collate=list)


@pytest.mark.parametrize("name", REORDERED)
@pytest.mark.parametrize("where", ["inline", "workers", "by id"])
def test_a_state_finishes_its_epoch_in_the_old_order_and_goes_on_in_the_new(name, where, tmp_path, cluster):
    stored, dataset = json.loads(STORED.read_text())[name], batches(REORDERED[name](tmp_path))
    assert stored["rest"] != list(dataset)[3:]
    make = {
        "inline": lambda: dataset.distribute(executors=0),
        "workers": lambda: dataset.distribute(cluster, timeout=60),
        "by id": lambda: from_dataset_id(cluster, register_dataset(cluster, dataset), timeout=60),
    }
    with make[where]() as loader:
        loader.load_state_dict(stored["state"])
        received = list(itertools.islice(loader, 2))
        loader.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert received + list(loader) == stored["rest"]
        assert list(loader) == list(dataset.with_options(epoch=1))
        assert loader.state_dict()["version"] == 2


@pytest.mark.parametrize("name", [name for name in REORDERED if "remote" not in name])
def test_the_old_order_is_finished_with_another_batch_size_and_on_ranks(name, tmp_path):
    stored, dataset = json.loads(STORED.read_text())[name], batches(REORDERED[name](tmp_path), 3)
    ranks = [dataset.distribute(executors=0, num_consumers=2, consumer_index=r, remainder="uneven") for r in (0, 1)]
    for loader in ranks:
        loader.load_state_dict(stored["state"])
    rounds = itertools.zip_longest(*ranks, fillvalue=[])
    received = [x for batches in rounds for batch in batches for x in batch]
    assert received == [x for batch in stored["rest"] for x in batch]


@pytest.mark.parametrize("name", EDITED)
def test_a_state_of_a_pipeline_that_is_now_refused_starts_the_next_epoch_and_says_so(name, tmp_path, caplog):
    dataset = batches(EDITED[name](tmp_path))
    loader = dataset.distribute(executors=0)
    loader.load_state_dict(json.loads(STORED.read_text())[name]["state"])
    assert "now refused. The loader goes on with epoch 1" in caplog.text
    assert list(loader) == list(dataset.with_options(epoch=1))


def test_ranks_start_the_next_epoch_where_a_shuffle_of_shards_has_become_a_whole_one(tmp_path, caplog):
    name = "whole shuffle of remote files"
    dataset = batches(REORDERED[name](tmp_path))
    loader = dataset.distribute(executors=0, num_consumers=2, consumer_index=1, remainder="uneven")
    loader.load_state_dict(json.loads(STORED.read_text())[name]["state"])
    assert "now mixes all records. The loader goes on with epoch 1" in caplog.text
    assert list(loader) == list(dataset.with_options(epoch=1))[1::2]
