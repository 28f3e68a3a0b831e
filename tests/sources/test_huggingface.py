import importlib.util
import shutil
from pathlib import Path

import pytest
from support.isolation import run_offline

import dataservice as ds

PROGRAM = """
    import os, shutil
    import datasets, huggingface_hub
    import dataservice as ds
    from dataservice.dataset.dataset import plan_of

    def outline(dataset):
        return plan_of(ds.Dataset.from_huggingface(dataset)).outline

    datasets.Dataset.from_dict({"n": range(100), "text": ["a", "b"] * 50}).save_to_disk("saved")
    table = datasets.load_from_disk("saved")
    indexed = ds.Dataset.from_huggingface(table)
    assert (len(indexed), indexed[7], list(indexed)) == (100, {"n": 7, "text": "b"}, list(table))
    assert ds.Dataset.from_huggingface(table.with_format("numpy", ["n"]))[7]["n"].dtype == "int64"
    assert not list(ds.Dataset.from_huggingface(table.select([])))

    shutil.copytree("saved", "moved")
    assert outline(table) == outline(datasets.load_from_disk("moved")) != outline(table.shuffle(seed=0))

    stream = table.to_iterable_dataset(num_shards=4).shuffle(seed=0, buffer_size=8).take(70)
    streamed = ds.Dataset.from_huggingface(stream)
    assert list(streamed) == list(stream)
    both = indexed.shuffle().concatenate(streamed.shuffle(10))
    assert list(both.distribute(executors=1, timeout=90)) == list(both)

    def snapshot_keys():
        list(ds.Dataset.from_huggingface(table.to_iterable_dataset(num_shards=2)).snapshot("stored"))
        return os.listdir("stored")

    before = snapshot_keys()
    huggingface_hub.HfFileSystem(token="another")  # each process has connections of its own
    assert snapshot_keys() == before

    try:
        ds.Dataset.from_huggingface(datasets.DatasetDict(train=table))
    except TypeError as error:
        assert "['train']" in str(error)
    else:
        raise AssertionError("all splits at once were accepted")
"""

SHARDS = """
    import json, os
    import datasets, datasets.distributed
    import dataservice as ds

    for shard in range(4):
        with open(f"{shard}.jsonl", "w") as file:
            file.writelines(json.dumps({"n": 25 * shard + n, "other": "x"}) + "\\n" for n in range(25))
    files = datasets.load_dataset("json", data_files="*.jsonl", split="train", streaming=True)
    table = datasets.Dataset.from_dict({"n": range(100)}).to_iterable_dataset(num_shards=4)
    later_epoch = files.select_columns("n")
    later_epoch.set_epoch(3)
    in_parallel = [
        files,
        later_epoch,
        files.rename_column("n", "m").map(lambda row: {"twice": 2 * row["m"]}).filter(lambda row: row["m"] > 30),
        table.with_format("numpy").map(lambda row: row),
        datasets.concatenate_datasets([table, table]),
    ]
    as_a_whole = [
        files.shuffle(seed=0, buffer_size=8),
        files.skip(30).map(lambda row: row),
        files.map(lambda row, index: {"index": index}, with_indices=True),
        table.map(lambda rows: {"n": [sum(rows["n"])]}, batched=True, batch_size=10),
        datasets.interleave_datasets([table, table]),
        datasets.distributed.split_dataset_by_node(table, 1, 3),
    ]
    for stream in in_parallel + as_a_whole:
        dataset = ds.Dataset.from_huggingface(stream)
        assert list(dataset) == list(stream)
        assert (f"{stream.num_shards} shards" in dataset.explain()) == (stream in in_parallel), dataset.explain()

    with ds.LocalCluster(1, executors=2) as cluster:
        readers = ds.Dataset.from_huggingface(files.map(lambda row: {"reader": os.getpid()}))
        rows = list(readers.distribute(cluster, timeout=90))
        assert [row["n"] for row in rows] == list(range(100)) and os.getpid() not in {row["reader"] for row in rows}
        stored = ds.Dataset.from_huggingface(files).snapshot("snapshot")
        assert list(stored.distribute(cluster, timeout=90)) == list(files)
        assert sorted(row["n"] for row in stored.shuffle(10)) == list(range(100))

        # The first release read a stream as one shard, and saved these states after 7 batches.
        stream = ds.Dataset.from_huggingface(table)
        with open("states.json") as file:
            saved = json.load(file)
        for name, dataset in {"in order": stream, "shuffled": stream.shuffle(10)}.items():
            with dataset.batch(10).distribute(cluster, timeout=90) as loader:
                loader.load_state_dict(saved[name]["state"])
                assert [n for batch in loader for n in batch["n"]] == saved[name]["rest"]
                following = [n for batch in loader for n in batch["n"]]
                assert following == [row["n"] for row in dataset.with_options(epoch=1)]
        assert len({n // 25 for n in following[:10]}) == 4
"""


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
def test_a_stream_is_read_by_shards_wherever_that_keeps_its_order(tmp_path):
    shutil.copy(Path(__file__).with_name("huggingface_states_version_1.json"), tmp_path / "states.json")
    run_offline(tmp_path, SHARDS)


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
def test_both_kinds_give_the_librarys_own_examples_here_and_on_workers(tmp_path):
    run_offline(tmp_path, PROGRAM)


def test_a_name_is_not_a_dataset():
    with pytest.raises(TypeError, match="load_dataset"):
        ds.Dataset.from_huggingface("mnist")
