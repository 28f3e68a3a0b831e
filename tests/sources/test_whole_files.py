import gzip

import pytest
from support.counting_store import CountingStore
from support.indexed_checks import check_elements, check_notices_change, check_on_workers_and_in_a_fork

import dataservice as ds
from dataservice.sources import record_format

CONTENTS = {"_DSC1.jpg": b"photo", "a/b/deep.txt.gz": gzip.compress(b"text"), "a/empty": b"", "c [1].wav": b"sound"}


@pytest.fixture
def folder(write, tmp_path):
    for name, data in {**CONTENTS, ".DS_Store": b"x", "_SUCCESS": b"", "__MACOSX/._a": b"x", ".git/HEAD": b"x"}.items():
        write(data, name)
    return tmp_path


def test_a_folder_gives_each_file_as_it_is_stored(folder):
    expected = [{"path": f"{folder}/{name}", "data": data} for name, data in CONTENTS.items()]
    check_elements(ds.Dataset.from_files(folder), expected)
    assert list(ds.Dataset.from_files(folder / "**/*.gz")) == [expected[1]]


def test_a_store_is_asked_once_for_each_file_and_no_signature_shows(write, tmp_path):
    for number in range(20):
        write(bytes([number]) * 100, f"{number}.bin")
    with CountingStore(tmp_path) as store:
        dataset = ds.Dataset.from_files(f"{store.url}/{{0..19}}.bin?signature=secret")
        store.take_bytes_sent()
        files = list(dataset.shuffle())
        assert sorted(file["data"][0] for file in files) == list(range(20))
        assert not any("secret" in file["path"] for file in files)
        assert sum(stop - start for _, start, stop in store.sent if stop > 1) == 2000


def test_workers_and_forks_read_it_and_a_change_is_noticed(folder, cluster):
    dataset = ds.Dataset.from_files(folder)
    check_on_workers_and_in_a_fork(dataset, cluster)
    check_notices_change(dataset, folder / "_DSC1.jpg")


def test_a_file_over_the_limit_and_an_empty_folder_raise(folder, monkeypatch):
    monkeypatch.setattr(record_format, "MAX_RECORD_BYTES", 5)
    with pytest.raises(ds.errors.ResourceExhausted, match=r"deep\.txt\.gz has more than 5 bytes"):
        list(ds.Dataset.from_files(folder))
    with pytest.raises(ds.errors.NotFound, match="holds no files"):
        ds.Dataset.from_files(folder / "__MACOSX")
