import asyncio
import hashlib
import os
import stat

import pytest
from support.processes import free_port

import dataservice as ds
from dataservice import errors
from dataservice._protos import types_pb2
from dataservice._protos.journal_pb2 import Update
from dataservice.dataset.dataset import plan_of
from dataservice.dispatcher.blob_folder import BlobFolder
from dataservice.dispatcher.blob_store import BlobStore
from dataservice.dispatcher.journal_format import encode_record, encode_start
from dataservice.dispatcher.work_dir import WorkDir
from dataservice.wire.blobs import BlobWriter

CONTENT = b"an array"
BLOB = types_pb2.Blob(digest=hashlib.sha256(CONTENT).hexdigest(), size=len(CONTENT))
DATASET = types_pb2.DatasetDef(outline=plan_of(ds.Dataset.range(3)).outline, blobs=[BLOB])


def journal_of(dataset):
    return encode_start([Update(add_dataset=Update.AddDataset(dataset_id="d", dataset=dataset)).SerializeToString()])


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def crashed(tmp_path):
    """With every kind of leftover."""
    (tmp_path / "blobs").mkdir()
    files = {
        "dispatcher.lock": b"process 1 on old\n",
        "journal": journal_of(DATASET) + b"torn",
        "journal.draft": b"half",
        f"blobs/{BLOB.digest}": CONTENT,
        f"blobs/{'0' * 64}": b"unused",
        f"blobs/{'1' * 64}.draft": b"half",
        "blobs/notes.txt": b"not ours",
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    return tmp_path


def test_a_start_clears_away_its_own_leftovers_only(crashed):
    assert list(WorkDir(crashed).blobs.loaded[BLOB.digest].chunks()) == [CONTENT]
    assert contents(crashed).keys() == {"dispatcher.lock", "journal", f"blobs/{BLOB.digest}", "blobs/notes.txt"}


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("journal", b"a user's diary", "/journal is damaged at offset 0"),
        ("journal", journal_of(DATASET) + b"?" + encode_record([], 0), "/journal is damaged at offset"),
        ("journal", journal_of(types_pb2.DatasetDef(outline='{"version": 99}')), ": .* another release"),
        (f"blobs/{BLOB.digest}", b"an arrow", f"/blobs/{BLOB.digest} is damaged"),
        (f"blobs/{BLOB.digest}", None, f"/blobs/{BLOB.digest} of a registered dataset is missing"),
    ],
    ids=["foreign file", "damaged journal", "newer dataset", "damaged blob", "missing blob"],
)
def test_a_refused_directory_is_left_as_it_was(name, data, message, crashed):
    (crashed / name).unlink()
    if data is not None:
        (crashed / name).write_bytes(data)
    before = contents(crashed)
    with pytest.raises(errors.DataServiceError, match=f"{crashed}{message}"):
        WorkDir(crashed)
    assert contents(crashed) == before


def test_a_blob_stays_on_disk_until_the_drop_of_its_dataset_is_there_too(tmp_path):
    async def files_after_drop(journal_caught_up):
        store, writer = BlobStore(lambda: 0, BlobFolder(tmp_path)), BlobWriter(BLOB)
        writer.write(CONTENT)
        store.add(BLOB.digest, writer.finish())
        assert store.missing(DATASET) == [BLOB.digest]
        await store.save([BLOB.digest])
        store.claim(DATASET)
        store.collect([], journal_caught_up)
        store.close()
        return os.listdir(tmp_path)

    assert asyncio.run(files_after_drop(False)) == [BLOB.digest]
    assert asyncio.run(files_after_drop(True)) == []


def test_a_local_cluster_finds_its_datasets_again_in_files_that_are_private(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ds.LocalCluster(0, work_dir="deep/state") as cluster, ds.DispatcherClient(cluster.address) as dispatcher:
        dataset_id = dispatcher.register_dataset(ds.Dataset.from_sequence(["a", "b", "c"]))
        dispatcher.worker_heartbeat(f"127.0.0.1:{free_port()}")
        with pytest.raises(errors.FailedPrecondition, match=r"deep/state is in use by another dispatcher \(process \d"):
            ds.LocalCluster(0, work_dir="deep/state")
    work_dir = tmp_path / "deep/state"
    assert {stat.S_IMODE(path.stat().st_mode) for path in [work_dir, *work_dir.rglob("*")]} == {0o600, 0o700}
    with (
        ds.LocalCluster(1, 1, work_dir) as cluster,
        ds.from_dataset_id(cluster, dataset_id, processing_mode="parallel_epochs") as loader,
    ):
        assert list(loader) == ["a", "b", "c"]  # no second copy for the worker of the earlier cluster


@pytest.mark.parametrize("work_dir", ["", 3, b"state", "a\0b"])
def test_a_local_cluster_refuses_a_work_dir_that_is_no_path(work_dir):
    with pytest.raises(errors.InvalidArgument, match="work_dir must be"):
        ds.LocalCluster(work_dir=work_dir)


@pytest.mark.parametrize("name", ["file", "file/state"])
def test_a_file_is_no_work_directory(name, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(errors.FailedPrecondition, match=f"cannot use {tmp_path / name} as .*: Not a directory"):
        WorkDir(tmp_path / name)
