"""s3fs against moto."""

import gzip
import io
import itertools
import logging
import multiprocessing
import os
import threading
import urllib.parse
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs
from moto.server import DomainDispatcherApplication, create_backend_app
from support.isolation import check_sealed
from support.leaks import everything_in
from werkzeug.serving import make_server

import dataservice as ds
from dataservice import errors
from dataservice.sources import remote
from dataservice.sources.remote import faults

OPTIONS = {"endpoint_url": "http://127.0.0.1:5000", "key": "test", "secret": "planted-secret"}
DATA = bytes(range(256))


class Server:
    """Records each request's kind. `intercept` is given that kind, and may return a status and an error code."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.requests = []
        self.intercept = lambda kind: None
        self.page_size = 1000

    def __call__(self, request, respond):
        is_listing = "list-type" in urllib.parse.parse_qs(request["QUERY_STRING"])
        kind = "LIST" if is_listing else request["REQUEST_METHOD"]
        self.requests.append(kind)
        if fault := self.intercept(kind):
            status, code = fault
            respond(f"{status} Fault", [])
            return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
        if is_listing and "max-keys" not in request["QUERY_STRING"]:
            request["QUERY_STRING"] += f"&max-keys={self.page_size}"
        return self.moto(request, respond)

    def take_requests(self):
        requests = self.requests
        self.requests = []
        return requests


@pytest.fixture(scope="module")
def running_server():
    check_sealed()
    logging.getLogger("werkzeug").disabled = True
    server = Server()
    threading.Thread(target=make_server("127.0.0.1", 5000, server, threaded=True).serve_forever, daemon=True).start()
    s3fs.S3FileSystem(**OPTIONS).mkdir("data")
    return server


@pytest.fixture
def server(running_server):
    running_server.intercept = lambda kind: None
    running_server.page_size = 1000
    return running_server


@pytest.fixture
def s3(server):
    return s3fs.S3FileSystem(**OPTIONS)


def listed(*urls):
    return [file for files in remote.match_all(urls, OPTIONS) for file in files]


def test_sources_are_listed_and_read_here_and_on_workers(s3):
    s3.pipe({"data/j/0.jsonl": b"1\n2\n", "data/j/1.jsonl": gzip.compress(b"3\n"), "data/j/_SUCCESS": b""})
    s3.pipe({"data/i/cat/1.png": b"one", "data/i/dog/1.png": b"two"})
    pq.write_table(pa.table({"n": range(5)}), table := io.BytesIO(), row_group_size=2)
    np.savez(arrays := io.BytesIO(), x=np.arange(3))
    s3.pipe({"data/t.parquet": table.getvalue(), "data/a.npz": arrays.getvalue()})

    for paths in ("s3://data/j", "s3://data/j/", "s3://data/j/*.jsonl", "s3://data/j/{0..1}.jsonl"):
        numbers = ds.Dataset.from_jsonl(paths, storage_options=OPTIONS)
        assert list(numbers) == [1, 2, 3]
        assert "2 files, streamed" in numbers.explain()
    rows = ds.Dataset.from_parquet("s3://data/t.parquet", storage_options=OPTIONS)
    assert [row["n"] for row in rows] == [0, 1, 2, 3, 4]
    assert [row["x"] for row in ds.Dataset.from_npy("s3://data/a.npz", storage_options=OPTIONS)] == [0, 1, 2]
    images = ds.Dataset.from_image_folder("s3://data/i", decode=False, storage_options=OPTIONS)
    assert list(images) == [(b"one", 0), (b"two", 1)]
    assert images.classes == ["cat", "dog"]
    everything = numbers.concatenate(rows, images)
    assert list(everything.distribute(executors=1, timeout=60)) == list(everything)

    for paths in ("s3://data/*.csv", "s3://data/absent.csv", "s3://absent/a.csv"):
        with pytest.raises(errors.NotFound):
            ds.Dataset.from_csv(paths, storage_options=OPTIONS)
    s3.pipe("data/j/0.jsonl", b"7\n8\n")
    with pytest.raises(errors.FailedPrecondition, match="has changed"):
        list(numbers.ignore_errors())


def test_a_name_with_brackets_is_a_pattern_only_if_nothing_has_that_name(s3):
    s3.pipe({f"data/b/{name}": name.encode() for name in ("a[1].txt", "a1.txt", "b1.txt", "c[1]/d.txt", "c1/d.txt")})
    for given, read in (("a[1].txt", "a[1].txt"), ("b[1].txt", "b1.txt"), ("c[1]", "c[1]/d.txt")):
        assert list(ds.Dataset.from_text(f"s3://data/b/{given}", storage_options=OPTIONS)) == [read]


@pytest.mark.parametrize(
    "data", [DATA[::-1], DATA + b"more", DATA[:5], None], ids=["other", "longer", "shorter", "gone"]
)
def test_a_read_is_one_request_and_never_gives_another_version(server, s3, data):
    s3.pipe("data/one", DATA)
    [file] = listed("s3://data/one")
    assert file.version == zlib.crc32(s3.info("data/one")["ETag"].strip('"').encode())
    server.take_requests()
    assert remote.RemoteFile(file, OPTIONS).fetch(10, 20) == (10, DATA[10:20])
    assert server.take_requests() == ["GET"]
    if data is None:
        s3.rm_file("data/one")
    else:
        s3.pipe("data/one", data)
    with pytest.raises(errors.FailedPrecondition, match="s3://data/one has changed"):
        remote.RemoteFile(file, OPTIONS).fetch(10, 20)


def test_a_url_may_name_an_earlier_version(s3):
    s3.mkdir("versioned")
    s3.make_bucket_versioned("versioned")
    first = s3.call_s3("put_object", Bucket="versioned", Key="a.txt", Body=b"first")["VersionId"]
    s3.pipe("versioned/a.txt", b"later")
    assert list(ds.Dataset.from_text(f"s3://versioned/a.txt?versionId={first}", storage_options=OPTIONS)) == ["first"]


def test_32_threads_read_at_once(server, s3):
    s3.pipe("data/shared", DATA)
    file = remote.RemoteFile(*listed("s3://data/shared"), OPTIONS)
    all_have_come = threading.Barrier(32, timeout=12)

    def wait_for_all(kind):
        all_have_come.wait()

    server.intercept = wait_for_all
    with ThreadPoolExecutor(32) as pool:
        assert list(pool.map(file.fetch, range(32), [99] * 32)) == [(start, DATA[start:99]) for start in range(32)]


def test_a_forked_child_reads_and_so_does_its_parent(s3, caplog):
    s3.pipe("data/forked", DATA)
    file = remote.RemoteFile(*listed("s3://data/forked"), OPTIONS)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(file.fetch(1, 4)[1] != DATA[1:4]))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert file.fetch(2, 4) == (2, DATA[2:4])
    assert "Trying again" not in caplog.text


def test_a_read_that_stalls_is_tried_again(server, s3, monkeypatch, caplog):
    s3.pipe("data/stalled", DATA)
    file = remote.RemoteFile(*listed("s3://data/stalled"), OPTIONS)
    monkeypatch.setattr(faults, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0,) * 100)
    numbers = itertools.count()
    server.intercept = lambda kind: next(numbers) == 0 and threading.Event().wait()
    assert file.fetch(2, 4) == (2, DATA[2:4])
    assert "TimeoutError" in caplog.text


def test_many_files_are_listed_and_checked_with_few_requests(server, s3):
    s3.pipe({f"data/many/{number // 10}/{number:02}": b"%d" % number for number in range(64)})
    urls = [f"s3://data/many/{number // 10}/{number:02}" for number in range(64)]
    server.take_requests()
    files = listed(*urls)
    remote.check_unchanged(files, OPTIONS)
    assert server.take_requests() == ["LIST", "LIST"]
    assert files == [file for url in urls[:3] for file in listed(url)] + files[3:]

    server.page_size = 5  # as when the files are few among very many
    server.take_requests()
    remote.check_unchanged(files[::8], OPTIONS)
    assert server.take_requests() == ["LIST"] + ["HEAD"] * 7

    server.intercept = lambda kind: kind == "LIST" and (403, "AccessDenied")
    assert listed(*urls[:9]) == files[:9]

    server.intercept = lambda kind: None
    server.page_size = 20
    s3.pipe("data/many/4/44", b"xx")
    with pytest.raises(errors.FailedPrecondition, match="/44 has changed"):
        remote.check_unchanged(files, OPTIONS)
    s3.rm_file("data/many/2/22")
    with pytest.raises(errors.FailedPrecondition, match=r"/22 has changed .*: it is gone"):
        remote.check_unchanged(files[:40], OPTIONS)


def test_a_small_object_is_written_and_read_in_one_request(server):
    assert remote.read_small("s3://data/index", OPTIONS) is None
    for data in (b"", DATA):
        remote.write("s3://data/index", data, OPTIONS)
        for stop in (None, 7, 10_000):
            server.take_requests()
            assert remote.read_small("s3://data/index", OPTIONS, stop) == data[:stop]
            assert server.take_requests() == ["GET"]
    with pytest.raises(errors.FailedPrecondition, match="bucket or folder does not exist"):
        remote.write("s3://absent/index", DATA, OPTIONS)
    server.intercept = lambda kind: (403, "AccessDenied")
    assert remote.read_small("s3://data/index", OPTIONS) is None
    with pytest.raises(errors.FailedPrecondition, match="may not be written") as caught:
        remote.write("s3://data/index", DATA, OPTIONS)
    assert OPTIONS["secret"] not in everything_in(caught.value)
