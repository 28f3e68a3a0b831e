import collections
import json

import fsspec
import numpy as np
import pytest
from support.equality import assert_same
from support.indexed_checks import (
    check_elements,
    check_notices_change,
    check_on_workers_and_in_a_fork,
    check_same_sequences,
    overwrite,
)

import dataservice as ds
from dataservice.sources.formats.zarr_store import ListedStore

zarr = pytest.importorskip("zarr")

IS_OLD = zarr.__version__.startswith("2.")
VALUES = np.random.default_rng(0).normal(size=(45, 6)).astype(np.float32)
LAYOUTS = {"format 2": {}, "nested keys": {"dimension_separator": "/"}, "a chunk for each row": {"chunks": (1, 6)}}
if not IS_OLD:
    LAYOUTS = {
        "format 2": {"zarr_format": 2, "order": "F"},
        "format 3": {},
        "dotted keys": {"chunk_key_encoding": {"name": "default", "separator": "."}},
        "shards": {"shards": (20, 8)},
        "a chunk for each row": {"chunks": (1, 6)},
    }


def add(path, values, **options):
    options = {"shape": values.shape, "dtype": values.dtype, "chunks": (10, 4)[: values.ndim], **options}
    (zarr.open_array if IS_OLD else zarr.create_array)(str(path), **options)[...] = values
    return path


def chunk_files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file() and path.name[-1].isdigit())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_is_read_here_and_from_a_store(tmp_path, layout):
    dataset = ds.Dataset.from_zarr(add(tmp_path / "a.zarr", VALUES, **LAYOUTS[layout]))
    check_elements(dataset, list(VALUES))
    fsspec.filesystem("memory").put(str(tmp_path / "a.zarr"), str(tmp_path), recursive=True)
    check_same_sequences(ds.Dataset.from_zarr(f"memory://{tmp_path}"), dataset)


def test_a_group_gives_dicts_and_an_unwritten_chunk_gives_the_fill_value(tmp_path):
    zarr.open_group(str(tmp_path / "a.zarr")).create_group("meta")
    texts = np.array([f"naïve {n}" for n in range(45)], object)
    days = np.arange(45).astype("M8[D]")
    add(tmp_path / "a.zarr/x", VALUES)
    add(tmp_path / "a.zarr/x2", np.zeros(45, np.int16), chunks=(7,))
    add(tmp_path / "a.zarr/meta/day", days)
    add(tmp_path / "a.zarr/meta/text", texts, dtype=str)
    add(tmp_path / "a.zarr/version", np.array(3))
    rows = [{"meta/day": days[n], "meta/text": texts[n], "x": VALUES[n], "x2": np.int16(0)} for n in range(45)]
    check_elements(ds.Dataset.from_zarr([tmp_path / "*.zarr"] * 2), rows * 2)
    assert ds.Dataset.from_zarr(tmp_path / "a.zarr", columns=["meta/text"])[44] == {"meta/text": "naïve 44"}
    add(tmp_path / "a.zarr/latitude", np.arange(6))
    with pytest.raises(ds.errors.InvalidArgument, match=r"differ in length.*columns="):
        ds.Dataset.from_zarr(tmp_path / "a.zarr")
    with pytest.raises(ds.errors.InvalidArgument, match=r"not a Zarr array or group.*\*\.zarr"):
        ds.Dataset.from_zarr(tmp_path)


def test_a_shuffle_by_shards_reads_each_chunk_once(tmp_path, monkeypatch):
    dataset = ds.Dataset.from_zarr(add(tmp_path / "a.zarr", VALUES))
    reads = collections.Counter()
    read = ListedStore.read
    monkeypatch.setattr(
        ListedStore, "read", lambda self, file, *span: reads.update([file.path]) or read(self, file, *span)
    )
    assert sum(1 for _ in dataset.shuffle(shards=2)) == 45
    assert [reads[str(path)] for path in chunk_files(tmp_path)] == [1] * 10


def test_workers_and_forks_read_it_and_a_change_is_noticed(tmp_path, cluster):
    dataset = ds.Dataset.from_zarr(add(tmp_path / "a.zarr", VALUES))
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, chunk_files(tmp_path)[5])


def test_a_dataset_that_is_built_again_sees_a_rewritten_chunk(tmp_path):
    assert len(list(ds.Dataset.from_zarr(add(tmp_path / "a.zarr", VALUES)))) == 45
    zarr.open_array(str(tmp_path / "a.zarr"), mode="r+")[40:, 4:] = 7
    assert ds.Dataset.from_zarr(tmp_path / "a.zarr")[44][5] == 7


def test_a_chunk_that_has_gone_never_reads_as_fill_values(tmp_path):
    dataset = ds.Dataset.from_zarr(add(tmp_path / "a.zarr", VALUES, chunks=(1, 6)))
    chunk_files(tmp_path)[3].unlink()
    with pytest.raises(ds.errors.FailedPrecondition, match="does not exist"):
        list(dataset.ignore_errors())


def test_a_damaged_chunk_costs_only_its_rows(tmp_path):
    overwrite(chunk_files(add(tmp_path / "a.zarr", VALUES))[2], 0, b"damage")
    dataset = ds.Dataset.from_zarr(tmp_path / "a.zarr")
    with pytest.raises(ds.errors.DataLoss, match=r"a\.zarr is damaged in rows 10 to 19"):
        list(dataset)
    assert_same(list(dataset.ignore_errors()), [*VALUES[:10], *VALUES[20:]])


@pytest.mark.parametrize("field", ["compressor", "filters"])
def test_a_pickle_codec_is_refused(tmp_path, field):
    metadata = add(tmp_path / "a.zarr", VALUES, **LAYOUTS["format 2"]) / ".zarray"
    codec = {"id": "pickle", "protocol": 5}
    metadata.write_text(
        json.dumps(json.loads(metadata.read_text()) | {field: [codec] if field == "filters" else codec})
    )
    with pytest.raises(ds.errors.InvalidArgument, match="pickled objects, which are never loaded"):
        ds.Dataset.from_zarr(tmp_path / "a.zarr")
