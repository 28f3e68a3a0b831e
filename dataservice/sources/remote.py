"""Lists and reads remote files through fsspec, and tries again after a fault.

A driver's exceptions hold the URL and often the credentials, in their text and in their attributes. None of them
leaves this module, not even as the cause or the context of another error.
"""

import datetime
import email.utils
import fnmatch
import glob
import logging
import os
import re
import time
import urllib.parse
import zlib
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from dataservice import redaction
from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import DataServiceError, FailedPrecondition, Unavailable
from dataservice.redaction import without_signature
from dataservice.sources import extras
from dataservice.sources.source_file import File, in_threads

logger = logging.getLogger("dataservice")

RETRY_SECONDS = (0.25, 1.0, 4.0, 10.0)

_VERSION_KEYS = ("ETag", "etag", "generation", "md5Hash", "blob_id", "Last-Modified", "LastModified", "mtime")
_REFUSALS = (401, 403)
_MIN_HIDDEN_LENGTH = 4

_Result = TypeVar("_Result")
_Listing: TypeAlias = dict[str, dict[str, Any]]
"""The details of files and folders, by the driver's path."""


def _describe(fault: BaseException, url: str, storage_options: StorageOptions) -> str:
    """The fault's type and text, without secrets. A driver may quote a part of one, or quote it in another form."""
    secrets = list(redaction.strings_in(storage_options))
    name = without_signature(url)
    for whole in [*secrets, url]:
        parts = re.split(r"[\s:/@?&=]", whole)
        secrets += [part for part in parts if part not in name]
    secrets += [urllib.parse.unquote(secret) for secret in secrets]
    hidden = [secret for secret in secrets if len(secret) >= _MIN_HIDDEN_LENGTH]
    variables = [value.strip() for value in os.environ.values()]
    hidden += [value for value in variables if len(value) >= redaction.MIN_SEARCHED_LENGTH]
    return f"{type(fault).__name__}: {redaction.redact(str(fault).replace(url, name), hidden)}"


def _connect(url: str, storage_options: StorageOptions) -> tuple[Any, str]:
    name = without_signature(url)
    fsspec = extras.require("fsspec", f"reading {name}")
    if "::" in url.partition("://")[0]:
        raise FailedPrecondition(
            f"{redaction.redact(name)} is a chained URL, which workers cannot follow. Give the plain one"
        )
    try:
        filesystem, path = fsspec.core.url_to_fs(url, **(storage_options or {}))
        return filesystem, path
    except Exception as error:  # some drivers log in here
        kind = TypeError if isinstance(error, TypeError) else FailedPrecondition
        advice = "Check the URL and storage_options"
        if isinstance(error, (ImportError, ValueError)):
            advice = "Its driver (pip install s3fs, gcsfs, adlfs or aiohttp) is needed here and on every worker"
        message = f"fsspec cannot open {name} ({_describe(error, url, storage_options)}). {advice}"
    raise kind(message)


def _translate(error: Exception, url: str, storage_options: StorageOptions) -> Exception:
    """A new error to raise in place of the driver's. Only after an Unavailable is another try worthwhile."""
    name = without_signature(url)
    if isinstance(error, DataServiceError):
        return type(error)(*error.args)
    # Over HTTP, fsspec reports every fault as a missing file, with the fault as its cause.
    fault = error.__cause__ if url.startswith("http") and error.__cause__ else error
    status = getattr(fault, "status", None)
    if isinstance(fault, FileNotFoundError) or status == 404:
        return FileNotFoundError(name)
    description = _describe(fault, url, storage_options)
    if isinstance(error, TypeError):
        return TypeError(f"{name} cannot be read ({description}). Check storage_options")
    if isinstance(fault, PermissionError) or status in _REFUSALS or "Credentials" in type(fault).__name__:
        return FailedPrecondition(f"{name} may not be read ({description}). Check storage_options")
    return Unavailable(description)


def _retried(url: str, storage_options: StorageOptions, attempt: Callable[[], _Result]) -> _Result:
    name = without_signature(url)
    pauses = iter(RETRY_SECONDS)
    while True:
        try:
            return attempt()
        except Exception as error:
            failure = _translate(error, url, storage_options)
        if not isinstance(failure, Unavailable):
            raise failure  # outside the except block, so that it has no context
        pause = next(pauses, None)
        if pause is None:
            raise Unavailable(f"{name} could not be read in {len(RETRY_SECONDS) + 1} tries ({failure})")
        logger.warning("reading %s failed (%s). Trying again in %g s", name, failure, pause)
        time.sleep(pause)


def _file(url: str, details: dict[str, Any]) -> File:
    if details.get("size") is None:
        raise FailedPrecondition(f"the server does not tell the size of {without_signature(url)}. Download the file")
    version = next((details[key] for key in _VERSION_KEYS if details.get(key)), "")
    return File(url, int(details["size"]), zlib.crc32(str(version).strip('"').encode()))


class _Search:
    """Lists the files under one URL. It gives all of them, or raises.

    fsspec's general `walk`, on which its `find` and `glob` are built, leaves out a folder whose listing fails. Its
    `on_error` reaches only the top folder. So wherever fsspec would walk, this class lists each folder itself.
    """

    def __init__(self, url: str, storage_options: StorageOptions) -> None:
        self._url = url
        self._storage_options = storage_options
        self._filesystem, self._path = _connect(url, storage_options)

    @property
    def is_glob(self) -> bool:
        return glob.has_magic(self._path.partition("?")[0] if self._path.startswith("http") else self._path)

    def url_of(self, found: str) -> str:
        """The URL of a path that was found. A driver's paths may lack the protocol and the host."""
        if "://" in found:
            return found
        return self._url.rstrip("/").removesuffix(self._path.strip("/")) + found.strip("/")

    def itself(self) -> _Listing:
        return {self._path: self._ask(self._url, lambda: self._filesystem.info(self._path))}

    def everything_below(self, left_out: Callable[[str], bool]) -> _Listing:
        """Some of the result may lie in folders that are `left_out`, but their listing cannot fail the search."""
        if self._lists_trees_at_once():
            return self._ask(self._url, lambda: dict(self._filesystem.find(self._path, detail=True)))
        return self._walk(self._path, lambda depth, name: not left_out(name))

    def matches(self) -> _Listing:
        parts = self._path.rstrip("/").split("/")
        first = next(number for number, part in enumerate(parts) if glob.has_magic(part))
        levels = parts[first:]
        is_one_listing = self._lists_trees_at_once() if "**" in self._path else len(levels) == 1
        if is_one_listing:
            # The driver may filter on the server. If its listing fails, it raises or finds nothing.
            found = self._ask(self._url, lambda: dict(self._filesystem.glob(self._path, detail=True)))
            if found or "**" in self._path:
                return found

        def may_hold_matches(depth: int, name: str) -> bool:
            if "**" in levels[: depth + 1]:
                return True
            return depth + 1 < len(levels) and fnmatch.fnmatchcase(name, levels[depth])

        pattern = re.compile(extras.require("fsspec.utils", "a glob").glob_translate("/".join(parts)))
        listed = self._walk("/".join(parts[:first]) + "/", may_hold_matches)
        return {path: details for path, details in listed.items() if pattern.match(path)}

    def file(self, path: str, details: dict[str, Any]) -> File:
        url = self.url_of(path)
        if details.get("size") is None:  # a web server's listing has no sizes
            details = self._ask_about_listed(url, lambda: self._filesystem.info(path))
        return _file(url, details)

    def _lists_trees_at_once(self) -> bool:
        """Object stores' drivers replace the walk with one listing of all keys, which raises if it fails."""
        find = self._filesystem._find if self._filesystem.async_impl else self._filesystem.find
        return find.__module__ not in ("fsspec.spec", "fsspec.asyn")

    def _walk(self, root: str, enters: Callable[[int, str], bool]) -> _Listing:
        """`enters` is given a folder's depth, which is 0 for those in the root, and its name."""

        def list_folder(folder: str) -> list[dict[str, Any]]:
            ask = self._ask if folder == root else self._ask_about_listed
            entries = ask(self.url_of(folder), lambda: self._filesystem.ls(folder, detail=True))
            return [one for one in entries if one["type"] != "directory" or not _is_same(one["name"], folder)]

        found: _Listing = {}
        folders = [root]
        depth = 0
        while folders:
            listings = in_threads(list_folder, folders)
            folders = []
            for details in (details for listing in listings for details in listing):
                is_folder = details["type"] == "directory"
                path = details["name"].rstrip("/") if is_folder else details["name"]
                found[path] = details
                if is_folder and enters(depth, path.rpartition("/")[2]):
                    folders.append(path)
            depth += 1
        return found

    def _ask(self, url: str, question: Callable[[], _Result]) -> _Result:
        def attempt() -> _Result:
            self._filesystem.invalidate_cache()
            return question()

        return _retried(url, self._storage_options, attempt)

    def _ask_about_listed(self, url: str, question: Callable[[], _Result]) -> _Result:
        try:
            return _retried(url, self._storage_options, question)
        except FileNotFoundError:
            raise FailedPrecondition(
                f"{without_signature(url)} is listed in its folder, but does not exist. If the store is being "
                "written to, build the dataset afterwards. Otherwise give paths that leave it out"
            ) from None


def _is_same(path: str, other: str) -> bool:
    return path.rstrip("/") == other.rstrip("/")


def match(pattern: str, storage_options: StorageOptions) -> list[File | str]:
    search = _Search(pattern, storage_options)
    try:
        listing = search.matches() if search.is_glob else search.itself()
    except FileNotFoundError:
        return []
    found: list[File | str] = []
    for path, details in sorted(listing.items()):
        if details["type"] != "directory":
            if not (search.is_glob and path.rpartition("/")[2].startswith(".")):
                found.append(search.file(path, details))
        elif "**" not in pattern:
            found.append(search.url_of(path).rstrip("/"))
    return found


def walk(directory: str, left_out: Callable[[str], bool], storage_options: StorageOptions) -> list[File]:
    """The files at any depth, without the files and folders whose names are `left_out`."""
    search = _Search(directory, storage_options)
    try:
        listing = search.everything_below(left_out)
    except FileNotFoundError:
        raise FailedPrecondition(
            f"the folder {without_signature(directory)} has gone while it was listed. Build the dataset again"
        ) from None
    files = []
    for path, details in listing.items():
        is_folder = details["type"] == "directory" or path.endswith("/")  # consoles store such a key for a folder
        names = search.url_of(path)[len(directory) + 1 :].split("/")
        if not is_folder and not any(map(left_out, names)):
            files.append(search.file(path, details))
    return files


def modified_ns(file: File, storage_options: StorageOptions) -> int | None:
    """When the store says that the file was last changed. None if it does not say."""
    filesystem, path = _connect(file.path, storage_options)

    def ask() -> datetime.datetime | None:
        try:
            moment: datetime.datetime = filesystem.modified(path)
        except NotImplementedError:  # as over HTTP, where the time is a header
            header = filesystem.info(path).get("Last-Modified")
            return email.utils.parsedate_to_datetime(header) if header else None
        return moment

    moment = _retried(file.path, storage_options, ask)
    return None if moment is None else int(moment.timestamp() * 1e9)


class RemoteFile:
    """Requests parts of one version of a file. It holds no connection and no data, and any thread may use it."""

    def __init__(self, file: File, storage_options: StorageOptions) -> None:
        self.file = file
        self._storage_options = storage_options
        self._filesystem, self._path = _connect(file.path, storage_options)
        self._server = urllib.parse.urlsplit(file.path).netloc if file.path.startswith("http") else None

    @property
    def takes_ranges(self) -> bool | None:
        """Whether the server honours ranges. None until one of its answers to this process has shown that."""
        return True if self._server is None else _takes_ranges.get(self._server)

    def fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        """`start` and these bytes. If the server ignores ranges, 0 and the whole file."""
        try:
            return _retried(self.file.path, self._storage_options, lambda: self._fetch(start, stop))
        except FileNotFoundError:
            raise self.file.changed("it is gone") from None

    def _fetch(self, start: int, stop: int) -> tuple[int, bytes]:
        try:
            data: bytes = self._filesystem.cat_file(self._path, start=start, end=stop)
        finally:  # a file that has shrunk makes the read fail
            self._filesystem.invalidate_cache(self._path)
            if _file(self.file.path, self._filesystem.info(self._path))[1:3] != self.file[1:3]:
                raise self.file.changed("the store has another version")
        if len(data) not in (stop - start, self.file.size):
            raise OSError(f"{len(data)} bytes came, and not {stop - start}")
        if self._server is not None and stop - start < self.file.size:
            _takes_ranges[self._server] = len(data) == stop - start
        return (start if len(data) == stop - start else 0), data


_takes_ranges: dict[str, bool] = {}


def check_unchanged(files: Sequence[File], storage_options: StorageOptions) -> None:
    """Raises if the store no longer has one of these files in the version that was listed."""
    in_threads(lambda file: RemoteFile(file, storage_options).fetch(0, 1), [file for file in files if file.size])
