"""Lists and reads remote files through fsspec, and tries again after a fault."""

import contextlib
import glob
import logging
import time
import zlib
from collections.abc import Callable
from typing import Any, TypeVar

from dataservice.dataset.file_sources import StorageOptions
from dataservice.errors import DataServiceError, FailedPrecondition, Unavailable
from dataservice.sources import extras
from dataservice.sources.files import File

logger = logging.getLogger("dataservice")

RETRY_SECONDS = (0.25, 1.0, 4.0, 10.0)

_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "Last-Modified", "LastModified", "mtime")
_REFUSALS = (401, 403)

_Result = TypeVar("_Result")


def _connect(url: str, storage_options: StorageOptions) -> tuple[Any, str]:
    name = File(url, 0, 0).name
    fsspec = extras.require("fsspec", f"reading {name}")
    if "::" in url.partition("://")[0]:
        raise FailedPrecondition(f"{name} is a chained URL, which workers cannot follow. Give the plain one")
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **(storage_options or {}))
    except (ImportError, ValueError) as error:
        raise FailedPrecondition(
            f"fsspec cannot open {name}: {error}. Its driver (pip install s3fs, gcsfs, adlfs or aiohttp) is needed "
            "here and on every worker"
        ) from error
    return filesystem, path


def _retried(url: str, attempt: Callable[[], _Result]) -> _Result:
    name, pauses = File(url, 0, 0).name, iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except (DataServiceError, TypeError):
            raise
        except Exception as error:
            # Over HTTP, fsspec reports every fault as a missing file, with the fault as its cause.
            fault = error.__cause__ if url.startswith("http") and error.__cause__ else error
            status = getattr(fault, "status", None)
            if isinstance(fault, FileNotFoundError) or status == 404:
                raise FileNotFoundError(name) from None
            said = f"{type(fault).__name__}: {fault}".replace(url, name)
            if isinstance(fault, PermissionError) or status in _REFUSALS or "Credentials" in type(fault).__name__:
                raise FailedPrecondition(f"{name} may not be read ({said}). Check storage_options") from error
            pause = next(pauses, None)
            if pause is None:
                raise Unavailable(f"{name} could not be read in {len(RETRY_SECONDS) + 1} tries ({said})") from error
            logger.warning("reading %s failed (%s). Trying again in %g s", name, said, pause)
            time.sleep(pause)


def _file(url: str, details: dict[str, Any]) -> File:
    if details.get("size") is None:
        raise FailedPrecondition(f"the server does not tell the size of {File(url, 0, 0).name}. Download the file")
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return File(url, int(details["size"]), zlib.crc32(str(version).strip('"').encode()))


def _url_of(found: str, url: str, path: str) -> str:
    """The URL of a path that a search under `url` found. A driver's paths may lack the protocol and the host."""
    url, path = url.rstrip("/"), path.strip("/")
    return found if "://" in found else url.removesuffix(path) + found.strip("/")


def match(pattern: str, storage_options: StorageOptions) -> list[File | str]:
    filesystem, path = _connect(pattern, storage_options)
    is_glob = glob.has_magic(path.partition("?")[0] if path.startswith("http") else path)

    def search() -> dict[str, Any]:
        filesystem.invalidate_cache()
        return dict(filesystem.glob(path, detail=True)) if is_glob else {path: filesystem.info(path)}

    found: list[File | str] = []
    with contextlib.suppress(FileNotFoundError):
        for name, details in sorted(_retried(pattern, search).items()):
            url = _url_of(name, pattern, path)
            if details["type"] != "directory":
                if not (is_glob and name.rpartition("/")[2].startswith(".")):
                    found.append(_completed(url, details, storage_options))
            elif "**" not in pattern:
                found.append(url.rstrip("/"))
    return found


def walk(directory: str, storage_options: StorageOptions) -> list[File]:
    filesystem, path = _connect(directory, storage_options)
    found = _retried(directory, lambda: filesystem.find(path, detail=True))
    return [
        _completed(_url_of(name, directory, path), details, storage_options)
        for name, details in found.items()
        if not name.endswith("/")  # what consoles store for a folder
    ]


def _completed(url: str, details: dict[str, Any], storage_options: StorageOptions) -> File:
    """A web server's listing has no sizes."""
    if details.get("size") is None:
        filesystem, path = _connect(url, storage_options)
        details = _retried(url, lambda: filesystem.info(path))
    return _file(url, details)


class RemoteFile:
    """Holds no connection. Each read is followed by a look at the file's version."""

    chunk_bytes = 8 << 20

    def __init__(self, file: File, storage_options: StorageOptions) -> None:
        self.file = file
        self._filesystem, self._path = _connect(file.path, storage_options)
        self._whole: bytes | None = None

    def read(self, offset: int, size: int) -> bytes:
        stop = min(offset + size, self.file.size)
        if self._whole is not None or offset >= stop:
            return (self._whole or b"")[offset:stop]
        try:
            return _retried(self.file.path, lambda: self._fetch(offset, stop))
        except FileNotFoundError:
            raise self.file.changed("it is gone") from None

    def _fetch(self, offset: int, stop: int) -> bytes:
        try:
            data: bytes = self._filesystem.cat_file(self._path, start=offset, end=stop)
        finally:  # a file that has shrunk makes the read fail
            self._filesystem.invalidate_cache(self._path)
            if _file(self.file.path, self._filesystem.info(self._path))[1:3] != self.file[1:3]:
                raise self.file.changed("the store has another version")
        if len(data) == self.file.size:  # all was asked for, or the server ignores ranges
            self._whole = data
            return data[offset:stop]
        if len(data) != stop - offset:
            raise OSError(f"{len(data)} bytes came, and not {stop - offset}")
        return data

    def close(self) -> None:
        self._whole = None
