"""zip, xz and bzip2."""

import bz2
import contextlib
import gzip
import io
import lzma
import random
import sys
import zipfile

import numpy as np
import pytest
from support.record_files import tar, tfrecord

import dataservice as ds
from dataservice.sources import compression, storage

LINES = [f"line {number * 7919}" for number in range(3000)]
TEXT = "".join(f"{line}\n" for line in LINES).encode()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


PACKERS = {
    "xz": lambda data: lzma.compress(data, preset=0),
    "bzip2": bz2.compress,
    "zip": lambda data: zipped({"data": data}),
    "zip, stored": lambda data: zipped({"data": data}, zipfile.ZIP_STORED),
    "zip, bzip2": lambda data: zipped({"data": data}, zipfile.ZIP_BZIP2),
    "zip, lzma": lambda data: zipped({"data": data}, zipfile.ZIP_LZMA),
    "gzip in zip": lambda data: zipped({"data.gz": gzip.compress(data)}),
}
each_packer = pytest.mark.parametrize("pack", PACKERS.values(), ids=PACKERS)


@each_packer
def test_every_reader_of_records_gives_what_the_plain_file_does(write, pack):
    for source, data in (
        (ds.Dataset.from_text, TEXT),
        (ds.Dataset.from_text, b""),
        (ds.Dataset.from_jsonl, b'[{"a": 1},\n{"a": 2}]'),
        (ds.Dataset.from_csv, b"a;b\n1;2\n"),
        (ds.Dataset.from_webdataset, tar([("a.txt", b"1"), ("b.txt", b"2")])),
        (lambda path: ds.Dataset.from_tfrecord(path, parse=False), tfrecord([b"a", b"b"])),
    ):
        assert list(source(write(pack(data)))) == list(source(write(data)))


@pytest.mark.parametrize("codec", ["xz", "bzip2"])
def test_arrays_are_unpacked_too(write, codec):
    np.save(file := io.BytesIO(), np.arange(3))
    assert list(ds.Dataset.from_npy(write(PACKERS[codec](file.getvalue())))) == [0, 1, 2]


@each_packer
def test_a_packed_file_is_read_from_a_store_and_by_shards(write, tmp_path, pack):
    memory = pytest.importorskip("fsspec").filesystem("memory")
    memory.pipe(f"{tmp_path}/a.txt.packed", pack(TEXT))
    dataset = ds.Dataset.from_text(f"memory://{tmp_path}/a.txt.packed")
    assert list(dataset) == LINES
    assert sorted(dataset.shuffle(shards=1)) == sorted(LINES)
    memory.rm(f"{tmp_path}/a.txt.packed")


@pytest.mark.parametrize("codec", ["xz", "bzip2"])
def test_joined_streams_are_read_in_steps_of_bounded_size(codec):
    packed = PACKERS[codec](b"a" * 5_000_000) + PACKERS[codec](b"b")
    chunks = list(compression.decompress(codec, iter([packed[:20], packed[20:]]), "file"))
    assert b"".join(chunks) == b"a" * 5_000_000 + b"b"
    assert max(map(len, chunks)) <= 1 << 20


@each_packer
def test_damage_is_data_loss_or_changes_nothing(write, pack):
    whole = pack(TEXT[:2000].rpartition(b"\n")[0])
    expected = list(ds.Dataset.from_text(write(whole)))
    with pytest.raises(ds.errors.DataLoss, match="truncated"):
        list(ds.Dataset.from_text(write(whole[:-9])))
    rng = random.Random(0)
    for at in [*rng.sample(range(10, len(whole)), 10), *rng.sample(range(len(whole) - 75, len(whole)), 25)]:
        path = write(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
        with contextlib.suppress(ds.errors.DataLoss, ds.errors.InvalidArgument):
            assert list(ds.Dataset.from_text(path)) == expected


def test_a_store_that_fails_is_not_taken_for_a_damaged_archive(write, monkeypatch):
    dataset = ds.Dataset.from_text(write(zipped({"a.txt": TEXT}))).ignore_errors()
    read = storage.LocalFile.read

    def fail_past_the_start(self, offset, size):
        if offset:
            raise ds.errors.Unavailable("out of reach")
        return read(self, offset, size)

    monkeypatch.setattr(storage.LocalFile, "read", fail_past_the_start)
    with pytest.raises(ds.errors.Unavailable, match="out of reach"):
        list(dataset)


def test_the_data_file_is_found_among_an_archives_other_members(write):
    others = {"d/": "", "__MACOSX/d/._a.csv": "?", "d/.DS_Store": "?", "README.txt": "?", "d/notes.md": "?"}
    for members in ({"d/a.csv": "n\n1\n", "d/columns.txt": "?"}, {"d/part-0": "n\n1\n"}):
        assert list(ds.Dataset.from_csv(write(zipped(others | members)))) == [{"n": "1"}]
    assert list(ds.Dataset.from_text(write(zipped(others | {"a.txt": "line"})))) == ["line"]
    assert list(ds.Dataset.from_text(write(zipped({})))) == []


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train.csv", "test.csv"], "2 data files, such as 'train.csv', 'test.csv'.* Unpack it"),
        (["[Content_Types].xml", "xl/workbook.xml", "xl/worksheets/sheet1.xml"], "is a spreadsheet.* as a CSV file"),
    ],
)
def test_an_archive_that_is_not_one_data_file_is_refused(write, names, message):
    with pytest.raises(ds.errors.InvalidArgument, match=message):
        ds.Dataset.from_csv(write(zipped(dict.fromkeys(names, "n\n1\n"))))


@pytest.mark.parametrize(("field", "value", "message"), [(8, 1, "password"), (10, 9, "compression method 9")])
def test_an_archive_that_python_cannot_unpack_is_refused(write, field, value, message):
    data = bytearray(zipped({"a.txt": "a"}))
    data[data.index(b"PK\x01\x02") + field] = value
    with pytest.raises(ds.errors.InvalidArgument, match=message):
        ds.Dataset.from_text(write(data))


def test_a_python_without_the_codec_is_named(write, monkeypatch):
    monkeypatch.setitem(sys.modules, "bz2", None)
    with pytest.raises(ds.errors.FailedPrecondition, match="needs the module bz2"):
        ds.Dataset.from_text(write(bz2.compress(b"a")))


def test_a_folder_gives_its_packed_files(write, tmp_path):
    write("?", "named/README.md")
    write("?", "unnamed/README.md")
    for number, (suffix, codec) in enumerate([("bz2", "bzip2"), ("xz", "xz"), ("zip", "zip")]):
        write(PACKERS[codec](b"%d" % number), f"named/{number}.jsonl.{suffix}")
        write(PACKERS[codec](b"%d" % number), f"unnamed/{number}.{suffix}")
    assert list(ds.Dataset.from_jsonl(tmp_path / "named")) == [0, 1, 2]
    assert list(ds.Dataset.from_jsonl(tmp_path / "unnamed")) == [0, 1, 2]
    write(lzma.compress(tar([("a.txt", b"1")])), "named/0.txz")
    assert list(ds.Dataset.from_webdataset(tmp_path / "named")) == [{"__key__": "a", "txt": b"1"}]


def test_an_archive_beside_its_unpacked_copy_is_not_read_twice(write, tmp_path):
    write("n\n1\n", "a.csv")
    write(zipped({"a.csv": "n\n1\n"}), "a.csv.zip")
    with pytest.raises(ds.errors.InvalidArgument, match=r"a\.csv lies beside .*a\.csv\.zip"):
        ds.Dataset.from_csv(tmp_path)
