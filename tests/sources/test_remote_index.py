"""Remote files give the sequence of local ones, and a machine fetches each of their bytes about once."""

import concurrent.futures
import errno
import gc
import gzip
import itertools
import random
import threading
import types
import unittest.mock

import numpy as np
import pytest
from support.counting_store import CountingStore
from support.record_files import tar

import dataservice as ds
from dataservice import atomic_file
from dataservice.sources import stored_index
from dataservice.sources.cache import blocks, fetch_threads, host_cache
from dataservice.sources.remote import faults
from dataservice.sources.webdataset import WebDataset

SHARDS = 20
BLOCK_BYTES = 16 << 10


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", BLOCK_BYTES)
    draw = random.Random(0)
    for shard in range(SHARDS):
        data = tar([(f"{shard}-{number}.bin", draw.randbytes(6000)) for number in range(30 + shard % 3)])
        (tmp_path / f"{shard:02}.tar").write_bytes(data)
        (tmp_path / f"{shard:02}.tar.gz").write_bytes(gzip.compress(data, 1))
    with CountingStore(tmp_path) as store:
        store.size = sum(path.stat().st_size for path in tmp_path.glob("*.tar"))
        yield store


def source(root, suffix="tar"):
    return ds.Dataset.from_webdataset(f"{root}/{{00..{SHARDS - 1}}}.{suffix}")


def keys(dataset):
    return [sample["__key__"] for sample in dataset]


def with_draws(sample):
    return sample["__key__"], random.random(), float(np.random.random())


PIPELINES = {
    "in order": lambda data: data.map(with_draws),
    "buffer": lambda data: data.shuffle(50).map(with_draws).batch(7, collate=list),
    "filtered": lambda data: (
        data.map(with_draws).filter(lambda row: row[1] < 0.5).shuffle(9).map(lambda row: (row, random.random()))
    ),
    "whole": lambda data: data.map(with_draws).shuffle().batch(7, collate=list),
    "buffer, then whole": lambda data: data.shuffle(50).skip(3).shuffle().map(with_draws),
    "shards": lambda data: data.shuffle(shards=3).map(with_draws),
}


@pytest.mark.parametrize("limit", ["", "0", "1MB"])
@pytest.mark.parametrize("name", PIPELINES)
def test_the_sequence_is_that_of_local_files_with_any_cache(store, monkeypatch, name, limit):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", limit)
    local, remote = (PIPELINES[name](source(root)).with_options(epoch=3) for root in (store.folder, store.url))
    assert list(iter(remote)) == list(local)


def test_workers_give_that_sequence_too_and_resume_in_it(store):
    with ds.LocalCluster(executors=2) as cluster:
        for name in ("buffer", "whole", "shards"):
            local, remote = (PIPELINES[name](source(root)) for root in (store.folder, store.url))
            with remote.distribute(cluster) as loader, remote.distribute(cluster) as resumed:
                first = list(itertools.islice(iter(loader), 40))
                resumed.load_state_dict(loader.state_dict())
                assert first + list(iter(resumed)) == list(local)


def test_len_and_indexing_work_and_only_they_scan(store):
    remote, local = source(store.url), source(store.folder)
    assert list(remote.map(dict).batch(2, collate=list).take(3)) == list(local.batch(2, collate=list).take(3))
    assert store.take_bytes_sent() < store.size / 2
    assert len(remote.batch(8)) == len(local.batch(8))
    assert len(remote.take(10**6)) == len(remote.distribute(executors=0)) == len(local)
    assert remote[-1] == local[-1]
    assert remote.shuffle(50).map(with_draws)[77] == list(remote.shuffle(50).map(with_draws))[77]
    with pytest.raises(TypeError, match="known only once it has run"):
        len(remote.filter(bool))


def test_len_does_not_fetch_more_than_the_cache_keeps(store, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "1MB")
    dataset = source(store.url)
    store.take_bytes_sent()
    with pytest.raises(TypeError, match="dataservice index"):
        len(dataset)
    assert store.take_bytes_sent() < store.size / 10
    source(store.url).shuffle()
    assert len(source(store.url)) == len(source(store.folder))


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize("name", ["buffer", "whole", "shards"])
def test_each_byte_is_fetched_once_when_the_cache_has_room(store, name, takes_ranges):
    store.takes_ranges = takes_ranges
    for epoch in range(2):
        assert list(iter(PIPELINES[name](source(store.url)).with_options(epoch=epoch)))
    assert 0.9 * store.size < store.take_bytes_sent() < 1.02 * store.size


@pytest.mark.parametrize(("suffix", "share"), [("tar", 0.2), ("tar.gz", 0.4)])
def test_shards_are_fetched_about_once_an_epoch_with_a_small_cache(store, monkeypatch, suffix, share):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", str(int(1.25 * share * store.size)))  # small blocks take more room
    dataset = source(store.url, suffix).shuffle(shards=1)
    for epoch in range(2):
        store.take_bytes_sent()
        assert keys(dataset.with_options(epoch=epoch)) == keys(
            source(store.folder).shuffle(shards=1).with_options(epoch=epoch)
        )
        least = 0.6 if suffix == "tar" else 0  # a process may also hold unpacked shards in its memory
        assert least * store.size <= store.take_bytes_sent() < 1.1 * store.size


def test_a_whole_shuffle_of_more_than_the_cache_holds_fetches_only_its_records(store, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "200kB")
    dataset = source(store.url).shuffle()
    store.take_bytes_sent()
    assert len(keys(dataset)) == len(dataset)
    assert store.take_bytes_sent() < 1.5 * store.size


def test_a_stream_resumes_without_replay_once_its_index_is_known(store):
    dataset = ds.Dataset.from_webdataset(f"{store.url}/02.tar").with_options(split_size=4)
    len(dataset)
    loader = dataset.distribute(executors=0)
    first = list(itertools.islice(iter(loader), 28))
    resumed = dataset.distribute(executors=0)
    resumed.load_state_dict(loader.state_dict())
    host_cache.shared().clear()
    store.take_bytes_sent()
    assert first + list(iter(resumed)) == list(ds.Dataset.from_webdataset(store.folder / "02.tar"))
    assert store.take_bytes_sent() < store.size / SHARDS / 2


@pytest.mark.parametrize("tells_versions", [True, False])
@pytest.mark.parametrize("shuffled", [True, False])
def test_an_object_that_has_changed_is_never_served_from_the_cache(store, tells_versions, shuffled):
    def build():
        dataset = ds.Dataset.from_text(f"{store.url}/a.txt")
        return dataset.shuffle() if shuffled else dataset

    store.tells_versions = tells_versions
    (store.folder / "a.txt").write_text("one\ntwo\n")
    before = build()
    assert sorted(before) == ["one", "two"]
    (store.folder / "a.txt").write_text("a\nb\nc\nd\n")
    assert sorted(build()) == ["a", "b", "c", "d"]
    if tells_versions:
        with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
            list(before)


def test_a_url_that_is_signed_again_finds_its_blocks_and_another_query_does_not(store):
    def fetched(query):
        assert keys(iter(ds.Dataset.from_webdataset(f"{store.url}/00.tar?{query}")))
        return store.take_bytes_sent()

    assert fetched("id=1&X-Amz-Signature=aa") > 100_000
    assert fetched("id=1&X-Amz-Signature=bb") < 100
    assert fetched("id=2&X-Amz-Signature=bb") > 100_000


def test_compressed_files_are_shuffled_by_shards_but_not_as_a_whole(store):
    for root in (store.folder, store.url):
        packed = source(root, "tar.gz")
        assert list(packed.shuffle(shards=4)) == list(source(store.folder).shuffle(shards=4))
        with pytest.raises(ds.errors.InvalidArgument, match=r"shuffle\(shards=16\)"):
            packed.shuffle()
    mixed = ds.Dataset.from_webdataset([f"{store.url}/00.tar", f"{store.url}/01.tar.gz"])
    with pytest.raises(ds.errors.InvalidArgument, match=r"shuffle\(shards=16\)"):
        mixed.shuffle()
    assert sorted(keys(mixed.shuffle(shards=1))) == sorted(keys(mixed))


@pytest.mark.parametrize("cut", [4, 3000])
def test_a_truncated_compressed_shard_gives_its_whole_records_and_data_loss(write, cut):
    lines = [str(number**3) for number in range(5000)]
    path = write(gzip.compress("".join(f"{line}\n" for line in lines).encode())[:-cut])
    dataset = ds.Dataset.from_text(path)
    with pytest.raises(ds.errors.DataLoss, match=path.name):
        list(dataset.shuffle(shards=1))
    assert sorted(dataset.shuffle(shards=1).ignore_errors()) == sorted(dataset.ignore_errors())


def test_shuffling_by_shards_mixes_all_of_each_few_files(write):
    draw = random.Random(0)
    for _ in range(25):
        lengths = [draw.choice([0, 1, 5, 40]) for _ in range(draw.randint(1, 12))]
        paths = [write("".join(f"{file} {row}\n" for row in range(length))) for file, length in enumerate(lengths)]
        width = draw.randint(1, 5)
        plain = ds.Dataset.from_text(paths)
        lines = list(plain.shuffle(shards=width, seed=draw.randrange(99)))
        assert sorted(lines) == sorted(plain)
        left = dict(enumerate(lengths))
        begun = set()
        for line in lines:
            file = int(line.split()[0])
            left[file] -= 1
            begun.add(file)
            assert sum(left[one] > 0 for one in begun) <= width


def test_shuffling_by_shards_is_new_in_each_epoch_unless_it_is_fixed(store):
    def epochs(**options):
        dataset = source(store.folder).shuffle(shards=4, **options)
        return [keys(dataset.with_options(epoch=epoch)) for epoch in (0, 1)]

    first, second = epochs()
    files = [{key.partition("-")[0] for key in epoch[:60]} for epoch in (first, second)]
    assert [len(some) for some in files] == [4, 4]
    assert files[0] != files[1]
    assert len(set(map(tuple, epochs(reshuffle=False)))) == 1


@pytest.mark.parametrize(
    "build",
    [
        lambda files: ds.Dataset.range(9).shuffle(shards=2),
        lambda files: files.filter(bool).shuffle(shards=2),
        lambda files: files.batch(2).shuffle(shards=2),
        lambda files: files.shuffle(10, shards=2),
        lambda files: files.shuffle(shards=0),
    ],
)
def test_shuffling_by_shards_is_refused_where_there_are_none(write, build):
    with pytest.raises(ds.errors.InvalidArgument, match="shards"):
        build(ds.Dataset.from_text(write("a\nb\n")))


@pytest.mark.parametrize("limit", ["0", "100kB", "400kB"])
def test_compressed_shards_that_the_cache_cannot_keep_are_not_fetched_for_each_record(store, monkeypatch, limit):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", limit)
    remote = source(store.url, "tar.gz").shuffle(shards=4)
    store.take_bytes_sent()
    assert keys(iter(remote)) == keys(source(store.folder).shuffle(shards=4))
    assert store.take_bytes_sent() < 1.1 * store.size


def test_a_disk_that_refuses_writes_does_not_cost_a_block_for_each_record(store, monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EDQUOT, "Disk quota exceeded")

    monkeypatch.setattr(atomic_file, "writing", refuse)
    remote = source(store.url).shuffle()
    store.take_bytes_sent()
    assert len(keys(iter(remote))) == len(remote)
    assert store.take_bytes_sent() < 1.5 * store.size


def test_a_dataset_that_is_built_again_shares_its_room_with_the_former(store, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", str(2 * store.size))
    gc.collect()  # the datasets of other tests
    datasets = [source(store.url).shuffle() for _ in range(3)]
    for dataset in datasets:
        keys(iter(dataset))
    host_cache.shared().clear()
    keys(iter(source(store.url).shuffle()))
    store.take_bytes_sent()
    keys(iter(datasets[0]))
    assert store.take_bytes_sent() == 0


def test_the_first_rows_of_a_table_take_no_request_each(tmp_path):
    (tmp_path / "wide.csv").write_text("number,text\n" + f"1,{'a' * 2000}\n" * 600)
    with CountingStore(tmp_path) as store:
        assert len(ds.Dataset.from_csv(f"{store.url}/wide.csv")) == 600
        assert len(store.sent) < 10


def test_a_small_file_is_indexed_without_asking_for_a_stored_index(tmp_path, monkeypatch):
    monkeypatch.setattr(stored_index, "load", lambda *arguments: pytest.fail("it asked"))
    (tmp_path / "small.txt").write_text("one\ntwo\n")
    with CountingStore(tmp_path) as store:
        assert len(ds.Dataset.from_text(f"{store.url}/small.txt")) == 2


def test_files_are_indexed_side_by_side(store, monkeypatch):
    meeting = threading.Barrier(2, timeout=10)
    dataset = ds.Dataset.from_webdataset(f"{store.url}/0{{0,1}}.tar")
    parser = WebDataset.parser

    def meet(*arguments):
        meeting.wait()
        return parser(*arguments)

    monkeypatch.setattr(WebDataset, "parser", meet)
    assert len(dataset) == 61


def test_a_request_that_its_reader_makes_itself_is_made_once(monkeypatch):
    monkeypatch.setattr(fetch_threads, "MAX_THREADS", 0)
    monkeypatch.setattr(fetch_threads, "_pool", fetch_threads._Pool())
    task = fetch_threads.Task(itertools.count().__next__, is_urgent=True)
    assert [task.result(), task.result()] == [0, 0]


def test_a_parquet_footer_that_is_read_again_brings_no_blocks(tmp_path, monkeypatch):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setattr("dataservice.sources.tables.parquet_files._KEPT_FOOTERS", 1)
    draw = random.Random(0)
    for number in range(2):
        pq.write_table(pa.table({"x": [draw.randbytes(15_000) for _ in range(100)]}), tmp_path / f"{number}.parquet")
    with CountingStore(tmp_path) as store:
        assert len(list(ds.Dataset.from_parquet(f"{store.url}/{{0,1}}.parquet").shuffle(shards=1))) == 200
        assert store.take_bytes_sent() <= sum(path.stat().st_size for path in tmp_path.glob("*.parquet"))


def test_row_groups_that_a_small_cache_cannot_keep_are_decoded_once(tmp_path, monkeypatch):
    pa = pytest.importorskip("pyarrow")
    pq = pytest.importorskip("pyarrow.parquet")
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "500kB")
    draw = random.Random(0)
    path = tmp_path / "rows.parquet"
    pq.write_table(pa.table({"x": [draw.randbytes(3000) for _ in range(600)]}), path, row_group_size=100)
    with CountingStore(tmp_path) as store:
        assert len(list(ds.Dataset.from_parquet(f"{store.url}/rows.parquet").shuffle())) == 600
        assert store.take_bytes_sent() < 1.2 * path.stat().st_size


def test_the_snapshot_of_remote_files_says_how_to_shuffle_it(store, tmp_path):
    with pytest.raises(ds.errors.InvalidArgument, match="after the source too"):
        source(store.url).snapshot(tmp_path / "stored").shuffle()
    shuffled = source(store.url).shuffle().snapshot(tmp_path / "stored").shuffle()
    assert sorted(keys(shuffled)) == sorted(keys(source(store.folder)))


def test_a_large_first_record_is_fetched_in_blocks_and_about_once(tmp_path):
    (tmp_path / "large.tar").write_bytes(tar([(f"{number}.bin", bytes(16 << 20)) for number in range(2)]))
    with CountingStore(tmp_path) as store:
        assert keys(iter(ds.Dataset.from_webdataset(f"{store.url}/large.tar"))) == ["0", "1"]
        assert len(store.sent) < 40
        assert store.take_bytes_sent() < 1.1 * (32 << 20)


def test_requests_that_fail_together_warn_once(monkeypatch, caplog):
    meeting = threading.Barrier(4, timeout=10)
    monkeypatch.setattr(faults, "RETRY_SECONDS", (1.0,))
    monkeypatch.setattr(faults, "time", types.SimpleNamespace(sleep=lambda seconds: meeting.wait()))

    def request(number):
        attempt = unittest.mock.Mock(side_effect=[ConnectionResetError(), number])
        return faults.retried(f"memory://bucket/{number}", None, attempt)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert list(pool.map(request, range(4))) == [0, 1, 2, 3]
    assert caplog.text.count("Trying again") == 1
