"""Files on a web server: http:// and https://."""

import datetime
import email.utils
import os
import re
import sys
import threading
import urllib.parse
import zlib
from collections.abc import Mapping
from typing import Any

from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import FailedPrecondition
from dataservice.redaction import without_signature
from dataservice.sources import extras
from dataservice.sources.remote import connections, faults
from dataservice.sources.remote.connections import HttpError, Response
from dataservice.sources.remote.store import Answer, Details, Store, connect, range_header, size_in

_PARTIAL_CONTENT = 206
_PAGE_START = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype\s+html|html|head)[\s>]", re.IGNORECASE)
_PAGE_START_BYTES = 512
_PAGE_NAME = re.compile(r"\.[xs]?html?$", re.IGNORECASE)


class WebStore(Store):
    """Requests go through `connections`, unless there are options that only fsspec's client understands."""

    min_files_to_list_folder = None  # an index page has no sizes

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        super().__init__(url, storage_options)
        options = dict(storage_options or {})
        self._headers = options.pop("headers", None) or {}
        if not isinstance(self._headers, Mapping):
            raise TypeError(f"'headers' in storage_options must be a dict, not {type(self._headers).__name__}")
        self._needs_driver = bool(options) or _is_fsspec_configured()
        self._driver: Any = None
        self._driver_lock = threading.Lock()

    @property
    def filesystem(self) -> Any:
        with self._driver_lock:
            if self._driver is None:
                self._driver = connect(self._url, {**self.storage_options, "skip_instance_cache": True})
        return self._driver

    def path_of(self, url: str) -> str:
        return url

    def info(self, url: str) -> Details:
        response = self._describing_response(url)
        headers = response.headers
        if headers.get("Content-Type", "").startswith("text/html"):
            path = urllib.parse.urlsplit(response.location or url).path
            if path.endswith("/") or not path:
                return self._folder(url, response)
            if not _PAGE_NAME.search(urllib.parse.urlsplit(url).path):
                self._refuse_page(url)
        details = {"name": url, "type": "file", "size": _size_of(response)}
        return details | {key: headers.get(key) for key in ("ETag", "Last-Modified")}

    def _describing_response(self, url: str) -> Response:
        try:
            response = self._request("HEAD", url, {})
            if _size_of(response) is not None:
                return response
        except (HttpError, ConnectionError):
            pass  # a presigned URL allows only GET, and some servers know no HEAD
        try:
            return self._request("GET", url, range_header(0, 1), max_bytes=1)
        except HttpError as error:
            if error.status != faults.RANGE_PAST_END:
                raise
        return self._request("GET", url, {}, max_bytes=1)  # the file is empty

    def _folder(self, url: str, response: Response) -> Details:
        name = urllib.parse.urlsplit(url).path.rstrip("/").rpartition("/")[2]
        reached = urllib.parse.urlsplit(response.location or url).path.rstrip("/").rpartition("/")[2]
        if urllib.parse.unquote(reached) != urllib.parse.unquote(name):
            raise _page_error(url)  # as when a server redirects to its login page
        return {"name": url, "type": "directory", "size": None}

    def _refuse_page(self, url: str) -> None:
        """Some servers call everything HTML, so the content decides."""
        if _PAGE_START.match(self.read_start(url, _PAGE_START_BYTES)):
            raise _page_error(url)

    def list_folder(self, path: str) -> list[Details]:
        """The links on the folder's index page that lead to its own files and folders."""
        folder = path.rstrip("/") + "/"
        entries = {}
        for entry in self.filesystem.ls(folder, detail=True):
            link = entry["name"].partition("://")[2]  # it may be https where the folder is http
            name = link.removeprefix(folder.partition("://")[2]).removeprefix("./")
            is_below = name.strip("/") and ".." not in name.split("/") and name != "."
            if is_below and not re.search(r"^\?|#|^(mailto|javascript):", name):
                entries[name] = {**entry, "name": folder + name}
        return list(entries.values())

    def modified(self, url: str) -> datetime.datetime | None:
        header = self.info(url).get("Last-Modified")
        return email.utils.parsedate_to_datetime(header) if header else None

    def read(self, url: str, start: int, stop: int | None) -> Answer:
        return answer_of(self._request("GET", url, range_header(start, stop)), start)

    def read_start(self, url: str, stop: int) -> bytes:
        response = self._request("GET", url, range_header(0, stop), max_bytes=stop)
        if _encoding_of(response):
            return super().read_start(url, stop)
        return response.body

    def read_redirected(self, url: str, location: str, start: int, stop: int) -> Answer:
        if self._needs_driver:  # its options may hold a login, which only the driver knows when to send
            return self.read(url, start, stop)
        headers = connections.headers_for(location, url, self._all_headers(range_header(start, stop)))
        return answer_of(connections.request("GET", location, headers), start)

    def write(self, url: str, data: bytes) -> None:
        self._request("PUT", url, {}, body=data)

    def _all_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        given = (self.filesystem.kwargs.get("headers") or {}) if self._needs_driver else self._headers
        defaults = {} if self._needs_driver else {"User-Agent": "dataservice", "Accept": "*/*"}
        own = {**headers, "Accept-Encoding": "identity"}  # a range of a compressed answer would be of other bytes
        return {name.title(): value for some in (defaults, given, own) for name, value in some.items()}

    def _request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes | None = None, max_bytes: int | None = None
    ) -> Response:
        headers = self._all_headers(headers)
        if not self._needs_driver:
            return connections.request(method, url, headers, body, max_bytes)
        filesystem = self.filesystem
        wait = extras.require("fsspec.asyn", "reading a URL").sync
        response: Response = wait(
            filesystem.loop, _request_by_driver, filesystem, method, url, headers, body, max_bytes
        )
        return response


async def _request_by_driver(
    filesystem: Any, method: str, url: str, headers: Mapping[str, str], body: bytes | None, max_bytes: int | None
) -> Response:
    aiohttp = sys.modules["aiohttp"]  # the driver has imported it
    options = {"allow_redirects": True, **filesystem.kwargs, "headers": headers, "data": body}
    if "timeout" not in filesystem.client_kwargs:
        limit = aiohttp.ClientTimeout(total=None, sock_connect=faults.STALL_SECONDS, sock_read=faults.STALL_SECONDS)
        options.setdefault("timeout", limit)
    session = await filesystem.set_session()
    async with session.request(method, filesystem.encode_url(url), **options) as response:
        if response.status >= 300:
            raise HttpError(response.status, response.headers)
        data = bytearray()
        while (max_bytes is None or len(data) < max_bytes) and (chunk := await response.content.readany()):
            data += chunk
        answered = response.headers.copy()
        if answered.popall("Content-Encoding", ["identity"]) != ["identity"]:  # aiohttp has decoded the body
            answered.popall("Content-Length", None)
        location = str(response.url) if response.history else None
        return Response(response.status, answered, bytes(memoryview(data)[:max_bytes]), location)


def answer_of(response: Response, start: int) -> Answer:
    headers = response.headers
    data = response.body
    is_whole = response.status != _PARTIAL_CONTENT
    content_range = headers.get("Content-Range")
    if not is_whole and content_range and not re.match(rf"bytes[ =]{start}-", content_range):
        raise OSError(f"the server sent {content_range!r}, and not the bytes from {start}")
    if _encoding_of(response):
        data = zlib.decompress(data, zlib.MAX_WBITS | 32)  # gzip or deflate
    size = None if is_whole else size_in(content_range)
    if is_whole and (headers.get("Content-Length") or headers.get("Transfer-Encoding")):  # else it may be cut short
        size = len(data)
    tags = []
    if etag := headers.get("ETag"):
        strong = etag.removeprefix("W/")  # a proxy may weaken the tag in some answers and not in others
        tags += [strong, f"W/{strong}"]
    if modified := headers.get("Last-Modified"):
        tags.append(modified)
    has_listed_tag = bool(etag) and response.location is None
    return Answer(data, is_whole, size, tuple(tags), has_listed_tag, response.location)


def _encoding_of(response: Response) -> str:
    return str(response.headers.get("Content-Encoding", "")).replace("identity", "")


def _size_of(response: Response) -> int | None:
    if _encoding_of(response):
        return None
    if response.status == _PARTIAL_CONTENT:
        return size_in(response.headers.get("Content-Range"))
    length = response.headers.get("Content-Length", "")
    return int(length) if length.isdecimal() else None


def _page_error(url: str) -> FailedPrecondition:
    return FailedPrecondition(
        f"{without_signature(url)} gives a web page, and not a data file. Give the link that downloads the file, "
        "with a login in storage_options if it needs one. For a folder's index page, end the URL with '/'"
    )


def _is_fsspec_configured() -> bool:
    """Whether fsspec's own configuration has options for HTTP. fsspec is imported only if it may have."""
    has_variables = any(name.startswith("FSSPEC_") for name in os.environ)
    if not ("fsspec" in sys.modules or has_variables or os.path.isdir(os.path.expanduser("~/.config/fsspec"))):
        return False
    configuration = extras.require("fsspec.config", "reading a URL").conf
    return bool(configuration.get("http") or configuration.get("https"))
