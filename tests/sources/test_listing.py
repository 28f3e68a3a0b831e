"""A listing gives every file, or raises."""

import functools
import glob
import http.server
import importlib.util
import os
import tempfile
import threading
from pathlib import Path

import pytest
from support.isolation import run_offline
from support.processes import run_python, write_script

import dataservice as ds
from dataservice.sources.remote import faults

NAMES = ["a/x/1.txt", "a/y/1.txt", "b/x/1.txt", "b/2.txt", "b/.3.txt", ".c/x/1.txt", "4.txt"]

S3 = """
    import logging, threading, urllib.parse
    import pytest, s3fs
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server
    import dataservice as ds
    from dataservice.sources import remote

    moto = DomainDispatcherApplication(create_backend_app)
    faults = {}  # by the prefix that is listed: the answers to give before the right one

    def store(request, respond):
        query = urllib.parse.parse_qs(request["QUERY_STRING"])
        if "list-type" in query:
            waiting = faults.get("next page" if "continuation-token" in query else query.get("prefix", [""])[0])
            if waiting:
                status, code = waiting.pop()
                respond(f"{status} Fault", [])
                return [f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()]
            request["QUERY_STRING"] += "&max-keys=2" * ("max-keys" not in query)
        return moto(request, respond)

    logging.getLogger("werkzeug").disabled = True
    threading.Thread(target=make_server("127.0.0.1", 5000, store, threaded=True).serve_forever, daemon=True).start()
    remote.faults.RETRY_SECONDS = (0, 0)
    s3fs.S3FileSystem.retries = 1
    options = {"endpoint_url": "http://127.0.0.1:5000", "key": "test", "secret": "test"}
    options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}
    s3 = s3fs.S3FileSystem(**options, skip_instance_cache=True)
    s3.mkdir("data")
    for number, folder in enumerate("abc"):
        s3.pipe(f"data/set/{folder}/train/0.jsonl", f"{2 * number}\\n{2 * number + 1}\\n".encode())
    s3.pipe("data/set/b/private/0.txt", b"9\\n")

    def read(paths):
        return list(ds.Dataset.from_jsonl(f"s3://data/{paths}", storage_options=options))

    DENIED, BUSY = (403, "AccessDenied"), (503, "SlowDown")
    CASES = {
        "set/*/train/*.jsonl": ["set/", "set/b/", "set/b/train/", "next page"],
        "set/*/train": ["set/b/", "set/b/train/"],
        "set/[a-c]": ["set/", "next page"],
        "set/**/*.jsonl": ["set/", "next page"],
        "set": ["set/", "next page"],
    }
    for paths, prefixes in CASES.items():
        for prefix in prefixes:
            for fault, kind in ((DENIED, ds.errors.FailedPrecondition), (BUSY, ds.errors.Unavailable)):
                faults = {prefix: [fault] * 99}
                with pytest.raises(kind, match="s3://data/set"):
                    print(paths, prefix, fault, "gave", read(paths))
            faults = {prefix: [BUSY]}
            assert read(paths) == list(range(6)), (paths, prefix)
            assert faults == {prefix: []}
    faults = {"set/b/private/": [DENIED] * 99}
    assert read("set/*/train/*.jsonl") == list(range(6))
"""


@pytest.mark.skipif(not all(map(importlib.util.find_spec, ["moto", "s3fs"])), reason="needs moto and s3fs")
def test_a_fault_in_any_part_of_an_s3_listing_raises_or_is_overcome(tmp_path):
    run_offline(tmp_path, S3)


class Handler(http.server.SimpleHTTPRequestHandler):
    """Answers the paths in the server's `faults` with that status, or hangs up for None."""

    def send_head(self):
        status = self.server.faults.get(self.path.strip("/"), 200)
        if status == 200:
            return super().send_head()
        if status is not None:
            self.send_error(status)
        return None

    def log_message(self, *arguments):
        pass


@pytest.fixture
def web(write, tmp_path, monkeypatch):
    monkeypatch.setattr(faults, "RETRY_SECONDS", (0,))
    for name in NAMES:
        write(name, name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        server.faults = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        thread = threading.Thread(target=server.serve_forever, args=[0.01])
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.mark.parametrize("pattern", ["[ab]/x/*.txt", "[ab]/**/1.txt", "[ab]"])
@pytest.mark.parametrize(
    ("broken", "status", "kind"),
    [
        ("b/x", None, ds.errors.Unavailable),
        ("b/x", 404, ds.errors.FailedPrecondition),
        ("b/x/1.txt", 404, ds.errors.FailedPrecondition),
    ],
)
def test_a_web_folder_or_file_that_does_not_answer_is_not_left_out(web, tmp_path, pattern, broken, status, kind):
    assert list(ds.Dataset.from_text(f"{web.url}/{pattern}")) == list(ds.Dataset.from_text(tmp_path / pattern))
    web.faults[broken] = status
    with pytest.raises(kind, match=f"{web.url}/{broken}"):
        ds.Dataset.from_text(f"{web.url}/{pattern}")


@pytest.mark.parametrize(
    "pattern", ["*.txt", "*/x/*", "**", "**/*.txt", "**/x/**", "b/.*", ".*/*/?.txt", "[ab]//x/1*", "a/../*/2.txt"]
)
def test_a_local_glob_matches_what_pythons_does(write, tmp_path, monkeypatch, pattern):
    for name in NAMES:
        write(name, name)
    monkeypatch.chdir(tmp_path)
    found = sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True)))
    expected = [Path(path).read_text() for path in found]
    assert list(ds.Dataset.from_text(pattern)) == list(ds.Dataset.from_text(tmp_path / pattern)) == expected


def test_a_glob_through_a_circle_of_links_raises_and_does_not_repeat_files(write, tmp_path):
    write("text", "a/1.txt")
    (tmp_path / "a/back").symlink_to(tmp_path)
    with pytest.raises(ds.errors.FailedPrecondition, match="Too many levels of symbolic links"):
        ds.Dataset.from_text(tmp_path / "**/*.txt")


def test_a_local_folder_that_may_not_be_listed_raises(tmp_path):
    script = """
        import os, sys
        from pathlib import Path
        import pytest
        import dataservice as ds
        from dataservice.sources import paths

        os.chdir(sys.argv[1])
        if os.geteuid() == 0:  # root may list anything
            os.chown(".", 65534, 65534)
            os.seteuid(65534)
        for folder in ("a/x", "b/x"):
            os.makedirs(folder)
            Path(folder, "1.txt").write_text("text")
        os.chmod("b", 0)
        for pattern in ("*/x/*.txt", "*/*/1.txt", "*/x/1.txt", "**/*.txt", "b/x/1.txt", "*", "."):
            with pytest.raises(ds.errors.FailedPrecondition, match="b.* cannot be looked at .Permission denied"):
                paths.list_files(pattern, "txt", None)
        assert len(paths.list_files("[!b]/*/1.txt", "txt", None)) == 1
    """
    with tempfile.TemporaryDirectory() as folder:  # another user cannot reach tmp_path
        run_python(write_script(tmp_path, script), folder)
