"""`dataservice index` and `dataservice cache`."""

import gzip
import os

import pytest
from support.counting_store import CountingStore

import dataservice as ds
from dataservice.sources import text

LINES = [[f"{file} {'x' * 40} {row}" for row in range(50_000)] for file in range(3)]


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE", str(tmp_path / "cache"))
    (tmp_path / "data").mkdir()
    for number, lines in enumerate(LINES):
        (tmp_path / f"data/{number}.txt").write_text("\n".join(lines))
    return tmp_path / "data"


def as_another_machine(monkeypatch, folder):
    monkeypatch.setenv("DATASERVICE_CACHE", str(folder.parent / "other cache"))


def test_another_machine_uses_the_indexes_beside_the_data_while_they_hold(command, data, monkeypatch):
    (data / "3.txt.gz").write_bytes(gzip.compress(b"a\nb\n"))
    done = command("index", data, "--executors", 1)
    assert (done.status, done.out) == (0, "indexed 150,002 records in 4 files\n")
    as_another_machine(monkeypatch, data)
    with monkeypatch.context() as patch:
        patch.setattr(text.Lines, "cut", lambda *_: (pytest.fail("a file was scanned") for _ in [0]))
        assert list(ds.Dataset.from_text(f"{data}/*.txt")) == sum(LINES, [])  # noqa: RUF017
    assert len(ds.Dataset.from_text(data).shuffle(shards=2)) == 150_002

    edited = ["one line", *LINES[0][1:], "x" * (len(LINES[0][0]) - 9)]
    (data / "0.txt").write_text("\n".join(edited))
    for stored in data.glob(".*.dsindex"):
        stored.write_bytes(stored.read_bytes()[:-24] + bytes(24))
    monkeypatch.setenv("DATASERVICE_CACHE", str(data.parent / "third cache"))
    assert list(ds.Dataset.from_text(f"{data}/*.txt")) == edited + LINES[1] + LINES[2]


def test_the_indexes_of_a_read_only_store_go_to_another_folder(command, data, monkeypatch):
    with CountingStore(data) as store:
        urls = f"{store.url}/{{0..2}}.txt"
        assert "Pass --to FOLDER" in command("index", urls, "--executors", 1).err
        done = command("index", urls, "--executors", 1, "--to", data.parent / "indexes")
        assert f"DATASERVICE_INDEX={data.parent}/indexes" in done.out
        as_another_machine(monkeypatch, data)
        monkeypatch.setenv("DATASERVICE_INDEX", str(data.parent / "indexes"))
        monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "0")
        dataset = ds.Dataset.from_text(urls)
        store.take_bytes_sent()
        assert (len(dataset), dataset[70_000]) == (150_000, LINES[1][20_000])
        assert store.take_bytes_sent() < 1_500_000


def test_an_unclear_format_or_a_wrong_option_is_refused(command, data):
    (data / "other.csv").write_text("a,b\n1,2\n")
    assert "fit csv and text. Pass --format" in command("index", data).err
    assert command("index", data, "--options", "[1]").status == 2
    assert (
        "no-such-encoding"
        in command("index", data, "--format", "text", "--options", '{"encoding": "no-such-encoding"}').err
    )


def test_the_cache_is_shown_and_emptied(command, data, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "2GB")
    with CountingStore(data) as store:
        assert list(iter(ds.Dataset.from_text(f"{store.url}/0.txt"))) == LINES[0]
    status = command("cache", "status").out
    assert status.startswith(os.environ["DATASERVICE_CACHE"])
    assert status.endswith(" MB of at most 2 GB\n")
    assert "0 entries, 0 B of" in command("cache", "clear").out
