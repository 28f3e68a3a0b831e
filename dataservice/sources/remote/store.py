"""What the rest of the package needs from a store, and how any fsspec driver provides it."""

import datetime
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from dataservice import redaction
from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import FailedPrecondition
from dataservice.redaction import without_signature
from dataservice.sources import extras
from dataservice.sources.lazy_attribute import lazy_attribute
from dataservice.sources.remote import faults
from dataservice.sources.source_file import File

_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "Last-Modified", "LastModified", "mtime")

Details: TypeAlias = dict[str, Any]
"""What fsspec's `info` gives: the name, the type, the size, and whatever else the store tells."""

Listing: TypeAlias = dict[str, Details]
"""By the driver's path."""


class Answer(NamedTuple):
    """What one read has brought."""

    data: bytes
    is_whole: bool = False
    """The server has ignored the range, so `data` begins with the object's first byte."""
    size: int | None = None
    """Of the whole object, if the answer tells it."""
    tags: tuple[str, ...] = ()
    """Whatever in the answer names the object's version, the most exact first."""
    has_listed_tag: bool = False
    """A listing would give one of `tags` too, so the object has changed if none of them is the listed version."""
    location: str | None = None
    """Where the request was redirected to."""


def version_of(tag: object) -> int:
    """`File.version`. Snapshots store it, so the same tag must always give the same number. No tag gives 0."""
    return zlib.crc32(str(tag).strip('"').encode())


def file_of(url: str, details: Details) -> File:
    if details.get("size") is None:
        raise FailedPrecondition(f"the server does not tell the size of {without_signature(url)}. Download the file")
    tag = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return File(url, int(details["size"]), version_of(tag))


def range_header(start: int, stop: int | None) -> dict[str, str]:
    """Without `stop`, the whole object is wanted."""
    return {} if stop is None else {"Range": f"bytes={start}-{stop - 1}"}


def size_in(content_range: str | None) -> int | None:
    """The last number of a header such as `bytes 0-9/100`."""
    size = (content_range or "").rpartition("/")[2]
    return int(size) if size.isdecimal() else None


def connect(url: str, storage_options: Mapping[str, Any] | None) -> Any:
    """fsspec's file system for this URL."""
    name = without_signature(url)
    fsspec = extras.require("fsspec", f"reading {name}")
    if "::" in url.partition("://")[0]:
        raise FailedPrecondition(
            f"{redaction.redact(name)} is a chained URL, which workers cannot follow. Give the plain one"
        )
    try:
        return fsspec.core.url_to_fs(url, **(storage_options or {}))[0]
    except Exception as error:  # some drivers log in here
        kind = TypeError if isinstance(error, TypeError) else FailedPrecondition
        advice = "Check the URL and storage_options"
        if isinstance(error, (ImportError, ValueError)):
            advice = "Its driver (pip install s3fs, gcsfs, adlfs or aiohttp) is needed here and on every worker"
        message = f"fsspec cannot open {name} ({faults.describe(error, url, storage_options)}). {advice}"
    raise kind(message)


class Store:
    """One host or bucket, through the methods that every fsspec driver has. Any thread may use it.

    A method makes one try, and raises the driver's own errors. So call it through `faults.retried`.
    """

    lists_spans = False
    """Whether `list_span` exists. Otherwise whole folders are listed, within the next two limits."""

    min_files_to_list_folder: int | None = 8
    """How many wanted files make a listing of their folder cheaper than a request for each. None if none do."""

    max_files_to_ask_about = 128
    """So few files take only two round trips, whereas their folder may hold millions."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        self.storage_options = dict(storage_options or {})
        self._url = url

    @property
    def filesystem(self) -> Any:
        """fsspec gives each thread its own instance of a driver that is not safe for threads."""
        return connect(self._url, self.storage_options)

    def path_of(self, url: str) -> str:
        return self._strip_protocol(url)

    @lazy_attribute
    def _strip_protocol(self) -> Callable[[str], str]:
        """Kept, because finding the driver's instance for each of a million files is slow."""
        strip: Callable[[str], str] = self.filesystem._strip_protocol
        return strip

    def info(self, url: str) -> Details:
        """As the store has it now."""
        filesystem = self.filesystem
        path = self.path_of(url)
        filesystem.invalidate_cache()
        return dict(filesystem.info(path))

    def list_folder(self, path: str) -> list[Details]:
        """As the store has it now."""
        filesystem = self.filesystem
        filesystem.invalidate_cache(path)
        return list(filesystem.ls(path, detail=True))

    def list_span(self, paths: Sequence[str]) -> Listing:
        """Some or all of these sorted paths of one bucket, from a listing that ends early if it holds few of them."""
        raise NotImplementedError

    def modified(self, url: str) -> datetime.datetime | None:
        self.filesystem.invalidate_cache()
        try:
            moment: datetime.datetime = self.filesystem.modified(self.path_of(url))
        except NotImplementedError:
            return None
        return moment

    def read(self, url: str, start: int, stop: int | None) -> Answer:
        """Without `stop`, the whole object."""
        if stop is None:
            return Answer(self.filesystem.cat_file(self.path_of(url)))
        return Answer(self.filesystem.cat_file(self.path_of(url), start=start, end=stop))

    def read_start(self, url: str, stop: int) -> bytes:
        return self.read(url, 0, stop).data[:stop]

    def read_redirected(self, url: str, location: str, start: int, stop: int) -> Answer:
        """Reads from where an earlier answer for `url` came from. Only for a store whose answers have a location."""
        raise NotImplementedError

    def write(self, url: str, data: bytes) -> None:
        filesystem = self.filesystem
        path = self.path_of(url)
        try:
            filesystem.pipe_file(path, data)
        except FileNotFoundError:
            filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
            filesystem.pipe_file(path, data)


class SharedStore(Store):
    """A store whose driver is safe for threads, so that they share its connections and its login."""

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        super().__init__(url, storage_options)
        self._filesystem = connect(url, self.driver_options())

    def driver_options(self) -> dict[str, Any]:
        # The instance is this store's alone, so that nobody else fills its cache of listings or closes it.
        return {**self.storage_options, "skip_instance_cache": True}

    @property
    def filesystem(self) -> Any:
        return self._filesystem

    def write(self, url: str, data: bytes) -> None:
        self._filesystem.pipe_file(self.path_of(url), data)  # there are no folders, and makedirs would make a bucket

    def wait_for(self, function: Any, *arguments: Any, **keywords: Any) -> Any:
        """Runs a coroutine function on the driver's event loop."""
        fsspec_asyn = extras.require("fsspec.asyn", "reading a URL")
        return fsspec_asyn.sync(self._filesystem.loop, function, *arguments, **keywords)
