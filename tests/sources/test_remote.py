"""Listing and reading over HTTP, and through any other fsspec driver. The clouds' drivers are in test_clouds.py."""

import base64
import io
import multiprocessing
import os
import random
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import loopback_store
from support.certificates import make_certificate
from support.leaks import everything_in
from support.loopback_store import LoopbackStore, Reply
from support.processes import run_python, write_script

import dataservice as ds
from dataservice import errors
from dataservice.sources import remote
from dataservice.sources.remote import connections, faults

LINES = [f"line {number}" for number in range(100)]
DATA = "\n".join(LINES).encode()
OTHER_DATA = DATA.upper()


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(remote.drivers, "_stores", {})  # an earlier test's server may have had the same port
    with LoopbackStore() as store:
        yield store


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setenv("DATASERVICE_CACHE_BYTES", "0")


@pytest.fixture(params=["own client", "fsspec's client"])
def options(request):
    """Any option other than headers needs fsspec's client."""
    return {} if request.param == "own client" else {"client_kwargs": {"trust_env": False}}


def listed(url, options=None):
    [[file]] = remote.match_all([url], options)
    return file


def opened(url, options=None):
    return remote.RemoteFile(listed(url, options), options)


def methods(store):
    return [request.method for request in store.take_requests()]


# Reads


@pytest.mark.parametrize("validators", [("ETag", "Last-Modified"), ("ETag",), ("Last-Modified",), ()])
def test_each_read_is_one_request_on_one_connection(store, options, validators):
    store.validators = validators
    file = opened(store.put("a", DATA), options)
    rng = random.Random(0)
    for _ in range(20):
        start, stop = sorted(rng.sample(range(len(DATA) + 1), 2))
        assert file.fetch(start, stop) == (start, DATA[start:stop])
    assert len({request.client_port for request in store.requests}) == 1
    assert methods(store) == ["HEAD"] + ["GET"] * 20
    assert file.takes_ranges is True


@pytest.mark.parametrize("validators", [("ETag", "Last-Modified"), ("Last-Modified",), ()])
def test_a_version_is_the_number_that_snapshots_hold(store, options, validators):
    store.validators = validators
    url = store.put("a", DATA)
    tags = {"ETag": store.etag("a").strip('"'), "Last-Modified": store.last_modified("a")}
    tag = tags[validators[0]] if validators else ""
    assert listed(url, options) == (url, len(DATA), zlib.crc32(tag.encode()), 0, 0)


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize(
    ("validators", "data"),
    [
        (("ETag",), OTHER_DATA),
        (("Last-Modified",), OTHER_DATA),
        ((), DATA + b"more"),
        ((), DATA[:5]),
        (("ETag",), None),
    ],
    ids=["etag", "time", "longer", "shorter", "gone"],
)
def test_a_read_never_gives_another_version(store, options, takes_ranges, validators, data):
    store.validators = validators
    store.takes_ranges = takes_ranges
    file = opened(store.put("a", DATA), options)
    file.fetch(10, 20)
    if data is None:
        del store.objects["a"]
    else:
        store.put("a", data)
    with pytest.raises(errors.FailedPrecondition, match="/a has changed"):
        file.fetch(10, 20)
    with pytest.raises(errors.FailedPrecondition, match="/a has changed"):
        remote.check_unchanged([file.file], options)


@pytest.mark.parametrize("weakened", [("HEAD",), ("GET",), ("HEAD", "GET")])
def test_a_weak_etag_names_the_same_version(store, weakened):
    def weaken(request):
        reply = store.reply(request)
        if request.method in weakened:
            reply.headers["ETag"] = f"W/{reply.headers['ETag']}"
        return reply

    store.intercept = weaken
    file = opened(store.put("a", DATA))
    assert file.fetch(1, 5) == (1, DATA[1:5])
    assert methods(store) == ["HEAD", "GET"]
    store.put("a", OTHER_DATA)
    with pytest.raises(errors.FailedPrecondition, match="another version"):
        file.fetch(1, 5)


def test_answers_that_name_no_version_are_checked_by_another_request(store):
    file = opened(store.put("a", DATA))
    store.intercept = lambda request: Reply(206, {}, store.objects["a"][1:5]) if request.method == "GET" else None
    assert file.fetch(1, 5) == (1, DATA[1:5])
    store.put("a", OTHER_DATA)
    with pytest.raises(errors.FailedPrecondition, match="another version"):
        file.fetch(1, 5)


def test_a_redirect_to_a_cdn_is_followed_once_and_again_when_its_link_expires(store):
    with LoopbackStore() as cdn:
        store.put("a", DATA)
        link = [cdn.put("copy", DATA) + "?ticket=1"]
        cdn.validators = ("Last-Modified",)  # not what the origin tells
        cdn.intercept = lambda request: None if link[0].endswith(request.target) else Reply(403)
        store.validators = ("ETag",)
        store.intercept = lambda request: Reply(302, {"Location": link[0]}) if request.method == "GET" else None
        file = opened(f"{store.url}/a", {"headers": {"Authorization": "Bearer for-the-origin"}})
        for start in range(5):
            assert file.fetch(start, 9) == (start, DATA[start:9])
        assert methods(store) == ["HEAD", "GET", "HEAD"]
        assert [request.headers["Authorization"] for request in cdn.take_requests()] == [None] * 5

        link[0] = link[0].replace("ticket=1", "ticket=2")
        assert file.fetch(0, 9) == (0, DATA[:9])
        assert methods(store) == ["GET"]

        store.put("a", OTHER_DATA)
        cdn.put("copy", OTHER_DATA)
        with pytest.raises(errors.FailedPrecondition, match="another version"):
            file.fetch(0, 9)


def test_a_login_and_a_cookie_follow_a_redirect_on_the_same_server(store):
    def admit(request):
        if request.headers["Authorization"] != f"Basic {base64.b64encode(b'me:p@ss').decode()}":
            return Reply(401)
        if request.headers["Cookie"] != "seen=1":
            return Reply(302, {"Location": "/a", "Set-Cookie": "seen=1; Path=/"})
        return None

    store.intercept = admit
    file = opened(store.put("a", DATA).replace("://", "://me:p%40ss@"))
    assert [file.fetch(0, 4), file.fetch(1, 4)] == [(0, DATA[:4]), (1, DATA[1:4])]


@pytest.mark.parametrize("data", [DATA, b""])
def test_a_presigned_url_is_sent_as_it_is_and_needs_no_head(store, data):
    query = "?X-Amz-Credential=a%2Fb&X-Amz-Signature=c%2Bd%3D"
    store.intercept = lambda request: None if request.method == "GET" and request.target.endswith(query) else Reply(403)
    assert list(ds.Dataset.from_text(store.put("a b.txt", data) + query)) == data.decode().splitlines()


@pytest.mark.parametrize("name", ["a b.txt", "größe.txt", "100%.txt", "a+b.txt", "x/../a+b.txt"])
def test_a_url_may_be_written_without_escapes(store, options, name):
    store.put(name.removeprefix("x/../"), DATA)
    assert opened(f"{store.url}/{name}", options).fetch(0, 4) == (0, DATA[:4])


@pytest.mark.parametrize("compresses", ["if accepted", "always"])
def test_a_server_that_compresses_its_answers_gives_the_files_own_bytes(store, options, compresses):
    file = opened(store.put("a", DATA), {**options, "headers": {"accept-encoding": "gzip"}})
    store.compresses = compresses
    assert file.fetch(100, 200) == (100, DATA[100:200])
    assert remote.read_small(file.file.path, options, 200) == DATA[:200]
    assert {request.headers["Accept-Encoding"] for request in store.requests} == {"identity"}


def test_a_server_without_ranges_gives_the_whole_file(store, options):
    store.takes_ranges = False
    file = opened(store.put("a", DATA), options)
    assert file.fetch(5, 9) == (0, DATA)
    assert file.takes_ranges is False
    assert opened(store.put("b", DATA), options).takes_ranges is False


def test_a_parquet_file_is_downloaded_once_from_a_server_without_ranges(store):
    rng = random.Random(0)
    rows = [{"blob": rng.randbytes(60_000)} for _ in range(50)]
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO(), row_group_size=1)
    store.takes_ranges = False
    assert list(ds.Dataset.from_parquet(store.put("a.parquet", file.getvalue()))) == rows
    assert methods(store).count("GET") == 1


def test_32_threads_read_at_once(store, options):
    file = opened(store.put("a", DATA), options)
    all_have_come = threading.Barrier(32, timeout=60)

    def wait_for_all(request):
        all_have_come.wait()

    store.intercept = wait_for_all
    with ThreadPoolExecutor(32) as pool:
        for _ in range(2):
            assert list(pool.map(file.fetch, range(32), [99] * 32)) == [(start, DATA[start:99]) for start in range(32)]
    assert len({request.client_port for request in store.requests}) == 32


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_and_its_parent_each_have_their_own_connections(store, options):
    file = opened(store.put("a", DATA), options)
    file.fetch(0, 4)
    child = multiprocessing.get_context("fork").Process(target=lambda: os._exit(file.fetch(1, 4)[1] != DATA[1:4]))
    child.start()
    child.join()
    assert child.exitcode == 0
    assert file.fetch(2, 4) == (2, DATA[2:4])
    _, before, in_child, after = (request.client_port for request in store.requests)
    assert before == after != in_child


def test_plain_urls_need_neither_fsspec_nor_aiohttp(store, tmp_path):
    script = """
        import sys
        import dataservice as ds

        sys.modules["aiohttp"] = None
        assert len(list(ds.Dataset.from_text(sys.argv[1]))) == 100
        assert "fsspec" not in sys.modules
    """
    run_python(write_script(tmp_path, script), store.put("a.txt", DATA))


def test_fsspecs_own_configuration_is_followed(store, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", {"headers": {"X-Key": "configured"}})
    store.intercept = lambda request: None if request.headers["X-Key"] == "configured" else Reply(403)
    assert opened(store.put("a", DATA)).fetch(0, 4) == (0, b"line")


def test_https_is_read_only_from_a_trusted_server(tmp_path, monkeypatch):
    authority = make_certificate(tmp_path, "authority")
    with LoopbackStore(make_certificate(tmp_path, "server", authority)) as store:
        url = store.put("a.txt", DATA)
        with pytest.raises(errors.FailedPrecondition, match="certificate verify failed"):
            ds.Dataset.from_text(url)
        monkeypatch.setenv("SSL_CERT_FILE", authority[0])
        monkeypatch.setattr(connections, "_pool", connections._Pool())
        assert list(ds.Dataset.from_text(url)) == LINES


# Faults


@pytest.mark.parametrize("takes_ranges", [True, False])
@pytest.mark.parametrize(
    "fault",
    [
        503,
        429,
        206,
        Reply(206, {"Content-Range": f"bytes 0-3/{len(DATA)}"}, DATA[:4]),
        loopback_store.CUT_SHORT,
        loopback_store.STALL,
        loopback_store.STALL_IN_BODY,
    ],
    ids=lambda fault: "another range" if isinstance(fault, Reply) else fault,
)
def test_a_read_is_tried_again_after_a_fault(store, options, caplog, monkeypatch, takes_ranges, fault):
    if fault in (loopback_store.STALL, loopback_store.STALL_IN_BODY):
        monkeypatch.setattr(faults, "STALL_SECONDS", 0.1)
        monkeypatch.setattr(faults, "RETRY_SECONDS", (0,) * 100)  # on a busy machine, a sound try may be as slow
    file = opened(store.put("a", DATA), options)
    store.faults = [fault]
    store.takes_ranges = takes_ranges
    assert file.fetch(5, 9) == ((5, DATA[5:9]) if takes_ranges else (0, DATA))
    assert "Trying again" in caplog.text


def test_a_connection_that_the_server_has_closed_is_no_fault(store, caplog):
    file = opened(store.put("a", DATA))
    store.faults = [loopback_store.HANG_UP]
    assert file.fetch(5, 9) == (5, DATA[5:9])
    assert caplog.text == ""


def test_a_busy_server_chooses_the_pause_up_to_a_minute(store, options, monkeypatch):
    file = opened(store.put("a", DATA), options)
    pauses = []
    monkeypatch.setattr(faults, "time", type("Clock", (), {"sleep": pauses.append}))
    store.faults = [Reply(429, {"Retry-After": "7"}), Reply(503, {"Retry-After": "86400"})]
    assert file.fetch(5, 9) == (5, DATA[5:9])
    assert pauses == [7, 60]


@pytest.mark.parametrize(
    ("statuses", "error", "message"),
    [
        ([503] * 3, errors.Unavailable, "in 3 tries"),
        ([401], errors.FailedPrecondition, "may not be read"),
        ([403], errors.FailedPrecondition, "may not be read"),
    ],
)
def test_a_lasting_fault_is_never_skipped_and_shows_no_signature(
    store, options, no_cache, caplog, statuses, error, message
):
    url = store.put("a.txt", DATA) + "?X-Amz-Signature=very%2Fsecret"
    dataset = ds.Dataset.from_text(url, storage_options=options).ignore_errors()
    store.faults = list(statuses)
    with pytest.raises(error, match=f"a.txt .*{message}") as caught:
        next(iter(dataset))
    assert "secret" not in everything_in(caught.value) + dataset.explain() + caplog.text


def test_a_fault_within_pyarrow_is_not_taken_for_damage(store, no_cache):
    rng = random.Random(0)
    pq.write_table(pa.table({"blob": [rng.randbytes(200_000) for _ in range(9)]}), file := io.BytesIO())
    dataset = ds.Dataset.from_parquet(store.put("a.parquet", file.getvalue())).ignore_errors()
    store.intercept = lambda request: Reply(503) if request.method == "GET" else None
    with pytest.raises(errors.Unavailable):
        list(dataset)
    store.intercept = lambda request: None
    assert len(list(dataset)) == 9


def test_a_missing_or_changed_remote_file_raises(store):
    with pytest.raises(errors.NotFound, match=r"b\.txt does not exist"):
        ds.Dataset.from_text(f"{store.url}/b.txt")
    dataset = ds.Dataset.from_text(store.put("a.txt", DATA)).ignore_errors()
    assert list(dataset) == LINES
    store.put("a.txt", OTHER_DATA)
    with pytest.raises(errors.FailedPrecondition, match="has changed"):
        list(dataset)


def test_a_url_that_is_not_valid_is_not_tried_again(options, caplog):
    with pytest.raises(errors.FailedPrecondition, match="not a valid URL"):
        ds.Dataset.from_text("http://127.0.0.1:port/a.txt", storage_options=options)
    assert caplog.text == ""


def test_an_unknown_protocol_names_the_drivers():
    with pytest.raises(errors.FailedPrecondition, match="pip install s3fs"):
        ds.Dataset.from_text("nonsense://a/b")


# Listings


def test_64_urls_are_listed_and_checked_in_two_round_trips(store):
    urls = [store.put(f"{number}.txt", DATA) for number in range(64)]
    half_have_come = threading.Barrier(32, timeout=60)

    def wait_for_half(request):
        half_have_come.wait()

    store.intercept = wait_for_half
    files = [file for [file] in remote.match_all(urls, None)]
    assert [file.path for file in files] == urls
    remote.check_unchanged(files, None)
    assert methods(store) == ["HEAD"] * 128


NAMES = ("b.txt", "a/c.txt", "a/d e.txt", "a-b.txt", ".d.txt", "_e/f.txt", "g.md")


@pytest.mark.parametrize("pattern", ["", "/", "/*.txt", "/*", "/{a,b.txt}", "/a/**", "/*/c.txt"])
def test_a_remote_folder_is_listed_as_a_local_one(store, write, tmp_path, pattern):
    in_memory = f"memory://listed-{os.getpid()}"
    for name in NAMES:
        write(name, f"set/{name}")
        store.put(f"set/{name}", name.encode())
        fsspec.filesystem("memory").pipe(f"{in_memory}/{name}", name.encode())
    expected = list(ds.Dataset.from_text(f"{tmp_path}/set{pattern}"))
    assert list(ds.Dataset.from_text(in_memory + pattern)) == expected
    assert list(ds.Dataset.from_text(f"{store.url}/set{pattern}")) == expected


@pytest.mark.parametrize("protocol", ["memory", "http"])
def test_a_name_with_brackets_is_a_pattern_only_if_nothing_has_that_name(store, protocol):
    root = store.url if protocol == "http" else f"memory://brackets-{os.getpid()}"
    for name in ("a[1].txt", "a1.txt", "b1.txt", "c[1]/d.txt", "c1/d.txt"):
        remote.write(f"{root}/{name}", name.encode(), None)
    for given, read in (("a[1].txt", "a[1].txt"), ("b[1].txt", "b1.txt"), ("c[1]", "c[1]/d.txt")):
        assert list(ds.Dataset.from_text(f"{root}/{given}")) == [read]


def test_a_web_page_is_never_read_in_place_of_a_file(store, options):
    page = Reply(200, {"Content-Type": "text/html"}, b"\n<!DOCTYPE html>\n<title>Sign in</title>")
    replies = {
        "blob/a.txt": page,
        "private.txt": Reply(302, {"Location": "/login/"}),
        "login/": page,
        "wanted.html": page,
        "mislabelled.txt": page._replace(body=b"text"),
    }
    store.intercept = lambda request: replies[request.path]
    for path in ("blob/a.txt", "private.txt"):
        with pytest.raises(errors.FailedPrecondition, match=f"{path} gives a web page"):
            ds.Dataset.from_text(f"{store.url}/{path}", storage_options=options)
    assert "<!DOCTYPE html>" in list(ds.Dataset.from_text(f"{store.url}/wanted.html", storage_options=options))
    assert list(ds.Dataset.from_text(f"{store.url}/mislabelled.txt", storage_options=options)) == ["text"]


def test_many_files_of_any_driver_are_checked_by_listing_their_folder(monkeypatch):
    memory = fsspec.filesystem("memory")
    root = f"memory://many-{os.getpid()}"
    memory.pipe({f"{root}/{number}": b"1" for number in range(200)})
    files = remote.walk(root, lambda name: False, None)
    with monkeypatch.context() as patch:
        patch.setattr(remote.store.Store, "info", None)
        remote.check_unchanged(files, None)
    memory.rm(f"{root}/77")
    with pytest.raises(errors.FailedPrecondition, match=r"/77 has changed .*: it is gone"):
        remote.check_unchanged(files, None)


# Small objects


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_small_object_is_written_and_read_in_one_request(store, options, takes_ranges):
    store.takes_ranges = takes_ranges
    url = f"{store.url}/index"
    assert remote.read_small(url, options) is None
    for data in (DATA, b""):
        remote.write(url, data, options)
        for stop in (None, 0, 7, 10_000):
            store.take_requests()
            assert remote.read_small(url, options, stop) == data[:stop]
            assert methods(store) == ["GET"]


def test_a_small_object_has_the_retries_and_the_secrecy_of_any_other(store, options):
    url = store.put("index", DATA) + "?signature=secret"
    store.faults = [503, loopback_store.CUT_SHORT]
    assert remote.read_small(url, options, 100) == DATA[:100]
    store.intercept = lambda request: Reply(403)
    assert remote.read_small(url, options) is None
    for status, kind in ((403, errors.FailedPrecondition), (404, errors.FailedPrecondition), (503, errors.Unavailable)):
        store.intercept = lambda request, status=status: Reply(status)
        with pytest.raises(kind, match=r"/index .*be written") as caught:
            remote.write(url, DATA, options)
        assert "secret" not in everything_in(caught.value)
