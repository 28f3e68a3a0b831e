"""Ranks that call `distribute()` without saying what each is to get."""

import os
import subprocess
import sys
import uuid

import pytest
from support.isolation import run_offline
from support.processes import write_script
from support.torchrun import torchrun

CASES = """
    import os, sys, warnings
    import dataservice as ds
    from dataservice.client import same_data

    same_data._WAIT_SECONDS = 120  # so that a slow rank cannot be missed
    {setup}
    data = ds.Dataset.range(8)


    def verdict(make):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                assert list(make())
            except ds.errors.InvalidArgument as error:
                assert 'num_consumers="auto"' in str(error) and "num_consumers=1" in str(error)
                return "refused"
        return "warned" if any("same data" in str(warning.message) for warning in caught) else "ran"


    def own_epoch():
        loader = data.take(7).distribute(executors=0)
        loader.set_epoch(rank)
        return loader


    def alone():
        same_data._WAIT_SECONDS = 0
        return data.take(6).distribute(executors=0, num_consumers=1 if rank else None)


    cases = {{
        "same": (lambda: data.shuffle().map(abs).distribute(executors=0), "refused"),
        "meant": (lambda: data.distribute(executors=0, num_consumers=1), "ran"),
        "auto": (lambda: data.distribute(executors=0, num_consumers="auto", remainder="uneven"), "ran"),
        "shard": (lambda: data.shard(2, rank).distribute(executors=0), "ran"),
        "own files": (lambda: ds.Dataset.from_shards(["a", "b"][rank::2], list).distribute(executors=0), "ran"),
        "own seed": (lambda: data.shuffle(seed=rank).distribute(executors=0), "ran"),
        "own closure": (lambda: data.filter(lambda x: x % 2 == rank).distribute(executors=0), "warned"),
        "own variable": (lambda: data.map(lambda x: os.environ.get("OWN")).distribute(executors=0), "warned"),
        "swapped files": (lambda: [x for n in (0, 1) for x in data.skip(rank ^ n).distribute(executors=0)], "ran"),
        "own epoch": (own_epoch, "warned"),
        {more}
        "one rank alone": (alone, "ran" if rank else "warned"),
    }}
    os.environ["OWN"] = str(rank)
    for name, (make, expected) in cases.items():
        assert verdict(make) == expected, name
    {finish}
"""


def test_ranks_that_only_their_environment_names(tmp_path):
    text = CASES.format(setup='rank = int(os.environ["RANK"])', more="", finish='print("done", flush=True); input()')
    run = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": uuid.uuid4().hex}
    command = [sys.executable, write_script(tmp_path, text)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=os.environ | run | {"RANK": str(rank)}, **pipes) for rank in (0, 1)]
    try:
        assert [rank.stdout.readline() for rank in ranks] == ["done\n"] * 2
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def test_ranks_of_a_torch_process_group_and_their_data_loaders(tmp_path):
    pytest.importorskip("torch")
    setup = 'import torch.distributed as dist; dist.init_process_group("gloo"); rank = dist.get_rank()'
    more = """
        "asks its rank": (lambda: data.map(lambda x: dist.get_rank()).distribute(executors=0), "warned"),
        "DataLoader": (lambda: ds.DataLoader(data, num_workers=0), "warned"),
    """
    script = write_script(
        tmp_path, CASES.format(setup=setup, more=more, finish='dist.barrier(); print("done")'), "ranks.py"
    )
    run_offline(tmp_path, torchrun(script))
    assert (tmp_path / "output").read_text().count("done") == 2
