import os
import struct
import zlib

import pytest

import dataservice as ds
from dataservice.sources import index_cache, record_index, text

LINES = ["one", "two"]


@pytest.fixture(autouse=True)
def index_small_files(monkeypatch):
    monkeypatch.setattr(record_index, "SMALL_FILE_BYTES", 0)


@pytest.fixture
def path(write):
    return write("one\ntwo\n", "data/a.txt")


def test_version_1_has_this_layout_outside_the_datas_folder(path, cache):
    ds.Dataset.from_text(path)
    (entry,) = cache.iterdir()
    rows, status = struct.pack("<6q", 0, 3, 1, 4, 7, 2), path.stat()
    stamp = 8, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(path.read_bytes() * 2) + 1
    assert entry.read_bytes() == struct.pack("<8sII5q", b"DSINDEX\0", 1, zlib.crc32(rows), 2, *stamp) + rows
    assert list(path.parent.iterdir()) == [path]


def test_a_cached_index_spares_the_scan(path, monkeypatch):
    ds.Dataset.from_text(path)
    monkeypatch.setattr(text.Lines, "cut", lambda *_: (pytest.fail("the file was scanned") for _ in [0]))
    assert list(ds.Dataset.from_text(path)) == LINES


def test_an_entry_with_any_damage_is_built_again(path, cache):
    ds.Dataset.from_text(path)
    (entry,) = cache.iterdir()
    good = entry.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for damaged in (*flipped, b"", good[:20], good[:-24], good + b"?"):
        entry.write_bytes(damaged)
        assert list(ds.Dataset.from_text(path)) == LINES
        assert entry.read_bytes() == good


def test_an_index_follows_a_file_that_keeps_its_size_and_time(path):
    ds.Dataset.from_text(path)
    status = path.stat()
    path.write_text("a\nb\nc\nd\n")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert list(ds.Dataset.from_text(path)) == list("abcd")


def test_each_way_of_cutting_a_file_has_its_own_index(write):
    path = write("1\n\n2\n3\n")
    datasets = ds.Dataset.from_text(path), ds.Dataset.from_jsonl(path), ds.Dataset.from_csv(path)
    assert [*map(len, datasets), len(ds.Dataset.from_csv(path, skip_lines=1))] == [4, 3, 2, 1]


def test_a_full_cache_loses_its_least_recently_used_entries_but_none_of_today(write, cache, monkeypatch):
    def indexed(path):
        before = set(cache.glob("*"))
        assert list(ds.Dataset.from_text(path)) == LINES
        return set(cache.glob("*")) - before

    monkeypatch.setattr(index_cache, "MAX_BYTES", 3 * 4096)
    paths = [write("one\ntwo\n") for _ in range(6)]
    (reused,), (oldest,), (old,) = map(indexed, paths[:3])
    (cache / "notes.txt").write_text("not an entry")
    for moment, entry in enumerate([cache / "notes.txt", reused, oldest, old]):
        os.utime(entry, (moment, moment))
    assert indexed(paths[0]) == set()
    new = indexed(paths[3])
    assert set(cache.iterdir()) == {cache / "notes.txt", reused, old, *new}
    new |= indexed(paths[4]) | indexed(paths[5])
    assert set(cache.iterdir()) == {cache / "notes.txt", reused, *new}


def test_an_interrupted_write_leaves_nothing_behind(path, cache, monkeypatch):
    def interrupt(spans):
        raise KeyboardInterrupt

    monkeypatch.setattr(index_cache, "checksum", interrupt)
    with pytest.raises(KeyboardInterrupt):
        ds.Dataset.from_text(path)
    assert list(cache.iterdir()) == []


def test_a_cache_that_cannot_be_written_warns_once_and_reading_goes_on(path, monkeypatch, caplog):
    monkeypatch.setenv("DATASERVICE_CACHE", str(path))
    assert list(ds.Dataset.from_text(path)) == list(ds.Dataset.from_text(path)) == LINES
    assert ["DATASERVICE_CACHE" in message for message in caplog.messages] == [True]
