import decimal
import gc
import io
import json

import numpy as np
import pytest
from PIL import Image
from support import format_writers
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
from dataservice.sources.cache import blocks

COLUMNS = {"id": "int", "data": "bytes"}
SAMPLES = [{"data": np.random.default_rng(n).bytes(900 + n), "id": n} for n in range(120)]


def written(folder, samples=SAMPLES, columns=COLUMNS, **options):
    with format_writers.mosaic().MDSWriter(
        out=str(folder), columns=columns, **{"size_limit": 24_000, **options}
    ) as out:
        for sample in samples:
            out.write(sample)
    return folder


def read_by_mosaic(folder):
    entries = json.loads((folder / "index.json").read_text())["shards"]
    shards = [format_writers.mosaic().MDSReader.from_json(str(folder), None, entry) for entry in entries]
    return [shard[index] for shard in shards for index in range(len(shard))]


def test_values_are_those_of_mosaics_reader(tmp_path):
    scalars = [
        "uint8",
        "uint16",
        "uint32",
        "uint64",
        "int8",
        "int16",
        "int32",
        "int64",
        "float16",
        "float32",
        "float64",
    ]
    values = dict.fromkeys(scalars, 7) | {
        "bytes": b"",
        "str": "naïve",
        "int": -(2**40),
        "json": {"a": [1, None]},
        "str_int": 10**30,
        "str_float": 0.1,
        "str_decimal": decimal.Decimal("1.10"),
        "ndarray": np.arange(600, dtype=np.float16).reshape(2, 300),
        "ndarray:uint16": np.arange(70_000).astype(np.uint16),
        "ndarray:int32:2,3": np.arange(6, dtype=np.int32).reshape(2, 3),
    }
    folder = written(tmp_path / "all", [values] * 2, {name: name for name in values})
    dataset = ds.Dataset.from_mds(folder)
    check_elements(dataset, read_by_mosaic(folder))
    assert dataset[0]["ndarray"].flags.writeable


def test_images_are_those_of_mosaics_reader(tmp_path, cluster):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (5, 7, 3), np.uint8))
    image.save(jpeg := io.BytesIO(), "JPEG")
    values = dict.fromkeys(("pil", "jpeg", "png"), image)
    values |= {f"list[{name}]": [image, image.rotate(90)] for name in values} | {"jpeg_array": [jpeg.getvalue()] * 2}
    folder = written(tmp_path / "images", [values], {name: name for name in values})

    def pixels(sample):
        return {name: np.array(value) for name, value in sample.items()}

    with ds.Dataset.from_mds(folder).distribute(cluster) as loader:
        assert_same(list(map(pixels, loader)), list(map(pixels, read_by_mosaic(folder))))
    assert ds.Dataset.from_mds(folder, columns=["jpeg"], decode=False)[0] == {"jpeg": jpeg.getvalue()}


@pytest.mark.parametrize("compression", [None, "zstd:7", "gz", "bz2", "br:1", "snappy"])
def test_each_compression_is_read_here_and_from_a_store(tmp_path, compression):
    dataset = ds.Dataset.from_mds(written(tmp_path / "set", compression=compression, hashes=["sha1", "xxh64"]))
    check_elements(dataset, SAMPLES)
    with CountingStore(tmp_path) as store:
        check_same_sequences(ds.Dataset.from_mds(f"{store.url}/set"), dataset)


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("limit", ["", "0", "2MB"])
def test_an_epoch_fetches_each_byte_about_once(tmp_path, monkeypatch, compression, limit):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256 << 10)
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", limit)
    gc.collect()  # the datasets of earlier tests would each claim a share of the cache
    samples = [{"data": np.random.default_rng(n).bytes(40_000), "id": n} for n in range(180)]
    folder = written(tmp_path / "set", samples, compression=compression, size_limit=500_000)
    with CountingStore(tmp_path) as store:
        dataset = ds.Dataset.from_mds(f"{store.url}/set/index.json").shuffle(shards=1)
        store.take_bytes_sent()
        assert list(dataset) == list(ds.Dataset.from_mds(folder).shuffle(shards=1))
        if limit != "0":
            assert store.take_bytes_sent() <= 1.1 * sum(path.stat().st_size for path in folder.glob("shard*"))


def test_a_merged_index_gives_its_parts_in_order(tmp_path):
    parts = [written(tmp_path / "set/a", SAMPLES[:50], compression="zstd"), written(tmp_path / "set/b", SAMPLES[50:])]
    with pytest.raises(ds.errors.NotFound, match=r"has no index.json.*set/\*"):
        ds.Dataset.from_mds(tmp_path / "set")
    format_writers.mosaic().merge_index([str(part / "index.json") for part in parts], str(tmp_path / "set"))
    with CountingStore(tmp_path) as store:
        for paths in (tmp_path / "set", tmp_path / "set/*", parts, f"{store.url}/set/"):
            check_elements(ds.Dataset.from_mds(paths), SAMPLES)


def test_a_local_copy_that_streaming_has_unpacked_is_read(tmp_path):
    zstd = pytest.importorskip("zstd")
    for packed in written(tmp_path / "set", compression="zstd").glob("*.zstd"):
        packed.with_suffix("").write_bytes(zstd.decompress(packed.read_bytes()))
        packed.unlink()
    assert list(ds.Dataset.from_mds(tmp_path / "set")) == SAMPLES


def test_a_pickled_column_is_refused_and_can_be_left_out(tmp_path):
    folder = written(tmp_path / "set", [{"id": 1, "object": {2}}], {"id": "int", "object": "pkl"})
    with pytest.raises(ds.errors.InvalidArgument, match=r"'object'.*pickled.*columns="):
        ds.Dataset.from_mds(folder)
    with pytest.raises(ds.errors.InvalidArgument, match="no column named 'ID'"):
        ds.Dataset.from_mds(folder, columns=["ID"])
    assert list(ds.Dataset.from_mds(folder, columns=["id"])) == [{"id": 1}]


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_workers_and_forks_read_it_and_a_change_is_noticed(tmp_path, cluster, compression):
    dataset = ds.Dataset.from_mds(written(tmp_path / "set", compression=compression))
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, max((tmp_path / "set").glob("shard*")))


def test_a_damaged_offset_costs_only_the_samples_around_it(tmp_path):
    overwrite(written(tmp_path / "set") / "shard.00000.mds", 4 + 4 * 3, b"\xff\x0f")
    dataset = ds.Dataset.from_mds(tmp_path / "set")
    with pytest.raises(ds.errors.DataLoss, match=r"shard\.00000\.mds is damaged at its sample 2"):
        list(dataset)
    assert list(dataset.ignore_errors()) == SAMPLES[:2] + SAMPLES[4:]


@pytest.mark.parametrize("compression", ["zstd", "gz", "bz2", "br:1", "snappy"])
def test_a_damaged_compressed_shard_costs_only_its_samples(tmp_path, compression):
    folder = written(tmp_path / "set", compression=compression, hashes=["sha1"])
    overwrite(min(folder.glob("shard*")), 5000, b"damage")
    dataset = ds.Dataset.from_mds(folder)
    with pytest.raises(ds.errors.DataLoss, match=r"shard\.00000\.mds.* cannot be read"):
        list(dataset)
    lost = json.loads((folder / "index.json").read_text())["shards"][0]["samples"]
    assert list(dataset.ignore_errors()) == SAMPLES[lost:]


def test_a_short_or_absent_shard_and_a_wrong_index_raise_at_once(tmp_path):
    folder = written(tmp_path / "set")
    shard, index = folder / "shard.00001.mds", folder / "index.json"
    shard.write_bytes(shard.read_bytes()[:-1])
    with pytest.raises(ds.errors.DataLoss, match=r"shard\.00001\.mds ends at offset"):
        ds.Dataset.from_mds(folder)
    shard.unlink()
    with pytest.raises(ds.errors.NotFound, match=r"shard\.00001\.mds, which does not exist"):
        ds.Dataset.from_mds(folder)
    index.write_text(index.read_text().replace("shard.00000", "../shard.00000"))
    with pytest.raises(ds.errors.InvalidArgument, match="outside its folder"):
        ds.Dataset.from_mds(folder)
    index.write_text(index.read_text()[:-9])
    with pytest.raises(ds.errors.DataLoss, match=r"index\.json is truncated"):
        ds.Dataset.from_mds(folder)
