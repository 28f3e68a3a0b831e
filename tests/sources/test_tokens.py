import gzip
import itertools
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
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
from dataservice.sources import storage
from dataservice.sources.cache import blocks
from dataservice.sources.formats import tokens

DOCUMENTS = [np.random.default_rng(n).integers(0, 30_000, n * 7 % 50) for n in range(60)]


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_BYTES", 500)
    monkeypatch.setattr(tokens, "_PAGE_SEQUENCES", 7)


def written(prefix, dtype=np.uint16, documents=DOCUMENTS, multimodal=False):
    builder = format_writers.megatron().IndexedDatasetBuilder(f"{prefix}.bin", dtype, multimodal)
    for document in documents:
        builder.add_document(document, [len(document)], [1] if multimodal else None)
    builder.finalize(f"{prefix}.idx")
    return prefix


def windows(stream, length, overlap=0):
    return [stream[start : start + length] for start in range(0, len(stream) - length + 1, length - overlap)]


@pytest.mark.parametrize(("dtype", "multimodal"), [(np.uint16, False), (np.int32, True), (np.int64, False)])
def test_sequences_are_those_of_megatrons_reader(tmp_path, dtype, multimodal):
    prefix = written(tmp_path / "text.v1", dtype, multimodal=multimodal)
    theirs = format_writers.megatron().IndexedDataset(str(prefix), mmap=False)
    expected = [theirs[index] for index in range(len(theirs))]
    check_elements(ds.Dataset.from_tokens(prefix), expected)
    check_elements(ds.Dataset.from_tokens(prefix, 33, overlap=1), windows(np.concatenate(expected), 33, 1))


def test_a_pair_is_read_once_however_it_is_named(tmp_path):
    prefix = written(tmp_path / "a")
    written(tmp_path / "empty", documents=[])
    pair = [f"{prefix}.bin", f"{prefix}.idx"]
    for paths in (prefix, *pair, pair, tmp_path, tmp_path / "*", tmp_path / "*.idx", tmp_path / "{a,empty}"):
        assert len(ds.Dataset.from_tokens(paths)) == len(DOCUMENTS)


@pytest.mark.parametrize("limit", ["", "0"])
@pytest.mark.parametrize("length", [None, 16])
def test_a_store_gives_the_local_sequences(tmp_path, monkeypatch, length, limit):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 256)
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", limit)
    local = ds.Dataset.from_tokens(written(tmp_path / "a"), length)
    with CountingStore(tmp_path) as store:
        check_same_sequences(ds.Dataset.from_tokens(f"{store.url}/a", length), local)
        signed = [f"{store.url}/a.{suffix}?signature=s" for suffix in ("bin", "idx")]
        assert_same(ds.Dataset.from_tokens(signed, length)[9], local[9])


def test_fixed_sequences_are_the_whole_windows_of_each_file(write):
    @settings(max_examples=30)
    @given(st.lists(st.integers(0, 700), max_size=2), st.integers(1, 40), st.data())
    def check(counts, length, data):
        overlap = data.draw(st.integers(0, min(length - 1, 3)))
        streams = [np.arange(count, dtype=np.int32) + count for count in [*counts, 40]]
        dataset = ds.Dataset.from_tokens([write(one.tobytes()) for one in streams], length, overlap=overlap, dtype="i4")
        assert_same(list(dataset), [window for stream in streams for window in windows(stream, length, overlap)])

    check()


def test_a_header_is_never_taken_for_tokens(write, tmp_path):
    stream = np.arange(376, 476, dtype=np.uint16)  # the first token has the bytes of zlib's header
    np.save(tmp_path / "saved.npy", stream.astype(">u2"))
    llmc = write(struct.pack("<iii1012x", 20240520, 1, 100) + stream.tobytes(), "fineweb.bin")
    raw = write(stream.tobytes(), "raw.npy")
    for path, dtype in [(tmp_path / "saved.npy", None), (llmc, None), (llmc, "uint16"), (raw, np.uint16)]:
        assert_same(list(ds.Dataset.from_tokens(path, 10, dtype=dtype)), windows(stream, 10))
    with pytest.raises(ds.errors.InvalidArgument, match="holds uint16 tokens, and not int32"):
        ds.Dataset.from_tokens(llmc, 10, dtype="int32")
    with pytest.raises(ds.errors.DataLoss, match="header says that it ends at 1224"):
        ds.Dataset.from_tokens(write(llmc.read_bytes()[:-2]), 10)


@pytest.mark.parametrize(
    ("data", "options", "error", "message"),
    [
        (bytes(40), {"sequence_length": 4}, ds.errors.InvalidArgument, "dtype='uint16'"),
        (bytes(40), {"dtype": "u2"}, ds.errors.InvalidArgument, "sequence_length=2048"),
        (bytes(40), {"sequence_length": 21, "dtype": "u2"}, ds.errors.InvalidArgument, "only 20 tokens"),
        (bytes(40), {"sequence_length": 4, "overlap": 4, "dtype": "u2"}, ds.errors.InvalidArgument, "at most 3"),
        (bytes(41), {"sequence_length": 4, "dtype": "u2"}, ds.errors.DataLoss, "within a token"),
        (gzip.compress(bytes(40), mtime=0), {"sequence_length": 4, "dtype": "u1"}, ds.errors.InvalidArgument, "gzip"),
    ],
)
def test_what_would_be_a_guess_is_refused(write, data, options, error, message):
    with pytest.raises(error, match=message):
        ds.Dataset.from_tokens(write(data, "train.bin"), **options)


def test_damage_names_the_file_and_the_place(tmp_path):
    prefix = written(tmp_path / "a")
    overwrite(tmp_path / "a.idx", 34 + 4 * 5, b"\x01")
    dataset = ds.Dataset.from_tokens(prefix)
    with pytest.raises(ds.errors.DataLoss, match=r"a\.bin is damaged at sequence 5"):
        list(dataset)
    assert sum(1 for _ in dataset.ignore_errors()) == len(DOCUMENTS) - 1
    for name, message in [("a.bin", r"a\.bin ends at offset"), ("a.idx", r"a\.idx is truncated")]:
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-2])
        with pytest.raises(ds.errors.DataLoss, match=message):
            ds.Dataset.from_tokens(prefix, 8)


@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_workers_and_forks_read_it_and_a_change_is_noticed(tmp_path, cluster, suffix):
    dataset = ds.Dataset.from_tokens(written(tmp_path / "a"))
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, tmp_path / f"a.{suffix}")


def test_a_blend_of_two_trillion_tokens_reads_only_headers_and_its_first_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(tokens, "SHARD_BYTES", 16 << 20)
    for number in range(20):
        with open(tmp_path / f"{number}.bin", "wb") as file:
            file.truncate(2 * 10**11)
    sizes = []
    read = storage.LocalFile.read
    monkeypatch.setattr(storage.LocalFile, "read", lambda self, at, size: sizes.append(size) or read(self, at, size))
    members = [ds.Dataset.from_tokens(path, 4096, dtype="uint16") for path in sorted(tmp_path.iterdir())]
    assert sum(map(len, members)) == 20 * (10**11 // 4096)
    blend = ds.Dataset.mix([member.shuffle().repeat() for member in members], range(1, 21)).batch(8)
    assert [batch.shape for batch in itertools.islice(blend, 2)] == [(8, 4096)] * 2
    assert sum(sizes) < 16 << 20
