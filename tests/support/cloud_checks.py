"""What must hold for every cloud's driver. A test module imports these, and has a fixture `store`.

That is a LoopbackStore which speaks the cloud's protocol. Its `root` is the URL of its objects, and `options` are the
storage options that lead to it.
"""

import io
import multiprocessing
import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import dataservice as ds
from dataservice import errors
from dataservice.sources import remote
from support.loopback_store import Reply

DATA = bytes(range(256))


def opened(store, path):
    [[file]] = remote.match_all([f"{store.root}/{path}"], store.options)
    return remote.RemoteFile(file, store.options)


def test_files_are_listed_and_read(store):
    for name in ("set/a.txt", "set/b/c.txt", "set/d[1].txt", "set/d1.txt"):
        store.put(name, name.encode())
    for pattern, names in {
        "set": ["set/a.txt", "set/b/c.txt", "set/d1.txt", "set/d[1].txt"],
        "set/*/*.txt": ["set/b/c.txt"],
        "set/d[1].txt": ["set/d[1].txt"],
        "set/[a].txt": ["set/a.txt"],
    }.items():
        assert list(ds.Dataset.from_text(f"{store.root}/{pattern}", storage_options=store.options)) == names
    with pytest.raises(errors.NotFound):
        ds.Dataset.from_text(f"{store.root}/set/absent.txt", storage_options=store.options)


def test_20_row_groups_are_read_without_asking_about_the_file_again(store, monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "0")
    rng = random.Random(0)
    rows = [{"blob": rng.randbytes(100_000)} for _ in range(20)]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=1)
    store.put("set/a.parquet", file.getvalue())
    dataset = ds.Dataset.from_parquet(f"{store.root}/set/a.parquet", storage_options=store.options)
    store.take_requests()
    assert list(dataset) == rows
    questions = [
        request for request in store.take_requests() if not (request.headers["Range"] or request.headers["x-ms-range"])
    ]
    assert len(questions) <= 4  # the check before the epoch, and perhaps one of the first answer


@pytest.mark.parametrize(
    "data", [DATA[::-1], DATA + b"more", DATA[:5], None], ids=["other", "longer", "shorter", "gone"]
)
def test_a_read_is_one_request_and_never_gives_another_version(store, data):
    store.put("set/a", DATA)
    file = opened(store, "set/a")
    assert file.file.version
    file.fetch(0, 5)
    store.take_requests()
    for _ in range(10):
        assert file.fetch(10, 20) == (10, DATA[10:20])
    # gcsfs asks two questions at once about a file, and the one that it no longer waits for may arrive late.
    assert 10 <= len(store.take_requests()) <= 12
    if data is None:
        del store.objects["set/a"]
    else:
        store.put("set/a", data)
    with pytest.raises(errors.FailedPrecondition, match="set/a has changed"):
        file.fetch(10, 20)
    with pytest.raises(errors.FailedPrecondition, match="set/a has changed"):
        remote.check_unchanged([file.file], store.options)


def test_many_files_are_checked_by_listing_their_folder(store):
    for number in range(200):
        store.put(f"set/{number}", b"old")
    files = remote.walk(f"{store.root}/set", lambda name: False, store.options)
    assert len(files) == 200
    store.take_requests()
    remote.check_unchanged(files, store.options)
    assert [file for [file] in remote.match_all([file.path for file in files], store.options)] == files
    assert len(store.take_requests()) <= 4
    store.put("set/77", b"new")
    with pytest.raises(errors.FailedPrecondition, match="set/77 has changed"):
        remote.check_unchanged(files, store.options)


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_is_not_tried_again(store, status, caplog):
    store.put("set/a", DATA)
    file = opened(store, "set/a")
    store.intercept = lambda request: Reply(status)
    for attempt in (lambda: file.fetch(0, 5), lambda: opened(store, "set/a")):
        with pytest.raises(errors.FailedPrecondition, match="may not be read"):
            attempt()
    assert remote.read_small(file.file.path, store.options) is None
    assert "Trying again" not in caplog.text


def test_a_small_object_is_read_whole_or_in_part(store):
    store.put("set/index", DATA)
    assert remote.read_small(f"{store.root}/set/absent", store.options) is None
    for stop in (None, 7, 10_000):
        assert remote.read_small(f"{store.root}/set/index", store.options, stop) == DATA[:stop]


def test_a_forked_child_reads_and_so_does_its_parent(store, caplog):
    store.put("set/a", DATA)
    file = opened(store, "set/a")
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(file.fetch(1, 4)[1] != DATA[1:4]))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert file.fetch(2, 4) == (2, DATA[2:4])
    assert "Trying again" not in caplog.text


def entries_below(store, prefix, is_recursive):
    """The names of the objects, and of the folders, that a listing of this prefix has."""
    names = sorted(name for name in store.objects if name.startswith(prefix))
    deeper = [] if is_recursive else [name for name in names if "/" in name.removeprefix(prefix)]
    folders = sorted({prefix + name.removeprefix(prefix).partition("/")[0] + "/" for name in deeper})
    return [name for name in names if name not in deeper], folders
