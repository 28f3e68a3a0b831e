"""S3, Google Cloud Storage, Azure and the Hugging Face Hub.

fsspec's `cat_file` drops the headers that name the version which was read. So each class here makes the request that
its driver's `cat_file` makes, on the driver's own session, and keeps those headers.
"""

import asyncio
import hashlib
import importlib
import os
from collections.abc import Sequence
from typing import Any

from dataservice.errors import FailedPrecondition
from dataservice.redaction import without_signature
from dataservice.sources import extras
from dataservice.sources.remote import connections, faults, web
from dataservice.sources.remote.store import Answer, Details, Listing, SharedStore, range_header, size_in

_POOLED_CONNECTIONS = 64
_MIN_FILES_FOR_EACH_PAGE = 16
"""A listing goes on only while its pages hold this many of the wanted files on average."""


def _configured(*protocols: str) -> dict[str, Any]:
    """The options in fsspec's own configuration. An option that is passed replaces the configured one."""
    configuration = extras.require("fsspec.config", "reading a URL").conf
    return {name: value for protocol in protocols for name, value in configuration.get(protocol, {}).items()}


class S3Store(SharedStore):
    lists_spans = True

    def driver_options(self) -> dict[str, Any]:
        options = super().driver_options()
        given = (_configured("s3", "s3a") | options).get("config_kwargs") or {}
        return options | {"config_kwargs": {"max_pool_connections": _POOLED_CONNECTIONS, **given}}

    def read(self, url: str, start: int, stop: int | None) -> Answer:
        answer: Answer = self.wait_for(self._read, url, start, stop)
        return answer

    async def _read(self, url: str, start: int, stop: int | None) -> Answer:
        bucket, key, version_id = self.filesystem.split_path(url)
        arguments = {"Bucket": bucket, "Key": key, **self.filesystem.req_kw, **range_header(start, stop)}
        if version_id:
            arguments["VersionId"] = version_id
        # botocore and s3fs each repeat a request that stalls, which takes many minutes in all.
        response = await asyncio.wait_for(self.filesystem._call_s3("get_object", **arguments), faults.STALL_SECONDS)
        try:
            data = await response["Body"].read()  # the driver's read_timeout limits a silence
        finally:
            response["Body"].close()
        content_range = response.get("ContentRange")
        size = size_in(content_range) if content_range else len(data)
        tags = (response["ETag"],) if response.get("ETag") else ()
        return Answer(data, is_whole=not content_range, size=size, tags=tags, has_listed_tag=bool(tags))

    def list_span(self, paths: Sequence[str]) -> Listing:
        if self.filesystem.version_aware:
            return {}
        listing: Listing = self.wait_for(self._list_span, paths)
        return listing

    async def _list_span(self, paths: Sequence[str]) -> Listing:
        bucket, first_key, _ = self.filesystem.split_path(paths[0])
        last_key = self.filesystem.split_path(paths[-1])[1]
        prefix = os.path.commonprefix([first_key, last_key])  # noqa: RUF071 (a prefix of keys may end anywhere)
        arguments = {"Bucket": bucket, "Prefix": prefix, **self.filesystem.req_kw}
        if first_key[:-1]:
            arguments["StartAfter"] = first_key[:-1]
        wanted = set(paths)
        found: Listing = {}
        pages = 0
        while True:
            page = await self.filesystem._call_s3("list_objects_v2", **arguments)
            pages += 1
            for entry in page.get("Contents", []):
                path = f"{bucket}/{entry['Key']}"
                if path in wanted:
                    found[path] = {**entry, "name": path, "type": "file", "size": entry["Size"]}
            is_worthwhile = len(found) >= _MIN_FILES_FOR_EACH_PAGE * pages
            if paths[-1] in found or not is_worthwhile or not page.get("NextContinuationToken"):
                return found
            arguments["ContinuationToken"] = page["NextContinuationToken"]


class GoogleStore(SharedStore):
    def driver_options(self) -> dict[str, Any]:
        options = super().driver_options()
        given = _configured("gs", "gcs") | options
        if given.get("requests_timeout") is None and "timeout" not in (given.get("session_kwargs") or {}):
            try:
                limit = importlib.import_module("aiohttp").ClientTimeout
            except ImportError:  # gcsfs is missing too, which connecting will report
                return options
            stall = faults.STALL_SECONDS
            options["requests_timeout"] = limit(total=None, sock_connect=stall, sock_read=stall)
        return options

    def read(self, url: str, start: int, stop: int | None) -> Answer:
        answer: Answer | None = self.wait_for(self._read, url, start, stop)
        return answer or super().read(url, start, stop)

    async def _read(self, url: str, start: int, stop: int | None) -> Answer | None:
        """None for a bucket that the driver reads over gRPC."""
        filesystem = self.filesystem
        uses_grpc = getattr(filesystem, "_uses_grpc_data_path", None) or getattr(filesystem, "_is_zonal_bucket", None)
        if uses_grpc and await uses_grpc(filesystem.split_path(url)[0]):
            return None
        headers, data = await filesystem._call("GET", filesystem.url(url), headers=range_header(start, stop))
        if stop is not None and headers.get("x-goog-stored-content-encoding") == "gzip":
            raise FailedPrecondition(
                f"{without_signature(url)} is stored with 'Content-Encoding: gzip', so the store unpacks it and cannot "
                "send a part of it. Clear that property of the object. Its gzip is then recognised by content"
            )
        content_range = headers.get("Content-Range")
        size = size_in(content_range) if content_range else len(data)
        tags = tuple(headers[name] for name in ("x-goog-generation", "ETag") if headers.get(name))
        return Answer(data, is_whole=not content_range, size=size, tags=tags)


class AzureStore(SharedStore):
    def read(self, url: str, start: int, stop: int | None) -> Answer:
        answer: Answer = self.wait_for(self._read, url, start, stop)
        return answer

    async def _read(self, url: str, start: int, stop: int | None) -> Answer:
        container, blob, version_id = self.filesystem.split_path(url)
        arguments = {"connection_timeout": faults.STALL_SECONDS, "read_timeout": faults.STALL_SECONDS}
        arguments |= getattr(self.filesystem, "_timeout_kwargs", {})
        if stop is not None:
            arguments |= {"offset": start, "length": stop - start}
        async with self.filesystem.service_client.get_blob_client(container=container, blob=blob) as client:
            # Without retry_total, the client repeats a request for over a minute before it reports a fault.
            download = await client.download_blob(version_id=version_id, retry_total=0, **arguments)
            data = await download.readall()
        return Answer(data, size=size_in(download.properties.content_range), tags=(download.properties.etag,))


class HubStore(SharedStore):
    """The Hub allows few calls of its API, so files are described by their folder's listing, and a read makes none."""

    min_files_to_list_folder = 1
    max_files_to_ask_about = 0

    def info(self, url: str) -> Details:
        """The driver's own `info` leaves out the version when its cache of listings lacks the folder."""
        resolved = self.filesystem.resolve_path(self.path_of(url))
        path = resolved.unresolve()
        if not (resolved.path_in_repo if hasattr(resolved, "repo_id") else resolved.path):
            return {"name": path, "type": "directory", "size": 0}
        for details in self.list_folder(path.rpartition("/")[0]):
            if details["name"] == path:
                return details
        raise FileNotFoundError(path)

    def list_folder(self, path: str) -> list[Details]:
        return list(self.filesystem.ls(path, detail=True, refresh=True))

    def read(self, url: str, start: int, stop: int | None) -> Answer:
        return self._read(self._download_url(url), self.filesystem._api._build_hf_headers(), start, stop)

    def read_redirected(self, url: str, location: str, start: int, stop: int) -> Answer:
        headers = connections.headers_for(location, self.filesystem.endpoint, self.filesystem._api._build_hf_headers())
        return self._read(location, dict(headers), start, stop)

    def _download_url(self, url: str) -> str:
        resolved = self.filesystem.resolve_path(self.path_of(url))
        if not hasattr(resolved, "repo_id"):  # a storage bucket
            return str(self.filesystem.url(self.path_of(url)))
        download_url: str = importlib.import_module("huggingface_hub").hf_hub_url(
            resolved.repo_id,
            resolved.path_in_repo,
            repo_type=resolved.repo_type,
            revision=resolved.revision,
            endpoint=self.filesystem.endpoint,
        )
        return download_url

    def _read(self, address: str, headers: dict[str, str], start: int, stop: int | None) -> Answer:
        session = importlib.import_module("huggingface_hub.utils").get_session()  # it has the user's proxy settings
        headers = {**headers, **range_header(start, stop), "Accept-Encoding": "identity"}
        response = session.get(address, headers=headers, timeout=faults.STALL_SECONDS)
        if response.status_code >= 300:
            raise connections.HttpError(response.status_code, response.headers)
        location = str(response.url) if response.history else None
        response.headers.pop("Content-Encoding", None)  # the session has decoded the body
        answer = web.answer_of(
            connections.Response(response.status_code, response.headers, response.content, location), start
        )
        linked = [step.headers["X-Linked-Etag"] for step in response.history if "X-Linked-Etag" in step.headers]
        blob_ids = [_id_of_pointer(tag.strip('"'), answer.size) for tag in linked]
        return answer._replace(tags=(*answer.tags, *linked, *blob_ids), has_listed_tag=False)


def _id_of_pointer(sha256: str, size: int | None) -> str:
    """A listing names a large file by the Git blob of its LFS pointer, and a download names it by its SHA-256."""
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{sha256}\nsize {size}\n".encode()
    return hashlib.sha1(b"blob %d\0%b" % (len(pointer), pointer), usedforsecurity=False).hexdigest()
