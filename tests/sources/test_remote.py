import http.server
import importlib.util
import io
import os
import threading

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.isolation import run_offline

import dataservice as ds
from dataservice.sources.cache import blocks
from dataservice.sources.remote import faults

LINES = [f"line {number}" for number in range(100)]

S3 = """
    import atexit, gzip, io, subprocess, sys
    import numpy as np, pyarrow as pa, pyarrow.parquet as pq, s3fs
    import dataservice as ds

    serve = "from moto.server import ThreadedMotoServer as S; S('127.0.0.1', 5000, False).start(); input('up\\\\n')"
    server = subprocess.Popen([sys.executable, "-c", serve], stdin=-1, stdout=-1, stderr=subprocess.DEVNULL)
    atexit.register(server.kill)
    assert server.stdout.readline() == b"up\\n"
    options = {"endpoint_url": "http://127.0.0.1:5000", "key": "test", "secret": "test"}
    s3 = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    s3.mkdir("data")
    s3.pipe({"data/j/0.jsonl": b"1\\n2\\n", "data/j/1.jsonl": gzip.compress(b"3\\n"), "data/j/_SUCCESS": b""})
    s3.pipe({"data/i/cat/1.png": b"one", "data/i/dog/1.png": b"two"})
    pq.write_table(pa.table({"n": range(5)}), table := io.BytesIO(), row_group_size=2)
    np.savez(arrays := io.BytesIO(), x=np.arange(3))
    s3.pipe({"data/t.parquet": table.getvalue(), "data/a.npz": arrays.getvalue()})

    for paths in ("s3://data/j", "s3://data/j/", "s3://data/j/*.jsonl", "s3://data/j/{0..1}.jsonl"):
        numbers = ds.Dataset.from_jsonl(paths, storage_options=options)
        assert list(numbers) == [1, 2, 3] and "2 files, streamed" in numbers.explain()
    rows = ds.Dataset.from_parquet("s3://data/t.parquet", storage_options=options)
    assert [row["n"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["x"] for row in ds.Dataset.from_npy("s3://data/a.npz", storage_options=options)] == [0, 1, 2]
    images = ds.Dataset.from_image_folder("s3://data/i", decode=False, storage_options=options)
    assert (list(images), images.classes) == ([(b"one", 0), (b"two", 1)], ["cat", "dog"])
    everything = numbers.concatenate(rows, images)
    assert list(everything.distribute(executors=1, timeout=60)) == list(everything)

    def raises(kind, call):
        try:
            call()
        except kind:
            return True

    for paths in ("s3://data/*.csv", "s3://data/absent.csv", "s3://absent/a.csv"):
        assert raises(ds.errors.NotFound, lambda: ds.Dataset.from_csv(paths, storage_options=options))
    s3.pipe("data/j/0.jsonl", b"7\\n8\\n")
    assert raises(ds.errors.FailedPrecondition, lambda: list(numbers.ignore_errors()))
"""


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["moto", "s3fs"])), reason="needs moto and s3fs")
def test_s3_is_listed_and_read_here_and_on_workers(tmp_path):
    run_offline(tmp_path, S3)


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves one file, and answers a GET with each of the server's `faults` first."""

    def do_HEAD(self):
        self.answer(200 if self.path.startswith("/a.txt") else 404, self.server.data, False)

    def do_GET(self):
        data, wanted = self.server.data, self.headers["Range"]
        if not self.path.startswith("/a.txt"):
            self.answer(404, b"")
        elif self.server.faults:
            self.answer(self.server.faults.pop(0), b"")
        elif wanted and self.server.takes_ranges:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.answer(206, data[first : last + 1])
        else:
            self.answer(200, data)

    def answer(self, status, body, with_body=True):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", str(hash(self.server.data)))
        self.end_headers()
        self.wfile.write(body * with_body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 300)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.data, server.faults, server.takes_ranges = "\n".join(LINES).encode(), [], True
        server.url = f"http://127.0.0.1:{server.server_port}/a.txt"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_read_is_tried_again_after_a_fault(web, caplog, takes_ranges):
    dataset = ds.Dataset.from_text(web.url)
    web.faults, web.takes_ranges = [503, 206], takes_ranges
    assert list(dataset) == LINES
    assert ["Trying again" in message for message in caplog.messages] == [True, True]


@pytest.mark.parametrize(
    ("faults", "error", "message"),
    [([503] * 3, ds.errors.Unavailable, "in 3 tries"), ([403], ds.errors.FailedPrecondition, "may not be read")],
)
def test_a_lasting_fault_is_never_skipped_and_shows_no_signature(web, faults, error, message):
    dataset = ds.Dataset.from_text(f"{web.url}?signature=secret").ignore_errors()
    web.faults = list(faults)
    with pytest.raises(error, match=f"a.txt .*{message}") as caught:
        list(dataset)
    assert "secret" not in str(caught.value) + dataset.explain()


def test_a_fault_within_pyarrow_is_not_taken_for_damage(web):
    pq.write_table(pa.table({"n": range(9)}), file := io.BytesIO())
    web.data = file.getvalue()
    dataset = ds.Dataset.from_parquet(web.url).ignore_errors()
    web.faults = [503] * 3
    with pytest.raises(ds.errors.Unavailable):
        list(dataset)
    assert len(list(dataset)) == 9


def test_a_missing_or_changed_remote_file_raises(web):
    with pytest.raises(ds.errors.NotFound, match=r"b\.txt does not exist"):
        ds.Dataset.from_text(web.url.replace("a.txt", "b.txt"))
    dataset = ds.Dataset.from_text(web.url).ignore_errors()
    web.data = web.data.upper()
    with pytest.raises(ds.errors.FailedPrecondition, match="has changed"):
        list(dataset)


def test_a_remote_directory_is_listed_as_a_local_one(write, tmp_path):
    root = f"memory://{os.getpid()}"
    for name in ("b.txt", "a/c.txt", "a-b.txt", ".d.txt", "_e/f.txt", "g.md"):
        write(name, name)
        fsspec.filesystem("memory").pipe(f"{root}/{name}", name.encode())
    for pattern in ("", "/*.txt", "/{a,b.txt}", "/a/**"):
        assert list(ds.Dataset.from_text(root + pattern)) == list(ds.Dataset.from_text(f"{tmp_path}{pattern}"))


def test_an_unknown_protocol_names_the_drivers():
    with pytest.raises(ds.errors.FailedPrecondition, match="pip install s3fs"):
        ds.Dataset.from_text("nonsense://a/b")
