import os

import numpy as np
import pyarrow as pa
import pytest
from support.equality import assert_same

import dataservice as ds
from dataservice.sources.cache import host_cache
from dataservice.sources.tables import arrow_ipc

WORDS = [f"word {n:03}" for n in range(30)]


@pytest.fixture
def save(write):
    def save(table, new=pa.ipc.new_stream, name=None, **options):
        table = pa.table(table)
        with new(path := write(b"", name), table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            writer.write_table(table, 10)
        return path

    return save


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("compression", [None, "lz4"])
def test_local_and_remote_files_give_the_same_rows(save, monkeypatch, new, compression):
    fsspec = pytest.importorskip("fsspec")
    monkeypatch.setattr(arrow_ipc, "SHARD_BYTES", 100)
    path = save({"n": range(30), "word": WORDS, "other": WORDS}, new, compression=compression)
    url = f"memory://{os.getpid()}{path}"
    fsspec.filesystem("memory").pipe(url, path.read_bytes())
    local, remote = (ds.Dataset.from_arrow(one, columns=["word", "n"]) for one in (path, url))
    assert_same(list(local), [{"word": word, "n": n} for n, word in enumerate(WORDS)])
    assert_same(list(remote.shuffle(shards=2)), list(local.shuffle(shards=2)))
    assert len({row["n"] // 10 for row in remote.shuffle(shards=1).take(10)}) == 1


def test_a_plain_local_file_is_not_copied_into_the_cache(save):
    dataset = ds.Dataset.from_arrow(save({"n": np.arange(2000).repeat(9).reshape(20, -1).tolist()}))
    assert sum(len(batch["n"]) for batch in dataset.shuffle().batch(4)) == 20
    assert host_cache.shared().used_bytes <= 8192


def test_a_stream_may_replace_its_dictionary(save, monkeypatch):
    monkeypatch.setattr(arrow_ipc, "SHARD_BYTES", 1)
    chunks = [pa.array(words).dictionary_encode() for words in (["a", "b"], ["c", "a"])]
    dataset = ds.Dataset.from_arrow(save({"word": pa.chunked_array(chunks)}))
    assert [dataset[number]["word"] for number in (3, 2, 1, 0)] == ["a", "c", "b", "a"]


def test_files_with_other_columns_and_types_are_joined(save, tmp_path):
    save({"n": pa.array([1], pa.int8())}, name="a.arrow")
    save({"n": [0.5], "extra": [3]}, pa.ipc.new_file, "b.feather")
    (batch,) = ds.Dataset.from_arrow(tmp_path).batch(2)
    assert (batch["n"].tolist(), batch["extra"].tolist()) == ([1.0, 0.5], [None, 3])


def test_a_cut_stream_gives_its_whole_batches_and_then_data_loss(save, write):
    path = write(save({"word": WORDS}).read_bytes()[:-50])
    with pytest.raises(ds.errors.DataLoss, match=rf"{path}, record batch 2 after offset \d+: it is damaged or cut"):
        list(ds.Dataset.from_arrow(path).batch(4))
    assert [row["word"] for row in ds.Dataset.from_arrow(path).ignore_errors(limit=1)] == WORDS[:20]


def test_a_damaged_batch_of_a_file_costs_only_itself(save, write):
    path = write(save({"word": WORDS}, pa.ipc.new_file).read_bytes().replace(b"word 015", b"\xff" * 8))
    with pytest.raises(ds.errors.DataLoss, match=rf"{path}, record batch 1.*: it is damaged"):
        list(ds.Dataset.from_arrow(path))
    assert [row["word"] for row in ds.Dataset.from_arrow(path).ignore_errors(limit=1)] == WORDS[:10] + WORDS[20:]


def test_what_is_not_an_arrow_file_is_refused(save, write):
    cut = save({"n": [1]}, pa.ipc.new_file).read_bytes()[:-5]
    for data, message in ((b"", "is empty"), (b"a,b\n1,2\n", "not an Arrow file"), (cut, "is truncated")):
        with pytest.raises(ds.errors.DataLoss, match=message):
            ds.Dataset.from_arrow(write(data))
    with pytest.raises(ds.errors.InvalidArgument, match="version 1 of Feather"):
        ds.Dataset.from_arrow(write(b"FEA1\0\0\0\0"))
    with pytest.raises(ds.errors.InvalidArgument, match=r"no columns named 'x'.*\['n'\]"):
        ds.Dataset.from_arrow(save({"n": [1]}), columns=["x"])


def test_a_mapped_file_that_is_cut_later_is_noticed(save):
    dataset = ds.Dataset.from_arrow(path := save({"word": WORDS})).ignore_errors()
    assert len(list(dataset)) == 30
    path.write_bytes(b"")
    with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
        list(dataset)


def test_a_folder_that_hugging_face_saved(tmp_path):
    datasets = pytest.importorskip("datasets")
    images = np.arange(36, dtype=np.float32).reshape(6, 2, 3)
    features = datasets.Features(image=datasets.Array2D((2, 3), "float32"), text=datasets.Value("string"))
    datasets.Dataset.from_dict({"image": images, "text": WORDS[:6]}, features).save_to_disk(tmp_path, num_shards=2)
    datasets.load_from_disk(tmp_path).map(lambda row: {"more": 1})
    assert list(tmp_path.glob("cache-*.arrow"))
    assert_same(list(ds.Dataset.from_arrow(tmp_path).batch(9)), [{"image": images, "text": WORDS[:6]}])
