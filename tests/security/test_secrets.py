"""Planted variables, storage_options and URL signatures reach no file, log or error, and still reach the workers.

Each marker is made at run time, since this file's source travels with every dataset.
"""

import base64
import contextlib
import http.server
import itertools
import logging
import os
import re
import secrets
import threading
import urllib.parse
import urllib.request

import pytest
from support.leaks import everything_in, files_holding
from support.processes import free_port, run_python, write_script

import dataservice as ds
from dataservice import errors, redaction
from dataservice.dataset.dataset import plan_of
from dataservice.rpc import registration
from dataservice.sources.remote import faults
from dataservice.wire import secret_parts
from dataservice.wire.definition import pack

pytestmark = pytest.mark.long

LINES = [f"line {number}" for number in range(50)]
REGISTER_AGAIN = "Register the dataset again"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the lines at any path, to requests that show the marker in their query, their login or a header."""

    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        login = base64.b64decode(self.headers.get("Authorization", "").removeprefix("Basic ")).decode()
        shown = self.path + login + self.headers.get("X-Key", "")
        status = self.server.status if self.server.marker in shown else 403
        if with_body and self.server.status_of_reads:
            status = self.server.status_of_reads
        body = "\n".join(LINES).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", f"/elsewhere?again={self.server.marker}")
        self.end_headers()
        if with_body:
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def marker():
    return f"planted{secrets.token_hex(8)}"


@pytest.fixture
def web(marker, monkeypatch, tmp_path):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0,))
    monkeypatch.setenv("DATASERVICE_CACHE", str(tmp_path / "cache"))
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.marker = marker
        server.status = 200
        server.status_of_reads = None
        server.host = f"127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


def in_query(web, names="a"):
    """aiohttp prints %2F as a slash, so the URL in its errors is not the one that was given."""
    return ds.Dataset.from_text(f"http://{web.host}/{names}.txt?any=%2F{web.marker}")


def in_login(web, names="a"):
    return ds.Dataset.from_text(f"http://user:{web.marker}@{web.host}/{names}.txt")


def in_options(web, names="a"):
    return ds.Dataset.from_text(f"http://{web.host}/{names}.txt", storage_options={"headers": {"X-Key": web.marker}})


SOURCES = [in_query, in_login, in_options]


def read(service, dataset_id):
    with ds.from_dataset_id(service, dataset_id, timeout=60) as loader:
        return list(loader)


def act_as_another_program(monkeypatch):
    monkeypatch.setattr(registration, "_registered_secrets", {})


def kill(*processes):
    for process in processes:
        process.kill()
        process.wait()


# What is stored


def test_workers_get_every_secret_and_no_file_or_log_does(web, marker, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("ANY_NAME", f"{marker}-1")
    monkeypatch.setenv("CLOUD_SECRET_KEY", f"{marker}-2")
    monkeypatch.setattr("sys.argv", ["train.py", f"{marker}-3"])
    copied, environ = os.environ["CLOUD_SECRET_KEY"], os.environ
    options = {"headers": {"X-Key": marker}}

    def download(url):
        return urllib.request.urlopen(url).read().decode().splitlines()

    def look(_):
        import sys

        return [os.getenv("ANY_NAME"), environ["ANY_NAME"], copied, sys.argv[1], options["headers"]["X-Key"]]

    files = [source(web) for source in SOURCES]
    own = ds.Dataset.from_shards([f"http://{web.host}/a.txt?X-Amz-Signature={marker}"], download)
    text = ds.Dataset.concatenate(*files, own).snapshot(tmp_path / "snapshot")
    dataset = text.concatenate(ds.Dataset.range(1).map(look))
    expected = [*LINES * 4, [f"{marker}-1", f"{marker}-1", f"{marker}-2", f"{marker}-3", marker]]
    with ds.LocalCluster(1, 1, tmp_path / "state") as cluster, dataset.distribute(cluster, timeout=60) as loader:
        elements = iter(loader)
        first = next(elements)
        shown = [repr(dataset), dataset.explain(), repr(loader), repr(loader.state_dict())]
        assert [first, *elements] == expected
        dataset_id = ds.register_dataset(cluster, dataset)
        act_as_another_program(monkeypatch)
        assert read(cluster, dataset_id) == expected
        with ds.DispatcherClient(cluster.address) as client:
            shown.append(repr(client.get_dataset_def(dataset_id)))
        assert files_holding(tmp_path, marker) == []
    assert marker not in "".join([*shown, *capfd.readouterr()])


def test_a_secret_that_is_written_in_a_module_is_cut_from_its_stored_source(web, marker, tmp_path):
    module = f"""
        URL = "http://{web.host}/a.txt?any={marker}-1"
        OPTIONS = {{"headers": {{"X-Key": "{marker}-2"}}}}

        def with_settings(line):
            return line, URL, OPTIONS
    """
    script = """
        import dataservice as ds, settings
        dataset = ds.Dataset.from_text(settings.URL, storage_options=settings.OPTIONS).map(settings.with_settings)
        with ds.LocalCluster(1, 1, "state") as cluster:
            assert list(ds.from_dataset_id(cluster, ds.register_dataset(cluster, dataset))) == list(dataset)
    """
    write_script(tmp_path, module, "settings.py")
    run_python(write_script(tmp_path, script), cwd=tmp_path)
    assert len(files_holding(tmp_path / "state", "def with_settings")) == 1
    assert files_holding(tmp_path / "state", marker) == []


def test_check_writes_no_secret_to_its_temporary_folder(web, marker, tmp_path, monkeypatch):
    monkeypatch.setenv("ANY_NAME", marker)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def search(line):
        assert files_holding(tmp_path, os.environ["ANY_NAME"]) == []
        return line

    ds.check(in_options(web).take(1).map(search))


def test_a_skipped_error_is_logged_and_stored_without_the_signature(marker, tmp_path, caplog):
    def refuse(url):
        raise OSError(f"403 Client Error for url: {url}")

    shards = ds.Dataset.from_shards([f"https://host/a.tar?any={marker}"], refuse)
    assert list(shards.ignore_errors(limit=1).snapshot(tmp_path)) == []
    assert "https://host/a.tar?***" in caplog.text
    assert marker not in caplog.text
    assert files_holding(tmp_path, marker) == []
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*.split"))
    (pickled,) = {base64.b64decode(text) for text in re.findall(rb'"(gAW[\w+/=]+)"', stored)}
    assert b"403 Client Error" in pickled
    assert marker.encode() not in pickled


def test_more_secrets_than_an_executor_can_be_sent_are_refused(web, monkeypatch):
    monkeypatch.setattr(secret_parts, "MAX_BYTES", 10)
    with pytest.raises(errors.ResourceExhausted, match="signed URLs and other secrets"):
        pack(plan_of(in_query(web)))


# Errors


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize(
    ("status", "kind"), [(403, errors.FailedPrecondition), (503, errors.Unavailable), (302, errors.Unavailable)]
)
def test_a_failed_read_shows_no_secret(web, marker, caplog, source, status, kind):
    caplog.set_level(logging.DEBUG, "dataservice")
    dataset = source(web)
    web.status = status
    for attempt in (lambda: list(dataset), lambda: source(web)):
        with pytest.raises(kind, match=rf"http://{web.host}/a\.txt") as caught:
            attempt()
        assert marker not in everything_in(caught.value) + caplog.text


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("status", [403, 404])
def test_an_error_from_a_worker_shows_no_secret(web, marker, cluster, monkeypatch, source, status):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "0")
    dataset = source(web)
    web.status_of_reads = status  # the check before the epoch passes
    with pytest.raises(errors.FailedPrecondition, match=r"a\.txt") as caught, dataset.distribute(cluster) as loader:
        next(iter(loader))  # list() would ask for the length, which reads the file in this process
    assert "on a worker" in str(caught.value.__cause__)
    assert marker not in everything_in(caught.value)


@pytest.mark.parametrize(
    ("url", "option"),
    [
        ("http://{host}/{{0..99999999}}.txt?any={marker}", None),
        ("http://{host}?any={marker}", None),
        ("http://{marker}@{host}/a.png", None),
        ("http://user:{marker}/more@{host}/a.png", None),
        ("nonsense://user:{marker}@{host}/a.png?sig={marker}", None),
        ("cache::http://{host}/a.png?any={marker}", None),
        ("http://{host}/a.png", "headers"),
        ("http://{host}/a.png", "proxy"),
    ],
)
def test_a_wrong_url_or_option_is_refused_without_being_shown(web, marker, url, option):
    web.status = 404
    options = {option: marker} if option else None
    with pytest.raises((errors.DataServiceError, TypeError)) as caught:
        ds.Dataset.from_image_folder(url.format(host=web.host, marker=marker), storage_options=options)
    assert marker not in everything_in(caught.value)


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:p@ss@host:8/a@2x.png?sig=1", "https://host:8/a@2x.png"),
        ("https://host:8/a@2x.png", "https://host:8/a@2x.png"),
        ("s3://KEY:SEC/RET@bucket/a", "s3://bucket/a"),
        ("s3://bucket/what?.txt", "s3://bucket/what?.txt"),
        ("abfs://container@account/a?sv=1&sig=2", "abfs://container@account/a"),
        ("/data/a://b:c@d?e", "/data/a://b:c@d?e"),
    ],
)
def test_a_url_loses_its_signature_and_nothing_else(url, shown):
    assert redaction.without_signature(url) == shown


# Restarts


@pytest.mark.parametrize("by_id", [False, True])
def test_a_loader_goes_on_when_its_dispatcher_and_then_all_workers_are_replaced(
    web, marker, servers, tmp_path, monkeypatch, by_id
):
    port = free_port()
    dispatcher = servers.dispatcher("--work-dir", tmp_path, port=port)
    worker = servers.worker(dispatcher)
    dataset = in_query(web, "{1..3}").concatenate(in_options(web, "{1..3}")).batch(7)
    if by_id:
        dataset_id = ds.register_dataset(dispatcher.address, dataset)
        act_as_another_program(monkeypatch)
        loader = ds.from_dataset_id(dispatcher.address, dataset_id, prefetch_bytes=1, timeout=60)
    else:
        loader = dataset.distribute(dispatcher.address, prefetch_bytes=1, timeout=60)
    with loader:
        elements = iter(loader)
        received = list(itertools.islice(elements, 3))
        kill(dispatcher, worker)
        servers.worker(servers.dispatcher("--work-dir", tmp_path, "--worker-timeout", 2, port=port))
        assert [*received, *elements] == list(dataset)
        assert list(loader) == list(dataset)
    assert files_holding(tmp_path, marker) == []


def test_a_worker_returns_the_secrets_of_a_job_that_has_no_loader(web, servers, tmp_path, monkeypatch):
    port = free_port()
    dispatcher = servers.dispatcher("--work-dir", tmp_path, port=port)
    worker = servers.worker(dispatcher)
    with ds.DispatcherClient(dispatcher.address) as client, ds.WorkerClient(worker.address) as reader:
        dataset_id = client.register_dataset(in_options(web))
        (task,) = client.get_tasks(client.get_or_create_job(dataset_id, "distributed_epoch")).tasks
        reader.get_element(task.task_id)
    act_as_another_program(monkeypatch)
    kill(dispatcher)
    assert read(servers.dispatcher("--work-dir", tmp_path, port=port).address, dataset_id) == LINES


def test_lost_secrets_raise_until_the_dataset_is_registered_again(web, tmp_path, monkeypatch):
    dataset = in_options(web)
    with ds.LocalCluster(0, work_dir=tmp_path) as cluster:
        dataset_id = ds.register_dataset(cluster, dataset)
    with ds.LocalCluster(1, 1, tmp_path) as cluster:
        with monkeypatch.context() as patch, ds.DispatcherClient(cluster.address) as client:
            act_as_another_program(patch)
            with pytest.raises(errors.NotFound, match=f"lost the secrets.*{REGISTER_AGAIN}"):
                ds.from_dataset_id(cluster, dataset_id)
            with pytest.raises(errors.NotFound, match=REGISTER_AGAIN):
                client.get_or_create_job(dataset_id, "distributed_epoch")
        assert read(cluster, ds.register_dataset(cluster, dataset)) == LINES


def test_the_program_that_registered_a_dataset_returns_its_secrets(web, tmp_path, monkeypatch):
    monkeypatch.setenv("PART", "train")
    with ds.LocalCluster(0, work_dir=tmp_path) as cluster:
        dataset_id = ds.register_dataset(cluster, in_login(web).take(1).map(lambda line: line + os.environ["PART"]))
    monkeypatch.setenv("PART", "test")
    with ds.LocalCluster(1, 1, tmp_path) as cluster:
        assert read(cluster, dataset_id) == ["line 0train"]


def test_a_later_program_may_have_other_settings_for_the_cache_and_the_index(tmp_path, monkeypatch):
    names = ("DATASERVICE_CACHE_BYTES", "DATASERVICE_INDEX")
    monkeypatch.setenv(names[0], "1GB")
    monkeypatch.setenv(names[1], str(tmp_path / "indexes"))
    with ds.LocalCluster(0, work_dir=tmp_path / "work") as cluster:
        dataset_id = ds.register_dataset(cluster, ds.Dataset.from_sequence(names).map(lambda name: os.getenv(name)))
    act_as_another_program(monkeypatch)
    monkeypatch.setenv(names[0], "2GB")
    monkeypatch.delenv(names[1])
    with ds.LocalCluster(1, 1, tmp_path / "work") as cluster:
        assert read(cluster, dataset_id) == ["2GB", None]


def test_a_later_program_reads_a_dataset_unless_that_asks_for_a_variable_that_differs(tmp_path, monkeypatch):
    def with_fallback(name):
        with contextlib.suppress(Exception):
            return os.getenv(name)

    def arguments(_):
        import sys

        return sys.argv[1:]

    def asking_for(*names, **options):
        return ds.Dataset.from_sequence(names).map(with_fallback, **options).ignore_errors()

    for name in ("SAME", "CHANGED", "REMOVED"):
        monkeypatch.setenv(name, "first")
    monkeypatch.setattr("sys.argv", ["train.py", "--size=3"])
    refused = [
        ("the variable CHANGED", asking_for("CHANGED")),
        ("the variable CHANGED", asking_for("CHANGED", threads=2)),
        ("the variable REMOVED", asking_for("REMOVED")),
        ("the variable REMOVED", ds.Dataset.range(1).map(max, setup=lambda: os.getenv("REMOVED"))),
        ("sys.argv", ds.Dataset.range(1).map(arguments)),
    ]
    with ds.LocalCluster(0, work_dir=tmp_path) as cluster:
        unaffected = ds.register_dataset(cluster, asking_for("SAME", "ADDED"))
        refused_ids = [(cause, ds.register_dataset(cluster, dataset)) for cause, dataset in refused]
    act_as_another_program(monkeypatch)
    monkeypatch.setenv("CHANGED", "second")
    monkeypatch.setenv("ADDED", "second")
    monkeypatch.delenv("REMOVED")
    with ds.LocalCluster(1, 1, tmp_path) as cluster:
        assert read(cluster, unaffected) == ["first", None]
        for cause, dataset_id in refused_ids:
            with pytest.raises(errors.FailedPrecondition, match=f"reads {cause}.*{REGISTER_AGAIN}"):
                read(cluster, dataset_id)
        assert read(cluster, ds.register_dataset(cluster, asking_for("CHANGED", "REMOVED"))) == ["second", None]
        assert read(cluster, ds.register_dataset(cluster, ds.Dataset.range(1).map(arguments))) == [["--size=3"]]


@pytest.mark.parametrize("name", ["PGPASSWORD", "MYSQL_PWD", "DB_PASS", "AZURE_STORAGE_CONNECTION_STRING"])
def test_the_usual_variables_of_databases_count_as_credentials(name, monkeypatch):
    monkeypatch.setenv(name, "a-planted-value")
    monkeypatch.setenv("TOKENIZER_NAME", "an-ordinary-value")
    assert "a-planted-value" in redaction.credential_variables()
    assert "an-ordinary-value" not in redaction.credential_variables()
