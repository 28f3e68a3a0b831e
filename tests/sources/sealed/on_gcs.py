"""gcsfs against a model of the JSON API of Google Cloud Storage."""

import json
import os
import zlib

import pytest
from support.cloud_checks import *  # noqa: F403
from support.cloud_checks import DATA, entries_below, opened
from support.isolation import check_sealed
from support.loopback_store import LoopbackStore, Reply

from dataservice import errors

os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"  # it asks for a bucket's kind over gRPC


class Google(LoopbackStore):
    root = "gs://data"
    stored_encoding = "identity"

    @property
    def options(self):
        return {"token": "anon", "endpoint_url": self.url, "project": "any"}

    def reply(self, request):
        name = request.path.partition("/b/data/o")[2].removeprefix("/")
        if not name:
            names, folders = entries_below(self, request.query.get("prefix", ""), "delimiter" not in request.query)
            return self.as_json(
                {"kind": "storage#objects", "items": list(map(self.details, names)), "prefixes": folders}
            )
        if name not in self.objects:
            return Reply(404)
        if request.query.get("alt") != "media":
            return self.as_json(self.details(name))
        reply = self.reply_with_object(name, request.headers["Range"])
        headers = {"x-goog-generation": self.details(name)["generation"]}
        headers["x-goog-stored-content-encoding"] = self.stored_encoding
        return reply._replace(headers=(reply.headers or {}) | headers)

    def details(self, name):
        """The tag differs from a download's, which is the harder case."""
        generation = str(zlib.crc32(self.objects[name]))
        size = str(len(self.objects[name]))
        return {
            "kind": "storage#object",
            "name": name,
            "size": size,
            "generation": generation,
            "etag": f"C{generation}",
        }

    def as_json(self, value):
        return Reply(200, {"Content-Type": "application/json"}, json.dumps(value).encode())


@pytest.fixture
def store():
    check_sealed()
    with Google() as store:
        yield store


def test_an_object_that_the_store_unpacks_is_refused_with_the_cure(store):
    store.put("set/a", DATA)
    store.stored_encoding = "gzip"
    with pytest.raises(errors.FailedPrecondition, match="Clear that property"):
        opened(store, "set/a").fetch(0, 5)
