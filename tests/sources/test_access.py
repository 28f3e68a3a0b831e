"""What all formats share: compression, the two kinds of access, limits, and files that change."""

import contextlib
import gzip
import os
import pickle
import random
import shutil
import socket
import sys
import zlib

import lz4.frame
import pytest
from support.record_files import COMPRESSORS, tar, tfrecord

import dataservice as ds
from dataservice.dataset.dataset import plan_of
from dataservice.sources import compression, record_format

LINES = [f"line {number * 7919}" for number in range(30_000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()
RECORD_SOURCES = [getattr(ds.Dataset, f"from_{name}") for name in ("tfrecord", "webdataset", "jsonl", "csv", "text")]


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
def test_compression_is_known_by_content_and_read_through_joined_streams(write, compress):
    path = write(compress(TEXT[:1001]) + compress(TEXT[1001:]) + bytes(9), "plain.txt")
    assert [line for batch in ds.Dataset.from_text(path).batch(5000) for line in batch] == LINES


@pytest.mark.parametrize("codec", COMPRESSORS)
def test_a_truncated_stream_gives_whole_lines_and_then_one_error(write, codec):
    dataset = ds.Dataset.from_text([path := write(COMPRESSORS[codec](TEXT)[:-999]), write("next")])
    dataset = dataset.with_options(split_size=5000)
    with pytest.raises(ds.errors.DataLoss, match=rf"{path}, after offset \d+ .*{codec} stream has no end"):
        list(dataset)
    *lines, last = dataset.ignore_errors(limit=1)
    assert (lines, last) == (LINES[: max(len(lines), 20_000)], "next")


def test_a_record_that_its_stream_cuts_short_is_one_error(write):
    path = write(gzip.compress(tfrecord([b"a", TEXT]))[:-999])
    assert list(ds.Dataset.from_tfrecord(path, parse=False).ignore_errors(limit=1)) == [b"a"]


def test_a_streams_checksum_is_verified(write):
    with pytest.raises(ds.errors.DataLoss, match="gzip stream is damaged"):
        list(ds.Dataset.from_text(write(gzip.compress(b"a\n")[:-8] + bytes(8))))


@pytest.mark.parametrize("codec", ["gzip", "zlib"])
def test_a_damaged_stream_is_refused_exactly_if_zlib_refuses_it(codec):
    whole = COMPRESSORS[codec](TEXT)

    def ours(data):
        with contextlib.suppress(ds.errors.DataLoss):
            return b"".join(compression.decompress(codec, iter([data]), "file"))

    def zlibs(data):
        with contextlib.suppress(zlib.error):
            return zlib.decompress(data, zlib.MAX_WBITS + (16 if codec == "gzip" else 0))

    assert ours(whole) == TEXT
    for at in [*range(1, 30), *random.Random(0).sample(range(len(whole)), 15)]:
        flipped = whole[:at] + bytes([whole[at] ^ 0x80]) + whole[at + 1 :]
        assert ours(flipped) == zlibs(flipped)
        assert ours(whole[:at]) is None


def test_a_formula_is_not_zlib_and_other_compression_is_named(write):
    assert ds.Dataset.from_text(write("x^2 + 1\n"))[0] == "x^2 + 1"
    assert list(ds.Dataset.from_text(write(COMPRESSORS["zlib"](b"a\n", 3)))) == ["a"]
    with pytest.raises(ds.errors.InvalidArgument, match="compressed as LZ4"):
        ds.Dataset.from_text(write(lz4.frame.compress(b"a")))


@pytest.mark.parametrize("source", RECORD_SOURCES, ids=lambda source: source.__name__)
def test_an_empty_file_has_no_elements(write, source):
    assert len(source(write(b""))) == 0
    assert list(source([write(b""), write(gzip.compress(b""))])) == []


def test_indexed_files_shuffle_as_one_list(write):
    dataset = ds.Dataset.from_text([write("\n".join(part)) for part in (LINES[:70], [], LINES[70:99])])
    assert list(dataset.shuffle().skip(9)) == list(ds.Dataset.from_sequence(LINES[:99]).shuffle().skip(9))
    assert "from_text(3 files, indexed: shuffle() mixes all 99 elements)" in dataset.explain()


def test_one_compressed_file_makes_a_stream_that_shuffles_as_shards_do(write):
    parts = [LINES[:70], LINES[70:99]]
    dataset = ds.Dataset.from_text([write("\n".join(parts[0])), write(gzip.compress("\n".join(parts[1]).encode()))])
    assert list(dataset.shuffle(9)) == list(ds.Dataset.from_shards(parts, iter).shuffle(9))
    assert "from_text(2 files, streamed: " in dataset.explain()


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("read", "join"),
    [
        (ds.Dataset.from_text, b"\n".join),
        (lambda path: ds.Dataset.from_tfrecord(path, parse=False), tfrecord),
        (ds.Dataset.from_webdataset, lambda parts: tar((f"{n}.txt", part) for n, part in enumerate(parts))),
    ],
    ids=["text", "tfrecord", "webdataset"],
)
def test_a_record_past_the_limit_is_refused_and_can_be_skipped(write, monkeypatch, small_blocks, pack, read, join):
    monkeypatch.setattr(record_format, "MAX_RECORD_BYTES", 20_000)
    dataset = read(write(pack(join([b"a", b"b" * 50_000, b"c"]))))
    with pytest.raises(ds.errors.ResourceExhausted, match="the limit is 20,000"):
        list(dataset)
    assert len(list(dataset.ignore_errors(limit=1))) == 2


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_an_error_in_a_later_step_names_the_samples_file(write, pack):
    paths = [write(pack(b"1\n")), write(pack(b"2\nx\n"))]
    with pytest.raises(ValueError, match=f"in map\\(int\\), at sample (2|1 of shard 1) from {paths[1]}"):
        list(ds.Dataset.from_text(paths).map(int))


def rewrite(path, data):
    """As if a second had passed."""
    later = path.stat().st_mtime_ns + 10**9
    path.write_bytes(data)
    os.utime(path, ns=(later, later))


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 0)], ids=["indexed", "streamed"])
@pytest.mark.parametrize(("new", "message"), [(b"c\nd\n", "written to"), (b"c\n", "now has"), (None, "does not exist")])
def test_a_file_that_changes_raises_even_under_ignore_errors(write, pack, new, message):
    first, second = write(pack(b"a\n" * 200)), write(pack(b"a\nb\n"))
    elements = iter(ds.Dataset.from_text([first, second]).ignore_errors().batch(2))
    next(elements)
    rewrite(second, pack(new)) if new else second.unlink()
    with pytest.raises(ds.errors.FailedPrecondition, match=f"{second} .*{message}"):
        list(elements)


def test_a_file_that_changes_while_it_is_streamed_raises(write):
    path = write(gzip.compress((b"a" * 9999 + b"\n") * 300, 0))
    elements = iter(ds.Dataset.from_text(path).ignore_errors().with_options(split_size=1))
    next(elements)
    rewrite(path, gzip.compress((b"b" * 9999 + b"\n") * 300, 0))
    with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
        list(elements)


@pytest.mark.parametrize(
    ("copy", "message"),
    [(TEXT, None), (b"L" + TEXT[1:], "other contents"), (TEXT.replace(b" 7919000\n", b"\n7919000\n"), "lie elsewhere")],
    ids=["same", "other start", "other middle"],
)
def test_another_hosts_own_copy_is_accepted_if_it_is_alike(write, monkeypatch, copy, message):
    path = write(TEXT)
    dataset = pickle.loads(pickle.dumps(ds.Dataset.from_text(path).take(1)))
    rewrite(draft := write(b""), copy)
    draft.replace(path)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    if message is None:
        assert list(dataset) == LINES[:1]
        rewrite(path, copy)
    with pytest.raises(ds.errors.FailedPrecondition, match=message or "written to"):
        list(dataset)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_the_outline_follows_names_sizes_and_options_but_not_the_folder(write, tmp_path, pack):
    def outline(folder, **options):
        return plan_of(ds.Dataset.from_text(tmp_path / folder, **options)).outline

    write(pack(b"a\n"), "here/x/1"), write(pack(b"b\n"), "here/xy/1")
    for folder in ("moved/far", "renamed", "resized"):
        shutil.copytree(tmp_path / "here", tmp_path / folder, copy_function=shutil.copy)
    (tmp_path / "renamed/xy").rename(tmp_path / "renamed/xz")
    write(pack(b"bc\n"), "resized/xy/1")
    assert outline("here") == outline("moved/far")
    assert len({outline("here"), outline("renamed"), outline("resized"), outline("here", encoding="cp1252")}) == 4


@pytest.mark.parametrize(
    ("module", "build", "package"),
    [
        ("pyarrow.parquet", ds.Dataset.from_parquet, "pyarrow"),
        ("PIL.Image", ds.Dataset.from_image_folder, "Pillow"),
        ("zstandard", ds.Dataset.from_text, "zstandard"),
        ("fsspec", lambda path: ds.Dataset.from_text("memory://a"), "fsspec"),
    ],
)
def test_a_missing_extra_gives_the_install_command(write, monkeypatch, module, build, package):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ds.errors.FailedPrecondition, match=f"pip install {package}$"):
        build(write(COMPRESSORS["zstd"](b"a")))
