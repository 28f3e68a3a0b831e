"""adlfs against a model of Azure's Blob service."""

import pytest
from support.cloud_checks import *  # noqa: F403
from support.cloud_checks import entries_below
from support.isolation import check_sealed
from support.loopback_store import LoopbackStore, Reply


class Azure(LoopbackStore):
    root = "az://data"

    @property
    def options(self):
        return {"connection_string": f"AccountName=account;AccountKey=a2V5;BlobEndpoint={self.url}/account"}

    def reply(self, request):
        name = request.path.removeprefix("account/data").removeprefix("/")
        if request.query.get("comp") == "list":
            return self.listing(request.query.get("prefix", ""), "delimiter" not in request.query)
        if not name:
            return Reply(200)
        if name not in self.objects:
            return Reply(404, {"x-ms-error-code": "BlobNotFound"})
        reply = self.reply_with_object(name, request.headers["x-ms-range"])
        return reply._replace(headers=(reply.headers or {}) | {"x-ms-blob-type": "BlockBlob"})

    def listing(self, prefix, is_recursive):
        names, folders = entries_below(self, prefix, is_recursive)
        entries = [f"<BlobPrefix><Name>{folder}</Name></BlobPrefix>" for folder in folders]
        for name in names:
            etag = self.etag(name).strip('"')  # a listing has no quotes
            properties = f"<Etag>{etag}</Etag><Content-Length>{len(self.objects[name])}</Content-Length>"
            properties += f"<Last-Modified>{self.last_modified(name)}</Last-Modified><BlobType>BlockBlob</BlobType>"
            entries.append(f"<Blob><Name>{name}</Name><Properties>{properties}</Properties></Blob>")
        page = f'<EnumerationResults ServiceEndpoint="{self.url}" ContainerName="data">'
        page += f"<Blobs>{''.join(entries)}</Blobs><NextMarker/></EnumerationResults>"
        return Reply(200, {"Content-Type": "application/xml"}, page.encode())


@pytest.fixture
def store():
    check_sealed()
    with Azure() as store:
        yield store
