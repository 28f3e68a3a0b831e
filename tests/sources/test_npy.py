import gzip
import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.equality import assert_same

import dataservice as ds

DTYPES = st.sampled_from(["u1", "<i4", ">i8", ">f4", "?", "<U2", "M8[s]"])


def saved(save, *unnamed, **named):
    save(file := io.BytesIO(), *unnamed, **named)
    return file.getvalue()


@given(array=arrays.arrays(DTYPES, arrays.array_shapes(min_side=0, max_side=4)), order=st.sampled_from("CF"))
def test_rows_read_as_they_were_written_in_native_order(write, array, order):
    array = np.asarray(array, order=order)
    rows = list(array.astype(array.dtype.newbyteorder("=")))
    plain, archive = saved(np.save, array), saved(np.savez, x=array)
    for data in (plain, gzip.compress(plain)):
        assert_same(list(ds.Dataset.from_npy(write(data))), rows)
    for data in (archive, gzip.compress(archive), saved(np.savez_compressed, x=array)):
        assert_same(list(ds.Dataset.from_npy(write(data))), [{"x": row} for row in rows])
    order = list(ds.Dataset.range(2 * len(rows)).shuffle())
    assert_same(list(ds.Dataset.from_npy([write(plain)] * 2).shuffle()), [(rows * 2)[number] for number in order])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_long_arrays_stay_aligned(write, save):
    dataset = ds.Dataset.from_npy(write(saved(save, x=np.arange(6000).reshape(3000, 2), y=np.arange(3000))))
    (batch,) = dataset.batch(len(dataset))
    assert_same(batch, {"x": np.arange(6000).reshape(3000, 2), "y": np.arange(3000)})
    assert ("indexed" in dataset.explain()) == (save is np.savez)


@pytest.mark.filterwarnings("ignore:Stored array in format 3.0")
def test_a_structured_row_is_a_dict(write):
    path = write(saved(np.save, np.array([(1, [2, 3])], [("名", ">i2"), ("b", "f4", 2)])))
    assert_same(list(ds.Dataset.from_npy(path)), [{"名": np.int16(1), "b": np.float32([2, 3])}])
    assert list(ds.Dataset.from_npy(path, columns=["名"])) == [{"名": 1}]


def test_arrays_of_unequal_length_need_a_choice(write):
    path = write(saved(np.savez, train=np.arange(3), test=np.arange(2)))
    with pytest.raises(ds.errors.InvalidArgument, match=r"differ in length: \{'train': 3, 'test': 2\}.*columns="):
        ds.Dataset.from_npy(path)
    with pytest.raises(ds.errors.InvalidArgument, match="no array or field named 'valid'"):
        ds.Dataset.from_npy(path, columns=["valid"])
    assert list(ds.Dataset.from_npy(path, columns=["test"])) == [{"test": 0}, {"test": 1}]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (saved(np.save, np.array([{}])), "pickled objects"),
        (saved(np.savez, x=np.array([{}])), "'x' in .* pickled objects"),
        (saved(np.save, np.float32(1)), "has no rows"),
        (saved(np.save, np.arange(9))[:-1], "truncated.* ends at offset 199"),
        (saved(np.savez, x=np.arange(9))[:-30], "truncated"),
        (b"1,2,3\n4,5,6\n", "not a NumPy file"),
        (b"", "is empty"),
    ],
    ids=range(7),
)
def test_a_file_without_readable_rows_is_refused(write, data, message):
    with pytest.raises(ds.errors.DataServiceError, match=message):
        ds.Dataset.from_npy(write(data))


def test_a_file_that_shrinks_raises_even_under_ignore_errors(write):
    dataset = ds.Dataset.from_npy(path := write(saved(np.save, np.arange(9)))).ignore_errors()
    path.write_bytes(saved(np.save, np.arange(2)))
    with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
        list(dataset)


def test_a_truncated_stream_is_named_and_can_be_skipped(write):
    whole = gzip.compress(saved(np.save, np.arange(3000)))
    dataset = ds.Dataset.from_npy([path := write(whole[:-500]), write(whole)])
    with pytest.raises(ds.errors.DataLoss, match=f"{path}, from row 2048 on: .*truncated"):
        list(dataset)
    assert list(dataset.ignore_errors()) == [*range(2048), *range(3000)]
