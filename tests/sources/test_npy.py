import contextlib
import gzip
import io
import itertools
import os

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from support.counting_store import CountingStore
from support.equality import assert_same
from support.indexed_checks import check_same_sequences

import dataservice as ds
from dataservice.sources.cache import blocks
from dataservice.sources.formats import npy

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


# Larger than what zipfile reads along with a header, and of more rows than one read takes.
NOISE = np.random.default_rng(0).integers(0, 256, (2, 3000, 4), np.uint8)
SAVERS = [np.savez, np.savez_compressed]


def flipped(data, position, bit=0):
    changed = bytearray(data)
    changed[position] ^= 1 << bit
    return bytes(changed)


@pytest.fixture(params=["local", "remote"])
def place(request, write, tmp_path):
    """Stores bytes, and returns their path or URL."""

    def upload(data):
        url = f"memory://{write(b'')}"
        fsspec.filesystem("memory").pipe(url, data)
        return url

    return upload if request.param == "remote" else lambda data: str(write(data))


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize(("member", "share"), [("x", 0.25), ("y", 0.75)])
def test_a_flipped_bit_in_a_member_raises_before_any_row(place, save, member, share):
    data = saved(save, x=NOISE[0], y=NOISE[1])
    path = place(flipped(data, int(len(data) * share)))
    with pytest.raises(ds.errors.DataLoss, match=f"{path}.*member '{member}.npy' is damaged"):
        next(iter(ds.Dataset.from_npy(path)))
    other = {"x": "y", "y": "x"}[member]
    (batch,) = ds.Dataset.from_npy(path, columns=[other]).batch(3000)
    assert_same(batch, {other: NOISE["xy".index(other)]})


@pytest.mark.parametrize(
    ("sound", "damaged"),
    [(b"(1, ", b"(0, "), (b"6000", b"4000"), (b"'|u1'", b"'|O1'"), (b"|u1", b"|i1")],
    ids=["no rows", "short rows", "objects", "another dtype"],
)
def test_a_damaged_header_that_still_parses_raises(place, sound, damaged):
    data = saved(np.savez, x=NOISE.reshape(4, 6000)[:1])
    with pytest.raises(ds.errors.DataLoss, match=r"member 'x\.npy' is damaged"):
        next(iter(ds.Dataset.from_npy(place(data.replace(sound, damaged)))))


def test_no_flipped_bit_in_the_directory_of_an_archive_hides_an_array(write):
    data = saved(np.savez, x=np.arange(2), y=np.arange(2))
    start = data.index(b"PK\x01\x02")
    for position, bit in itertools.product(range(start, len(data)), (0, 6)):
        with contextlib.suppress(ds.errors.DataServiceError):
            assert list(ds.Dataset.from_npy(write(flipped(data, position, bit)))) == [
                {"x": 0, "y": 0},
                {"x": 1, "y": 1},
            ]


def test_damage_after_the_dataset_was_built_raises_here_and_on_workers(write, cluster):
    data = saved(np.savez, x=NOISE[0])
    path = write(data)
    dataset = ds.Dataset.from_npy([path, write(data)])
    assert_same(dataset[0], {"x": NOISE[0, 0]})
    status = path.stat()
    path.write_bytes(flipped(data, len(data) // 2))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with dataset.distribute(cluster) as loader:
        for elements in (dataset, loader):
            with pytest.raises(ds.errors.DataLoss, match=f"{path}.*member 'x.npy' is damaged"):
                next(iter(elements))
    assert sum(1 for _ in dataset.ignore_errors()) == 3000


@pytest.mark.parametrize("save", SAVERS)
def test_a_host_verifies_a_sound_file_once(place, save, monkeypatch):
    verified = []
    verify = npy._verify
    monkeypatch.setattr(npy, "_verify", lambda archive, member: verified.append(verify(archive, member)))
    dataset = ds.Dataset.from_npy(place(saved(save, x=NOISE[0], y=NOISE[1])))
    for _ in range(2):
        assert sum(1 for _ in dataset) == len(dataset) == 3000
        monkeypatch.setattr(npy, "_damage_found", {})  # as in another executor
    assert len(verified) == 2  # one for each member


@pytest.mark.parametrize("limit", ["", "0"])
@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_remote_arrays_are_indexed_and_give_the_local_sequences(write, tmp_path, monkeypatch, suffix, limit):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 4096)
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", limit)
    for number, rows in enumerate(np.random.default_rng(0).random((3, 30, 200))):
        write(saved(np.save, rows) if suffix == "npy" else saved(np.savez, x=rows, y=rows[:, 0]), f"{number}.{suffix}")
    with CountingStore(tmp_path) as store:
        remote, local = (ds.Dataset.from_npy(f"{root}/{{0..2}}.{suffix}") for root in (store.url, tmp_path))
        size = sum(path.stat().st_size for path in tmp_path.iterdir())
        assert store.take_bytes_sent() < size / 3
        assert_same(remote[47], local[47])
        check_same_sequences(remote, local)
        assert limit == "0" or store.take_bytes_sent() < 1.1 * size


def test_a_remote_member_is_verified_before_a_row_is_read_by_its_index(write, tmp_path):
    data = saved(np.savez, x=NOISE[0])
    write(flipped(data, len(data) // 2), "a.npz")
    with CountingStore(tmp_path) as store, pytest.raises(ds.errors.DataLoss, match=r"member 'x\.npy' is damaged"):
        ds.Dataset.from_npy(f"{store.url}/a.npz")[0]


def test_remote_rows_that_are_spread_over_their_file_stay_a_stream(write, tmp_path):
    rows = np.asfortranarray(np.arange(12).reshape(4, 3))
    write(saved(np.save, rows), "a.npy")
    with CountingStore(tmp_path) as store:
        dataset = ds.Dataset.from_npy(f"{store.url}/a.npy")
        assert np.array_equal(list(dataset), rows)
        with pytest.raises(ds.errors.InvalidArgument, match=r"shuffle\(10_000\)"):
            dataset.shuffle()
