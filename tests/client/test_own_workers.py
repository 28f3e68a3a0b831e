"""Ranks that have no service: they find themselves, share their machine's workers, and compute only their share."""

import itertools
import json
import os
import random
import subprocess
import sys
import warnings

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.processes import Tally, is_gone, wait_until, write_script

from dataservice import Dataset, errors
from dataservice.integrations.world import current_world


@pytest.fixture
def as_rank(monkeypatch):
    def become(rank, size):
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", str(size))

    return become


@settings(max_examples=settings().max_examples // 3)
@given(
    length=st.integers(0, 300),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 40)),
    ranks=st.integers(2, 5),
    steps=st.integers(0, 4),
    remainder=st.sampled_from(["drop", "pad", "uneven"]),
    choices=st.data(),
)
def test_a_lone_rank_gets_its_share_with_the_same_draws_also_after_a_resume(
    length, sizes, ranks, steps, remainder, choices
):
    samples = Dataset.range(length).shuffle().map(lambda x: (x, random.random()))
    before, after = (samples.batch(size, collate=list) for size in sizes)
    earlier = before.distribute(executors=0)
    list(itertools.islice(earlier, steps))
    share = {"num_consumers": ranks, "consumer_index": choices.draw(st.integers(0, ranks - 1)), "remainder": remainder}
    runs = []
    for executors in (0, 2):
        with after.distribute(executors=executors, **share) as loader:
            loader.load_state_dict(earlier.state_dict())
            runs.append([(batch, loader.state_dict()) for _ in range(2) for batch in loader])
    assert runs[0] == runs[1]


def test_a_lone_rank_computes_only_its_own_batches(tmp_path):
    tally = Tally(tmp_path, epoch=0)
    dataset = Dataset.range(32 * 40).map(tally.add).batch(32)
    with dataset.distribute(executors=2, num_consumers=4, consumer_index=3) as loader:
        received = {x for batch in loader for x in batch.tolist()}
    assert set(map(int, tally.lines)) == received == {x for x in range(32 * 40) if x // 32 % 4 == 3}


def test_the_rank_is_found_when_an_epoch_starts_and_can_be_overridden(as_rank):
    dataset = Dataset.range(12)
    with dataset.distribute(num_consumers="auto", executors=2) as loader:
        assert (len(loader), list(loader)) == (12, list(range(12)))
        as_rank(1, 3)
        assert (len(loader), list(loader), loader.epoch) == (4, [1, 4, 7, 10], 2)
    assert list(dataset.distribute(executors=0, num_consumers=2, consumer_index=0)) == [0, 2, 4, 6, 8, 10]
    as_rank(3, 3)
    with pytest.raises(errors.FailedPrecondition, match="RANK=3"):
        list(dataset.distribute(executors=0, num_consumers="auto"))


def test_a_loader_among_ranks_warns_once_and_is_not_sharded_unasked(as_rank):
    loader = Dataset.range(4).distribute(executors=0)
    as_rank(0, 2)
    with pytest.warns(UserWarning, match="rank 0 of 2.*all of its data") as caught:
        assert list(loader) == list(loader) == [0, 1, 2, 3]
    assert len(caught) == 1
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(Dataset.range(4).distribute(executors=0, num_consumers=1)) == [0, 1, 2, 3]
        assert list(Dataset.range(4).shard(2, 0).distribute(executors=0)) == [0, 2]


_RANK = """
    import json, os, psutil, random, sys
    import dataservice as ds
    from dataservice import linux

    def note(x, folder=sys.argv[1]):
        with open(folder + "/tally", "a") as file:
            file.write(f"{x}\\n" * (ds.context().epoch == 0))
        return x

    def report(value):
        print(json.dumps(value), flush=True)
        input()

    def pool():
        worker = ds.Dataset.range(1).map(lambda _: psutil.Process().parents()[2 if linux.IS_LINUX else 1].pid)
        with worker.distribute(num_consumers=1) as alone:
            return next(iter(alone))

    indexed = ds.Dataset.range(32 * 24).map(note).map(lambda x: x + random.random()).batch(32, collate=list)
    filtered = ds.Dataset.range(900).filter(lambda x: x % 7).batch(5, collate=list)
    loaders = [data.distribute(num_consumers="auto", remainder="drop", timeout=120) for data in (indexed, filtered)]
    report(pool())
    report([list(loader) for loader in loaders])
    report(len(list(loaders[1])))
"""


def test_the_ranks_of_a_machine_share_one_pool_which_outlives_any_of_them_and_no_more(tmp_path):
    tally, script, ranks = Tally(tmp_path), write_script(tmp_path, _RANK), []

    def step(among):
        for rank in among:
            rank.stdin.write("\n")
            rank.stdin.flush()
        return [json.loads(rank.stdout.readline()) for rank in among]

    try:
        for local in range(2):  # the second of two machines
            launcher = {"RANK": 2 + local, "WORLD_SIZE": 4, "LOCAL_RANK": local, "LOCAL_WORLD_SIZE": 2}
            variables = {name: str(value) for name, value in (launcher | {"MASTER_PORT": os.getpid()}).items()}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(subprocess.Popen([sys.executable, script, tmp_path], env=os.environ | variables, **pipes))
        (worker,) = {json.loads(rank.stdout.readline()) for rank in ranks}
        daemon = psutil.Process(worker).parent()
        indexed = list(Dataset.range(32 * 24).map(int).map(lambda x: x + random.random()).batch(32, collate=list))
        filtered = list(Dataset.range(900).filter(lambda x: x % 7).batch(5, collate=list))[:152]
        assert step(ranks) == [[indexed[rank::4], filtered[rank::4]] for rank in (2, 3)]
        assert set(map(int, tally.lines)) == {x for x in range(32 * 24) if x // 32 % 4 >= 2}
        pool = [daemon, *daemon.children(recursive=True)]
        starter = next(rank for rank in ranks if rank.pid == daemon.ppid())
        starter.kill()
        assert step([rank for rank in ranks if rank is not starter]) == [38]
        assert not is_gone(daemon)
    finally:
        for rank in ranks:
            with rank:
                rank.kill()
    wait_until(lambda: all(map(is_gone, pool)))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"MASTER_ADDR": "head", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, [2, 3]),
        ({"MASTER_ADDR": "127.0.0.1", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}, [2, 3]),
        ({"MASTER_ADDR": "localhost", "LOCAL_RANK": "3"}, [0, 1, 2, 3]),
        ({"MASTER_ADDR": "head", "LOCAL_RANK": "1"}, [3]),
    ],
)
def test_a_rank_knows_its_machines_ranks_from_the_launcher_or_a_loopback_master(
    as_rank, monkeypatch, variables, expected
):
    as_rank(3, 4)
    for name, value in (variables | {"MASTER_PORT": "1"}).items():
        monkeypatch.setenv(name, value)
    assert list(current_world().neighbours) == expected


_LOADERS_OF_ONE_SHAPE = """
    import argparse, os, sys
    import numpy as np
    import dataservice as ds

    rank = int(os.environ["RANK"])
    args = argparse.Namespace(local_rank=rank, length=300)

    def make(kind):
        rng = np.random.default_rng()
        listed = [(1000 * kind + index, "") for index in range(2000)]
        data = ds.Dataset.from_sequence(listed).take(args.length).filter(lambda _: args.length and rng.random() < 0.8)
        return data.map(lambda pair: pair[0]).batch(8).distribute(num_consumers="auto", executors=1, timeout=120)

    loaders = {kind: make(kind) for kind in ([9, 0, 1] if rank == 0 else [1, 0])}
    for kind in (0, 1):
        batches = list(loaders[kind])
        assert {int(sample) // 1000 for batch in batches for sample in batch} == {kind}
        print(loaders[kind]._job._creation.job_key.name, flush=True)
    input()
"""


def test_ranks_share_a_job_only_for_the_same_data_whatever_order_they_build_their_loaders_in(tmp_path):
    script, ranks, names = write_script(tmp_path, _LOADERS_OF_ONE_SHAPE), [], []
    try:
        for rank in range(2):
            launcher = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": 2}
            variables = {name: str(value) for name, value in (launcher | {"MASTER_PORT": os.getpid() + 1}).items()}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            ranks.append(subprocess.Popen([sys.executable, script], env=os.environ | variables, **pipes))
            names.append([ranks[-1].stdout.readline() for _ in range(2)])
        assert names[0] == names[1]
        assert len(set(filter(None, names[0]))) == 2
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.communicate()
