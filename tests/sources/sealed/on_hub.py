"""huggingface_hub against a model of the Hub, which redirects downloads of large files to a CDN."""

import hashlib
import json

import huggingface_hub.constants
import pytest
from support.cloud_checks import *  # noqa: F403
from support.cloud_checks import DATA, entries_below, opened
from support.isolation import check_sealed
from support.loopback_store import LoopbackStore, Reply

from dataservice import errors

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:{}\nsize {}\n"


def git_id(data):
    return hashlib.sha1(b"blob %d\0%b" % (len(data), data)).hexdigest()


class Hub(LoopbackStore):
    root = "hf://datasets/owner/name"
    uses_lfs = True

    @property
    def options(self):
        return {"endpoint": self.url, "token": "hf_planted"}

    def reply(self, request):
        path = request.path.replace("datasets/owner/name", "")
        if path.startswith("cdn/"):
            name = request.query["name"]
            if name not in self.objects or self.sha256(name) != path.removeprefix("cdn/"):
                return Reply(403)
            return self.reply_with_object(name, request.headers["Range"])
        if path.startswith("/resolve/main/"):
            return self.download(path.removeprefix("/resolve/main/"), request)
        if path.startswith("api//tree/main"):
            return self.tree(path.removeprefix("api//tree/main").strip("/"), request)
        return self.as_json({"id": "owner/name"})

    def download(self, name, request):
        if name not in self.objects:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        if self.uses_lfs:
            location = f"{self.url.replace('127.0.0.1', 'localhost')}/cdn/{self.sha256(name)}?name={name}"
            return Reply(302, {"Location": location, "X-Linked-Etag": f'"{self.sha256(name)}"'})
        reply = self.reply_with_object(name, request.headers["Range"])
        return reply._replace(headers=(reply.headers or {}) | {"ETag": f'"{git_id(self.objects[name])}"'})

    def tree(self, folder, request):
        prefix = f"{folder}/".lstrip("/")
        names, folders = entries_below(self, prefix, is_recursive=False)
        if not names and not folders:
            return Reply(404, {"X-Error-Code": "EntryNotFound"})
        if request.query.get("recursive", "").lower() == "true":
            names, _ = entries_below(self, prefix, is_recursive=True)
        entries = [{"type": "directory", "path": folder.rstrip("/"), "oid": "0" * 40} for folder in folders]
        for name in names:
            blob = self.objects[name]
            size = len(blob)
            if self.uses_lfs:
                blob = LFS_POINTER.format(self.sha256(name), size).encode()
            entries.append({"type": "file", "path": name, "size": size, "oid": git_id(blob)})
        return self.as_json(entries)

    def sha256(self, name):
        return hashlib.sha256(self.objects[name]).hexdigest()

    def as_json(self, value):
        return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


@pytest.fixture(params=["lfs", "git"])
def store(request, monkeypatch):
    check_sealed()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)  # it would refuse loopback too
    with Hub() as store:
        store.uses_lfs = request.param == "lfs"
        yield store


def test_reads_call_no_api_and_show_the_token_only_to_the_hub(store):
    store.put("set/a", DATA)
    file = opened(store, "set/a")
    store.take_requests()
    for start in range(20):
        assert file.fetch(start, 99) == (start, DATA[start:99])
    requests = store.take_requests()
    assert len(requests) == 20 + store.uses_lfs
    for request in requests:
        assert not request.path.startswith("api/")
        assert request.headers["Authorization"] == (None if request.path.startswith("cdn/") else "Bearer hf_planted")


def test_a_private_repository_is_refused_at_once(store):
    store.intercept = lambda request: Reply(401, {"X-Error-Code": "RepoNotFound"})
    with pytest.raises(errors.FailedPrecondition, match="may not be read") as caught:
        opened(store, "set/a")
    assert "hf_planted" not in str(caught.value)
    assert len(store.requests) <= 2
