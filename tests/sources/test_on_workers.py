import gzip

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support.equality import outcome
from support.processes import run_python
from support.record_files import example, tar, tfrecord

import dataservice as ds
from dataservice.dataset.dataset import plan_of


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    """With an index cache of its own, as on another host."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DATASERVICE_CACHE", str(tmp_path_factory.mktemp("cache")))
        cluster = ds.LocalCluster(executors=1)
    with cluster:
        yield cluster


@pytest.fixture
def datasets(write, tmp_path):
    """One of each format and kind of access. Most have a damaged record."""
    stored = {
        ds.Dataset.from_tfrecord: tfrecord([*(example({"n": np.arange(n), "b": [b"x"]}) for n in range(40)), b"?"]),
        ds.Dataset.from_webdataset: tar((f"{n}.cls", b"%d" % n) for n in [*range(40), 39]),
        ds.Dataset.from_jsonl: b'{"a": [1]}\n' * 40 + b"?\n2\n",
        ds.Dataset.from_csv: b"a,b\n" + b"1,2\n" * 40 + b"3\n4,5\n",
        ds.Dataset.from_text: b"a\n" * 40 + b"\xff\nb\n",
    }
    pq.write_table(pa.table({"n": [1, None] * 40, "l": [[1, 2], []] * 40}), tmp_path / "t.parquet", row_group_size=33)
    np.save(tmp_path / "a.npy", np.arange(120).reshape(40, 3))
    np.savez_compressed(tmp_path / "a.npz", x=np.arange(40))
    Image.new("RGB", (3, 2), "red").save(write(b"", "images/a/1.png"))
    write(b"?", "images/b/1.png")
    return [
        *(read([write(pack(data))] * 2) for read, data in stored.items() for pack in (bytes, gzip.compress)),
        *(ds.Dataset.from_parquet(tmp_path / "t.parquet", batch_size=size) for size in (None, 7)),
        *(ds.Dataset.from_npy(tmp_path / name) for name in ("a.npy", "a.npz")),
        ds.Dataset.from_image_folder(tmp_path / "images"),
    ]


def test_workers_give_the_same_elements_and_errors(worker, datasets):
    for dataset in datasets:
        for pipeline in (dataset, dataset.ignore_errors().shuffle(50)):
            with pipeline.distribute(worker, timeout=60) as loader:
                assert outcome(loader) == outcome(pipeline)


def test_a_worker_raises_if_a_file_changes_between_epochs(worker, write):
    for pack in (bytes, gzip.compress):
        with ds.Dataset.from_text(path := write(pack(b"a\n"))).ignore_errors().distribute(worker, timeout=60) as loader:
            assert list(loader) == ["a"]
            path.write_bytes(pack(b"a\nb\n"))
            with pytest.raises(ds.errors.FailedPrecondition, match=f"{path} has changed"):
                list(loader)


def test_servers_plan_without_the_readers_or_their_libraries(datasets):
    program = """if True:
        import sys
        import dataservice.dispatcher.server, dataservice.worker.server
        from dataservice.dataset.plan.plan import Plan
        print(Plan.from_outline(sys.argv[1]).explain())
        assert not {"dataservice.sources", "pyarrow", "PIL", "fsspec", "zstandard"} & sys.modules.keys()"""
    everything = ds.Dataset.mix(datasets)
    assert run_python("-c", program, plan_of(everything).outline).stdout == f"{everything.explain()}\n"
