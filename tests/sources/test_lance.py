import pickle
import shutil

import pyarrow as pa
import pytest
from support.equality import assert_same

import dataservice as ds

lance = pytest.importorskip("lance")


@pytest.fixture
def path(tmp_path):
    lance.write_dataset(pa.table({"n": range(30), "text": ["a"] * 30}), tmp_path / "d.lance", max_rows_per_file=10)
    return tmp_path / "d.lance"


def numbers(dataset):
    return [row["n"] for row in dataset]


def test_a_dataset_keeps_to_its_version_and_leaves_out_deleted_rows(path):
    before = ds.Dataset.from_lance(path, columns=["n"])
    lance.dataset(path).delete("n < 10 or n = 15")
    assert (
        numbers(pickle.loads(pickle.dumps(before))) == numbers(ds.Dataset.from_lance(path, version=1)) == [*range(30)]
    )
    after = ds.Dataset.from_lance(path)
    assert numbers(after) == [n for n in range(10, 30) if n != 15]
    assert len({n // 10 for n in numbers(after.shuffle(shards=1).take(9))}) == 1


def test_a_dataset_that_is_written_anew_is_noticed(path):
    dataset = ds.Dataset.from_lance(path).ignore_errors()
    copy = pickle.dumps(dataset)
    shutil.rmtree(path)
    lance.write_dataset(pa.table({"n": range(30, 60), "text": ["b"] * 30}), path)
    for stale in (dataset, pickle.loads(copy)):
        with pytest.raises(ds.errors.FailedPrecondition, match=r"d\.lance"):
            list(stale)


def test_a_damaged_fragment_is_named_and_can_be_skipped(path):
    file = path / "data" / lance.dataset(path).get_fragments()[1].metadata.files[0].path
    file.write_bytes(file.read_bytes()[:-40] + bytes(40))
    with pytest.raises(ds.errors.DataLoss, match=rf"{file}: it is damaged.* at sample 10"):
        list(ds.Dataset.from_lance(path).batch(4))
    assert numbers(ds.Dataset.from_lance(path).ignore_errors()) == [*range(10), *range(20, 30)]


def test_what_is_missing_is_named(path):
    with pytest.raises(ds.errors.NotFound, match=r"absent does not exist"):
        ds.Dataset.from_lance(path.parent / "absent")
    with pytest.raises(ds.errors.NotFound, match=r"version 7 of"):
        ds.Dataset.from_lance(path, version=7)
    with pytest.raises(ds.errors.InvalidArgument, match=r"no columns named 'x'.*\['n', 'text'\]"):
        ds.Dataset.from_lance(path, columns=["x"])


def test_workers_give_the_same_batches(path):
    dataset = ds.Dataset.from_lance(path).shuffle().batch(4)
    with dataset.distribute() as loader:
        assert_same(list(loader), list(dataset))
