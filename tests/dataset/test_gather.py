import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.elements import Pair, strided_arrays
from support.equality import assert_same

from dataservice import Dataset
from dataservice._native.collate import gather
from dataservice.dataset.primitives.columns import Table

# As scalars, long doubles lose their padding, and noise makes no text.
COLUMNS = strided_arrays().filter(lambda array: array.ndim and array.dtype.char not in "gGUV")
ORDERS = {
    "plain": lambda data: data,
    "shuffled": lambda data: data.shuffle(),
    "windows": lambda data: data.shuffle(3).skip(1).take(50),
    "repeated": lambda data: data.shuffle().repeat(3).shard(2, 1),
    "mixed": lambda data: Dataset.mix([data.shuffle(), data.with_options(seed=5).shuffle()], [1, 2]),
    "joined": lambda data: data.concatenate(data.skip(2)),
    "zipped": lambda data: Dataset.zip(data, data),
    "enumerated": lambda data: data.enumerate(),
}


def row_by_row(data):
    return data.map(lambda row: row)


@given(COLUMNS, st.sampled_from(list(ORDERS)), st.integers(1, 9))
def test_a_batch_of_rows_is_what_collating_them_gives(array, order, size):
    array = array[:200]
    if array.dtype.kind == "b":  # a scalar holds no other byte than 0 and 1
        array = array != 0
    data = ORDERS[order](Dataset.from_arrays({"x": array, "more": Pair(np.arange(len(array)), array[::-1])}))
    assert_same(list(data.batch(size)), list(row_by_row(data).batch(size)))


@pytest.mark.parametrize("order", ["plain", "shuffled", "windows", "repeated", "mixed", "joined"])
def test_no_row_is_read_by_itself(monkeypatch, order):
    data = ORDERS[order](Dataset.from_arrays((np.arange(80.0).reshape(40, 2), np.arange(40))))
    expected = list(row_by_row(data).batch(7))
    monkeypatch.delattr(Table, "copy_of_row")
    assert_same(list(data.batch(7)), expected)


def test_two_tables_in_one_batch_keep_their_own_rows():
    data = Dataset.from_arrays(np.arange(3)).concatenate(Dataset.from_arrays(np.arange(10, 13)))
    assert [batch.tolist() for batch in data.batch(4)] == [[0, 1, 2, 10], [11, 12]]


def test_workers_gather_tensors_and_memory_maps_as_the_inline_run_does(cluster, tmp_path):
    torch = pytest.importorskip("torch")
    np.save(tmp_path / "x.npy", np.arange(300_000, dtype=np.float32).reshape(300, 1000))
    columns = np.load(tmp_path / "x.npy", mmap_mode="r"), torch.arange(600).reshape(2, 300).T.to(torch.bfloat16)
    data = Dataset.from_arrays(columns).shuffle()
    with data.batch(64).distribute(cluster) as loader:
        assert_same(list(loader), list(row_by_row(data).batch(64)))


@pytest.mark.parametrize("row", [-1, 3])
def test_a_row_outside_the_column_is_refused(row):
    with pytest.raises(IndexError, match=f"row {row} is outside 3 rows"):
        gather(np.arange(3), np.array([0, row]))
