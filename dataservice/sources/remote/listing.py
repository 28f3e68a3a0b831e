"""Turns URLs, globs and folders into files. A listing gives every file, or raises."""

import contextlib
import fnmatch
import glob
import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from dataservice.dataset.steps.files import StorageOptions
from dataservice.errors import FailedPrecondition, NotFound
from dataservice.redaction import without_signature
from dataservice.sources import extras
from dataservice.sources.progress import Progress
from dataservice.sources.remote import faults, lookup
from dataservice.sources.remote.drivers import store_of
from dataservice.sources.remote.store import Details, Listing, file_of
from dataservice.sources.source_file import File, in_threads

_Result = TypeVar("_Result")


def match_all(patterns: Sequence[str], storage_options: StorageOptions) -> list[list[File | str]]:
    """For each URL or glob, its files and the URLs of its folders. Raises NotFound for one that has neither."""
    names = [pattern for pattern in patterns if not _has_wildcards(pattern)]
    with Progress("listing", "files", len(patterns) if len(names) == len(patterns) > 1 else None) as progress:
        listed = lookup.list_together(names, storage_options, progress)

        def match(pattern: str) -> list[File | str]:
            found = _Search(pattern, storage_options, progress).match(listed.get(pattern))
            if not found:
                shown = without_signature(pattern)
                raise NotFound(f"no file matches {shown}" if glob.has_magic(shown) else f"{shown} does not exist")
            return found

        asked = [pattern for pattern in patterns if pattern not in listed]
        answers = dict(zip(asked, in_threads(match, asked), strict=True))
        return [answers.get(pattern) or match(pattern) for pattern in patterns]


def walk(directory: str, left_out: Callable[[str], bool], storage_options: StorageOptions) -> list[File]:
    """The files at any depth, without the files and folders whose names are `left_out`."""
    with Progress("listing", "files") as progress:
        try:
            return _Search(directory, storage_options, progress).files_below(left_out)
        except FileNotFoundError:
            raise FailedPrecondition(
                f"the folder {without_signature(directory)} has gone while it was listed. Build the dataset again"
            ) from None


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def _has_wildcards(url: str) -> bool:
    path = url.partition("://")[2]
    if _is_web(url):
        path = path.partition("?")[0].partition("/")[2]  # an IPv6 address has brackets
    return glob.has_magic(path)


def _is_folder(details: Details) -> bool:
    return bool(details["type"] == "directory")


class _Search:
    """Lists the files under one URL.

    fsspec's general `walk`, on which its `find` and `glob` are built, leaves out a folder whose listing fails. Its
    `on_error` reaches only the top folder. So wherever fsspec would walk, this class lists each folder itself.
    """

    def __init__(self, url: str, storage_options: StorageOptions, progress: Progress) -> None:
        self._url = url
        self._storage_options = storage_options
        self._progress = progress
        self._store = store_of(url, storage_options)
        self._path = self._store.path_of(url)

    def match(self, details: Details | None) -> list[File | str]:
        """`details` are those of the URL itself, if they are known."""
        details = details or self._describe_itself()
        if details is not None:
            url = self._url_of(self._path)
            return [url.rstrip("/") if _is_folder(details) else file_of(url, details)]
        if not _has_wildcards(self._url):
            return []
        try:
            listing = self._glob()
        except FileNotFoundError:
            return []
        wanted = {
            path: details
            for path, details in listing.items()
            if _is_folder(details) or not path.rpartition("/")[2].startswith(".")
        }
        found: list[File | str] = []
        for path, details in sorted(self._with_sizes(wanted).items()):
            if not _is_folder(details):
                found.append(file_of(self._url_of(path), details))
            elif "**" not in self._url:
                found.append(self._url_of(path).rstrip("/"))
        return found

    def files_below(self, left_out: Callable[[str], bool]) -> list[File]:
        if self._lists_trees_at_once():
            listing = self._ask(lambda: dict(self._store.filesystem.find(self._path, detail=True)))
        else:
            listing = self._walk(self._path, lambda depth, name: not left_out(name))

        def is_wanted(path: str, details: Details) -> bool:
            if _is_folder(details) or path.endswith("/"):  # consoles store such a key for a folder
                return False
            return not any(map(left_out, self._url_of(path)[len(self._url) + 1 :].split("/")))

        files = []
        wanted = {path: details for path, details in listing.items() if is_wanted(path, details)}
        for path, details in self._with_sizes(wanted).items():
            if _is_folder(details):  # an index page may link to a folder without a closing slash
                files += _Search(path, self._storage_options, self._progress).files_below(left_out)
            else:
                files.append(file_of(self._url_of(path), details))
        return files

    def _describe_itself(self) -> Details | None:
        """As on a local disk, a name such as `a[1].txt` is a pattern only if nothing has that very name."""
        details = None
        if not _has_wildcards(self._url):
            details = lookup.describe(self._url, self._storage_options)
        elif "*" not in self._path:
            with contextlib.suppress(FailedPrecondition):  # a store may refuse to say that a name does not exist
                details = lookup.describe(self._url, self._storage_options)
        self._progress.advance(details is not None)
        return details

    def _url_of(self, found: str) -> str:
        """The URL of a path that was found. A driver's paths may lack the protocol and the host."""
        if "://" in found:
            return found
        return self._url.rstrip("/").removesuffix(self._path.strip("/")) + found.strip("/")

    def _glob(self) -> Listing:
        parts = self._path.rstrip("/").split("/")
        host_parts = 3 if _is_web(self._url) else 0
        first = next(number for number, part in enumerate(parts) if number >= host_parts and glob.has_magic(part))
        levels = parts[first:]
        is_one_listing = self._lists_trees_at_once() if "**" in self._path else len(levels) == 1
        if is_one_listing and not _is_web(self._url):
            # The driver may filter on the server. If its listing fails, it raises or finds nothing.
            found = self._ask(lambda: dict(self._store.filesystem.glob(self._path, detail=True)))
            if found or "**" in self._path:
                return found

        def may_hold_matches(depth: int, name: str) -> bool:
            if "**" in levels[: depth + 1]:
                return True
            return depth + 1 < len(levels) and fnmatch.fnmatchcase(name, levels[depth])

        escaped = [*map(glob.escape, parts[:first]), *levels]
        pattern = re.compile(extras.require("fsspec.utils", "a glob").glob_translate("/".join(escaped)))
        listed = self._walk("/".join(parts[:first]) + "/", may_hold_matches)
        return {path: details for path, details in listed.items() if pattern.match(path)}

    def _with_sizes(self, listing: Listing) -> Listing:
        """A web server's listing has no sizes."""

        def describe(path: str) -> Details:
            url = self._url_of(path)
            details = self._ask_about_listed(url, lambda: self._store.info(url))
            self._progress.advance()
            return details

        paths = [path for path, details in listing.items() if not _is_folder(details) and details.get("size") is None]
        return listing | dict(zip(paths, in_threads(describe, paths), strict=True))

    def _lists_trees_at_once(self) -> bool:
        """Object stores' drivers replace the walk with one listing of all keys, which raises if it fails."""
        filesystem = self._store.filesystem
        find = filesystem._find if filesystem.async_impl else filesystem.find
        return find.__module__ not in ("fsspec.spec", "fsspec.asyn")

    def _walk(self, root: str, enters: Callable[[int, str], bool]) -> Listing:
        """`enters` is given a folder's depth, which is 0 for those in the root, and its name."""

        def list_folder(folder: str) -> list[Details]:
            url = self._url_of(folder)
            if folder == root:
                entries = faults.retried(url, self._storage_options, lambda: self._store.list_folder(folder))
            else:
                entries = self._ask_about_listed(url, lambda: self._store.list_folder(folder))
            self._progress.advance(sum(not _is_folder(one) and one.get("size") is not None for one in entries))
            return [one for one in entries if not _is_folder(one) or one["name"].rstrip("/") != folder.rstrip("/")]

        found: Listing = {}
        folders = [root]
        depth = 0
        while folders:
            listings = in_threads(list_folder, folders)
            folders = []
            for details in (details for listing in listings for details in listing):
                path = details["name"].rstrip("/") if _is_folder(details) else details["name"]
                found[path] = details
                if _is_folder(details) and enters(depth, path.rpartition("/")[2]):
                    folders.append(path)
            depth += 1
        return found

    def _ask(self, question: Callable[[], Listing]) -> Listing:
        def attempt() -> Listing:
            self._store.filesystem.invalidate_cache()
            return question()

        listing = faults.retried(self._url, self._storage_options, attempt)
        self._progress.advance(len(listing))
        return listing

    def _ask_about_listed(self, url: str, question: Callable[[], _Result]) -> _Result:
        try:
            return faults.retried(url, self._storage_options, question)
        except FileNotFoundError:
            raise FailedPrecondition(
                f"{without_signature(url)} is listed in its folder, but does not exist. If the store is being "
                "written to, build the dataset afterwards. Otherwise give paths that leave it out"
            ) from None
