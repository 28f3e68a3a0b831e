import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.counting_store import CountingStore
from support.equality import assert_same
from support.indexed_checks import (
    check_elements,
    check_notices_change,
    check_on_workers_and_in_a_fork,
    check_same_sequences,
    overwrite,
)

import dataservice as ds
from dataservice.sources import decoded
from dataservice.sources.cache import blocks
from dataservice.sources.formats import hdf5

h5py = pytest.importorskip("h5py")

IMAGES = np.random.default_rng(0).integers(0, 255, (95, 40, 50), np.uint8)
ROWS = [{"image": image, "label": label} for image, label in zip(IMAGES, np.arange(95), strict=True)]
LAYOUTS = {
    "contiguous": {},
    "a chunk for each row": {"chunks": (1, 40, 50), "compression": "lzf"},
    "tiles": {"chunks": (10, 20, 25), "compression": "gzip", "shuffle": True, "fletcher32": True},
}


def written(path, layout="tiles", **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("image", data=IMAGES, **LAYOUTS[layout])
        file.create_dataset("label", data=np.arange(95), chunks=(33,))
        file["version"] = 3
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("options", [{}, {"libver": "latest", "userblock_size": 512}], ids=["default", "latest"])
def test_each_layout_is_read_here_and_from_a_store(tmp_path, monkeypatch, layout, options):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 32 << 10)
    dataset = ds.Dataset.from_hdf5([written(tmp_path / "a.h5", layout, **options)] * 2)
    check_elements(dataset, ROWS * 2)
    with CountingStore(tmp_path) as store:
        check_same_sequences(ds.Dataset.from_hdf5([f"{store.url}/a.h5"] * 2), dataset)
        assert store.take_bytes_sent() < 1.3 * (tmp_path / "a.h5").stat().st_size


@pytest.mark.parametrize("chunks", [None, (2,)])
def test_each_kind_of_value_keeps_its_meaning(tmp_path, chunks):
    points = np.array([(1, (0.5, 2)), (2, (1, 3)), (3, (4, 5))], [("id", ">i2"), ("at", "f4", 2)])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("train/text", data=["a", "", "naïve"], dtype=h5py.string_dtype(), chunks=chunks)
        file.create_dataset("train/point", data=points, chunks=chunks)
        file.create_dataset("flag", data=[True, False, True], chunks=chunks)
        file.create_dataset("code", data=np.array([b"ab", b"c", b""]), chunks=chunks)
        file.create_dataset("unwritten", (3,), "f2", fillvalue=9, chunks=chunks)
        file.create_dataset("ragged", (3,), h5py.vlen_dtype(np.int32), chunks=chunks)[2] = [4, 5]
        file["train/again"] = h5py.SoftLink("/flag")
        file["train/up"] = h5py.SoftLink("/")
    expected = {
        "code": np.bytes_(b""),
        "flag": np.True_,
        "ragged": np.array([4, 5], np.int32),
        "train/again": np.True_,
        "train/point": {"id": np.int16(3), "at": np.array([4, 5], np.float32)},
        "train/text": "naïve",
        "unwritten": np.float16(9),
    }
    dataset = ds.Dataset.from_hdf5(tmp_path)
    assert_same(dataset[2], expected)
    check_elements(dataset, [dataset[0], dataset[1], expected])
    with CountingStore(tmp_path) as store:
        check_same_sequences(ds.Dataset.from_hdf5(f"{store.url}/a.h5"), dataset)


def test_any_chunks_give_the_same_rows(write):
    @settings(max_examples=20)
    @given(st.integers(0, 40), st.integers(1, 50), st.integers(1, 50))
    def check(count, wide_rows, narrow_rows):
        wide, narrow = np.arange(count * 3.0).reshape(count, 3), np.arange(count, dtype=np.int8)
        with h5py.File(path := write(b""), "w") as file:
            file.create_dataset("narrow", data=narrow, chunks=(narrow_rows,), maxshape=(None,))
            file.create_dataset("wide", data=wide, chunks=(wide_rows, 2), maxshape=(None, 3))
        check_elements(ds.Dataset.from_hdf5(path), [{"narrow": narrow[n], "wide": wide[n]} for n in range(count)])

    check()


@pytest.mark.parametrize("limit", ["", "0"])
def test_a_shuffle_by_shards_mixes_chunks_and_decodes_each_once(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", limit)
    calls = []
    decode = hdf5.Hdf5Rows.decode

    def noting(self, part, column, runs):
        calls.append((column.name, runs[0].start))
        return decode(self, part, column, runs)

    monkeypatch.setattr(hdf5.Hdf5Rows, "decode", noting)
    labels = [row["label"] for row in ds.Dataset.from_hdf5(written(tmp_path / "a.h5")).shuffle(shards=2)]
    assert len({label // 10 for label in labels[:15]}) == 2
    assert sorted(calls) == [("image", row) for row in range(0, 95, 10)] + [("label", row) for row in (0, 33, 66)]


def test_rows_are_right_when_a_process_can_hold_only_one_block(tmp_path, monkeypatch):
    monkeypatch.setattr(decoded, "HELD_BYTES", 1)
    check_elements(ds.Dataset.from_hdf5(written(tmp_path / "a.h5")), ROWS)


@pytest.mark.parametrize("layout", ["contiguous", "tiles"])
def test_workers_and_forks_read_it_and_a_change_is_noticed(tmp_path, cluster, layout):
    dataset = ds.Dataset.from_hdf5(written(tmp_path / "a.h5", layout))
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, tmp_path / "a.h5")
    written(tmp_path / "a.h5")  # the file is not left locked


def test_a_damaged_chunk_costs_only_its_rows(tmp_path):
    with h5py.File(written(tmp_path / "a.h5")) as file:
        offset = file["image"].id.get_chunk_info_by_coord((20, 0, 0)).byte_offset
    overwrite(tmp_path / "a.h5", offset + 99, b"damage")
    dataset = ds.Dataset.from_hdf5(tmp_path / "a.h5")
    with pytest.raises(ds.errors.DataLoss, match=r"'image' in .*a\.h5 is damaged in rows 20 to 29"):
        list(dataset)
    assert_same(list(dataset.ignore_errors()), ROWS[:20] + ROWS[30:])


def test_a_store_that_fails_within_the_library_is_not_taken_for_damage(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["text"] = ["x" * 50_000] * 3
    with CountingStore(tmp_path) as store:
        monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "0")
        dataset = ds.Dataset.from_hdf5(f"{store.url}/a.h5")
        (tmp_path / "a.h5").unlink()
        with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
            list(dataset.ignore_errors())


def test_a_truncated_or_foreign_file_raises_at_once(tmp_path, write):
    for data in (written(tmp_path / "a.h5").read_bytes()[:-500], b"", b"a,b\n" * 999):
        with pytest.raises(ds.errors.DataLoss, match="truncated, damaged or not an HDF5 file"):
            ds.Dataset.from_hdf5(write(data))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (["x", "short"], r"differ in length: \{'x': 4, 'short': 2\}"),
        (["y"], "no array named 'y'.*'x'"),
        (["linked"], "stored in other files"),
        (["virtual"], "stored in other files"),
        (["references"], "holds references"),
        (["by_column"], "Save it in chunks of fewer rows"),
        (["filtered"], "filter 300"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, columns, message):
    layout = h5py.VirtualLayout((95,), np.int64)
    layout[:] = h5py.VirtualSource(str(written(tmp_path / "other.h5")), "label", (95,))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"], file["short"] = np.arange(4), np.arange(2)
        file["linked"] = h5py.ExternalLink("other.h5", "label")
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("references", (4,), h5py.ref_dtype)
        file.create_dataset("by_column", (1 << 20, 1 << 11), "u1", chunks=(1 << 20, 1))
        file.create_dataset("filtered", (4,), "u1", compression=300, allow_unknown_filter=True)
    with pytest.raises((ds.errors.InvalidArgument, ds.errors.FailedPrecondition), match=message):
        ds.Dataset.from_hdf5(tmp_path / "a.h5", columns=columns)
    assert len(ds.Dataset.from_hdf5(tmp_path / "a.h5", columns=["/x"])) == 4
