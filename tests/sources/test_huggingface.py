import importlib.util

import pytest
from support.isolation import run_offline

import dataservice as ds

PROGRAM = """
    import shutil
    import datasets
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

    try:
        ds.Dataset.from_huggingface(datasets.DatasetDict(train=table))
    except TypeError as error:
        assert "['train']" in str(error)
    else:
        raise AssertionError("all splits at once were accepted")
"""


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
def test_both_kinds_give_the_librarys_own_examples_here_and_on_workers(tmp_path):
    run_offline(tmp_path, PROGRAM)


def test_a_name_is_not_a_dataset():
    with pytest.raises(TypeError, match="load_dataset"):
        ds.Dataset.from_huggingface("mnist")
